"""Reads and writes arrays through affine maps, a box of the iteration space at a time.

Whatever is read has one axis for each loop, of size 1 if it does not vary along that loop.
"""

import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from xdsl.ir import Operation
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineMap,
    AffineSymExpr,
)

from layline.dialects.diagnostics import error_at

Box = Sequence[range]
"""The indices that each loop takes."""

TILE_ELEMENTS = 1 << 21
"""Temporaries that could outgrow the operands are tiled down to this size."""

_LINEAR = {AffineBinaryOpKind.Add: operator.add, AffineBinaryOpKind.Mul: operator.mul}
_DIVISIONS = {
    AffineBinaryOpKind.Mod: operator.mod,
    AffineBinaryOpKind.FloorDiv: operator.floordiv,
    AffineBinaryOpKind.CeilDiv: lambda a, b: -(-a // b),
}


def evaluate_affine(expr: AffineExpr, dims: Sequence[Any], symbols: Sequence[Any] = ()) -> Any:
    """The value of `expr` at integers, or at arrays of them."""
    match expr:
        case AffineConstantExpr():
            return expr.value
        case AffineDimExpr():
            return dims[expr.position]
        case AffineSymExpr():
            return symbols[expr.position]
    assert isinstance(expr, AffineBinaryOpExpr)
    lhs, rhs = (evaluate_affine(side, dims, symbols) for side in (expr.lhs, expr.rhs))
    if expr.kind in _LINEAR:
        return _LINEAR[expr.kind](lhs, rhs)
    if not np.all(rhs):
        raise ZeroDivisionError
    return _DIVISIONS[expr.kind](lhs, rhs)


def _is_linear(expr: AffineExpr) -> bool:
    return all(
        part.kind == AffineBinaryOpKind.Add
        or (part.kind in _LINEAR and not (part.lhs.used_dims() and part.rhs.used_dims()))
        for part in expr.dfs()
        if isinstance(part, AffineBinaryOpExpr)
    )


def grids(box: Box) -> list[np.ndarray]:
    """Each loop's indices, along that loop's own axis."""
    return list(np.ix_(*(np.arange(loop.start, loop.stop, dtype=np.int64) for loop in box)))


def _shape_along(box: Box, loops: Collection[int]) -> list[int]:
    return [len(indices) if loop in loops else 1 for loop, indices in enumerate(box)]


def spanning(array: np.ndarray, box: Box, loops: Collection[int]) -> np.ndarray:
    """`array`, repeated along any of `loops` that it does not vary with."""
    return np.broadcast_to(array, np.broadcast_shapes(array.shape, _shape_along(box, loops)))


def tiles(box: Box, sizes: Sequence[int]) -> Iterator[Box]:
    """The parts of `box`, in loop order."""
    return itertools.product(
        *(
            [loop[start : start + size] for start in range(0, len(loop), size or 1)] or [loop]
            for loop, size in zip(box, sizes, strict=True)
        )
    )


def bounded_tiles(
    box: Box, temporaries: Iterable[Iterable[int]], splittable: Collection[int]
) -> Iterator[Box]:
    """Tiles in which each temporary, given as the loops that it spans, is small."""
    sizes = [len(loop) for loop in box]
    for loops in sorted(map(sorted, temporaries)):
        while prod(sizes[loop] for loop in loops) > TILE_ELEMENTS:
            candidates = [loop for loop in loops if loop in splittable and sizes[loop] > 1]
            if not candidates:
                break
            longest = max(candidates, key=sizes.__getitem__)
            sizes[longest] = (sizes[longest] + 1) // 2
    return tiles(box, sizes)


class Access:
    """One operand's indexing map. `check_bounds` must pass before anything is read or written."""

    def __init__(self, affine_map: AffineMap) -> None:
        self.exprs = affine_map.results
        self.loops = frozenset(loop for expr in self.exprs for loop in expr.used_dims())
        self._linear: tuple[np.ndarray, np.ndarray] | None = None
        if all(map(_is_linear, self.exprs)):
            count = affine_map.num_dims
            origin_and_units = np.eye(count, count + 1, k=1, dtype=np.int64)
            samples = np.zeros((len(self.exprs), count + 1), np.int64)
            for row, expr in zip(samples, self.exprs, strict=True):
                row[:] = evaluate_affine(expr, list(origin_and_units))
            self._linear = samples[:, 0], samples[:, 1:] - samples[:, :1]

    def permutation(self) -> list[int] | None:
        """The loop that each axis follows, if they are plain, distinct loops."""
        loops = [expr.position for expr in self.exprs if isinstance(expr, AffineDimExpr)]
        return loops if len(set(loops)) == len(self.exprs) else None

    def check_bounds(self, op: Operation, number: int, shape: Sequence[int], box: Box) -> None:
        for axis, (expr, size) in enumerate(zip(self.exprs, shape, strict=True)):
            if self._linear is None:
                indices = evaluate_affine(expr, grids(box))
                lowest, highest = np.min(indices), np.max(indices)
            else:
                offsets, slopes = self._linear
                spans = [int(s) * loop[-1] for s, loop in zip(slopes[axis], box, strict=True) if s]
                lowest = int(offsets[axis]) + sum(span for span in spans if span < 0)
                highest = int(offsets[axis]) + sum(span for span in spans if span > 0)
            if lowest < 0 or highest >= size:
                raise error_at(
                    op,
                    f"index {lowest if lowest < 0 else highest} is out of range for dimension "
                    f"{axis} of operand {number}, which has size {size}",
                )

    def shape(self, box: Box) -> list[int]:
        return _shape_along(box, self.loops)

    def read(self, array: np.ndarray, box: Box) -> np.ndarray:
        """A view of `array` if the map is linear, else a copy."""
        if self._linear is None:
            return np.reshape(array[self._indices(box)], self.shape(box))
        offsets, slopes = self._linear
        corner = offsets + slopes @ np.array([loop.start for loop in box], np.int64)
        start = array[(*(slice(index, None) for index in corner), ...)]
        strides = np.array(array.strides, np.int64) @ slopes
        # as_strided cannot carry the types of ml_dtypes.
        bits = start.view(f"u{array.itemsize}")
        return as_strided(bits, self.shape(box), strides.tolist()).view(array.dtype)

    def write(self, array: np.ndarray, box: Box, values: np.ndarray) -> None:
        if self._linear is None:
            indices = self._indices(box)
            shape = self.shape(box)
            array[tuple(np.broadcast_to(index, shape) for index in indices)] = values
        else:
            self.read(array, box)[...] = values

    def _indices(self, box: Box) -> tuple[Any, ...]:
        loops = grids(box)
        return tuple(evaluate_affine(expr, loops) for expr in self.exprs)


def loop_extents(
    op: Operation, maps: Sequence[AffineMap], shapes: Sequence[Sequence[int]]
) -> list[int]:
    """The extent of each loop, on which all the operands that it indexes directly must agree."""
    sources: dict[int, tuple[int, str]] = {}
    for number, (affine_map, shape) in enumerate(zip(maps, shapes, strict=True)):
        if affine_map.num_symbols:
            raise error_at(op, "indexing maps with symbols are not supported")
        for axis, (expr, size) in enumerate(zip(affine_map.results, shape, strict=True)):
            if isinstance(expr, AffineDimExpr):
                here = f"dimension {axis} of operand {number}"
                extent, first = sources.setdefault(expr.position, (size, here))
                if size != extent:
                    message = f"{here} has size {size}, but {first} has size {extent}"
                    raise error_at(op, f"inconsistent shapes in '{op.name}': {message}")
    for loop in range(maps[0].num_dims):
        if loop not in sources:
            raise error_at(op, f"no operand of '{op.name}' gives the extent of loop d{loop}")
    return [sources[loop][0] for loop in range(len(sources))]
