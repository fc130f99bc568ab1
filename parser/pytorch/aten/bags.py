"""Bags of embeddings: the sum, mean or maximum of each run of looked-up rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._sympy.functions import FloorDiv

from layline.parser.pytorch.aten.reductions import identity_of
from layline.parser.pytorch.aten.table import lowers
from layline.parser.pytorch.builder import Body, Builder, Tensor
from layline.parser.pytorch.scalars import Scalar, working_dtype
from layline.parser.pytorch.sizes import Size, plain

_SUM, _MEAN, _MAX = range(3)
_BLOCK = 32

_Term = Callable[[Body, Callable[[Tensor], Scalar]], Scalar]
"""What one entry adds to the column that loop 1 counts, given a reader of the entry's elements."""


class _EqualBags:
    def __init__(self, b: Builder, count: Size, length: Size) -> None:
        self._b, self._shape = b, (count, length)

    def combined(self, kind: str, dtype: torch.dtype, width: Size, term: _Term) -> Tensor:
        b, (count, length) = self._b, self._shape

        def step(at: Body, total: Scalar) -> Scalar:
            def read(entries: Tensor) -> Scalar:
                source = b.reshaped.get(entries, entries)
                return at.read(b.reshape(source, self._shape), at.loops[::2])

            return total.binary(kind, term(at, read))

        return b.fold(b.full((count, width), identity_of(kind, dtype), dtype), [length], step)


class _OffsetBags:
    """A loop's extent cannot come from data. So that no bag has to look at every entry, each
    takes the totals of the blocks that lie within it, and then the entries at its two ends."""

    def __init__(self, b: Builder, offsets: Tensor, count: Size, entries: Size) -> None:
        self._b, self._count, self._entries = b, count, entries
        bounds = b.pad(b.convert(offsets, torch.int64), [0], [1], entries)

        def checked_end(at: Body) -> Scalar:
            start, end = (at.read(b.slice(bounds, 0, first, count)) for first in (0, 1))
            is_valid = (start <= end) & (end <= at.take(entries, torch.int64))
            is_valid &= start.equals(0) | (at.position(0) > 0)
            at.require(is_valid.value, "a bag's offsets must rise from 0 to at most the length")
            return end

        self._starts, self._ends = b.slice(bounds, 0, 0, count), b.compute([count], checked_end)

    def combined(self, kind: str, dtype: torch.dtype, width: Size, term: _Term) -> Tensor:
        b, identity = self._b, identity_of(kind, dtype)
        block_count = plain(FloorDiv(self._entries, _BLOCK))

        def add_to_block(at: Body, total: Scalar) -> Scalar:
            place = at.position(0) * _BLOCK + at.position(2)
            return total.binary(kind, term(at, lambda entries: at.gather(entries, [place])))

        def add_block(at: Body, total: Scalar) -> Scalar:
            first = at.position(2) * _BLOCK
            inside = (first >= at.read(self._starts)) & (first + _BLOCK <= at.read(self._ends))
            return inside.where(total.binary(kind, at.read(blocks, at.loops[:0:-1])), total)

        def add_loose_entry(at: Body, total: Scalar) -> Scalar:
            start, end = at.read(self._starts), at.read(self._ends)
            first_block = (start + (_BLOCK - 1)) / _BLOCK
            skipped = (end / _BLOCK - first_block).maximum(0) * _BLOCK
            place = start + at.position(2)
            place = (place < first_block * _BLOCK).where(place, place + skipped)
            inside = place < end

            def read(entries: Tensor) -> Scalar:
                # An entry in front, which reads row 0, serves even if there are no others.
                padded = b.shared(("entries", entries), lambda: b.pad(entries, [1], [0], 0))
                return at.gather(padded, [inside.where(place + 1, 0)])

            return inside.where(total.binary(kind, term(at, read)), total)

        totals = b.full((self._count, width), identity, dtype)
        if block_count != 0:
            blocks = b.fold(b.full((block_count, width), identity, dtype), [_BLOCK], add_to_block)
            totals = b.fold(totals, [block_count], add_block)
        return b.fold(totals, [2 * _BLOCK - 2], add_loose_entry)


def _divides_into(entries: Size, count: Size, length: Size) -> bool:
    """With a dynamic length, PyTorch leaves the count as a division that rounds up."""
    whole = plain(FloorDiv(entries, length))
    return whole * length == entries and count in (whole, FloorDiv(entries + length - 1, length))


@lowers("embedding_bag _embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    b: Builder,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    _scale_gradients: Any,
    mode: int,
    _sparse: Any,
    scales: Tensor | None,
    _has_last_offset: bool,
    ignored: int | None = None,
) -> list[Tensor | None]:
    (count, width), dtype = b.result.shape, working_dtype(table.dtype)
    kind, (entries,) = "max" if mode == _MAX else "add", ids.shape
    start, length = b.progressions.get(offsets, (None, 0))
    if start == 0 and length != 0 and _divides_into(entries, count, length):
        bags = _EqualBags(b, count, length)
    else:
        bags = _OffsetBags(b, offsets, count, entries)

    def is_counted(read: Callable[[Tensor], Scalar]) -> Scalar:
        return read(ids).compare("ne", -1 if ignored is None else ignored)

    def element(at: Body, read: Callable[[Tensor], Scalar]) -> Scalar:
        value = at.gather(table, [read(ids), 1]).to(dtype)
        value = value * read(scales).to(dtype) if scales else value
        if ignored in (None, -1):
            return value
        return is_counted(read).where(value, identity_of(kind, dtype))

    totals = bags.combined(kind, dtype, width, element)
    if mode != _SUM:
        counts = bags.combined("add", dtype, 1, lambda _, read: is_counted(read).to(dtype))

        def finish(total: Scalar, count: Scalar) -> Scalar:
            return (count > 0).where(total / count if mode == _MEAN else total, 0)

        totals = b.map(finish, dtype, totals, counts)
    return [b.convert(totals, table.dtype), None, None, None]
