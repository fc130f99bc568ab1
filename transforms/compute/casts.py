"""Conversions between number formats, as expressions."""

from collections.abc import Iterable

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


def rounds_beyond(cast: Expr, formats: Iterable[Attribute]) -> bool:
    """Whether `cast` rounds to a format that is none of `formats`, and wider than none of them.

    A computation in `formats` may skip other roundings: they are no larger than its own.
    """
    if not isinstance(cast, Apply) or cast.name != "arith.truncf":
        return False
    assert isinstance(cast.type, AnyFloat)
    floats = (each for each in formats if isinstance(each, AnyFloat))
    return all(each != cast.type and each.bitwidth >= cast.type.bitwidth for each in floats)
