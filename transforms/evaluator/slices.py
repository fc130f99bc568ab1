"""Handlers for the `ragged` dialect."""

from collections.abc import Sequence
from math import prod

import numpy as np

from layline.dialects import ragged
from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import dtype_of
from layline.dialects.tensor_types import shape_of
from layline.transforms.evaluator.interpreter import Frame, evaluates
from layline.transforms.evaluator.tensors import merge_sizes

Arrays = list[np.ndarray]


@evaluates(ragged.OffsetsOp)
def _offsets(op: ragged.OffsetsOp, operands: Arrays, frame: Frame) -> Arrays:
    if len({lengths.shape for lengths in operands}) > 1:
        raise error_at(op, ragged.UNEQUAL_LISTS)
    if any((lengths < 0).any() for lengths in operands):
        raise error_at(op, ragged.NEGATIVE_LENGTH)
    sizes = np.ones(len(operands[0]), object)
    for lengths, (_, multiple) in zip(operands, op.factors, strict=True):
        sizes *= -(-lengths.astype(object) // multiple) * multiple
    if sizes.sum() >= ragged.MAX_TOTAL:
        raise error_at(op, ragged.TOO_LONG)
    table = np.cumsum([0, *sizes], dtype=np.int64)
    return [table, table[-1]]


@evaluates(ragged.LookupOp)
def _lookup(op: ragged.LookupOp, operands: Arrays, frame: Frame) -> Arrays:
    table, position = operands
    if not 0 <= position < len(table):
        raise error_at(op, ragged.NO_ENTRY)
    if table[position] < 0:
        raise error_at(op, ragged.NEGATIVE_LENGTH)
    return [np.asarray(table[position], np.int64)]


def _window(
    op: ragged.WindowOp, storage: np.ndarray, shape: Sequence[int], frame: Frame
) -> tuple[np.ndarray | int | slice, ...]:
    """The index into `storage` that gives the slice."""
    declared, fused, layout = shape_of(op.part), op.fused, op.fused_layout
    room = list(shape[:fused])
    if op.room:
        room = merge_sizes(declared[:fused], [frame.values[size] for size in op.room])
    corner = [0] * len(shape)
    if op.corner:
        corner = merge_sizes([min(n, 0) for n in declared], [frame.values[n] for n in op.corner])
    start, limits = int(frame.values[op.start]), [*room, *storage.shape[1:]]
    rows = prod(layout.physical_shape(room))
    fits = all(
        0 <= first <= first + size <= limit and (static < 0 or size == limit)
        for first, size, limit, static in zip(corner, shape, limits, declared, strict=True)
    )
    if not fits or not 0 <= start <= len(storage) - rows:
        raise error_at(op, ragged.OUTSIDE_STORAGE)
    box = [slice(first, first + size) for first, size in zip(corner, shape, strict=True)]
    numbers = layout.unpack(np.arange(start, start + rows), room)[(*box[:fused], ...)]
    return numbers, *box[fused:]


@evaluates(ragged.SliceOp)
def _slice(op: ragged.SliceOp, operands: Arrays, frame: Frame) -> Arrays:
    storage = frame.values[op.source]
    shape = merge_sizes(shape_of(op.result), [frame.values[size] for size in op.sizes])
    return [storage[_window(op, storage, shape, frame)]]


@evaluates(ragged.StoreOp)
def _store(op: ragged.StoreOp, operands: Arrays, frame: Frame) -> Arrays:
    storage, value = frame.values[op.whole], frame.values[op.value]
    storage[_window(op, storage, value.shape, frame)] = value
    return []


@evaluates(ragged.WorkOp)
def _work(op: ragged.WorkOp, operands: Arrays, frame: Frame) -> Arrays:
    return []


@evaluates(ragged.MapOp)
def _map(op: ragged.MapOp, operands: Arrays, frame: Frame) -> Arrays:
    for output in op.outputs:
        sizes = [frame.values[size] for size in op.sizes_of(output.index)]
        shape = merge_sizes(shape_of(output), sizes)
        if min(shape, default=0) < 0 or prod(filter(None, shape)).bit_length() > 56:
            raise error_at(op, "a tensor's size is negative or too large")
        frame.values[output] = frame.undefined(shape, dtype_of(output.type)).copy()
    for number in range(int(operands[0])):
        frame.values[op.index] = np.asarray(number, np.int64)
        for inner in op.body.ops:
            frame.run_op(inner)
    return [frame.values[output] for output in op.outputs]
