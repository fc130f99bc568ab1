"""Builds the tables that say which position each packed token is, once per call."""

from functools import partial, reduce
from typing import NamedTuple

from xdsl.builder import Builder
from xdsl.dialects import arith
from xdsl.dialects.builtin import LocationAttr, i1, i32, i64
from xdsl.ir import Attribute, Block, Region, SSAValue

from layline.dialects import nn, ragged
from layline.transforms.compute.decomposition import LoopSpace
from layline.transforms.compute.expressions import (
    INDEX,
    Apply,
    Captured,
    Constant,
    Expr,
    Gather,
    Position,
    Read,
    apply,
    compare,
)
from layline.transforms.compute.extents import Extent, materialize
from layline.transforms.compute.indexing import Affine, loop_indices
from layline.transforms.ragged.building import Slices, new_map
from layline.transforms.unpad.mask import Axes
from layline.transforms.unpad.plan import Plan
from layline.transforms.unpad.proofs import Whole

_BATCH, _POSITION = (Position(Affine.of_loop(loop)) for loop in range(2))
_equal = partial(compare, "arith.cmpi", "eq")
_both, _either = partial(apply, "arith.andi"), partial(apply, "arith.ori")


class Tables(NamedTuple):
    batch: Extent
    tokens: SSAValue
    """How many there are."""
    lengths: SSAValue
    offsets: SSAValue
    kept: SSAValue
    """For each position, 1 if it is computed."""
    ranks: SSAValue
    """For each position, how many of its sequence are kept, up to and including it."""
    sequences: SSAValue
    """For each token, the sequence that it belongs to."""
    positions: SSAValue
    """For each token, its position there."""
    only_real: bool
    """Whether padding is never kept, except as the one token of a batch that has no other."""

    def is_kept(self, batch: Expr, position: Expr) -> Expr:
        return compare("arith.cmpi", "ne", Gather(self.kept, (batch, position)), Constant(0, i32))

    def token_at(self, batch: Expr, position: Expr) -> Expr:
        """The token of a kept position. For any other, it is some token."""
        rank = cast(Gather(self.ranks, (batch, position)), i64)
        after = apply("arith.addi", Gather(self.offsets, (batch,)), rank)
        one = Constant(1, i64)
        return cast(apply("arith.subi", apply("arith.maxsi", after, one), one), INDEX)

    def counters(self, loops: Axes) -> dict[int, Expr]:
        """The old counters of `loops`, when the sequence loop has come to run over tokens."""
        token = loop_indices([loops.sequence])
        pairs = zip(loops, (self.sequences, self.positions), strict=True)
        return {n: cast(Read(table, token), INDEX) for n, table in pairs if n is not None}


def cast(value: Expr, type: Attribute) -> Expr:
    """An integer that is not negative, in a wider type or to or from an index."""
    return Apply(
        "arith.index_cast" if INDEX in (value.type, type) else "arith.extui", (value,), type
    )


def _negated(condition: Expr) -> Expr:
    return apply("arith.xori", condition, Constant(1, i1))


def _kept(plan: Plan, space: LoopSpace) -> tuple[Expr, bool]:
    mask, whole = plan.mask, plan.whole
    loops = Axes(None if mask.axes.batch is None else 0, 1)
    real = mask.is_real(loops)

    def anywhere(condition: Expr, outer: list[int]) -> Expr:
        over = [loop for loop in range(2) if loop not in outer]
        found = space.reduce("arith.maxsi", 0, cast(condition, i32), outer, over)
        return compare("arith.cmpi", "ne", found, Constant(0, i32))

    picked = [_equal(_POSITION, position) for position in plan.picked]
    others = list[Expr](picked)
    if Whole.EMPTY in whole or (Whole.EMPTY_IF_READ in whole and picked):
        others.append(_negated(anywhere(real, [0])))
    if Whole.UNUSUAL in whole:
        others.append(anywhere(_both(real, mask.is_unusual(loops)), [0]))
    if Whole.STRAY in whole and picked:
        others.append(anywhere(_both(reduce(_either, picked), _negated(real)), [0]))
    # Unpacking reads a token for every position, so there must be one.
    first = _both(*(_equal(counter, Constant(0, INDEX)) for counter in (_BATCH, _POSITION)))
    spare = _both(first, _negated(anywhere(real, [])))
    return reduce(_either, [real, spare, *others]), not others


def build_tables(plan: Plan, builder: Builder, location: LocationAttr) -> Tables:
    batch, length = plan.mask.batch, plan.mask.length
    space = LoopSpace(builder, [batch, length], location)
    condition, only_real = _kept(plan, space)
    kept = space.store(cast(condition, i32), [0, 1])
    lengths = space.reduce("arith.addi", 0, kept, [0], [1]).tensor
    body = Block(arg_types=[i32, i32])
    body.add_ops([total := arith.AddiOp(body.args[0], body.args[1]), nn.YieldOp(total)])
    scan, offsets = nn.ScanOp(kept.tensor, 1, Region(body)), ragged.OffsetsOp([lengths])
    for op in (*body.ops, builder.insert(scan), builder.insert(offsets)):
        op.location = location

    width = length if isinstance(length, int) else materialize(builder, length)
    op = new_map(builder, batch, [([offsets.total], i32)] * 2, location)
    slices = Slices(op)
    place = ragged.Place(slices.entry(offsets.table))
    ranks = Read(slices.read(scan.result, ragged.Place(op.index), [width]), loop_indices([1]))
    inner = LoopSpace(slices.builder, [slices.entry(lengths), width], location)
    slices.write(inner.store(cast(Captured(op.index), i32), [0]).tensor, 0, place)
    # Token k is at the first position whose rank exceeds k: the number of those whose does not.
    before = compare("arith.cmpi", "sle", ranks, cast(Position(Affine.of_loop(0)), i32))
    slices.write(inner.reduce("arith.addi", 0, cast(before, i32), [0], [1]).tensor, 1, place)

    values = offsets.total, lengths, offsets.table, kept.tensor, scan.result, *op.outputs
    for value, name in zip(values, Tables._fields[1:], strict=False):
        value.name_hint = name
    return Tables(batch, *values[:5], op.outputs[0], op.outputs[1], only_real)
