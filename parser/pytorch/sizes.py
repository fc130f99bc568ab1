"""PyTorch's symbolic sizes, and conditions on them, as scalar ops."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import Boolean
from xdsl.dialects.builtin import i1
from xdsl.ir import SSAValue

from layline.parser.pytorch.scalars import INDEX, Scalar, UnsupportedError, Writer

Size = Any
"""An int, or a SymPy expression that is not a constant."""
Shape = tuple[Size, ...]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_INDEX_OPS = {
    "Add": "addi",
    "Mul": "muli",
    "Max": "maxsi",
    "Min": "minsi",
    "FloorDiv": "floordivsi",
    "CleanDiv": "floordivsi",
    "Mod": "remsi",
}
_FLOAT_OPS = {
    "Add": "arith.addf",
    "Mul": "arith.mulf",
    "Max": "arith.maximumf",
    "Min": "arith.minimumf",
    "IntTrueDiv": "arith.divf",
    "FloatTrueDiv": "arith.divf",
    "Pow": "math.powf",
    "FloatPow": "math.powf",
    "PowByNatural": "math.powf",
    "TruncToFloat": "math.trunc",
    **{f"OpaqueUnaryFn_{name}": f"math.{name}" for name in ("sqrt", "exp", "log", "log2")},
}
_ROUNDINGS = {
    "FloorToInt": "floor",
    "floor": "floor",
    "CeilToInt": "ceil",
    "ceiling": "ceil",
    "TruncToInt": "trunc",
    "RoundToInt": "roundeven",
}
_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


def plain(expr: Any) -> Size:
    """A Python number for a constant; any other expression itself."""
    if isinstance(expr, sympy.Number):
        return int(expr) if expr.is_Integer else float(expr)
    return bool(expr) if expr is sympy.true or expr is sympy.false else expr


def expression_of(value: Any) -> Size:
    return plain(value.node.expr) if isinstance(value, SYMBOLIC) else value


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def dtype_of_number(number: Size) -> torch.dtype:
    if isinstance(number, bool) or (isinstance(number, Boolean) and not number.is_Symbol):
        return torch.bool
    is_integer = isinstance(number, int) or getattr(number, "is_integer", None) is True
    return torch.int64 if is_integer else torch.float64


class Sizes:
    """Computes each expression once, in the function's own block."""

    def __init__(self, writer: Writer, known: Mapping[Any, Any]) -> None:
        self._writer = writer
        self.known = dict(known)
        """Expressions that checks have shown to equal simpler ones."""
        self._indices: dict[Size, SSAValue] = {}
        self._scalars: dict[Size, Scalar] = {}

    def of(self, value: Any) -> Size:
        """The simplest form of a number or a SymInt."""
        size = expression_of(value)
        if self.known and isinstance(size, sympy.Basic):
            return plain(sympy.sympify(size.xreplace(self.known)))
        return size

    def is_bound(self, symbol: Size) -> bool:
        return symbol in self._indices or symbol in self._scalars

    def bind(self, size: Size, value: SSAValue | Scalar) -> None:
        if not isinstance(value, Scalar):
            self._indices[size] = value
        elif value.is_float:
            self._scalars[size] = value.to(torch.float64)
        else:
            self._indices[size] = value.to_index()

    def index(self, size: Size) -> SSAValue:
        if isinstance(size := plain(size), int):
            return self._writer.constant(size, INDEX)
        if size not in self._indices:
            self._indices[size] = self._index(size)
        return self._indices[size]

    def scalar(self, number: Size) -> Scalar:
        """A bool, an i64 or an f64."""
        number, writer = plain(number), self._writer
        dtype = dtype_of_number(number)
        if not isinstance(number, sympy.Basic):
            return writer.number(number, dtype)
        if number not in self._scalars:
            if dtype == torch.int64:
                self._scalars[number] = writer.from_index(self.index(number))
            elif dtype == torch.bool:
                self._scalars[number] = Scalar(writer, self._truth(number), dtype)
            else:
                self._scalars[number] = self._float(number)
        return self._scalars[number]

    def require(self, condition: Size, message: str) -> None:
        if plain(condition) is not True:
            self._writer.require(self.scalar(condition).value, message)

    def _index(self, expr: Size) -> SSAValue:
        kind, parts = type(expr).__name__, expr.args

        def combine(name: str, *operands: SSAValue) -> SSAValue:
            return reduce(lambda a, b: self._writer.op(f"arith.{name}", INDEX, a, b), operands)

        if kind in _ROUNDINGS:
            return self._real(parts[0]).call(f"math.{_ROUNDINGS[kind]}").to_index()
        if kind == "Mul" and parts[0].is_Rational and parts[0].q != 1:
            return combine("floordivsi", self.index(expr * parts[0].q), self.index(parts[0].q))
        if kind in _INDEX_OPS:
            return combine(_INDEX_OPS[kind], *map(self.index, parts))
        if kind in ("Pow", "PowByNatural") and parts[1].is_Integer and parts[1] > 0:
            return combine("muli", *[self.index(parts[0])] * int(parts[1]))
        if kind == "PowByNatural":
            return self._float(expr).call("math.roundeven").to_index()
        if kind == "PythonMod":
            dividend, divisor = map(self.index, parts)
            whole = combine("muli", combine("floordivsi", dividend, divisor), divisor)
            return combine("subi", dividend, whole)
        if kind == "Abs":
            return combine("maxsi", self.index(parts[0]), self.index(-parts[0]))
        if kind == "Identity":
            return self.index(parts[0])
        raise _unsupported(expr)

    def _real(self, expr: Size) -> Scalar:
        return self.scalar(expr).to(torch.float64)

    def _float(self, expr: Size) -> Scalar:
        kind = type(expr).__name__
        if kind == "ToFloat":
            return self._real(expr.args[0])
        if kind not in _FLOAT_OPS:
            raise _unsupported(expr)
        first, *others = map(self._real, expr.args)
        if not others:
            return first.call(_FLOAT_OPS[kind])
        return reduce(lambda a, b: a.call(_FLOAT_OPS[kind], b), others, first)

    def _truth(self, expr: Size) -> SSAValue:
        writer = self._writer
        if isinstance(expr, sympy.And | sympy.Or):
            name = "arith.andi" if isinstance(expr, sympy.And) else "arith.ori"
            parts = [self.scalar(part).value for part in expr.args]
            return reduce(lambda a, b: writer.op(name, i1, a, b), parts)
        if isinstance(expr, sympy.Not):
            return (~self.scalar(expr.args[0])).value
        relation = _RELATIONS.get(getattr(expr, "rel_op", ""))
        if relation is None:
            raise _unsupported(expr)
        if any(dtype_of_number(plain(side)) != torch.int64 for side in expr.args):
            return self._real(expr.lhs).compare(relation, self._real(expr.rhs)).value
        predicate = relation if relation in ("eq", "ne") else f"s{relation}"
        return writer.compare(predicate, self.index(expr.lhs), self.index(expr.rhs))


def _unsupported(expr: Size) -> UnsupportedError:
    if expr.is_Symbol:
        return UnsupportedError("sizes that depend on a tensor's values are not supported")
    return UnsupportedError(f"the size expression {expr} is not supported")
