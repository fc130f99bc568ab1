"""Ops that compute each element from the same element of their operands, or from nothing."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import sympy
import torch

from layline.parser.pytorch.aten.table import lowers
from layline.parser.pytorch.builder import Builder, Meta, Operand, Tensor
from layline.parser.pytorch.scalars import Scalar, UnsupportedError, working_dtype
from layline.parser.pytorch.sizes import Size, dtype_of_number, is_static, plain

Function = Callable[..., Scalar]

TRAINING = "only inference is supported; call .eval() on the model"


def arithmetic(b: Builder, function: Function, *operands: Operand) -> Tensor:
    """Computes in the result's type, or in f32 if that is narrower."""
    dtype = b.result.dtype
    # Like PyTorch, round integers to the result's type before widening them.
    if working_dtype(dtype) != dtype:
        operands = tuple(
            b.convert(x, dtype) if isinstance(x, Tensor) and not x.dtype.is_floating_point else x
            for x in operands
        )
    return b.map(function, working_dtype(dtype), *operands)


def _common_dtype(*operands: Operand) -> torch.dtype:
    def stand_in(x: Operand) -> Any:
        if isinstance(x, Tensor):
            return torch.empty([1] * min(x.rank, 1), dtype=x.dtype, device="meta")
        return {torch.bool: True, torch.int64: 1}.get(dtype_of_number(x), 1.0)

    return torch.result_type(*map(stand_in, operands))


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + (-x).call("math.exp"))


def _rounding(name: str) -> Function:
    return lambda x: x.call(f"math.{name}") if x.is_float else x


def _differ_in_sign(remainder: Scalar, divisor: Scalar) -> Scalar:
    return remainder.compare("ne", 0) & ((remainder < 0) ^ (divisor < 0))


def _remainder(x: Scalar, y: Scalar) -> Scalar:
    remainder = x.binary("rem", y)
    return _differ_in_sign(remainder, y).where(remainder + y, remainder)


def floor_divide(x: Scalar, y: Scalar) -> Scalar:
    if not x.is_float:
        return x / y if x.is_unsigned else x.call("arith.floordivsi", y)
    # Rounding the quotient first would make 1.0 // 0.1 ten.
    remainder = x.binary("rem", y)
    quotient = ((x - remainder) / y).call("math.roundeven")
    return y.equals(0).where(x / y, _differ_in_sign(remainder, y).where(quotient - 1, quotient))


def hypot(x: Scalar, y: Scalar) -> Scalar:
    """Without squaring either side, which may overflow."""
    x, y = abs(x), abs(y)
    long, short = x.maximum(y), x.minimum(y)
    ratio = long.equals(short).where(1, short / long)
    return long * (1 + ratio * ratio).call("math.sqrt")


def _hard_sigmoid(x: Scalar) -> Scalar:
    return (x + 3).maximum(0).minimum(6) / 6


_MATH = "acos acosh asin asinh atan atan2 atanh copysign cos cosh erf erfc exp exp2 expm1 log log10"
_MATH += " log1p log2 rsqrt sin sinh sqrt tan tanh"
_ARITHMETIC: dict[str, Function] = {
    **{
        f"{name} prims.{name}": lambda x, *others, name=name: x.call(f"math.{name}", *others)
        for name in _MATH.split()
    },
    **{f"{name} prims.{name}": _rounding(name) for name in ("ceil", "floor", "trunc")},
    "round.default prims.round": _rounding("roundeven"),
    "abs prims.abs": Scalar.__abs__,
    "neg prims.neg": Scalar.__neg__,
    "mul prims.mul": operator.mul,
    "true_divide prims.div": operator.truediv,
    "reciprocal prims.reciprocal": lambda x: 1 / x,
    "hypot prims.hypot": hypot,
    "square": lambda x: x * x,
    "floor_divide": floor_divide,
    "remainder prims.remainder": _remainder,
    "fmod prims.fmod": lambda x, y: x.binary("rem", y),
    "maximum max.other clamp_min prims.maximum": Scalar.maximum,
    "minimum min.other clamp_max prims.minimum": Scalar.minimum,
    "fmax prims.fmax": lambda x, y: x.call("arith.maxnumf", y) if x.is_float else x.maximum(y),
    "fmin prims.fmin": lambda x, y: x.call("arith.minnumf", y) if x.is_float else x.minimum(y),
    "sign sgn prims.sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "bitwise_and __and__ __iand__ prims.bitwise_and": operator.and_,
    "bitwise_or __or__ __ior__ prims.bitwise_or": operator.or_,
    "bitwise_xor __xor__ __ixor__ prims.bitwise_xor": operator.xor,
    "bitwise_not prims.bitwise_not": Scalar.__invert__,
    "bitwise_left_shift __lshift__": lambda x, y: x.binary("shl", y),
    "bitwise_right_shift __rshift__": lambda x, y: x.binary("shr", y),
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": Scalar.__invert__,
    "relu": lambda x: x.maximum(0),
    "relu6": lambda x: x.maximum(0).minimum(6),
    "leaky_relu": lambda x, slope: (x > 0).where(x, x * slope),
    "sigmoid": sigmoid,
    "silu": lambda x: x / (1 + (-x).call("math.exp")),
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda x: x * _hard_sigmoid(x),
}
_TESTS: dict[str, Function] = {
    **{
        f"{relation} prims.{relation}": lambda x, y, relation=relation: x.compare(relation, y)
        for relation in ("eq", "ne", "lt", "le", "gt", "ge")
    },
    "signbit prims.signbit": lambda x: (
        (x.like(1).call("math.copysign", x) if x.is_float else x) < 0
    ),
    "isnan": Scalar.is_nan,
    "isinf": lambda x: abs(x.to(torch.float64)).equals(math.inf),
    "isfinite prims.isfinite": lambda x: abs(x.to(torch.float64)) < math.inf,
}


def _lower_arithmetic(function: Function, b: Builder, *operands: Operand) -> Tensor:
    return arithmetic(b, function, *operands)


def _lower_test(function: Function, b: Builder, *operands: Operand) -> Tensor:
    dtype = _common_dtype(operands[0], operands[-1])
    return b.map(lambda *values: function(*(x.widened() for x in values)), dtype, *operands)


for _names, _function in _ARITHMETIC.items():
    lowers(_names)(partial(_lower_arithmetic, _function))
for _names, _function in _TESTS.items():
    lowers(_names)(partial(_lower_test, _function))


def _scaled_sum(
    combine: Function, b: Builder, x: Operand, y: Operand, alpha: Size = 1
) -> Operand | Tensor:
    if alpha != 1:
        return arithmetic(b, lambda x, y, alpha: combine(x, y * alpha), x, y, alpha)
    return arithmetic(b, combine, x, y)


lowers("add prims.add")(partial(_scaled_sum, operator.add))
lowers("sub prims.sub")(partial(_scaled_sum, operator.sub))


@lowers("rsub")
def _rsub(b: Builder, x: Operand, y: Operand, alpha: Size = 1) -> Tensor:
    return _scaled_sum(operator.sub, b, y, x, alpha)


@lowers("div")
def _div(b: Builder, x: Operand, y: Operand, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return arithmetic(b, floor_divide, x, y)
    if rounding_mode == "trunc":
        return arithmetic(b, lambda x, y: _rounding("trunc")(x / y), x, y)
    return arithmetic(b, operator.truediv, x, y)


@lowers("pow prims.pow")
def _pow(b: Builder, base: Operand, exponent: Operand) -> Tensor:
    if isinstance(exponent, int | float):
        if exponent in (1, 2, 3):
            return arithmetic(b, lambda x: reduce(operator.mul, [x] * int(exponent)), base)
        if abs(exponent) == 0.5:
            name = "math.sqrt" if exponent > 0 else "math.rsqrt"
            return arithmetic(b, lambda x: x.call(name), base)
    name = "math.powf" if b.result.dtype.is_floating_point else "math.ipowi"
    return arithmetic(b, lambda x, y: x.call(name, y), base, exponent)


@lowers("clamp clip hardtanh")
def _clamp(b: Builder, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    if low is None or high is None:
        function = Scalar.minimum if low is None else Scalar.maximum
        return arithmetic(b, function, x, high if low is None else low)
    return arithmetic(b, lambda x, low, high: x.maximum(low).minimum(high), x, low, high)


@lowers("gelu")
def _gelu(b: Builder, x: Tensor, approximate: str = "none") -> Tensor:
    def gelu(x: Scalar) -> Scalar:
        if approximate == "tanh":
            curve = ((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).call("math.tanh")
        else:
            curve = (x * math.sqrt(0.5)).call("math.erf")
        return x * 0.5 * (curve + 1)

    return arithmetic(b, gelu, x)


@lowers("where.self where.ScalarSelf where.ScalarOther where.Scalar prims.where")
def where(b: Builder, condition: Tensor, *choices: Operand) -> Tensor:
    shape, dtype = b.result
    views = [x.broadcast(shape) if isinstance(x, Tensor) else x for x in choices]
    mask = condition.broadcast(shape)
    return b.compute(
        shape, lambda at: at.take(mask, torch.bool).where(*(at.take(x, dtype) for x in views))
    )


@lowers("masked_fill")
def _masked_fill(b: Builder, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return where(b, mask, value, x)


def _triangle(relation: str, b: Builder, x: Tensor, diagonal: Size) -> Tensor:
    return b.compute(
        x.shape,
        lambda at: (
            (at.position(x.rank - 1) - at.position(x.rank - 2))
            .compare(relation, at.take(diagonal, torch.int64))
            .where(at.read(x), 0)
        ),
    )


lowers("tril")(partial(_triangle, "le"))
lowers("triu")(partial(_triangle, "ge"))


@lowers("to _to_copy type_as prims.convert_element_type")
def _to(b: Builder, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return b.convert(x, b.result.dtype)


@lowers("copy fill prims.fill")
def _copy(b: Builder, _: Tensor, source: Operand, *__: Any) -> Tensor:
    shape, dtype = b.result
    if isinstance(source, Tensor):
        return b.convert(source, dtype).broadcast(shape)
    return b.full(shape, source, dtype)


@lowers("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(b: Builder, x: Tensor, probability: float, train: bool) -> Tensor:
    if train and probability != 0:
        raise UnsupportedError(f"dropout is in training mode, but {TRAINING}")
    return x


def _filled(place: int | None, number: Size, b: Builder, *arguments: Any, **_: Any) -> Tensor:
    """The value is the argument at `place`, or else `number`."""
    return b.full(b.result.shape, number if place is None else arguments[place], b.result.dtype)


lowers("zeros zeros_like new_zeros zero")(partial(_filled, None, 0))
lowers("empty empty_like new_empty empty_strided empty_permuted")(partial(_filled, None, 0))
lowers("ones ones_like new_ones")(partial(_filled, None, 1))
lowers("scalar_tensor")(partial(_filled, 0, None))
lowers("full full_like")(partial(_filled, 1, None))
lowers("new_full")(partial(_filled, 2, None))


@lowers("prims.iota")
def _progression(b: Builder, *_: Any, start: Size, step: Size, **__: Any) -> Tensor:
    shape, dtype = b.result
    exact = _common_dtype(start, step) == torch.int64
    working = torch.int64 if exact else torch.float64

    def element(at: Any) -> Scalar:
        value = at.position(0).to(working)
        value = value if step == 1 else value * at.take(step, working)
        return (value if start == 0 else value + at.take(start, working)).to(dtype)

    result = b.compute(shape, element)
    b.progressions[result] = start, step
    return result


@lowers("arange")
def _arange(b: Builder, *bounds: Size, **_: Any) -> Tensor:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    (count,), dtype = b.result
    # PyTorch leaves the count as a rounded quotient, even where a dynamic step divides the range.
    is_rounded = not is_static(count) and isinstance(step, sympy.Expr) and step.is_integer
    if is_rounded and (quotient := sympy.cancel((end - start) / step)).is_integer:
        b.sizes.known[count] = plain(quotient)
        b.results = [Meta((plain(quotient),), dtype)]
    return _progression(b, start=start, step=step)
