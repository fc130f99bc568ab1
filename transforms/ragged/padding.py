"""`layline-ragged-pad-loops` and `layline-ragged-split`: two ways to be rid of partial tiles."""

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from layline.dialects import ragged
from layline.dialects.diagnostics import remark
from layline.dialects.tensor_types import shape_of
from layline.transforms.compute.dead_code import remove_dead_ops
from layline.transforms.compute.effects import can_fail
from layline.transforms.compute.extents import extents_of, materialize
from layline.transforms.ragged.axes import Axis, axes_of, resized, resized_sizes
from layline.transforms.ragged.building import Slices
from layline.transforms.ragged.regions import compute_ops, is_flat, maps_in, ops_in, windows_of
from layline.transforms.ragged.sizes import schedule_along


@dataclass(frozen=True)
class PadLoopsPass(ModulePass):
    """Runs each loop over an extent with `pad_loops` in its schedule on to a multiple of that.

    A loop is padded only if all the storage that it touches is, and never if it is a reduction or
    could fail, so what lies in the padding cannot reach a result.
    """

    name = "layline-ragged-pad-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _follow_schedules(op, "pad_loops", _pad)


@dataclass(frozen=True)
class SplitPass(ModulePass):
    """Splits ops along an extent with `split` in its schedule: into whole tiles, and a tail.

    Both halves stay in one map, so they are horizontally fused.
    """

    name = "layline-ragged-split"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _follow_schedules(op, "split", _split)


def _follow_schedules(
    module: ModuleOp, setting: str, rewrite: Callable[[Slices, Operation], None]
) -> None:
    """Rewrites the ops of the maps that have this setting, which is then cleared."""
    for op in filter(is_flat, maps_in(module)):
        lookups = ops_in(op.body.block, ragged.LookupOp)
        scheduled = [each for each in lookups if getattr(ragged.schedule_of(each), setting) > 1]
        for inner in compute_ops(op.body.block) if scheduled else ():
            rewrite(Slices(op), inner)
        for lookup in scheduled:
            rest = ragged.schedule_of(lookup)._replace(**{setting: 1})
            lookup.attributes[ragged.SCHEDULE] = ragged.ScheduleAttr(rest)
            if rest == ragged.Schedule():
                del lookup.attributes[ragged.SCHEDULE]
        remove_dead_ops(op.body.block)


def padded_axes(op: Operation) -> list[Axis]:
    """The axes that a schedule pads, and that may run on into padding."""
    axes = [a for a in axes_of(op) if a.is_free and schedule_along(a.extent).pad_loops > 1]
    return [] if can_fail(op) else axes


def _windows_along(op: Operation, axis: Axis) -> list[tuple[ragged.WindowOp, int]] | None:
    """None if the axis runs through a tensor that all slices share."""
    windows = windows_of(op)
    outside = (
        dim
        for dim in axis.dims
        if not isinstance(dim.tensor.owner, tensor.EmptyOp)
        and (dim.tensor in op.results or not op.is_ancestor(dim.tensor.owner))
    )
    found = [(windows.get(dim.tensor), dim.axis) for dim in outside]
    usable = [(w, n) for w, n in found if w is not None and shape_of(w.part)[n] < 0]
    return usable if len(usable) == len(found) else None


def _pad(region: Slices, op: Operation) -> None:
    for _ in padded_axes(op):
        # Each rewrite makes a new op, in which the axis just padded has no schedule.
        axis = next((a for a in padded_axes(op) if _has_room(op, a)), None)
        if axis is None:
            remark(op, "a loop is not padded, because the storage that it touches is not")
            return
        assert isinstance(axis.extent, SSAValue)
        multiple, sizes = schedule_along(axis.extent).pad_loops, region.sizes
        padded = sizes.value(sizes.multiply(sizes.divide_up(axis.extent, multiple), multiple))
        remark(op, f"pads a loop to a multiple of {multiple}")
        old, op = op, _restate(region, op, axis, padded, lambda window: window.place)
        _erase(old)


def _has_room(op: Operation, axis: Axis) -> bool:
    windows, multiple = _windows_along(op, axis), schedule_along(axis.extent).pad_loops
    return windows is not None and all(
        dim < window.fused
        and not (window.room or window.corner)
        and window.fused_layout.digits(dim)[0].granule % multiple == 0
        for window, dim in windows
    )


def _split(region: Slices, op: Operation) -> None:
    wanted = [axis for axis in axes_of(op) if schedule_along(axis.extent).split > 1]
    axis = next((axis for axis in wanted if _can_split(op, axis)), None)
    if axis is None:
        if wanted:
            remark(op, "is not split, because its positions along that extent are not independent")
        return
    assert isinstance(axis.extent, SSAValue)
    tile, sizes = schedule_along(axis.extent).split, region.sizes
    whole = sizes.value(sizes.multiply(sizes.divide(axis.extent, tile), tile))
    tail = region.add(arith.SubiOp(axis.extent, whole)).result

    def starting_at(first: SSAValue) -> Callable[[ragged.WindowOp], ragged.Place]:
        def place(window: ragged.WindowOp) -> ragged.Place:
            dynamic = _dynamic_sizes(region, window)
            fused = sum(size < 0 for size in shape_of(window.part)[: window.fused])
            corner = resized_sizes(window.part, [sizes.value(0)] * len(dynamic), axis, first)
            return window.place._replace(room=window.room or dynamic[:fused], corner=corner)

        return place

    _restate(region, op, axis, whole, starting_at(sizes.value(0)))
    _restate(region, op, axis, tail, starting_at(whole))
    remark(op, f"is split into whole tiles of {tile} and a tail")
    _erase(op)


def _can_split(op: Operation, axis: Axis) -> bool:
    windows = _windows_along(op, axis)
    return (
        axis.is_free
        and not axis.is_positional
        and windows is not None
        and all(not w.corner and len(w.fused_layout.factors) == w.fused for w, _ in windows)
    )


def _dynamic_sizes(region: Slices, window: ragged.WindowOp) -> list[SSAValue]:
    pairs = zip(extents_of(window.part), shape_of(window.part), strict=True)
    return [materialize(region.builder, extent) for extent, static in pairs if static < 0]


def _restate(
    region: Slices,
    op: Operation,
    axis: Axis,
    size: SSAValue,
    place_of: Callable[[ragged.WindowOp], ragged.Place],
) -> Operation:
    """Appends a copy of the op and its stores, over `size` positions of the axis."""
    windows, inputs = windows_of(op), dict[SSAValue, SSAValue]()
    for value, window in windows.items():
        if isinstance(window, ragged.SliceOp) and axis.position_in(value):
            sizes = resized_sizes(value, window.sizes, axis, size)
            part = ragged.SliceOp(window.source, place_of(window), sizes, value.type)
            inputs[value] = region.add(part).result
    copy = resized(op, axis, size, inputs, region.builder.insert)
    for old, new in zip(op.results, copy.results, strict=True):
        store = windows[old]
        assert isinstance(store, ragged.StoreOp)
        region.write(new, store.output.value.data, place_of(store))
    return copy


def _erase(op: Operation) -> None:
    for use in [use for result in op.results for use in result.uses]:
        Rewriter.erase_op(use.operation)
    Rewriter.erase_op(op)
