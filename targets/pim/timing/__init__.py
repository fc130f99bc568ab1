"""Times a stream of DRAM and PIM commands from the machine's timing rules."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from layline.solvers.allocation import native
from layline.targets.pim.machine import AIM, ATTACC, Machine
from layline.targets.pim.timing import aim, device, hbm
from layline.targets.pim.timing.rules import commands_of, rules_of

COMMAND, TARGET, BANK, ROW, COLUMN, REPEATS = range(6)
"""The columns of a stream, which is an array with a row for each line of a trace. The target is
a channel, or for AiM a mask whose bit `c` selects channel `c`. Only AiM repeats."""


class Timing(NamedTuple):
    cycles: int
    energy_nj: float
    issued: Mapping[str, int]
    """How often each command was issued, those that the controller added included."""


@cache
def command_numbers(machine: Machine) -> dict[str, int]:
    return {name: number for number, name in enumerate(commands_of(machine))}


@cache
def _tables(machine: Machine) -> dict[str, np.ndarray]:
    commands, numbers = commands_of(machine), command_numbers(machine)
    delays: list[dict[tuple[int, int], int]] = [{} for _ in commands]
    for level, earlier, later, delay in rules_of(machine):
        for own in (delays[numbers[name]] for name in earlier.split()):
            for key in ((level, numbers[name]) for name in later.split()):
                own[key] = max(own.get(key, 0), delay)
    counts = np.cumprod(
        [1, machine.pseudo_channels, machine.ranks, machine.bank_groups, machine.banks_per_group]
    )
    units = np.arange(machine.banks)[:, None] * counts // machine.banks + counts.cumsum() - counts
    tables = {
        name: [getattr(command, name) for command in commands.values()]
        for name in ("reach", "latency", "registers", "blocks")
    } | {
        "rule_starts": np.cumsum([0, *map(len, delays)]),
        "rules": [(*key, delay) for own in delays for key, delay in own.items()],
        "units": units,
    }
    return {name: np.array(table, np.int64).ravel() for name, table in tables.items()}


@cache
def command_energies(machine: Machine) -> dict[str, float]:
    nj, banks = machine.energies, machine.banks
    opened = {
        "ACT": 1,
        "ACTAB": banks,
        "ACTSB": banks // machine.banks_per_group,
        "ACTPB": machine.pseudo_channels,
    }
    return {
        name: opened.get(name, 0) * nj.activate
        + command.on_bus * nj.bus
        + command.banks_read * nj.read
        + command.banks_written * nj.write
        + command.macs * nj.mac
        for name, command in commands_of(machine).items()
    }


def simulate(machine: Machine, stream: np.ndarray, channels: int | None = None) -> Timing:
    """Starts with every bank closed. `channels` may exclude those that the stream leaves idle."""
    channels = channels or machine.channels
    tables, numbers = _tables(machine), command_numbers(machine)
    units, period = int(tables["units"].max()) + 1, machine.timing.get("nREFI", 0)
    settings = {
        device.CHANNELS: channels,
        device.BANKS: machine.banks,
        device.BANKS_PER_GROUP: machine.banks_per_group,
        device.PSEUDO_CHANNELS: machine.pseudo_channels,
        device.UNITS: units,
        device.COMMANDS: len(numbers),
        device.DEPTH: machine.queue_depth,
        device.FOUR_ACTIVATES: machine.timing.get("nFAW", 0),
        device.REFRESH_PERIOD: period,
        device.CLOSES_FIRST: machine.kind != ATTACC,
        device.PROTECTS_HITS: machine.kind != AIM,
        device.SELF_CLOSING: numbers.get("WRAB", -1),
    }
    status = np.zeros((channels, device.STATUS), np.int64)
    status[:, device.COMMON_ROW] = device.CLOSED
    status[:, device.NEXT_REFRESH] = period or device.NEVER
    state = device.State(
        settings=np.array([settings[key] for key in sorted(settings)], np.int64),
        requests=stream[:, COMMAND]
        | stream[:, BANK] << device.BANK_SHIFT
        | stream[:, ROW] << device.ROW_SHIFT
        | stream[:, COLUMN] << device.COLUMN_SHIFT,
        targets=stream[:, TARGET].copy(),
        repeats=stream[:, REPEATS].copy(),
        ready=np.zeros(channels * units * len(numbers), np.int64),
        activates=np.zeros(channels * units * 4, np.int64),
        open_rows=np.full(channels * machine.banks, device.CLOSED, np.int64),
        status=status,
        queues=np.zeros(channels * device.QUEUES * machine.queue_depth, np.int64),
        lengths=np.zeros(channels * device.QUEUES, np.int64),
        issued=np.zeros(len(numbers), np.int64),
        **tables,
    )
    addresses = np.array([array.ctypes.data for array in state], np.int64)
    run = native.load(aim.run if machine.kind == AIM else hbm.run, device.State)
    cycles = run(addresses.ctypes.data, len(stream)) if len(stream) else 0
    issued = {name: int(n) for name, n in zip(numbers, state.issued, strict=True) if n}
    energies = command_energies(machine)
    return Timing(cycles, sum(energies[name] * n for name, n in issued.items()), issued)
