"""Builds `index` arithmetic, folding what is constant and never emitting an op twice."""

import operator
from collections.abc import Callable, Iterable
from functools import reduce

from xdsl.dialects import arith, cf
from xdsl.dialects.builtin import IndexType, IntegerAttr
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

Size = int | SSAValue

FOLDS: dict[type[Operation], Callable[[int, int], int]] = {
    arith.AddiOp: operator.add,
    arith.SubiOp: operator.sub,
    arith.MuliOp: operator.mul,
    arith.AndIOp: operator.and_,
    arith.MaxSIOp: max,
    arith.MinSIOp: min,
    arith.DivSIOp: lambda a, b: a // (b or 1),
    arith.DivUIOp: lambda a, b: a // (b or 1),
    arith.FloorDivSIOp: lambda a, b: a // (b or 1),
    arith.CeilDivSIOp: lambda a, b: -(-a // (b or 1)),
}
"""What each op computes from sizes, which are never negative."""


def folded(size: Size) -> Size:
    """The number behind an integer constant; anything else unchanged."""
    if isinstance(size, OpResult) and isinstance(op := size.op, arith.ConstantOp):
        return op.value.value.data if isinstance(op.value, IntegerAttr) else size
    return size


class IndexBuilder:
    """Hands each new op to `emit`, which must place it after those before it."""

    def __init__(self, emit: Callable[[Operation], object]) -> None:
        self._emit = emit
        self._known: dict[object, SSAValue] = {}
        self._checked: set[tuple[str, Size, Size]] = set()

    @staticmethod
    def before(anchor: Operation) -> IndexBuilder:
        def emit(op: Operation) -> None:
            op.location = anchor.location
            Rewriter.insert_op(op, InsertPoint.before(anchor))

        return IndexBuilder(emit)

    def _result(self, key: object, build: Callable[[], Operation]) -> SSAValue:
        if key not in self._known:
            op = build()
            self._emit(op)
            self._known[key] = op.results[0]
        return self._known[key]

    def value(self, size: Size) -> SSAValue:
        if isinstance(size, SSAValue):
            return size
        return self._result(size, lambda: arith.ConstantOp(IntegerAttr(size, IndexType())))

    def _binary(self, kind: type[arith.SignlessIntegerBinaryOperation], a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return FOLDS[kind](a, b)
        return self._result((kind, a, b), lambda: kind(self.value(a), self.value(b)))

    def add(self, a: Size, b: Size) -> Size:
        return a if b == 0 else b if a == 0 else self._binary(arith.AddiOp, a, b)

    def multiply(self, a: Size, b: Size) -> Size:
        return a if b == 1 else b if a == 1 else self._binary(arith.MuliOp, a, b)

    def divide(self, a: Size, b: Size) -> Size:
        return a if b == 1 else self._binary(arith.DivSIOp, a, b)

    def divide_up(self, a: Size, b: int) -> Size:
        return self.divide(self.add(a, b - 1), b)

    def maximum(self, a: Size, b: Size) -> Size:
        return a if a == b else self._binary(arith.MaxSIOp, a, b)

    def align(self, size: Size, alignment: int) -> Size:
        """Rounds up to a multiple of a power of two."""
        if alignment == 1:
            return size
        return self._binary(arith.AndIOp, self.add(size, alignment - 1), -alignment)

    def product(self, sizes: Iterable[Size]) -> Size:
        return self._combine(self.multiply, sizes, 1)

    def largest(self, sizes: Iterable[Size]) -> Size:
        distinct = [size for size in dict.fromkeys(sizes) if size != 0]
        return self._combine(self.maximum, distinct, 0) if distinct else 0

    @staticmethod
    def _combine(step: Callable[[Size, Size], Size], sizes: Iterable[Size], empty: int) -> Size:
        sizes = list(sizes)
        parts: list[Size] = [size for size in sizes if isinstance(size, SSAValue)]
        if numbers := [size for size in sizes if isinstance(size, int)]:
            parts.append(reduce(step, numbers))
        return reduce(step, parts) if parts else empty

    def check(self, predicate: str, a: Size, b: Size, message: str) -> None:
        """Asserts an `arith.cmpi` predicate at run time, unless it has been asserted before."""
        if (predicate, a, b) not in self._checked:
            self._checked.add((predicate, a, b))
            holds = arith.CmpiOp(self.value(a), self.value(b), predicate)
            self._emit(holds)
            self._emit(cf.AssertOp(holds, message))
