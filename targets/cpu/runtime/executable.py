"""A lowered module, compiled and ready to call."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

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
from layline.targets.cpu.runtime.memory import aligned_bytes, aligned_parts
from layline.targets.cpu.runtime.native import bind
from layline.targets.cpu.runtime.pool import MAX_THREADS
from layline.targets.cpu.runtime.program import compile_kernels
from layline.transforms.target import Executable
from layline.transforms.target.timeline import Span, Timeline

_TINY_MODEL_BYTES = 256 << 10
"""A model whose launches touch no more than this ends too soon to be worth releasing the GIL."""
_OPTIMIZED_HOST_OPS = 64
"""Beyond this many ops, optimising the host function costs more than it could ever save."""


class Code(NamedTuple):
    """A function's objects, and what calling them takes. It holds no IR."""

    objects: Sequence[bytes]
    errors: Sequence[LaylineError]
    blocks: int
    launches: int
    static_scratch_bytes: int
    releases_gil: bool


class CpuExecutable(Executable):
    """Owns its code and a copy of its weights, and does not keep the module alive."""

    fast_call: Callable[..., Any]
    """Does what calling the executable does, without a Python frame."""

    def __init__(
        self,
        module: ModuleOp,
        entry: str,
        machine: Machine,
        threads: int | None = None,
        saved: tuple[Code, Sequence[np.ndarray]] | None = None,
    ) -> None:
        """With another executable's code and weights, `module` supplies only the signature."""
        cores = available_cores()
        threads = min(cores, MAX_THREADS) if threads is None else threads
        if not 1 <= threads <= MAX_THREADS:
            raise LaylineError(f"threads must be between 1 and {MAX_THREADS}, not {threads}")
        function = _find_function(module, entry)
        self._function = weakref.ref(function) if saved is None else lambda: None
        self.machine = machine
        self._compiler = Compiler(machine)
        self._timed_call: Callable[..., Any] | None = None

        if saved is None:
            code, constants = self._compile(function, timed=False)
            saved = code, _load_constants(constants)
        self.code, self.weights = saved
        self._timings = np.zeros(self.code.launches, np.int64)
        self._settings = np.zeros(Setting.CONSTANTS + len(self.weights), np.uint64)
        self._settings[Setting.THREADS] = threads
        self._settings[Setting.CORES] = cores
        self._settings[Setting.SCRATCH_BYTES] = min(self.code.static_scratch_bytes, 1 << 63)
        self._settings[Setting.TIMINGS] = self._timings.ctypes.data
        self._settings[Setting.CONSTANTS :] = [weight.ctypes.data for weight in self.weights]
        self._stored = StoredArguments(function, _aligned_zeros)
        self.state = self._stored.state
        self.fast_call = self._bind(function, self.code)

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
            self._timed_call = self._bind(function, self._compile(function, timed=True)[0])
        self._timed_call(*arguments)
        launches = [op for op in function.body.ops if isinstance(op, memory.LaunchOp)]
        return list(zip(launches, (self._timings * 1e-9).tolist(), strict=True))

    def timeline(self, *arguments: Any) -> Timeline:
        profile = self.profile(*arguments)
        starts = accumulate((seconds for _, seconds in profile), initial=0.0)
        timed = zip(profile, starts, strict=False)
        return Timeline("seconds", [Span("cpu", op, start, took) for (op, took), start in timed])

    def _compile(self, function: func.FuncOp, timed: bool) -> tuple[Code, list[memory.ConstantOp]]:
        compiler = self._compiler
        kernels, objects = compile_kernels(function, compiler)
        host = build_host(function, kernels, compiler.machine, timed=timed)
        optimize = len(function.body.ops) <= _OPTIMIZED_HOST_OPS
        key = key_for(compiler, str(host.module))
        entry = cached(key, lambda: Entry(compiler.object_code(host.module, optimize)))
        errors = [error_at(*failure) for failure in host.failures]
        sizes = host.blocks, len(host.launches), host.static_scratch_bytes
        return Code([entry.code, *objects], errors, *sizes, not _is_tiny(host)), host.constants

    def _bind(self, function: func.FuncOp, code: Code) -> Callable[..., Any]:
        settings, kept = self._settings, (self.weights, self._timings)
        objects, errors, blocks, *_ = code
        run = bind(function, blocks, objects, settings, errors, code.releases_gil, kept)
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
    arrays: list[np.ndarray] = []
    try:
        for op, type, part in zip(constants, types, aligned_parts(sizes), strict=True):
            arrays.append(np.ndarray(type.get_shape(), dtype_of(type), part))
            op.pack(out=arrays[-1])
    except MemoryError:
        largest = constants[sizes.index(max(sizes))]
        raise error_at(largest, f"not enough memory for {sum(sizes)} bytes of constants") from None
    return arrays
