"""Removes the ops of a block that nothing needs, in one backward sweep."""

from xdsl.ir import Block, Operation
from xdsl.rewriter import Rewriter

_PURE_DIALECTS = frozenset({"arith", "math", "tensor", "linalg", "nn", "affine"})


def has_no_effects(op: Operation) -> bool:
    """Whether the op only computes values. Assertions and unknown ops count as effects."""
    return bool(op.results) and all(
        inner.dialect_name() in _PURE_DIALECTS and (inner.results or inner.next_op is None)
        for inner in op.walk()
    )


def remove_dead_ops(block: Block) -> None:
    for op in reversed(list(block.ops)):
        if all(result.first_use is None for result in op.results) and has_no_effects(op):
            Rewriter.erase_op(op)
