"""AttAcc: transfers use paths of their own, so they overlap with MACs between barriers."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from math import prod

import numpy as np

from layline.dialects.pim.steps import Clear, Group, Instruction, Mac, Read, Softmax, Step, Write
from layline.targets.pim.kinds.base import (
    Commands,
    Kind,
    bus_cycles,
    row_visit,
    scattered,
    with_refresh,
)
from layline.targets.pim.machine import LANES
from layline.targets.pim.tiling import Split, Tiling, ceil_div
from layline.targets.pim.timing import COMMAND


def _touched(step: Step) -> Sequence[Hashable]:
    """Steps that touch the same thing keep their order, with a barrier between them."""
    match step:
        case Write():
            return [("buffer", step.buffer), *([("scores", step.item)] * step.matrix)]
        case Mac():
            return ["banks", ("buffer", step.buffer), ("sums", step.accumulator)]
        case Read():
            return [("sums", step.accumulator), *([("scores", step.item)] * (1 - step.matrix))]
        case Softmax():
            return [("scores", step.item)]
    return ()


@cache
def _write_banks(cores: Split, is_shared: bool, bursts: int) -> tuple[int, ...]:
    """A broadcast may name any of the cores that it reaches, so they take turns."""
    batch, outputs, depth = (1, prod(cores), 1) if is_shared else cores
    sets = [(b, k) for _ in range(bursts) for k in range(depth) for b in range(batch)]
    return tuple(
        (scattered(b, batch) * outputs + scattered(turn % outputs, outputs)) * depth
        + scattered(k, depth)
        for turn, (b, k) in enumerate(sets)
    )


@cache
def _read_banks(cores: int, summed: int, bursts: int) -> tuple[int, ...]:
    sums = cores // summed
    return tuple(scattered(number, sums) * summed for number in range(sums)) * bursts


def _writes(tiling: Tiling, steps: int) -> tuple[int, ...]:
    return _write_banks(tiling.draft.cores, tiling.product.is_sum, tiling.vector_bursts(steps))


def _reads(tiling: Tiling, outputs: int) -> tuple[int, ...]:
    bursts = ceil_div(outputs, LANES) if tiling.is_dot else outputs
    return _read_banks(prod(tiling.draft.cores), tiling.summed_cores, bursts)


class AttAcc(Kind):
    dialect = "attacc"

    def lower(self, steps: Sequence[Step]) -> Iterator[Instruction]:
        """Gives each step the earliest round in which it can run. Reading a sum clears it."""
        rounds: list[list[Step]] = []
        free: dict[Hashable, int] = {}
        for step in steps:
            if isinstance(step, Clear):
                continue
            touched = _touched(step)
            number = max((free.get(thing, 0) for thing in touched), default=0)
            free.update(dict.fromkeys(touched, number + 1))
            if number == len(rounds):
                rounds.append([])
            # The controller favours older commands, and MACs must never wait.
            rounds[number].insert(0 if isinstance(step, Mac) else len(rounds[number]), step)
        names = {Mac: "mac_ab", Read: "mv_sb", Softmax: "sfm", Write: "wr_gb"}
        for number, together in enumerate(rounds):
            if number:
                yield Instruction("attacc.barrier")
            for step in together:
                is_weights = isinstance(step, Write) and step.matrix == 1
                yield Instruction(f"attacc.{'mv_gb' if is_weights else names[type(step)]}", step)

    def group_stream(self, group: Group) -> np.ndarray:
        commands = Commands(self.machine)
        for _, step in group.instructions:
            match step:
                case Write():
                    banks = _writes(self.tilings[step.matrix], step.steps)
                    commands.at_banks("MVGB" if step.matrix else "WRGB", banks)
                case Mac():
                    # A transfer cannot overtake a MAC that names its bank, so name an unusual one.
                    for run in self.addresses(step):
                        commands.at_addresses("MACAB", run, self.machine.banks - 1)
                case Read():
                    commands.at_banks("MVSB", _reads(self.tilings[step.matrix], step.outputs))
                case Softmax():
                    commands.at_banks("SFM", [0] * step.items * self.tilings[0].draft.cores[0])
                case _:
                    commands.at_banks("BARRIER", [0])
        return commands.stream()

    def _progress(self, stream: np.ndarray) -> np.ndarray:
        return np.cumsum(stream[:, COMMAND] == self.numbers["MACAB"])

    def write_cycles(self, tiling: Tiling) -> float:
        return bus_cycles(self.machine, _writes(tiling, tiling.steps))

    def read_cycles(self, tiling: Tiling) -> float:
        return bus_cycles(self.machine, _reads(tiling, tiling.outputs))

    def burdens(self, tiling: Tiling) -> tuple[float, ...]:
        """Transfers count where they outlast the MACs, and at the two ends."""
        traffic, hidden = self.traffic(tiling), tiling.work * self.timing["nCCDAB"] / 2
        moves = max(hidden, traffic.write_cycles + traffic.read_cycles)
        return moves, self.write_cycles(tiling), self.read_cycles(tiling)

    def predict(self) -> float:
        t, machine, first, last = self.timing, self.machine, self.tilings[0], self.tilings[-1]
        gap = t["nCCDAB"]
        cycles = max(0, self.write_cycles(first) - t["nRCDRD"]) + self.read_cycles(last)
        for tiling in self.tilings:
            rows = tiling.row_visits
            busy = (tiling.work / rows - 1) * gap
            macs = rows * (visit := row_visit(machine, t["nRCDRD"], busy, t["nRTP"]))
            # The first write and the last read have nothing to overlap with.
            writes, _, reads, _ = self.traffic(tiling)
            moves = (writes - 1) * self.write_cycles(tiling) + (reads - 1) * self.read_cycles(
                tiling
            )
            if tiling is last:  # The last row need not stay open for its least time.
                macs += t["nRCDRD"] + busy + t["nRTP"] + t["nRP"] - visit
            cycles += max(macs, moves + t["nRCDRD"] + tiling.tile_bursts * gap)
        if last is not first and first.items == 1:  # Nothing hides the softmax but a change of row.
            turn = self.read_cycles(first) + self.write_cycles(last)
            cycles += max(0, turn - t["nRTP"] - t["nRP"] - t["nRCDRD"])
        return with_refresh(machine, cycles - t["nRTP"] - t["nRP"])
