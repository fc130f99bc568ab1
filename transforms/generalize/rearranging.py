"""Packing, unpacking, and padding with anything but a constant."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from xdsl.builder import ImplicitBuilder
from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, ArrayAttr, IndexType, IntegerAttr, TensorType, i64
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from layline.dialects.element_types import scalar_type
from layline.dialects.tensor_types import shape_of
from layline.dialects.upstream.composite import PackOp, TilingOp, UnpackOp
from layline.dialects.upstream.loops import projection
from layline.transforms.compute.extents import mixed_list
from layline.transforms.compute.index_builder import Size
from layline.transforms.generalize.building import (
    Expansion,
    Values,
    combine,
    dynamic,
    elementwise,
    empty,
    index,
    replay,
    sizes_of,
    static,
)
from layline.transforms.generalize.loops import positions

_add, _subtract, _multiply = (
    partial(combine, kind) for kind in (arith.AddiOp, arith.SubiOp, arith.MuliOp)
)


def _pad(source: SSAValue, low: Sequence[Size], high: Sequence[Size], fill: SSAValue) -> SSAValue:
    body = Block(arg_types=[IndexType()] * len(low))
    with ImplicitBuilder(body):
        tensor.YieldOp(fill)
    parts = zip(static(low), shape_of(source), static(high), strict=True)
    shape = [DYNAMIC_INDEX if DYNAMIC_INDEX in sizes else sum(sizes) for sizes in parts]
    amounts = dynamic(low), dynamic(high), Region(body), static(low), static(high)
    return tensor.PadOp(source, *amounts, TensorType(fill.type, shape)).result


def _insert(part: SSAValue, whole: SSAValue, offsets: Sequence[Size]) -> SSAValue:
    sizes = sizes_of(part)
    return tensor.InsertSliceOp.get(
        part,
        whole,
        static(sizes),
        static(offsets),
        offsets=dynamic(offsets),
        sizes=dynamic(sizes),
    ).result


def _has_computed_fill(op: Operation) -> bool:
    if not isinstance(op, tensor.PadOp):
        return False
    *others, terminator = op.region.block.ops
    return bool(others) or not isinstance(terminator.operands[0].owner, arith.ConstantOp)


def _computed_pad(op: tensor.PadOp) -> Values:
    body, element = op.region.block, scalar_type(op.result.type)
    low, high = mixed_list(op.static_low, op.low), mixed_list(op.static_high, op.high)
    if isinstance(body.first_op, arith.ConstantOp) and body.first_op.next_op is body.last_op:
        fill = replay(body, body.args)[0]
        if isinstance(fill.owner, arith.ConstantOp):
            return [_pad(op.source, low, high, fill)]
    inner = sizes_of(op.source)
    outer = [_add(_add(a, n), b) for a, n, b in zip(low, inner, high, strict=True)]

    def border(offsets: Sequence[Size], sizes: Sequence[Size]) -> SSAValue:
        def compute(_: Values) -> Values:
            here = map(_add, positions(len(sizes)), offsets, strict=True)
            return replay(body, [index(position) for position in here])

        return elementwise([], [empty(sizes, element)], compute)[0]

    origin: list[Size] = [0] * len(outer)
    if all(argument.first_use is None for argument in body.args):
        return [_insert(op.source, border(origin, outer), low)]
    # The body may be undefined inside the source, so it runs on each border alone.
    result = _insert(op.source, empty(outer, element), low)
    for axis in range(len(outer)):
        for start, width in ((0, low[axis]), (_add(low[axis], inner[axis]), high[axis])):
            if width != 0:
                offsets = [*low[:axis], start, *origin[axis + 1 :]]
                part = border(offsets, [*inner[:axis], width, *outer[axis + 1 :]])
                result = _insert(part, result, offsets)
    return [result]


class _Tiles:
    """The plain tensor with each tiled dimension split in place, into tiles and then a tile."""

    def __init__(self, op: TilingOp, packed: SSAValue) -> None:
        outer, tiled = list(op.outer_order), op.inner_dims_pos.get_values()
        groups = [
            [outer.index(axis), *([len(outer) + tiled.index(axis)] if axis in tiled else [])]
            for axis in range(len(outer))
        ]
        packed_sizes = sizes_of(packed)
        self.packed_axes = [axis for group in groups for axis in group]
        self.sizes = [packed_sizes[axis] for axis in self.packed_axes]
        self.padded_sizes = [
            _multiply(*(packed_sizes[axis] for axis in group))
            if group[1:]
            else packed_sizes[group[0]]
            for group in groups
        ]
        ends = accumulate(map(len, groups))
        self.reassociation = ArrayAttr(
            ArrayAttr(IntegerAttr(axis, i64) for axis in range(end - len(group), end))
            for group, end in zip(groups, ends, strict=True)
        )


def _shaped(element: Attribute, sizes: Sequence[Size]) -> TensorType:
    return TensorType(element, static(sizes))


def _pack(op: PackOp) -> Values:
    tiles, source = _Tiles(op, op.dest), op.source
    if op.padding is not None:
        high = list(map(_subtract, tiles.padded_sizes, sizes_of(source), strict=True))
        if any(amount != 0 for amount in high):
            source = _pad(source, [0] * len(high), high, op.padding)
    if tiles.sizes:
        type = _shaped(scalar_type(source.type), tiles.sizes)
        sizes = dynamic(tiles.sizes), tiles.reassociation, static(tiles.sizes)
        source = tensor.ExpandShapeOp(source, *sizes, type).result
    return elementwise(
        [source], [op.dest], tuple, [projection(len(tiles.sizes), tiles.packed_axes)]
    )


def _unpack(op: UnpackOp) -> Values:
    tiles, element = _Tiles(op, op.source), scalar_type(op.source.type)
    rank = len(tiles.sizes)
    order = projection(rank, map(tiles.packed_axes.index, range(rank)))
    padded = tensor.CollapseShapeOp.create(
        operands=elementwise([op.source], [empty(tiles.sizes, element)], tuple, [order]),
        result_types=[_shaped(element, tiles.padded_sizes)],
        properties={"reassociation": tiles.reassociation},
    ).result
    sizes = sizes_of(op.dest)
    if sizes == tiles.padded_sizes:
        return [padded]
    origin, steps = [0] * len(sizes), [1] * len(sizes)
    return tensor.ExtractSliceOp(padded, origin, sizes, steps, _shaped(element, sizes)).results


PATTERNS = [
    Expansion(_has_computed_fill, _computed_pad),
    Expansion(lambda op: isinstance(op, PackOp), _pack),
    Expansion(lambda op: isinstance(op, UnpackOp), _unpack),
]
