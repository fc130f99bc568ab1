"""What running an op can do besides giving its results."""

from xdsl.dialects import cf, tensor
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Operation

from layline.transforms.compute.index_builder import folded

PURE_DIALECTS = ("arith.", "math.", "tensor.", "linalg.", "nn.", "ragged.")
INTEGER_DIVISIONS = ("divsi", "divui", "remsi", "remui")
"""The endings of their names, which the flooring and ceiling divisions share."""


def is_pure(op: Operation) -> bool:
    """Whether `op` only computes its results: it asserts nothing, and we know every op in it."""
    return (
        bool(op.results)
        and all(inner.name.startswith(PURE_DIALECTS) for inner in op.walk())
        and not any(isinstance(operand.type, MemRefType) for operand in op.operands)
    )


def is_dead(op: Operation) -> bool:
    return all(result.first_use is None for result in op.results) and is_pure(op)


def is_checked(op: Operation) -> bool:
    """Whether `op` itself, leaving its regions aside, refuses some values when it runs."""
    if op.name.endswith(INTEGER_DIVISIONS):
        return not isinstance(divisor := folded(op.operands[1]), int) or divisor == 0
    return isinstance(op, cf.AssertOp | tensor.ExtractOp)


def can_fail(op: Operation) -> bool:
    return any(map(is_checked, op.walk()))
