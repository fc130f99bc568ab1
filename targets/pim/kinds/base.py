"""What each kind of machine supplies, and what they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import repeat
from typing import ClassVar, NamedTuple

import numpy as np

from layline.dialects.pim.steps import Group, Instruction, Mac, Program, Step
from layline.targets.pim.machine import Machine
from layline.targets.pim.tiling import DEPTH, OUTPUTS, Kernel, Tiling
from layline.targets.pim.timing import TARGET, Timing, command_numbers, simulate


class Traffic(NamedTuple):
    """What one product moves through the busiest channel."""

    writes: int
    """Of tiles of the vector."""
    write_cycles: float
    reads: int
    """Of tiles of results."""
    read_cycles: float


class Kind(ABC):
    """Runs one kernel, whose tensors start at `rows`, on one kind of machine."""

    dialect: ClassVar[str]

    def __init__(self, kernel: Kernel, tilings: Sequence[Tiling], rows: Sequence[int] = ()) -> None:
        self.kernel, self.tilings = kernel, tilings
        self.machine = tilings[0].machine
        self.timing = self.machine.timing
        self.numbers = command_numbers(self.machine)
        self._rows = rows

    @abstractmethod
    def lower(self, steps: Sequence[Step]) -> Iterator[Instruction]:
        """Steps of the `pim` dialect as ops of this kind's."""

    @abstractmethod
    def group_stream(self, group: Group) -> np.ndarray:
        """The commands of one channel of the group."""

    @abstractmethod
    def write_cycles(self, tiling: Tiling) -> float:
        """The time on the bus of one tile of the vector."""

    @abstractmethod
    def read_cycles(self, tiling: Tiling) -> float:
        """The time on the bus of one tile of results."""

    @abstractmethod
    def predict(self) -> float:
        """The cycles of the kernel's program, in closed form from the timing rules."""

    def lowered(self, program: Program) -> Program:
        return tuple(
            Group(channels, tuple(self.lower([step for _, step in instructions])))
            if instructions and instructions[0].name.startswith("pim.")
            else Group(channels, instructions)
            for channels, instructions in program
        )

    def stream(self, program: Program) -> np.ndarray:
        """The commands of a lowered program, in an order that keeps every channel supplied."""
        streams, times = [], []
        for group in program:
            own = self.group_stream(group)
            streams.append(across(own, group.channels))
            times.append(np.repeat(self._progress(own), len(group.channels)))
        return np.concatenate(streams)[np.argsort(np.concatenate(times), kind="stable")]

    def _progress(self, stream: np.ndarray) -> np.ndarray:
        return np.arange(len(stream))

    def time(self, program: Program) -> Timing:
        """Channels that run the same commands in turn take the same time, so one stands for all."""
        if len(program) != 1:
            return simulate(self.machine, self.stream(program))
        return simulate_alike(self.machine, self.group_stream(program[0]), len(program[0].channels))

    def base(self, tensor: int) -> int:
        """The address of a tensor. Tuning has no need of real ones: any separate rows will do."""
        row = self._rows[tensor] if self._rows else (tensor + 1) << 22
        return row * self.machine.row_bursts

    def addresses(self, step: Mac) -> list[range]:
        """One run for each output."""
        stride, start = self.tilings[step.matrix].steps, self.base(step.matrix) + step.address
        starts = range(start, start + step.outputs * stride, stride)
        return [range(first, first + step.steps) for first in starts]

    def burdens(self, tiling: Tiling) -> tuple[float, ...]:
        """Measures of a product's traffic, none of which shortens its time by growing."""
        return self.traffic(tiling)

    def traffic(self, tiling: Tiling) -> Traffic:
        writes = tiling.items * tiling.vector_tiles
        if tiling.product.is_sum:
            writes = 1
        elif tiling.chunk_tiles > tiling.halves:  # The buffers cannot keep a chunk of the vector.
            writes *= tiling.tiles
        reads = tiling.items * tiling.chunks * tiling.tiles
        # The last tile along each loop may be short.
        filled = tiling.shares[OUTPUTS] / tiling.padded_share(OUTPUTS)
        used = tiling.shares[DEPTH] * tiling.product.repeats[DEPTH]
        sent = 1 if tiling.product.is_sum else used / (tiling.vector_tiles * tiling.steps)
        return Traffic(
            writes,
            writes * self.write_cycles(tiling) * sent,
            reads,
            reads * self.read_cycles(tiling) * filled,
        )


class Commands:
    """Collects a channel's commands."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._numbers = machine, command_numbers(machine)
        self._commands: list[int] = []
        self._banks: list[int] = []
        self._addresses: list[int] = []

    def at_addresses(self, command: str, addresses: Sequence[int], bank: int = 0) -> None:
        self._add(command, repeat(bank, len(addresses)), addresses)

    def at_banks(self, command: str, banks: Sequence[int], address: int = 0) -> None:
        self._add(command, banks, [address] * len(banks))

    def _add(self, command: str, banks: Iterable[int], addresses: Sequence[int]) -> None:
        self._commands += repeat(self._numbers[command], len(addresses))
        self._banks += banks
        self._addresses += addresses

    def stream(self) -> np.ndarray:
        rows, bursts = np.divmod(np.array(self._addresses, np.int64), self._machine.row_bursts)
        fields = (self._commands, 0, self._banks, rows, bursts % self._machine.columns, 1)
        return np.column_stack(np.broadcast_arrays(*fields)).astype(np.int64)


def across(stream: np.ndarray, targets: Sequence[int]) -> np.ndarray:
    """Sends each command to every target before the next command."""
    repeated = np.repeat(stream, len(targets), axis=0)
    repeated[:, TARGET] = np.tile(targets, len(stream))
    return repeated


def simulate_alike(machine: Machine, stream: np.ndarray, channels: int) -> Timing:
    cycles, energy, issued = simulate(machine, stream, channels=1)
    return Timing(cycles, energy * channels, {name: n * channels for name, n in issued.items()})


def scattered(number: int, count: int) -> int:
    """Reverses the bits of a number below `count`, so that neighbours end up far apart."""
    return int(f"{number:0{count.bit_length() - 1}b}"[::-1], 2)


@cache
def bus_cycles(machine: Machine, banks: tuple[int, ...]) -> int:
    """The least time of one transfer at each of these banks: its busiest path decides."""
    t, array = machine.timing, np.array(banks)
    paths = (
        (machine.banks, 1),
        (machine.banks // machine.pseudo_channels, t["nBL"]),
        (machine.banks_per_group * machine.bank_groups, t["nCCDS"]),
        (machine.banks_per_group, t["nCCDL"]),
    )
    return max(int(np.bincount(array // span).max()) * delay for span, delay in paths)


def row_visit(machine: Machine, opening: int, busy: float, closing: int) -> float:
    """From one activate to the next, with `busy` cycles between the first command and the last."""
    t = machine.timing
    return max(t["nRC"], max(t["nRAS"], opening + busy + closing) + t["nRP"])


def with_refresh(machine: Machine, cycles: float) -> float:
    period, pause = machine.timing.get("nREFI", 0), machine.timing.get("nRFC", 0)
    return cycles + max(0, cycles - pause) // (period - pause) * pause if period else cycles
