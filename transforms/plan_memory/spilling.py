"""Moves a buffer to the next memory space, and prices the move."""

from math import inf, prod

from xdsl.dialects import scf
from xdsl.dialects.builtin import MemRefType, SymbolRefAttr
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from layline.dialects.diagnostics import remark
from layline.dialects.memory.buffers import SPILLED_FROM
from layline.dialects.memory.liveness import Liveness, is_buffer
from layline.dialects.memory.spaces import Space, space_attribute
from layline.transforms.compute.index_builder import folded
from layline.transforms.plan_memory.allocations import Allocation

_UNKNOWN_TRIPS = 16
_ANY_SPACE = ("linalg.", "memory.", "memref.", "vector.", "affine.load", "affine.store")
"""Ops that take a buffer of any space. Calls, loops and others have it in their signature."""


def _views(allocation: Allocation) -> list[SSAValue] | None:
    """The buffer and its views; None when some use fixes their type."""
    views: list[SSAValue] = [allocation.op.memref]
    for view in views:
        for use in view.uses:
            user = use.operation
            if not isinstance(view.type, MemRefType) or not user.name.startswith(_ANY_SPACE):
                return None
            if user.name != "memref.memory_space_cast":
                views += filter(is_buffer, user.results)
    return views


def can_spill(allocation: Allocation) -> bool:
    return not allocation.is_pinned and _views(allocation) is not None


def _trips(op: Operation) -> int:
    if isinstance(op, scf.ForOp):
        match folded(op.lb), folded(op.ub), folded(op.step):
            case int(start), int(stop), int(step) if step > 0:
                return max(-((start - stop) // step), 1)
    return _UNKNOWN_TRIPS if op.name.endswith(("for", "while", "parallel")) else 1


def spill_cost(allocation: Allocation, size: int, liveness: Liveness) -> float:
    """The bytes that would be read and written in the slower space."""
    if not can_spill(allocation):
        return inf
    traffic = 1.0
    for view in _views(allocation) or ():
        for user in (use.operation for use in view.uses):
            if user.name in ("memref.dealloc", "memref.dim") or any(map(is_buffer, user.results)):
                continue
            element = allocation.factors[0]
            assert isinstance(element, int)
            touched = element if user.name.endswith(("load", "store")) else size
            traffic += touched * prod(map(_trips, liveness.ancestors(user)))
    return traffic


def spill(allocation: Allocation, space: Space, reason: str) -> None:
    assert space.spill is not None
    for view in _views(allocation) or ():
        old = view.type
        assert isinstance(old, MemRefType)
        moved = MemRefType(old.element_type, old.shape, old.layout, space_attribute(space.spill))
        Rewriter.replace_value_with_new_type(view, moved)
    allocation.space = space.spill
    allocation.op.attributes.setdefault(SPILLED_FROM, SymbolRefAttr(space.name))
    remark(allocation.op, f"{allocation} is spilled from @{space.name} to @{space.spill}: {reason}")
