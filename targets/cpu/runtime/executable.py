"""A lowered module, compiled and ready to call."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import MemRefType, ModuleOp, StringAttr

from layline.dialects import memory
from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import dtype_of
from layline.dialects.memory.buffers import static_bytes
from layline.errors import LaylineError
from layline.targets.common.stored import StoredArguments
from layline.targets.cpu.llvm.cache import Entry, cached, key_for
from layline.targets.cpu.llvm.compiler import Compiler
from layline.targets.cpu.machine import Machine, available_cores
from layline.targets.cpu.runtime.host import HostFunction, Setting, build_host
from layline.targets.cpu.runtime.memory import ALIGNMENT, aligned_bytes
from layline.targets.cpu.runtime.native import bind
from layline.targets.cpu.runtime.pool import MAX_THREADS
from layline.targets.cpu.runtime.program import compile_kernels
from layline.transforms.target import Executable

_TINY_MODEL_BYTES = 256 << 10
"""A model whose launches touch no more than this ends too soon to be worth releasing the GIL."""
_OPTIMIZED_HOST_OPS = 64
"""Beyond this many ops, optimising the host function costs more than it could ever save."""


class CpuExecutable(Executable):
    """Owns its code and a copy of its weights, and does not keep the module alive."""

    fast_call: Callable[..., Any]
    """Does what calling the executable does, without a Python frame."""

    def __init__(
        self, module: ModuleOp, entry: str, machine: Machine, threads: int | None = None
    ) -> None:
        cores = available_cores()
        threads = min(cores, MAX_THREADS) if threads is None else threads
        if not 1 <= threads <= MAX_THREADS:
            raise LaylineError(f"threads must be between 1 and {MAX_THREADS}, not {threads}")
        function = _find_function(module, entry)
        self._function = weakref.ref(function)
        self._compiler = Compiler(machine)
        self._timed_call: Callable[..., Any] | None = None

        host, objects = self._compile(function, timed=False)
        self._weights = _load_constants(host.constants)
        self._timings = np.zeros(len(host.launches), np.int64)
        self._settings = np.zeros(Setting.CONSTANTS + len(self._weights), np.uint64)
        self._settings[Setting.THREADS] = threads
        self._settings[Setting.CORES] = cores
        self._settings[Setting.SCRATCH_BYTES] = min(host.static_scratch_bytes, 1 << 63)
        self._settings[Setting.TIMINGS] = self._timings.ctypes.data
        self._settings[Setting.CONSTANTS :] = [weight.ctypes.data for weight in self._weights]
        self._stored = StoredArguments(function, _aligned_zeros)
        self.state = self._stored.state
        self.fast_call = self._bind(function, host, objects)

    def __call__(self, *arguments: Any) -> Any:
        return self.fast_call(*arguments)

    def statistics(self) -> dict[str, float]:
        """`peak_bytes` counts intermediate values: not arguments, weights or results."""
        return {"peak_bytes": int(self._settings[Setting.SCRATCH_BYTES])}

    def profile(self, *arguments: Any) -> list[tuple[memory.LaunchOp, float]]:
        """Runs once, and returns each launch with its seconds. The module must still exist."""
        function = self._function()
        if function is None:
            raise LaylineError("profiling needs the lowered module; keep a reference to it")
        if self._timed_call is None:
            self._timed_call = self._bind(function, *self._compile(function, timed=True))
        self._timed_call(*arguments)
        launches = [op for op in function.body.ops if isinstance(op, memory.LaunchOp)]
        return list(zip(launches, (self._timings * 1e-9).tolist(), strict=True))

    def _compile(self, function: func.FuncOp, timed: bool) -> tuple[HostFunction, list[bytes]]:
        compiler = self._compiler
        kernels, objects = compile_kernels(function, compiler)
        host = build_host(function, kernels, compiler.machine, timed=timed)
        optimize = len(function.body.ops) <= _OPTIMIZED_HOST_OPS
        key = key_for(compiler, str(host.module))
        entry = cached(key, lambda: Entry(compiler.object_code(host.module, optimize)))
        return host, [entry.code, *objects]

    def _bind(
        self, function: func.FuncOp, host: HostFunction, objects: Sequence[bytes]
    ) -> Callable[..., Any]:
        errors = [error_at(*failure) for failure in host.failures]
        kept = self._weights, self._timings
        run = bind(function, host, objects, self._settings, errors, not _is_tiny(host), kept)
        return partial(self._stored.call, run) if self._stored.are_needed else run


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, aligned_bytes(prod(shape) * dtype.itemsize))


def _find_function(module: ModuleOp, name: str) -> func.FuncOp:
    for op in module.ops:
        if isinstance(op, func.FuncOp) and op.sym_name == StringAttr(name):
            return op
    raise error_at(module, f"the module has no function @{name}")


def _is_tiny(host: HostFunction) -> bool:
    types = [type for launch in host.launches for type in launch.operand_types]
    sizes = [static_bytes(type) for type in types if isinstance(type, MemRefType)]
    return None not in sizes and sum(filter(None, sizes)) <= _TINY_MODEL_BYTES


def _load_constants(constants: Sequence[memory.ConstantOp]) -> list[np.ndarray]:
    """Packs the constants one at a time into one region, in the order of their first use."""
    types = [op.result.type for op in constants]
    sizes = [prod(type.get_shape()) * dtype_of(type).itemsize for type in types]
    *starts, total = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
    arrays: list[np.ndarray] = []
    try:
        region = aligned_bytes(total)
        for op, type, start in zip(constants, types, starts, strict=True):
            arrays.append(np.ndarray(type.get_shape(), dtype_of(type), region, start))
            op.pack(out=arrays[-1])
    except MemoryError:
        largest = constants[sizes.index(max(sizes))]
        raise error_at(largest, f"not enough memory for {total} bytes of constants") from None
    return arrays
