"""The generator for `cpu.attention`.

A tile of queries meets the keys a block at a time. Each row keeps its largest score so far and
the sum of its weights, and rescales its output when the largest grows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf

from xdsl.dialects.builtin import f32

from layline.targets.cpu.dialect import AttentionSchedule
from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.microkernel import (
    Microkernel,
    Source,
    Steps,
    Tile,
    column_masks,
    loops_of,
    source_at,
    stride_of,
)
from layline.targets.cpu.kernels.scope import Scope
from layline.targets.cpu.llvm import vector_math
from layline.targets.cpu.llvm.builder import Index
from layline.targets.cpu.llvm.types import Value, constant
from layline.targets.cpu.plans.attention import Attention
from layline.targets.cpu.plans.products import Product

_MAX_SCORE_BYTES = 128 << 10  # Of stack.


def emit_attention(
    frame: Frame, attention: Attention, schedule: AttentionSchedule, zero_masked: bool
) -> None:
    if not frame.return_if_empty(attention.scores.placed.formula):
        _Attention(frame, attention, schedule, zero_masked).emit()


class _Attention:
    def __init__(
        self, frame: Frame, attention: Attention, schedule: AttentionSchedule, zero_masked: bool
    ) -> None:
        self.frame, self.b = frame, frame.b
        self.attention, self.zero_masked = attention, zero_masked
        self.scores, self.outputs = attention.scores, attention.outputs
        self.placed, self.formula = self.scores.placed, self.scores.placed.formula
        self.rows, self.vectors, self.lanes = schedule.rows, schedule.vectors, self.scores.lanes
        self.keys = frame.size(self.formula, self.scores.column)
        self.row_count = frame.size(self.formula, *self.scores.rows)
        self.columns = frame.size(self.formula, self.outputs.column)
        width = self.vectors * self.lanes
        block = min(schedule.keys, _MAX_SCORE_BYTES // 4 // self.rows)
        block = min(block, self.keys) if isinstance(self.keys, int) else block
        self.block = max(1, -(-block // width)) * width
        self.output_stride = -(-self.columns // self.lanes) * self.lanes
        self.weights = self.b.scratch(f32, self.rows * self.block)
        self.totals = self.b.scratch(f32, self.rows * self.output_stride)
        self.largest, self.sums, self.rescale = (self.b.scratch(f32, self.rows) for _ in range(3))

    def emit(self) -> None:
        b, frame, attention = self.b, self.frame, self.attention
        tiles = b.ceildiv(self.row_count, self.rows)
        root = Scope(frame, self.placed)
        with b.loop(*frame.share(b.mul(frame.size(self.formula, *attention.batch), tiles))) as item:
            scope = root.inside(
                frame.point(self.formula, attention.batch, b.udiv(item.index, tiles))
            )
            top = b.mul(b.urem(item.index, tiles), self.rows)
            for row in range(self.rows):
                b.write(self.largest, row, f32, -inf)
                b.write(self.sums, row, f32, 0.0)
            with b.loop(0, self.rows * self.output_stride, self.lanes) as clear:
                b.write(self.totals, clear.index, f32, constant(0.0, f32, self.lanes))
            with b.loop(0, frame.size(self.formula, *attention.other_keys)) as group:
                inner = scope.inside(frame.point(self.formula, attention.other_keys, group.index))
                with b.loop(0, self.keys, self.block) as block:
                    count = b.min(b.sub(self.keys, block.index), self.block)
                    if isinstance(self.keys, int) and self.keys % self.block == 0:
                        count = self.block
                    self._score(inner, top, block.index, count)
                    with b.loop(0, self.rows) as row:
                        self._weigh(self._row(inner, top, row.index), row.index, block.index, count)
                    self._accumulate(inner, block.index, count)
            with b.loop(0, b.min(b.sub(self.row_count, top), self.rows)) as row:
                self._store(self._row(scope, top, row.index), row.index)

    def _row(self, scope: Scope, top: Index, row: Index) -> Scope:
        """A tile that hangs over the last query repeats it."""
        number = self.b.min(self.b.add(top, row), self.b.sub(self.row_count, 1))
        return scope.inside(self.frame.point(self.formula, self.scores.rows, number))

    def _panels(
        self,
        product: Product,
        vectors: int,
        count: Index,
        body: Callable[[Index, Sequence[Value | None]], None],
    ) -> None:
        """Runs `body` on each panel of `count` columns, with the masks for its loads."""
        b, width = self.b, vectors * self.lanes
        rest = b.urem(count, width)
        whole = b.sub(count, rest)
        if not isinstance(whole, int) or whole:
            with b.loop(0, whole, width) as panel:
                body(panel.index, [None] * vectors)

        def last() -> None:
            masks = column_masks(b, rest, vectors, self.lanes)
            body(whole, [None] * len(masks) if product.is_padded() else masks)

        b.choose(b.compare("!=", rest, 0), last)

    def _score(self, scope: Scope, top: Index, first_key: Index, count: Index) -> None:
        b, scores = self.b, self.scores
        scope = scope.inside(dict.fromkeys(scores.depth, 0))
        queries = [
            source_at(self._row(scope, top, row), scores.broadcast) for row in range(self.rows)
        ]
        sums = loops_of(self.frame, scores, scores.levels() or [])

        def panel(column: Index, masks: Sequence[Value | None]) -> None:
            keys = source_at(scope.inside({scores.column: b.add(first_key, column)}), scores.vector)
            tile = Microkernel(b, f32, self.lanes, queries, keys, masks).run(sums)
            self._each(
                tile, self.weights, self.block, column, lambda row, at, v: b.write(at, 0, f32, v)
            )

        self._panels(scores, self.vectors, count, panel)

    def _weigh(self, scope: Scope, row: Index, first_key: Index, count: Index) -> None:
        """Turns a row of raw scores into weights, relative to the largest score so far."""
        b, key_loop = self.b, self.scores.column
        weights = b.address(self.weights, b.sub(b.mul(row, self.block), first_key), f32)
        scope.hoist([self.attention.score])
        before = b.read(self.largest, row, f32)

        def fold(
            name: str, total: Value, start: float, step: Callable[[Scope, Value, Value], Value]
        ) -> Value:
            def body(inner: Scope, carried: list[Value]) -> list[Value]:
                assert inner.lanes is not None
                at = b.address(weights, inner.counters[key_loop], f32)
                value = step(inner, b.read(at, 0, f32, inner.lanes.count), at)
                value = value if inner.mask is None else b.where(inner.mask, value, start)
                return [combine(carried[0], value)]

            def combine(left: Value, right: Value) -> Value:
                # A NaN score reaches the result through its weight, so the maximum may skip it.
                return b.max(right, left) if name == "max" else b.fadd(left, right)

            def finish(results: list[Value]) -> None:
                nonlocal total
                total = combine(total, scope.reduce_lanes(results[0], combine))

            span, starts = (first_key, count), partial(_starting, start)
            scope.sweep(key_loop, span, self.lanes, body, starts, finish)
            return total

        def modify(inner: Scope, raw: Value, at: Value) -> Value:
            inner.known[self.attention.raw_score] = raw
            b.write(at, 0, f32, score := inner.value(self.attention.score))
            return score

        def exponentiate(inner: Scope, score: Value, at: Value) -> Value:
            b.write(at, 0, f32, weight := vector_math.exp(b, b.fsub(score, shift)))
            return weight

        largest = fold("max", before, -inf, modify)
        shift = b.where(b.compare("==", largest, -inf), constant(0.0, f32), largest)
        rescale = vector_math.exp(b, b.fsub(before, shift))
        total = fold("sum", b.fmul(b.read(self.sums, row, f32), rescale), 0.0, exponentiate)
        for array, value in ((self.largest, largest), (self.sums, total), (self.rescale, rescale)):
            b.write(array, row, f32, value)

    def _accumulate(self, scope: Scope, first_key: Index, count: Index) -> None:
        b, outputs, key_loop = self.b, self.outputs, self.scores.column
        weights = [Source(self.weights, f32).moved(b, row * self.block) for row in range(self.rows)]
        steps = Steps(count, 1, stride_of(self.frame, outputs.vector, key_loop))

        def add(row: int, at: Value, vector: Value) -> None:
            earlier = b.read(at, 0, f32, self.lanes)
            b.write(at, 0, f32, b.fmuladd(earlier, b.read(self.rescale, row, f32), vector))

        def panel(column: Index, masks: Sequence[Value | None]) -> None:
            values = source_at(
                scope.inside({key_loop: first_key, outputs.column: column}), outputs.vector
            )
            tile = Microkernel(b, f32, self.lanes, weights, values, masks).run([steps])
            self._each(tile, self.totals, self.output_stride, column, add)

        self._panels(outputs, self.attention.output_vectors(self.vectors), self.columns, panel)

    def _each(
        self,
        tile: Tile,
        array: Value,
        stride: int,
        column: Index,
        visit: Callable[[int, Value, Value], None],
    ) -> None:
        start = self.b.address(array, column, f32)
        for row, vectors in enumerate(tile):
            for n, vector in enumerate(vectors):
                visit(row, self.b.address(start, row * stride + n * self.lanes, f32), vector)

    def _store(self, scope: Scope, row: Index) -> None:
        b, column = self.b, self.outputs.column
        total = b.read(self.sums, row, f32)
        every_key = self.frame.size(self.formula, self.scores.column, *self.attention.other_keys)
        # With no weight at all the result is 0/0, unless there are no keys to sum over.
        nothing = b.compare("==", total, 0.0) if self.zero_masked else b.compare("==", every_key, 0)
        scale = b.where(nothing, constant(0.0, f32), b.fdiv(1.0, total))
        totals = b.address(self.totals, b.mul(row, self.output_stride), f32)

        def body(inner: Scope, _: list[Value]) -> None:
            assert inner.lanes is not None
            sums = b.read(totals, inner.counters[column], f32, inner.lanes.count)
            inner.store(self.formula.stores[0], b.fmul(sums, scale))

        scope.sweep(column, (0, self.columns), self.lanes, body)


def _starting(value: float, lanes: int) -> list[Value]:
    return [constant(value, f32, lanes)]
