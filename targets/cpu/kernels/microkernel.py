"""The register tile at the heart of every product: rows of broadcasts times a row of vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir
from xdsl.dialects.builtin import AnyFloat
from xdsl.ir import Attribute

from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.scope import Scope
from layline.targets.cpu.llvm import arithmetic
from layline.targets.cpu.llvm.builder import Builder, Index
from layline.targets.cpu.llvm.types import (
    I8,
    I16,
    I32,
    VOID,
    Value,
    bits_of,
    bytes_of,
    constant,
    lanes_of,
    vector_of,
)
from layline.targets.cpu.plans.products import CHAINS, Level, Operand, Product
from layline.transforms.compute.expressions import Apply

Tile = list[list[Value]]
"""Accumulators, by row and then by vector."""

CACHE_LINE = 64

_VECTOR_REGISTER = {"x86_64": "v", "aarch64": "w"}  # As inline assembly names one.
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

    def load_pairs(
        self, b: Builder, offset: Index, lanes: int | None, mask: Value | None = None
    ) -> Value:
        """Two neighbours in each i32 lane. Bytes are extended to 16 bits."""
        start = self.moved(b, offset).pointer
        if bytes_of(self.element) == 2:
            return b.read(start, 0, I32, lanes, mask)
        narrow = b.bitcast(b.read(start, 0, I16, lanes, mask), vector_of(I8, 2 * (lanes or 1)))
        halves = b.resize(narrow, I16, signed=self.casts[0].name == "arith.extsi")
        return b.bitcast(halves, vector_of(I32, lanes))

    def moved(self, b: Builder, offset: Index) -> Source:
        return self._replace(pointer=b.address(self.pointer, offset, self.element))


class Steps(NamedTuple):
    """One loop of the sum, and how many elements each trip moves the operands by."""

    trips: Index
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


def loops_of(frame: Frame, product: Product, levels: Sequence[Level]) -> list[Steps]:
    """The loops of the sum. One that just continues the next, as a window's does, joins it."""
    loops: list[Steps] = []
    for loop, unit, count in reversed(levels):
        trips = count or frame.b.udiv(frame.size(product.placed.formula, loop), unit)
        strides = [stride_of(frame, x, loop, unit) for x in (product.broadcast, product.vector)]
        static = loops and all(isinstance(n, int) for n in (*strides, *loops[0]))
        if static and strides == [loops[0].trips * stride for stride in loops[0][1:]]:
            loops[0] = loops[0]._replace(trips=frame.b.mul(trips, loops[0].trips))
        else:
            loops.insert(0, Steps(trips, *strides))
    return loops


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
    paired: bool = False
    """Each lane holds two bf16 or i16 numbers, and a trip adds both of their products."""
    streams: int = 1
    """The innermost loop is cut into this many parts, which are read in step."""

    def run(self, loops: Sequence[Steps]) -> Tile:
        """The sums over nested `loops`, from zero."""
        size = len(self.rows) * len(self.masks)
        zeros = [constant(0, self.element, self.lanes)] * (size * self._sets)
        ahead = self.prefetch.pointer if self.prefetch else self.panel.pointer
        *sums, _ = self._loop(loops or [Steps(1, 0, 0)], self.rows, self.panel, [*zeros, ahead])
        for start in range(size, len(sums), size):
            pairs = zip(sums[:size], sums[start:], strict=False)
            sums[:size] = [add(self.b, self.element, *pair) for pair in pairs]
        return [sums[n : n + len(self.masks)] for n in range(0, size, len(self.masks))]

    @property
    def _sets(self) -> int:
        """A small tile takes turns among several sets of sums."""
        return max(1, min(CHAINS // (len(self.rows) * len(self.masks)), 4))

    def _loop(
        self, loops: Sequence[Steps], rows: Sequence[Source], panel: Source, state: list[Value]
    ) -> list[Value]:
        """The state is the sums, and then the address to prefetch."""
        b, (steps, *inner) = self.b, loops

        def sweep(
            start: Index, stop: Index, unroll: int, state: list[Value], gap: Index | None = None
        ) -> list[Value]:
            """The `unroll` turns of a trip are neighbours, or else `gap` apart."""
            apart = steps if gap is None else Steps(*(b.mul(n, gap) for n in steps))
            with b.loop(start, stop, unroll if gap is None else 1, state) as trip:
                sources = [row.moved(b, b.mul(trip.index, steps.broadcast)) for row in rows]
                vectors = panel.moved(b, b.mul(trip.index, steps.vector))
                if inner:
                    trip.carried = self._loop(inner, sources, vectors, trip.carried)
                else:
                    trip.carried[-1] = self._prefetch(trip.carried[-1], unroll)
                    for turn in range(unroll):
                        self._step(sources, vectors, apart, turn, trip.carried)
            return trip.carried

        if inner:
            return sweep(0, steps.trips, 1, state)
        short = isinstance(steps.trips, int) and 0 < steps.trips <= _SHORT_LOOP
        unroll = steps.trips if short else max(_UNROLL, self._sets, self.streams)
        rest = b.urem(steps.trips, unroll)
        if self.streams > 1:
            part = b.udiv(steps.trips, unroll)
            state = sweep(0, part, unroll, state, gap=part)
        else:
            state = sweep(0, b.sub(steps.trips, rest), unroll, state)
        return (
            state
            if is_constant(rest, 0)
            else sweep(b.sub(steps.trips, rest), steps.trips, 1, state)
        )

    def _step(
        self, rows: Sequence[Source], panel: Source, steps: Steps, turn: int, sums: list[Value]
    ) -> None:
        b = self.b
        first, spacing = b.mul(turn, steps.vector), self.lanes * (2 if self.paired else 1)
        vectors = [
            self._load(panel, b.add(first, n * spacing), self.lanes, mask)
            for n, mask in enumerate(self.masks)
        ]
        place = turn % self._sets * len(rows) * len(vectors)
        for row in rows:
            factor = b.splat(self._load(row, b.mul(turn, steps.broadcast)), self.lanes)
            for vector in vectors:
                sums[place] = self._multiply_add(factor, vector, sums[place])
                place += 1
            _keep_order(b, sums[place - len(vectors) : place])

    def _load(
        self, source: Source, offset: Index, lanes: int | None = None, mask: Value | None = None
    ) -> Value:
        return (source.load_pairs if self.paired else source.load)(self.b, offset, lanes, mask)

    def _multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        b = self.b
        if self.paired and not isinstance(self.element, AnyFloat):
            assert b.machine.integer_pair_product
            halves = [b.bitcast(x, vector_of(I16, 2 * self.lanes)) for x in (left, right)]
            return b.add(b.call_named(b.machine.integer_pair_product, total.type, halves), total)
        if self.paired:  # LLVM upgrades this signature, which needs no bfloat type, as it parses.
            return b.call_named(
                "llvm.x86.avx512bf16.dpbf16ps.512", total.type, [total, left, right]
            )
        if isinstance(self.element, AnyFloat):
            return b.fmuladd(left, right, total)
        return b.add(b.mul(left, right), total)

    def _prefetch(self, ahead: Value, trips: int) -> Value:
        if (prefetch := self.prefetch) is None:
            return ahead
        for offset in range(0, prefetch.most_per_trip * trips, CACHE_LINE):
            self.b.prefetch(ahead, offset, I8, prefetch.level)
        return self.b.address(ahead, self.b.mul(prefetch.bytes_per_trip, trips), I8)


def _keep_order(b: Builder, values: Sequence[Value]) -> None:
    """Emits nothing, but needs `values` in registers before any later load.

    LLVM otherwise moves a trip's loads to its top, and spills the sums to make room for them.
    """
    constraint = _VECTOR_REGISTER.get(b.machine.architecture)
    if (
        constraint
        and bits_of(values[0].type) * (lanes_of(values[0]) or 1) == 8 * b.machine.vector_bytes
    ):
        signature = ir.FunctionType(VOID, [value.type for value in values])
        constraints = ",".join([constraint] * len(values) + ["~{memory}"])
        b.asm(signature, "", constraints, values, side_effect=True)


def add(b: Builder, element: Attribute, left: Value, right: Value) -> Value:
    return b.fadd(left, right) if isinstance(element, AnyFloat) else b.add(left, right)


def is_constant(value: Index, number: int) -> bool:
    return isinstance(value, int) and value == number
