"""Reads and writes at indices that tensors hold. Every index is checked when the model runs."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from layline.parser.pytorch.aten.pointwise import floor_divide, where
from layline.parser.pytorch.aten.reductions import identity_of, reduced, scanned
from layline.parser.pytorch.aten.table import lowers
from layline.parser.pytorch.builder import Body, Builder, Operand, Tensor
from layline.parser.pytorch.scalars import Scalar, UnsupportedError
from layline.parser.pytorch.sizes import Shape, Size


@lowers("embedding")
def _embedding(b: Builder, table: Tensor, ids: Tensor, *_: Any) -> Tensor:
    return b.compute(b.result.shape, lambda at: at.gather(table, [at.read(ids), ids.rank]))


def _replacing(axis: int, index: Scalar, rank: int) -> list[Scalar | int]:
    return [index if loop == axis else loop for loop in range(rank)]


def taken(b: Builder, x: Tensor, axis: int, index: Tensor) -> Tensor:
    return b.compute(index.shape, lambda at: at.gather(x, _replacing(axis, at.read(index), x.rank)))


@lowers("gather")
def _gather(b: Builder, x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    x, index = (b.reshape(each, each.shape or (1,)) for each in (x, index))
    return b.reshape(taken(b, x, x.axis(dim), index), b.result.shape)


@lowers("index_select")
def _index_select(b: Builder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _gather(b, x, dim, index.along(x.axis(dim), b.result.shape or (1,)))


@lowers("take")
def _take(b: Builder, x: Tensor, index: Tensor) -> Tensor:
    return _index(b, b.reshape(x, [math.prod(x.shape)]), [index])


@lowers("diagonal diagonal_copy")
def _diagonal(b: Builder, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    shifts = {x.axis(first): max(-offset, 0), x.axis(second): max(offset, 0)}

    def element(at: Body) -> Scalar:
        others, step = iter(range(x.rank)), at.position(x.rank - 2)
        return at.gather(
            x, [step + shifts[n] if n in shifts else next(others) for n in range(x.rank)]
        )

    return b.compute(b.result.shape, element)


@lowers("diagonal_scatter")
def _diagonal_scatter(
    b: Builder, x: Tensor, diagonal: Tensor, offset: int, first: int, second: int
) -> Tensor:
    first, second = x.axis(first), x.axis(second)
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    padded = b.pad(diagonal, [1], [0], 0)  # What is read off the diagonal.

    def element(at: Body) -> Scalar:
        row, column = at.position(first), at.position(second)
        is_on = (column - row).equals(offset)
        new = at.gather(padded, [*others, is_on.where(row.minimum(column) + 1, 0)])
        return is_on.where(new.to(x.dtype), at.read(x))

    return b.compute(x.shape, element)


@lowers("flip prims.rev")
def _flip(b: Builder, x: Tensor, dims: Sequence[int]) -> Tensor:
    return flipped(b, x, [x.axis(dim) for dim in dims])


def flipped(b: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    def index(at: Body, axis: int) -> Scalar | int:
        if axis not in axes:
            return axis
        return at.take(x.shape[axis] - 1, torch.int64) - at.position(axis)

    return b.compute(x.shape, lambda at: at.gather(x, [index(at, n) for n in range(x.rank)]))


def _wrapped(at: Body, index: Scalar, size: Size) -> Scalar:
    index = index.to(torch.int64)
    return (index < 0).where(index + at.take(size, torch.int64), index)


class _Selection:
    """What `x[indices]` selects, where None stands for a whole axis."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            raise UnsupportedError(
                "indexing with a mask selects a number of elements that depends on its values, "
                "which is not supported; use torch.where"
            )
        rank = max(index.rank for index in given.values())
        columns = zip(*((1,) * (rank - i.rank) + i.shape for i in given.values()), strict=True)
        self.points: Shape = tuple(next((n for n in sizes if n != 1), 1) for sizes in columns)
        self.indices = {axis: index.broadcast(self.points) for axis, index in given.items()}
        self.whole = [axis for axis in range(x.rank) if axis not in given]
        # The points take the place of adjacent indexed axes, and otherwise come first.
        self.first = min(given) if max(given) - min(given) < len(given) else 0
        self.shape = self.arrange([x.shape[axis] for axis in self.whole], self.points)

    def arrange(self, whole: Sequence[Any], points: Sequence[Any]) -> list[Any]:
        return [*whole[: self.first], *points, *whole[self.first :]]


@lowers("index _unsafe_index")
def _index(b: Builder, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    selection = _Selection(x, indices)
    first, rank = selection.first, len(selection.points)

    def element(at: Body) -> Scalar:
        where: dict[int, Scalar | int] = {
            axis: n if n < first else n + rank for n, axis in enumerate(selection.whole)
        }
        for axis, index in selection.indices.items():
            where[axis] = _wrapped(at, at.read(index, at.loops[first:]), x.shape[axis])
        return at.gather(x, [where[axis] for axis in range(x.rank)])

    return b.compute(b.result.shape, element)


def _hits(at: Body, index: Scalar, axis: int, size: Size) -> Scalar:
    inside = (index >= 0) & (index < at.take(size, torch.int64))
    at.require(inside.value, f"an index is out of range for dimension {axis}")
    return index.equals(at.position(axis))


@lowers("index_put _unsafe_index_put")
def _index_put(
    b: Builder, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    """linalg cannot write at a computed place, so each element looks through all the points."""
    mask = indices[-1]
    is_mask = mask is not None and mask.dtype == torch.bool and not any(indices[:-1])
    if mask and is_mask and not accumulate:
        trailing = x.rank - mask.rank - len(indices) + 1
        leading = values.shape[: max(values.rank - trailing, 0)]
        spread = b.reshape(mask, mask.shape + (1,) * trailing)
        if all(size == 1 for size in leading):
            return where(b, spread, b.reshape(values, values.shape[len(leading) :]), x)
        if len(indices) == len(leading) == 1:
            count = b.item(reduced(b, "add", torch.int64, range(mask.rank), mask))
            fits = count.equals(b.sizes.scalar(leading[0]))
            b.require(fits.value, "the mask must select as many elements as there are values")
            values = b.convert(values, x.dtype).broadcast((*leading, *x.shape[mask.rank :]))
            return _masked_scatter(b, x, spread, values)
    selection = _Selection(x, indices)
    values = b.reshape(values, values.shape[max(values.rank - len(selection.shape), 0) :])
    values = values.broadcast(selection.shape)

    def step(at: Body, old: Scalar) -> Scalar:
        points = at.loops[x.rank :]
        hits = [
            _hits(at, _wrapped(at, at.read(index, points), x.shape[axis]), axis, x.shape[axis])
            for axis, index in selection.indices.items()
        ]
        place = selection.arrange([at.loops[axis] for axis in selection.whole], points)
        new = at.read(values, place).to(x.dtype)
        return reduce(operator.and_, hits).where(old + new if accumulate else new, old)

    return b.fold(x, selection.points, step)


@lowers("masked_scatter")
def _masked_scatter(b: Builder, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = b.result.shape
    x, mask, source = (
        b.reshape(t, [math.prod(t.shape)])
        for t in (x.broadcast(shape), mask.broadcast(shape), source)
    )
    counts = scanned(b, "add", b.convert(mask, torch.int64), 0)
    source = b.pad(source, [1], [0], 0)  # What is read before the mask's first true element.

    def element(at: Body) -> Scalar:
        return at.read(mask).where(at.gather(source, [at.read(counts)]), at.read(x))

    return b.reshape(b.compute(x.shape, element), shape)


_KINDS = {"add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul"}
_KINDS |= {"amax": "max", "amin": "min"}


def scattered(
    b: Builder, x: Tensor, axis: int, index: Tensor, source: Operand, kind: str | None = None
) -> Tensor:
    """Combines each value with the element that it names, or without a `kind` replaces that."""
    part = x
    values = source if isinstance(source, Tensor) else b.full(index.shape, source, x.dtype)
    for n, size in enumerate(index.shape):
        values = b.slice(values, n, 0, size)
        part = part if n == axis else b.slice(part, n, 0, size)

    def step(at: Body, old: Scalar) -> Scalar:
        place = [at.loops[-1 if n == axis else n] for n in range(x.rank)]
        hit = _hits(at, at.read(index, place).to(torch.int64), axis, x.shape[axis])
        new = at.read(values, place)
        return hit.where(old.binary(kind, new) if kind else new, old)

    part = b.fold(part, [index.shape[axis]], step)
    return part if part.shape == x.shape else b.insert(part, x, (0,) * x.rank, (1,) * x.rank)


@lowers("scatter scatter_reduce")
def _scatter(
    b: Builder,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    if 0 in index.shape:
        return x
    x, index, source = (
        b.reshape(each, each.shape or (1,)) if isinstance(each, Tensor) else each
        for each in (x, index, source)
    )
    axis, kind = x.axis(dim), reduce and _KINDS[reduce]
    start = x if include_self or not kind else b.full(x.shape, identity_of(kind, x.dtype), x.dtype)
    totals = scattered(b, start, axis, index, source, kind)
    if include_self and reduce != "mean":
        return b.reshape(totals, b.result.shape)
    counts = scattered(b, b.full(x.shape, int(include_self), torch.int64), axis, index, 1, "add")

    def element(at: Body) -> Scalar:
        total, count = at.read(totals).widened(), at.read(counts)
        if reduce == "mean":
            divisor = count.maximum(1).to(total.dtype)
            total = total / divisor if total.is_float else floor_divide(total, divisor)
        return (count > 0).where(total.to(x.dtype), at.read(x))

    return b.reshape(b.compute(x.shape, element), b.result.shape)


@lowers("scatter_add")
def _scatter_add(b: Builder, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter(b, x, dim, index, source, "add")


@lowers("index_reduce")
def _index_reduce(
    b: Builder, x: Tensor, dim: int, index: Tensor, source: Tensor, *how: Any, **options: Any
) -> Tensor:
    index = index.along(x.axis(dim), source.shape or (1,))
    return _scatter(b, x, dim, index, source, *how, **options)
