"""The scalar arithmetic that linalg's named ops imply, built at the implicit insertion point."""

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import AnyFloat, FloatAttr, IndexType, IntegerType, f32, i1, i64
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

_UNARY: dict[str, type[Operation]] = {
    "abs": math.AbsFOp,
    "ceil": math.CeilOp,
    "erf": math.ErfOp,
    "exp": math.ExpOp,
    "floor": math.FloorOp,
    "log": math.LogOp,
    "negf": arith.NegfOp,
    "round": math.RoundOp,
    "rsqrt": math.RsqrtOp,
    "sqrt": math.SqrtOp,
    "tanh": math.TanhOp,
}

# The op for floats, for integers and for i1.
_BINARY: dict[str, tuple[type[Operation] | None, ...]] = {
    "add": (arith.AddfOp, arith.AddiOp, arith.OrIOp),
    "sub": (arith.SubfOp, arith.SubiOp, None),
    "mul": (arith.MulfOp, arith.MuliOp, arith.AndIOp),
    "div": (arith.DivfOp, arith.DivSIOp, None),
    "div_unsigned": (None, arith.DivUIOp, None),
    "max_signed": (arith.MaximumfOp, arith.MaxSIOp, arith.MaxSIOp),
    "min_signed": (arith.MinimumfOp, arith.MinSIOp, arith.MinSIOp),
    "max_unsigned": (arith.MaximumfOp, arith.MaxUIOp, arith.MaxUIOp),
    "min_unsigned": (arith.MinimumfOp, arith.MinUIOp, arith.MinUIOp),
    "powf": (math.PowFOp, None, None),
}

ARITY = {
    **dict.fromkeys([*_UNARY, "reciprocal", "square"], 1),
    **dict.fromkeys(_BINARY, 2),
    "select": 3,
}
"""The functions that `apply` knows."""


def emit(op: type[Operation], result_type: Attribute, *operands: SSAValue) -> SSAValue:
    return op.create(operands=operands, result_types=[result_type]).results[0]


def apply(function: str, *operands: SSAValue) -> SSAValue:
    """One of linalg's unary, binary or ternary functions."""
    type = operands[-1].type
    is_float = isinstance(type, AnyFloat)
    if function == "select":
        return emit(arith.SelectOp, type, *operands)
    if function == "square":
        return apply("mul", *operands, *operands)
    if function == "reciprocal" and isinstance(type, AnyFloat):
        return apply("div", arith.ConstantOp(FloatAttr(1.0, type)).result, *operands)
    if function in _BINARY:
        op = _BINARY[function][0 if is_float else 2 if type == i1 else 1]
    else:
        op = _UNARY.get(function) if is_float else None
    if op is None:
        raise VerifyException(f"'{function}' is not defined on {type}")
    return emit(op, type, *operands)


def convert(value: SSAValue, target: Attribute, unsigned: bool = False) -> SSAValue:
    """linalg's `cast_signed` or `cast_unsigned`."""
    source = value.type
    if source == target:
        return value
    if isinstance(source, IndexType) or isinstance(target, IndexType):
        if isinstance(source, AnyFloat) or isinstance(target, AnyFloat):
            return convert(convert(value, i64, unsigned), target, unsigned)
        op = arith.IndexCastOp
    elif isinstance(source, IntegerType) and isinstance(target, IntegerType):
        widen = arith.ExtUIOp if unsigned else arith.ExtSIOp
        op = widen if source.bitwidth < target.bitwidth else arith.TruncIOp
    elif isinstance(source, IntegerType) and isinstance(target, AnyFloat):
        op = arith.UIToFPOp if unsigned else arith.SIToFPOp
    elif isinstance(source, AnyFloat) and isinstance(target, IntegerType):
        op = arith.FPToUIOp if unsigned else arith.FPToSIOp
    elif isinstance(source, AnyFloat) and isinstance(target, AnyFloat):
        if source.bitwidth == target.bitwidth:
            return convert(convert(value, f32), target)
        op = arith.ExtFOp if source.bitwidth < target.bitwidth else arith.TruncFOp
    else:
        raise VerifyException(f"cannot convert {source} to {target}")
    return emit(op, target, value)
