"""Scalar ops that plain arith can express."""

from typing import Any, cast

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import AnyFloat, FloatAttr, IntegerAttr, IntegerType
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineBinaryOpExpr, AffineConstantExpr, AffineDimExpr, AffineExpr
from xdsl.ir.affine import AffineBinaryOpKind as Kind

from layline.dialects.tensor_types import is_tensor, shape_of
from layline.dialects.upstream.elementwise import rounding_mode
from layline.transforms.generalize.building import Expansion, Values, index, named

_AFFINE_OPS = {
    Kind.Add: arith.AddiOp,
    Kind.Mul: arith.MuliOp,
    Kind.FloorDiv: arith.FloorDivSIOp,
    Kind.CeilDiv: arith.CeilDivSIOp,
}


def _affine(op: Any) -> Values:
    map = op.map.data

    def value(expr: AffineExpr) -> SSAValue:
        if isinstance(expr, AffineConstantExpr):
            return index(expr.value)
        if not isinstance(expr, AffineBinaryOpExpr):
            first = 0 if isinstance(expr, AffineDimExpr) else map.num_dims
            return op.operands[first + cast(AffineDimExpr, expr).position]
        a, b = value(expr.lhs), value(expr.rhs)
        if expr.kind == Kind.Mod:  # Unlike remsi, it is never negative.
            return arith.SubiOp(a, arith.MuliOp(arith.FloorDivSIOp(a, b), b)).result
        return _AFFINE_OPS[expr.kind](a, b).result

    pick = arith.MaxSIOp if op.name == "affine.max" else arith.MinSIOp
    result, *others = [value(expr) for expr in map.results]
    for other in others:
        result = pick(result, other).result
    return [result]


def _has_rounding_mode(op: Operation) -> bool:
    return op.name == "arith.truncf" and "roundingmode" in op.properties


def _rounded(op: arith.TruncFOp) -> Values:
    """Rounds to nearest, then steps to the neighbour on the other side if the mode wants it."""
    exact, narrow, mode = op.input, cast(AnyFloat, op.result.type), rounding_mode(op)
    nearest = arith.TruncFOp(exact, narrow).result
    if mode == "to_nearest_even":
        return [nearest]
    integer = IntegerType(narrow.bitwidth)
    bits, size = arith.BitcastOp(nearest, integer), math.AbsFOp(exact)

    def magnitude(value: SSAValue | Operation) -> Operation:
        return math.AbsFOp(arith.ExtFOp(value, exact.type))

    def stepped(predicate: str, step: int) -> Operation:
        neighbour = arith.AddiOp(bits, arith.ConstantOp(IntegerAttr(step, integer)))
        overshot = arith.CmpfOp(magnitude(nearest), size, predicate)
        return arith.SelectOp(overshot, arith.BitcastOp(neighbour, narrow), nearest)

    smaller = stepped("ogt", -1)
    if mode == "toward_zero":
        return smaller.results
    larger = stepped("olt", 1)
    if mode == "to_nearest_away":
        below, above = arith.SubfOp(size, magnitude(smaller)), arith.SubfOp(magnitude(larger), size)
        return arith.SelectOp(arith.CmpfOp(below, above, "oeq"), larger, nearest).results
    zero = arith.ConstantOp(FloatAttr(0.0, cast(AnyFloat, exact.type)))
    outward = arith.CmpfOp(exact, zero, "olt" if mode == "downward" else "ogt")
    return arith.SelectOp(outward, larger, smaller).results


PATTERNS = [
    Expansion(named("affine.apply", "affine.min", "affine.max"), _affine),
    Expansion(_has_rounding_mode, _rounded),
    Expansion(
        lambda op: op.name == "tensor.rank" and is_tensor(op.operands[0]),
        lambda op: [index(len(shape_of(op.tensor)))],
    ),
]
