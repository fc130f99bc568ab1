"""Conversions between number formats, as expressions."""

from xdsl.dialects.builtin import AnyFloat, f32
from xdsl.ir import Attribute

from layline.transforms.compute.expressions import Apply, Expr

WIDENINGS = ("arith.extf", "arith.extsi", "arith.extui", "arith.sitofp", "arith.uitofp")
FLOAT_CASTS = ("arith.extf", "arith.truncf")


def converted(value: Expr, element: Attribute) -> Expr:
    """A float in another float type."""
    assert isinstance(value.type, AnyFloat) and isinstance(element, AnyFloat)
    if value.type == element:
        return value
    if value.type.bitwidth == element.bitwidth:
        return converted(converted(value, f32), element)
    widens = value.type.bitwidth < element.bitwidth
    return Apply("arith.extf" if widens else "arith.truncf", (value,), element)


def unwidened(expr: Expr) -> Expr:
    """The operand of a float's extension; anything else unchanged."""
    return expr.operands[0] if isinstance(expr, Apply) and expr.name == "arith.extf" else expr
