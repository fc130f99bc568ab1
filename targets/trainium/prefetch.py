"""How far the load queue runs ahead of the kernels, fetching their arguments and constants.

A kernel is priced with a few buffers for each stream of tiles. Where the queue would idle during
one kernel and hold up a later one, SBUF that is to spare gives those streams more buffers.
"""

from collections.abc import Container, Iterable, Sequence
from math import ceil
from typing import NamedTuple

from layline.targets.trainium.estimate import Pace, longest_lead, pace_of
from layline.targets.trainium.machine import Machine
from layline.targets.trainium.program import Buffer, Item, Rotation, instructions_in, with_trips

_MOST_BUFFERS = 48
_CAUTION = 0.85
"""A kernel may take only this share of its estimate, and so want its tiles sooner."""


class Stream(NamedTuple):
    """Where one instruction puts the tiles of an argument or constant."""

    target: Buffer | Rotation
    trips: int


class Loads:
    """What one kernel asks of the load queue."""

    def __init__(self, body: Sequence[Item], machine: Machine, old: Container[Buffer]) -> None:
        """The `old` temporaries were stored so long ago that no load has to wait for them."""
        self.pace: Pace = pace_of(body, machine)
        loads = [(op, ceil(trips)) for op, trips in with_trips(body) if op.engine == "load"]
        self.streams = [Stream(op.results[0].buffer, n) for op, n in loads if op.fetches_input]
        self.other_targets = [op.results[0].buffer for op, _ in loads if not op.fetches_input]
        waits_for_data = any(
            not op.fetches_input and (trips > 1 or any(t.buffer not in old for t in op.reads))
            for op, trips in loads
        )
        self.holds_queue = waits_for_data or any(
            isinstance(target, Buffer) and trips > 1 for target, trips in self.streams
        )
        """Whether a load waits for the kernel or the one before it, and so do all that follow."""

    def extra_buffers(self, lead: float) -> dict[Rotation, list[Buffer]]:
        """What it takes for its loads to be this many cycles ahead when it starts."""
        share = min(1, lead / self.pace.dma) if self.pace.dma else 0
        extra: dict[Rotation, list[Buffer]] = {}
        for target, trips in self.streams:
            if isinstance(target, Rotation):
                count = min(ceil(share * trips) + 1, trips, _MOST_BUFFERS) - len(target.buffers)
                extra[target] = [
                    Buffer(target.space, target.dtype, target.size) for _ in range(count)
                ]
        return extra


def loads_of(bodies: Iterable[Sequence[Item]], machine: Machine) -> list[Loads]:
    """Of kernels that run in this order."""
    kernels, now, stored = list[Loads](), 0.0, dict[Buffer, float]()
    for body in bodies:
        ops = list(instructions_in(body))
        own = {op.results[0].buffer for op in ops if op.engine == "store"}
        read = {op.reads[0].buffer for op in ops if op.engine == "load"} - own
        old = {buffer for buffer in read if stored.get(buffer, now) + longest_lead(machine) < now}
        kernels.append(Loads(body, machine, old))
        now += kernels[-1].pace.cycles
        stored |= dict.fromkeys(own, now)
    return kernels


def leads_of(kernels: Sequence[Loads], limits: Sequence[float]) -> list[float]:
    """The cycles of loading that are done when each kernel starts: as many as the queue has had
    time for, as far as they are of use and within the kernel's limit."""
    useful, later = [0.0] * len(kernels), 0.0
    for time, kernel in reversed(list(enumerate(kernels))):
        pace = kernel.pace
        wanted = max(pace.cold, later + pace.dma) - pace.unstalled * _CAUTION
        useful[time] = later = 0 if kernel.holds_queue else min(wanted, limits[time])
    leads, possible = list[float](), 0.0
    for kernel, wanted in zip(kernels, useful, strict=True):
        pace, lead = kernel.pace, min(possible, wanted)
        leads.append(lead)
        possible = max(0, lead + pace.with_lead(lead) - pace.dma)
        if kernel.holds_queue:
            possible = min(possible, pace.after_loads)
    return leads


def first_fetch(kernels: Sequence[Loads], leads: Sequence[float], time: int) -> int:
    """The kernel during which the loads of the kernel at `time` begin."""
    between = 0.0
    while time and leads[time] > between:
        time -= 1
        between += kernels[time].pace.dma
    return time
