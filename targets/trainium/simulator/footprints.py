"""The exact addresses that tiles cover."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from layline.dialects.diagnostics import error_at
from layline.targets.trainium.hazards import ENGINE_NUMBERS, Clock, executed
from layline.targets.trainium.program import (
    ENGINES,
    HBM,
    Instruction,
    Loop,
    Pattern,
    Program,
    highest,
    instructions_in,
    unrolled,
    value_of,
)

_ROW = 1 << 32
"""On-chip partitions are taken to lie this many bytes apart."""
_ANCHOR = np.zeros(1, np.uint8)


def _overhang(tile: Pattern, evaluate: Any) -> bool:
    """`evaluate` gives a number's value, or an upper bound of it."""
    low = high = tile.offset
    for size, stride in tile.axes:
        reach = (size - 1) * stride
        low, high = (low + reach, high) if stride < 0 else (low, high + reach)
    return evaluate(low * -1) > 0 or evaluate(high) >= tile.buffer.size


def verify_bounds(program: Program) -> None:
    """Runs the loops only around tiles that the bounds of their variables leave in doubt."""
    for item in program.body:
        doubtful = {
            op: tiles
            for op in instructions_in([item])
            if (tiles := [t for t in (*op.results, *op.reads) if _overhang(t, highest)])
        }
        values: dict[Any, Any] = {}
        body = [item] if isinstance(item, Loop | Instruction) and doubtful else []
        for op in executed(Program([], [], list(body)), values):
            for tile in doubtful.get(op, ()):
                if _overhang(tile, lambda number, values=values: value_of(number, values)):
                    assert op.origin is not None
                    cause = f"its buffer of {tile.buffer.size} elements"
                    raise error_at(op.origin, f"a tile reaches outside {cause}")


def _footprint(op: Instruction, tile: Pattern, values: Mapping[Any, Any]) -> tuple[str, np.ndarray]:
    """An array at the tile's addresses. It lies in no real memory, so must never be read."""
    buffer = values.get(tile.buffer, tile.buffer)
    width = buffer.dtype.itemsize
    shape = [value_of(axis.size, values) for axis in tile.axes]
    strides = [axis.stride * width for axis in tile.axes]
    start = buffer.address + value_of(tile.offset, values) * width
    if buffer.space != HBM:
        start, strides[0] = start + value_of(tile.partition, values) * _ROW, _ROW
    elif op.opcode == "dma_indirect":
        start, shape, strides = buffer.address, [buffer.size], [width]
    return buffer.space, as_strided(_ANCHOR, (2, *shape, width), (start, *strides, 1))[1]


def first_clash(
    program: Program, suspects: Mapping[tuple[int, int], tuple[Clock, Clock]]
) -> tuple[Instruction, Instruction] | None:
    """Two unordered instructions of which one writes a byte that the other touches.

    `suspects` has, by engine and position, the instructions that are unordered with another on
    the same buffer: what each is known to follow, and what it would have to.
    """
    values: dict[Any, Any] = {}
    streams: list[list[tuple[Instruction, list[tuple[bool, str, np.ndarray]]]]]
    streams = [[] for _ in ENGINES]
    for op in unrolled(program.body if suspects else [], values):
        tiles = [(True, tile) for tile in op.results] + [(False, tile) for tile in op.reads]
        own = [(w, *_footprint(op, tile, values)) for w, tile in tiles if not tile.buffer.is_input]
        engine = ENGINE_NUMBERS[op.engine]
        known, needed = suspects.get((engine, len(streams[engine])), ((), ()))
        for stream, first, last in zip(streams, known, needed, strict=False):
            for earlier, theirs in reversed(stream[first:last]):
                if any(
                    (writes or wrote) and space == other_space and np.shares_memory(ours, other)
                    for writes, space, ours in own
                    for wrote, other_space, other in theirs
                ):
                    return op, earlier
        streams[engine].append((op, own))
    return None
