"""Ops that move elements without computing. Result shapes come from PyTorch."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import sympy
from torch.utils._sympy.functions import Max, Min
from xdsl.dialects import tensor
from xdsl.dialects.builtin import IntegerAttr, i64

from layline.parser.pytorch.aten.indexing import flipped
from layline.parser.pytorch.aten.table import lowers
from layline.parser.pytorch.builder import Builder, Tensor, tensor_type
from layline.parser.pytorch.scalars import element_type
from layline.parser.pytorch.sizes import Shape, Size, is_static, plain

# Their annotations refuse integers and each other's results, though both work.
_max: Any = Max
_min: Any = Min


@lowers("alias clone contiguous detach lift_fresh lift_fresh_copy resolve_conj resolve_neg")
@lowers("alias_copy detach_copy positive prims.clone prims.view_of")
def _identity(b: Builder, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x


@lowers("view.default view_copy.default _unsafe_view reshape view_as reshape_as _reshape_alias")
@lowers("flatten unflatten ravel squeeze squeeze_copy unsqueeze unsqueeze_copy")
@lowers("prims.reshape prims.collapse_view prims.split_dim prims.squeeze")
def _reshape(b: Builder, x: Tensor, *_: Any) -> Tensor:
    return b.reshape(x, b.result.shape)


@lowers("expand expand_as expand_copy broadcast_to")
def _expand(b: Builder, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.broadcast(b.result.shape)


@lowers("prims.broadcast_in_dim")
def _broadcast_in_dim(b: Builder, x: Tensor, _: Any, places: Sequence[int]) -> Tensor:
    return x.moved(b.result.shape, {n: at for n, at in enumerate(places) if x.shape[n] != 1})


@lowers("permute permute_copy prims.transpose")
def _permute(b: Builder, x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permuted([x.axis(dim) for dim in order])


@lowers("transpose transpose_copy swapaxes swapdims")
def _transpose(b: Builder, x: Tensor, first: int, second: int) -> Tensor:
    swap = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.permuted([swap.get(axis, axis) for axis in range(x.rank)])


@lowers("t t_copy numpy_T")
def _reverse_axes(b: Builder, x: Tensor) -> Tensor:
    return x.permuted(range(x.rank)[::-1])


def _from_front(index: Size, size: Size) -> Size:
    """Python's meaning of a negative index."""
    if isinstance(index, int):
        return plain(index + size) if index < 0 else index
    return index if index.is_nonnegative else plain(index - size * _max(-1, _min(index, 0)))


def _start(start: Size | None, size: Size) -> Size:
    """Where a slice starts, which is within the axis."""
    if start is None or start == 0:
        return 0
    front = sympy.sympify(_from_front(start, size))
    if isinstance(start, int):
        return plain(_max(front, 0) if start < 0 else _min(front, size))
    return plain(_min(_max(front, 0), size))


@lowers("slice slice_copy")
def _slice(b: Builder, x: Tensor, dim: int, start: Size | None, _: Any, step: Size) -> Tensor:
    axis = x.axis(dim)
    return b.slice(x, axis, _start(start, x.shape[axis]), b.result.shape[axis], step)


@lowers("narrow.default")
def _narrow(b: Builder, x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    return b.slice(x, x.axis(dim), _from_front(start, x.shape[dim]), length)


@lowers("select select_copy")
def _select(b: Builder, x: Tensor, dim: int, index: Size) -> Tensor:
    axis, size = x.axis(dim), x.shape[dim]
    index = _from_front(index, size)
    if not is_static(index, size):
        inside = sympy.And(sympy.Ge(index, 0), sympy.Lt(index, size))
        b.sizes.require(inside, f"the index is out of range for dimension {axis}")
    return b.reshape(b.slice(x, axis, index, 1), x.shape[:axis] + x.shape[axis + 1 :])


@lowers("unbind unbind_copy")
def _unbind(b: Builder, x: Tensor, dim: int) -> list[Tensor]:
    return [_select(b, x, dim, index) for index in range(len(b.results))]


@lowers("split split_with_sizes chunk split_copy split_with_sizes_copy")
@lowers("unsafe_split unsafe_chunk unsafe_split_with_sizes")
def _split(b: Builder, x: Tensor, _: Any, dim: int) -> list[Tensor]:
    sizes = [result.shape[dim] for result in b.results]
    starts = accumulate(sizes, initial=0)
    return [b.slice(x, x.axis(dim), plain(at), n) for at, n in zip(starts, sizes, strict=False)]


def _along(x: Tensor, axis: int, there: Size, elsewhere: Size) -> tuple[Size, ...]:
    return tuple(there if n == axis else elsewhere for n in range(x.rank))


@lowers("slice_scatter")
def _slice_scatter(
    b: Builder, x: Tensor, part: Tensor, dim: int, start: Size | None, _: Any, step: Size
) -> Tensor:
    axis, part = x.axis(dim), b.convert(part, x.dtype)
    if part.shape == x.shape:
        return part
    starts = _along(x, axis, _start(start, x.shape[axis]), 0)
    return b.insert(part, x, starts, _along(x, axis, step, 1))


@lowers("select_scatter")
def _select_scatter(b: Builder, x: Tensor, part: Tensor, dim: int, index: Size) -> Tensor:
    axis = x.axis(dim)
    part = b.reshape(b.convert(part, x.dtype), (*part.shape[:axis], 1, *part.shape[axis:]))
    starts = _along(x, axis, _from_front(index, x.shape[axis]), 0)
    return b.insert(part, x, starts, (1,) * x.rank)


@lowers("cat concat concatenate prims.cat")
def _cat(b: Builder, parts: Sequence[Tensor], dim: int) -> Tensor:
    return joined(b, parts, dim % len(b.result.shape), b.result.shape)


def joined(b: Builder, parts: Sequence[Tensor], axis: int, shape: Shape) -> Tensor:
    dtype = b.result.dtype
    # PyTorch skips an empty vector whatever the rank of the others.
    parts = [b.convert(x, dtype) for x in parts if x.rank == len(shape) and x.shape[axis] != 0]
    if len(parts) < 2:
        return parts[0] if parts else b.full(shape, 0, dtype)
    op = tensor.ConcatOp.build(
        operands=[[b.stored(part).value for part in parts]],
        result_types=[tensor_type(shape, element_type(dtype))],
        properties={"dim": IntegerAttr(axis, i64)},
    )
    return b.define(op, shape, dtype)


@lowers("stack")
def _stack(b: Builder, parts: Sequence[Tensor], dim: int) -> Tensor:
    shape = list(b.result.shape)
    shape[dim] = 1
    return _cat(b, [b.reshape(part, shape) for part in parts], dim)


@lowers("repeat")
def _repeat(b: Builder, x: Tensor, counts: Sequence[Size]) -> Tensor:
    sizes = (1,) * (len(counts) - x.rank) + x.shape
    spaced = b.reshape(x, [n for size in sizes for n in (1, size)])
    tiled = spaced.broadcast([n for pair in zip(counts, sizes, strict=True) for n in pair])
    return b.reshape(tiled, b.result.shape)


@lowers("constant_pad_nd")
def _constant_pad(b: Builder, x: Tensor, amounts: Sequence[Size], value: Size) -> Tensor:
    return b.pad(x, amounts[::2][::-1], amounts[1::2][::-1], value)


@lowers("pad")
def _pad(b: Builder, x: Tensor, amounts: Sequence[Size], mode: str, value: Size | None) -> Tensor:
    if mode == "constant":
        return _constant_pad(b, x, amounts, value or 0)
    if not is_static(*amounts) or min(amounts) < 0:
        return NotImplemented
    for axis, low, high in zip(reversed(range(x.rank)), amounts[::2], amounts[1::2], strict=False):
        before, after = _borders(b, x, axis, low, high, mode)
        shape = _resized(x, axis, x.shape[axis] + low + high)
        x = joined(b, (before, x, after), axis, shape)
    return x


def _resized(x: Tensor, axis: int, size: Size) -> Shape:
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def _borders(b: Builder, x: Tensor, axis: int, low: int, high: int, mode: str) -> list[Tensor]:
    """As slices, so that the inside is a plain copy. PyTorch's decomposition gathers all of it."""
    size = x.shape[axis]
    if mode == "circular":
        return [b.slice(x, axis, size - low, low), b.slice(x, axis, 0, high)]
    if mode == "reflect":
        parts = b.slice(x, axis, 1, low), b.slice(x, axis, size - 1 - high, high)
        return [flipped(b, part, [axis]) for part in parts]
    edges = (0, low), (size - 1, high)
    return [b.slice(x, axis, at, 1).broadcast(_resized(x, axis, n)) for at, n in edges]


@lowers("unfold unfold_copy")
def _unfold(b: Builder, x: Tensor, dim: int, _: int, step: int) -> Tensor:
    def element(at: Any) -> Any:
        indices = at.loops[: x.rank]
        indices[dim] = indices[dim] * step + at.loops[-1]
        return at.read(x, indices)

    return b.compute(b.result.shape, element) if x.rank else b.reshape(x, b.result.shape)
