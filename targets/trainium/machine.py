"""The sizes and speeds of one core. What the instruction set fixes is in `rules`."""

from dataclasses import dataclass
from pathlib import Path

from layline.targets.common.machine_files import MachineFile

DEFAULT_MACHINE = "trn1"


@dataclass(frozen=True)
class Machine:
    """Time is counted in cycles of the tensor engine."""

    name: str
    hbm_bytes: int
    sbuf_bytes: int
    """On each partition."""
    psum_banks: int
    tensor_ghz: float
    vector_ghz: float
    scalar_ghz: float
    gpsimd_ghz: float
    dma_gb_per_second: float
    dma_start_ns: float
    dma_run_overhead_bytes: int
    dma_saturating_bytes: int
    dma_transpose: bool
    engines_share_ports: bool
    fast_16_bit_vector: bool

    @property
    def dma_bytes_per_cycle(self) -> float:
        return self.dma_gb_per_second / self.tensor_ghz

    @property
    def dma_start_cycles(self) -> float:
        return self.dma_start_ns * self.tensor_ghz


def load_machine(machine: str | None) -> Machine:
    """A built-in machine by name, or a TOML file."""
    name = DEFAULT_MACHINE if machine is None else machine
    file = MachineFile.find(name, Path(__file__).parent / "machines")
    loaded = Machine(
        name=name,
        hbm_bytes=file.integer("hbm_gib", 1, 1024) << 30,
        sbuf_bytes=file.integer("sbuf_kib_per_partition", 1, 4096) << 10,
        psum_banks=file.integer("psum_banks", 4, 64),
        tensor_ghz=file.number("tensor_ghz", 0.01, 100),
        vector_ghz=file.number("vector_ghz", 0.01, 100),
        scalar_ghz=file.number("scalar_ghz", 0.01, 100),
        gpsimd_ghz=file.number("gpsimd_ghz", 0.01, 100),
        dma_gb_per_second=file.number("dma_gb_per_second", 0.1, 100_000),
        dma_start_ns=file.number("dma_start_ns", 0, 1_000_000),
        dma_run_overhead_bytes=file.integer("dma_run_overhead_bytes", 0, 65_536),
        dma_saturating_bytes=file.integer("dma_saturating_bytes", 1, 1 << 20),
        dma_transpose=file.flag("dma_transpose"),
        engines_share_ports=file.flag("engines_share_ports"),
        fast_16_bit_vector=file.flag("fast_16_bit_vector"),
    )
    file.reject_unknown_settings()
    return loaded
