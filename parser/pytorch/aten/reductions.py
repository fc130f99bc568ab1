"""Sums, extremes, moments and scans along axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from xdsl.ir import Block, Region

from layline.dialects import nn
from layline.parser.pytorch.aten.table import lowers
from layline.parser.pytorch.builder import Builder, Tensor
from layline.parser.pytorch.scalars import Number, Scalar, Writer, element_type, working_dtype
from layline.parser.pytorch.sizes import Size, plain

Dims = int | Sequence[int] | None


def axes_of(x: Tensor, dims: Dims) -> list[int]:
    """No dims stand for all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted({x.axis(dim) for dim in listed}) if x.rank else []


def identity_of(kind: str, dtype: torch.dtype) -> Number:
    if kind in ("add", "mul"):
        return int(kind == "mul")
    if dtype == torch.bool:
        return kind == "min"
    if dtype.is_floating_point:
        return math.inf if kind == "min" else -math.inf
    return torch.iinfo(dtype).max if kind == "min" else torch.iinfo(dtype).min


def reduced(
    b: Builder,
    kind: str,
    dtype: torch.dtype,
    axes: Sequence[int],
    *operands: Tensor,
    term: Callable[..., Scalar] = lambda x: x,
) -> Tensor:
    """Combines `term` of the operands' elements along `axes`, which keep a size of 1."""
    shape = operands[0].shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    views = [x.broadcast(shape).permuted([*kept, *axes]) for x in operands]
    total = b.fold(
        b.full([shape[axis] for axis in kept], identity_of(kind, dtype), dtype),
        [shape[axis] for axis in axes],
        lambda at, total: total.binary(kind, term(*map(at.read, views)).to(dtype)),
    )
    return b.reshape(total, [1 if axis in axes else size for axis, size in enumerate(shape)])


def _finished(b: Builder, x: Tensor) -> Tensor:
    return b.reshape(b.convert(x, b.result.dtype), b.result.shape)


def _reduction(kind: str, b: Builder, x: Tensor, dims: Dims = None, *_: Any, **__: Any) -> Tensor:
    dtype = b.result.dtype
    axes = axes_of(x, dims)
    return _finished(b, reduced(b, kind, working_dtype(dtype), axes, x, term=lambda x: x.to(dtype)))


lowers("sum prims.sum")(partial(_reduction, "add"))
lowers("prod prims.prod")(partial(_reduction, "mul"))
lowers("amax max.default prims.amax")(partial(_reduction, "max"))
lowers("amin min.default prims.amin")(partial(_reduction, "min"))


def _truth(kind: str, b: Builder, x: Tensor, dims: Dims = None, *_: Any) -> Tensor:
    return _finished(b, reduced(b, kind, torch.bool, [] if dims == [] else axes_of(x, dims), x))


lowers("any")(partial(_truth, "max"))
lowers("all")(partial(_truth, "min"))


def _divided(b: Builder, total: Tensor, count: Size) -> Tensor:
    return b.compute(total.shape, lambda at: at.read(total) / at.take(count, total.dtype))


def _count(x: Tensor, axes: Sequence[int]) -> Size:
    return plain(math.prod(x.shape[axis] for axis in axes))


def mean_of(b: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return _divided(b, reduced(b, "add", working_dtype(b.result.dtype), axes, x), _count(x, axes))


@lowers("mean")
def _mean(b: Builder, x: Tensor, dims: Dims = None, *_: Any, **__: Any) -> Tensor:
    return _finished(b, mean_of(b, x, axes_of(x, dims)))


@lowers("var_mean.correction")
def _var_mean(
    b: Builder, x: Tensor, dims: Dims, correction: Size | None = None, **_: Any
) -> list[Tensor]:
    axes = axes_of(x, dims)
    mean = mean_of(b, x, axes)

    def square(x: Scalar, mean: Scalar) -> Scalar:
        deviation = x.to(mean.dtype) - mean
        return deviation * deviation

    squares = reduced(b, "add", mean.dtype, axes, x, mean, term=square)
    freedom = _count(x, axes) - (1 if correction is None else correction)
    freedom = max(freedom, 0) if isinstance(freedom, Number) else freedom
    return [_finished(b, _divided(b, squares, freedom)), _finished(b, mean)]


@lowers("var.correction prims.var")
def _var(b: Builder, x: Tensor, dims: Dims, correction: Size | None = None, **_: Any) -> Tensor:
    return _var_mean(b, x, dims, correction)[0]


@lowers("cdist _cdist_forward")
def _distances(b: Builder, x: Tensor, y: Tensor, p: float = 2, *_: Any) -> Tensor:
    *batch, rows, columns = b.result.shape
    depth, dtype = x.shape[-1], working_dtype(x.dtype)
    x = b.reshape(x, [*x.shape[:-1], 1, depth]).broadcast([*batch, rows, columns, depth])
    y = b.reshape(y, [*y.shape[:-2], 1, columns, depth])

    def power(x: Scalar, exponent: float) -> Scalar:
        if exponent in (2, 0.5):
            return x * x if exponent == 2 else x.call("math.sqrt")
        return x if exponent == 1 else x.call("math.powf", exponent)

    def term(x: Scalar, y: Scalar) -> Scalar:
        gap = abs(x.to(dtype) - y.to(dtype))
        return gap.compare("ne", 0) if p == 0 else gap if p == math.inf else power(gap, p)

    total = reduced(b, "max" if p == math.inf else "add", dtype, [x.rank - 1], x, y, term=term)
    if 0 < p < math.inf:
        return _finished(b, b.compute(total.shape, lambda at: power(at.read(total), 1 / p)))
    return _finished(b, total)


def _extreme(kind: str, b: Builder, x: Tensor, dim: int | None, *_: Any) -> list[Tensor]:
    """The extreme, and the first place that holds it."""
    if dim is None or not x.rank:
        x, dim = b.reshape(x, [math.prod(x.shape)]), 0
    axis = x.axis(dim)
    extreme = reduced(b, kind, x.dtype, [axis], x)
    places = b.compute([x.shape[axis]], lambda at: at.position(0)).along(axis, x.shape)

    def place_if_found(value: Scalar, extreme: Scalar, place: Scalar) -> Scalar:
        found = value.equals(extreme) | value.is_nan()
        return found.where(place, identity_of("min", torch.int64))

    first = reduced(b, "min", torch.int64, [axis], x, extreme, places, term=place_if_found)
    return [b.reshape(result, b.result.shape) for result in (extreme, first)]


for _kind in ("max", "min"):
    lowers(f"{_kind}.dim")(partial(_extreme, _kind))
    lowers(f"arg{_kind}")(lambda *arguments, kind=_kind: _extreme(kind, *arguments)[1])


def scanned(b: Builder, kind: str, x: Tensor, axis: int) -> Tensor:
    body = Writer(Block(arg_types=[element_type(x.dtype)] * 2), b.location, b)
    total, term = (Scalar(body, argument, x.dtype) for argument in body.block.args)
    body.add(nn.YieldOp(total.binary(kind, term).value))
    return b.define(nn.ScanOp(b.stored(x).value, axis, Region(body.block)), x.shape, x.dtype)


def _scan(kind: str, b: Builder, x: Tensor, dim: int, **_: Any) -> Tensor:
    dtype = b.result.dtype
    # As in PyTorch, a float32 total is kept in float64, since a long one would drift.
    total = torch.float64 if dtype == torch.float32 else working_dtype(dtype)
    x = b.convert(b.convert(x, dtype), total)
    return _finished(b, scanned(b, kind, x, x.axis(dim)) if x.rank else x)


lowers("cumsum")(partial(_scan, "add"))
lowers("cumprod")(partial(_scan, "mul"))


@lowers("_assert_async")
def _assert(b: Builder, condition: Tensor, message: str = "an assertion failed") -> None:
    b.require(b.item(condition).to(torch.bool).value, message)
