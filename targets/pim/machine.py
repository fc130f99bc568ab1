"""Describes a memory with cores at its banks, and the host that drives it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from layline.targets.common.machine_files import MachineFile

ATTACC, HBM_PIM, AIM = "attacc", "hbm-pim", "gddr6-aim"

LANES = 16
"""The elements in a burst, which is what one command moves or multiplies."""
BURST_BYTES = 32

_LEARNED = "+xgboost"
_FORMATS = ("f16", "bf16")
_COMMON = "nBL nCL nCWL nCCDS nCCDL nRCDRD nRCDWR nRAS nRP nRC nRRDS nRRDL nRTP nWR nWTRS nWTRL"
_TIMINGS = {
    ATTACC: f"{_COMMON} nFAW nREFI nRFC nCCDAB nCCDSB",
    HBM_PIM: f"{_COMMON} nFAW nREFI nRFC",
    AIM: f"{_COMMON} nRCDRDMAC nRCDEWMUL nRCDRDAF nRCDRDCP nRCDWRCP nCLREG nCWLREG nRTW nMODCH",
}


class Energies(NamedTuple):
    """In nanojoules."""

    activate: float
    read: float
    write: float
    bus: float
    mac: float


class Host(NamedTuple):
    flops_per_ns: float
    bus_share: float
    on_chip_bytes: int
    flop_nj: float


@dataclass(frozen=True)
class Machine:
    """The built-in machine files explain the settings."""

    kind: str
    format: str
    cycle_ns: float
    channels: int
    pseudo_channels: int
    ranks: int
    bank_groups: int
    banks_per_group: int
    rows: int
    columns: int
    """The bursts in one bank's row."""
    queue_depth: int
    vector_registers: int
    accumulators: int
    longest_sum: int
    scalar_registers: int
    instructions: int
    softmax_bytes: int
    timings: tuple[tuple[str, int], ...]
    energies: Energies
    host: Host
    learned: bool = False
    """Whether XGBoost predicts the time of schedules."""
    name: str = field(default="", compare=False)

    @cached_property
    def dtype(self) -> np.dtype:
        from layline.dialects.element_types import bfloat16  # Timing a trace needs no xDSL.

        return bfloat16() if self.format == "bf16" else np.dtype(np.float16)

    @cached_property
    def timing(self) -> Mapping[str, int]:
        return dict(self.timings)

    @cached_property
    def banks(self) -> int:
        """In one channel."""
        return self.pseudo_channels * self.ranks * self.bank_groups * self.banks_per_group

    @cached_property
    def banks_per_core(self) -> int:
        return 2 if self.kind == HBM_PIM else 1

    @cached_property
    def cores(self) -> int:
        """In one channel."""
        return self.banks // self.banks_per_core

    @cached_property
    def row_bursts(self) -> int:
        """What one core reaches without a change of row."""
        return self.columns * self.banks_per_core

    @property
    def data_rows(self) -> int:
        """HBM-PIM maps its registers and its modes to the last two rows."""
        return self.rows - 2 * (self.kind == HBM_PIM)

    @property
    def capacity(self) -> int:
        """In bytes."""
        return self.channels * self.banks * self.data_rows * self.columns * BURST_BYTES

    @cached_property
    def mac_cycles(self) -> int:
        """The least time from one MAC to the next."""
        return self.timing["nCCDAB" if self.kind == ATTACC else "nCCDL"]

    @cached_property
    def burst_cycles(self) -> float:
        """The time of one burst on a channel whose bus is kept full."""
        return self.timing["nBL"] / self.pseudo_channels


def load_machine(name: str | None) -> Machine:
    """A built-in machine or a TOML file. `+xgboost` after either selects that predictor."""
    name = name or ATTACC
    file = MachineFile.find(name.removesuffix(_LEARNED), Path(__file__).parent / "machines")
    kind, number_format = file.text("kind"), file.text("format")
    if kind not in _TIMINGS:
        raise file.error("kind", f"'kind' must be one of {', '.join(_TIMINGS)}")
    if number_format not in _FORMATS:
        raise file.error("format", f"'format' must be one of {', '.join(_FORMATS)}")

    def power_of_two(key: str, low: int, high: int) -> int:
        value = file.integer(key, low, high)
        if value & (value - 1):
            raise file.error(key, f"'{key}' must be a power of two, not {value}")
        return value

    def only_for(owner: str, key: str, low: int, high: int) -> int:
        return file.integer(key, low, high) if kind == owner else 0

    may_be_zero = ("nREFI", "nFAW", "nCLREG")
    timings = {
        key: file.integer(key, int(key not in may_be_zero), 1_000_000)
        for key in _TIMINGS[kind].split()
    }
    if timings.get("nREFI") and timings["nREFI"] < 2 * timings["nRFC"] + sum(
        timings[key] for key in ("nRC", "nRAS", "nRP", "nRCDRD", "nRCDWR", "nWR", "nRTP")
    ):
        raise file.error("nREFI", "'nREFI' leaves too little time between refreshes")
    halves, stacked = (2, 4) if kind == ATTACC else (1, 1)
    machine = Machine(
        kind=kind,
        format=number_format,
        cycle_ns=file.number("cycle_ns", 0.001, 1000),
        channels=file.integer("channels", 1, 62 if kind == AIM else 256),
        pseudo_channels=power_of_two("pseudo_channels", 1, stacked),
        ranks=power_of_two("ranks", 1, stacked),
        bank_groups=power_of_two("bank_groups", 1, 8),
        banks_per_group=power_of_two("banks_per_group", 2, 8),
        rows=power_of_two("rows", 4, 1 << 20),
        columns=power_of_two("row_bytes", 2 * BURST_BYTES, 1 << 14) // BURST_BYTES,
        queue_depth=file.integer("queue_depth", 2, 256),
        vector_registers=file.integer("vector_registers", halves, 1024),
        accumulators=file.integer("accumulators", halves, 256),
        longest_sum=file.integer("longest_sum", 1, 4096),
        scalar_registers=only_for(HBM_PIM, "scalar_registers", 1, 256),
        instructions=only_for(HBM_PIM, "instructions", 8, 1024),
        softmax_bytes=only_for(ATTACC, "softmax_bytes", BURST_BYTES, 1 << 30),
        timings=tuple(timings.items()),
        energies=Energies(*(file.number(f"{key}_nj", 0, 1e6) for key in Energies._fields)),
        host=Host(
            file.number("host_tflops", 1e-6, 1e6)
            * file.number("host_compute_share", 0.001, 1)
            * 1e3,
            file.number("host_bus_share", 0.001, 1),
            file.integer("host_on_chip_bytes", 1024, 1 << 40),
            file.number("host_flop_pj", 0, 1e6) / 1e3,
        ),
        learned=name.endswith(_LEARNED),
        name=name,
    )
    file.reject_unknown_settings()
    return machine
