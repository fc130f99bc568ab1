"""Predicts a kernel's cycles from its loops, without unrolling them.

Each loop body is scheduled once, at mean tile sizes. Iterations then follow each other as closely
as the in-order engines, the shared ports and the number of rotating buffers allow.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from layline.targets.trainium.cycles import timing_of
from layline.targets.trainium.machine import Machine
from layline.targets.trainium.program import (
    HBM,
    SBUF,
    Instruction,
    Item,
    Loop,
    Rotation,
    instructions_in,
    mean,
)
from layline.targets.trainium.rules import PARTITIONS

AHEAD_SHARE = 1 / 16
"""Of SBUF, for each stream of tiles that DMA loads or stores."""
DMA_PRICE = 0.2
"""Even DMA that a kernel hides has a price, as it keeps later kernels from loading ahead."""

Spans = dict[Any, tuple[float, float]]


class _Schedule:
    """When a piece of code first and last uses each engine and buffer."""

    __slots__ = ("engines", "ports", "reads", "settled", "writes")

    def __init__(self) -> None:
        self.engines: Spans = {}
        self.reads: Spans = {}
        self.writes: Spans = {}
        self.ports = defaultdict[str, float](float)
        self.settled: set[Any] = set()
        """Buffers whose reuse an inner loop has accounted for."""

    def append(self, other: _Schedule) -> None:
        shift = 0.0
        for ours, theirs in ((self.engines, other.engines), (self.writes, other.reads)):
            for key, (first, _) in theirs.items():
                if key in ours:
                    shift = max(shift, ours[key][1] - first)
        for ours, theirs in zip(self.spans, other.spans, strict=True):
            for key, (first, last) in theirs.items():
                before = ours.get(key)
                ours[key] = (
                    (first + shift, last + shift)
                    if before is None
                    else (before[0], max(before[1], last + shift))
                )
        for port, busy in other.ports.items():
            self.ports[port] += busy
        self.settled |= other.settled

    @property
    def spans(self) -> tuple[Spans, Spans, Spans]:
        return self.engines, self.reads, self.writes

    @property
    def end(self) -> float:
        return max((last for spans in self.spans for _, last in spans.values()), default=0)

    def repeat(self, trips: float, steady: _Schedule) -> None:
        """`steady` is the same code once it no longer waits for its loads."""
        waits = [last - first for first, last in (self.engines | steady.engines).values()]
        for buffer in self.reads.keys() & self.writes.keys() - self.settled:
            known = steady if buffer in steady.writes and buffer in steady.reads else self
            first, last = known.writes[buffer]
            held = max(known.reads[buffer][1], last) - first
            waits.append(held / (len(buffer.buffers) if isinstance(buffer, Rotation) else 1))
            self.settled.add(buffer)
        added = (trips - 1) * max((*waits, *self.ports.values()), default=0)
        for spans in self.spans:
            for key, (first, last) in spans.items():
                spans[key] = first, last + added
        for port in self.ports:
            self.ports[port] *= trips


def _of_instruction(op: Instruction, machine: Machine, is_early: bool) -> _Schedule:
    busy, before, after, port, _ = timing_of(op, machine, mean)
    schedule, start = _Schedule(), 0 if is_early else before
    schedule.engines[op.engine] = start, start + busy
    for pattern in op.reads:
        schedule.reads[pattern.buffer] = start - before, start + busy
    for pattern in op.results:
        schedule.writes[pattern.buffer] = start - before, start + busy + after
    if port:
        schedule.ports[port] = busy
    return schedule


def _loads(items: Sequence[Item]) -> list[Instruction]:
    return [op for op in instructions_in(items) if op.engine == "load"]


def _runs_ahead(body: Sequence[Item]) -> bool:
    """Whether the first data of each load can arrive during the previous iteration."""
    loading = [item for item in body if _loads([item])]
    if not all(op.reads[0].buffer.space == HBM and len(op.reads) == 1 for op in _loads(loading)):
        return False
    return bool(loading) and all(
        len(buffer.buffers) >= item.mean_trips
        for item in loading[:-1]
        if isinstance(item, Loop)
        for buffer in item.body
        if isinstance(buffer, Rotation) and buffer.space == SBUF
    )


def _is_load(op: Instruction) -> bool:
    return op.engine == "load"


def _fetches_input(op: Instruction) -> bool:
    return op.fetches_input


def _of_body(
    body: Sequence[Item], machine: Machine, skips: Callable[[Instruction], bool] | None = None
) -> _Schedule:
    schedule = _Schedule()
    for item in body:
        if isinstance(item, Instruction) and not (skips and skips(item)):
            is_early = item.engine == "load" and item.reads[0].buffer.is_input
            schedule.append(_of_instruction(item, machine, is_early))
        elif isinstance(item, Loop):
            inner = steady = _of_body(item.body, machine, skips)
            if skips is not _is_load and len(_loads(item.body)) > 1 and _runs_ahead(item.body):
                steady = _of_body(item.body, machine, _is_load)
            inner.repeat(item.mean_trips, steady)
            schedule.append(inner)
    return schedule


def _cycles(schedule: _Schedule, body: Sequence[Item], machine: Machine) -> float:
    end = schedule.end
    if all(op.reads[0].buffer.is_input for op in _loads(body)):
        starts = (first for engine, (first, _) in schedule.engines.items() if engine != "load")
        end -= min((*starts, head_start(machine)))
    return max(end, schedule.ports[HBM])


class Estimate(NamedTuple):
    cycles: float
    dma: float
    """For which DMA is busy."""


def estimate(body: Sequence[Item], machine: Machine) -> Estimate:
    """The first loads of arguments and constants are taken to run during earlier kernels, and the
    latency of a kernel that only stores during later ones."""
    schedule = _of_body(body, machine)
    return Estimate(_cycles(schedule, body, machine), schedule.ports[HBM])


def unstalled_cycles(body: Sequence[Item], machine: Machine) -> float:
    """If its arguments and constants were already on chip."""
    return _cycles(_of_body(body, machine, _fetches_input), body, machine)


class Pace(NamedTuple):
    """A kernel's cycles."""

    cycles: float
    """As estimated, which grants its first loads a head start."""
    cold: float
    """If none of its loads has begun when it starts."""
    unstalled: float
    dma: float
    after_loads: float
    """From the end of its last load to its own."""

    def with_lead(self, lead: float) -> float:
        """If this many cycles of its loads are done when it starts."""
        return max(self.unstalled, self.cold - lead)


def pace_of(body: Sequence[Item], machine: Machine) -> Pace:
    schedule = _of_body(body, machine)
    cycles, (_, loaded) = _cycles(schedule, body, machine), schedule.engines.get("load", (0, 0))
    unstalled = min(cycles, unstalled_cycles(body, machine))
    cold = max(cycles, schedule.end) if loaded else cycles
    return Pace(cycles, cold, unstalled, schedule.ports[HBM], schedule.end - loaded)


def predicted_cycles(body: Sequence[Item], stalls: float, machine: Machine) -> float:
    """Of a whole program, whose kernels overlap as far as their engines and tensors allow."""
    schedule = _of_body(body, machine, _fetches_input)
    return machine.dma_start_cycles + stalls + max(schedule.end, schedule.ports[HBM])


def longest_lead(machine: Machine) -> float:
    """The cycles that it takes to fill SBUF. No load can run further ahead."""
    return machine.sbuf_bytes * PARTITIONS / machine.dma_bytes_per_cycle


def dma_charge(cycles: float, machine: Machine) -> float:
    """For keeping the queue from later kernels this long. They lose at most their whole lead."""
    return DMA_PRICE * min(cycles, longest_lead(machine))


def head_start(machine: Machine) -> float:
    """The cycles that it takes to fill the buffers that a kernel's loads may run ahead into."""
    return AHEAD_SHARE * longest_lead(machine)
