"""Finds the range of keys that a vector of queries does not mask."""

from collections.abc import Mapping
from dataclasses import replace
from math import inf
from typing import NamedTuple

from xdsl.dialects.builtin import f32

from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.scope import Lanes, Scope
from layline.targets.cpu.llvm.builder import Builder, Index
from layline.targets.cpu.llvm.types import I64, Value, constant, lanes_of
from layline.targets.cpu.plans.attention import Attention
from layline.transforms.expressions import Expr

_MASKED = -1e4  # A key at either end is left out if none of its scores can exceed this.
_REMEMBERED = 64  # Heads mostly share a mask, so ranges are kept in a direct-mapped table.


class Span(NamedTuple):
    start: Index
    stop: Index
    ceiling: Value
    """No key outside the range scores more than this."""

    def union(self, b: Builder, other: "Span") -> "Span":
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
            span = self._search(Scope(self.frame, self.placed).inside(counters, vector))
            b.write(self.tags, slot, I64, b.value(tag))
            for (array, element), value in zip(fields, span, strict=True):
                b.write(array, slot, element, value)
        return Span(*(b.read(array, slot, element) for array, element in fields))

    def _search(self, scope: Scope) -> Span:
        """Moves in from each end, until a key that some query may attend to."""
        b, lanes = self.b, scope.lanes and scope.lanes.count
        scope.hoist([self.bound])
        position, ceiling = b.scratch(I64), b.scratch(f32, lanes or 1)
        b.write(ceiling, 0, f32, constant(-inf, f32, lanes))

        def advance(start: Index, limit: Index, step: int) -> Value:
            b.write(position, 0, I64, b.value(start))
            with b.repeat() as done:
                at = b.read(position, 0, I64)
                with b.when(b.compare("==", at, limit)):
                    b.branch(done)
                key = b.add(at, min(step, 0))
                bound = scope.inside({self.attention.key_loop: key}).value(self.bound)
                if scope.mask is not None:
                    bound = b.where(scope.mask, bound, -inf)
                with b.when(b.any_lane(b.not_(b.compare("<=", bound, _MASKED)))):
                    b.branch(done)
                b.write(ceiling, 0, f32, b.max(bound, b.read(ceiling, 0, f32, lanes_of(bound))))
                b.write(position, 0, I64, b.add(at, step))
            return b.read(position, 0, I64)

        stop = advance(self.keys, 0, -1)
        start = b.where(b.compare("==", stop, 0), self.keys, advance(0, stop, 1))
        return Span(start, stop, scope.reduce_lanes(b.read(ceiling, 0, f32, lanes), b.max))
