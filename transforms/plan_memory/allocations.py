"""Finds the allocations of a function that can live in an arena."""

from dataclasses import dataclass

from xdsl.dialects import func, memref
from xdsl.dialects.builtin import MemRefType, ModuleOp, NoneAttr
from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from layline.dialects.diagnostics import error_at, remark
from layline.dialects.memory.buffers import Requests, Size, describe, element_bytes, requests_of
from layline.dialects.memory.liveness import Liveness
from layline.dialects.memory.spaces import space_name
from layline.dialects.shapes import filled
from layline.transforms.compute.index_builder import folded
from layline.transforms.plan_memory.sizes import Hoisting


@dataclass(eq=False)
class Allocation:
    """A `memref.alloc` that is to be placed."""

    op: memref.AllocOp
    lifetime: range
    requests: Requests
    space: str
    """Changes when the buffer is spilled."""

    @property
    def type(self) -> MemRefType:
        return self.op.memref.type

    @property
    def factors(self) -> tuple[Size, ...]:
        """Its size in bytes is their product."""
        shape = filled(self.type.get_shape(), self.op.dynamic_sizes)
        return element_bytes(self.type.element_type) or 0, *map(folded, shape)

    @property
    def is_static(self) -> bool:
        return all(isinstance(factor, int) for factor in self.factors)

    @property
    def is_pinned(self) -> bool:
        return self.requests.offset is not None or self.requests.bank is not None

    def __str__(self) -> str:
        return describe(self.op.memref)


def find_allocations(
    liveness: Liveness, hoisting: Hoisting
) -> tuple[list[Allocation], list[Operation]]:
    """The allocations to place, and the deallocations that placing them makes needless."""
    allocs = [
        op
        for op in liveness.ops
        if isinstance(op, memref.AllocOp)
        and not any(isinstance(parent, func.FuncOp | ModuleOp) for parent in liveness.ancestors(op))
    ]
    obstacles: dict[SSAValue, str | None] = {
        op.memref: _obstacle(op, liveness, hoisting) for op in allocs
    }
    releases = {
        op: [value for value in liveness.origins(op.memref) if _is_origin(value, liveness)]
        for op in liveness.ops
        if isinstance(op, memref.DeallocOp)
    }
    _keep_shared_releases(releases, obstacles)
    found: list[Allocation] = []
    for op in allocs:
        allocation = _allocation(op, liveness)
        if (obstacle := obstacles[op.memref]) is None:
            found.append(allocation)
        elif allocation.is_pinned or allocation.requests.apart:
            raise error_at(op, f"{allocation} cannot be placed as it asks: {obstacle}")
        else:
            remark(op, f"{allocation} stays an allocation of its own: {obstacle}")
    placed = {allocation.op.memref for allocation in found}
    return found, [op for op, freed in releases.items() if freed and placed.issuperset(freed)]


def _allocation(op: memref.AllocOp, liveness: Liveness) -> Allocation:
    try:
        requests = requests_of(op)
    except VerifyException as mistake:
        raise error_at(op, str(mistake)) from None
    position = liveness.position[op]
    lifetime = liveness.lifetime(op.memref) or range(position, position + 1)
    return Allocation(op, lifetime, requests, space_name(op.memref.type.memory_space))


def _obstacle(op: memref.AllocOp, liveness: Liveness, hoisting: Hoisting) -> str | None:
    buffer = op.memref.type
    if not isinstance(buffer.layout, NoneAttr):
        return "it has a memref layout"
    if element_bytes(buffer.element_type) is None:
        return f"the size of {buffer.element_type} is not known"
    if reason := liveness.why_unbounded(op.memref):
        return reason
    if hoisting.ready_after(op) >= liveness.position[hoisting.outermost(op)]:
        return "its size is only known inside a loop or branch"
    return None


def _is_origin(value: SSAValue, liveness: Liveness) -> bool:
    # A call that may return its argument may also return something new.
    return value not in liveness.sources or isinstance(value.owner, func.CallOp)


def _keep_shared_releases(
    releases: dict[memref.DeallocOp, list[SSAValue]], obstacles: dict[SSAValue, str | None]
) -> None:
    """A deallocation can only go when everything that it may free is in an arena."""
    freed_with: dict[SSAValue, list[list[SSAValue]]] = {}
    for freed in releases.values():
        for value in freed:
            freed_with.setdefault(value, []).append(freed)
    pending = [value for value in freed_with if obstacles.get(value, "foreign") is not None]
    while pending:
        for freed in freed_with[pending.pop()]:
            for value in freed:
                if value in obstacles and obstacles[value] is None:
                    obstacles[value] = "it shares a deallocation with a buffer outside the arena"
                    pending.append(value)
