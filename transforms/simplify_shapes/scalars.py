"""Reads scalar integer ops as sizes and conditions."""

from collections.abc import Callable, Sequence

from xdsl.dialects.builtin import i1, i64
from xdsl.ir import Attribute
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineSymExpr,
)

from layline.transforms.compute.expressions import INDEX, Apply
from layline.transforms.simplify_shapes.algebra import Algebra, Truth, wrapped_integer
from layline.transforms.simplify_shapes.polynomials import (
    Condition,
    Polynomial,
    Size,
    atoms_of,
)

Meaning = Size | Truth | None
"""A size for `index` and `i64`, a truth for `i1`, and None where nothing is known."""

# Larger expressions are opaque, which bounds the work spent on any one op.
_MOST_TERMS = 16
_HIGHEST_DEGREE = 8
_DEEPEST_NESTING = 24


def is_size_type(type: Attribute) -> bool:
    return type in (INDEX, i64)


def as_size(meaning: Meaning) -> Size | None:
    return meaning if isinstance(meaning, Polynomial) or type(meaning) is int else None


def as_truth(meaning: Meaning) -> Truth | None:
    return meaning if isinstance(meaning, bool | Condition) else None


def meaning_of(algebra: Algebra, op: Apply, operands: Sequence[Meaning]) -> Meaning:
    """What an arith op computes from operands with the given meanings."""
    name = op.name.removeprefix("arith.")
    if op.type == i1:
        return _truth(algebra, op.predicate if name == "cmpi" else name, operands)
    return bounded(_size(algebra, name, operands)) if is_size_type(op.type) else None


def bounded(size: Size | None) -> Size | None:
    """The size, unless it is too large an expression to be worth following."""
    if not isinstance(size, Polynomial):
        return None if size is None else wrapped_integer(size)
    is_small = (
        len(size.terms) <= _MOST_TERMS
        and len(size.terms[0][0]) <= _HIGHEST_DEGREE
        and all(abs(coefficient) < 2**63 for _, coefficient in size.terms)
        and all(atom.depth <= _DEEPEST_NESTING for atom in atoms_of(size))
    )
    return size if is_small else None


def _sizes(operands: Sequence[Meaning]) -> list[Size] | None:
    sizes = [size for size in map(as_size, operands) if size is not None]
    return sizes if len(sizes) == len(operands) else None


def _truth(algebra: Algebra, name: str | None, operands: Sequence[Meaning]) -> Truth | None:
    if name in ("andi", "ori", "xori"):
        left, right = map(as_truth, operands)
        known, other = (left, right) if isinstance(left, bool) else (right, left)
        if not isinstance(known, bool):
            return None
        if known == (name == "andi"):
            return other
        if name != "xori":
            return known
        if other is None:
            return None
        return other.negated() if isinstance(other, Condition) else not other
    if name not in ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"):
        return None
    if (sizes := _sizes(operands)) is None:
        return None
    left, right = map(algebra.wrapped, sizes)
    if name.startswith("u") and not (algebra.nonnegative(left) and algebra.nonnegative(right)):
        return None
    return algebra.compare(name.replace("u", "s"), left, right)


def _size(algebra: Algebra, name: str, operands: Sequence[Meaning]) -> Size | None:
    if name in ("select", "extui"):
        truth, cases = as_truth(operands[0]), _sizes(operands[1:] or (1, 0))
        if truth is None or cases is None:
            return None
        return algebra.select(truth, *map(algebra.wrapped, cases))
    match name, _sizes(operands):
        case "index_cast" | "extsi", [size]:
            return size
        case "addi", [left, right]:
            return left + right
        case "subi", [left, right]:
            return left - right
        case "muli", [left, right]:
            return left * right
        case _, [left, right]:
            return _nonlinear(algebra, name, left, right)
    return None


def _nonlinear(algebra: Algebra, name: str, left: Size, right: Size) -> Size | None:
    left, right = algebra.wrapped(left), algebra.wrapped(right)
    if name.endswith("ui"):
        if not (algebra.nonnegative(left) and algebra.nonnegative(right)):
            return None
        name = name.removesuffix("ui") + "si"
    meanings: dict[str, Callable[[Size, Size], Size]] = {
        "minsi": algebra.minimum,
        "maxsi": algebra.maximum,
    }
    if right != 0:
        meanings |= {
            "divsi": algebra.quotient,
            "floordivsi": algebra.floor_quotient,
            "ceildivsi": lambda a, b: -algebra.floor_quotient(-a, b),
            "remsi": lambda a, b: a - b * algebra.quotient(a, b),
        }
    return meanings[name](left, right) if name in meanings else None


def affine_size(
    algebra: Algebra, expr: AffineExpr, dims: Sequence[Size], symbols: Sequence[Size] = ()
) -> Size | None:
    """The value of an affine expression; None if it divides by zero."""
    match expr:
        case AffineConstantExpr():
            return expr.value
        case AffineDimExpr():
            return dims[expr.position]
        case AffineSymExpr():
            return symbols[expr.position]
    assert isinstance(expr, AffineBinaryOpExpr)
    left, right = (affine_size(algebra, side, dims, symbols) for side in (expr.lhs, expr.rhs))
    if left is None or right is None:
        return None
    match expr.kind:
        case AffineBinaryOpKind.Add:
            return left + right
        case AffineBinaryOpKind.Mul:
            return left * right
        case AffineBinaryOpKind.CeilDiv:
            return _nonlinear(algebra, "ceildivsi", left, right)
    quotient = _nonlinear(algebra, "floordivsi", left, right)
    if quotient is None or expr.kind is AffineBinaryOpKind.FloorDiv:
        return quotient
    return left - right * quotient
