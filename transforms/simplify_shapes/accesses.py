"""Which elements affine indices reach, given the sizes of the loops."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from layline.transforms.compute.indexing import Affine, Indices
from layline.transforms.simplify_shapes.algebra import Algebra
from layline.transforms.simplify_shapes.polynomials import Size

_MOST_POINTS_ENUMERATED = 2**22


def index_range(algebra: Algebra, index: Affine, loops: Sequence[Size]) -> tuple[Size, Size]:
    """The least and greatest value, if no loop is empty. Divisions may widen the range."""
    least = greatest = index.constant
    for atom, coefficient in index.terms:
        if isinstance(atom, int):
            low, high = 0, loops[atom] - 1
        else:
            low, high = index_range(algebra, atom.dividend, loops)
            if not atom.remainder:
                low, high = (algebra.floor_quotient(end, atom.divisor) for end in (low, high))
            elif algebra.nonnegative(low):
                low, high = 0, algebra.minimum(high, atom.divisor - 1)
            else:
                low, high = 0, atom.divisor - 1
        if coefficient < 0:
            low, high = high, low
        least, greatest = least + low * coefficient, greatest + high * coefficient
    return least, greatest


def reach(algebra: Algebra, index: Affine, loops: Sequence[Size]) -> tuple[Size, Size]:
    """Like `index_range`, but exact for divisions too wherever the loops can be enumerated."""
    extents = [size if loop in index.loops else 1 for loop, size in enumerate(loops)]
    static = [extent for extent in extents if isinstance(extent, int)]
    enumerable = len(static) == len(loops) and 0 < prod(static) <= _MOST_POINTS_ENUMERATED
    if index.is_linear or not enumerable:
        return index_range(algebra, index, loops)
    counters: Any = np.indices(static, sparse=True)
    values = index.to_expr().eval(counters, ())
    return int(np.min(values)), int(np.max(values))


def without_idle_divisions(algebra: Algebra, index: Affine, loops: Sequence[Size]) -> Affine:
    """Simplifies `x mod n` to `x`, and `x floordiv n` to 0, wherever `0 <= x < n`."""
    if index.is_linear:
        return index
    total = Affine((), index.constant)
    for atom, coefficient in index.terms:
        if isinstance(atom, int):
            part = Affine.of_loop(atom)
        else:
            inner = without_idle_divisions(algebra, atom.dividend, loops)
            low, high = index_range(algebra, inner, loops)
            if algebra.nonnegative(low) and algebra.nonnegative(atom.divisor - 1 - high):
                part = inner if atom.remainder else Affine()
            else:
                part = inner % atom.divisor if atom.remainder else inner // atom.divisor
        total += part * coefficient
    return total


def legal_indices(
    algebra: Algebra, indices: Sequence[Affine], loops: Sequence[Size], shape: Sequence[Size]
) -> Indices | None:
    """The indices as linalg accepts them, which takes a plain counter to span its dimension.

    None for a prefix of dynamic length, which no indexing map can state.
    """
    legal = list(indices)
    for axis, (index, size) in enumerate(zip(indices, shape, strict=True)):
        if index.loop is None or (extent := loops[index.loop]) == size:
            continue
        if isinstance(extent, int):
            legal[axis] %= max(extent, 1)
        elif algebra.compare("eq", extent, size) is not True:
            return None
    return tuple(legal)
