"""Which functions the passes on tensors work on."""

from xdsl.dialects.builtin import MemRefType, ModuleOp
from xdsl.dialects.func import FuncOp

ASSIGNED = "layout.assigned"
"""Marks a function whose layouts are final, and names the target that they were chosen for."""


def open_functions(module: ModuleOp) -> list[FuncOp]:
    """Functions of one block, on tensors, whose layouts are still to be chosen."""
    functions = [op for op in module.ops if isinstance(op, FuncOp) and len(op.body.blocks) == 1]
    bufferized = [function for function in functions if is_bufferized(function)]
    kernels = {
        str(op.get_attr_or_prop("kernel") or op.get_attr_or_prop("callee"))
        for function in bufferized
        for op in function.body.ops
        if op.name == "memory.launch"
    }
    return [
        function
        for function in functions
        if ASSIGNED not in function.attributes
        and not is_bufferized(function)
        and f"@{function.sym_name.data}" not in kernels
    ]


def is_bufferized(function: FuncOp) -> bool:
    signature = function.function_type
    return any(isinstance(t, MemRefType) for t in (*signature.inputs, *signature.outputs))
