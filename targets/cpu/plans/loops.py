"""Plans a vectorised loop nest, which can run any formula, and predicts its cycles."""

from collections.abc import Iterable
from functools import cache
from math import inf, prod

from layline.dialects.element_types import dtype_of
from layline.dialects.layout import Layout
from layline.targets.cpu.dialect import LoopSchedule
from layline.targets.cpu.llvm.strided import SHUFFLED_STRIDES
from layline.targets.cpu.machine import Machine
from layline.targets.cpu.plans.access import Placed, bandwidth
from layline.targets.cpu.plans.windows import Window, window_of
from layline.transforms.compute.expressions import (
    Apply,
    Captured,
    Constant,
    Expr,
    Gather,
    Read,
    walk,
)
from layline.transforms.compute.formulas import Access, Fold, Formula, Store

IDENTITIES: dict[str, float | None] = {
    "arith.addf": -0.0,
    "arith.mulf": 1.0,
    "arith.addi": 0,
    "arith.muli": 1,
    "arith.xori": 0,
    # With these, a value may be combined in any number of times.
    **dict.fromkeys(
        f"arith.{name}"
        for name in (
            *("andi", "ori", "maxsi", "minsi", "maxui", "minui"),
            *("maximumf", "minimumf", "maxnumf", "minnumf"),
        )
    ),
}
"""The reductions that may be reordered across lanes."""

_SMALL_TERM = 8  # Expressions, which are written out for each lane.
_LATENCY = 4  # Cycles before a fold can use its running value again.
_GATHER_CYCLES = 2.5  # For each lane.
_LANE_CYCLES = 1.25  # To load or store a lane by itself.
_SHUFFLE_CYCLES = 1.25  # For each vector that lanes are picked from.
_SLOW_OPS = {"arith.divf": 4.0, "math.sqrt": 5.0, "math.rsqrt": 9.0}
_LIBRARY_CYCLES = 8.0  # exp, erf and the like.
_TRANSPOSE_CYCLES = 4.0  # For each vector.
_LOOP_CYCLES = 3.0  # To enter an inner loop.
_LAUNCH_CYCLES = 30.0


def native_lanes(placed: Placed, accesses: Iterable[Access]) -> int:
    widest = max((dtype_of(access.tensor.type).itemsize for access in accesses), default=4)
    return placed.machine.vector_bytes // max(4, widest)


def varying(formula: Formula, loop: int) -> list[Access]:
    return [
        access
        for access in formula.accesses
        if any(loop in formula.loops_of(index) for index in access.indices)
    ]


def lanes_for(placed: Placed, loop: int, unroll: int) -> int:
    """Up to `unroll` registers' worth, unless that would run past the end of a block."""
    accesses = varying(placed.formula, loop)
    native = native_lanes(placed, accesses)
    contiguous = [access for access in accesses if placed.is_contiguous(access, loop, native)]
    lanes = native * unroll if len(contiguous) == len(accesses) else native
    while not all(placed.is_contiguous(access, loop, lanes) for access in contiguous):
        lanes //= 2
    return lanes


def fold_lanes(placed: Placed, fold: Fold) -> int | None:
    """The loop of a fold to spread over lanes, when its result is a scalar."""
    combiner = fold.combiner()
    if combiner is None or combiner[0] not in IDENTITIES:
        return None

    def contiguous_reads(loop: int) -> int:
        accesses = varying(placed.formula, loop)
        native = native_lanes(placed, accesses)
        return sum(1 if placed.is_contiguous(a, loop, native) else -1 for a in accesses)

    if not placed.formula.table_loops.isdisjoint(fold.loops):
        return None
    long = [loop for loop in fold.loops if (placed.formula.static_extent(loop) or inf) > 3]
    best = max(long, key=contiguous_reads, default=None)
    return best if best is not None and contiguous_reads(best) >= 0 else None


def fold_lanes_apart(placed: Placed, fold: Fold, vector_loop: int) -> tuple[int, str, Expr] | None:
    """`(loop, op, term)` if a fold's reads are contiguous along its own loop only.

    Each lane of `vector_loop` then folds vectors of its own, as in a matrix-vector product.
    """
    formula, combiner = placed.formula, fold.combiner()
    loops = [loop for loop in fold.loops if formula.static_extent(loop) != 1]
    if vector_loop not in formula.free_loops[fold] or not combiner or len(loops) != 1:
        return None
    parts, lanes = walk(combiner[1]), native_lanes(placed, formula.accesses)
    reads = [x for x in parts if isinstance(x, Read) and loops[0] in formula.free_loops[x]]
    suits = (
        len(parts) <= _SMALL_TERM
        and all(isinstance(x, Apply | Read | Constant | Captured) for x in parts)
        and all(operation_cycles(x) < 1 for x in parts)
        and 2 * (formula.static_extent(loops[0]) or lanes) > lanes
        and any(vector_loop in formula.free_loops[read] for read in reads)
        and all(placed.is_contiguous(read, loops[0], lanes) for read in reads)
        and fold_lanes(placed, fold) is not None
    )
    return (loops[0], *combiner) if suits else None


def transposed_reads(placed: Placed, vector_loop: int, tile_loop: int) -> list[Read]:
    """Reads that are contiguous along `tile_loop` only, so are loaded a square at a time."""
    lanes = native_lanes(placed, placed.formula.accesses)
    return [
        access
        for access in varying(placed.formula, vector_loop)
        if isinstance(access, Read)
        and placed.formula.free_loops[access] <= set(placed.formula.loops)
        and placed.is_contiguous(access, tile_loop, lanes)
        and not placed.is_contiguous(access, vector_loop, lanes)
    ]


def loop_order(placed: Placed, schedule: LoopSchedule) -> list[int]:
    """Outermost first. Loops on which folds depend lead, so that a row's statistics are computed
    once; otherwise the vector loop is innermost."""
    formula = placed.formula
    inner = [loop for loop in (schedule.tile_loop, schedule.vector_loop) if loop is not None]
    loops = [loop for loop in formula.loops if loop not in (*inner, *formula.table_loops)]
    if len(formula.ordered) > 1:
        return loops + inner
    rows = row_loops(formula)
    loops = placed.by_distance(formula.stores[0], loops) + inner
    if window := window_for(placed, schedule):
        return sorted(loops, key=lambda loop: (loop in inner, loop == window.position))
    if (vector_loop := schedule.vector_loop) is not None and schedule.tile_loop is None:
        # Rows that lanes fold apart stay in L1 for the loops that read them again.
        for term in _terms_apart(placed, vector_loop).values():
            reads = (formula.free_loops[x] for x in walk(term) if isinstance(x, Read))
            moving = frozenset[int]().union(*(each for each in reads if vector_loop in each))
            loops.sort(key=lambda loop: loop not in moving)
    return loops if schedule.tile_loop is not None else sorted(loops, key=lambda n: n not in rows)


def window_for(placed: Placed, schedule: LoopSchedule) -> Window | None:
    """Its taps may be taken in any order, so the fold must allow that."""
    window = window_of(placed, schedule.vector_loop) if schedule.tile_loop is None else None
    combiner = window and window.fold.combiner()
    return window if combiner and combiner[0] in IDENTITIES else None


def _terms_apart(placed: Placed, vector_loop: int) -> dict[int, Expr]:
    """The term of each fold whose lanes fold apart, by the fold's loop."""
    found = (fold_lanes_apart(placed, fold, vector_loop) for fold in placed.formula.folds)
    return {loop: term for loop, _, term in filter(None, found)}


def row_loops(formula: Formula) -> frozenset[int]:
    return frozenset[int]().union(*(formula.free_loops[fold] for fold in formula.folds))


def plan_loops(placed: Placed) -> tuple[LoopSchedule, float]:
    """The best schedule for a formula whose loops are merged, and its cycles on one core."""
    formula = placed.formula
    free = [loop for loop in formula.loops if loop not in formula.ordered | formula.table_loops]
    choices: list[tuple[int | None, int | None]] = [(None, None), *((loop, None) for loop in free)]
    if not (formula.folds or formula.ordered or formula.table_loops):
        choices += [
            (loop, other)
            for loop in free
            for other in free
            if other != loop and transposed_reads(placed, loop, other)
        ]
    cycles, _, (vector_loop, tile_loop) = min(
        (_cycles(placed, *choice), place, choice) for place, choice in enumerate(choices)
    )
    traffic = sum(
        map(placed.bytes_of, {a.tensor for a in formula.accesses if not isinstance(a, Gather)})
    )
    cycles += _LAUNCH_CYCLES + traffic / placed.bandwidth(traffic)
    schedule = LoopSchedule(vector_loop, tile_loop, None)
    return schedule._replace(parallel_loop=_parallel_loop(placed, schedule)), cycles


def _parallel_loop(placed: Placed, schedule: LoopSchedule) -> int | None:
    formula = placed.formula
    inner = [loop for loop in (schedule.tile_loop, schedule.vector_loop) if loop is not None]
    loops = [loop for loop in loop_order(placed, schedule) if loop not in formula.ordered]
    if formula.folds:
        loops = [loop for loop in loops if loop in row_loops(formula)]
    enough = 8  # Trips that a few threads can share evenly.

    def shares(loop: int) -> int:
        return min(
            enough, placed.size(loop) // (placed.machine.vector_bytes if loop in inner else 1)
        )

    return max(loops, key=shares, default=None)


def _cycles(placed: Placed, vector_loop: int | None, tile_loop: int | None) -> float:
    formula = placed.formula
    native = native_lanes(placed, formula.accesses)
    spread = {vector_loop} | {
        fold_lanes(placed, fold)
        for fold in formula.folds
        if vector_loop not in formula.free_loops[fold]
    }
    order = loop_order(placed, LoopSchedule(vector_loop, tile_loop, None))
    enclosing = {loop: (formula.free_loops[f], f.loops) for f in formula.folds for loop in f.loops}
    window = window_for(placed, LoopSchedule(vector_loop, tile_loop, None))
    apart = {} if vector_loop is None or window else _terms_apart(placed, vector_loop)
    spread |= apart.keys()
    staged = []
    if vector_loop is not None and tile_loop is not None:
        staged = transposed_reads(placed, vector_loop, tile_loop)

    @cache
    def runs(loops: frozenset[int]) -> float:
        """How often something that depends on these loops executes, once hoisted."""
        around, pending = set[int](), list(loops)
        while pending:
            if (loop := pending.pop()) not in around:
                around.add(loop)
                if loop in formula.table_loops:  # Unrolled, so equal parts are shared.
                    continue
                if loop in enclosing:
                    pending += [*enclosing[loop][0], *enclosing[loop][1]]
                else:
                    pending += order[: order.index(loop)]
        total = 1.0
        for loop in around:
            total *= -(-placed.size(loop) // native) if loop in spread else placed.size(loop)
        return total

    def work(item: Expr | Store, loops: frozenset[int]) -> float:
        if window and (item is window.fold or window.tap in loops):
            return runs(loops | {window.position}) * _window_cycles(
                placed, window, item, vector_loop
            )
        if not loops.isdisjoint(apart):  # Loads and arithmetic overlap in so many chains.
            rows = native if vector_loop in loops else 1
            return runs(loops) * rows * _apart_cycles(placed.machine, item)
        if isinstance(item, Fold) and not apart.keys().isdisjoint(item.loops):
            return runs(loops) * (native * _TRANSPOSE_CYCLES + 4 * _LATENCY)
        if isinstance(item, Fold):
            chains = 1 if spread.isdisjoint([*loops, *item.loops]) else 4
            across = 0 if spread.isdisjoint(item.loops) else 4 * _LATENCY
            return runs(loops | set(item.loops)) * _LATENCY / chains + runs(loops) * across
        if isinstance(item, Read | Gather | Store):
            lane_loop = next((loop for loop in loops if loop in spread), None)
            if item in staged and tile_loop is not None:  # A part of a square costs the whole.
                height = max(1, placed.size(tile_loop))
                return runs(loops) * _TRANSPOSE_CYCLES * (height + -height % native) / height
            return runs(loops) * access_cycles(placed, item, lane_loop, native)
        return runs(loops) * operation_cycles(item)

    everything = frozenset(formula.loops)
    return (
        sum(work(expr, formula.free_loops[expr]) for expr in formula.expressions)
        + sum(work(store, everything) for store in formula.stores)
        + runs(frozenset(order[:-1])) * _LOOP_CYCLES
    )


def _window_cycles(placed: Placed, window: Window, item: Expr | Store, loop: int | None) -> float:
    """For one tap of one vector of results. A product and its sum are one instruction."""
    if isinstance(item, Read):
        loads = len(window.uses(window.count)) / window.taps if item is window.read else 1
        loop = loop if loop in placed.formula.free_loops[item] else None
        lanes = native_lanes(placed, placed.formula.accesses)
        return access_cycles(placed, item, loop, lanes) * loads / window.count
    return 0.75 * operation_cycles(item) if isinstance(item, Apply) else 0.0


def _apart_cycles(machine: Machine, item: Expr | Store) -> float:
    """Each load feeds a multiply-add of its own."""
    return (
        1 / min(machine.fma_units, 2) if isinstance(item, Read) else 0.05 * isinstance(item, Apply)
    )


def access_cycles(placed: Placed, access: Access, loop: int | None, lanes: int) -> float:
    """For one vector along `loop`, or one scalar."""
    if loop is None or placed.is_contiguous(access, loop, lanes):
        return 1.0 if isinstance(access, Store) else 0.5
    stride, is_store = placed.stride(access, loop), isinstance(access, Store)
    if stride and stride in SHUFFLED_STRIDES and not is_store and placed.size(loop) >= lanes:
        return abs(stride) * _SHUFFLE_CYCLES
    # Stores that each open a cache line of their own are slow however they are made.
    is_dense = not is_store or placed.distance(access, loop) <= lanes
    by_lane = is_dense and not placed.machine.has_masks and placed.even_steps(access, loop)
    count = min(lanes, max(placed.size(loop), lanes // 2))
    return count * (_LANE_CYCLES if by_lane else _GATHER_CYCLES)


def operation_cycles(expr: Expr) -> float:
    if not isinstance(expr, Apply):
        return 0.0
    if expr.name in _SLOW_OPS:
        return _SLOW_OPS[expr.name]
    return _LIBRARY_CYCLES if expr.name.startswith("math.") and "abs" not in expr.name else 0.4


def conversion_cycles(
    machine: Machine, shape: tuple[int, ...], itemsize: int, source: Layout, result: Layout
) -> float:
    """What `plan_loops` predicts for a copy, in closed form: there are too many pairs to plan."""
    lanes = machine.vector_bytes // max(4, itemsize)

    def innermost(layout: Layout) -> tuple[int | None, int]:
        pairs = zip(layout.factors, layout.physical_shape(shape), strict=True)
        return next(((f.dim, size) for f, size in reversed(list(pairs)) if size > 1), (None, 1))

    (read_dim, _), (stored_dim, run) = innermost(source), innermost(result)
    per_vector = 1.5 if read_dim == stored_dim else 1.5 + _TRANSPOSE_CYCLES
    traffic = 2 * prod(shape) * itemsize
    work = prod(shape) / run * (-(-run // lanes) * per_vector + _LOOP_CYCLES)
    return _LAUNCH_CYCLES + work + traffic / bandwidth(machine, traffic)
