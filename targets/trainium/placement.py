"""Gives buffers their addresses, by the shared allocator, and chooses which tensors to spill."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from layline.solvers import allocation
from layline.targets.trainium.estimate import head_start
from layline.targets.trainium.machine import Machine
from layline.targets.trainium.prefetch import first_fetch, leads_of, loads_of
from layline.targets.trainium.program import HBM, PSUM, SBUF, Buffer, Rotation, turns_of
from layline.targets.trainium.rules import BANK_BYTES, PARTITIONS
from layline.targets.trainium.tiler.search import ALIGNMENT, Plan, aligned

HBM_ALIGNMENT = 64
_STEPS = 20_000
_SHARES = ((0.95, 0.4), (0.75, 0.4), (0.75, 0))
"""Tried in turn. A kernel's own buffers stay beside those of the next, so leads get under half."""

Lifetimes = Mapping[Buffer, range]
"""Time counts the kernels."""


class _Block(NamedTuple):
    """Buffers that are placed side by side."""

    buffers: Sequence[Buffer]
    times: range

    @property
    def size(self) -> int:
        return sum(aligned(buffer.nbytes) for buffer in self.buffers)


class SbufProblem:
    """The tensors that are kept on chip, and blocks of temporary buffers for each kernel.

    Two hold what the kernel loads: from arguments and constants, and from temporaries. Where there
    is room, they are set aside early, so that reusing addresses does not hold those loads back, and
    the first gains buffers.
    """

    def __init__(
        self, tensors: Lifetimes, kernels: Sequence[Sequence[Plan]], machine: Machine
    ) -> None:
        self._machine = machine
        bodies = ([item for plan in plans for item in plan.body] for plans in kernels)
        self._kernels = loads_of(bodies, machine)
        self._leads = [0.0] * len(kernels)
        self._others = [_Block([buffer], times) for buffer, times in tensors.items()]
        self._loaded: list[_Block] = []
        self._reloaded: list[_Block] = []
        for time, (plans, kernel) in enumerate(zip(kernels, self._kernels, strict=True)):
            own = [buffer for plan in plans for buffer in plan.buffers if buffer.space == SBUF]
            for blocks, targets in (
                (self._loaded, [stream.target for stream in kernel.streams]),
                (self._reloaded, kernel.other_targets),
                (self._others, own),
            ):
                named = {buffer for target in targets for buffer in turns_of(target)}
                blocks.append(_Block([b for b in own if b in named], range(time, time + 1)))
                own = [buffer for buffer in own if buffer not in named]

    @property
    def _blocks(self) -> list[_Block]:
        return [*self._others, *self._loaded, *self._reloaded]

    @property
    def stalls(self) -> float:
        """Once placed: the cycles for which kernels still wait for arguments and constants."""
        pairs = zip((kernel.pace for kernel in self._kernels), self._leads, strict=True)
        return sum(pace.with_lead(lead) - pace.unstalled for pace, lead in pairs)

    def _problem(self, blocks: Sequence[_Block]) -> allocation.Problem:
        buffers = [
            allocation.Buffer(block.times.start, block.times.stop, block.size, ALIGNMENT)
            for block in blocks
        ]
        return allocation.Problem(buffers, self._machine.sbuf_bytes)

    def _place_ahead(self, share: float, lead_share: float) -> bool:
        """Fills at most `share` of SBUF, and gives each lead `lead_share` of what is free."""
        machine, kernels = self._machine, self._kernels
        free = np.full(len(kernels) + 1, share * machine.sbuf_bytes)
        for block in self._blocks:
            free[block.times.start : block.times.stop] -= block.size

        def reserve(size: int, start: int, earliest: int) -> int:
            while start > earliest and 0 < size <= free[start - 1]:
                start -= 1
                free[start] -= size
            return start

        spare = np.minimum(free, np.roll(free, 1)).clip(0) * lead_share
        leads = leads_of(kernels, (spare * PARTITIONS / machine.dma_bytes_per_cycle).tolist())
        began = np.cumsum([0, *(kernel.pace.cycles for kernel in kernels)])
        usual = (began.searchsorted(began - head_start(machine), "right") - 1).clip(0).tolist()
        blocks, additions = list(self._others), dict[Rotation, list[Buffer]]()
        for time, block in enumerate(self._loaded):
            start = reserve(block.size, time, min(usual[time], first_fetch(kernels, leads, time)))
            blocks.append(_Block(block.buffers, range(start, time + 1)))
        for time, kernel in enumerate(kernels):
            extra = kernel.extra_buffers(leads[time])
            block = _Block([buffer for own in extra.values() for buffer in own], range(0))
            if 0 < block.size <= free[max(time - 1, 0) : time + 1].min():
                start = reserve(block.size, time + 1, first_fetch(kernels, leads, time))
                blocks.append(block._replace(times=range(start, time + 1)))
                additions |= extra
        for time, block in enumerate(self._reloaded):
            start = reserve(block.size, time, min(usual[time], first_fetch(kernels, leads, time)))
            blocks.append(_Block(block.buffers, range(start, time + 1)))
        blocks = [block for block in blocks if block.buffers]
        answer = allocation.allocate(self._problem(blocks), "greedy")
        if answer.status != "solved":
            return False
        _set_addresses(blocks, answer.offsets)
        for rotation, buffers in additions.items():
            rotation.buffers = [*rotation.buffers, *buffers]
        self._leads = leads
        return True

    def place(self, traffic: Mapping[Buffer, float]) -> list[Buffer] | None:
        """Sets every address, or else returns the tensors to spill. None if even that fails."""
        if any(self._place_ahead(*shares) for shares in _SHARES):
            return []
        blocks = self._blocks
        costs = [traffic.get(own[0], inf) if own else inf for own, _ in blocks]
        spills, answer = allocation.choose_spills(self._problem(blocks), costs, steps=_STEPS)
        if spills or answer.status != "solved":
            return [blocks[index].buffers[0] for index in spills] or None
        _set_addresses(blocks, answer.offsets)
        return []


def _set_addresses(blocks: Sequence[_Block], offsets: Sequence[int]) -> None:
    for block, address in zip(blocks, offsets, strict=True):
        for buffer in block.buffers:
            buffer.address, address = address, address + aligned(buffer.nbytes)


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
