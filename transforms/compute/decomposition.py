"""Spells the `nn` ops out in `linalg.generic`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import inf, prod

from xdsl.builder import Builder
from xdsl.dialects.builtin import AnyFloat, LocationAttr, f32, i64
from xdsl.ir import Attribute, Operation, SSAValue

from layline.dialects import nn
from layline.dialects.diagnostics import error_at
from layline.dialects.tensor_types import tensor_type
from layline.transforms.compute.casts import converted
from layline.transforms.compute.expressions import (
    INDEX,
    Accumulator,
    Apply,
    Captured,
    Constant,
    Expr,
    Position,
    Read,
    apply,
    compare,
    reindex,
)
from layline.transforms.compute.extents import Extent, empty, extent_of, extents_of, materialize
from layline.transforms.compute.indexing import Affine, indices_of, loop_indices
from layline.transforms.compute.nests import Nest, Output
from layline.transforms.compute.scalar_regions import Check, OpaqueOpError, read_block

_add, _subtract, _multiply, _divide = (
    partial(apply, f"arith.{name}f") for name in ("add", "sub", "mul", "div")
)


@dataclass
class LoopSpace:
    """Writes generics over some of one op's loops. Expressions keep the op's loop numbers."""

    builder: Builder
    extents: Sequence[Extent]
    location: LocationAttr

    def store(self, value: Expr, loops: Sequence[int], checks: Sequence[Check] = ()) -> Read:
        init = empty(self.builder, [self.extents[loop] for loop in loops], value.type)
        return self.update(init, value, loops, (), checks)

    def reduce(
        self, name: str, start: float, value: Expr, loops: Sequence[int], over: Sequence[int]
    ) -> Read:
        init = self.store(Constant(start, value.type), loops).tensor
        return self.update(init, apply(name, Accumulator(0, value.type), value), loops, over)

    def update(
        self,
        init: SSAValue,
        value: Expr,
        loops: Sequence[int],
        over: Sequence[int],
        checks: Sequence[Check] = (),
    ) -> Read:
        order = [*loops, *over]
        output = Output(init, loop_indices(loops), value)
        nest = Nest((), frozenset(), (output,), tuple(checks), self.location).reindex(
            {loop: Affine.of_loop(place) for place, loop in enumerate(order)},
            [self.extents[loop] for loop in order],
            frozenset(range(len(loops), len(order))),
        )
        return Read(nest.build(self.builder).results[0], output.indices)

    def mean(self, value: Expr, loops: Sequence[int], over: Sequence[int]) -> Expr:
        sizes = [self.extents[loop] for loop in over]
        static = prod(size for size in sizes if isinstance(size, int))
        count: Expr = Constant(float(static), value.type)
        if dynamic := [materialize(self.builder, n) for n in sizes if not isinstance(n, int)]:
            factors: list[Expr] = [Constant(static, INDEX), *map(Captured, dynamic)]
            total = Apply("arith.index_cast", (reduce(partial(apply, "arith.muli"), factors),), i64)
            count = Apply("arith.sitofp", (total,), value.type)
        return _divide(self.reduce("arith.addf", 0.0, value, loops, over), count)

    def softmax(
        self, x: Expr, loops: Sequence[int], over: Sequence[int], zero_masked: bool
    ) -> Expr:
        zero, one = Constant(0.0, x.type), Constant(1.0, x.type)
        # A NaN reaches the result through the sum, so the faster maximum will do.
        largest: Expr = self.reduce("arith.maxnumf", -inf, x, loops, over)
        if zero_masked:
            masked = compare("arith.cmpf", "oeq", largest, Constant(-inf, x.type))
            largest = apply("arith.select", masked, zero, largest)
        weight = apply("math.exp", _subtract(x, largest))
        total = self.reduce("arith.addf", 0.0, weight, loops, over)
        scale: Expr = _divide(one, total)
        if zero_masked:
            scale = apply("arith.select", compare("arith.cmpf", "oeq", total, zero), zero, scale)
        return _multiply(weight, scale)


def _working_type(element: Attribute) -> Attribute:
    return f32 if isinstance(element, AnyFloat) and element.bitwidth < 32 else element


def _decompose_row_op(op: nn.RowOp, builder: Builder) -> SSAValue:
    space = LoopSpace(builder, extents_of(op.input), op.location)
    everything, row = range(len(space.extents)), op.row_axes
    outer = [loop for loop in everything if loop not in row]
    element = tensor_type(op.input).element_type
    x = converted(Read(op.input, loop_indices(everything)), _working_type(element))
    if isinstance(op, nn.SoftmaxOp):
        y = space.softmax(x, outer, row, op.zero_masked is not None)
    else:
        assert isinstance(op, nn.NormOp)
        if isinstance(op, nn.LayerNormOp):
            x = _subtract(x, space.mean(x, outer, row))
        spread = _add(
            space.mean(_multiply(x, x), outer, row), Constant(op.epsilon.value.data, x.type)
        )
        y = _multiply(x, apply("math.rsqrt", spread))
    return space.store(converted(y, element), everything).tensor


def attention_extents(op: nn.AttentionOp) -> list[Extent]:
    sources = map(op.source_of_loop, range(op.indexing_maps.data[0].data.num_dims))
    return [extent_of(*source) for source in sources if source is not None]


def attention_reads(op: nn.AttentionOp) -> list[Read]:
    """The query, key, value and extras."""
    pairs = zip(op.operands, op.indexing_maps, strict=False)
    return [Read(operand, indices_of(attr.data)) for operand, attr in pairs]


def _decompose_attention(op: nn.AttentionOp, builder: Builder) -> SSAValue:
    space = LoopSpace(builder, attention_extents(op), op.location)
    outer, keys, depth, columns = op.loops()
    work = _working_type(op.score_type)
    query, key, value, *extras = attention_reads(op)
    product = _multiply(converted(query, work), converted(key, work))
    raw = space.reduce("arith.addf", 0.0, product, outer + keys, depth)
    (score,), checks = read_block(op.body.block, [converted(raw, op.score_type), *extras])
    scores = space.store(converted(score, work), outer + keys, checks)
    weights = space.softmax(scores, outer, keys, op.zero_masked is not None)
    weighted = _multiply(space.store(weights, outer + keys), converted(value, work))
    total = space.reduce("arith.addf", 0.0, weighted, outer + columns, keys)
    order = [index.loop or 0 for index in indices_of(op.indexing_maps.data[-1].data)]
    return space.store(converted(total, tensor_type(op.result).element_type), order).tensor


def _decompose_scan(op: nn.ScanOp, builder: Builder) -> SSAValue:
    """linalg cannot carry a value along a parallel loop, so each element redoes its prefix."""
    extents, axis = extents_of(op.input), op.axis.value.data
    everything, step = range(len(extents)), len(extents)
    space = LoopSpace(builder, [*extents, extents[axis]], op.location)
    own = Read(op.input, loop_indices(everything))
    (x,) = reindex([own], loop_indices(step if loop == axis else loop for loop in everything))
    total = Accumulator(0, x.type)
    (combined,), checks = read_block(op.body.block, [total, x])
    if checks:
        raise error_at(op, "nn.scan cannot be decomposed while its region holds an assertion")
    position, end = Position(Affine.of_loop(step)), Position(Affine.of_loop(axis))
    later = apply("arith.select", compare("arith.cmpi", "sle", position, end), combined, total)
    first = compare("arith.cmpi", "eq", position, Constant(0, INDEX))
    init = space.store(own, everything).tensor
    return space.update(init, apply("arith.select", first, x, later), everything, [step]).tensor


def decompose(op: Operation, builder: Builder) -> SSAValue | None:
    """Inserts generics that compute an `nn` op's result, in row-major layout."""
    try:
        if isinstance(op, nn.RowOp):
            return _decompose_row_op(op, builder)
        if isinstance(op, nn.AttentionOp):
            return _decompose_attention(op, builder)
        if isinstance(op, nn.ScanOp):
            return _decompose_scan(op, builder)
    except OpaqueOpError as error:
        raise error_at(error.op, f"{error.op.name} is not supported inside {op.name}") from None
    return None
