"""Choosing and running the allocation strategies."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from layline.solvers.allocation.problem import Allocation, Conflict, Problem

STRATEGIES = ("auto", "telamalloc", "greedy")


def _first_fit(problem: Problem, order: list[int]) -> list[int] | None:
    buffers, bank = problem.buffers, problem.bank_size
    offsets = [-1] * len(buffers)
    placed = np.zeros((4, sum(2 * len(b.gaps) + 1 for b in buffers)), np.int64)
    count = 0
    for index in order:
        buffer = buffers[index]
        taken = [(a - buffer.size, b) for a, b in problem.reserved]
        for pairs, unit in ((problem.separations, 1), (problem.bank_separations, bank or 1)):
            for other in (a + b - index for a, b in pairs if index in (a, b)):
                if (at := offsets[other]) >= 0:
                    end = -(-(at + buffers[other].size) // unit) * unit
                    taken.append((at // unit * unit - buffer.size, end))
        live = placed[:, :count]
        for lower, upper, first, end in buffer.pieces():
            near = live[2:, (live[0] < upper) & (live[1] > lower)]
            taken += zip((near[0] - end).tolist(), (near[1] - first).tolist(), strict=True)
        at = buffer.offset or (buffer.bank or 0) * (bank or 0)
        for below, above in [*sorted(taken), (1 << 62, 0)]:
            at += -at % buffer.alignment
            while bank and buffer.size <= bank < at % bank + buffer.size:
                at += -at % bank
                at += -at % buffer.alignment
            if at <= below:
                break
            at = max(at, above)
        if buffer.offset not in (None, at) or (bank and buffer.bank not in (None, at // bank)):
            return None
        offsets[index] = at
        for lower, upper, first, end in buffer.pieces():
            placed[:, count] = lower, upper, at + first, at + end
            count += 1
    return offsets


def allocate(
    problem: Problem,
    strategy: str = "auto",
    *,
    minimize: bool = False,
    time_limit: float | None = None,
    steps: int | None = None,
    seed: int = 0,
) -> Allocation:
    """Gives each buffer an offset."""
    start, buffers = time.perf_counter(), problem.buffers
    order = sorted(
        range(len(buffers)),
        key=lambda i: (buffers[i].offset is None, buffers[i].bank is None, -buffers[i].size),
    )
    offsets = _first_fit(problem, order)
    if offsets is None:
        return Allocation("timeout")
    peak = max((at + b.size for at, b in zip(offsets, buffers, strict=True)), default=0)
    if problem.capacity is None or peak <= problem.capacity:
        return Allocation("solved", tuple(offsets), peak, seconds=time.perf_counter() - start)
    for moment in sorted({b.lower for b in buffers}):
        live = {
            i: end - first
            for i, b in enumerate(buffers)
            for lower, upper, first, end in b.pieces()
            if lower <= moment < upper
        }
        if (load := sum(live.values())) > problem.capacity:
            reason = f"{load} bytes are alive at once, and the capacity is {problem.capacity}"
            return Allocation("infeasible", conflict=Conflict(reason, tuple(live), moment))
    return Allocation("timeout")


def choose_spills(
    problem: Problem, costs: Sequence[float]
) -> tuple[tuple[int, ...], Allocation]:
    """Cheap buffers to leave out, and an allocation of the rest."""
    buffers, spilled = list(problem.buffers), []
    while (result := allocate(replace(problem, buffers=buffers))).status != "solved":
        suspects = result.conflict.buffers if result.conflict else range(len(buffers))
        movable = [i for i in suspects if i not in spilled and costs[i] < float("inf")]
        if not movable:
            break
        spilled.append(min(movable, key=costs.__getitem__))
        buffers[spilled[-1]] = type(buffers[0])(0, 0, 0)
    return tuple(sorted(spilled)), result
