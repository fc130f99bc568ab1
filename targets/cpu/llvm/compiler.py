"""Turns LLVM IR into object code, and object code into callable addresses."""

import ctypes
import itertools
import os
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from layline.errors import LaylineError
from layline.targets.cpu.machine import Machine, host_features, host_machine

_library_numbers = itertools.count()
LLVM_LOCK = threading.RLock()
"""llvmlite locks single calls. This also keeps a fork from landing inside one."""
os.register_at_fork(
    before=LLVM_LOCK.acquire, after_in_parent=LLVM_LOCK.release, after_in_child=LLVM_LOCK.release
)


class Compiler:
    """Compiles for one machine. With `for_host`, the code can be loaded into this process."""

    def __init__(self, machine: Machine, for_host: bool = True) -> None:
        self.machine = machine
        self.triple = machine.triple
        features = [f"+{name}" for name in machine.features]
        if machine.architecture in ("x86_64", "riscv64"):
            features.append("+64bit")  # Without it, a CPU name that LLVM does not know aborts.
        if for_host:
            machine.check_runnable()
            self.triple = host_machine().triple
            # A CPU's name implies features beyond those listed, which this host may lack.
            features += [f"-{name}" for name, has in sorted(host_features().items()) if not has]
        self.features = ",".join(features)

    def object_code(self, module: ir.Module, optimize: bool = True) -> bytes:
        """Without `optimize`, compiles several times faster to somewhat slower code."""
        with self._prepared([module], optimize) as (parsed, target):
            return target.emit_object(parsed)

    def linked_object(
        self, modules: Sequence[ir.Module], public: Collection[str], shared: Mapping[str, str]
    ) -> bytes:
        """One object, in which every function that is not `public` is local.

        `shared` renames variables, of which the system's linker then keeps one for all objects.
        """
        with self._prepared(modules, optimize=True) as (parsed, target):
            for function in parsed.functions:
                if not function.is_declaration and function.name not in public:
                    function.linkage = "internal"
            for variable in parsed.global_variables:
                if variable.name in shared:
                    variable.name, variable.linkage = shared[variable.name], "weak_any"
                    variable.visibility = "hidden"
            return target.emit_object(parsed)

    def assembly(self, *modules: ir.Module) -> str:
        with self._prepared(modules, optimize=True) as (parsed, target):
            return target.emit_assembly(parsed)

    def llvm_text(self, *modules: ir.Module) -> str:
        """The IR as the code generator receives it."""
        with self._prepared(modules, optimize=True) as (parsed, _):
            return str(parsed)

    @contextmanager
    def _prepared(self, modules: Sequence[ir.Module], optimize: bool) -> Iterator[tuple[Any, Any]]:
        """The modules, linked into one, and the LLVM target machine."""
        # A context of its own frees the module's types and constants with it.
        with LLVM_LOCK, llvm.create_context() as context:
            try:
                target = _target_machine(self.triple, self.machine.cpu, self.features, optimize)
            except RuntimeError:
                cause = f"LLVM has no back end for its triple '{self.triple}'"
                raise LaylineError(f"cannot use machine '{self.machine.name}': {cause}") from None
            for module in modules:
                module.triple, module.data_layout = self.triple, str(target.target_data)
            with llvm.parse_assembly(str(modules[0]), context) as parsed:
                for module in modules[1:]:
                    parsed.link_in(llvm.parse_assembly(str(module), context))
                parsed.name = modules[0].name
                parsed.verify()
                if optimize:
                    _simplify(parsed, target)
                yield parsed, target


class Library:
    """Objects linked into this process. Their code is freed with this value."""

    def __init__(
        self,
        objects: Iterable[bytes],
        exports: Iterable[str],
        imports: Mapping[str, int] | None = None,
    ) -> None:
        linker = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            linker.add_object_img(code)
        for name in exports:
            linker.export_symbol(name)
        for name, address in (imports or {}).items():
            linker.import_symbol(name, address)
        with LLVM_LOCK:
            self._tracker = linker.link(_engine(), f"layline{next(_library_numbers)}")

    def address(self, name: str) -> int:
        return self._tracker[name]

    def function(self, name: str, result: Any, *arguments: Any) -> Any:
        """A ctypes function, which releases the GIL and keeps the code alive."""
        function: Any = ctypes.CFUNCTYPE(result, *arguments)(self.address(name))
        function.library = self
        return function

    def keep_forever(self) -> None:
        """For code that threads may still be running while the interpreter shuts down."""
        self._tracker.detach()


def _simplify(module: Any, target: Any) -> None:
    """Generators unroll and vectorise for themselves, and the back end hoists invariants."""
    with (
        llvm.create_pipeline_tuning_options(speed_level=1) as options,
        llvm.create_pass_builder(target, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)


@cache
def _target_machine(triple: str, cpu: str, features: str, optimize: bool) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    abi = "lp64d" if triple.startswith("riscv64") else ""  # Linux passes floats in registers.
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=2 if optimize else 0, reloc="pic", codemodel="small", abiname=abi
    )


@cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    engine = llvm.create_lljit_compiler(use_jit_link=True)
    engine._owned = True  # Never disposed: it must outlive every library and worker thread.
    return engine
