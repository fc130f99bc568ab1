"""Plans attention as two products around a running softmax."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from xdsl.dialects.builtin import AnyFloat, f32

from layline.dialects import nn
from layline.dialects.element_types import dtype_of
from layline.dialects.tensor_types import tensor_type
from layline.targets.cpu.dialect import AttentionSchedule
from layline.targets.cpu.plans.access import Placed
from layline.targets.cpu.plans.loops import access_cycles, operation_cycles
from layline.targets.cpu.plans.products import Operand, operand_of
from layline.targets.cpu.plans.score_bounds import upper_bound
from layline.transforms.arguments.typical_sizes import UNKNOWN_EXTENT
from layline.transforms.compute.casts import converted
from layline.transforms.compute.decomposition import attention_extents, attention_reads
from layline.transforms.compute.expressions import Constant, Expr, Gather, Read, apply, walk
from layline.transforms.compute.formulas import Access, Carried, Fold, Formula, Store
from layline.transforms.compute.indexing import indices_of
from layline.transforms.compute.inlining import with_checks
from layline.transforms.compute.scalar_regions import OpaqueOpError, read_block

MAX_DYNAMIC_HEAD = 1024
"""A tile's queries and outputs live on the stack, so a dynamic head size needs a limit."""

_STACK_BYTES = 384 << 10
_VECTORS = 3
_KEY_BLOCK = 128
_FEW_ROWS = 4
_SOFTMAX_CYCLES = 7  # For each vector of scores.
_UNIT_CYCLES = 60
_TRANSPOSE_CYCLES = 3  # For each vector.


def attention_formula(op: nn.AttentionOp) -> Formula | None:
    """The op without its softmax, which has every loop and access of the real thing."""
    types = [op.score_type, *(tensor_type(v).element_type for v in (*op.operands[:3], op.result))]
    if any(isinstance(element, AnyFloat) and element.bitwidth > 32 for element in types):
        return None
    outer, keys, depth, columns = op.loops()
    query, key, value, *extras = attention_reads(op)
    raw = _sum_of_products(tuple(depth), converted(query, f32), converted(key, f32))
    try:
        (score,), checks = read_block(op.body.block, [converted(raw, op.score_type), *extras])
    except OpaqueOpError:
        return None
    weight = converted(with_checks(score, checks), f32)
    if not keys or not columns or not depth or raw not in walk(weight):
        return None
    total = _sum_of_products(tuple(keys), weight, converted(value, f32))
    indices = indices_of(op.indexing_maps.data[-1].data)
    extents = {loop: (extent,) for loop, extent in enumerate(attention_extents(op))}
    return Formula((*outer, *columns), extents, (Store(op.result, indices, total),))


def _sum_of_products(loops: tuple[int, ...], left: Expr, right: Expr) -> Fold:
    update = apply("arith.addf", Carried(loops, 0, f32), apply("arith.mulf", left, right))
    return Fold(loops, (Constant(0.0, f32),), (update,))


def _factors(fold: Fold) -> tuple[Expr, ...]:
    return fold.updates[0].children[1].children


def attention_operands(formula: Formula) -> list[Operand]:
    """The query, key and value of an `attention_formula`."""
    raw, total = formula.folds
    return list(filter(None, map(operand_of, (*_factors(raw), _factors(total)[1]))))


def attention_orders(formula: Formula) -> Iterator[tuple[Access, Sequence[int]]]:
    """For each tensor of an `attention_formula`, the loops that had best walk it innermost."""
    raw, total = formula.folds
    query, key, value = attention_operands(formula)
    columns = _columns(formula)
    yield query.read, raw.loops
    yield key.read, (*total.loops, *raw.loops)
    yield value.read, (*total.loops, *columns)
    yield formula.stores[0], columns
    across = _longest(formula, _rows(formula))
    for extra in _modifiers(formula):
        if isinstance(extra, Read) and across in formula.free_loops[extra]:
            yield extra, (*total.loops, across)


def _rows(formula: Formula) -> list[int]:
    query, key, value = attention_operands(formula)
    return [loop for loop in formula.loops if loop in query.loops - key.loops - value.loops]


def _columns(formula: Formula) -> list[int]:
    score = _factors(formula.folds[1])[0]
    return [loop for loop in formula.loops if loop not in formula.free_loops[score]]


def _longest(formula: Formula, loops: Sequence[int]) -> int | None:
    """Judged by static sizes alone, so that planning and generating agree."""

    def length(loop: int) -> int:
        return prod(n if isinstance(n, int) else UNKNOWN_EXTENT for n in formula.extents[loop])

    return max(reversed(loops), key=length, default=None)


def _modifiers(formula: Formula) -> list[Expr]:
    """The parts of a score beyond its product."""
    raw, total = formula.folds
    inside = set(walk(raw))
    return [expr for expr in walk(_factors(total)[0]) if expr not in inside]


@dataclass(frozen=True)
class Attention:
    """The parts that the loops of an `attention_formula` play, in given layouts."""

    placed: Placed
    query: Operand
    key: Operand
    value: Operand
    batch: list[int]
    rows: list[int]
    """Over the queries that share their keys and values."""
    query_loop: int | None
    """The one of `rows` that may run across the lanes."""
    key_loop: int
    other_keys: list[int]
    depth: list[int]
    column: int

    @staticmethod
    def of(placed: Placed) -> Attention | None:
        """`placed` holds a merged `attention_formula`."""
        formula = placed.formula
        raw, total = formula.folds
        query, key, value = attention_operands(formula)
        rows = _rows(formula)
        key_loop, column = _longest(formula, total.loops), _longest(formula, _columns(formula))
        depth = [loop for loop in raw.loops if formula.extents[loop]]
        if key_loop is None or column is None or not depth:
            return None
        strided = [(key, loop) for loop in (key_loop, *depth)] + [
            (value, key_loop),
            (value, column),
        ]
        if not all(_has_one_stride(placed, *pair) for pair in strided):
            return None
        return Attention(
            placed,
            query,
            key,
            value,
            [loop for loop in formula.loops if loop != column and loop not in rows],
            rows,
            _longest(formula, rows),
            key_loop,
            [loop for loop in total.loops if loop != key_loop],
            placed.by_distance(key.read, depth),
            column,
        )

    @property
    def lanes(self) -> int:
        return self.placed.machine.vector_bytes // 4

    @property
    def raw_score(self) -> Fold:
        return self.placed.formula.folds[0]

    @property
    def factors(self) -> tuple[Expr, ...]:
        """An element of the query and one of the key, in f32."""
        return _factors(self.raw_score)

    @property
    def score(self) -> Expr:
        return _factors(self.placed.formula.folds[1])[0]

    @cached_property
    def bound(self) -> Expr | None:
        """At least the score, without the product; None unless it can tell keys apart."""
        bound = None if self.other_keys else upper_bound(self.score, self.raw_score)
        if bound is None or set(walk(bound)).isdisjoint(self.masks):
            return None
        # A range of keys starts anywhere, so a vector of them could straddle two blocks.
        layouts = (self.placed.layouts[mask.tensor] for mask in self.masks)
        return bound if all(len(each.factors) == each.rank for each in layouts) else None

    @cached_property
    def masks(self) -> list[Read]:
        """The extra operands that differ from key to key."""
        formula = self.placed.formula
        reads = (expr for expr in _modifiers(formula) if isinstance(expr, Read))
        return [read for read in reads if self.key_loop in formula.free_loops[read]]

    def most(self, loops: Sequence[int]) -> int:
        """The most points of the depth or the columns that the kernel has room for."""
        extents = [self.placed.formula.static_extent(loop) for loop in loops]
        return MAX_DYNAMIC_HEAD if None in extents else prod(n or 0 for n in extents)

    def tile_height(self, vectors: int) -> int:
        """Keys, or columns, in a register tile. A power of two, as head sizes tend to be."""
        room = (self.placed.machine.vector_registers - vectors - 1) // vectors
        return 1 << min(max(room, 1), 8).bit_length() - 1

    def few_tile(self) -> tuple[int, int]:
        """Queries, and vectors of columns, in a register tile when the queries are few."""
        formula, registers = self.placed.formula, self.placed.machine.vector_registers
        rows = min(_FEW_ROWS, prod(formula.static_extent(n) or _FEW_ROWS for n in self.rows))
        vectors = min(4, (registers - 1) // (rows + 1), -(-self.most([self.column]) // self.lanes))
        return rows, max(vectors, 1)

    @property
    def suits_few(self) -> bool:
        placed, width = self.placed, self.lanes
        return placed.is_contiguous(self.key.read, self.depth[-1], width) and placed.is_contiguous(
            self.value.read, self.column, width
        )

    def fits(self, vectors: int) -> bool:
        rows = self.most(self.depth) + self.most([self.column])
        return rows * vectors * self.placed.machine.vector_bytes <= _STACK_BYTES and (
            self.query_loop is not None or self.suits_few
        )


def _has_one_stride(placed: Placed, operand: Operand, loop: int) -> bool:
    layout = placed.layouts[operand.read.tensor]
    steps = [placed.step(index, loop) for index in operand.read.indices]
    return all(n == 0 or (n and len(layout.digits(dim)) == 1) for dim, n in enumerate(steps))


def plan_attention(placed: Placed) -> tuple[AttentionSchedule, float] | None:
    if (attention := Attention.of(placed)) is None:
        return None
    if (vectors := next(filter(attention.fits, range(_VECTORS, 0, -1)), None)) is None:
        return None
    across, formula = attention.query_loop, placed.formula
    queries = 1 if across is None else placed.size(across)
    is_dynamic = across is not None and formula.static_extent(across) is None
    # Where every key is also a query, few queries have too little to read for the form to matter.
    self_attends = is_dynamic and formula.static_extent(attention.key_loop) is None
    self_attends &= queries == placed.size(attention.key_loop) > 1
    few = attention.lanes // 2 + 1 if attention.suits_few and not self_attends else 1

    def cycles(queries: int) -> float:
        if across is None or queries < few:
            return queries * _few_cycles(attention)
        return -(-queries // attention.lanes) * _many_cycles(attention, across)

    total = cycles(queries)
    if is_dynamic and not self_attends:  # The layouts must suit both prefill and decoding.
        total += cycles(attention.lanes if queries <= attention.lanes // 2 else 1)
    others = [loop for loop in attention.rows if loop != across]
    total *= placed.trips(attention.batch + attention.other_keys + others)
    return AttentionSchedule(few, vectors, _KEY_BLOCK), total


def _many_cycles(attention: Attention, across: int) -> float:
    """For one vector of queries."""
    placed, lanes = attention.placed, attention.lanes
    depth, columns = placed.trips(attention.depth), placed.size(attention.column)
    per_key = _softmax_cycles(attention, across)
    for operand, count, inner in (
        (attention.key, depth, attention.depth[-1]),
        (attention.value, columns, attention.column),
    ):
        per_key += count / placed.machine.fma_units * _scatter_penalty(attention, operand, inner)
    ends = 0.0
    for access, count, inner in (
        (attention.query.read, depth, attention.depth[-1]),
        (placed.formula.stores[0], columns, attention.column),
    ):
        crosswise = placed.is_contiguous(access, inner, lanes)
        ends += count * (
            _TRANSPOSE_CYCLES if crosswise else access_cycles(placed, access, across, lanes)
        )
    return _UNIT_CYCLES + ends + per_key * placed.size(attention.key_loop)


def _few_cycles(attention: Attention) -> float:
    """For one query."""
    placed, lanes, inner = attention.placed, attention.lanes, attention.depth[-1]
    depth, columns = placed.trips(attention.depth), placed.size(attention.column)
    query = access_cycles(placed, attention.query.read, inner, lanes) * depth / lanes
    per_key = (_softmax_cycles(attention, attention.key_loop) + query) / lanes + 2
    for operand, count, loop in (
        (attention.key, depth, inner),
        (attention.value, columns, attention.column),
    ):
        bandwidth = placed.bandwidth(placed.bytes_of(operand.read.tensor))
        size = count * dtype_of(operand.read.type).itemsize
        per_key += size / bandwidth * _scatter_penalty(attention, operand, loop)
    stores = access_cycles(placed, placed.formula.stores[0], attention.column, lanes)
    return _UNIT_CYCLES + stores * columns / lanes + per_key * placed.size(attention.key_loop)


def _softmax_cycles(attention: Attention, loop: int) -> float:
    """For one vector of scores along `loop`."""
    placed, total = attention.placed, float(_SOFTMAX_CYCLES)
    for expr in _modifiers(placed.formula):
        if attention.key_loop in (loops := placed.formula.free_loops[expr]):
            total += operation_cycles(expr)
            if isinstance(expr, Read | Gather) and loop in loops:
                total += access_cycles(placed, expr, loop, attention.lanes)
    return total


def _scatter_penalty(attention: Attention, operand: Operand, inner: int) -> float:
    """One head's keys or values are best read as one stretch of memory."""
    placed = attention.placed
    if placed.distance(operand.read, inner) != 1:
        return 1.3
    longest = max(placed.trips(attention.depth), placed.size(attention.column))
    return 1.15 if placed.distance(operand.read, attention.key_loop) > longest else 1.0
