"""Finds the kernels of a lowered function, and compiles each to an object of its own."""

import io
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from xdsl.dialects import func
from xdsl.dialects.builtin import StringAttr, TensorType
from xdsl.ir import Operation
from xdsl.printer import Printer

from layline.dialects import memory
from layline.dialects.diagnostics import error_at
from layline.targets.cpu.dialect import KernelOp
from layline.targets.cpu.llvm.cache import Entry, cached, key_for
from layline.targets.cpu.llvm.compiler import Compiler
from layline.targets.cpu.machine import Machine
from layline.targets.cpu.runtime.origins import Origins, take_origins


class Failure(NamedTuple):
    """A way in which generated code can stop."""

    op: Operation
    message: str


class Kernel(NamedTuple):
    """A function `i32 symbol(ptr slots, i64 part, i64 parts)`, which returns 1 + a failure's index
    or 0. `slots` holds a word for each operand of the launch."""

    symbol: str
    max_parts: int
    failures: Sequence[Failure]
    launches: int
    origins: Origins | None = None


def launch_counts(function: func.FuncOp) -> Counter[Operation]:
    """How often each kernel is launched. Refuses a function that is not lowered."""
    if len(function.body.blocks) != 1:
        raise error_at(function, "the cpu target needs a function with a body of one block")
    body = function.body.block
    if any(
        isinstance(type, TensorType) for type in (*body.arg_types, *function.function_type.outputs)
    ):
        raise _not_lowered(function, "layline-bufferize")
    counts = Counter(op.callee() for op in body.ops if isinstance(op, memory.LaunchOp))
    for kernel in counts:
        if not hasattr(kernel, "max_parts"):
            raise _not_lowered(kernel, "layline-cpu-schedule")
    return counts


def generate_kernel(
    op: Operation, symbol: str, machine: Machine
) -> tuple[ir.Module, list[Failure]]:
    # Imported here, so that a model whose kernels are all cached never loads the generators.
    from layline.targets.cpu.kernels import emit_kernel

    module = ir.Module(symbol)
    failures = emit_kernel(module, symbol, op, machine)
    return module, [Failure(failure.op, failure.message) for failure in failures]


def compile_kernels(
    function: func.FuncOp, compiler: Compiler
) -> tuple[dict[Operation, Kernel], list[bytes]]:
    """The function's kernels and their objects. Kernels with the same code share an object."""
    kernels: dict[Operation, Kernel] = {}
    entries: dict[str, Entry] = {}
    for op, launches in launch_counts(function).items():
        moved = op.clone(clone_name_hints=False)
        origins = take_origins(moved)
        text = _text_that_decides_code(moved)
        key = key_for(compiler, text)
        symbol, ops = f"kernel_{key}", list(op.walk())

        def build(symbol: str = symbol, source: Operation = moved if origins else op) -> Entry:
            module, failures = generate_kernel(source, symbol, compiler.machine)
            positions = {each: position for position, each in enumerate(source.walk())}
            notes = [(positions.get(failure.op, 0), failure.message) for failure in failures]
            return Entry(compiler.object_code(module), notes)

        if symbol not in entries:
            # A resource's name says nothing about its data once this process has ended.
            entries[symbol] = build() if "dense_resource<" in text else cached(key, build)
        failures = [Failure(ops[position], message) for position, message in entries[symbol].notes]
        kernels[op] = Kernel(symbol, max_parts(op), failures, launches, origins)
    return kernels, [entry.code for entry in entries.values()]


def max_parts(kernel: Any) -> int:
    return max(1, kernel.max_parts)


def symbol_name(op: Operation) -> str:
    name = op.get_attr_or_prop("sym_name")
    assert isinstance(name, StringAttr)
    return name.data


def _text_that_decides_code(anonymous: Operation) -> str:
    """Strips a kernel's clone of what its code does not depend on."""
    anonymous.properties.pop("sym_name", None)
    anonymous.attributes.pop("sym_name", None)
    if isinstance(anonymous, KernelOp):
        anonymous.settings = anonymous.code_settings()
    text = io.StringIO()
    Printer(text, print_generic_format=True).print_op(anonymous)
    return text.getvalue()


def _not_lowered(op: Operation, missing: str) -> Exception:
    advice = f"run {missing} first, or the whole of layline-to-cpu"
    return error_at(op, f"@{symbol_name(op)} is not lowered for the cpu target: {advice}")
