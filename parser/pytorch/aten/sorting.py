"""Sorting and searching. Sorts are stable, and put NaN above every number.

linalg has no loop that exchanges elements. Instead each element counts those that go before it,
which is its place. Long rows of a static length are sorted in short runs, which are then merged.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from layline.parser.pytorch.aten.indexing import taken
from layline.parser.pytorch.aten.reductions import identity_of, reduced, scanned
from layline.parser.pytorch.aten.table import lowers
from layline.parser.pytorch.builder import Body, Builder, Operand, Tensor
from layline.parser.pytorch.scalars import Scalar, UnsupportedError, working_dtype
from layline.parser.pytorch.sizes import Size

_RUN = 16
_LONGEST_UNMERGED = 128


def _count_leading(at: Body, length: int, holds: Callable[[Scalar], Scalar]) -> Scalar:
    """By binary search, at how many places something holds, given that they come first."""
    count = at.take(0, torch.int64)
    for bit in reversed(range(length.bit_length())):
        more = (count + (1 << bit)).minimum(length)
        count = holds(more - 1).where(more, count)
    return count


class _Sorter:
    """Sorts along the last axis."""

    def __init__(self, b: Builder, descending: bool) -> None:
        self._b, self._descending = b, descending

    def order(self, x: Tensor, count: Size) -> Tensor:
        """Where the first `count` elements of each sorted row come from."""
        b, (*rows, length) = self._b, x.shape
        if not isinstance(length, int) or length <= _LONGEST_UNMERGED:
            return self._inverse(self._ranks(x), count)
        kept, axis = count if isinstance(count, int) else length, x.rank
        last = identity_of("max" if self._descending else "min", x.dtype)
        last = math.nan if last == math.inf else last
        values = b.reshape(b.pad(x, [0], [-length % _RUN], last), [*rows, -(-length // _RUN), _RUN])
        order = self._inverse(self._ranks(values), min(kept, _RUN))
        values = taken(b, values, axis, order)
        sources = b.compute(order.shape, lambda at: at.position(axis - 1) * _RUN + at.read(order))
        while (runs := values.shape[-2]) > 1:
            joined = [*rows, -(-runs // 2), 2 * values.shape[-1]]
            values, sources = (
                b.reshape(b.pad(each, [0, 0], [runs % 2, 0], fill), joined)
                for each, fill in ((values, last), (sources, 0))
            )
            order = self._inverse(self._merged_ranks(values), min(kept, joined[-1]))
            values, sources = (taken(b, each, axis, order) for each in (values, sources))
        return b.reshape(b.slice(sources, axis, 0, count), [*rows, count])

    def _precedes(self, x: Scalar, y: Scalar, wins_ties: Scalar) -> Scalar:
        low, high = (y, x) if self._descending else (x, y)
        if not x.is_float:
            return (low < high) | (wins_ties & low.equals(high))
        is_below = ~(low >= high) & ~low.is_nan()
        return is_below | (wins_ties & ((low <= high) | high.is_nan()))

    def _ranks(self, x: Tensor) -> Tensor:
        def step(at: Body, count: Scalar) -> Scalar:
            other = at.read(x, [*at.loops[:-2], at.loops[-1]])
            is_earlier = at.position(x.rank) < at.position(x.rank - 1)
            return count + self._precedes(other, at.read(x), is_earlier).to(count.dtype)

        return self._b.fold(self._b.full(x.shape, 0, torch.int32), x.shape[-1:], step)

    def _merged_ranks(self, x: Tensor) -> Tensor:
        """Of rows whose halves are sorted."""
        half, rows = x.shape[-1] // 2, range(x.rank - 1)

        def rank(at: Body) -> Scalar:
            place = at.position(x.rank - 1)
            is_second = place >= half
            other_start = is_second.where(place.like(0), half)

            def goes_first(other: Scalar) -> Scalar:
                value = at.gather(x, [*rows, other_start + other])
                return self._precedes(value, at.read(x), is_second)

            return place + other_start - half + _count_leading(at, half, goes_first)

        return self._b.compute(x.shape, rank)

    def _inverse(self, ranks: Tensor, count: Size) -> Tensor:
        def step(at: Body, old: Scalar) -> Scalar:
            rank = at.read(ranks, [*at.loops[:-2], at.loops[-1]]).to(torch.int64)
            return rank.equals(at.position(ranks.rank - 1)).where(at.position(ranks.rank), old)

        start = self._b.full([*ranks.shape[:-1], count], 0, torch.int64)
        return self._b.fold(start, ranks.shape[-1:], step)


def _sorted(b: Builder, x: Tensor, dim: int, descending: bool, count: Size = None) -> list[Tensor]:
    """The values and their indices. A scalar is a vector of one element."""
    x = b.reshape(x, x.shape or (1,))
    axis = x.axis(dim)
    axes = [*range(axis), *range(axis + 1, x.rank), axis]
    keys = b.convert(x, torch.int32 if x.dtype == torch.bool else working_dtype(x.dtype))
    count = x.shape[axis] if count is None else count
    order = _Sorter(b, descending).order(keys.permuted(axes), count)
    order = order.permuted([axes.index(n) for n in range(x.rank)])
    return [taken(b, x, axis, order), order]


def _as_results(b: Builder, results: list[Tensor]) -> list[Tensor]:
    return [b.reshape(result, b.result.shape) for result in results]


@lowers("sort.default sort.stable")
def _sort(b: Builder, x: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> list[Tensor]:
    return _as_results(b, _sorted(b, x, dim, descending))


@lowers("topk.default")
def _topk(b: Builder, x: Tensor, count: Size, dim: int, largest: bool, _: bool) -> list[Tensor]:
    return _as_results(b, _sorted(b, x, dim, largest, count))


@lowers("kthvalue.default")
def _kthvalue(b: Builder, x: Tensor, place: Size, dim: int, _: bool) -> list[Tensor]:
    results = _sorted(b, x, dim, False, place)
    return _as_results(b, [b.slice(each, x.axis(dim), place - 1, 1) for each in results])


@lowers("median.default median.dim")
def _median(b: Builder, x: Tensor, dim: int | None = None, *_: Any) -> list[Tensor] | Tensor:
    """The lower of two middle elements, or else the first NaN."""
    rows = x if x.rank and dim is not None else b.reshape(x, [math.prod(x.shape)])
    axis = rows.axis(dim or 0)
    nans, length = (
        reduced(b, "add", torch.int64, [axis], rows, term=Scalar.is_nan),
        rows.shape[axis],
    )

    def place(at: Body) -> Scalar:
        count, size = at.read(nans), at.take(length, torch.int64)
        return (count > 0).where(size - count, (size - 1) / 2)

    places = b.compute(nans.shape, place)
    results = _as_results(b, [taken(b, y, axis, places) for y in _sorted(b, rows, axis, False)])
    return results[0] if dim is None else results


def _running_extreme(kind: str, b: Builder, x: Tensor, dim: int) -> list[Tensor]:
    """The extreme so far, and the last place that holds it."""
    x = b.reshape(x, x.shape or (1,))
    axis = x.axis(dim)
    extremes = scanned(b, kind, x, axis)

    def place_if_found(at: Body) -> Scalar:
        value = at.read(x)
        return (value.equals(at.read(extremes)) | value.is_nan()).where(at.position(axis), 0)

    return _as_results(b, [extremes, scanned(b, "max", b.compute(x.shape, place_if_found), axis)])


lowers("cummax")(partial(_running_extreme, "max"))
lowers("cummin")(partial(_running_extreme, "min"))


def _places_in(b: Builder, edges: Tensor, values: Tensor, right: bool) -> Tensor:
    """How many of the sorted `edges` lie below each value, or at it too if `right`."""
    dtype = working_dtype(torch.promote_types(edges.dtype, values.dtype))
    rows, length = range(edges.rank - 1), edges.shape[-1]

    def is_passed(at: Body, place: Scalar) -> Scalar:
        edge, value = at.gather(edges, [*rows, place]).to(dtype), at.take(values, dtype)
        return ~(edge > value if right else edge >= value)

    if isinstance(length, int):
        return b.compute(
            values.shape, lambda at: _count_leading(at, length, partial(is_passed, at))
        )
    return b.fold(
        b.full(values.shape, 0, torch.int64),
        [length],
        lambda at, count: count + is_passed(at, at.position(values.rank)).to(count.dtype),
    )


@lowers("searchsorted.Tensor")
def _searchsorted(b: Builder, edges: Tensor, values: Tensor, **options: Any) -> Tensor:
    if order := options.get("sorter"):
        edges = taken(b, edges, edges.rank - 1, order)
    right = options.get("right") or options.get("side") == "right"
    return b.convert(_places_in(b, edges, values, right), b.result.dtype)


@lowers("bucketize.Tensor")
def _bucketize(b: Builder, values: Tensor, edges: Tensor, **options: Any) -> Tensor:
    return _searchsorted(b, edges, values, **options)


@lowers("repeat_interleave.Tensor")
def _repeated_places(b: Builder, repeats: Tensor, **_: Any) -> Tensor:
    repeats, (total,) = b.convert(repeats, torch.int64), b.result.shape
    are_valid = b.item(reduced(b, "min", torch.int64, [0], repeats)) >= 0
    are_valid &= b.item(reduced(b, "add", torch.int64, [0], repeats)).equals(b.sizes.scalar(total))
    b.require(are_valid.value, "the repeats must not be negative, and must add up to output_size")
    places = b.compute([total], lambda at: at.position(0))
    return b.convert(_places_in(b, scanned(b, "add", repeats, 0), places, True), b.result.dtype)


@lowers("isin.Tensor_Tensor")
def _isin(b: Builder, x: Tensor, others: Tensor, invert: bool = False, **_: Any) -> Tensor:
    dtype, count = torch.promote_types(x.dtype, others.dtype), math.prod(others.shape)
    others = b.reshape(others, [count])
    found = b.fold(
        b.full(x.shape, False, torch.bool),
        others.shape,
        lambda at, found: (
            found | at.take(x, dtype).equals(at.read(others, at.loops[-1:]).to(dtype))
        ),
    )
    return b.map(Scalar.__invert__, torch.bool, found) if invert else found


@lowers("histc.default")
def _histc(b: Builder, x: Tensor, bins: Size, low: Operand, high: Operand) -> Tensor:
    if low == high:
        raise UnsupportedError("a histogram needs its min and max")
    x, dtype = b.reshape(x, [math.prod(x.shape)]), working_dtype(x.dtype)

    def bin_of(at: Body) -> Scalar:
        value, first, last, count = (at.take(each, dtype) for each in (x, low, high, bins))
        inside = (value >= first) & (value <= last)
        place = ((value - first) * count / (last - first)).minimum(count - 1)
        return inside.where(place, -1).to(torch.int64)

    places = b.compute(x.shape, bin_of)
    counts = b.fold(
        b.full([bins], 0, torch.int64),
        x.shape,
        lambda at, n: at.read(places, at.loops[1:]).equals(at.position(0)).where(n + 1, n),
    )
    return b.convert(counts, x.dtype)
