"""Reads and writes at indices that tensors hold. Every index is checked when the model runs."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from layline.parser.pytorch.aten.pointwise import where
from layline.parser.pytorch.aten.reductions import scanned
from layline.parser.pytorch.aten.table import lowers
from layline.parser.pytorch.builder import Body, Builder, Operand, Tensor
from layline.parser.pytorch.scalars import Scalar, UnsupportedError
from layline.parser.pytorch.sizes import Shape, Size


@lowers("embedding")
def _embedding(b: Builder, table: Tensor, ids: Tensor, *_: Any) -> Tensor:
    return b.compute(b.result.shape, lambda at: at.gather(table, [at.read(ids), ids.rank]))


def _replacing(axis: int, index: Scalar, rank: int) -> list[Scalar | int]:
    return [index if loop == axis else loop for loop in range(rank)]


@lowers("gather")
def _gather(b: Builder, x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    axis = x.axis(dim)
    return b.compute(index.shape, lambda at: at.gather(x, _replacing(axis, at.read(index), x.rank)))


@lowers("index_select")
def _index_select(b: Builder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _gather(b, x, dim, index.along(x.axis(dim), b.result.shape))


@lowers("diagonal diagonal_copy")
def _diagonal(b: Builder, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    shifts = {x.axis(first): max(-offset, 0), x.axis(second): max(offset, 0)}

    def element(at: Body) -> Scalar:
        others, step = iter(range(x.rank)), at.position(x.rank - 2)
        return at.gather(
            x, [step + shifts[n] if n in shifts else next(others) for n in range(x.rank)]
        )

    return b.compute(b.result.shape, element)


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
    if mask and is_mask and not accumulate and all(size == 1 for size in values.shape):
        trailing = (1,) * (x.rank - mask.rank - len(indices) + 1)
        return where(b, b.reshape(mask, mask.shape + trailing), b.reshape(values, ()), x)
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


_COMBINATIONS: dict[str | None, Callable[[Scalar, Scalar], Scalar]] = {
    None: lambda _, new: new,
    "add": operator.add,
    "sum": operator.add,
    "multiply": operator.mul,
    "prod": operator.mul,
    "amax": Scalar.maximum,
    "amin": Scalar.minimum,
}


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
    if reduce not in _COMBINATIONS or not include_self or not x.rank:
        return NotImplemented
    axis, part = x.axis(dim), x
    values = source if isinstance(source, Tensor) else b.full(index.shape, source, x.dtype)
    for n, size in enumerate(index.shape):
        values = b.slice(values, n, 0, size)
        part = part if n == axis else b.slice(part, n, 0, size)

    def step(at: Body, old: Scalar) -> Scalar:
        place = [at.loops[-1 if n == axis else n] for n in range(x.rank)]
        hit = _hits(at, at.read(index, place).to(torch.int64), axis, x.shape[axis])
        return hit.where(_COMBINATIONS[reduce](old, at.read(values, place)), old)

    part = b.fold(part, [index.shape[axis]], step)
    return part if part.shape == x.shape else b.insert(part, x, (0,) * x.rank, (1,) * x.rank)


@lowers("scatter_add")
def _scatter_add(b: Builder, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter(b, x, dim, index, source, "add")
