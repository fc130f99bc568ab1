"""Restates attention over packed sequences as one op, so that the packed keys are one matrix.

Each sequence's queries then attend to all the keys, through a mask. The cores skip what is masked.
"""

from xdsl.builder import Builder
from xdsl.dialects import arith
from xdsl.dialects.builtin import AffineMapAttr, AnyFloat, FloatAttr, UnitAttr, i1
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap
from xdsl.rewriter import InsertPoint, Rewriter

from layline.dialects import nn
from layline.dialects.ragged import LookupOp, MapOp, OffsetsOp, SliceOp, StoreOp
from layline.targets.pim.matching import SEGMENTED, match
from layline.transforms.arguments.stored_arguments import argument_attributes, stored_types
from layline.transforms.compute.expressions import (
    INDEX,
    Apply,
    Expr,
    Position,
    Read,
    apply,
    compare,
)
from layline.transforms.compute.extents import extent_of, extent_of_index
from layline.transforms.compute.indexing import Affine
from layline.transforms.compute.nests import Nest


def _entry_of(value: SSAValue, index: SSAValue) -> SSAValue | None:
    """The table, if `value` is its entry for this slice."""
    lookup = value.owner
    return lookup.table if isinstance(lookup, LookupOp) and lookup.position is index else None


def _is_packed_resident(part: SliceOp, function: FuncOp) -> bool:
    """A kernel's declarations are checked at each call, so its slices are in range."""
    source = part.source
    return (
        isinstance(source, BlockArgument)
        and source.index in stored_types(function)
        and "ragged.declared" in argument_attributes(function, source.index)
        and (part.fused, len(part.sizes)) == (1, 1)
    )


def _mask(builder: Builder, op: MapOp, keys: SSAValue, offsets: OffsetsOp) -> SSAValue:
    def entry(table: SSAValue, index: Affine) -> Expr:
        read = Read(table, (index,))
        return read if read.type == INDEX else Apply("arith.index_cast", (read,), INDEX)

    sequence, token = Affine.of_loop(0), Position(Affine.of_loop(1))
    end = entry(offsets.table, sequence + 1)
    start = apply("arith.subi", end, entry(offsets.lengths[0], sequence))
    bounds = compare("arith.cmpi", "sle", start, token), compare("arith.cmpi", "slt", token, end)
    extents = [extent_of_index(op.count), extent_of(keys, 0)]
    nest = Nest.elementwise(builder, extents, apply("arith.andi", *bounds), op.location)
    return nest.build(builder).results[0]


def join_segments(op: MapOp, function: FuncOp) -> None:
    """Leaves alone any map but one of a single attention on resident keys and values."""
    computing = [each for each in op.body.block.ops if not isinstance(each, LookupOp | SliceOp)]
    match computing:
        case [nn.AttentionOp(extras=()) as attention, StoreOp() as store]:
            parts = [value.owner for value in attention.operands]
        case _:
            return
    match parts:
        case [SliceOp(fused=0) as query, SliceOp() as key, SliceOp() as value]:
            windows = (query, key, value, store)
        case _:
            return
    if any(window.room or window.corner or window.layout for window in windows):
        return
    if not all(_is_packed_resident(part, function) for part in (key, value)):
        return
    starts, lengths = _entry_of(key.start, op.index), _entry_of(key.sizes[0], op.index)
    offsets = starts and starts.owner
    if not isinstance(offsets, OffsetsOp) or offsets.factors != [(lengths, 1)]:
        return
    maps = [attribute.data for attribute in attention.indexing_maps]
    token, sequence = maps[1].results[0], AffineDimExpr(maps[0].num_dims)
    inside = set(attention.body.block.args).union(*(each.results for each in attention.body.ops))
    if (
        match(attention) is None
        or (value.start, value.sizes[0]) != (key.start, key.sizes[0])
        or (query.start, store.start, store.fused) != (op.index, op.index, 0)
        or (store.part, len(op.results)) != (attention.result, 1)
        or maps[2].results[0] != token
        or token.used_dims() != set(attention.loops().keys)
        or any(
            operand not in inside and op.is_ancestor(operand.owner)
            for each in attention.body.ops
            for operand in each.operands
        )
    ):
        return

    builder, body = Builder(InsertPoint.before(op)), attention.body.clone()
    terminator = body.block.last_op
    assert terminator is not None
    score_type = attention.score_type
    assert isinstance(score_type, AnyFloat)
    hidden = arith.ConstantOp(FloatAttr(float("-inf"), score_type))
    masked = arith.SelectOp(body.block.insert_arg(i1, 1), terminator.operands[0], hidden)
    body.block.insert_ops_before([hidden, masked], terminator)
    terminator.operands[0] = masked.result
    indices = [
        (sequence, *maps[0].results),
        maps[1].results,
        maps[2].results,
        (sequence, token),
        (sequence, *maps[3].results),
    ]
    joined = nn.AttentionOp(
        [query.source, key.source, value.source, _mask(builder, op, key.source, offsets)],
        [AffineMapAttr(AffineMap(maps[0].num_dims + 1, 0, each)) for each in indices],
        body,
        op.result_types[0],
        zero_masked=True,  # A sequence without keys gives zeros.
    )
    joined.attributes[SEGMENTED], joined.location = UnitAttr(), attention.location
    Rewriter.replace_op(op, joined)
