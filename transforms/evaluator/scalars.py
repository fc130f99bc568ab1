"""The elementwise meaning of each `arith` and `math` op, by name."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Protocol

import numpy as np
from xdsl.dialects.arith import CMPF_COMPARISON_OPERATIONS, CMPI_COMPARISON_OPERATIONS

from layline.dialects.element_types import smallest_normal
from layline.transforms.evaluator.numbers import (
    bit_width,
    round_to_odd,
    signed,
    to_float,
    to_integer,
    unsigned,
    widen,
    wrap,
)

Array = np.ndarray
_Function = Callable[..., Any]


class ScalarFunction(Protocol):
    def __call__(
        self, *operands: Any, dtype: np.dtype | None = None, predicate: int | str | None = None
    ) -> Any:
        """Casts need the result's `dtype`, and comparisons their `predicate`.

        Returns an array, or a tuple for the extended ops. May raise ZeroDivisionError.
        """


def _integer(function: _Function, view: Callable[[Array], Array] = signed) -> _Function:
    return lambda *xs: wrap(function(*map(view, xs)), xs[0].dtype)


def _division(function: _Function, view: Callable[[Array], Array]) -> _Function:
    def divide(a: Array, b: Array) -> Array:
        if np.broadcast(a, b).size and not b.all():
            raise ZeroDivisionError
        return function(a, b)

    return _integer(divide, view)


def _float(function: _Function) -> _Function:
    """For ops that f32 hardware rounds correctly."""
    return lambda *xs: to_float(function(*map(widen, xs)), xs[0].dtype)


def _precise(function: _Function) -> _Function:
    """For ops that libraries approximate: computed in f64, then rounded."""
    return lambda *xs: to_float(function(*(x.astype(np.float64) for x in xs)), xs[0].dtype)


def _each(function: _Function, arity: int = 1) -> _Function:
    return lambda *xs: np.asarray(np.frompyfunc(function, arity, 1)(*xs), np.float64)


def _ordering_zeros(function: _Function, merge_bits: _Function) -> _Function:
    """MLIR orders -0.0 below +0.0, which NumPy leaves to chance."""

    def choose(a: Array, b: Array) -> Array:
        merged = np.asarray(merge_bits(unsigned(a), unsigned(b))).view(a.dtype)
        return np.where(a == b, merged, function(a, b))

    return _float(choose)


def _round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _exact_fma(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact) if exact else a * b + c  # A fraction has no negative zero.
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype == np.float64:
        return _each(_exact_fma, 3)(a, b, c)
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = np.asarray(product + addend)
    part = total - product
    error = (product - (total - part)) + (addend - part)
    return to_float(round_to_odd(total, error), a.dtype)


def _fpowi(base: Array, power: Array) -> Array:
    power = signed(power)
    magnitude = np.abs(base.astype(np.float64)) ** power.astype(np.float64)
    negative = np.signbit(widen(base)) & (power & 1 == 1)
    return to_float(np.where(negative, -magnitude, magnitude), base.dtype)


def _ipowi(base: Array, power: Array) -> Array:
    if np.any((base == 0) & (power < 0)):
        raise ZeroDivisionError
    reciprocal = np.where(np.abs(base) == 1, base ** (power & 1), 0)
    return np.where(power < 0, reciprocal, base ** np.maximum(power, 0))


def _count_leading_zeros(x: Array) -> Array:
    smeared, width = unsigned(x), bit_width(x.dtype)
    for step in range(width.bit_length() - 1):
        smeared = smeared | smeared >> (1 << step)
    return wrap(width - np.bitwise_count(smeared), x.dtype)


def _count_trailing_zeros(x: Array) -> Array:
    below_lowest_bit = ~unsigned(x) & np.subtract(unsigned(x), 1)
    return wrap(np.minimum(np.bitwise_count(below_lowest_bit), bit_width(x.dtype)), x.dtype)


def _add_with_carry(a: Array, b: Array) -> tuple[Array, Array]:
    total = wrap(np.add(unsigned(a), unsigned(b)), a.dtype)
    return total, unsigned(total) < unsigned(a)


def _multiply_extended(view: Callable[[Array], Array]) -> _Function:
    def multiply(a: Array, b: Array) -> tuple[Array, ...]:
        product = view(a).astype(object) * view(b).astype(object)  # Python's unbounded integers.
        halves = (product, product >> bit_width(a.dtype))
        return tuple(wrap(np.asarray(half & (2**64 - 1), np.uint64), a.dtype) for half in halves)

    return multiply


_RELATIONS: dict[str, _Function] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _compare_integers(a: Array, b: Array, predicate: int | str) -> Array:
    name = predicate if isinstance(predicate, str) else CMPI_COMPARISON_OPERATIONS[predicate]
    view = unsigned if name[0] == "u" else signed
    return _RELATIONS[name[-2:]](view(a), view(b))


def _compare_floats(a: Array, b: Array, predicate: int | str) -> Array:
    name = predicate if isinstance(predicate, str) else CMPF_COMPARISON_OPERATIONS[predicate]
    a, b = widen(a), widen(b)
    unordered = np.isnan(a) | np.isnan(b)
    if name in ("true", "false"):
        return np.full_like(unordered, name == "true")
    if name in ("ord", "uno"):
        return unordered == (name == "uno")
    holds = _RELATIONS[name[1:]](a, b)
    return holds | unordered if name[0] == "u" else holds


_COMPARISONS = {"arith.cmpi": _compare_integers, "arith.cmpf": _compare_floats}

_CASTS: dict[str, Callable[[Array, np.dtype], Array]] = {
    "arith.bitcast": lambda x, dtype: x.view(dtype),
    "arith.convertf": lambda x, dtype: to_float(widen(x), dtype),
    "arith.extf": lambda x, dtype: to_float(widen(x), dtype),
    "arith.extsi": lambda x, dtype: wrap(signed(x), dtype),
    "arith.extui": lambda x, dtype: wrap(unsigned(x), dtype),
    "arith.fptosi": lambda x, dtype: to_integer(x, dtype, "i"),
    "arith.fptoui": lambda x, dtype: to_integer(x, dtype, "u"),
    "arith.index_cast": lambda x, dtype: wrap(signed(x), dtype),
    "arith.index_castui": lambda x, dtype: wrap(unsigned(x), dtype),
    "arith.sitofp": lambda x, dtype: to_float(signed(x), dtype),
    "arith.truncf": to_float,
    "arith.trunci": wrap,
    "arith.uitofp": lambda x, dtype: to_float(unsigned(x), dtype),
}

_SAME_NAME_IN_NUMPY = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "exp"),
    *("exp2", "expm1", "log", "log10", "log1p", "log2", "sin", "sinh", "tan", "tanh"),
)

_OPERATIONS: dict[str, _Function] = {
    "arith.addf": _float(np.add),
    "arith.addi": _integer(np.add),
    "arith.addui_extended": _add_with_carry,
    "arith.andi": np.bitwise_and,
    "arith.ceildivsi": _division(lambda a, b: a // b + (a % b != 0), signed),
    "arith.ceildivui": _division(lambda a, b: a // b + (a % b != 0), unsigned),
    "arith.divf": _float(np.divide),
    "arith.divsi": _division(lambda a, b: (a - np.fmod(a, b)) // b, signed),
    "arith.divui": _division(np.floor_divide, unsigned),
    "arith.floordivsi": _division(np.floor_divide, signed),
    "arith.maximumf": _ordering_zeros(np.maximum, np.bitwise_and),
    "arith.maxnumf": _ordering_zeros(np.fmax, np.bitwise_and),
    "arith.maxsi": _integer(np.maximum),
    "arith.maxui": _integer(np.maximum, unsigned),
    "arith.minimumf": _ordering_zeros(np.minimum, np.bitwise_or),
    "arith.minnumf": _ordering_zeros(np.fmin, np.bitwise_or),
    "arith.minsi": _integer(np.minimum),
    "arith.minui": _integer(np.minimum, unsigned),
    "arith.mulf": _float(np.multiply),
    "arith.muli": _integer(np.multiply),
    "arith.mulsi_extended": _multiply_extended(signed),
    "arith.mului_extended": _multiply_extended(unsigned),
    "arith.negf": _float(np.negative),
    "arith.ori": np.bitwise_or,
    "arith.remf": _float(np.fmod),
    "arith.remsi": _division(np.fmod, signed),
    "arith.remui": _division(np.remainder, unsigned),
    "arith.select": np.where,
    "arith.shli": _integer(np.left_shift, unsigned),
    "arith.shrsi": _integer(np.right_shift),
    "arith.shrui": _integer(np.right_shift, unsigned),
    "arith.subf": _float(np.subtract),
    "arith.subi": _integer(np.subtract),
    "arith.xori": np.bitwise_xor,
    "math.absf": _float(np.abs),
    "math.absi": _integer(np.abs),
    "math.ceil": _float(np.ceil),
    "math.clampf": _float(np.clip),
    "math.copysign": _float(np.copysign),
    "math.ctlz": _count_leading_zeros,
    "math.ctpop": _integer(np.bitwise_count, unsigned),
    "math.cttz": _count_trailing_zeros,
    "math.erf": _precise(_each(math.erf)),
    "math.erfc": _precise(_each(math.erfc)),
    "math.floor": _float(np.floor),
    "math.fma": _fma,
    "math.fpowi": _fpowi,
    "math.ipowi": _integer(_ipowi),
    "math.isfinite": lambda x: np.isfinite(widen(x)),
    "math.isinf": lambda x: np.isinf(widen(x)),
    "math.isnan": lambda x: np.isnan(widen(x)),
    "math.isnormal": lambda x: np.isfinite(widen(x)) & (np.abs(x) >= smallest_normal(x.dtype)),
    "math.powf": _precise(np.power),
    "math.round": _float(_round_half_away),
    "math.roundeven": _float(np.rint),
    "math.rsqrt": _precise(lambda x: 1 / np.sqrt(x)),
    "math.sincos": lambda x: (_precise(np.sin)(x), _precise(np.cos)(x)),
    "math.sqrt": _float(np.sqrt),
    "math.trunc": _float(np.trunc),
    **{f"math.{name}": _precise(getattr(np, name)) for name in _SAME_NAME_IN_NUMPY},
}

SCALAR_OPS = frozenset({*_OPERATIONS, *_CASTS, *_COMPARISONS})


def scalar_function(name: str) -> ScalarFunction | None:
    """The NumPy meaning of the op called `name`, or None if it is not elementwise arithmetic."""
    if name not in SCALAR_OPS:
        return None

    def apply(
        *operands: Any, dtype: np.dtype | None = None, predicate: int | str | None = None
    ) -> Any:
        arrays = [np.asarray(operand) for operand in operands]
        with np.errstate(all="ignore"):
            if name in _CASTS:
                assert dtype is not None, f"{name} needs its result type"
                result = _CASTS[name](arrays[0], np.dtype(dtype))
            elif name in _COMPARISONS:
                assert predicate is not None, f"{name} needs its predicate"
                result = _COMPARISONS[name](arrays[0], arrays[1], predicate)
            else:
                result = _OPERATIONS[name](*arrays)
        return tuple(map(np.asarray, result)) if isinstance(result, tuple) else np.asarray(result)

    return apply
