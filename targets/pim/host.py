"""The analytic host, and its rearrangement of tensors between its own order and the cores'."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from layline.targets.pim.kinds.base import (
    across,
    bus_cycles,
    scattered,
    simulate_alike,
    with_refresh,
)
from layline.targets.pim.machine import AIM, BURST_BYTES, Machine
from layline.targets.pim.tiling import Footprint, ceil_div
from layline.targets.pim.timing import BANK, Timing, command_numbers, simulate
from layline.targets.pim.timing.rules import commands_of


class Cost(NamedTuple):
    cycles: float = 0
    energy_nj: float = 0

    def plus(self, other: Cost | Timing) -> Cost:
        return Cost(self.cycles + other.cycles, self.energy_nj + other.energy_nj)


def host_cost(machine: Machine, memory_bytes: float, flops: float = 0) -> Cost:
    """A roofline: the host streams from all channels at once while it computes."""
    host, nj, bursts = machine.host, machine.energies, memory_bytes / BURST_BYTES
    moving = bursts * machine.burst_cycles / (machine.channels * host.bus_share)
    per_burst = nj.activate / machine.columns + nj.read + nj.bus
    return Cost(
        max(moving, flops / (host.flops_per_ns * machine.cycle_ns)),
        bursts * per_burst + flops * host.flop_nj,
    )


@cache
def _bank_order(machine: Machine, cores: int) -> tuple[tuple[int, ...], ...]:
    """The cores' first banks, in sets that have no more than one in any bank group."""
    banks = sorted(
        (core * machine.banks_per_core for core in range(cores)),
        key=lambda bank: scattered(bank, machine.banks),
    )
    sets: dict[int, list[int]] = {}
    for bank in banks:
        sets.setdefault(bank % machine.banks_per_group, []).append(bank)
    return tuple(map(tuple, sets.values()))


def _channel_stream(machine: Machine, footprint: Footprint, command: str, row: int) -> np.ndarray:
    """Finishes a row of one bank in every group at a time, so that the bus never waits."""
    columns, sets = machine.columns, _bank_order(machine, footprint.cores)
    banks = np.array([bank for own in sets for bank in own])
    turns = np.repeat(np.arange(len(sets)), [len(own) for own in sets])
    bursts, members = np.divmod(np.arange(footprint.bursts * len(banks)), len(banks))
    order = np.argsort(bursts // columns * len(sets) + turns[members], kind="stable")
    rows, offsets = np.divmod(bursts[order], machine.row_bursts)
    places = (banks[members[order]] + offsets // columns, row + rows, offsets % columns)
    return np.column_stack(np.broadcast_arrays(command_numbers(machine)[command], 0, *places, 1))


def transfer_stream(
    machine: Machine, footprint: Footprint, command: str, row: int = 0, staged: bool = True
) -> np.ndarray:
    """The reads (`RD`) or writes (`WR`) of a whole tensor in the banks.

    The host gathers a block in its on-chip memory, and so can send its bursts in any order: here,
    to every channel in turn. Without that staging, it would fill one core after another.
    """
    stream, channels = _channel_stream(machine, footprint, command, row), range(footprint.channels)
    targets = [1 << channel for channel in channels] if machine.kind == AIM else channels
    if staged:
        stream = across(stream, targets)
    else:
        stream = stream[np.argsort(stream[:, BANK], kind="stable")]
        stream = np.concatenate([across(stream, [target]) for target in targets])
    if machine.kind == AIM:
        end = command_numbers(machine)["BARRIER"], (1 << machine.channels) - 1, 0, 0, 0, 1
        return np.vstack([stream, end])
    return stream


@lru_cache(maxsize=4096)
def time_transfer(machine: Machine, footprint: Footprint, command: str) -> Timing:
    if machine.kind == AIM:
        return simulate(machine, transfer_stream(machine, footprint, command))
    stream = _channel_stream(machine, footprint, command, 0)
    return simulate_alike(machine, stream, footprint.channels)


@cache
def _write_latency(machine: Machine) -> int:
    return commands_of(machine)["WR"].latency


def predict_transfer(machine: Machine, footprint: Footprint, command: str) -> float:
    t, sets = machine.timing, _bank_order(machine, footprint.cores)
    busy = footprint.bursts * sum(bus_cycles(machine, own) for own in sets)
    opening, latency, closing = t["nRCDRD"], t["nCL"] + t["nBL"], t["nRTP"]
    if command == "WR":
        opening, latency = t["nRCDWR"], _write_latency(machine)
        closing = t["nCWL"] + t["nBL"] + t["nWR"]
    changes = len(sets) * ceil_div(footprint.bursts, machine.columns) - 1
    if len(sets) * machine.banks_per_core == 1:
        stall = closing + t["nRP"] + opening - t["nCCDL"]
    else:  # A change of row is hidden for as long as the queue holds other banks' requests.
        changes = min(changes, footprint.bursts * footprint.cores // machine.queue_depth)
        hidden = machine.queue_depth * bus_cycles(machine, sets[0]) / len(sets[0])
        stall = max(0, t["nRP"] + opening - hidden)
    cycles = busy + changes * stall
    # Few bursts in many banks wait for activates: two cycles each, and four to a rank in nFAW.
    per_rank = min(footprint.cores, machine.bank_groups * machine.banks_per_group)
    activating = (per_rank - 1) // 4 * t.get("nFAW", 0) + 2 * len(sets[-1])
    activating = max(activating, per_rank * t["nRRDS"], 2 * footprint.cores)
    cycles = max(cycles, activating + (min(footprint.bursts, machine.columns) - 1) * t["nCCDL"])
    if machine.kind == AIM:  # Its decoder takes one access in a cycle, for all the channels.
        cycles = max(cycles, footprint.channels * footprint.cores * footprint.bursts)
    return with_refresh(machine, cycles + opening + latency)
