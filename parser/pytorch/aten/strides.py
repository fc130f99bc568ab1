"""Reads and writes by strides through the memory that PyTorch would give a tensor."""

import math
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import Max

from layline.parser.pytorch.aten.indexing import scattered
from layline.parser.pytorch.aten.table import lowers
from layline.parser.pytorch.builder import Body, Builder, Tensor
from layline.parser.pytorch.scalars import Scalar, UnsupportedError
from layline.parser.pytorch.sizes import Shape, Size, plain


class _Memory:
    """That of the current op's first operand."""

    def __init__(self, b: Builder, x: Tensor, strides: Shape, offset: Size | None) -> None:
        (fake, *_), _ = b.fakes()
        self.order = _memory_order(b, x, fake)
        self.elements = b.reshape(x.permuted(self.order), [math.prod(x.shape)])
        self._start = 0 if offset is None else plain(offset - b.sizes.of(fake.storage_offset()))
        self._strides = strides

    def place(self, at: Body) -> Scalar:
        start, *strides = (at.take(n, torch.int64) for n in (self._start, *self._strides))
        return sum((at.position(loop) * stride for loop, stride in enumerate(strides)), start)


def _memory_order(b: Builder, x: Tensor, fake: torch.Tensor) -> list[int]:
    """The axes, outermost first, of a tensor that PyTorch stores without gaps."""
    # A stride guards against sizes of 0, at which it does not matter.
    strides = [
        sympy.sympify(b.sizes.of(stride)).replace(Max, lambda *xs: Max(*set(xs) - {1}))
        for stride in fake.stride()
    ]
    order, volume = [axis for axis, size in enumerate(x.shape) if size == 1], 1
    while len(order) < x.rank:
        fitting = (n for n in range(x.rank) if sympy.expand(strides[n] - volume) == 0)
        if (axis := next((n for n in fitting if n not in order), None)) is None:
            raise UnsupportedError("its operand has gaps or overlaps; make that contiguous")
        order, volume = [axis, *order], volume * x.shape[axis]
    return order


@lowers("as_strided as_strided_copy prims.as_strided")
def _as_strided(b: Builder, x: Tensor, _: Any, strides: Shape, offset: Size | None) -> Tensor:
    memory = _Memory(b, x, strides, offset)
    return b.compute(b.result.shape, lambda at: at.gather(memory.elements, [memory.place(at)]))


@lowers("as_strided_scatter")
def _as_strided_scatter(
    b: Builder, x: Tensor, part: Tensor, _: Any, strides: Shape, offset: Size | None
) -> Tensor:
    memory, count = _Memory(b, x, strides, offset), [math.prod(part.shape)]
    places, values = b.compute(part.shape, memory.place), b.convert(part, x.dtype)
    written = scattered(b, memory.elements, 0, b.reshape(places, count), b.reshape(values, count))
    stored = b.reshape(written, [x.shape[axis] for axis in memory.order])
    return stored.permuted([memory.order.index(axis) for axis in range(x.rank)])
