"""What both forms of `cpu.attention` share: tiles of queries that meet the keys a block at a time.

Each query keeps its largest score so far and the sum of its weights, and rescales its output when
the largest grows. A tile is made of units, each either one query or a vector of them.
"""

from abc import ABC, abstractmethod
from math import inf
from typing import NamedTuple

from xdsl.dialects.builtin import f32

from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.live_keys import LiveKeys, Span
from layline.targets.cpu.kernels.scope import Scope
from layline.targets.cpu.llvm import vector_math
from layline.targets.cpu.llvm.builder import Index
from layline.targets.cpu.llvm.types import I1, Value, constant
from layline.targets.cpu.plans.attention import Attention

_NEGLIGIBLE = 110.0  # exp(-x) is zero in f32 from here on.


class Tile(NamedTuple):
    scope: Scope
    first: Index
    count: Index
    """Of units."""


class Block(NamedTuple):
    first: Index
    count: Index
    """Of keys."""


class Tiles(ABC):
    units: Index
    """At one point of the batch loops."""

    def __init__(
        self, frame: Frame, attention: Attention, most: int, width: int | None, block: int
    ) -> None:
        """A tile has at `most` so many units, of `width` lanes. It takes `block` keys at a time."""
        self.frame, self.b, self.attention = frame, frame.b, attention
        self.formula, self.lanes = attention.placed.formula, attention.lanes
        self.most, self.width, self.block = most, width, block
        self.keys = self.size(attention.key_loop)
        self.columns = self.size(attention.column)
        self.largest, self.sums, self.rescale = (
            self.b.scratch(f32, most * (width or 1)) for _ in range(3)
        )

    @abstractmethod
    def unit(self, tile: Tile, number: Index) -> Scope:
        """The scope of one of the tile's units."""

    def prepare(self, tile: Tile) -> None:  # noqa: B027
        """Work that does not depend on the keys."""

    @abstractmethod
    def clear(self, number: Index) -> None:
        """Makes a unit's output zero."""

    @abstractmethod
    def attend(self, tile: Tile, block: Block) -> None: ...

    @abstractmethod
    def store(self, scope: Scope, number: Index, scale: Value) -> None: ...

    def size(self, *loops: int) -> Index:
        return self.frame.size(self.formula, *loops)

    def emit(self, live: LiveKeys | None, zero_masked: bool) -> None:
        b, frame, attention = self.b, self.frame, self.attention
        tiles = b.ceildiv(self.units, self.most)
        root = Scope(frame, attention.placed)
        with b.loop(*frame.share(b.mul(self.size(*attention.batch), tiles))) as item:
            point = frame.point(self.formula, attention.batch, b.udiv(item.index, tiles))
            # Under a causal mask the last tiles cost most, so early and late ones alternate.
            turn = b.urem(item.index, tiles)
            half = b.udiv(turn, 2)
            number = b.where(
                b.compare("==", b.urem(turn, 2), 0), half, b.sub(b.sub(tiles, 1), half)
            )
            first, stop = (b.udiv(b.mul(b.add(number, n), self.units), tiles) for n in (0, 1))
            tile = Tile(root.inside(point), first, b.sub(stop, first))
            self.prepare(tile)
            if live is None:
                self._sweep(tile, 0, self.keys)
            else:
                self._sweep_live(tile, live)
            with b.loop(0, tile.count) as each:
                total = self.statistic(self.sums, each.index)
                # With no weight at all the result is 0/0, unless there are no keys to sum over.
                every_key = self.size(attention.key_loop, *attention.other_keys)
                nothing = b.compare("==", *((total, 0.0) if zero_masked else (every_key, 0)))
                scale = b.where(nothing, constant(0.0, f32, self.width), b.fdiv(1.0, total))
                self.store(self.unit(tile, each.index), each.index, scale)

    def _sweep(self, tile: Tile, start: Index, stop: Index) -> None:
        b, others = self.b, self.attention.other_keys
        with b.loop(0, self.most) as each:
            self.keep(self.largest, each.index, constant(-inf, f32, self.width))
            self.keep(self.sums, each.index, constant(0.0, f32, self.width))
        with b.loop(0, tile.count) as each:
            self.clear(each.index)
        with b.loop(0, self.size(*others)) as group:
            scope = tile.scope.inside(self.frame.point(self.formula, others, group.index))
            with b.loop(start, stop, self.block) as block:
                even = isinstance(stop, int) and stop % self.block == 0
                count = self.block if even else b.min(b.sub(stop, block.index), self.block)
                self.attend(tile._replace(scope=scope), Block(block.index, count))

    def _sweep_live(self, tile: Tile, live: LiveKeys) -> None:
        """Leaves out masked keys. If one might have had weight after all, starts again with all."""
        b = self.b
        with b.loop(0, tile.count, 1, live.nothing()) as each:
            own = live.of(self.unit(tile, each.index).counters)
            each.carried = list(Span(*each.carried).union(b, own))
        start, stop, ceiling = each.carried

        def attempt() -> list[Value]:
            self._sweep(tile, *attempts.carried[1:])
            with b.loop(0, tile.count, 1, [I1(0)]) as check:
                largest = self.statistic(self.largest, check.index)
                close = b.compare("<=", largest, b.fadd(ceiling, _NEGLIGIBLE))
                if (mask := self.unit(tile, check.index).mask) is not None:
                    close = b.and_(close, mask)
                check.carried = [b.or_(check.carried[0], b.any_lane(close))]
            return [b.and_(check.carried[0], b.compare(">", ceiling, -inf))]

        with b.loop(0, 2, 1, [I1(1), start, stop]) as attempts:
            [again] = b.choose(attempts.carried[0], attempt, lambda: [I1(0)])
            attempts.carried = [again, b.value(0), b.value(self.keys)]

    def statistic(self, array: Value, number: Index) -> Value:
        return self.b.read(array, self.b.mul(number, self.width or 1), f32, self.width)

    def keep(self, array: Value, number: Index, value: Value) -> None:
        self.b.write(array, self.b.mul(number, self.width or 1), f32, value)

    def modified(self, scope: Scope, raw: Value) -> Value:
        scope.known[self.attention.raw_score] = raw
        return scope.value(self.attention.score)

    def raise_largest(self, number: Index, largest: Value) -> Value:
        """Takes in the largest score of a block, and gives what to subtract from each."""
        b, before = self.b, self.statistic(self.largest, number)
        largest = b.max(largest, before)
        shift = b.where(b.compare("==", largest, -inf), constant(0.0, f32), largest)
        self.keep(self.largest, number, largest)
        self.keep(self.rescale, number, vector_math.exp_flushed(b, b.fsub(before, shift)))
        return shift

    def add_weights(self, number: Index, total: Value) -> None:
        earlier, rescale = (self.statistic(array, number) for array in (self.sums, self.rescale))
        self.keep(self.sums, number, self.b.fmuladd(earlier, rescale, total))
