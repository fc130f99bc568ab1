"""Gives each tensor in the banks its rows. A tensor has the same rows in every bank."""

from typing import NamedTuple

from xdsl.ir import SSAValue

from layline.dialects.diagnostics import error_at
from layline.targets.pim.machine import BURST_BYTES, Machine
from layline.targets.pim.tiling import Footprint


class Extent(NamedTuple):
    row: int
    rows: int
    footprint: Footprint


class Banks:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.extents: dict[SSAValue, Extent] = {}
        self._peak_rows = 0

    def place(self, tensor: SSAValue, footprint: Footprint) -> Extent:
        """In the first rows that are free."""
        machine, rows, row = self._machine, footprint.rows(self._machine), 0
        self.extents.pop(tensor, None)
        for taken in sorted(self.extents.values()):
            if taken.row - row >= rows:
                break
            row = taken.row + taken.rows
        if footprint.channels > machine.channels or footprint.cores > machine.cores:
            asked = f"{footprint.channels} channels of {footprint.cores} cores"
            there = f"{machine.channels} of {machine.cores}"
            raise error_at(tensor, f"this layout needs {asked}, but the machine has {there}")
        if row + rows > machine.data_rows:
            free = f"{machine.data_rows - row} of {machine.data_rows} are free"
            cause = f"this tensor needs {rows} rows of each bank, and {free}"
            raise error_at(tensor, f"the data exceeds the banks: {cause}")
        self.extents[tensor] = Extent(row, rows, footprint)
        self._peak_rows = max(self._peak_rows, row + rows)
        return self.extents[tensor]

    @property
    def peak_bytes(self) -> int:
        machine = self._machine
        return self._peak_rows * machine.channels * machine.banks * machine.columns * BURST_BYTES
