"""Handlers for the `tensor` and `layout` dialects."""

from collections.abc import Iterable, Sequence
from math import prod

import numpy as np
from xdsl.dialects import tensor
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Operation

from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import dtype_of
from layline.dialects.shapes import MAX_ELEMENTS, filled, fits, format_shape
from layline.dialects.upstream.tensor import GatherOp
from layline.transforms.compute.extents import groups_of
from layline.transforms.evaluator.indexing import grids
from layline.transforms.evaluator.interpreter import Frame, evaluates

Arrays = list[np.ndarray]


def _result_type(op: Operation) -> TensorType:
    result_type = op.results[0].type
    if not isinstance(result_type, TensorType):
        raise error_at(op, f"'{op.name}' needs a ranked result, not {result_type}")
    return result_type


def merge_sizes(static: Iterable[int], dynamic: Iterable[np.ndarray]) -> list[int]:
    """`filled`, with sizes that the program has computed."""
    return filled(static, map(int, dynamic))


def _checked(op: Operation, shape: list[int]) -> list[int]:
    if min(shape, default=0) < 0 or prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise error_at(op, f"'{op.name}' cannot make a tensor of sizes {shape}")
    return shape


def _result_shape(op: Operation, dynamic_sizes: Arrays) -> list[int]:
    return _checked(op, merge_sizes(_result_type(op).get_shape(), dynamic_sizes))


def _reshaped(op: Operation, source: np.ndarray, shape: list[int]) -> Arrays:
    if prod(_checked(op, shape)) != source.size:
        raise error_at(op, f"cannot reshape {format_shape(source.shape)} to {format_shape(shape)}")
    return [source.reshape(shape)]


def _check_indices(
    op: Operation, array: np.ndarray, indices: Iterable[tuple[int, np.ndarray]]
) -> None:
    for axis, index in indices:
        size = array.shape[axis]
        outside = np.extract((index < 0) | (index >= size), index)
        if outside.size:
            where = f"dimension {axis}, which has size {size}"
            raise error_at(op, f"index {outside[0]} is out of range for {where}")


def _slices(
    op: tensor.ExtractSliceOp | tensor.InsertSliceOp, whole: np.ndarray, dynamic: Arrays
) -> tuple[slice, ...]:
    remaining = iter(dynamic)
    offsets, sizes, strides = (
        merge_sizes(static.get_values(), remaining)
        for static in (op.static_offsets, op.static_sizes, op.static_strides)
    )
    slices: list[slice] = []
    for axis, extent in enumerate(whole.shape):
        first, size, stride = offsets[axis], sizes[axis], strides[axis]
        last = first + (size - 1) * stride
        if size == 0 and 0 <= first <= extent:
            slices.append(slice(0, 0))
        elif size > 0 and 0 <= first < extent and 0 <= last < extent and (stride or size == 1):
            stop = last + (-1 if stride < 0 else 1)
            slices.append(slice(first, stop if stop >= 0 else None, stride or 1))
        else:
            raise error_at(
                op,
                f"the slice of size {size} at offset {first} with stride {stride} is out of "
                f"range for dimension {axis}, which has size {extent}",
            )
    return tuple(slices)


def _rank_reduced(
    sizes: Sequence[int], static_sizes: Sequence[int], reduced: TensorType
) -> list[int]:
    """`sizes` without the unit dimensions that the type `reduced` leaves out."""
    wanted = reduced.get_shape()
    spare = len(sizes) - len(wanted)
    kept: list[int] = []
    for size, static in zip(sizes, static_sizes, strict=True):
        if spare and static == 1 and wanted[len(kept) : len(kept) + 1] != (1,):
            spare -= 1
        else:
            kept.append(size)
    return kept


@evaluates("tensor.empty")
def _empty(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    return [frame.undefined(_result_shape(op, operands), dtype_of(_result_type(op)))]


@evaluates("tensor.splat")
def _splat(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    return [np.broadcast_to(operands[0], _result_shape(op, operands[1:]))]


@evaluates("tensor.from_elements")
def _from_elements(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    return _reshaped(op, np.array(operands, dtype_of(_result_type(op))), _result_shape(op, []))


@evaluates("tensor.generate")
def _generate(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    shape = _result_shape(op, operands)
    if not all(shape):
        return _empty(op, operands, frame)
    (value,) = frame.run_block(op.regions[0].block, grids([range(size) for size in shape]))
    return [np.broadcast_to(value, shape)]


@evaluates("tensor.cast")
def _cast(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    wanted, shape = op.results[0].type, operands[0].shape
    if isinstance(wanted, TensorType) and not fits(shape, wanted.get_shape()):
        raise error_at(op, f"cannot cast a tensor of shape {format_shape(shape)} to {wanted}")
    return operands


@evaluates("tensor.bitcast")
def _bitcast(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    return [operands[0].view(dtype_of(_result_type(op)))]


@evaluates("tensor.rank")
def _rank(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    return [np.array(operands[0].ndim, np.int64)]


@evaluates("tensor.dim")
def _dim(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    source, axis = operands
    if np.any((axis < 0) | (axis >= source.ndim)):
        raise error_at(op, f"a tensor of rank {source.ndim} has no dimension {axis}")
    return [np.array(source.shape, np.int64)[axis]]


@evaluates("tensor.extract")
def _extract(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    source, *indices = operands
    _check_indices(op, source, enumerate(indices))
    return [source[tuple(indices)]]


@evaluates("tensor.gather")
def _gather(op: GatherOp, operands: Arrays, frame: Frame) -> Arrays:
    source, indices = operands
    axes = op.gather_dims.get_values()
    moved = np.moveaxis(source, axes, range(len(axes)))
    coordinates = [indices[..., n].astype(np.int64) for n in range(len(axes))]
    _check_indices(op, source, zip(axes, coordinates, strict=True))
    result = moved[tuple(coordinates)]
    if _result_type(op).get_num_dims() > result.ndim:
        result = np.expand_dims(result, [indices.ndim - 1 + axis for axis in axes])
    return [result]


@evaluates("tensor.insert")
def _insert(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    scalar, destination, *indices = operands
    result = destination.copy()
    _check_indices(op, result, enumerate(indices))
    result[tuple(indices)] = scalar
    return [result]


@evaluates("tensor.reshape")
def _reshape(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    return _reshaped(op, operands[0], operands[1].tolist())


@evaluates("tensor.collapse_shape")
def _collapse_shape(op: tensor.CollapseShapeOp, operands: Arrays, frame: Frame) -> Arrays:
    (source,) = operands
    return _reshaped(op, source, [prod(source.shape[a] for a in group) for group in groups_of(op)])


@evaluates("tensor.expand_shape")
def _expand_shape(op: tensor.ExpandShapeOp, operands: Arrays, frame: Frame) -> Arrays:
    source, *dynamic = operands
    shape = merge_sizes(op.static_output_shape.get_values(), dynamic)
    if tuple(prod(shape[axis] for axis in group) for group in groups_of(op)) != source.shape:
        raise error_at(op, f"cannot expand {format_shape(source.shape)} to {format_shape(shape)}")
    return _reshaped(op, source, shape)


@evaluates("tensor.extract_slice")
def _extract_slice(op: tensor.ExtractSliceOp, operands: Arrays, frame: Frame) -> Arrays:
    source, *dynamic = operands
    part = source[(*_slices(op, source, dynamic), ...)]
    return [part.reshape(_rank_reduced(part.shape, op.static_sizes.get_values(), _result_type(op)))]


@evaluates("tensor.insert_slice")
def _insert_slice(op: tensor.InsertSliceOp, operands: Arrays, frame: Frame) -> Arrays:
    source, destination, *dynamic = operands
    result = destination.copy()
    part = result[(*_slices(op, result, dynamic), ...)]
    if [n for n in part.shape if n != 1] != [n for n in source.shape if n != 1]:
        given, wanted = format_shape(source.shape), format_shape(part.shape)
        raise error_at(op, f"cannot insert a tensor of shape {given} into a slice of {wanted}")
    part[...] = source.reshape(part.shape)
    return [result]


@evaluates("tensor.concat")
def _concat(op: tensor.ConcatOp, operands: Arrays, frame: Frame) -> Arrays:
    axis = op.dim.value.data
    if len({(*x.shape[:axis], *x.shape[axis + 1 :]) for x in operands}) > 1:
        shapes = " and ".join(format_shape(x.shape) for x in operands)
        raise error_at(op, f"cannot concatenate {shapes} along dimension {axis}")
    return [np.concatenate(operands, axis)]


@evaluates("tensor.pad")
def _pad(op: tensor.PadOp, operands: Arrays, frame: Frame) -> Arrays:
    source, dynamic = operands[0], iter(operands[1:])
    low, high = (
        merge_sizes(side.get_values(), dynamic) for side in (op.static_low, op.static_high)
    )
    if min([*low, *high], default=0) < 0:
        raise error_at(op, f"padding cannot be negative: low {low}, high {high}")
    shape = _checked(op, [sum(parts) for parts in zip(low, source.shape, high, strict=True)])
    result = np.empty(shape, source.dtype)
    inside = [range(start, start + size) for start, size in zip(low, source.shape, strict=True)]
    result[tuple(slice(r.start, r.stop) for r in inside)] = source
    # The region runs only at padded points: it need not be defined anywhere else.
    for axis, size in enumerate(shape):
        for margin in (range(low[axis]), range(inside[axis].stop, size)):
            box = [*inside[:axis], margin, *map(range, shape[axis + 1 :])]
            if all(box):
                (fill,) = frame.run_block(op.region.block, grids(box))
                result[tuple(slice(r.start, r.stop) for r in box)] = fill
    return [result]


@evaluates("layout.convert", "layout.pin")
def _same_elements(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    return operands
