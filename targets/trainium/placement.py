"""Gives buffers their addresses, by the shared allocator, and chooses which tensors to spill."""

from collections.abc import Mapping, Sequence
from math import inf

from layline.solvers import allocation
from layline.targets.trainium.estimate import head_start
from layline.targets.trainium.machine import Machine
from layline.targets.trainium.program import (
    HBM,
    PSUM,
    SBUF,
    Buffer,
    Rotation,
    instructions_in,
)
from layline.targets.trainium.rules import BANK_BYTES
from layline.targets.trainium.tiler.search import ALIGNMENT, Plan, aligned

HBM_ALIGNMENT = 64
_STEPS = 20_000

Lifetimes = Mapping[Buffer, range]
"""Time counts the kernels."""


class SbufProblem:
    """The tensors that are kept on chip, and two blocks of temporary buffers for each kernel.

    One block holds what the kernel loads from arguments and constants. Where there is room, it is
    set aside early, so that reusing addresses does not hold those loads back.
    """

    def __init__(
        self, tensors: Lifetimes, kernels: Sequence[Sequence[Plan]], machine: Machine
    ) -> None:
        self._capacity, self._lead = machine.sbuf_bytes, head_start(machine)
        self._cycles = [sum(plan.cycles for plan in plans) for plans in kernels]
        self._groups: list[list[Buffer]] = [[buffer] for buffer in tensors]
        self._times = list(tensors.values())
        self._early: list[int] = []
        for time, plans in enumerate(kernels):
            loaded = _loaded_from_inputs(plans)
            own = [buffer for plan in plans for buffer in plan.buffers if buffer.space == SBUF]
            self._early.append(len(self._groups))
            self._groups += [
                [b for b in own if (b in loaded) == wanted] for wanted in (True, False)
            ]
            self._times += [range(time, time + 1)] * 2
        self._sizes = [sum(aligned(buffer.nbytes) for buffer in group) for group in self._groups]

    def _problem(self, times: Sequence[range]) -> allocation.Problem:
        pairs = zip(times, self._sizes, strict=True)
        buffers = [allocation.Buffer(t.start, t.stop, size, ALIGNMENT) for t, size in pairs]
        return allocation.Problem(buffers, self._capacity)

    def _stretched(self, limit: float) -> list[range]:
        times, load = list(self._times), [0] * len(self._early)
        for span, size in zip(times, self._sizes, strict=True):
            for time in span:
                load[time] += size
        for time, index in enumerate(self._early):
            start, size, gained = time, self._sizes[index], 0.0
            while start and size and gained < self._lead and load[start - 1] + size <= limit:
                start -= 1
                load[start] += size
                gained += self._cycles[start]
            times[index] = range(start, time + 1)
        return times

    def place(self, traffic: Mapping[Buffer, float]) -> list[Buffer] | None:
        """Sets every address, or else returns the tensors to spill. None if even that fails."""
        for share in (0.95, 0.75):
            problem = self._problem(self._stretched(share * self._capacity))
            if (answer := allocation.allocate(problem, "greedy")).status == "solved":
                break
        else:
            costs = [traffic.get(group[0], inf) if group else inf for group in self._groups]
            spills, answer = allocation.choose_spills(
                self._problem(self._times), costs, steps=_STEPS
            )
            if spills or answer.status != "solved":
                return [self._groups[index][0] for index in spills] or None
        for group, address in zip(self._groups, answer.offsets, strict=True):
            for buffer in group:
                buffer.address, address = address, address + aligned(buffer.nbytes)
        return []


def _loaded_from_inputs(plans: Sequence[Plan]) -> set[Buffer]:
    found: set[Buffer] = set()
    for op in instructions_in([item for plan in plans for item in plan.body]):
        if op.engine == "load" and op.reads[0].buffer.is_input:
            target = op.results[0].buffer
            found.update(target.buffers if isinstance(target, Rotation) else [target])
    return found


def place_psum(kernels: Sequence[Sequence[Plan]], machine: Machine) -> None:
    """Each buffer has a bank to itself. Formulas follow each other, so each has all the banks."""
    plans = [plan for own in kernels for plan in own]
    times = {
        buffer: range(time, time + 1)
        for time, plan in enumerate(plans)
        for buffer in plan.buffers
        if buffer.space == PSUM
    }
    _place(times, BANK_BYTES, machine.psum_banks * BANK_BYTES)


def place_hbm(tensors: Lifetimes) -> int:
    """Returns the bytes that the temporaries and results need."""
    # A lifetime starts a kernel early, so that a store need not wait for the loads before it.
    own = {b: range(t.start - 1, t.stop) for b, t in tensors.items() if b.space == HBM}
    return _place(own, HBM_ALIGNMENT, None)


def _place(times: Lifetimes, alignment: int, capacity: int | None) -> int:
    buffers = [allocation.Buffer(t.start, t.stop, b.nbytes, alignment) for b, t in times.items()]
    answer = allocation.allocate(allocation.Problem(buffers, capacity), steps=_STEPS)
    for buffer, address in zip(times, answer.offsets, strict=True):
        buffer.address = address
    return answer.peak
