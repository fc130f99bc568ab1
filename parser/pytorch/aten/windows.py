"""Convolution and pooling, in any number of spatial dimensions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._sympy.functions import FloorDiv, Max
from xdsl.ir.affine import AffineExpr

from layline.parser.pytorch.aten.indexing import flipped
from layline.parser.pytorch.aten.products import contract
from layline.parser.pytorch.aten.reductions import identity_of, mean_of
from layline.parser.pytorch.aten.table import lowers
from layline.parser.pytorch.builder import Body, Builder, Indices, Tensor, loops
from layline.parser.pytorch.scalars import Scalar, working_dtype
from layline.parser.pytorch.sizes import Size, is_static, plain

Ints = Sequence[int]


class _Window(NamedTuple):
    sizes: Sequence[Size]
    strides: Ints
    dilations: Ints

    @staticmethod
    def of(rank: int, sizes: Sequence[Size], strides: Ints, dilations: Ints) -> _Window:
        return _Window(*(_each(entries, rank) for entries in (sizes, strides or sizes, dilations)))

    @property
    def reaches(self) -> list[Size]:
        """How far the last element of a window lies from its first."""
        return [(n - 1) * step for n, step in zip(self.sizes, self.dilations, strict=True)]

    def indices(self, places: Indices, offsets: Indices) -> list[AffineExpr]:
        steps = zip(places, self.strides, offsets, self.dilations, strict=True)
        return [place * stride + offset * dilation for place, stride, offset, dilation in steps]


def _each(entries: Sequence[Size], rank: int) -> list[Size]:
    """One entry stands for every dimension."""
    return list(entries) * (rank // len(entries))


def _convolve(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: _Window,
    groups: int,
    places: Sequence[Size],
) -> Tensor:
    """`x` is padded already, and may lack the batch axis. `places` are the spatial sizes."""
    rank = len(window.sizes)
    *batch, channels = x.shape[:-rank]
    filters, depth = weight.shape[:2]
    is_depthwise = groups == filters and depth == 1
    split = [filters] if groups == 1 or is_depthwise else [groups, filters // groups]
    if len(split) == 2:
        x = b.reshape(x, [*batch, groups, channels // groups, *x.shape[-rank:]])
        weight = b.reshape(weight, [*split, *weight.shape[1:]])
    elif is_depthwise:
        weight = b.reshape(weight, [filters, *window.sizes])
    shape = (*batch, *split, *places)
    summed = [*([] if is_depthwise else [depth]), *window.sizes]
    counters = loops(len(shape) + len(summed))
    outer, inner = counters[: len(shape)], counters[len(shape) :]
    filter_loops = outer[len(batch) : -rank]
    channel = filter_loops if is_depthwise else [*filter_loops[:-1], inner[0]]
    read = [*outer[: len(batch)], *channel, *window.indices(outer[-rank:], inner[-rank:])]
    bias = bias and b.reshape(bias, [*split, *[1] * rank])
    total = contract(b, shape, summed, (x, read), (weight, [*filter_loops, *inner]), bias)
    return b.reshape(b.convert(total, b.result.dtype), [*batch, filters, *places])


@lowers("conv1d conv2d conv3d")
def _convolution(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Ints,
    padding: Sequence[Size] | str,
    dilations: Ints,
    groups: int,
) -> Tensor:
    rank = weight.rank - 2
    window = _Window.of(rank, weight.shape[2:], strides, dilations)
    if padding == "same":
        low = [reach // 2 for reach in window.reaches]
        high = [reach - reach // 2 for reach in window.reaches]
    else:
        low = high = _each([0] if isinstance(padding, str) else padding, rank)
    return _convolve(
        b, b.pad(x, low, high, 0), weight, bias, window, groups, b.result.shape[-rank:]
    )


@lowers("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed_convolution(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Ints,
    padding: Ints,
    extra: Ints,
    groups: int,
    dilations: Ints,
) -> Tensor:
    """The outputs at each offset within a stride are an ordinary convolution with every
    stride-th tap. These are computed as further channels, and then interleaved."""
    rank, shape = weight.rank - 2, b.result.shape
    channels, filters, *sizes = weight.shape
    window, padding = _Window.of(rank, sizes, strides, dilations), _each(padding, rank)
    strides, spans = window.strides, [reach + 1 for reach in window.reaches]
    taps = [-(-span // stride) for span, stride in zip(spans, strides, strict=True)]
    if spans != sizes:
        spread = b.full([channels, filters, *spans], 0, weight.dtype)
        weight = b.insert(weight, spread, (0,) * weight.rank, (1, 1, *window.dilations))
    unused = [n * stride - span for n, stride, span in zip(taps, strides, spans, strict=True)]
    weight = b.pad(weight, [0] * rank, unused, 0)
    weight = b.reshape(weight, [groups, channels // groups, filters, *_paired(taps, strides)])
    tap_axes = range(3, weight.rank, 2)
    order = [0, 2, *(axis + 1 for axis in tap_axes), 1, *tap_axes]
    phases = math.prod(strides)
    weight = flipped(b, weight, tap_axes).permuted(order)
    weight = b.reshape(weight, [groups * filters * phases, channels // groups, *taps])
    if bias:
        bias = b.reshape(bias.along(0, [groups * filters, phases]), [weight.shape[0]])

    low, high, places = [], [], []
    for n, more in enumerate(_each(extra, rank)):
        low.append(taps[n] - 1 - padding[n] // strides[n])
        high.append((spans[n] - 1 - padding[n] + more) // strides[n])
        places.append(plain(x.shape[n - rank] + low[n] + high[n] - taps[n] + 1))
    window, lead = _Window.of(rank, taps, [1], [1]), shape[:-rank]
    y = _convolve(b, b.pad(x, low, high, 0), weight, bias, window, groups, places)
    y = b.reshape(y, [*lead, *strides, *places])
    phase_axes = range(len(lead), len(shape))
    y = y.permuted([*range(len(lead)), *_paired([n + rank for n in phase_axes], phase_axes)])
    y = b.reshape(y, [*lead, *(n * stride for n, stride in zip(places, strides, strict=True))])
    for axis, amount, stride in zip(phase_axes, padding, strides, strict=True):
        y = b.slice(y, axis, amount % stride, shape[axis])
    return y


def _paired(firsts: Sequence[Size], seconds: Sequence[Size]) -> list[Size]:
    return [n for pair in zip(firsts, seconds, strict=True) for n in pair]


@lowers("convolution _convolution")
def _any_convolution(b: Builder, *arguments: Any) -> Tensor:
    x, weight, bias, strides, padding, dilations, transposed, extra, groups = arguments[:9]
    if transposed:
        return _transposed_convolution(
            b, x, weight, bias, strides, padding, extra, groups, dilations
        )
    return _convolution(b, x, weight, bias, strides, padding, dilations, groups)


def _pool(
    b: Builder, kind: str, x: Tensor, window: _Window, padding: Ints, ceil_mode: bool
) -> Tensor:
    """Combines each window in the working type. The result has the leading axes of `x`."""
    rank, dtype = len(window.sizes), working_dtype(x.dtype)
    places, high = b.result.shape[-rank:], list(padding)
    if ceil_mode and is_static(*window.sizes, *x.shape[-rank:]):
        # Models ask for a global pool with a huge window, which need not be padded for.
        rooms = zip(x.shape[-rank:], padding, window.dilations, strict=True)
        longest = [-(-(size + 2 * amount) // step) for size, amount, step in rooms]
        window = window._replace(sizes=list(map(min, window.sizes, longest, strict=True)))
    for n in range(rank if ceil_mode else 0):  # The last window may hang over the padding.
        end = (places[n] - 1) * window.strides[n] + window.reaches[n] + 1
        high[n] = plain(Max(padding[n], end - padding[n] - x.shape[n - rank]))
    padded = b.pad(x, padding, high, identity_of(kind, x.dtype))

    def step(at: Body, total: Scalar) -> Scalar:
        outer, offsets = at.loops[:-rank], at.loops[-rank:]
        indices = [*outer[:-rank], *window.indices(outer[-rank:], offsets)]
        return total.binary(kind, at.read(padded, indices).to(dtype))

    start = b.full(x.shape[:-rank] + places, identity_of(kind, dtype), dtype)
    return b.fold(start, window.sizes, step)


def _max_pool(
    rank: int,
    b: Builder,
    x: Tensor,
    sizes: Ints,
    strides: Ints,
    padding: Ints,
    dilations: Ints,
    ceil_mode: bool,
) -> Tensor:
    window = _Window.of(rank, sizes, strides, dilations)
    return b.convert(_pool(b, "max", x, window, _each(padding, rank), ceil_mode), x.dtype)


def _average_pool(
    rank: int,
    b: Builder,
    x: Tensor,
    sizes: Ints,
    strides: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Tensor:
    window, padding = _Window.of(rank, sizes, strides, [1]), _each(padding, rank)
    total = _pool(b, "add", x, window, padding, ceil_mode)
    count: Any = divisor or math.prod(window.sizes)
    if not divisor and (ceil_mode or (any(padding) and not count_padding)):
        counted = [n if count_padding else 0 for n in padding]
        extents = [size + 2 * n for size, n in zip(x.shape[-rank:], counted, strict=True)]
        uncounted = [n - m for n, m in zip(padding, counted, strict=True)]
        count = _pool(b, "add", b.full(extents, 1, total.dtype), window, uncounted, ceil_mode)
    return b.map(Scalar.__truediv__, total.dtype, total, count)


def _adaptive_average_pool(rank: int, b: Builder, x: Tensor, _: Any) -> Tensor:
    shape, dtype = b.result
    if all(size == 1 for size in shape[-rank:]):
        return b.convert(mean_of(b, x, range(x.rank)[-rank:]), dtype)
    pairs = list(zip(x.shape[-rank:], shape[-rank:], strict=True))
    if all(is_static(old, new) and old % new == 0 for old, new in pairs):
        return _average_pool(rank, b, x, [old // new for old, new in pairs], [], [0], False, True)
    for axis in range(x.rank)[-rank:]:
        x = _uneven_pool(b, "add", x, axis, shape[axis])
    return b.convert(x, dtype)


def _adaptive_max_pool(rank: int, b: Builder, x: Tensor, _: Any) -> list[Tensor | None]:
    shape, dtype = b.result
    for axis in range(x.rank)[-rank:]:
        x = _uneven_pool(b, "max", x, axis, shape[axis])
    return [b.convert(x, dtype), None]


def _uneven_pool(b: Builder, kind: str, x: Tensor, axis: int, count: Size) -> Tensor:
    """Pools `count` windows of an axis, which may overlap and differ in size. "add" averages."""
    dtype, size = working_dtype(x.dtype), x.shape[axis]

    def step(at: Body, total: Scalar) -> Scalar:
        place, old, new = at.position(axis), at.take(size, torch.int64), at.take(count, torch.int64)
        start, end = place * old / new, ((place + 1) * old + new - 1) / new
        index = start + at.position(x.rank)
        where = [index.minimum(old - 1) if n == axis else n for n in range(x.rank)]
        term = at.gather(x, where).to(dtype)
        if kind == "add":
            term /= (end - start).to(dtype)
        return (index < end).where(total.binary(kind, term), total)

    shape = [count if n == axis else extent for n, extent in enumerate(x.shape)]
    initial = b.full(shape, identity_of(kind, dtype), dtype)
    return b.fold(initial, [plain(FloorDiv(size, count)) + 2], step)


for _rank in (1, 2, 3):
    lowers(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    lowers(f"max_pool{_rank}d_with_indices")(
        lambda *arguments, rank=_rank: [_max_pool(rank, *arguments), None]
    )
    lowers(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))
    lowers(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    lowers(f"adaptive_avg_pool{_rank}d _adaptive_avg_pool{_rank}d")(
        partial(_adaptive_average_pool, _rank)
    )
