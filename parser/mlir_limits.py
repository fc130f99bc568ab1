"""Bounds on what a few characters of MLIR can stand for."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IntegerType, ShapedType
from xdsl.ir import Attribute, ParametrizedAttribute
from xdsl.ir.affine import AffineBinaryOpExpr, AffineExpr

from layline.dialects.shapes import MAX_ELEMENTS, MAX_RANK

MAX_NESTING = 64
"""Of regions."""

MAX_DEPTH = 100
"""Of an affine expression, and of an attribute once its aliases are expanded."""

MAX_EXPANSION = 1 << 16
"""The attributes that one alias may stand for."""

MAX_EXPANDED_SPLAT = 1 << 24
"""The elements of a splat whose type makes xDSL store each of them."""

_MAX_WIDTH = (1 << 24) - 1  # As in MLIR.


def type_fault(type: Attribute) -> str | None:
    if isinstance(type, IntegerType) and type.bitwidth > _MAX_WIDTH:
        return f"an integer may have {_MAX_WIDTH} bits at most"
    if isinstance(type, ShapedType):
        if type.get_num_dims() > MAX_RANK:
            return f"a type may have {MAX_RANK} dimensions at most"
        if math.prod(max(size, 1) for size in type.get_shape()) > MAX_ELEMENTS:
            return f"the sizes of a type may multiply to 2^{MAX_ELEMENTS.bit_length() - 1} at most"
    return None


def is_too_deep(expressions: Iterable[AffineExpr]) -> bool:
    level = list(expressions)
    for _ in range(MAX_DEPTH):
        level = [x for e in level if isinstance(e, AffineBinaryOpExpr) for x in (e.lhs, e.rhs)]
        if not level:
            return False
    return True


class _Extent(NamedTuple):
    attribute: Attribute
    """Kept alive, so that its id stays its own."""
    depth: int
    size: int


class Expansions:
    """Measures attributes as they would print. Measure each alias as it is defined."""

    def __init__(self) -> None:
        self._known: dict[int, _Extent] = {}

    def is_too_large(self, attribute: Attribute) -> bool:
        extent = self._measure(attribute)
        return extent.depth > MAX_DEPTH or extent.size > MAX_EXPANSION

    def _measure(self, attribute: Attribute) -> _Extent:
        if (extent := self._known.get(id(attribute))) is None:
            depth, size = 0, 0
            for part in map(self._measure, _parts(attribute)):
                depth, size = max(depth, part.depth), size + part.size
            extent = _Extent(attribute, depth + 1, min(size, MAX_EXPANSION) + 1)
            self._known[id(attribute)] = extent
        return extent


def _parts(attribute: Attribute) -> Iterable[Attribute]:
    if isinstance(attribute, ArrayAttr):
        return attribute.data
    if isinstance(attribute, DictionaryAttr):
        return attribute.data.values()
    return attribute.parameters if isinstance(attribute, ParametrizedAttribute) else ()
