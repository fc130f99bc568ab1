"""`ManyQueries` on bf16 dot products, in which each lane multiplies a pair of numbers.

Scores pair neighbours along the depth, and outputs pair neighbouring keys. The weights are rounded
to bf16 for that, while the softmax and every sum stay in f32.
"""

from math import inf

from xdsl.dialects.builtin import bf16, f32

from layline.targets.cpu.kernels.attention_tiles import Block, Tile
from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.many_queries import ManyQueries
from layline.targets.cpu.kernels.microkernel import Source, Steps, source_at
from layline.targets.cpu.kernels.scope import Scope
from layline.targets.cpu.llvm import vector_math
from layline.targets.cpu.llvm.builder import Index
from layline.targets.cpu.llvm.transposes import transposed
from layline.targets.cpu.llvm.types import I16, I32, Value, constant
from layline.targets.cpu.plans.attention import Attention

_MAX_COLUMNS = 256  # A block's values are copied to the stack.


class PairedQueries(ManyQueries):
    paired = True

    def __init__(self, frame: Frame, attention: Attention, vectors: int, block: int) -> None:
        super().__init__(frame, attention, vectors, block)
        self.pairs = self.b.scratch(I32, -(-block // 2) * attention.most([attention.column]))

    @staticmethod
    def suits(attention: Attention) -> bool:
        placed, lanes = attention.placed, attention.lanes
        depth, column = attention.depth[-1], attention.column
        if not placed.machine.has("avx512bf16") or lanes != 16 or len(attention.depth) > 1:
            return False
        runs = (
            (attention.query, depth, 2 * lanes),
            (attention.key, depth, 2 * lanes),
            (attention.value, column, lanes),
        )
        return attention.most([column]) <= _MAX_COLUMNS and all(
            operand.read.type == bf16
            and (placed.formula.static_extent(loop) or 1) % length == 0
            and placed.is_contiguous(operand.read, loop, length)
            for operand, loop, length in runs
        )

    def prepare(self, tile: Tile) -> None:
        b, lanes, (depth,) = self.b, self.lanes, self.attention.depth
        with b.loop(0, tile.count) as each, b.loop(0, self.size(depth), 2 * lanes) as trip:
            scope = self.unit(tile, each.index)
            last, queries = b.sub(self._active(scope), 1), list[Value]()
            for lane in range(lanes):  # Lanes past the last query repeat it.
                query = b.add(scope.counters[self.across], b.min(lane, last))
                counters = {**scope.counters, self.across: query, depth: trip.index}
                place = Scope(self.frame, scope.placed).inside(counters)
                queries.append(
                    b.read(source_at(place, self.attention.query).pointer, 0, I32, lanes)
                )
            rows = self._at(self.packed, b.udiv(trip.index, 2), each.index)
            for n, vector in enumerate(transposed(b, queries)):
                b.write(rows, n * self.stride, I32, vector)

    def _depth_loops(self) -> list[Steps]:
        return [Steps(self.b.udiv(self.size(*self.attention.depth), 2), 2, 2 * self.stride)]

    def _exponentiate(self, number: Index, block: Block, shift: Value) -> Value:
        """Each pair of weights takes the place of its first score."""
        b, lanes = self.b, self.lanes
        b.write(self._at(self.weights, block.count, number), 0, f32, constant(-inf, f32, lanes))
        with b.loop(0, block.count, 2, [constant(0.0, f32, lanes)]) as key:
            at = self._at(self.weights, key.index, number)
            first, second = (
                vector_math.exp(b, b.fsub(b.read(at, n * self.stride, f32, lanes), shift))
                for n in range(2)
            )
            # A NaN need not survive the rounding, since it reaches the result through the sum.
            low, high = (b.add(b.cast("bitcast", x, I32), 0x8000) for x in (first, second))
            b.write(at, 0, I32, b.or_(b.lshr(low, 16), b.and_(high, -0x10000)))
            key.carried = [b.fadd(key.carried[0], b.fadd(first, second))]
        return key.carried[0]

    def _values(self, scope: Scope, block: Block) -> tuple[Source, Index, Steps]:
        """Interleaves each two keys' values. An odd one out is repeated, with a weight of 0."""
        b, lanes = self.b, self.lanes
        values, _, (_, along_keys, _) = super()._values(scope, block)
        count, last = b.ceildiv(block.count, 2), b.sub(block.count, 1)
        with b.loop(0, count) as pair, b.loop(0, self.columns, lanes) as column:
            keys = (b.min(b.add(b.mul(pair.index, 2), n), last) for n in range(2))
            rows = (values.moved(b, b.mul(key, along_keys)).pointer for key in keys)
            low, high = (b.cast("zext", b.read(row, column.index, I16, lanes), I32) for row in rows)
            place = b.add(b.mul(pair.index, self.columns), column.index)
            b.write(self.pairs, place, I32, b.or_(low, b.shl(high, 16)))
        return Source(self.pairs, bf16), 2, Steps(count, b.mul(self.columns, 2), 4 * self.stride)
