"""Turning the search, which is plain Python over arrays of integers, into machine code.

Importing numba and reading its own cache takes longer than most searches. So numba compiles once,
the object code is kept in the user's cache folder, and later processes load it with llvmlite.
"""

import ctypes
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

_SYMBOL = "layline_allocation_search"
_kernels: list[Callable[..., Any]] = []
_engines: list[object] = []  # Machine code lives as long as its engine.


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Lets compiled code call `function`, which must neither allocate nor raise."""
    _kernels.append(function)
    return function


@functools.cache
def load(entry: Callable[[Any, int], int], state: type) -> Callable[[int, int], int]:
    """`entry` as machine code. It takes a table of the addresses of the arrays in a `state`."""
    import llvmlite
    import llvmlite.binding as llvm

    from layline.cache import cached_bytes, key_of, source_digest

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=3, jit=True)

    name = f"{entry.__module__}.{entry.__name__}"
    sources = source_digest(Path(inspect.getfile(entry)).parent)
    key = key_of(name, llvmlite.__version__, machine.triple, sources)
    code = cached_bytes(key, lambda: _compile(entry, state, machine))

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
    return signature(engine.get_function_address(_SYMBOL))


def _compile(entry: Callable[[Any, int], int], state: Any, machine: Any) -> bytes:
    import llvmlite.binding as llvm
    import numba
    from numba.core import types
    from numba.extending import register_jitable

    from layline.solvers.compiling import interruptible

    options: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
    for function in _kernels:
        register_jitable(**options)(function)
    table = types.NamedUniTuple(types.CPointer(types.int64), len(state._fields), state)
    with interruptible():
        compiled = numba.cfunc(types.int64(types.CPointer(table), types.int64), **options)(
            lambda arrays, steps: entry(arrays[0], steps)
        )

    # With one public function, LLVM sees that nothing raises and drops numba's calls into Python.
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = _SYMBOL
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != _SYMBOL:
            value.linkage = "internal"
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    missing = [f.name for f in module.functions if f.is_declaration and f.name[:5] != "llvm."]
    assert not missing, f"the search depends on numba's runtime: {missing}"
    return machine.emit_object(module)
