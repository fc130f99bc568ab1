"""Finds the range of keys that a vector of queries does not mask."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from math import inf
from typing import NamedTuple

from xdsl.dialects.builtin import f32

from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.scope import Lanes, Scope
from layline.targets.cpu.llvm.builder import Builder, Index
from layline.targets.cpu.llvm.types import I64, Value, constant
from layline.targets.cpu.plans.attention import Attention
from layline.transforms.compute.expressions import Expr

_MASKED = -1e4  # A key at either end is left out if none of its scores can exceed this.
_STRIDE = 8  # Keys tested together, where the queries take up the lanes.
_REMEMBERED = 64  # Heads mostly share a mask, so ranges are kept in a direct-mapped table.


class Span(NamedTuple):
    start: Index
    stop: Index
    ceiling: Value
    """No key outside the range scores more than this."""

    def union(self, b: Builder, other: Span) -> Span:
        return Span(
            b.min(self.start, other.start),
            b.max(self.stop, other.stop),
            b.max(self.ceiling, other.ceiling),
        )


class LiveKeys:
    def __init__(self, frame: Frame, attention: Attention, bound: Expr) -> None:
        self.frame, self.b, self.attention = frame, frame.b, attention
        formula = attention.placed.formula
        self.bound = bound
        formula = replace(formula, stores=(formula.stores[0]._replace(value=bound),))
        self.placed = replace(attention.placed, formula=formula)
        self.loops = formula.free_loops[bound]
        self.keys = frame.size(formula, attention.key_loop)
        self.tags, self.starts, self.stops = (self.b.scratch(I64, _REMEMBERED) for _ in range(3))
        self.ceilings = self.b.scratch(f32, _REMEMBERED)
        self.b.write(self.tags, 0, I64, constant(-1, I64, _REMEMBERED))

    def nothing(self) -> Span:
        return Span(self.b.value(self.keys), self.b.value(0), constant(-inf, f32))

    def of(self, counters: Mapping[int, Index]) -> Span:
        """For the vector of queries that holds the one at `counters`."""
        b, across, lanes = self.b, self.attention.query_loop, self.attention.lanes
        counters, vector, tag = dict(counters), None, 0
        for loop in sorted(self.loops - {self.attention.key_loop, across}):
            tag = b.add(b.mul(tag, self.frame.size(self.placed.formula, loop)), counters[loop])
        if across is not None and across in self.loops:
            size = self.frame.size(self.placed.formula, across)
            number = b.udiv(counters[across], lanes)
            tag = b.add(b.mul(tag, b.ceildiv(size, lanes)), number)
            counters[across] = b.mul(number, lanes)
            whole = isinstance(size, int) and size % lanes == 0
            vector = Lanes(across, lanes, None if whole else b.sub(size, counters[across]))
        slot = b.urem(tag, _REMEMBERED)
        fields = ((self.starts, I64), (self.stops, I64), (self.ceilings, f32))
        with b.when(b.compare("!=", b.read(self.tags, slot, I64), tag)):
            span = self._of_vector(counters, vector)
            b.write(self.tags, slot, I64, b.value(tag))
            for (array, element), value in zip(fields, span, strict=True):
                b.write(array, slot, element, value)
        return Span(*(b.read(array, slot, element) for array, element in fields))

    def _of_vector(self, counters: Mapping[int, Index], vector: Lanes | None) -> Span:
        """Takes the queries one by one if the masks lie along the keys."""
        b, attention, root = self.b, self.attention, Scope(self.frame, self.placed)
        masks = [mask for mask in attention.masks if mask in self.placed.formula.free_loops]
        along_keys = (
            self.placed.is_contiguous(m, attention.key_loop, attention.lanes) for m in masks
        )
        if vector is None or not all(along_keys):
            return self._search(root.inside(counters, vector))
        first = counters[vector.loop]
        count = vector.width if vector.active is None else b.min(vector.active, vector.width)
        with b.loop(first, b.add(first, count), 1, self.nothing()) as query:
            own = self._search(root.inside({**counters, vector.loop: query.index}))
            query.carried = list(Span(*query.carried).union(b, own))
        return Span(*query.carried)

    def _search(self, scope: Scope) -> Span:
        """Moves in from each end, until a key that some query may attend to."""
        b, key_loop, lanes = self.b, self.attention.key_loop, scope.lanes and scope.lanes.width
        scope.hoist([self.bound])
        width = lanes or self.attention.lanes
        position, ceiling = b.scratch(I64), b.scratch(f32, width)
        b.write(ceiling, 0, f32, constant(-inf, f32, width))

        def bounds_from(first: Index, count: int) -> list[Value]:
            side = None if lanes or count == 1 else Lanes(key_loop, width)
            keys = (b.add(first, n) for n in range(0, count, width if side else 1))
            return [scope.inside({key_loop: key}, side).value(self.bound) for key in keys]

        def advance(start: Index, limit: Index, direction: int, count: int) -> Value:
            """Passes over `count` keys at a time."""
            b.write(position, 0, I64, b.value(start))
            with b.repeat() as done:
                at = b.read(position, 0, I64)
                with b.when(b.compare("<", b.mul(b.sub(limit, at), direction), count)):
                    b.branch(done)
                bounds = bounds_from(at if direction > 0 else b.sub(at, count), count)
                live = reduce(b.or_, (b.not_(b.compare("<=", each, _MASKED)) for each in bounds))
                highest = reduce(b.max, bounds)
                if scope.mask is not None:
                    live, highest = b.and_(live, scope.mask), b.where(scope.mask, highest, -inf)
                with b.when(b.any_lane(live)):
                    b.branch(done)
                b.write(ceiling, 0, f32, b.max(highest, b.read(ceiling, 0, f32, width)))
                b.write(position, 0, I64, b.add(at, direction * count))
            return b.read(position, 0, I64)

        # A cache's unused tail may be far longer than the rest.
        stop = advance(advance(self.keys, 0, -1, _STRIDE if lanes else 2 * width), 0, -1, 1)
        start = b.where(b.compare("==", stop, 0), self.keys, advance(0, stop, 1, 1))
        return Span(start, stop, scope.reduce_lanes(b.read(ceiling, 0, f32, width), b.max))
