"""Attention with the keys across the lanes, for too few queries to fill a vector, as in decoding.

Memory is then the limit, so the queries that share keys and values read them together, once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf

from xdsl.dialects.builtin import f32

from layline.targets.cpu.kernels.attention_tiles import Block, Tile, Tiles
from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.microkernel import (
    CACHE_LINE,
    Microkernel,
    Prefetch,
    Source,
    Steps,
    column_masks,
    source_at,
    stride_of,
)
from layline.targets.cpu.kernels.scope import Lanes, Scope
from layline.targets.cpu.llvm import vector_math
from layline.targets.cpu.llvm.builder import Builder, Index
from layline.targets.cpu.llvm.types import I8, Value, bytes_of, constant
from layline.targets.cpu.plans.attention import Attention

_KEYS_AHEAD = 48  # How far prefetching runs ahead.


class FewQueries(Tiles):
    def __init__(self, frame: Frame, attention: Attention, block: int) -> None:
        rows, self.vectors = attention.few_tile()
        block += -block % attention.lanes
        super().__init__(frame, attention, rows, None, block)
        self.units = self.size(*attention.rows)
        columns = attention.most([attention.column])
        self.stride = columns + -columns % (self.vectors * self.lanes)
        self.weights = self.b.scratch(f32, rows * block)
        self.totals = self.b.scratch(f32, rows * self.stride)

    def unit(self, tile: Tile, number: Index) -> Scope:
        point = self.frame.point(self.formula, self.attention.rows, self.b.add(tile.first, number))
        return tile.scope.inside(point)

    def clear(self, number: Index) -> None:
        b = self.b
        with b.loop(0, self.columns, self.lanes) as column:
            at = b.add(b.mul(number, self.stride), column.index)
            b.write(self.totals, at, f32, constant(0.0, f32, self.lanes))

    def attend(self, tile: Tile, block: Block) -> None:
        b = self.b
        with b.loop(0, block.count, self.lanes) as keys, b.loop(0, tile.count) as row:
            first, left = b.add(block.first, keys.index), b.sub(block.count, keys.index)
            ahead = self._share_of_prefetch(tile, first, row.index)
            scores = self._score(self.unit(tile, row.index), first, left, ahead)
            b.write(self.weights, b.add(b.mul(row.index, self.block), keys.index), f32, scores)
        with b.loop(0, tile.count) as row:
            self._weigh(self.unit(tile, row.index), row.index, block)
        self._accumulate(tile, block)

    def store(self, scope: Scope, number: Index, scale: Value) -> None:
        b, column = self.b, self.attention.column
        totals = b.address(self.totals, b.mul(number, self.stride), f32)

        def body(inner: Scope, _: list[Value]) -> None:
            assert inner.lanes is not None
            sums = b.read(totals, inner.counters[column], f32, inner.lanes.width)
            inner.store(self.formula.stores[0], b.fmul(sums, scale))

        scope.sweep(column, (0, self.columns), self.lanes, body)

    def _share_of_prefetch(self, tile: Tile, first: Index, row: Index) -> tuple[Value, Index]:
        """A pointer, and the bytes that it moves on by with each product.

        The queries share out the fetching of later keys, so that memory is never idle.
        """
        b, attention, key = self.b, self.attention, self.attention.key
        start = dict.fromkeys(attention.depth, 0) | {attention.key_loop: b.add(first, _KEYS_AHEAD)}
        keys = source_at(tile.scope.inside(start), key)
        size = self.lanes * bytes_of(keys.element)
        skipped = b.udiv(b.mul(b.mul(row, size), self.size(*attention.depth)), tile.count)
        return b.address(keys.pointer, skipped, I8), b.udiv(size, tile.count)

    def _score(self, scope: Scope, first: Index, left: Index, ahead: tuple[Value, Index]) -> Value:
        """One query times a vector's worth of keys, repeating the last if fewer are `left`."""
        b, attention, (*outer, inner) = self.b, self.attention, self.attention.depth
        length, last = self.size(inner), b.sub(left, 1)
        even = isinstance(length, int) and length % self.lanes == 0
        stride = stride_of(self.frame, attention.key, attention.key_loop)
        zeros, (pointer, step) = [constant(0.0, f32, self.lanes)] * self.lanes, ahead
        with b.loop(0, self.size(*outer), 1, [*zeros, pointer]) as group:
            counters = self.frame.point(self.formula, outer, group.index)
            with b.loop(0, length, self.lanes, group.carried) as trip:
                counters |= {inner: trip.index, attention.key_loop: first}
                keys = source_at(scope.inside(counters), attention.key)
                active = None if even else b.sub(length, trip.index)
                part = scope.inside(counters, Lanes(inner, self.lanes, active))
                query = part.value(attention.factors[0])
                for n in range(self.lanes):
                    key = keys.moved(b, b.mul(b.min(n, last), stride))
                    b.prefetch(trip.carried[-1], 0, I8)
                    trip.carried[-1] = b.address(trip.carried[-1], step, I8)
                    product = (query, key.load(b, 0, self.lanes, part.mask))
                    trip.carried[n] = b.fmuladd(*product, trip.carried[n])
            group.carried = trip.carried
        return _sum_each(b, group.carried[:-1])

    def _weigh(self, scope: Scope, number: Index, block: Block) -> None:
        """Turns a row of raw scores into weights, relative to the largest score so far."""
        b, key_loop = self.b, self.attention.key_loop
        weights = b.address(self.weights, b.mul(number, self.block), f32)
        scope.hoist([self.attention.score])

        def fold(
            combine: Callable[[Value, Value], Value],
            start: float,
            step: Callable[[Scope, Value], Value],
        ) -> Value:
            with b.loop(0, block.count, self.lanes, [constant(start, f32, self.lanes)]) as trip:
                lanes = Lanes(key_loop, self.lanes, b.sub(block.count, trip.index))
                inner = scope.inside({key_loop: b.add(block.first, trip.index)}, lanes)
                value = step(inner, b.read(weights, trip.index, f32, self.lanes))
                b.write(weights, trip.index, f32, value)
                trip.carried = [combine(b.where(inner.mask, value, start), trip.carried[0])]
            return scope.reduce_lanes(trip.carried[0], combine)

        shift = self.raise_largest(number, fold(b.max, -inf, self.modified))
        total = fold(b.fadd, 0.0, lambda _, score: vector_math.exp_flushed(b, b.fsub(score, shift)))
        self.add_weights(number, total)

    def _accumulate(self, tile: Tile, block: Block) -> None:
        b, attention, width = self.b, self.attention, self.vectors * self.lanes
        stride = stride_of(self.frame, attention.value, attention.key_loop)
        # A register tile that hangs over the last query repeats it.
        numbers = [b.min(row, b.sub(tile.count, 1)) for row in range(self.most)]
        weights = [Source(self.weights, f32).moved(b, b.mul(n, self.block)) for n in numbers]

        def panel(column: Index, masks: Sequence[Value | None]) -> None:
            counters = {attention.key_loop: block.first, attention.column: column}
            values = source_at(tile.scope.inside(counters), attention.value)
            kernel = Microkernel(b, f32, self.lanes, weights, values, masks)
            if isinstance(stride, int) and stride <= width:
                size = stride * bytes_of(values.element)
                ahead = b.address(values.pointer, _KEYS_AHEAD * size, I8)
                kernel.prefetch = Prefetch(ahead, size, max(size, CACHE_LINE // 2), 1)
            for row, sums in enumerate(kernel.run([Steps(block.count, 1, stride)])):
                rescale = self.statistic(self.rescale, numbers[row])
                for n, new in enumerate(sums):
                    at = b.address(
                        self.totals, b.add(column, row * self.stride + n * self.lanes), f32
                    )
                    b.write(at, 0, f32, b.fmuladd(b.read(at, 0, f32, self.lanes), rescale, new))

        rest = b.urem(self.columns, width)
        whole = b.sub(self.columns, rest)
        if not isinstance(whole, int) or whole:
            with b.loop(0, whole, width) as trip:
                panel(trip.index, [None] * self.vectors)
        masks = partial(column_masks, b, rest, self.vectors, self.lanes)
        b.choose(b.compare("!=", rest, 0), lambda: panel(whole, masks()))


def _sum_each(b: Builder, vectors: Sequence[Value]) -> Value:
    """Lane n of the result is the sum of vector n. There are as many vectors as lanes."""
    picks = [range(start, 2 * len(vectors), 2) for start in (0, 1)]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [b.fadd(*(b.shuffle(x, y, pick) for pick in picks)) for x, y in pairs]
    return vectors[0]
