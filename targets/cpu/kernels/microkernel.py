"""The register tile at the heart of every product: rows of broadcasts times a row of vectors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from xdsl.dialects.builtin import AnyFloat
from xdsl.ir import Attribute

from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.scope import Scope
from layline.targets.cpu.llvm import arithmetic
from layline.targets.cpu.llvm.builder import Builder, Index
from layline.targets.cpu.llvm.types import I8, Value, constant
from layline.targets.cpu.plans.products import Level, Operand, Product
from layline.transforms.expressions import Apply

Tile = list[list[Value]]
"""Accumulators, by row and then by vector."""

_CHAINS = 8  # Independent sums that keep the multiply-add units busy.
_UNROLL = 2
_SHORT_LOOP = 7  # Up to this many trips are written out.


class Source(NamedTuple):
    """Where an operand's elements come from."""

    pointer: Value
    element: Attribute
    casts: Sequence[Apply] = ()

    def load(
        self, b: Builder, offset: Index, lanes: int | None, mask: Value | None = None
    ) -> Value:
        value = b.read(self.pointer, offset, self.element, lanes, mask)
        for cast in self.casts:
            value = arithmetic.apply(b, cast.name, [value], [cast.operands[0].type], cast.type)
        return value

    def moved(self, b: Builder, offset: Index) -> Source:
        return self._replace(pointer=b.address(self.pointer, offset, self.element))


class Steps(NamedTuple):
    """One loop of the sum, and how many elements each trip moves the operands by."""

    start: Index
    stop: Index
    broadcast: Index
    vector: Index


class Prefetch(NamedTuple):
    """Fetches a stretch of memory evenly over the trips of a tile."""

    pointer: Value
    bytes_per_trip: Index
    most_per_trip: int
    """A bound on `bytes_per_trip`."""
    level: int


def source_at(scope: Scope, operand: Operand) -> Source:
    """The operand's element at the scope's counters, which must have no lanes."""
    buffer = scope.frame.buffers[operand.read.tensor]
    return Source(buffer.pointer, buffer.element, operand.casts).moved(
        scope.b, scope.offset(operand.read)
    )


def stride_of(frame: Frame, operand: Operand, loop: int, unit: int = 1) -> Index:
    buffer, total = frame.buffers[operand.read.tensor], 0
    for dim, index in enumerate(operand.read.indices):
        if coefficient := index.coefficient(loop):
            total = frame.b.add(total, buffer.step(dim, coefficient * unit))
    return total


def steps_of(frame: Frame, product: Product, level: Level) -> Steps:
    trips = level.count or frame.b.udiv(frame.size(product.placed.formula, level.loop), level.unit)
    operands = (product.broadcast, product.vector)
    return Steps(0, trips, *(stride_of(frame, each, level.loop, level.unit) for each in operands))


def column_masks(b: Builder, columns: Index | None, vectors: int, lanes: int) -> list[Value | None]:
    """A mask for each vector that holds some of `columns`; None for a whole one."""
    if columns is None:
        return [None] * vectors
    if not isinstance(columns, int):
        return [b.first_lanes(b.sub(columns, n * lanes), lanes) for n in range(vectors)]
    whole, rest = divmod(columns, lanes)
    return [None] * whole + ([b.first_lanes(rest, lanes)] if rest else [])


@dataclass
class Microkernel:
    b: Builder
    element: Attribute
    """Of the sums."""
    lanes: int
    rows: Sequence[Source]
    panel: Source
    masks: Sequence[Value | None]
    """One for each vector of a row of the panel."""
    prefetch: Prefetch | None = None

    def run(self, loops: Sequence[Steps]) -> Tile:
        """The sums over nested `loops`, from zero."""
        size = len(self.rows) * len(self.masks)
        self._sets = max(1, min(_CHAINS // size, 4))
        zeros = [constant(0, self.element, self.lanes)] * (size * self._sets)
        sums = self._loop(loops or [Steps(0, 1, 0, 0)], 0, 0, 0, zeros)
        add = "arith.addf" if isinstance(self.element, AnyFloat) else "arith.addi"
        for start in range(size, len(sums), size):
            pairs = zip(sums[:size], sums[start:], strict=False)
            sums[:size] = [self._apply(add, *pair) for pair in pairs]
        return [sums[n : n + len(self.masks)] for n in range(0, size, len(self.masks))]

    def _loop(
        self, loops: Sequence[Steps], row_at: Index, panel_at: Index, done: Index, sums: list[Value]
    ) -> list[Value]:
        """`done` counts the innermost trips that the enclosing loops have made."""
        b, steps = self.b, loops[0]
        trips = b.sub(steps.stop, steps.start)
        done = b.mul(done, trips)

        def offsets(index: Index) -> tuple[Index, Index, Index]:
            return (
                b.add(row_at, b.mul(index, steps.broadcast)),
                b.add(panel_at, b.mul(index, steps.vector)),
                b.add(done, b.sub(index, steps.start)),
            )

        if len(loops) > 1:
            with b.loop(steps.start, steps.stop, 1, sums) as trip:
                trip.carried = self._loop(loops[1:], *offsets(trip.index), trip.carried)
            return trip.carried

        def sweep(start: Index, stop: Index, unroll: int, sums: list[Value]) -> list[Value]:
            with b.loop(start, stop, unroll, sums) as trip:
                row, panel, trips_made = offsets(trip.index)
                self._prefetch(trips_made, unroll)
                # Constant displacements from one address keep the loop's arithmetic minimal.
                sources = [source.moved(b, row) for source in self.rows]
                vectors = self.panel.moved(b, panel)
                for n in range(unroll):
                    self._step(
                        sources,
                        b.mul(n, steps.broadcast),
                        vectors,
                        b.mul(n, steps.vector),
                        n,
                        trip.carried,
                    )
            return trip.carried

        short = isinstance(trips, int) and 0 < trips <= _SHORT_LOOP
        unroll = trips if short else max(_UNROLL, self._sets)
        rest = b.urem(trips, unroll)
        sums = sweep(steps.start, b.sub(steps.stop, rest), unroll, sums)
        if isinstance(rest, int) and rest == 0:
            return sums
        return sweep(b.sub(steps.stop, rest), steps.stop, 1, sums)

    def _step(
        self,
        rows: Sequence[Source],
        row_at: Index,
        panel: Source,
        panel_at: Index,
        turn: int,
        sums: list[Value],
    ) -> None:
        b = self.b
        vectors = [
            panel.load(b, b.add(panel_at, n * self.lanes), self.lanes, mask)
            for n, mask in enumerate(self.masks)
        ]
        place = turn % self._sets * len(rows) * len(vectors)
        for row in rows:
            factor = b.splat(row.load(b, row_at, None), self.lanes)
            for vector in vectors:
                if isinstance(self.element, AnyFloat):
                    sums[place] = b.fmuladd(factor, vector, sums[place])
                else:
                    sums[place] = b.add(b.mul(factor, vector), sums[place])
                place += 1

    def _prefetch(self, trips_made: Index, trips: int) -> None:
        if (prefetch := self.prefetch) is not None:
            start = self.b.address(
                prefetch.pointer, self.b.mul(trips_made, prefetch.bytes_per_trip), I8
            )
            for offset in range(0, prefetch.most_per_trip * trips, 64):
                self.b.prefetch(start, offset, I8, prefetch.level)

    def _apply(self, name: str, left: Value, right: Value) -> Value:
        return arithmetic.apply(self.b, name, [left, right], [self.element] * 2, self.element)


def trips_within(loops: Sequence[Steps]) -> int | None:
    """The innermost trips that one trip of the outermost loop makes, if that is static."""
    counts = [steps.stop for steps in loops[1:]]
    return prod(counts) if all(isinstance(count, int) for count in counts) else None
