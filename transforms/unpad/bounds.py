"""Interval arithmetic on scalar expressions."""

from collections.abc import Callable, Sequence
from itertools import product
from math import exp, inf, isfinite, isnan
from operator import add, mul, sub, truediv
from sys import float_info
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import AnyFloat, i1
from xdsl.ir import Attribute

from layline.dialects.element_types import has_dtype
from layline.transforms.compute.expressions import Apply, Constant, Expr, Position, affine_of, walk
from layline.transforms.compute.identities import array_of, compute, rounded


class Bounds(NamedTuple):
    low: float
    high: float
    assumed: bool = False
    """They rest on the assumption that activations are moderate, so may decide no comparison."""

    @property
    def point(self) -> float | None:
        return self.low if self.low == self.high else None


ACTIVATION = Bounds(-4096.0, 4096.0, assumed=True)
"""What a term of an attention score is taken to lie within, if it comes from the data."""
FINITE = Bounds(-float_info.max, float_info.max, assumed=True)
"""All that is taken of any other value from the data. It may be a masked row's maximum."""

_ANY_FLOAT = Bounds(-inf, inf)
"""The only bounds that include NaN."""
_POSITION = Bounds(0, 2**31)

# Each is monotonic in each operand, so is largest and smallest at a corner.
_CORNERS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("arith.addf", "arith.addi"), add),
    **dict.fromkeys(("arith.subf", "arith.subi"), sub),
    **dict.fromkeys(("arith.mulf", "arith.muli"), mul),
    **dict.fromkeys(("arith.extf", "arith.truncf"), lambda a: a),
    **dict.fromkeys(("arith.extsi", "arith.index_cast", "arith.sitofp"), lambda a: a),
    "arith.negf": lambda a: -a,
    "math.fma": lambda a, b, c: a * b + c,
}
_EXTREMES: dict[str, Callable[[float, float], float]] = {
    **dict.fromkeys(("arith.maximumf", "arith.maxnumf", "arith.maxsi"), max),
    **dict.fromkeys(("arith.minimumf", "arith.minnumf", "arith.minsi"), min),
}


def anything(type: Attribute) -> Bounds:
    if isinstance(type, AnyFloat):
        return _ANY_FLOAT
    width = getattr(type, "bitwidth", 64)
    return Bounds(0, 1) if type == i1 else Bounds(-(2 ** (width - 1)), 2 ** (width - 1) - 1)


def exactly(number: float) -> Bounds:
    return _ANY_FLOAT if isnan(number) else Bounds(number, number)


def evaluate(
    roots: Sequence[Expr], leaf: Callable[[Expr], Bounds], data: Bounds = ACTIVATION
) -> dict[Expr, Bounds]:
    """The bounds of every subexpression. `leaf` gives those of reads and outside values.

    `data` is what is assumed of a value that is computed from assumed ones.
    """
    known: dict[Expr, Bounds] = {}
    with np.errstate(all="ignore"):
        for expr in walk(*roots):
            if isinstance(expr, Constant):
                known[expr] = exactly(expr.value)
            elif isinstance(expr, Apply):
                known[expr] = _applied(expr, [known[operand] for operand in expr.operands], data)
            elif isinstance(expr, Position):
                known[expr] = _POSITION if expr.index.loop is not None else anything(expr.type)
            else:
                known[expr] = leaf(expr)
    return known


def _hull(*parts: Bounds) -> Bounds:
    assumed = any(part.assumed for part in parts)
    return Bounds(min(part.low for part in parts), max(part.high for part in parts), assumed)


def _on_points(expr: Apply, numbers: Sequence[float]) -> Bounds | None:
    if not all(has_dtype(operand.type) for operand in expr.operands):
        return None
    pairs = zip(numbers, expr.operands, strict=True)
    result = compute(expr, [array_of(Constant(number, x.type)) for number, x in pairs])
    if result is None:
        return None
    return exactly(float(result) if isinstance(expr.type, AnyFloat) else int(result))


def _applied(expr: Apply, operands: Sequence[Bounds], data: Bounds) -> Bounds:
    name, first, last = expr.name, operands[0], operands[-1]
    assumed = any(operand.assumed for operand in operands)
    if name == "arith.select":
        return _hull(*operands[1:]) if first.point is None else operands[1 if first.point else 2]
    if all(operand.point is not None for operand in operands):
        return _on_points(expr, [operand.low for operand in operands]) or anything(expr.type)
    if expr.predicate is not None:
        return (None if assumed else _compared(expr, first, last)) or anything(i1)
    if name == "arith.andi" and 0 in (first.point, last.point):
        return exactly(0)
    if name == "arith.ori" and expr.type == i1 and 1 in (first.point, last.point):
        return exactly(1)
    if expr.operands[0].type == i1:  # Signed ops read a true bit as -1.
        return first if name in ("arith.extui", "arith.uitofp") else anything(expr.type)
    if FINITE in operands and isinstance(expr.type, AnyFloat):
        if name == "arith.mulf" and 0 in (first.point, last.point):
            return exactly(0.0)
        if all(isfinite(x.low) and isfinite(x.high) for x in operands):
            return FINITE
    if name in _EXTREMES and _ANY_FLOAT not in operands:
        choose = _EXTREMES[name]
        extreme = Bounds(choose(first.low, last.low), choose(first.high, last.high), assumed)
        return _hull(*operands) if assumed and extreme.point is not None else extreme
    function = _CORNERS.get(name)
    if name == "arith.divf" and not last.low <= 0 <= last.high:
        function = truediv
    if name == "math.exp" and first.high < 0:
        function = exp
    if function is None:
        return data if assumed and isinstance(expr.type, AnyFloat) else anything(expr.type)
    corners = [function(*ends) for ends in product(*((x.low, x.high) for x in operands))]
    limits = anything(expr.type)
    if not all(limits.low <= corner <= limits.high for corner in corners):  # A NaN, or a wrap.
        return limits
    if isinstance(expr.type, AnyFloat):
        corners = [rounded(float(corner), expr.type).value for corner in corners]
    return Bounds(min(corners), max(corners), assumed)


def _compared(expr: Apply, left: Bounds, right: Bounds) -> Bounds | None:
    """The outcome, if it is the same for every sign that `left - right` can have."""
    is_float = expr.name == "arith.cmpf"
    if _ANY_FLOAT in (left, right):
        return None
    if not is_float and (expr.predicate or "").startswith("u"):
        return None
    low, high = left.low - right.high, left.high - right.low
    first, second = map(affine_of, expr.operands)
    if first and second and not (difference := first + second * -1).terms:
        low = high = difference.constant
    if expr.operands[0] is expr.operands[1]:
        low = high = 0
    if isnan(low) or isnan(high) or expr.operands[0].type == i1:
        return None
    signs = [sign for sign, able in ((-1, low < 0), (0, low <= 0 <= high), (1, high > 0)) if able]
    outcomes = {_on_points(expr, [sign, 0]) for sign in signs}
    return outcomes.pop() if len(outcomes) == 1 else None
