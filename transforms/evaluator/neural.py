"""Handlers for softmax, norms and attention.

They are independent of the decompositions of these ops, so that each checks the other.
"""

import numpy as np

from layline.dialects import nn
from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import dtype_of
from layline.dialects.upstream.composite import SoftmaxOp
from layline.transforms.evaluator.indexing import Access, bounded_tiles, loop_extents, spanning
from layline.transforms.evaluator.interpreter import Frame, evaluates
from layline.transforms.evaluator.numbers import to_float, widen
from layline.transforms.evaluator.reductions import Axes, contract
from layline.transforms.evaluator.structured import deliver

Arrays = list[np.ndarray]


def _softmax(x: np.ndarray, axes: Axes, zero_masked: bool) -> np.ndarray:
    largest = x.max(axes, keepdims=True, initial=-np.inf)
    weights = np.exp(x - largest)
    result = weights / weights.sum(axes, keepdims=True)
    return np.where(largest == -np.inf, 0, result) if zero_masked else result


@evaluates(nn.SoftmaxOp)
def _softmax_op(op: nn.SoftmaxOp, operands: Arrays, frame: Frame) -> Arrays:
    (x,) = operands
    return [to_float(_softmax(widen(x), op.row_axes, op.zero_masked is not None), x.dtype)]


@evaluates(SoftmaxOp)
def _linalg_softmax(op: SoftmaxOp, operands: Arrays, frame: Frame) -> Arrays:
    x, output = operands
    if x.shape != output.shape:
        raise error_at(op, f"inconsistent shapes in '{op.name}'")
    return deliver(
        op, [output], [to_float(_softmax(widen(x), (op.dimension.value.data,), False), x.dtype)]
    )


@evaluates(nn.NormOp)
def _norm(op: nn.NormOp, operands: Arrays, frame: Frame) -> Arrays:
    if not operands[0].size:
        return operands
    x = operands[0].astype(np.float64)
    if isinstance(op, nn.LayerNormOp):
        x -= x.mean(op.row_axes, keepdims=True)
    spread = np.square(x).mean(op.row_axes, keepdims=True) + op.epsilon.value.data
    return [to_float(x / np.sqrt(spread), operands[0].dtype)]


@evaluates(nn.FusedOp)
def _fused(op: nn.FusedOp, operands: Arrays, frame: Frame) -> Arrays:
    return frame.run_block(op.body.block, ())


@evaluates(nn.AttentionOp)
def _attention(op: nn.AttentionOp, operands: Arrays, frame: Frame) -> Arrays:
    *maps, result_map = (attribute.data for attribute in op.indexing_maps)
    space = [range(n) for n in loop_extents(op, maps, [x.shape for x in operands])]
    outer, keys, depth, columns = op.loops()
    reads, write = [Access(affine_map) for affine_map in maps], Access(result_map)
    shape = [len(space[loop]) for loop in write.permutation() or ()]
    result = np.zeros(shape, dtype_of(op.result.type))
    if not all(space[loop] for loop in outer + keys + columns):
        return [result]
    for number, (read, array) in enumerate(zip(reads, operands, strict=True)):
        if all(space[loop] for loop in read.loops):
            read.check_bounds(op, number, array.shape, space)
    score_type = dtype_of(op.score_type)
    work = widen(np.zeros((), score_type)).dtype
    for box in bounded_tiles(space, [outer + keys], splittable=outer):
        query, key, value, *extras = (r.read(x, box) for r, x in zip(reads, operands, strict=True))
        raw = contract(*(spanning(x.astype(work), box, depth) for x in (query, key)), axes=depth)
        (scores,) = frame.run_block(op.body.block, [to_float(raw, score_type), *extras])
        scores, value = (spanning(x.astype(work), box, keys) for x in (scores, value))
        weights = _softmax(scores, tuple(keys), op.zero_masked is not None)
        write.write(result, box, contract(weights, value, keys))
    return [result]
