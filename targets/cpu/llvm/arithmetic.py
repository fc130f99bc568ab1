"""Every arith and math op, on scalars or vectors.

No input traps or gives poison, because inactive lanes hold anything. A division by zero gives an
arbitrary number: callers that must report it check the divisor themselves.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir
from xdsl.dialects.builtin import Float64Type
from xdsl.ir import Attribute

from layline.errors import LaylineError
from layline.targets.cpu.llvm import vector_math
from layline.targets.cpu.llvm.builder import Builder
from layline.targets.cpu.llvm.types import (
    F32,
    F64,
    I1,
    I32,
    Value,
    bits_of,
    constant,
    constant_like,
    is_half,
    known_value,
    memory_type,
    register_type,
    scalar_of,
)

__all__ = ["DIVISIONS", "apply", "constant", "register_type", "round_to", "supports"]

DIVISIONS = frozenset(
    f"arith.{name}"
    for name in ("divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui")
)
"""The ops whose second operand must not be zero."""

_INSTRUCTIONS = {
    "arith.addi": "add",
    "arith.subi": "sub",
    "arith.muli": "mul",
    "arith.andi": "and_",
    "arith.ori": "or_",
    "arith.xori": "xor",
    "arith.divf": "fdiv",
    "arith.negf": "fneg",
    "arith.select": "where",
}
_CONTRACTIBLE = {"arith.addf": "fadd", "arith.subf": "fsub", "arith.mulf": "fmul"}
_INTRINSICS = {
    "arith.minsi": "smin",
    "arith.maxsi": "smax",
    "arith.minui": "umin",
    "arith.maxui": "umax",
    "arith.minimumf": "minimum",
    "arith.maximumf": "maximum",
    "arith.minnumf": "minnum",
    "arith.maxnumf": "maxnum",
    "math.absf": "fabs",
    **{
        f"math.{name}": name
        for name in (
            "ceil",
            "copysign",
            "ctpop",
            "floor",
            "fma",
            "round",
            "roundeven",
            "sqrt",
            "trunc",
        )
    },
}
# These take a flag that would make the result poison for 0 or for the lowest integer.
_FLAGGED_INTRINSICS = {"math.absi": "abs", "math.ctlz": "ctlz", "math.cttz": "cttz"}
_INTEGER_CASTS = {
    "arith.extsi": True,
    "arith.index_cast": True,
    "arith.extui": False,
    "arith.index_castui": False,
    "arith.trunci": False,
}
_FLOAT_CASTS = frozenset(
    f"arith.{name}" for name in ("extf", "truncf", "sitofp", "uitofp", "fptosi", "fptoui")
)
_LIBRARY = {
    "arith.remf": "fmod",
    "math.powf": "pow",
    **{
        f"math.{name}": name
        for family in (
            ("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
            ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
            ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "erf", "erfc"),
        )
        for name in family
    },
}
_EXACT = frozenset(
    [*_INTRINSICS.keys() - {"math.fma", "math.sqrt"}, "arith.select", "arith.negf", "arith.bitcast"]
)
"""The ops whose bf16 or f16 result needs no rounding."""
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LARGEST_UNROLLED_POWER = 8


def supports(op_name: str) -> bool:
    tables = (_INSTRUCTIONS, _CONTRACTIBLE, _INTRINSICS, _FLAGGED_INTRINSICS, _LIBRARY, _COMPOSED)
    groups = (
        _INTEGER_CASTS,
        _FLOAT_CASTS,
        DIVISIONS,
        ("arith.cmpi", "arith.cmpf", "arith.bitcast"),
    )
    return any(op_name in each for each in (*tables, *groups, _TWO_RESULTS))


def apply(
    builder: Builder,
    op_name: str,
    operands: Sequence[Value],
    operand_types: Sequence[Attribute],
    result_type: Attribute,
    predicate: str | None = None,
    result_index: int = 0,
) -> Value:
    """Emits one op on values in their register types. It may end in another basic block."""
    operands = [
        each if isinstance(each, ir.Value) else constant(each, element)
        for each, element in zip(operands, operand_types, strict=True)
    ]
    if op_name in _TWO_RESULTS:
        return _TWO_RESULTS[op_name](builder, *operands)[result_index]
    if predicate is not None and op_name in ("arith.cmpi", "arith.cmpf"):
        return _compare(builder, op_name, predicate, *operands)
    if op_name == "arith.bitcast":
        return _bitcast(builder, operands[0], operand_types[0], result_type)
    if op_name in _INTEGER_CASTS:
        return builder.resize(operands[0], register_type(result_type), _INTEGER_CASTS[op_name])
    if op_name in _FLOAT_CASTS:
        result = _float_cast(builder, op_name.removeprefix("arith."), operands[0], result_type)
    else:
        result = _compute(builder, op_name, operands)
    return result if op_name in _EXACT else round_to(builder, result, result_type)


def round_to(builder: Builder, value: Value, element: Attribute) -> Value:
    """Rounds an f32 register to a bf16 or f16 value. Other types pass through."""
    if not is_half(element):
        return value
    return builder.from_memory(builder.to_memory(value, element), element)


def _compute(b: Builder, op_name: str, operands: Sequence[Value]) -> Value:
    if op_name in _CONTRACTIBLE:
        return getattr(b, _CONTRACTIBLE[op_name])(*operands, flags=["contract"])
    if op_name in _INSTRUCTIONS:
        return getattr(b, _INSTRUCTIONS[op_name])(*operands)
    if op_name in ("arith.maximumf", "arith.minimumf") and _blends_extremes(b, operands):
        return _extreme(b, ">" if op_name == "arith.maximumf" else "<", *b.unify(*operands))
    if op_name in _INTRINSICS:
        return b.intrinsic(_INTRINSICS[op_name], b.unify(*operands))
    if op_name in _FLAGGED_INTRINSICS:
        return b.intrinsic(_FLAGGED_INTRINSICS[op_name], [operands[0], I1(0)])
    if op_name in DIVISIONS:
        return _divide(b, op_name.removeprefix("arith."), *b.unify(*operands))
    if op_name in _COMPOSED:
        return _COMPOSED[op_name](b, *operands)
    if op_name == "math.powf" and (power := _small_power(b, *operands)) is not None:
        return power
    if op_name in _LIBRARY:
        return vector_math.call(b, _LIBRARY[op_name], b.unify(*operands))
    raise LaylineError(f"the cpu target cannot compile '{op_name}'")


def _blends_extremes(b: Builder, operands: Sequence[Value]) -> bool:
    """Whether LLVM would order zeros and keep NaNs with three blends. A constant needs none."""
    is_plain_x86 = b.machine.architecture == "x86_64" and not b.machine.has_masks
    return is_plain_x86 and all(known_value(each) is None for each in operands)


def _extreme(b: Builder, relation: str, left: Value, right: Value) -> Value:
    """x86's own max and min give their second operand for equal zeros or a NaN, so take both."""
    scalar = scalar_of(left.type)
    integer = ir.IntType(bits_of(scalar))
    first, second = (
        b.cast("bitcast", b.where(b.compare(relation, x, y), x, y), integer)
        for x, y in ((left, right), (right, left))
    )
    if relation == "<":  # The union of bits keeps a minus sign, and a NaN.
        return b.cast("bitcast", b.or_(first, second), scalar)
    is_nan = b.cast("sext", b.fcmp_unordered("uno", left, right), integer)
    return b.cast("bitcast", b.or_(b.and_(first, second), is_nan), scalar)


def _compare(b: Builder, op_name: str, predicate: str, left: Value, right: Value) -> Value:
    left, right = b.unify(left, right)
    if op_name == "arith.cmpi":
        return b.compare(_RELATIONS[predicate[-2:]], left, right, unsigned=predicate[0] == "u")
    # MLIR's predicates are LLVM's, and llvmlite passes on the ones that it does not know.
    return b.fcmp_ordered(predicate, left, right)


def _bitcast(b: Builder, value: Value, source: Attribute, target: Attribute) -> Value:
    if not is_half(source) and not is_half(target):
        return b.cast("bitcast", value, register_type(target))
    return b.from_memory(b.cast("bitcast", b.to_memory(value, source), memory_type(target)), target)


def _float_cast(b: Builder, name: str, value: Value, target: Attribute) -> Value:
    scalar = register_type(target)
    if name in ("fptosi", "fptoui"):
        return b.freeze(b.cast(name, value, scalar))
    if name in ("sitofp", "uitofp"):
        return b.cast(name, value, scalar)
    if isinstance(target, Float64Type):
        return b.cast("fpext", value, F64)
    narrow = b.cast("fptrunc", value, F32)
    if narrow is value or not is_half(target):
        return narrow
    # Rounding to f32 towards odd keeps the second rounding, to 16 bits, from misjudging a tie.
    exact, rounded = (b.intrinsic("fabs", [each]) for each in (value, b.cast("fpext", narrow, F64)))
    bits = b.sub(
        b.cast("bitcast", narrow, I32), b.cast("zext", b.compare(">", rounded, exact), I32)
    )
    inexact = b.cast("zext", b.compare("!=", rounded, exact), I32)
    return b.cast("bitcast", b.or_(bits, inexact), F32)


def _divide(b: Builder, name: str, left: Value, right: Value) -> Value:
    signed = name.endswith("si")
    if bits_of(left.type) == 1:  # The only divisor is true.
        return constant_like(0, left) if name.startswith("rem") else left
    if known_value(right) in (None, 0, -1):
        traps = b.compare("==", right, 0)
        if signed:
            lowest = b.compare("==", left, 1 << (bits_of(left.type) - 1))
            traps = b.or_(traps, b.and_(lowest, b.compare("==", right, -1)))
        right = b.where(traps, 1, right)
    if name.startswith("rem"):
        return b.srem(left, right) if signed else b.urem(left, right)
    quotient = b.sdiv(left, right) if signed else b.udiv(left, right)
    if name.startswith("div"):
        return quotient
    adjust = b.compare("!=", b.mul(quotient, right), left)
    floors = name.startswith("floor")
    if signed:
        adjust = b.and_(adjust, b.compare("<" if floors else ">=", b.xor(left, right), 0))
    return b.where(adjust, b.add(quotient, -1 if floors else 1), quotient)


def _shift(instruction: str) -> Callable[[Builder, Value, Value], Value]:
    def emit(b: Builder, value: Value, amount: Value) -> Value:
        highest = bits_of(value.type) - 1
        fits = b.compare("<=", amount, highest, unsigned=True)
        shifted = getattr(b, instruction)(
            value, b.where(fits, amount, constant_like(highest, amount))
        )
        return shifted if instruction == "ashr" else b.where(fits, shifted, 0)

    return emit


def _small_power(b: Builder, base: Value, exponent: Value) -> Value | None:
    """Multiplies out a small, constant, whole exponent."""
    power = known_value(exponent)
    if power is None or not -1 <= power <= _LARGEST_UNROLLED_POWER or power != int(power):
        return None
    if power <= 0:
        return b.fdiv(1.0, base) if power else constant_like(1, base)
    result = base
    for bit in f"{int(power):b}"[1:]:
        result = b.fmul(result, result)
        if bit == "1":
            result = b.fmul(result, base)
    return result


def _float_power(b: Builder, base: Value, exponent: Value) -> Value:
    if (power := _small_power(b, base, exponent)) is not None:
        return power
    # A large exponent loses its parity as a float, so the sign is settled apart.
    as_float = b.cast("sitofp", exponent, scalar_of(base.type))
    magnitude = vector_math.call(b, "pow", b.unify(b.intrinsic("fabs", [base]), as_float))
    signed = b.intrinsic("copysign", b.unify(magnitude, base))
    return b.where(b.cast("trunc", exponent, I1), signed, magnitude)


def _integer_power(b: Builder, base: Value, exponent: Value) -> Value:
    base, exponent = b.unify(base, exponent)
    known = known_value(exponent)
    steps = bits_of(base.type) if known is None or known < 0 else int(known).bit_length()
    with b.loop(0, steps, carried=[constant_like(1, base), base, exponent]) as loop:
        result, square, rest = loop.carried
        result = b.where(b.cast("trunc", rest, I1), b.mul(result, square), result)
        loop.carried = [result, b.mul(square, square), b.lshr(rest, int(steps > 1))]
    # A negative power truncates to zero, except that of 1 or -1.
    is_unit = b.or_(b.compare("==", base, 1), b.compare("==", base, -1))
    return b.where(b.or_(b.compare(">=", exponent, 0), is_unit), loop.carried[0], 0)


def _add_extended(b: Builder, left: Value, right: Value) -> tuple[Value, Value]:
    total = b.add(left, right)
    return total, b.compare("<", total, left, unsigned=True)


def _multiply_extended(signed: bool) -> Callable[[Builder, Value, Value], tuple[Value, Value]]:
    def emit(b: Builder, left: Value, right: Value) -> tuple[Value, Value]:
        narrow = scalar_of(left.type)
        wide = ir.IntType(2 * narrow.width)
        product = b.mul(b.resize(left, wide, signed), b.resize(right, wide, signed))
        return b.resize(product, narrow), b.resize(b.lshr(product, narrow.width), narrow)

    return emit


def _magnitude_is(relation: str) -> Callable[[Builder, Value], Value]:
    return lambda b, x: b.compare(relation, b.intrinsic("fabs", [x]), float("inf"))


def _is_normal(b: Builder, x: Value) -> Value:
    smallest = 2.0 ** (-1022 if bits_of(x.type) == 64 else -126)
    return b.and_(_magnitude_is("<")(b, x), b.compare(">=", b.intrinsic("fabs", [x]), smallest))


_COMPOSED: dict[str, Callable[..., Value]] = {
    "arith.shli": _shift("shl"),
    "arith.shrui": _shift("lshr"),
    "arith.shrsi": _shift("ashr"),
    "math.rsqrt": lambda b, x: b.fdiv(1.0, b.intrinsic("sqrt", [x])),
    "math.fpowi": _float_power,
    "math.ipowi": _integer_power,
    "math.isnan": lambda b, x: b.fcmp_unordered("uno", x, x),
    "math.isinf": _magnitude_is("=="),
    "math.isfinite": _magnitude_is("<"),
    "math.isnormal": _is_normal,
    "math.clampf": lambda b, x, low, high: b.intrinsic(
        "maximum", b.unify(b.intrinsic("minimum", b.unify(x, high)), low)
    ),
}
_TWO_RESULTS: dict[str, Callable[..., tuple[Value, Value]]] = {
    "arith.addui_extended": _add_extended,
    "arith.mului_extended": _multiply_extended(signed=False),
    "arith.mulsi_extended": _multiply_extended(signed=True),
    "math.sincos": lambda b, x: (vector_math.call(b, "sin", [x]), vector_math.call(b, "cos", [x])),
}
