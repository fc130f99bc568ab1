"""Transcendental functions: inline vector code for the common ones, libm for the rest.

The tables are minimax fits of the relative error (Lawson's iteration on Chebyshev nodes), rounded
to f32 and listed from the constant term up. Other polynomials are Taylor series.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Context, Decimal

from layline.targets.cpu.llvm.builder import Builder
from layline.targets.cpu.llvm.types import (
    F32,
    F64,
    I16,
    I32,
    I64,
    Value,
    constant_like,
    lanes_of,
    scalar_of,
)

# exp(r) for |r| <= ln(2) / 2.
_EXP = (1.0, 1.0, 0.499992311, 0.166671157, 0.041890271, 0.00831250753)
# (log(1 + f) - f) / f^2 for 1 + f between sqrt(1/2) and sqrt(2).
_LOG = (
    *(-0.499999911, 0.333339512, -0.250017554, 0.199620724),
    *(-0.165705085, 0.149179742, -0.143075213, 0.087348409),
)
# f(x) / x as a ratio of polynomials in x^2, fitted until f rounds to 1 (erf: 3.92, tanh: 9.02).
_ERF = (
    (1.12837911, 0.190407276, 0.0527488366, 0.00376565359, 0.000284883863, 2.05008496e-06),
    (1.0, 0.502076805, 0.114109449, 0.0149692893, 0.00116254494, 3.80917481e-05),
)
_TANH = (
    (1.0, 0.133797184, 0.00349403429, 2.05834785e-05, 1.33190685e-08),
    (1.0, 0.467130333, 0.025871072, 0.000328309252, 7.76201773e-07),
)
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(5))
_COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in range(6))

# Constants split in two, so that a small whole multiple of the first part is exact.
_LN2 = math.log(2)
_LN2_HIGH = round(_LN2 * 2**15) / 2**15
_LN2_LOW = float(Decimal(2).ln(Context(40)) - Decimal(_LN2_HIGH))
_HALF_PI_HIGH = round(math.pi * 2**31) / 2**32
_HALF_PI_LOW = (math.pi / 2 - _HALF_PI_HIGH) + math.cos(math.pi / 2)
_LARGEST_REDUCED_ANGLE = 2.0**20

_BIAS = 127
_ROUNDER = 1.5 * 2**23 + 2 * _BIAS
"""Adding this rounds a small f32 to an integer, left in the low bits with two exponents' bias."""


def call(builder: Builder, name: str, operands: Sequence[Value]) -> Value:
    """The C function `name` of f32 or f64 scalars or vectors."""
    if name in _INLINE and scalar_of(operands[0].type) == F32:
        return _INLINE[name](builder, *operands)
    if name == "exp":
        return _exp_f64(builder, *operands)
    return _library(builder, name, operands)


def _exp_f64(b: Builder, x: Value) -> Value:
    x, rounder = _clamp(b, x, -760.0, 715.0), 1.5 * 2**52 + 2 * 1023
    shifted = b.fmuladd(x, 1 / _LN2, rounder)
    whole = b.fsub(shifted, rounder)
    rest = b.fmuladd(whole, -_LN2_LOW, b.fmuladd(whole, -_LN2_HIGH, x))
    series = _polynomial(b, rest, [1 / math.factorial(k) for k in range(14)])
    return _scale(b, series, whole, shifted)


def exp(b: Builder, x: Value) -> Value:
    rest, whole, shifted = _reduced(b, _clamp(b, x, -110.0, 90.0), _ROUNDER)
    return _scale(b, _polynomial(b, rest, _EXP), whole, shifted)


def exp_flushed(b: Builder, x: Value) -> Value:
    """A quicker `exp` for terms of a sum that reaches 1. It may give 0 for a result below 2e-38."""
    if _has_scalef(b, x):
        return exp(b, x)
    # Half the power of two is always in range, and its lowest exponent makes it zero.
    rest, _, shifted = _reduced(b, _clamp(b, x, -87.5, 89.0), _ROUNDER - _BIAS - 1)
    half_power = b.cast("bitcast", b.shl(b.cast("bitcast", shifted, I32), 23), F32)
    doubled = _polynomial(b, rest, [2 * each for each in _EXP])
    return b.fmul(doubled, half_power, flags=["contract"])


def _reduced(b: Builder, x: Value, rounder: float) -> tuple[Value, Value, Value]:
    """`(rest, whole, whole + rounder)` such that `x = whole * ln(2) + rest`."""
    shifted = b.fmuladd(x, 1 / _LN2, rounder)
    whole = b.fsub(shifted, rounder)
    return b.fmuladd(whole, _LN2_HIGH - _LN2, b.fmuladd(whole, -_LN2_HIGH, x)), whole, shifted


def exp2(b: Builder, x: Value) -> Value:
    x = _clamp(b, x, -160.0, 130.0)
    shifted = b.fadd(x, _ROUNDER)
    whole = b.fsub(shifted, _ROUNDER)
    series = [each * _LN2**power for power, each in enumerate(_EXP)]
    return _scale(b, _polynomial(b, b.fsub(x, whole), series), whole, shifted)


def expm1(b: Builder, x: Value) -> Value:
    series = b.fmul(x, _polynomial(b, x, [1 / math.factorial(k + 1) for k in range(10)]))
    return b.where(b.compare("<", _abs(b, x), 1.0), series, b.fsub(exp(b, x), 1.0))


def erf(b: Builder, x: Value) -> Value:
    return _saturating(b, x, *_ERF, limit=4.5)


def tanh(b: Builder, x: Value) -> Value:
    return _saturating(b, x, *_TANH, limit=12.0)


def log(b: Builder, x: Value, base: float = math.e) -> Value:
    exponent, mantissa = _split(b, x)
    f = b.fsub(mantissa, 1.0)
    result = b.fmuladd(b.fmul(f, f), _polynomial(b, f, _LOG), f)
    if base != math.e:
        result = b.fmul(result, 1 / math.log(base))
    return _with_log_limits(b, x, b.fmuladd(exponent, math.log(2, base), result))


def log1p(b: Builder, x: Value) -> Value:
    total = b.fadd(x, 1.0)
    # The first-order term restores what rounding the sum lost.
    lost = b.fdiv(b.fsub(x, b.fsub(total, 1.0)), total)
    result = b.fadd(log(b, total), b.where(b.compare("<", _abs(b, lost), 1.0), lost, 0.0))
    return b.where(b.compare("==", x, 0.0), x, result)


def power(b: Builder, x: Value, y: Value) -> Value:
    """C's pow. The logarithm is taken in f64, because y multiplies its error."""
    size = _abs(b, x)
    exponent, mantissa = (b.cast("fpext", each, F64) for each in _split(b, size))
    ratio = b.fdiv(b.fsub(mantissa, 1.0), b.fadd(mantissa, 1.0))
    series = _polynomial(b, b.fmul(ratio, ratio), [2 / _LN2 / (2 * k + 1) for k in range(7)])
    logarithm = _with_log_limits(b, b.cast("fpext", size, F64), b.fmuladd(ratio, series, exponent))
    product = _clamp(b, b.fmul(logarithm, b.cast("fpext", y, F64)), -160.0, 130.0)
    shifted = b.fadd(b.cast("fptrunc", product, F32), _ROUNDER)
    whole = b.fsub(shifted, _ROUNDER)
    rest = b.cast("fptrunc", b.fsub(product, b.cast("fpext", whole, F64)), F32)
    fraction = _polynomial(b, rest, [_LN2**k / math.factorial(k) for k in range(8)])
    result = _scale(b, fraction, whole, shifted)

    def is_whole(value: Value) -> Value:
        return b.compare("==", b.intrinsic("floor", [value]), value)

    is_odd = b.and_(is_whole(y), b.not_(is_whole(b.fmul(y, 0.5))))
    result = b.where(is_odd, b.intrinsic("copysign", [result, x]), result)
    is_negative = b.and_(b.compare("<", x, 0.0), b.compare(">", x, -math.inf))
    result = b.where(b.and_(is_negative, b.not_(is_whole(y))), math.nan, result)
    unit_to_infinity = b.and_(b.compare("==", size, 1.0), b.compare("==", _abs(b, y), math.inf))
    is_one = b.or_(b.or_(b.compare("==", x, 1.0), b.compare("==", y, 0.0)), unit_to_infinity)
    return b.where(is_one, 1.0, result)


def _trigonometric(name: str) -> Callable[[Builder, Value], Value]:
    def reduced(b: Builder, x: Value) -> Value:
        wide, rounder = b.cast("fpext", x, F64), 1.5 * 2**52
        shifted = b.fmuladd(wide, 2 / math.pi, rounder)
        turns = b.fsub(shifted, rounder)
        wide = b.fmuladd(turns, -_HALF_PI_LOW, b.fmuladd(turns, -_HALF_PI_HIGH, wide))
        angle = b.cast("fptrunc", wide, F32)
        square = b.fmul(angle, angle)
        sine, cosine = b.fmul(angle, _polynomial(b, square, _SINE)), _polynomial(b, square, _COSINE)
        quadrant = b.resize(b.cast("bitcast", shifted, I64), I32)

        def turned(quarters: Value) -> Value:
            value = b.where(b.compare("==", b.and_(quarters, 1), 0), sine, cosine)
            return b.where(b.compare("==", b.and_(quarters, 2), 0), value, b.fneg(value))

        if name == "tan":
            return b.fdiv(turned(quadrant), turned(b.add(quadrant, 1)))
        return turned(b.add(quadrant, int(name == "cos")))

    def emit(b: Builder, x: Value) -> Value:
        result = reduced(b, x)
        is_huge = b.compare(">", _abs(b, x), _LARGEST_REDUCED_ANGLE)
        [result] = b.choose(
            b.any_lane(is_huge),
            lambda: [b.where(is_huge, _library(b, name, [x]), result)],
            lambda: [result],
        )
        return result

    return emit


def _library(b: Builder, name: str, operands: Sequence[Value]) -> Value:
    scalar, lanes = scalar_of(operands[0].type), lanes_of(operands[0])
    name += "f" if scalar == F32 else ""
    if lanes is None:
        return b.call_named(name, scalar, operands)
    with b.loop(0, lanes, carried=[operands[0]]) as loop:
        lane = b.value(loop.index)
        result = b.call_named(name, scalar, [b.extract_element(each, lane) for each in operands])
        loop.carried = [b.insert_element(loop.carried[0], result, lane)]
    return loop.carried[0]


def _abs(b: Builder, x: Value) -> Value:
    return b.intrinsic("fabs", [x])


def _clamp(b: Builder, x: Value, low: float, high: float) -> Value:
    """Keeps NaN. Each select is one min or max instruction on x86."""
    if b.machine.architecture == "aarch64":  # Whose own min and max keep NaN.
        return b.intrinsic("minimum", b.unify(b.intrinsic("maximum", b.unify(x, low)), high))
    x = b.where(b.compare("<", x, low), low, x)
    return b.where(b.compare(">", x, high), high, x)


def _polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    result = constant_like(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        result = b.fmuladd(result, x, coefficient)
    return result


def _saturating(
    b: Builder, x: Value, above: Sequence[float], below: Sequence[float], limit: float
) -> Value:
    """An odd rational function that has passed 1 at `limit`, cut off at exactly 1."""
    x = _clamp(b, x, -limit, limit)
    square = b.fmul(x, x)
    ratio = b.fdiv(b.fmul(x, _polynomial(b, square, above)), _polynomial(b, square, below))
    return _clamp(b, ratio, -1.0, 1.0)


def _scale(b: Builder, x: Value, whole: Value, shifted: Value) -> Value:
    """`x * 2**whole`, where `shifted` is `whole + _ROUNDER`."""
    if _has_scalef(b, x):
        current_rounding = I32(4)
        operands = [x, whole, x, I16(-1), current_rounding]
        return b.intrinsic("x86.avx512.mask.scalef.ps.512", operands, overloads=[])
    # Two factors, because the power itself may be out of range when the product is not.
    integer, mantissa = (I32, 23) if scalar_of(x.type) == F32 else (I64, 52)
    bits = b.cast("bitcast", shifted, integer)
    half = b.shl(b.lshr(bits, 1), mantissa)
    for factor in (half, b.sub(b.shl(bits, mantissa), half)):
        x = b.fmul(x, b.cast("bitcast", factor, scalar_of(x.type)))
    return x


def _has_scalef(b: Builder, x: Value) -> bool:
    return b.machine.has("avx512f") and lanes_of(x) == 16 and scalar_of(x.type) == F32


def _split(b: Builder, x: Value) -> tuple[Value, Value]:
    """The exponent and a mantissa between sqrt(1/2) and sqrt(2), for a positive finite x."""
    is_denormal = b.compare("<", x, 2.0**-126)
    bits = b.cast("bitcast", b.where(is_denormal, b.fmul(x, 2.0**23), x), I32)
    root_half = 0x3F3504F3
    exponent = b.ashr(b.sub(bits, root_half), 23)
    mantissa = b.cast("bitcast", b.sub(bits, b.shl(exponent, 23)), F32)
    return b.cast("sitofp", b.where(is_denormal, b.sub(exponent, 23), exponent), F32), mantissa


def _with_log_limits(b: Builder, x: Value, result: Value) -> Value:
    result = b.where(b.compare("<", x, math.inf), result, x)
    result = b.where(b.compare("<", x, 0.0), math.nan, result)
    return b.where(b.compare("==", x, 0.0), -math.inf, result)


_INLINE: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "exp2": exp2,
    "expm1": expm1,
    "erf": erf,
    "tanh": tanh,
    "log": log,
    "log2": lambda b, x: log(b, x, 2),
    "log10": lambda b, x: log(b, x, 10),
    "log1p": log1p,
    "pow": power,
    **{name: _trigonometric(name) for name in ("sin", "cos", "tan")},
}
