"""Layouts as plain values: where each element of a tensor sits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from math import prod
from typing import NamedTuple

import numpy as np

Shape = Sequence[int]
"""Sizes, of which the dynamic ones are negative."""

_DYNAMIC = -(2**63)  # As MLIR writes it.
REPLICA = -1


class Factor(NamedTuple):
    """The digit `index[dim] // divisor % size`. A dimension's outermost factor has no size.

    A factor of the dimension `REPLICA` indexes `size` copies of the data. A `place`, such as
    "partition" or "bank", spreads the factor over hardware units instead of addresses.

    A whole dimension may be `ragged`: its extent differs from slice to slice of a larger tensor,
    and its storage is rounded up to a multiple of that number.
    """

    dim: int
    divisor: int = 1
    size: int | None = None
    place: str = ""
    ragged: int = 0

    @property
    def granule(self) -> int:
        """The storage of a dimension with this outermost factor grows by so much at a time."""
        return self.ragged or self.divisor

    def steps(self, extent: int) -> int:
        """The size of an outermost factor."""
        return -(-extent // self.granule) * (self.ragged or 1)


@dataclass(frozen=True)
class Layout:
    """A tensor is stored as the row-major array of its factors.

    `padding` surrounds each dimension with (low, high) elements of `fill` before it is split.
    The room left in a last, partial tile holds no particular value.
    """

    factors: tuple[Factor, ...]
    padding: tuple[tuple[int, int], ...] = ()
    fill: float = field(default=0, compare=False)
    space: str = ""
    _fill_text: str = field(init=False, repr=False)  # Compared in place of a fill that may be NaN.

    def __post_init__(self) -> None:
        if self.padding and len(self.padding) != self.rank:
            raise ValueError(f"padding has {len(self.padding)} entries for {self.rank} dimensions")
        if any(amount < 0 for pair in self.padding for amount in pair):
            raise ValueError("padding cannot be negative")
        if not any(low or high for low, high in self.padding):
            object.__setattr__(self, "padding", ())
            object.__setattr__(self, "fill", 0)
        exact = float(self.fill) if float(self.fill) == self.fill else self.fill
        object.__setattr__(self, "_fill_text", repr(exact))
        if any(f.size is not None and f.size < 1 for f in self.factors):
            raise ValueError("a factor's size must be positive")
        if any(f.ragged and (f.ragged < 0 or f[1:4] != (1, None, "")) for f in self.factors):
            raise ValueError("a ragged factor must be a whole dimension, with a positive multiple")
        for dim in range(self.rank):
            covered: int | None = 1
            for factor in reversed(self.digits(dim)):
                if factor.divisor != covered:
                    break
                covered = None if factor.size is None else factor.divisor * factor.size
            else:
                if covered is None:
                    continue
            raise ValueError(f"the factors of d{dim} do not make up the dimension exactly once")

    @staticmethod
    def ordered(dims: Iterable[int]) -> Layout:
        """Whole dimensions, outermost first: NHWC is `ordered([0, 2, 3, 1])`."""
        return Layout(tuple(map(Factor, dims)))

    @staticmethod
    @cache
    def row_major(rank: int) -> Layout:
        return Layout.ordered(range(rank))

    def blocked(self, dim: int, size: int) -> Layout:
        """Cuts a whole dimension into blocks, stored innermost: NCHW to NCHW16c."""
        outer = (f._replace(divisor=size) if f.dim == dim else f for f in self.factors)
        return replace(self, factors=(*outer, Factor(dim, 1, size)))

    def padded(self, padding: Iterable[tuple[int, int]] = (), fill: float = 0) -> Layout:
        return replace(self, padding=tuple(padding), fill=fill)

    def renamed(self, dims: Sequence[int]) -> Layout:
        """The same bytes seen as a transposed tensor, whose dimension `dims[d]` is our `d`."""
        factors = (f if f.dim == REPLICA else f._replace(dim=dims[f.dim]) for f in self.factors)
        padding = (self.padding[dims.index(dim)] for dim in range(len(self.padding)))
        return replace(self, factors=tuple(factors), padding=tuple(padding))

    @cached_property
    def rank(self) -> int:
        return max((factor.dim for factor in self.factors), default=-1) + 1

    @property
    def is_row_major(self) -> bool:
        return self == Layout.row_major(self.rank)

    def digits(self, dim: int) -> list[Factor]:
        """The factors of a dimension, most significant first."""
        return self._digits[dim]

    @cached_property
    def _digits(self) -> list[list[Factor]]:
        ordered = sorted(self.factors, key=lambda f: (-f.divisor, f.size is not None, f.size == 1))
        return [[factor for factor in ordered if factor.dim == dim] for dim in range(self.rank)]

    def margins(self, dim: int) -> tuple[int, int]:
        return self.padding[dim] if self.padding else (0, 0)

    def padded_shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(n if n < 0 else n + sum(self.margins(dim)) for dim, n in enumerate(shape))

    def physical_shape(self, shape: Shape) -> tuple[int, ...]:
        """One size for each factor. That of a dynamic dimension's outermost factor is dynamic."""
        padded = self.padded_shape(shape)
        return tuple(
            f.size or (_DYNAMIC if padded[f.dim] < 0 else f.steps(padded[f.dim]))
            for f in self.factors
        )

    def pack(self, array: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """The physical array. `out`, if given, is contiguous and has as many elements."""
        shape = self.physical_shape(array.shape)
        out = np.empty(shape, array.dtype) if out is None else out.reshape(shape)
        digits, tiled_shape = self._by_digits(out)
        if tiled_shape != array.shape:
            padded = np.full(tiled_shape, self.fill, array.dtype)
            padded[self._interior(array.shape)] = array
            array = padded
        replicas = sum(factor.dim == REPLICA for factor in self.factors)
        digits[...] = array.reshape(digits.shape[replicas:])
        return out

    def unpack(self, physical: np.ndarray, shape: Shape) -> np.ndarray:
        """The tensor of this logical shape, as a view of `physical` where that is possible."""
        digits, tiled_shape = self._by_digits(physical.reshape(self.physical_shape(shape)))
        first_copy = (0,) * sum(factor.dim == REPLICA for factor in self.factors)
        return digits[(*first_copy, ...)].reshape(tiled_shape)[self._interior(shape)]

    def _by_digits(self, physical: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
        """A view with the replicas first and then each dimension's digits; and their products."""
        order = [axis for axis, factor in enumerate(self.factors) if factor.dim == REPLICA]
        tiled_shape = []
        for dim in range(self.rank):
            axes = [self.factors.index(factor) for factor in self.digits(dim)]
            order += axes
            tiled_shape.append(prod(physical.shape[axis] for axis in axes))
        return physical.transpose(order), tuple(tiled_shape)

    def _interior(self, shape: Shape) -> tuple:
        lows = (self.margins(dim)[0] for dim in range(len(shape)))
        return (*(slice(low, low + n) for low, n in zip(lows, shape, strict=True)), ...)

    def simplified(self, shape: Shape) -> Layout:
        """The plainest layout that stores a tensor of this shape in the same bytes."""
        padded = self.padded_shape(shape)
        sizes = self.physical_shape(shape)
        kept: list[Factor] = []
        for factor, size in zip(self.factors, sizes, strict=True):
            if size == 1 and not factor.place and not factor.ragged and factor.dim != REPLICA:
                if factor.size is not None or padded[factor.dim] == factor.divisor:
                    continue
            elif kept and _fuses(kept[-1], factor, padded):
                outer = kept.pop()
                factor = factor._replace(size=outer.size and outer.size * size)
            kept.append(factor)
        for dim in reversed(range(len(shape))):
            own = [place for place, factor in enumerate(kept) if factor.dim == dim]
            if not own:  # A unit dimension: put it where row-major order would.
                after = (place for place, factor in enumerate(kept) if factor.dim == dim + 1)
                kept.insert(next(after, len(kept)), Factor(dim))
            elif all(kept[place].size for place in own):  # Its outermost factor was 1.
                top = max(own, key=lambda place: kept[place].divisor)
                kept[top] = kept[top]._replace(size=None)
        return replace(self, factors=tuple(kept))

    def reshaped(
        self, shape: Shape, new_shape: Shape, groups: Sequence[Sequence[int]]
    ) -> Layout | None:
        """The same bytes as an expanded or collapsed tensor, if a layout can describe them.

        `groups` lists, for each dimension of the shorter shape, its dimensions in the longer.
        """
        layout = self.simplified(shape)
        if any(factor.ragged for factor in layout.factors):
            return None
        if not groups:
            return Layout.row_major(len(new_shape)) if layout.is_row_major else None
        if len(new_shape) >= len(shape):
            result = _expanded(layout, new_shape, groups)
        else:
            result = _collapsed(layout, shape, groups)
        return result and result.simplified(new_shape)


def _fuses(outer: Factor, inner: Factor, padded: Shape) -> bool:
    """Whether two neighbours in memory are neighbouring digits that one factor can replace."""
    return (
        outer.dim == inner.dim != REPLICA
        and outer.place == inner.place
        and inner.size is not None
        and outer.divisor == inner.divisor * inner.size
        and (outer.size is not None or _divides(outer.divisor, padded[outer.dim]))
    )


def _divides(divisor: int, size: int) -> bool:
    return divisor == 1 or (size > 0 and size % divisor == 0)


def _expanded(layout: Layout, new_shape: Shape, groups: Sequence[Sequence[int]]) -> Layout | None:
    parts = [[dim for dim in group if new_shape[dim] != 1] or [group[0]] for group in groups]
    padding = [(0, 0)] * len(new_shape)
    for dim, own in enumerate(parts):
        if len(own) > 1 and layout.margins(dim) != (0, 0):
            return None
        padding[own[0]] = layout.margins(dim)
    used = {dim for own in parts for dim in own}
    factors = [Factor(dim) for dim in range(len(new_shape)) if dim not in used]
    for factor in layout.factors:
        own = [REPLICA] if factor.dim == REPLICA else parts[factor.dim]
        if len(own) == 1 or (factor.divisor, factor.size) == (1, None):
            factors += [factor._replace(dim=dim) for dim in own]
        elif (pieces := _cut(factor, own, new_shape)) is not None:
            factors += pieces
        else:
            return None
    return Layout(tuple(factors), tuple(padding), layout.fill, layout.space)


def _cut(factor: Factor, dims: Sequence[int], shape: Shape) -> list[Factor] | None:
    """Cuts a factor where the dimensions that replace its own meet."""
    if any(shape[dim] <= 0 for dim in dims[1:]):
        return None
    start, end = factor.divisor, factor.size and factor.divisor * factor.size
    pieces, unit = [], 1  # The dimension in hand counts in steps of `unit`.
    for dim in reversed(dims):
        top = None if dim == dims[0] else unit * shape[dim]
        low = max(start, unit)
        high = min((bound for bound in (end, top) if bound), default=None)
        if high is None or low < high:
            if low % unit or low % start or (high and (high % low or (top and top % high))):
                return None
            size = high // low if high and high != top else None
            pieces.append(Factor(dim, low // unit, size, factor.place))
        unit = top or unit
    return pieces[::-1]


def _collapsed(layout: Layout, shape: Shape, groups: Sequence[Sequence[int]]) -> Layout | None:
    padded = layout.padded_shape(shape)
    replacement: dict[Factor, Factor | None] = {}
    padding = []
    for new_dim, group in enumerate(groups):
        own = [dim for dim in group if padded[dim] != 1 or len(layout.digits(dim)) > 1] or group[:1]
        replacement |= {layout.digits(dim)[0]: None for dim in group if dim not in own}
        if len(own) > 1 and any(layout.margins(dim) != (0, 0) for dim in own):
            return None
        if own[0] != group[0] and shape[own[0]] == 1 and any(shape[dim] != 1 for dim in group):
            return None
        padding.append(layout.margins(own[0]))
        start = layout.factors.index(layout.digits(own[0])[0])
        if layout.factors[start : start + len(own)] == tuple(map(Factor, own)):
            replacement |= {Factor(dim): None for dim in own} | {Factor(own[0]): Factor(new_dim)}
            continue
        unit = 1
        for dim in reversed(own):
            top = layout.digits(dim)[0]
            if dim != own[0] and (shape[dim] <= 0 or shape[dim] % top.divisor):
                return None
            for factor in layout.digits(dim):
                size = factor.size or (None if dim == own[0] else shape[dim] // factor.divisor)
                replacement[factor] = Factor(new_dim, factor.divisor * unit, size, factor.place)
            unit *= shape[dim]
    factors = (replacement.get(factor, factor) for factor in layout.factors)
    return Layout(tuple(filter(None, factors)), tuple(padding), layout.fill, layout.space)
