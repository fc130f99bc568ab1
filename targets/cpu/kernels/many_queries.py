"""Attention with the queries across the lanes.

The softmax then never combines lanes, and keys and values are broadcast from where they are.
Only a tile's queries and its results are transposed.
"""

from collections.abc import Callable
from functools import partial
from math import inf

from xdsl.dialects.builtin import bf16, f32

from layline.targets.cpu.kernels.attention_tiles import Block, Tile, Tiles
from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.microkernel import (
    Microkernel,
    Source,
    Steps,
    source_at,
    stride_of,
)
from layline.targets.cpu.kernels.scope import Lanes, Scope
from layline.targets.cpu.llvm import vector_math
from layline.targets.cpu.llvm.builder import Index
from layline.targets.cpu.llvm.transposes import transposed
from layline.targets.cpu.llvm.types import Value, constant
from layline.targets.cpu.plans.attention import Attention
from layline.transforms.compute.formulas import Access


class ManyQueries(Tiles):
    """Each array in scratch memory has a row of `stride` numbers, one for each query of a tile."""

    paired = False

    def __init__(self, frame: Frame, attention: Attention, vectors: int, block: int) -> None:
        super().__init__(frame, attention, vectors, attention.lanes, block)
        assert attention.query_loop is not None
        b, self.across = self.b, attention.query_loop
        self.others = [loop for loop in attention.rows if loop != self.across]
        self.queries = self.size(self.across)
        self.units = b.mul(b.ceildiv(self.queries, self.lanes), self.size(*self.others))
        self.height, self.stride = attention.tile_height(vectors), vectors * self.lanes
        self.packed, self.weights, self.totals = (
            b.scratch(f32, (rows + max(self.lanes, self.height)) * self.stride)
            for rows in (attention.most(attention.depth), block, attention.most([attention.column]))
        )

    def unit(self, tile: Tile, number: Index) -> Scope:
        """Queries at the same positions are neighbours, since they tend to mask the same keys."""
        b, others, number = self.b, self.size(*self.others), self.b.add(tile.first, number)
        start = b.mul(b.udiv(number, others), self.lanes)
        counters = self.frame.point(self.formula, self.others, b.urem(number, others))
        lanes = self._lanes(self.across, start, self.queries)
        return tile.scope.inside({**counters, self.across: start}, lanes)

    def prepare(self, tile: Tile) -> None:
        b, (*outer, inner) = self.b, self.attention.depth
        length, query = self.size(inner), self.attention.factors[0]
        with b.loop(0, tile.count) as each, b.loop(0, self.size(*outer)) as group:
            scope = self.unit(tile, each.index)
            scope = scope.inside(self.frame.point(self.formula, outer, group.index))
            rows = self._at(self.packed, b.mul(group.index, length), each.index)
            if not self._is_crosswise(self.attention.query.read, inner):
                with b.loop(0, length) as trip:
                    value = scope.spread(scope.inside({inner: trip.index}).value(query))
                    b.write(self._at(rows, trip.index), 0, f32, value)
                return
            square = b.scratch(f32, self.lanes**2)
            b.write(square, 0, f32, constant(0.0, f32, self.lanes**2))
            with b.loop(0, length, self.lanes) as trip:
                with b.loop(0, self._active(scope)) as lane:
                    value = self._turned(scope, lane.index, inner, trip.index).value(query)
                    b.write(square, b.mul(lane.index, self.lanes), f32, value)
                vectors = [
                    b.read(square, n * self.lanes, f32, self.lanes) for n in range(self.lanes)
                ]
                for n, vector in enumerate(transposed(b, vectors)):
                    b.write(self._at(rows, trip.index), n * self.stride, f32, vector)

    def clear(self, number: Index) -> None:
        with self.b.loop(0, self.columns) as column:
            zeros = constant(0.0, f32, self.lanes)
            self.b.write(self._at(self.totals, column.index, number), 0, f32, zeros)

    def attend(self, tile: Tile, block: Block) -> None:
        self._for_count(tile, partial(self._score, tile.scope, block))
        with self.b.loop(0, tile.count) as each:
            self._weigh(self.unit(tile, each.index), each.index, block)
        self._for_count(tile, partial(self._accumulate, *self._values(tile.scope, block)))

    def store(self, scope: Scope, number: Index, scale: Value) -> None:
        b, column, store = self.b, self.attention.column, self.formula.stores[0]

        def result(start: Index, n: int = 0) -> Value:
            row = self._at(self.totals, start, number)
            return b.fmul(b.read(row, n * self.stride, f32, self.lanes), scale)

        if not self._is_crosswise(store, column):
            with b.loop(0, self.columns) as trip:
                scope.inside({column: trip.index}).store(store, result(trip.index))
            return
        square = b.scratch(f32, self.lanes**2)
        with b.loop(0, self.columns, self.lanes) as trip:
            vectors = transposed(b, [result(trip.index, n) for n in range(self.lanes)])
            for n, vector in enumerate(vectors):
                b.write(square, n * self.lanes, f32, vector)
            with b.loop(0, self._active(scope)) as lane:
                value = b.read(square, b.mul(lane.index, self.lanes), f32, self.lanes)
                self._turned(scope, lane.index, column, trip.index).store(store, value)

    def _depth_loops(self) -> list[Steps]:
        b, attention = self.b, self.attention
        loops, step = list[Steps](), self.stride
        for loop in reversed(attention.depth):
            trips = self.size(loop)
            loops.insert(0, Steps(trips, stride_of(self.frame, attention.key, loop), step))
            step = b.mul(step, trips)
        return loops

    def _kernel(self, rows: list[Source], panel: Value, vectors: int) -> Microkernel:
        source = Source(panel, bf16 if self.paired else f32)
        masks = [None] * vectors
        return Microkernel(self.b, f32, self.lanes, rows, source, masks, paired=self.paired)

    def _score(self, scope: Scope, block: Block, vectors: int) -> None:
        b, attention, loops = self.b, self.attention, self._depth_loops()
        start = dict.fromkeys(attention.depth, 0) | {attention.key_loop: block.first}
        keys = source_at(scope.inside(start), attention.key)
        stride = stride_of(self.frame, attention.key, attention.key_loop)
        with b.loop(0, block.count, self.height) as trip:
            rows = self._rows(keys, stride, trip.index, block.count)
            sums = self._kernel(rows, self.packed, vectors).run(loops)
            scores = self._at(self.weights, trip.index)
            for row, values in enumerate(sums):
                for n, value in enumerate(values):
                    b.write(scores, row * self.stride + n * self.lanes, f32, value)

    def _weigh(self, scope: Scope, number: Index, block: Block) -> None:
        """Turns raw scores into weights, relative to the largest score so far."""
        b = self.b
        scope.hoist([self.attention.score])

        def modify(scope: Scope) -> list[Value]:
            with b.loop(0, block.count, 1, [constant(-inf, f32, self.lanes)]) as key:
                at = self._at(self.weights, key.index, number)
                inner = scope.inside({self.attention.key_loop: b.add(block.first, key.index)})
                score = self.modified(inner, b.read(at, 0, f32, self.lanes))
                b.write(at, 0, f32, score)
                # A NaN score reaches the result through its weight, so the maximum may skip it.
                key.carried = [b.max(score, key.carried[0])]
            return key.carried

        whole = scope.inside({}, Lanes(self.across, self.lanes))
        is_whole = b.compare("==", self._active(scope), self.lanes)
        [largest] = b.choose(is_whole, partial(modify, whole), partial(modify, scope))
        shift = self.raise_largest(number, largest)
        self.add_weights(number, self._exponentiate(number, block, shift))

    def _exponentiate(self, number: Index, block: Block, shift: Value) -> Value:
        """Gives the sum of the weights."""
        b = self.b
        with b.loop(0, block.count, 1, [constant(0.0, f32, self.lanes)]) as key:
            at = self._at(self.weights, key.index, number)
            weight = vector_math.exp_flushed(b, b.fsub(b.read(at, 0, f32, self.lanes), shift))
            b.write(at, 0, f32, weight)
            key.carried = [b.fadd(key.carried[0], weight)]
        return key.carried[0]

    def _values(self, scope: Scope, block: Block) -> tuple[Source, Index, Steps]:
        """A block's values, the distance between their columns, and the loop over its keys."""
        attention = self.attention
        start = {attention.key_loop: block.first, attention.column: 0}
        values = source_at(scope.inside(start), attention.value)
        along_keys, along_columns = (
            stride_of(self.frame, attention.value, loop)
            for loop in (attention.key_loop, attention.column)
        )
        return values, along_columns, Steps(block.count, along_keys, self.stride)

    def _accumulate(self, values: Source, along_columns: Index, keys: Steps, vectors: int) -> None:
        b = self.b
        with b.loop(0, self.columns, self.height) as trip:
            rows = self._rows(values, along_columns, trip.index, self.columns)
            sums = self._kernel(rows, self.weights, vectors).run([keys])
            rescales = [self.statistic(self.rescale, n) for n in range(vectors)]
            totals = self._at(self.totals, trip.index)
            for row, news in enumerate(sums):
                for n, new in enumerate(news):
                    at = b.address(totals, row * self.stride + n * self.lanes, f32)
                    b.write(at, 0, f32, b.fmuladd(b.read(at, 0, f32, self.lanes), rescales[n], new))

    def _rows(self, source: Source, stride: Index, top: Index, count: Index) -> list[Source]:
        """A register tile that hangs over the last row repeats it."""
        b, first = self.b, source.moved(self.b, self.b.mul(top, stride))
        even = isinstance(count, int) and count % self.height == 0
        last = self.height if even else b.sub(b.sub(count, top), 1)
        return [first.moved(b, b.mul(b.min(row, last), stride)) for row in range(self.height)]

    def _for_count(self, tile: Tile, run: Callable[[int], None]) -> None:
        counts = range(1, self.most + 1)
        if isinstance(self.units, int):
            tiles = -(-self.units // self.most)
            counts = range(self.units // tiles, -(-self.units // tiles) + 1)
        if len(counts) == 1:
            run(counts[0])
        else:
            fewer = {count: partial(run, count) for count in counts[:-1]}
            self.b.cases(tile.count, fewer, partial(run, counts[-1]))

    def _at(self, array: Value, row: Index, vector: Index = 0) -> Value:
        b = self.b
        return b.address(array, b.add(b.mul(row, self.stride), b.mul(vector, self.lanes)), f32)

    def _lanes(self, loop: int, start: Index, size: Index) -> Lanes:
        even = isinstance(size, int) and size % self.lanes == 0
        return Lanes(loop, self.lanes, None if even else self.b.sub(size, start))

    def _active(self, scope: Scope) -> Index:
        assert scope.lanes is not None
        active = scope.lanes.active
        return self.lanes if active is None else self.b.min(active, self.lanes)

    def _is_crosswise(self, access: Access, loop: int) -> bool:
        return self.attention.placed.is_contiguous(access, loop, self.lanes)

    def _turned(self, scope: Scope, lane: Index, loop: int, start: Index) -> Scope:
        """One of a unit's queries, with `loop` across the lanes instead."""
        query = self.b.add(scope.counters[self.across], lane)
        counters = {**scope.counters, self.across: query, loop: start}
        lanes = self._lanes(loop, start, self.size(loop))
        return Scope(self.frame, scope.placed).inside(counters, lanes)
