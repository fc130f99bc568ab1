"""HBM-PIM: ordinary column commands step a stored program, and registers sit in a reserved row."""

from collections.abc import Iterator, Sequence
from functools import cache
from math import prod

import numpy as np

from layline.dialects.pim.steps import (
    Apply,
    Clear,
    Group,
    Instruction,
    Mac,
    Read,
    Softmax,
    Step,
    Store,
    Write,
)
from layline.targets.pim.kinds.base import (
    Commands,
    Kind,
    bus_cycles,
    row_visit,
    scattered,
    with_refresh,
)
from layline.targets.pim.loops import registers
from layline.targets.pim.machine import BURST_BYTES
from layline.targets.pim.tiling import ELEMENTWISE, Tiling, ceil_div

_INSTRUCTION_BYTES = 4
_NAMES = {
    Clear: "zero",
    Mac: "mac",
    Read: "read_each",
    Apply: "execute",
    Store: "store",
    Softmax: "host_softmax",
}


@cache
def _each_core(cores: int, banks_per_core: int, bursts: int) -> tuple[int, ...]:
    return tuple(scattered(core, cores) * banks_per_core for core in range(cores)) * bursts


class HbmPim(Kind):
    dialect = "hbm_pim"

    def lower(self, steps: Sequence[Step]) -> Iterator[Instruction]:
        """A vector that all cores share is broadcast. Reaching one core needs single-bank mode."""
        all_banks, program = False, None
        for step in steps:
            if isinstance(step, Write):
                name = "broadcast" if self.tilings[step.matrix].vector_sets == 1 else "write_each"
            else:
                name = _NAMES[type(step)]
            if all_banks == (name in ("write_each", "read_each", "host_softmax")):
                all_banks = not all_banks
                yield Instruction(f"hbm_pim.{'all' if all_banks else 'single'}_bank_mode")
            if isinstance(step, Clear | Apply) and program != getattr(step, "matrix", 0):
                program = getattr(step, "matrix", 0)
                yield Instruction("hbm_pim.load_program")
            yield Instruction(f"hbm_pim.{name}", step)
        if all_banks:
            yield Instruction("hbm_pim.single_bank_mode")

    def _each(self, tiling: Tiling, bursts: int) -> tuple[int, ...]:
        return _each_core(prod(tiling.draft.cores), self.machine.banks_per_core, bursts)

    @property
    def _program_bursts(self) -> int:
        """Each instruction has a jump that repeats it. Constants fill one more burst."""
        instructions = 2 * (len(self.kernel.operations) + 2)
        has_constants = any(op.operand is None for op in self.kernel.operations)
        return ceil_div(instructions * _INSTRUCTION_BYTES, BURST_BYTES) + has_constants

    def group_stream(self, group: Group) -> np.ndarray:
        commands, row_bursts = Commands(self.machine), self.machine.row_bursts
        register_row = self.machine.data_rows * row_bursts
        tensor = 0  # An instruction that reads no bank is stepped in whichever row is open.
        for name, step in group.instructions:
            match step:
                case Write():
                    tiling = self.tilings[step.matrix]
                    bursts = tiling.vector_bursts(step.steps)
                    if name == "hbm_pim.broadcast":
                        commands.at_banks("WRALL", [0] * bursts, register_row)
                    else:
                        commands.at_banks("WRREG", self._each(tiling, bursts), register_row)
                case Clear():
                    commands.at_banks("WRALL", [0] * step.outputs, register_row)
                case Mac():
                    for run in self.addresses(step):
                        commands.at_addresses("EXEC", run)
                case Read():
                    banks = self._each(self.tilings[step.matrix], step.outputs)
                    commands.at_banks("RDREG", banks, register_row)
                case Apply() | Store():
                    if isinstance(step, Store):
                        tensor = self.kernel.inputs
                    elif (operand := self.kernel.operations[step.instruction].operand) is not None:
                        tensor = operand
                    start = self.base(tensor) + step.address
                    command = "STORE" if isinstance(step, Store) else "EXEC"
                    commands.at_addresses(command, range(start, start + step.bursts))
                case Softmax():
                    continue
                case _ if name == "hbm_pim.load_program":
                    commands.at_banks("WRALL", [0] * self._program_bursts, register_row)
                case _:
                    commands.at_banks("WRALL", [0], register_row + row_bursts)
            commands.at_banks("BARRIER", [0])
        return commands.stream()[:-1]

    def write_cycles(self, tiling: Tiling) -> float:
        bursts = tiling.vector_bursts(tiling.steps)
        if tiling.vector_sets == 1:
            return bursts * self.timing["nCCDL"]
        each = bus_cycles(self.machine, self._each(tiling, bursts))
        return self._writing(each) + 2 * self._writing(self.timing["nCCDL"])

    def read_cycles(self, tiling: Tiling) -> float:
        return bus_cycles(self.machine, self._each(tiling, tiling.outputs))

    def _writing(self, cycles: float) -> float:
        t = self.timing
        recovery = t["nCWL"] + t["nBL"] + t["nWR"]
        return row_visit(self.machine, t["nRCDWR"], cycles - t["nCCDL"], recovery)

    def _reading(self, cycles: float) -> float:
        t = self.timing
        return row_visit(self.machine, t["nRCDRD"], cycles - t["nCCDL"], t["nRTP"])

    def predict(self) -> float:
        gap = self.timing["nCCDL"]
        cycles = len(self.tilings) * self._program_bursts * gap
        if self.kernel.form == ELEMENTWISE:
            blocks = ceil_div(self.tilings[0].bursts, registers(self.machine))
            each = self.tilings[0].bursts / blocks * gap
            visits = sum(op.operand is not None for op in self.kernel.operations)
            block = visits * self._reading(each * len(self.kernel.operations) / visits)
            cycles += 3 * self._writing(gap) + blocks * (block + self._writing(each))
        else:
            cycles += sum(map(self._product_cycles, self.tilings))
        return with_refresh(self.machine, cycles)

    def _product_cycles(self, tiling: Tiling) -> float:
        gap, row = self.timing["nCCDL"], self.machine.row_bursts
        writes, write_cycles, reads, read_cycles = self.traffic(tiling)
        runs = max(writes, reads)  # Of MACs, between two visits to the registers.
        length = tiling.work / runs
        rows = runs + (0 if row % length == 0 else tiling.work // row * min(1, 1 - 1 / length))
        rows = max(rows, tiling.work / row)
        cycles = rows * self._reading(tiling.work / rows * gap)
        cycles += reads * (self._reading(read_cycles / reads) + 2 * self._writing(gap))
        zeroing = reads * tiling.outputs * gap
        if tiling.vector_sets > 1:
            return cycles + write_cycles + reads * self._writing(zeroing / reads)
        return cycles + runs * self._writing((zeroing + write_cycles) / runs)
