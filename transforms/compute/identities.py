"""Simplifies scalar expressions."""

from collections.abc import Sequence
from math import frexp, inf, isfinite

import numpy as np
from xdsl.dialects.builtin import AnyFloat, f32, f64, i1, i64
from xdsl.ir import Attribute

from layline.dialects.element_types import dtype_of, has_dtype, smallest_normal
from layline.transforms.compute.casts import converted
from layline.transforms.compute.expressions import INDEX, Apply, Constant, Expr, Position, apply
from layline.transforms.evaluator import scalar_function

_MAX_EXPONENT = 8

# The right operand that leaves the left one as it is. `x + 0.0` is not `x` when that is -0.0.
_NEUTRAL = {
    "arith.addf": -0.0,
    "arith.subf": 0.0,
    "arith.mulf": 1.0,
    "arith.divf": 1.0,
    "arith.maximumf": -inf,
    "arith.minimumf": inf,
    "arith.addi": 0,
    "arith.subi": 0,
    "arith.muli": 1,
    "arith.divsi": 1,
    "arith.ori": 0,
    "arith.xori": 0,
}
COMMUTATIVE = frozenset(
    f"arith.{name}"
    for name in ("addf", "mulf", "maximumf", "minimumf", "addi", "muli", "andi", "ori", "xori")
)

# A last-place error in the argument of these stays a rounding error. In `floor(i / 41.0)` it does
# not, so other divisions by a constant are kept unless the reciprocal is exact.
_SMOOTH = ("math.erf", "math.erfc", "math.exp", "math.tanh")


def array_of(constant: Constant) -> np.ndarray:
    dtype = dtype_of(constant.type)
    if isinstance(constant.type, AnyFloat):
        return np.array(constant.value, np.float64).astype(dtype)
    return np.array(int(constant.value) % 2**64, np.uint64).astype(dtype)


def constant_from(number: np.ndarray | np.generic, type: Attribute) -> Constant:
    return Constant(float(number) if isinstance(type, AnyFloat) else int(number), type)


def rounded(number: float, type: Attribute) -> Constant:
    with np.errstate(all="ignore"):
        return constant_from(array_of(Constant(number, type)), type)


def compute(expr: Apply, operands: Sequence[np.ndarray]) -> np.ndarray | None:
    """The op on arrays. None if the evaluator lacks it, or it divides an integer by zero."""
    function = scalar_function(expr.name)
    if function is None or not has_dtype(expr.type):
        return None
    try:
        result = function(*operands, dtype=dtype_of(expr.type), predicate=expr.predicate)
    except ZeroDivisionError:
        return None
    return result[expr.result] if isinstance(result, tuple) else result


def simplify(expr: Expr) -> Expr | None:
    """One step, for an expression whose operands are already simple."""
    if not isinstance(expr, Apply) or not has_dtype(expr.type):
        return None
    constants = [x for x in expr.operands if isinstance(x, Constant) and has_dtype(x.type)]
    if len(constants) == len(expr.operands):
        result = compute(expr, [array_of(constant) for constant in constants])
        return None if result is None else constant_from(result, expr.type)
    if len(expr.operands) == 2 and constants:
        left, right = expr.operands
        if isinstance(left, Constant) and expr.name in COMMUTATIVE:
            left, right = right, left
        return _with_constant(expr, left, right) if isinstance(right, Constant) else None
    match expr:
        case Apply("arith.select", (Constant(condition), yes, no)):
            return yes if condition else no
        case Apply("arith.select", (_, yes, no)) if yes is no:
            return yes
        case Apply("arith.negf", (Apply("arith.negf", (x,)),)):
            return x
        case Apply("arith.truncf", (Apply("arith.extf", (x,)),)) if x.type == expr.type:
            return x
        case Apply("arith.index_cast", (Apply("arith.index_cast", (x,), middle),)):
            return x if x.type == expr.type and middle in (INDEX, i64) else None
        case Apply(name, (Apply("arith.divf", (x, Constant() as divisor)),)) if name in _SMOOTH:
            inverse = _reciprocal(divisor) if expr.type in (f32, f64) else None
            return inverse and apply(name, apply("arith.mulf", x, inverse))
    return None


def _with_constant(expr: Apply, x: Expr, constant: Constant) -> Expr | None:
    name, number = expr.name, constant.value
    if name in _NEUTRAL and constant is Constant(_NEUTRAL[name], expr.type):
        return x
    match name:
        case "arith.andi" | "arith.muli" if number == 0:
            return constant
        case "arith.andi" if expr.type == i1:
            return x
        case "arith.ori" if expr.type == i1:
            return constant
        case "arith.divf" if abs(frexp(number)[0]) == 0.5 and (inverse := _reciprocal(constant)):
            return apply("arith.mulf", x, inverse)
        case "math.fpowi" | "math.powf":
            return _power(x, number)
        case "arith.cmpi" if number == 0 and expr.predicate in ("slt", "sge") and _is_counter(x):
            return Constant(int(expr.predicate == "sge"), i1)
        case "arith.cmpf" if isinstance(x, Apply) and x.name == "arith.extf":
            narrow = x.operands[0]
            if has_dtype(narrow.type) and (bound := rounded(number, narrow.type)).value == number:
                return expr.with_children((narrow, bound))
    return None


def _reciprocal(constant: Constant) -> Constant | None:
    """None where it would overflow, or lose bits as a subnormal."""
    if not constant.value:
        return None
    inverse = rounded(1 / constant.value, constant.type)
    smallest = smallest_normal(dtype_of(constant.type))
    return inverse if isfinite(inverse.value) and abs(inverse.value) >= smallest else None


def _power(x: Expr, exponent: float) -> Expr | None:
    if exponent == -1:
        return apply("arith.divf", Constant(1.0, x.type), x)
    if exponent not in range(1, _MAX_EXPONENT + 1):
        return None
    # Narrow types would round at every product.
    base = x if exponent <= 2 or x.type == f64 else converted(x, f32)
    power = base
    for bit in f"{int(exponent):b}"[1:]:
        power = apply("arith.mulf", power, power)
        if bit == "1":
            power = apply("arith.mulf", power, base)
    return converted(power, x.type)


def _is_counter(expr: Expr) -> bool:
    """Whether `expr` is a loop counter, which is never negative."""
    if isinstance(expr, Apply) and expr.name == "arith.index_cast" and expr.type == i64:
        expr = expr.operands[0]
    return isinstance(expr, Position) and expr.index.loop is not None
