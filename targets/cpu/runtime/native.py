"""Loads the native code that all models share, and binds a host function to Python."""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any, NoReturn

import numpy as np
from llvmlite import ir
from xdsl.dialects import func
from xdsl.dialects.builtin import MemRefType

from layline.dialects.element_types import dtype_of
from layline.errors import LaylineError
from layline.targets.common.signature import Signature
from layline.targets.cpu.llvm.cache import Entry, cached, key_for
from layline.targets.cpu.llvm.compiler import LLVM_LOCK, Compiler, Library
from layline.targets.cpu.machine import host_machine
from layline.targets.cpu.runtime import binding, memory, pool
from layline.targets.cpu.runtime.binding import Port, Table
from layline.targets.cpu.runtime.host import MAIN

_METH_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Runtime:
    def __init__(self) -> None:
        compiler = Compiler(host_machine())

        def build() -> Entry:
            module = ir.Module("runtime")
            for emit in (pool.emit_pool, memory.emit_reserve, binding.emit_binding):
                emit(module, compiler.machine)
            return Entry(compiler.object_code(module))

        # The binding depends on the size of Python's object header.
        code = cached(
            key_for(compiler, f"runtime {object.__basicsize__} {tuple.__basicsize__}"), build
        ).code
        for_hosts = [pool.RUN_PARTS, memory.RESERVE]
        exports = [*for_hosts, pool.FORGET_WORKERS, binding.CALL, binding.FREE_WORKSPACES]
        library = Library([code], exports, _numpy_functions())
        library.keep_forever()
        os.register_at_fork(after_in_child=library.function(pool.FORGET_WORKERS, None))
        self.symbols = {name: library.address(name) for name in for_hosts}
        self.free_workspaces = library.function(binding.FREE_WORKSPACES, None, ctypes.c_void_p)
        self.method = _MethodDefinition(
            b"run", library.address(binding.CALL), _METH_FASTCALL, b"Runs the compiled model."
        )
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.method))  # Builtins point into it.


_runtime = cache(_Runtime)


class _Resources:
    """What a builtin's table points to. It is freed with the builtin."""

    def __init__(
        self, free_workspaces: Callable[[int], None], table: np.ndarray, *kept: Any
    ) -> None:
        self._kept = table, kept
        self._free = partial(free_workspaces, table.ctypes.data)

    def __del__(self) -> None:
        self._free()


def bind(
    function: func.FuncOp,
    blocks: int,
    objects: Sequence[bytes],
    settings: np.ndarray,
    errors: Sequence[LaylineError],
    releases_gil: bool,
    kept: Any,
) -> Callable[..., Any]:
    """Links a model's objects into a builtin, which keeps `kept` alive and holds no IR."""
    with LLVM_LOCK:
        runtime = _runtime()
    library = Library(objects, [MAIN], runtime.symbols)
    signature = Signature.of(function)
    arguments, results = function.body.block.arg_types, function.function_type.outputs.data
    types = (*arguments, *results)
    dtypes = [dtype_of(type) for type in types]
    shapes = [np.array(t.get_shape() if isinstance(t, MemRefType) else (), np.int64) for t in types]

    results_offset = 1 + 2 * len(arguments)
    blocks_offset = results_offset + sum(1 + len(shape) for shape in shapes[len(arguments) :])
    header = {
        Table.MAIN: library.address(MAIN),
        Table.SETTINGS: settings.ctypes.data,
        Table.RELEASES_GIL: releases_gil,
        Table.ARRAY_TYPE: id(np.ndarray),
        Table.ARGUMENTS: len(arguments),
        Table.RESULTS: len(results),
        Table.RESULTS_OFFSET: results_offset,
        Table.BLOCKS_OFFSET: blocks_offset,
        Table.WORKSPACE_WORDS: blocks_offset + blocks * memory.Block.SIZE,
    }
    table = np.zeros(Table.PORTS + len(types) * Port.SIZE, np.uint64)
    table[list(header)] = list(header.values())
    ports = table[Table.PORTS :].reshape(-1, Port.SIZE)
    ports[:, Port.DTYPE] = [id(dtype) for dtype in dtypes]
    ports[:, Port.RANK] = [len(shape) for shape in shapes]
    ports[:, Port.SHAPE] = [shape.ctypes.data for shape in shapes]

    def prepare(*given: Any) -> tuple[np.ndarray, ...]:
        return tuple(signature.check(given))

    def fail(status: int) -> NoReturn:
        error = errors[status - 1]
        raise LaylineError(error.message, error.location, error.notes)

    resources = _Resources(runtime.free_workspaces, table, library, settings, dtypes, shapes, kept)
    new_builtin = _python_function(
        "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    return new_builtin(ctypes.addressof(runtime.method), (table, prepare, fail, resources), None)


def _numpy_functions() -> dict[str, int]:
    capsule = resolve_name("numpy._core._multiarray_umath:_ARRAY_API")
    contents = _python_function(
        "PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
    )
    functions = contents(capsule, None)
    return {name: functions[position] for name, position in binding.NUMPY_FUNCTIONS.items()}


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    """A private prototype, because other libraries share those of `ctypes.pythonapi`."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))
