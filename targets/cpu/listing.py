"""Output formats that show the code generated for a lowered module."""

from dataclasses import dataclass
from typing import IO, ClassVar

from llvmlite import ir
from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation
from xdsl.utils.target import Target

from layline.dialects import memory
from layline.dialects.diagnostics import error_at
from layline.targets.cpu.llvm.compiler import Compiler
from layline.targets.cpu.machine import load_machine
from layline.targets.cpu.runtime.host import build_host
from layline.targets.cpu.runtime.program import (
    Kernel,
    generate_kernel,
    launch_counts,
    max_parts,
    symbol_name,
)


@dataclass(frozen=True)
class LlvmListing(Target):
    """Prints the LLVM IR of each function and of its kernels."""

    name: ClassVar[str] = "layline-llvm"

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        compiler, modules = _generate(module)
        output.write(compiler.llvm_text(*modules))


@dataclass(frozen=True)
class AssemblyListing(Target):
    """Prints the assembly of each function and of its kernels."""

    name: ClassVar[str] = "layline-asm"

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        compiler, modules = _generate(module)
        output.write(compiler.assembly(*modules))


def _generate(module: ModuleOp) -> tuple[Compiler, list[ir.Module]]:
    named = module.attributes.get("cpu.machine", StringAttr("host"))
    if not isinstance(named, StringAttr):
        raise error_at(module, "'cpu.machine' must be a string: a machine's name or TOML file")
    machine = load_machine(named.data)
    modules = [ir.Module("layline")]
    kernels: dict[Operation, Kernel] = {}
    for function in module.ops:
        if not isinstance(function, func.FuncOp) or memory.KERNEL in function.attributes:
            continue
        if not function.body.blocks:
            continue
        # The prefix keeps a name such as `exp` or `free` from meaning the C library's function.
        for op, launches in launch_counts(function).items():
            if op not in kernels:
                symbol = f"layline.{symbol_name(op)}"
                generated, failures = generate_kernel(op, symbol, machine)
                kernels[op] = Kernel(symbol, max_parts(op), failures, launches)
                modules.append(generated)
        modules.append(
            build_host(function, kernels, machine, f"layline.{symbol_name(function)}").module
        )
    return Compiler(machine, for_host=False), modules
