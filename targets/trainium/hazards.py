"""Which earlier instructions an instruction must follow, because they touch the same addresses."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from layline.dialects.diagnostics import error_at
from layline.targets.trainium.program import (
    ENGINES,
    Buffer,
    Instruction,
    Program,
    buffers_of,
    executed_count,
    instructions_in,
    unrolled,
)

MOST_INSTRUCTIONS = 5_000_000
ENGINE_NUMBERS = {name: number for number, name in enumerate(ENGINES)}

Clock = list[int]
"""For each engine, how many of its instructions are meant."""


def executed(program: Program, values: dict[Any, Any]) -> Iterator[Instruction]:
    """Every instruction as often as it runs, in the order of the text."""
    if executed_count(program.body) > MOST_INSTRUCTIONS:
        longest = max(program.body, key=lambda item: executed_count([item]))
        origin = next(instructions_in([longest])).origin
        assert origin is not None
        cause = f"the program would run more than {MOST_INSTRUCTIONS:,} instructions"
        raise error_at(origin, f"this op is too large: {cause}")
    return unrolled(program.body, values)


class _History:
    __slots__ = ("cells", "is_written", "owns", "touched", "written")

    def __init__(self, cells: slice) -> None:
        self.cells, self.owns, self.is_written = cells, False, False
        self.touched, self.written = [0] * len(ENGINES), [0] * len(ENGINES)


class Hazards:
    """Tracks whole buffers. One that moves into an address inherits all that happened there."""

    def __init__(self, program: Program) -> None:
        placed = [buffer for buffer in buffers_of(program) if buffer.address is not None]
        bounds = defaultdict[str, set[int]](set)
        for buffer in placed:
            start = buffer.address or 0
            bounds[buffer.space] |= {start, start + buffer.nbytes}
        cells = {
            space: {at: n for n, at in enumerate(sorted(own))} for space, own in bounds.items()
        }
        self._owners = {space: np.full(len(own), -1) for space, own in cells.items()}
        self._numbers = {buffer: number for number, buffer in enumerate(placed)}
        self._histories: list[_History] = []
        for buffer in placed:
            own, start = cells[buffer.space], buffer.address or 0
            self._histories.append(_History(slice(own[start], own[start + buffer.nbytes])))
        self.counts: Clock = [0] * len(ENGINES)
        """The instructions of each engine so far."""
        self.arrivals: list[Buffer] = []
        """The buffers that the latest instruction moved into their addresses."""
        self.unwritten: Buffer | None = None
        """One that it read, although nothing has written it since it moved in."""

    def _history(self, buffer: Buffer) -> _History:
        number = self._numbers[buffer]
        history = self._histories[number]
        if not history.owns:
            owners = self._owners[buffer.space][history.cells]
            for other in (self._histories[n] for n in set(owners.tolist()) if n >= 0):
                other.owns = False
                history.touched = list(map(max, history.touched, other.touched, strict=True))
            history.written, owners[:] = list(history.touched), number
            history.owns, history.is_written = True, False
            self.arrivals.append(buffer)
        return history

    def visit(self, op: Instruction, values: Mapping[Any, Any]) -> tuple[Clock, int]:
        """Records an instruction. Returns what it must follow, and the latest instruction of its
        own engine whose result it reads."""
        engine = ENGINE_NUMBERS[op.engine]
        now = self.counts[engine] = self.counts[engine] + 1
        needed, self.arrivals, self.unwritten = [0] * len(ENGINES), [], None
        for tile in op.reads:
            if not tile.buffer.is_input:
                buffer = values.get(tile.buffer, tile.buffer)
                history = self._history(buffer)
                needed, history.touched[engine] = (
                    list(map(max, needed, history.written, strict=True)),
                    now,
                )
                self.unwritten = self.unwritten if history.is_written else buffer
        own = needed[engine]
        for tile in op.results:
            history = self._history(values.get(tile.buffer, tile.buffer))
            needed = list(map(max, needed, history.touched, strict=True))
            history.touched[engine] = history.written[engine] = now
            history.is_written = True
        needed[engine] = 0
        return needed, own
