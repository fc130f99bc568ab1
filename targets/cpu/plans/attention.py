"""Plans attention as two products around a running softmax."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import AnyFloat, f32

from layline.dialects import nn
from layline.dialects.tensor_types import tensor_type
from layline.targets.cpu.dialect import AttentionSchedule
from layline.targets.cpu.plans.access import Placed
from layline.targets.cpu.plans.loops import access_cycles, operation_cycles
from layline.targets.cpu.plans.products import Operand, Product, operand_of
from layline.transforms.decompose import attention_extents, attention_reads, converted
from layline.transforms.expressions import Constant, Expr, Gather, Read, apply, walk
from layline.transforms.formulas import Carried, Fold, Formula, Store
from layline.transforms.indexing import indices_of
from layline.transforms.inlining import with_checks
from layline.transforms.scalar_regions import OpaqueOpError, read_block

MAX_COLUMNS = 2048
"""A tile's running output lives on the stack."""

_KEY_BLOCK = 512
_SOFTMAX_CYCLES = 10  # For each vector of scores.
_ROW_CYCLES = 50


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
    if not keys or not columns or raw not in walk(weight):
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


@dataclass(frozen=True)
class Attention:
    """`scores` has the keys as its columns. `outputs` sums over them."""

    scores: Product
    outputs: Product
    raw_score: Fold
    score: Expr
    batch: list[int]
    other_keys: list[int]
    """Loops over keys that could not be merged into the one across the lanes."""

    @staticmethod
    def of(placed: Placed) -> Attention | None:
        """`placed` holds a merged `attention_formula`."""
        formula = placed.formula
        raw, total = formula.folds
        score = _factors(total)[0]
        query, key, value = attention_operands(formula)
        lanes = placed.machine.vector_bytes // 4
        key_loop = _across_lanes(placed, key, total.loops, lanes)
        columns = [loop for loop in formula.loops if loop not in formula.free_loops[score]]
        column = _across_lanes(placed, value, columns, lanes)
        if key_loop is None or column is None:
            return None
        width = formula.static_extent(column)
        if width is None or not 0 < width <= MAX_COLUMNS:
            return None
        rows = [loop for loop in formula.loops if loop in query.loops - key.loops - value.loops]
        return Attention(
            Product(placed, query, key, key_loop, rows, raw.loops, lanes),
            # The weights come from scratch memory; the value stands in for them in the plan.
            Product(placed, value, value, column, rows, [key_loop], lanes),
            raw,
            score,
            [loop for loop in formula.loops if loop != column and loop not in rows],
            [loop for loop in total.loops if loop != key_loop],
        )

    def fits(self, vectors: int) -> bool:
        sums = self.outputs.levels()
        return (
            self.scores.levels() is not None
            and sums is not None
            and len(sums) <= 1
            and self.scores.fits(vectors)
            and self.outputs.fits(self.output_vectors(vectors))
        )

    def output_vectors(self, vectors: int) -> int:
        outputs = self.outputs
        return min(vectors, -(-outputs.placed.size(outputs.column) // outputs.lanes))


def _across_lanes(placed: Placed, operand: Operand, loops: Sequence[int], lanes: int) -> int | None:
    return next((loop for loop in loops if placed.is_contiguous(operand.read, loop, lanes)), None)


def plan_attention(placed: Placed) -> tuple[AttentionSchedule, float] | None:
    if (attention := Attention.of(placed)) is None:
        return None
    scores, outputs = attention.scores, attention.outputs
    tiles = [tile for tile in scores.tiles(any_width=True) if attention.fits(tile[1])]
    if not tiles:
        return None

    def products_cycles(tile: tuple[int, int]) -> float:
        rows, vectors = tile
        first = scores.cycles(rows, vectors, scores.levels() or [])
        return first + outputs.cycles(rows, attention.output_vectors(vectors), [])

    rows, vectors = min(tiles, key=products_cycles)
    per_vector = float(_SOFTMAX_CYCLES)
    for expr in set(walk(attention.score)) - set(walk(attention.raw_score)):
        if scores.column in placed.formula.free_loops[expr]:
            per_vector += operation_cycles(expr)
            if isinstance(expr, Read | Gather):
                per_vector += access_cycles(placed, expr, scores.column, scores.lanes)
    stores = access_cycles(placed, placed.formula.stores[0], outputs.column, outputs.lanes)
    per_row = _ROW_CYCLES + per_vector * placed.size(scores.column) / scores.lanes
    per_row += stores * placed.size(outputs.column) / outputs.lanes
    cycles = products_cycles((rows, vectors)) + per_row * placed.trips(scores.rows)
    cycles *= placed.trips(attention.batch + attention.other_keys)
    return AttentionSchedule(rows, vectors, _KEY_BLOCK), cycles
