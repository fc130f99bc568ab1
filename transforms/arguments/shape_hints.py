"""Representative shapes of dynamic arguments, which users write like `arg0=4x128`."""

import re
from collections.abc import Iterable, Mapping

from layline.dialects.shapes import format_shape
from layline.errors import LaylineError

_HINT = re.compile(r"(?:arg)?(\d{1,9})=(\d{1,12}(?:x\d{1,12})*)")


def parse_shape_hints(hints: Iterable[str]) -> dict[int, tuple[int, ...]]:
    """The shapes by argument number."""
    shapes: dict[int, tuple[int, ...]] = {}
    for hint in hints:
        if (match := _HINT.fullmatch(hint.strip().lower())) is None:
            raise LaylineError(f"cannot read the shape '{hint}'; write it like arg0=4x128")
        shapes[int(match[1])] = tuple(map(int, match[2].split("x")))
    return shapes


def format_shape_hints(shapes: Mapping[int, Iterable[int]]) -> tuple[str, ...]:
    """The inverse of `parse_shape_hints`."""
    return tuple(f"arg{number}={format_shape(shape)}" for number, shape in shapes.items())
