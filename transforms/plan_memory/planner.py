"""Replaces the allocations of one function by buffers in arenas."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i64
from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from layline.dialects.diagnostics import error_at, remark
from layline.dialects.memory import ArenaOp, BufferOp, Space
from layline.dialects.memory.arenas import required_alignment
from layline.dialects.memory.liveness import Liveness
from layline.dialects.memory.spaces import find_space
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.compute.index_builder import IndexBuilder, Size
from layline.transforms.plan_memory.allocations import Allocation, find_allocations
from layline.transforms.plan_memory.footprints import Footprints
from layline.transforms.plan_memory.placement import Placer
from layline.transforms.plan_memory.sizes import Hoisting, forward_sizes
from layline.transforms.plan_memory.spilling import can_spill, spill
from layline.transforms.plan_memory.stacking import stack


class Planner:
    def __init__(
        self,
        scope: func.FuncOp | ModuleOp,
        shapes: Sequence[str],
        footprints: Footprints,
        strategy: str,
    ) -> None:
        self._scope, self._footprints, self._strategy = scope, footprints, strategy
        forward_sizes(scope)
        self._liveness = Liveness(scope)
        self._hoisting = Hoisting(self._liveness)
        self._typical_sizes = partial(TypicalSizes, scope, shapes)
        self._buffers: list[tuple[Allocation, ArenaOp, Size]] = []

    def run(self) -> None:
        allocations, releases = find_allocations(self._liveness, self._hoisting)
        for space in self._spaces_in_spill_order(allocations):
            if members := [each for each in allocations if each.space == space.name]:
                self._plan_space(space, members)
        # Allocations and deallocations mark positions until every arena stands.
        for release in releases:
            Rewriter.erase_op(release)
        for allocation, arena, offset in self._buffers:
            _replace(allocation, arena, offset)

    def _spaces_in_spill_order(self, allocations: Sequence[Allocation]) -> list[Space]:
        spills_ahead: dict[Space, int] = {}
        for name in dict.fromkeys(allocation.space for allocation in allocations):
            chain = [find_space(allocations[0].op, name)]
            while (following := chain[-1].spill) is not None:
                chain.append(find_space(allocations[0].op, following))
            spills_ahead.update((space, ahead) for ahead, space in enumerate(reversed(chain)))
        return sorted(spills_ahead, key=lambda space: -spills_ahead[space])

    def _plan_space(self, space: Space, members: list[Allocation]) -> None:
        placer = self._placer(space)
        dynamic = [each for each in members if not each.is_static and self._admit(each, space)]
        static = [each for each in members if each.is_static]
        # Static buffers share addresses with dynamic ones, unless something restricts addresses.
        restricted = space.has_addresses or any(each.requests.offset is not None for each in static)
        fixed = placer.place(static) if static and (restricted or not dynamic) else {}
        stacked = dynamic if restricted or not dynamic else members
        if not fixed and not stacked:
            return
        top: Size = max((at + placer.size_of(each) for each, at in fixed.items()), default=0)
        for anchor, stage in self._stages([*fixed, *stacked]):
            offsets: dict[Allocation, Size] = {each: fixed[each] for each in stage if each in fixed}
            if rest := [each for each in stage if each not in fixed]:
                build = IndexBuilder.before(anchor)
                floor = build.largest([top, placer.floor]) if offsets or space.has_addresses else 0
                stacked_offsets, top = stack(placer.stacking_order(rest), floor, space, build)
                offsets |= stacked_offsets
                if space.capacity is not None:
                    message = (
                        f"buffers exceed the capacity of @{space.name}, {space.capacity} bytes"
                    )
                    build.check("ule", top, space.capacity, message)
            self._add_arena(space, top, offsets, anchor)

    def _placer(self, space: Space) -> Placer:
        occupied: dict[Operation, Sequence[tuple[int, int]]] = {}
        if space.has_addresses:
            calls = (op for op in self._liveness.ops if isinstance(op, func.CallOp))
            occupied = {call: self._footprints.of_call(call, space) for call in calls}
            earlier = self._footprints.of_arenas(self._liveness.ops, space)
            space = replace(space, reserved=(*space.reserved, *earlier))
        return Placer(space, self._liveness, self._typical_sizes, occupied, self._strategy)

    def _admit(self, allocation: Allocation, space: Space) -> bool:
        """Whether a dynamic buffer stays in its space."""
        if space.capacity is not None and space.spill is not None and can_spill(allocation):
            spill(allocation, space, "its size is only known at run time")
            return False
        if allocation.is_pinned:
            raise error_at(allocation.op, f"{allocation} needs a static size to be pinned")
        if space.banks > 1:
            message = f"{allocation} needs a static size to lie within a bank of @{space.name}"
            raise error_at(allocation.op, message)
        return True

    def _stages(self, members: list[Allocation]) -> list[tuple[Operation, list[Allocation]]]:
        """Groups buffers by the op before which their arena is allocated.

        There is one group, unless some size is unknown when the first buffer is needed.
        """
        position = self._liveness.position
        stages: list[tuple[Operation, list[Allocation]]] = []
        for allocation in sorted(members, key=lambda each: position[each.op]):
            ready = self._hoisting.ready_after(allocation.op)
            index = bisect_right(stages, ready, key=lambda stage: position[stage[0]])
            if index == len(stages):
                stages.append((self._hoisting.outermost(allocation.op), []))
            anchor, stage = stages[index]
            stage.append(allocation)
            if not allocation.is_static:
                self._hoisting.hoist(allocation.op.dynamic_sizes, anchor)
        return stages

    def _add_arena(
        self, space: Space, size: Size, offsets: dict[Allocation, Size], anchor: Operation
    ) -> None:
        alignment = max(required_alignment(allocation.op, space) for allocation in offsets)
        arena = ArenaOp(size, alignment, space.name)
        arena.arena.name_hint, arena.location = "arena", anchor.location
        Rewriter.insert_op(arena, InsertPoint.before(anchor))
        self._buffers += [(allocation, arena, offset) for allocation, offset in offsets.items()]
        extent = f"{size} bytes" if isinstance(size, int) else "a size computed on each call"
        remark(self._scope, f"{len(offsets)} buffers of @{space.name} share an arena of {extent}")


def _replace(allocation: Allocation, arena: ArenaOp, offset: Size) -> None:
    alloc = allocation.op
    buffer = BufferOp(arena.arena, offset, alloc.dynamic_sizes, allocation.type)
    buffer.attributes, buffer.location = dict(alloc.attributes), alloc.location
    if alignment := allocation.requests.alignment:
        buffer.attributes["alignment"] = IntegerAttr(alignment, i64)
    Rewriter.replace_op(alloc, buffer)
