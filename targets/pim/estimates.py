"""The end-to-end time of one plan for a kernel: predicted, or simulated."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from layline.targets.pim.host import Cost, host_cost, predict_transfer, time_transfer
from layline.targets.pim.kinds import kind_of
from layline.targets.pim.loops import build_program, score_bursts
from layline.targets.pim.machine import ATTACC, BURST_BYTES, LANES, Machine
from layline.targets.pim.tiling import (
    ATTENTION,
    BATCH,
    DEPTH,
    ELEMENTWISE,
    OUTPUTS,
    Footprint,
    Kernel,
    Plan,
    Tiling,
    ceil_div,
    tilings_of,
)

SOFTMAX_FLOPS = 5
"""For each score: scale, maximum, subtract, exponential and sum."""


class Task(NamedTuple):
    """A kernel to schedule."""

    machine: Machine
    kernel: Kernel
    moved: bool = False
    """Whether its tensors must be put into the banks, and an elementwise result taken out."""

    def tilings(self, plan: Plan) -> tuple[Tiling, ...]:
        return tilings_of(self.machine, self.kernel, plan)

    def transfers(self, tilings: Sequence[Tiling]) -> list[tuple[Footprint, str]]:
        writes = [(Footprint.of_tiling(tiling), "WR") for tiling in tilings if self.moved]
        if writes and self.kernel.form == ELEMENTWISE:
            return [*writes * self.kernel.inputs, (writes[0][0], "RD")]
        return writes


def merge_cost(kernel: Kernel, tilings: Sequence[Tiling]) -> Cost:
    """The host's part in a kernel: adding partial results up, and any softmax or bias.

    Other machines' commands bring results to the host. AttAcc's leave them in each channel's
    softmax buffer, from which the host must still read them.
    """
    if kernel.form == ELEMENTWISE:
        return Cost()
    first, last, machine = tilings[0], tilings[-1], tilings[0].machine
    channels = prod(last.draft.channels)
    if machine.kind != ATTACC:
        flops = sum(channels * _values_read(tiling) for tiling in tilings)
        if kernel.form == ATTENTION:
            flops += channels * first.items * score_bursts(first) * LANES * SOFTMAX_FLOPS
        return host_cost(machine, 0, flops)
    outputs = ceil_div(last.product.sizes[OUTPUTS], last.draft.channels[OUTPUTS])
    outputs *= last.product.repeats[OUTPUTS]
    if kernel.form == ATTENTION and last.draft.channels[DEPTH] > 1:
        outputs += 4  # The largest score and the sum of weights, as f32.
    bursts = ceil_div(last.items * last.draft.cores[BATCH] * outputs, LANES)
    bursts += kernel.has_bias * first.items * score_bursts(first)
    busiest = host_cost(machine, bursts * machine.channels * BURST_BYTES, bursts * channels * LANES)
    energy = bursts * channels * (machine.energies.bus + LANES * machine.host.flop_nj)
    return Cost(busiest.cycles, energy)


def _values_read(tiling: Tiling) -> int:
    tiles = tiling.items * tiling.chunks * tiling.tiles
    return tiles * tiling.outputs * prod(tiling.draft.cores) * (1 if tiling.has_tree else LANES)


def predict(task: Task, tilings: Sequence[Tiling]) -> float:
    """The analytic predictor."""
    moving = sum(predict_transfer(task.machine, *each) for each in task.transfers(tilings))
    merging = merge_cost(task.kernel, tilings).cycles
    return kind_of(task.kernel, tilings).predict() + merging + moving


class Measurement(NamedTuple):
    device: Cost
    """The PIM commands: sending vectors, computing, and moving results out of the cores."""
    merge: Cost
    transfers: Cost

    @property
    def total(self) -> Cost:
        return self.device.plus(self.merge).plus(self.transfers)


def measure(task: Task, plan: Plan, busiest_only: bool = False) -> Measurement:
    """Simulates the plan. The busiest channels alone give the time, but not all the energy."""
    tilings = task.tilings(plan)
    kind, program = kind_of(task.kernel, tilings), build_program(task.kernel, tilings)
    device = kind.time(kind.lowered(program[:1] if busiest_only else program))
    transfers = Cost()
    for transfer in task.transfers(tilings):
        transfers = transfers.plus(time_transfer(task.machine, *transfer))
    return Measurement(Cost().plus(device), merge_cost(task.kernel, tilings), transfers)
