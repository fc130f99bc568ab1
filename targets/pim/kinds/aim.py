"""GDDR6-AiM: commands run in order, and the registers are reached only in a mode of their own."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from layline.dialects.pim.steps import (
    Clear,
    Group,
    Instruction,
    Mac,
    Program,
    Read,
    Softmax,
    Step,
    Write,
)
from layline.targets.pim.kinds.base import Kind
from layline.targets.pim.tiling import BATCH, DEPTH, Tiling, ceil_div
from layline.targets.pim.timing import Timing, simulate

_NAMES = {Write: "wr_gb", Clear: "wr_bias", Mac: "mac_abk", Read: "rd_mac", Softmax: "host_softmax"}


def _mask(channels: Sequence[int]) -> int:
    return sum(1 << channel for channel in channels)


def _receivers(tiling: Tiling, channels: Sequence[int]) -> list[int]:
    """A mask for each set of channels that take the same vector."""
    _, outputs, depth = tiling.draft.channels
    sets: dict[object, list[int]] = {}
    for channel in channels:
        key = tiling.product.is_sum or (channel // (outputs * depth), channel % depth)
        sets.setdefault(key, []).append(channel)
    return list(map(_mask, sets.values()))


class Aim(Kind):
    dialect = "aim"

    def lower(self, steps: Sequence[Step]) -> Iterator[Instruction]:
        return (Instruction(f"aim.{_NAMES[type(step)]}", step) for step in steps)

    def group_stream(self, group: Group) -> np.ndarray:
        """An instruction has a mask, so this serves all the group's channels."""
        mask, columns, rows = _mask(group.channels), self.machine.columns, []
        receivers = [_receivers(tiling, group.channels) for tiling in self.tilings]

        def add(command: str, mask: int, bursts: int = 1, address: int = 0) -> None:
            rows.append((self.numbers[command], mask, 0, address // columns, 0, bursts))

        for _, step in group.instructions:
            match step:
                case Write():
                    # Pieces that fit a queue let the decoder move on to the next channel.
                    masks = receivers[step.matrix]
                    piece = self.machine.queue_depth - 1 if len(masks) > 1 else step.steps
                    for start in range(0, step.steps, piece):
                        for own in masks:
                            add("WRGB", own, min(piece, step.steps - start))
                case Clear() | Read():
                    for _ in range(step.outputs):
                        add("WRMAC" if isinstance(step, Clear) else "RDMAC", mask)
                case Mac():
                    for run in self.addresses(step):
                        for row, part in groupby(run, lambda address: address // columns):
                            add("MACAB", mask, len(list(part)), row * columns)
                case _:
                    add("BARRIER", (1 << self.machine.channels) - 1)
        return np.array(rows, np.int64).reshape(-1, 6)

    def stream(self, program: Program) -> np.ndarray:
        end = Group((), (Instruction("end"),))
        return np.concatenate([self.group_stream(group) for group in (*program, end)])

    def time(self, program: Program) -> Timing:
        return simulate(self.machine, self.stream(program))

    def write_cycles(self, tiling: Tiling) -> float:
        channels = tiling.draft.channels
        sets = 1 if tiling.product.is_sum else channels[BATCH] * channels[DEPTH]
        pieces = ceil_div(tiling.steps, self.machine.queue_depth - 1)
        return max(tiling.steps * self._gap, sets * pieces - self.timing["nMODCH"])

    def read_cycles(self, tiling: Tiling) -> float:
        """Each sum is cleared, and later read while the decoder waits."""
        return tiling.outputs * (self._gap + self.timing["nCLREG"] + self.timing["nBL"] + 1)

    @property
    def _gap(self) -> int:
        return max(self.timing[name] for name in ("nBL", "nCCDS", "nCCDL"))

    def predict(self) -> float:
        t = self.timing
        change = t["nRTP"] + t["nRP"] + t["nRCDRDMAC"] - self._gap
        cycles = t["nMODCH"] - t["nRP"]
        for tiling in self.tilings:
            rows = tiling.row_visits
            writes, write_cycles, reads, read_cycles = self.traffic(tiling)
            switches = max(reads, writes)
            cycles += tiling.work * self._gap + rows * change + write_cycles + read_cycles
            # A change of mode hides the wait before a precharge.
            cycles += switches * 2 * t["nMODCH"] - min(rows, switches) * t["nRTP"]
        return cycles
