"""Checking a placement against a problem, without the solver's machinery."""

from bisect import bisect_left
from collections.abc import Sequence

from layline.solvers.allocation.problem import Buffer, Conflict, Problem


def _broken_rule(problem: Problem, buffer: Buffer, offset: int) -> str | None:
    end, bank_size = offset + buffer.size, problem.bank_size
    if offset < 0 or (problem.capacity is not None and end > problem.capacity):
        return "lies outside the memory"
    if offset % buffer.alignment:
        return "is misaligned"
    if buffer.offset not in (None, offset):
        return "is not at its pinned offset"
    if any(max(offset, begin) < min(end, stop) for begin, stop in problem.reserved):
        return "touches a reserved range"
    if bank_size and buffer.size <= bank_size < offset % bank_size + buffer.size:
        return "straddles two banks"
    if bank_size and buffer.bank not in (None, offset // bank_size):
        return "is not in its pinned bank"
    return None


def _overlap(buffers: Sequence[Buffer], offsets: Sequence[int]) -> Conflict | None:
    events = sorted(
        (moment, born, (offset + bottom, offset + top, index))
        for index, (buffer, offset) in enumerate(zip(buffers, offsets, strict=True))
        for lower, upper, bottom, top in buffer.pieces()
        for moment, born in ((lower, True), (upper, False))
    )
    live: list[tuple[int, int, int]] = []
    for moment, born, piece in events:
        position = bisect_left(live, piece)
        if not born:
            del live[position]
            continue
        for bottom, top, other in live[max(position - 1, 0) : position + 1]:
            if bottom < piece[1] and piece[0] < top:
                return Conflict("two buffers overlap", tuple(sorted((other, piece[2]))), moment)
        live.insert(position, piece)
    return None


def find_violation(problem: Problem, offsets: Sequence[int]) -> Conflict | None:
    """A rule that the offsets break, if there is one."""
    buffers = problem.buffers
    for index, (buffer, offset) in enumerate(zip(buffers, offsets, strict=True)):
        if rule := _broken_rule(problem, buffer, offset):
            return Conflict(f"a buffer {rule}", (index,), buffer.lower)
    for pairs, grain, shared in (
        (problem.separations, 1, "an address"),
        (problem.bank_separations, problem.bank_size or 1, "a bank"),
    ):
        for pair in pairs:
            first = max(offsets[i] // grain for i in pair)
            last = min((offsets[i] + buffers[i].size - 1) // grain for i in pair)
            if first <= last and all(buffers[i].size for i in pair):
                return Conflict(f"two separated buffers share {shared}", tuple(pair))
    return _overlap(buffers, offsets)
