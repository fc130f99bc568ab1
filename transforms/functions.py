"""Which functions the passes on tensors work on."""

from xdsl.dialects.builtin import MemRefType, ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp

from layline.dialects import memory

ASSIGNED = "layout.assigned"
"""Marks a function whose layouts are final, and names the target that they were chosen for."""

_FINISHED = frozenset({ASSIGNED, memory.KERNEL, memory.BUFFERIZED})


def open_functions(module: ModuleOp) -> list[FuncOp]:
    """Functions of one block, on tensors, whose layouts are still to be chosen."""
    return [
        op
        for op in module.ops
        if isinstance(op, FuncOp)
        and len(op.body.blocks) == 1
        and _FINISHED.isdisjoint(op.attributes)
        and not any(isinstance(t, MemRefType) for t in op.body.block.arg_types)
    ]


def is_public(function: FuncOp) -> bool:
    return function.sym_visibility in (None, StringAttr("public"))
