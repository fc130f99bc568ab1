"""What the code generator and the cost model know about a CPU."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from layline.errors import LaylineError
from layline.targets.common.machine_files import MachineFile

_FOLDER = Path(__file__).parent / "machines"
_LINUX_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_LINUX_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_ARCHITECTURES = ("x86_64", "aarch64", "riscv64")
_LLVM_NAME = re.compile(r"[\w.][\w.-]*", re.ASCII)

_INTEGER_PAIR_PRODUCTS = {
    16: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    32: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    64: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}
"""The feature and the intrinsic, by the bytes in a vector."""


@dataclass(frozen=True)
class Machine:
    name: str
    triple: str
    cpu: str
    features: tuple[str, ...]
    """LLVM's names for the instruction set extensions, such as `avx2`."""
    vector_bytes: int
    vector_registers: int
    fma_units: int
    """Vector multiply-adds started per cycle."""
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    l1_bandwidth: float
    """Bytes that one core reads per cycle, as for the other levels."""
    l2_bandwidth: float
    l3_bandwidth: float
    memory_bandwidth: float

    @property
    def architecture(self) -> str:
        return _architecture(self.triple)

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def has_masks(self) -> bool:
        """Whether masked stores, gathers and scatters are ordinary, quick instructions."""
        return self.has("avx512f") or self.has("v")

    @property
    def integer_pair_product(self) -> str | None:
        """The intrinsic that multiplies vectors of i16, and adds neighbours into i32 lanes."""
        feature, name = _INTEGER_PAIR_PRODUCTS.get(self.vector_bytes, ("", None))
        return name if self.has(feature) else None

    def check_runnable(self) -> None:
        """Refuses a machine whose code would stop this host with an illegal instruction."""
        if cause := why_not_runnable(self.triple, self.features):
            raise LaylineError(f"cannot run code for machine '{self.name}': {cause}")


def why_not_runnable(triple: str, features: Iterable[str]) -> str | None:
    host, architecture = host_machine(), _architecture(triple)
    if architecture != host.architecture:
        return f"it is {architecture} and this host is {host.architecture}"
    if missing := [name for name in features if not host.has(name)]:
        return f"this host lacks {', '.join(missing)}"
    return None


def load_machine(machine: str | os.PathLike[str] | None = None) -> Machine:
    """The machine with that name or TOML file. None and `host` mean this computer."""
    if machine is None or str(machine).lower() == "host":
        return host_machine()
    return _read(MachineFile.find(str(machine), _FOLDER, also=["host"]))


@cache
def built_in_machines() -> tuple[Machine, ...]:
    return tuple(_read(MachineFile(path)) for path in sorted(_FOLDER.glob("*.toml")))


@cache
def host_machine() -> Machine:
    """The widest built-in machine that this computer can run, with its own CPU and caches."""
    features = tuple(sorted(name for name, present in host_features().items() if present))
    triple = llvm.get_process_triple()
    if _architecture(triple) == "aarch64":  # LLVM lists no features on macOS.
        features = tuple(sorted({*features, "neon"}))
    runnable = [
        machine
        for machine in built_in_machines()
        if machine.architecture == _architecture(triple) and set(machine.features) <= set(features)
    ]
    return replace(
        max(runnable, key=lambda machine: machine.vector_bytes, default=load_machine("sse2")),
        name="host",
        triple=triple,
        cpu=llvm.get_host_cpu_name(),
        features=features,
        **_host_cache_sizes(),
    )


@cache
def host_features() -> dict[str, bool]:
    """Whether this computer has each feature that LLVM can detect."""
    try:
        return dict(llvm.get_host_cpu_features())
    except RuntimeError:
        return {}


def available_cores() -> int:
    """How many cores this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, _LINUX_QUOTA.read_text().split())
    except OSError, ValueError:  # No quota is written as "max".
        return cores or 1
    return min(cores or 1, -(-quota // period))


def _architecture(triple: str) -> str:
    name = triple.partition("-")[0]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


def _host_cache_sizes() -> dict[str, int]:
    sizes: dict[str, int] = {}
    for folder in _LINUX_CACHES.glob("index*"):
        try:
            kind, level, size = (
                (folder / name).read_text().strip() for name in ("type", "level", "size")
            )
            kibibytes = int(size.removesuffix("K"))
        except OSError, ValueError:
            continue
        if kind != "Instruction" and level in ("1", "2", "3") and kibibytes:
            sizes[f"l{level}_bytes"] = kibibytes * 1024
    return sizes


def _vector_limits(machine: Machine) -> dict[str, int]:
    """LLVM ends the process if a kernel asks for a register that the instruction set lacks."""
    if machine.architecture == "aarch64":
        return {"vector_bytes": 16, "vector_registers": 32}
    if machine.architecture != "x86_64":
        return {}
    has_avx = any(name.startswith("avx") for name in machine.features)
    has_upper = machine.has("avx512f" if machine.vector_bytes == 64 else "avx512vl")
    return {
        "vector_bytes": 64 if machine.has("avx512f") else 32 if has_avx else 16,
        "vector_registers": 32 if has_upper else 16,
    }


def _read(file: MachineFile) -> Machine:
    machine = Machine(
        name=file.path.stem,
        triple=file.text("triple"),
        cpu=file.text("cpu"),
        features=tuple(name.removeprefix("+").lower() for name in file.texts("features")),
        vector_bytes=file.integer("vector_bytes", 16, 256),
        vector_registers=file.integer("vector_registers", 16, 128),
        fma_units=file.integer("fma_units", 1, 16),
        l1_bytes=file.integer("l1_bytes", 1 << 12, 1 << 24),
        l2_bytes=file.integer("l2_bytes", 1 << 14, 1 << 30),
        l3_bytes=file.integer("l3_bytes", 1 << 14, 1 << 36),
        l1_bandwidth=file.number("l1_bandwidth", 0.01, 4096),
        l2_bandwidth=file.number("l2_bandwidth", 0.01, 4096),
        l3_bandwidth=file.number("l3_bandwidth", 0.01, 4096),
        memory_bandwidth=file.number("memory_bandwidth", 0.01, 4096),
    )
    file.reject_unknown_settings()
    if machine.vector_bytes.bit_count() != 1:
        raise file.error("vector_bytes", "'vector_bytes' must be a power of two")
    if machine.architecture not in _ARCHITECTURES:
        raise file.error("triple", f"'triple' must be for one of {', '.join(_ARCHITECTURES)}")
    for key, most in _vector_limits(machine).items():
        if getattr(machine, key) > most:
            raise file.error(key, f"'{key}' can be {most} at most, with the features listed")
    if machine.l2_bytes < machine.l1_bytes:
        raise file.error("l2_bytes", "'l2_bytes' must be at least 'l1_bytes'")
    names = {"triple": [machine.triple], "cpu": [machine.cpu], "features": machine.features}
    for key, values in names.items():
        for value in values:
            if not _LLVM_NAME.fullmatch(value):
                raise file.error(key, f"'{value}' is not a name that LLVM could know")
    return machine
