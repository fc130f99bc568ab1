"""`layline-ragged-fuse-horizontally` and `layline-ragged-balance`: how threads share the slices."""

from dataclasses import dataclass
from functools import reduce

from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i64
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from layline.dialects import ragged
from layline.dialects.diagnostics import remark
from layline.transforms.compute.extents import extent_of_index, materialize
from layline.transforms.compute.kernels import outside_values
from layline.transforms.ragged.axes import axes_of
from layline.transforms.ragged.building import Slices
from layline.transforms.ragged.regions import (
    compute_ops,
    is_flat,
    maps_by_function,
    maps_in,
    ops_in,
    replace_inside,
    varies,
)
from layline.transforms.ragged.simplify import tidy

_MOST_OPS = 8  # In one map, which bounds the time to compile it.


@dataclass(frozen=True)
class FuseHorizontallyPass(ModulePass):
    """Merges a `ragged.map` with the next, if that has as many slices and is independent of it.

    Threads then meet once rather than twice, and a slice that both read is still in the cache.
    """

    name = "layline-ragged-fuse-horizontally"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function, _ in maps_by_function(op):
            waiting: ragged.MapOp | None = None
            for each in list(function.body.ops):
                if waiting and not set(waiting.results).isdisjoint(outside_values(each)):
                    waiting = None
                if isinstance(each, ragged.MapOp):
                    if not (is_flat(each) and ragged.schedule_of(each).fuse_horizontally):
                        waiting = None
                    else:
                        waiting = _merge(waiting, each) if waiting and _fit(waiting, each) else each


def _fit(first: ragged.MapOp, second: ragged.MapOp) -> bool:
    return (
        extent_of_index(first.count) == extent_of_index(second.count)
        and first.attributes == second.attributes
        and sum(len(compute_ops(op.body.block)) for op in (first, second)) <= _MOST_OPS
    )


def _merge(first: ragged.MapOp, second: ragged.MapOp) -> ragged.MapOp:
    types = [*first.result_types, *second.result_types]
    merged = ragged.MapOp(second.count, [*first.sizes, *second.sizes], types)
    merged.attributes.update(first.attributes)
    merged.location, merged.index.name_hint = first.location, first.index.name_hint
    Builder(InsertPoint.before(second)).insert(merged)
    remark(second, "runs in one loop with the map before it")
    for op, shift in ((first, 0), (second, len(first.results))):
        for inner in list(op.body.ops):
            if isinstance(inner, ragged.StoreOp):
                inner.output = IntegerAttr(inner.output.value.data + shift, i64)
            if not isinstance(inner, ragged.WorkOp):
                inner.detach()
                merged.body.block.add_op(inner)
        replace_inside(merged, {op.index: merged.index})
        Rewriter.replace_op(op, [], merged.results[shift : shift + len(op.results)])
    tidy(merged)
    return merged


@dataclass(frozen=True)
class BalancePass(ModulePass):
    """States each slice's work, so that threads get equal work rather than equally many slices.

    An op's work is the number of points in its loops.
    """

    name = "layline-ragged-balance"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each in filter(is_flat, maps_in(op)):
            block = each.body.block
            if not ragged.schedule_of(each).balance or ops_in(block, ragged.WorkOp):
                continue
            loops = [[axis.extent for axis in axes_of(inner)] for inner in compute_ops(block)]
            if not any(varies(extent, block) for extents in loops for extent in extents):
                continue
            region, outside = Slices(each), Builder(InsertPoint.before(each))
            points = (
                region.sizes.product(
                    n if isinstance(n, int) else materialize(outside, n) for n in e
                )
                for e in loops
            )
            region.add(ragged.WorkOp(region.sizes.value(reduce(region.sizes.add, points))))
