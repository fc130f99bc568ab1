"""Collects the conditions that a function must check before its ops are valid."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Operation

from layline.dialects.diagnostics import error_at
from layline.transforms.simplify_shapes.algebra import Algebra, Truth
from layline.transforms.simplify_shapes.polynomials import Condition, Size, describe, product

_SIGNS = {"eq": "==", "sge": ">=", "sgt": ">"}


class Requirement(NamedTuple):
    """A condition that the program must check, given that it passed the earlier ones."""

    truth: Truth
    message: str
    op: Operation


class Requirements:
    """Each condition is assumed once it is listed, so none that follows from it is listed again."""

    def __init__(self, algebra: Algebra) -> None:
        self.listed: list[Requirement] = []
        self._algebra = algebra
        self._postponed: list[tuple[Operation, Size, Size, Sequence[Size], str]] = []

    def record(self, truth: Truth, message: str, op: Operation) -> None:
        if truth is not True:
            self.listed.append(Requirement(truth, message, op))
        if isinstance(truth, Condition):
            self._algebra.assume(truth)

    def require(
        self,
        op: Operation,
        predicate: str,
        left: Size,
        right: Size,
        reason: str,
        shown: Size | None = None,
    ) -> None:
        """Lists a comparison, or refuses the op if it cannot hold. `shown` describes `left`."""
        left, right = self._algebra.resolve(left), self._algebra.resolve(right)
        truth = self._algebra.compare(predicate, left, right)
        if truth is True:
            return
        claim = f"{describe(shown or left)} {_SIGNS[predicate]} {describe(right)}"
        message = f"wrong shape for {op.name}: {reason} (expected {claim})"
        if truth is False:
            raise error_at(op, message)
        self.record(truth, message, op)

    def unless_empty(
        self, op: Operation, larger: Size, smaller: Size, sizes: Sequence[Size], reason: str
    ) -> None:
        """Requires `larger >= smaller` only where none of `sizes` is zero."""
        if sizes:
            # Later conditions may show that nothing is empty, which makes this one simpler.
            self._postponed.append((op, larger, smaller, sizes, reason))
        else:
            self.require(op, "sge", larger, smaller, reason)

    def finish(self) -> None:
        algebra = self._algebra
        for op, larger, smaller, sizes, reason in self._postponed:
            larger, smaller, *sizes = map(algebra.resolve, (larger, smaller, *sizes))
            if algebra.compare("sge", larger, smaller) is not True:
                doubtful = dict.fromkeys(n for n in sizes if not algebra.nonnegative(n - 1))
                guarded = algebra.select(
                    algebra.compare("eq", product(doubtful), 0), smaller, larger
                )
                self.require(op, "sge", guarded, smaller, reason, shown=larger)
