"""Finds where each buffer of a lowered function lies, and for how long."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from math import prod

from xdsl.dialects.builtin import MemRefType
from xdsl.dialects.func import FuncOp

from layline.dialects import memory
from layline.dialects.memory.buffers import element_bytes
from layline.dialects.memory.liveness import Liveness, is_buffer
from layline.dialects.shapes import filled
from layline.report.charts import Block, Packing
from layline.report.dataflow import node_number
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.target.timeline import Placement, Timeline

_STEPS = "position among the ops that use memory"
_NAMING_OPS = (memory.ArenaOp, memory.BufferOp, memory.ConstantOp, memory.ViewOp)


def read_packings(
    function: FuncOp, shapes: Iterable[str], timeline: Timeline | None
) -> list[Packing]:
    """One for each memory space. `shapes` stand for dynamic arguments, as in `arg0=4x128`."""
    if timeline is not None and timeline.placements:
        placements, unit = timeline.placements, timeline.unit
    else:
        placements, unit = list(_planned(function, TypicalSizes(function, shapes))), _STEPS
    blocks: dict[str, list[Block]] = {}
    for space, op, offset, size, start, end in placements:
        node = node_number(op)
        name = "" if node is None else f"#{node}"
        blocks.setdefault(space, []).append(Block(name, start, end, offset, offset + size, node))
    arenas = (op.space for op in function.walk() if isinstance(op, memory.ArenaOp))
    capacities = {space.name: space.capacity for space in arenas}
    return [Packing(space, own, unit, capacities.get(space)) for space, own in blocks.items()]


def _planned(function: FuncOp, sizes: TypicalSizes) -> Iterator[Placement]:
    liveness = Liveness(function)
    is_step = (
        not isinstance(op, _NAMING_OPS) and any(map(is_buffer, op.operands)) for op in liveness.ops
    )
    steps = list(accumulate(is_step, initial=0))
    tops: dict[str, int] = {}
    for arena in liveness.ops:
        if not isinstance(arena, memory.ArenaOp):
            continue
        # Arenas of a space without addresses are separate allocations, so they are stacked.
        space = arena.space
        base = 0 if space.has_addresses else tops.get(space.name, 0)
        buffers = [use.operation for use in arena.arena.uses]
        for op in sorted(buffers, key=liveness.position.__getitem__):
            if not isinstance(op, memory.BufferOp) or not (alive := liveness.lifetime(op.result)):
                continue
            type: MemRefType = op.result.type
            count = prod(map(sizes, filled(type.get_shape(), op.sizes)))
            offset, size = base + sizes(op.offset), count * (element_bytes(type.element_type) or 0)
            tops[space.name] = max(tops.get(space.name, 0), offset + size)
            owner = op if node_number(op) is not None else liveness.ops[alive.start]
            yield Placement(space.name, owner, offset, size, steps[alive.start], steps[alive.stop])
