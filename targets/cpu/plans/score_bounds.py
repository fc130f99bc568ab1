"""Bounds an attention score from above without its product, to tell which keys are masked."""

from xdsl.dialects.builtin import AnyFloat, Float16Type

from layline.transforms.compute.casts import FLOAT_CASTS
from layline.transforms.compute.expressions import Apply, Constant, Expr, walk
from layline.transforms.compute.formulas import Checked

LARGEST_SCORE = 2.0**60
"""No score is taken to exceed this before masks and biases are applied."""

_LARGEST_F16 = 65504.0
_GROWING = ("arith.addf", "arith.maximumf", "arith.maxnumf", "arith.minimumf", "arith.minnumf")


def upper_bound(score: Expr, product: Expr) -> Expr | None:
    """None if every score must be computed, because it makes a check."""
    bounds: dict[Expr, Expr] = {}
    """Of the parts that need the product."""
    inside = set(walk(product))
    for expr in walk(score):
        if isinstance(expr, Checked):
            return None
        if expr is product or (expr not in inside and not bounds.keys().isdisjoint(expr.children)):
            dependent = [child in bounds for child in expr.children]
            if isinstance(expr.type, AnyFloat) and _never_falls(expr, dependent):
                bounds[expr] = expr.with_children(tuple(bounds.get(c, c) for c in expr.children))
            elif isinstance(expr.type, AnyFloat):
                is_half = isinstance(expr.type, Float16Type)
                bounds[expr] = Constant(_LARGEST_F16 if is_half else LARGEST_SCORE, expr.type)
            else:
                bounds[expr] = expr  # A condition or an integer, whose users are never bounded.
    return bounds.get(score)


def _never_falls(expr: Expr, dependent: list[bool]) -> bool:
    """Whether raising the dependent operands cannot lower the result."""
    match expr:
        case Apply(name) if name in _GROWING or name in FLOAT_CASTS:
            return True
        case Apply("arith.select"):
            return not dependent[0]
        case Apply("arith.subf"):
            return not dependent[1]
        case Apply("arith.mulf", (Constant(factor), _) | (_, Constant(factor))):
            return factor > 0
        case Apply("arith.divf", (_, Constant(divisor))):
            return divisor > 0
    return False
