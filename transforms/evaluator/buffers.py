"""Handlers for the `memory` and `memref` dialects.

A memref is a writable view of real bytes, which start out poisoned. So buffers that overlap, or
that are read in the wrong layout, give wrong numbers.
"""

from collections.abc import Iterator, Sequence
from itertools import compress
from math import prod

import numpy as np
from xdsl.dialects import memref
from xdsl.dialects.builtin import DYNAMIC_INDEX, ShapedType, TensorType
from xdsl.ir import Attribute, Operation

from layline.dialects import memory
from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import dtype_of
from layline.dialects.layout import layout_of
from layline.dialects.shapes import format_shape
from layline.transforms.evaluator.interpreter import Frame, evaluates
from layline.transforms.evaluator.tensors import merge_sizes

Arrays = list[np.ndarray]

_POISON = 0xFF
"""A byte that makes every float NaN."""


def _shape(op: Operation, type: Attribute, sizes: Iterator[np.ndarray]) -> list[int]:
    assert isinstance(type, ShapedType)
    shape = [int(next(sizes)) if size < 0 else size for size in type.get_shape()]
    if min(shape, default=0) < 0 or prod(filter(None, shape)).bit_length() > 56:
        raise error_at(op, f"a buffer cannot have the sizes {shape}")
    return shape


def _element(op: Operation, buffer: np.ndarray, indices: Arrays) -> tuple[np.ndarray, ...]:
    if any(np.any((at < 0) | (at >= n)) for at, n in zip(indices, buffer.shape, strict=True)):
        raise error_at(op, f"an index is out of range for shape {format_shape(buffer.shape)}")
    return tuple(indices)


def _poison(buffer: np.ndarray) -> None:
    buffer[...] = np.full(buffer.itemsize, _POISON, np.uint8).view(buffer.dtype)[0]


def _leading(op: Operation, buffer: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The first elements of a contiguous buffer, in another shape."""
    if prod(shape) > buffer.size:
        raise error_at(op, f"a buffer of {buffer.size} elements cannot hold {format_shape(shape)}")
    return buffer.reshape(-1)[: prod(shape)].reshape(shape)


def _carve(op: Operation, raw: np.ndarray, offset: int, sizes: Arrays) -> Arrays:
    type = op.results[0].type
    shape, dtype = _shape(op, type, iter(sizes)), dtype_of(type)
    end = offset + prod(shape) * dtype.itemsize
    if offset < 0 or end > raw.size:
        raise error_at(op, f"bytes [{offset}, {end}) lie outside the {raw.size} that there are")
    return [raw[offset:end].view(dtype).reshape(shape)]


@evaluates(memory.ArenaOp, "memref.alloc", "memref.alloca")
def _allocate(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    type = op.results[0].type
    buffer = np.empty(_shape(op, type, iter(operands)), dtype_of(type))
    _poison(buffer)
    return [buffer]


@evaluates("memref.dealloc")
def _deallocate(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    _poison(operands[0])
    return []


@evaluates(memory.BufferOp)
def _buffer(op: memory.BufferOp, operands: Arrays, frame: Frame) -> Arrays:
    offset = op.offset if isinstance(op.offset, int) else int(frame.values[op.offset])
    return _carve(op, operands[0], offset, [frame.values[size] for size in op.sizes])


@evaluates("memref.view")
def _bytes_view(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    return _carve(op, operands[0], int(operands[1]), operands[2:])


@evaluates(memory.ViewOp)
def _view(op: memory.ViewOp, operands: Arrays, frame: Frame) -> Arrays:
    return [_leading(op, operands[0], _shape(op, op.result.type, iter(operands[1:])))]


@evaluates(memory.ConstantOp)
def _constant(op: memory.ConstantOp, operands: Arrays, frame: Frame) -> Arrays:
    return [op.pack()]


@evaluates(memory.LaunchOp)
def _launch(op: memory.LaunchOp, operands: Arrays, frame: Frame) -> Arrays:
    argument_types, result_types = op.signature()
    sizes = iter(frame.values[size] for size in op.sizes)
    # A real kernel writes while it reads, so an output spoils any input that it merely overlaps.
    in_place = set(map(memory.viewed, op.inputs))
    for output in op.outputs:
        if memory.viewed(output) not in in_place:
            _poison(frame.values[output])
    arguments: Arrays = []
    for type, array in zip(argument_types, operands, strict=False):
        if isinstance(type, TensorType):
            layout, shape = layout_of(type), _shape(op, type, sizes)
            array = layout.unpack(_leading(op, array, layout.physical_shape(shape)), shape)
        arguments.append(array)
    results = [result.copy() for result in frame.call(op.callee(), arguments)]
    for type, result, output in zip(result_types, results, op.outputs, strict=True):
        layout, shape = layout_of(type), _shape(op, type, sizes)
        if list(result.shape) != shape:
            given, wanted = format_shape(result.shape), format_shape(shape)
            raise error_at(op, f"kernel {op.kernel} gives shape {given}, not {wanted}")
        layout.pack(result, _leading(op, frame.values[output], layout.physical_shape(shape)))
    return []


@evaluates("memref.load")
def _load(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    buffer, *indices = operands
    return [np.array(buffer[_element(op, buffer, indices)])]


@evaluates("memref.store")
def _store(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    value, buffer, *indices = operands
    buffer[_element(op, buffer, indices)] = value
    return []


@evaluates("memref.copy")
def _copy(op: memref.CopyOp, operands: Arrays, frame: Frame) -> Arrays:
    source, destination = operands
    if source.shape != destination.shape:
        given, wanted = format_shape(source.shape), format_shape(destination.shape)
        raise error_at(op, f"cannot copy a buffer of shape {given} into one of {wanted}")
    destination[...] = source
    return []


@evaluates("memref.cast", "memref.memory_space_cast", "memref.assume_alignment")
def _same(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    return operands


@evaluates("memref.dim")
def _dim(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    shape = np.array(operands[0].shape, np.int64)
    return [shape[_element(op, shape, operands[1:])]]


@evaluates("memref.subview")
def _subview(op: memref.SubviewOp, operands: Arrays, frame: Frame) -> Arrays:
    dynamic = iter(operands[1:])
    offsets, sizes, strides = (
        merge_sizes(static.get_values(), dynamic)
        for static in (op.static_offsets, op.static_sizes, op.static_strides)
    )
    steps = zip(offsets, sizes, strides, strict=True)
    part = operands[0][(*(slice(at, at + n * step, step or 1) for at, n, step in steps), ...)]
    if list(part.shape) != sizes or min(offsets, default=0) < 0:
        raise error_at(op, f"the subview lies outside shape {format_shape(operands[0].shape)}")
    is_dynamic = [n == DYNAMIC_INDEX for n in op.static_sizes.get_values()]
    return [part.reshape(_shape(op, op.result.type, compress(np.array(sizes), is_dynamic)))]


@evaluates("memref.collapse_shape")
def _collapse(op: memref.CollapseShapeOp, operands: Arrays, frame: Frame) -> Arrays:
    (source,) = operands
    groups = ([source.shape[axis.value.data] for axis in group] for group in op.reassociation)
    return [source.reshape([prod(group) for group in groups])]


@evaluates("memref.expand_shape")
def _expand(op: memref.ExpandShapeOp, operands: Arrays, frame: Frame) -> Arrays:
    source, shape = operands[0], merge_sizes(op.static_output_shape.get_values(), operands[1:])
    if prod(shape) != source.size or min(shape, default=0) < 0:
        raise error_at(op, f"cannot expand {format_shape(source.shape)} to {shape}")
    return [source.reshape(shape)]
