"""Plans a contraction or convolution around the register-tiled microkernel.

One operand is loaded as vectors along the `column` loop. The other is broadcast, one element for
each row of the tile, so it may sit in any layout and is never packed.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import NamedTuple

from xdsl.dialects.builtin import IntegerType, bf16, f32, i8, i32

from layline.dialects.element_types import dtype_of
from layline.targets.cpu.dialect import GemmSchedule
from layline.targets.cpu.plans.access import Placed
from layline.targets.cpu.plans.loops import access_cycles, operation_cycles
from layline.transforms.compute.casts import WIDENINGS
from layline.transforms.compute.expressions import Apply, Expr, Gather, Read, walk
from layline.transforms.compute.formulas import Fold, Formula
from layline.transforms.compute.indexing import loops_in

BLOCK_TILES = 43
"""Row tiles that share one pass over the vector operand."""

CHAINS = 8
"""Independent sums that keep the multiply-add units busy."""

_SUMS = {"arith.addf": "arith.mulf", "arith.addi": "arith.muli"}
_LATENCY = 4  # Of a multiply-add.
_LOADS_PER_CYCLE = 2
_MAX_VECTORS = 4
_MAX_ROWS = 12
_MAX_SCATTERED_ROWS = 8  # Each of these takes an address register.
_TILE_CYCLES = 20  # To start and drain a tile.
_LEVEL_CYCLES = 3  # To restart the innermost loop.


class Operand(NamedTuple):
    read: Read
    casts: tuple[Apply, ...]
    """Widenings, in the order that they apply."""

    @property
    def loops(self) -> frozenset[int]:
        return loops_in(self.read.indices)


class Level(NamedTuple):
    """One of the nested loops that make up the sum. A blocked dimension needs several."""

    loop: int
    unit: int
    """How far one trip advances `loop`."""
    count: int | None
    """None for the loop's outermost level, which runs to its extent."""


def operand_of(expr: Expr) -> Operand | None:
    casts: list[Apply] = []
    while isinstance(expr, Apply) and expr.name in WIDENINGS:
        casts.insert(0, expr)
        expr = expr.operands[0]
    return Operand(expr, tuple(casts)) if isinstance(expr, Read) else None


def multiplied(formula: Formula) -> tuple[Fold, Operand, Operand] | None:
    """The parts of a formula that is one sum of products, followed by elementwise work."""
    if len(formula.folds) != 1 or len(formula.stores) != 1 or formula.ordered | formula.table_loops:
        return None
    (fold,) = formula.folds
    if isinstance(fold.type, IntegerType) and fold.type.width.data < 8:
        return None
    match fold.combiner():
        case (name, Apply(product, (left, right))) if _SUMS.get(name) == product:
            first, second = operand_of(left), operand_of(right)
            if first and second:
                return fold, first, second
    return None


@dataclass(frozen=True)
class Product:
    """`broadcast . vector`, summed over `depth`, with the other loops sorted into their parts."""

    placed: Placed
    broadcast: Operand
    vector: Operand
    column: int
    rows: Sequence[int]
    depth: Sequence[int]
    lanes: int
    pair_loop: int | None = None
    """A loop of the sum that the machine's bf16 or i16 dot product takes two trips at a time."""

    @property
    def group(self) -> int:
        """The vector operand's elements in each lane."""
        return 1 if self.pair_loop is None else 2

    @cached_property
    def widens_rows(self) -> bool:
        """Whether a tile first widens its narrow rows as vectors, not as it broadcasts them."""
        if not self.broadcast.casts or (self.broadcast.read.type == bf16 and self.pairable_loops()):
            return False
        loops = [loop for loop in self.depth if self.placed.formula.static_extent(loop) != 1]
        return len(loops) == 1 and self.placed.stride(self.broadcast.read, loops[0]) == 1

    def pairable_loops(self) -> list[int]:
        """Those that could be `pair_loop`, were the vector operand laid out for it."""
        placed, machine = self.placed, self.placed.machine
        types = {(x.read.type, *(c.type for c in x.casts)) for x in (self.broadcast, self.vector)}
        if not (
            (types == {(bf16, f32)} and machine.has("avx512bf16") and self.lanes == 16)
            or (types == {(i8, i32)} and machine.integer_pair_product)
        ):
            return []
        return [
            loop
            for loop in self.depth
            if (placed.formula.static_extent(loop) or 1) % 2 == 0
            and placed.is_contiguous(self.broadcast.read, loop, 2)
            and [i.loop for i in self.vector.read.indices if loop in i.loops] == [loop]
        ]

    def levels(self) -> list[Level] | None:
        """Loops along which both operands' addresses advance evenly, outermost first."""
        placed, levels = self.placed, []
        for loop in self.depth:
            extent, units = placed.formula.static_extent(loop), {1}
            if extent == 1:
                continue
            for read in (self.broadcast.read, self.vector.read):
                layout = placed.layouts[read.tensor]
                for dim, index in enumerate(read.indices):
                    if (step := placed.step(index, loop)) is None:
                        return None
                    if step and len(layout.digits(dim)) > 1:
                        if index.loop != loop or layout.margins(dim)[0]:
                            return None
                        units.update(digit.divisor for digit in layout.digits(dim))
            ordered = sorted(unit for unit in units if unit == 1 or unit < (extent or unit + 1))
            if loop == self.pair_loop:
                ordered = sorted({2, *ordered[1:]})
            if len(ordered) > 1 and (
                extent is None or any(b % a for a, b in pairwise([*ordered, extent]))
            ):
                return None
            levels += [Level(loop, a, b // a) for a, b in pairwise(ordered)]
            levels.append(Level(loop, ordered[-1], None))
        return sorted(levels, key=lambda level: -self.reach(self.broadcast, level))

    def reach(self, operand: Operand, level: Level) -> float:
        return self.placed.distance(operand.read, level.loop, level.unit)

    def trips(self, level: Level) -> int:
        return level.count or self.placed.size(level.loop) // level.unit

    def tiles(self, any_width: bool = False) -> Iterator[tuple[int, int]]:
        """Each `(rows, vectors)` that fits the registers and, unless `any_width`, the columns."""
        placed = self.placed
        extents = [placed.formula.static_extent(loop) for loop in self.rows]
        columns = placed.formula.static_extent(self.column)
        for vectors in range(_MAX_VECTORS, 0, -1):
            if (
                not any_width
                and columns is not None
                and (vectors - 1) * self.lanes >= max(columns, 1)
            ):
                continue
            # One register holds the broadcast, and another an integer product until it is added.
            spare = 2 if isinstance(placed.formula.folds[0].type, IntegerType) else 1
            rows = (placed.machine.vector_registers - vectors - spare) // vectors
            rows = min(rows, _MAX_ROWS if len(self.rows) == 1 else _MAX_SCATTERED_ROWS)
            if None not in extents:  # Tiles differ by at most one row.
                total = max(1, prod(extent or 0 for extent in extents))
                rows = -(-total // -(-total // rows))
            if rows:
                yield rows, vectors

    def fits(self, vectors: int) -> bool:
        width = vectors * self.lanes
        return self.placed.is_contiguous(self.vector.read, self.column, width, self.group)

    def is_padded(self) -> bool:
        """Whether the vector operand is in blocks, so that a whole last vector can be loaded."""
        read = self.vector.read
        (dim,) = (dim for dim, index in enumerate(read.indices) if self.column in index.loops)
        return len(self.placed.layouts[read.tensor].digits(dim)) > 1

    def step_cycles(self, rows: float, vectors: int, bandwidth: float) -> float:
        """For one trip of the microkernel."""
        machine = self.placed.machine
        loaded = vectors * self.lanes * self.group * dtype_of(self.vector.read.type).itemsize
        casts = rows * len(self.broadcast.casts) + vectors * len(self.vector.casts)
        if self.widens_rows:
            casts = 4 * rows / self.lanes + vectors * len(self.vector.casts)
        # Most loads from a window that slides along the lanes straddle two cache lines.
        slides = any(self.column in i.loops and len(i.loops) > 1 for i in self.vector.read.indices)
        return max(
            (rows * vectors + casts * (self.pair_loop is None)) / machine.fma_units,
            (rows + vectors * (1 + slides)) / _LOADS_PER_CYCLE,
            _chain_cycles(rows * vectors),
            loaded / bandwidth,
        ) * (1 + 0.02 / rows + 0.05 / vectors)  # Loads are not quite free; broadcasts least so.

    def cycles(self, rows: int, vectors: int, levels: Sequence[Level]) -> float:
        """For one point of the batch loops, without the epilogue."""
        placed = self.placed
        total_rows, depth = placed.trips(self.rows), placed.trips(self.depth) // self.group
        tiles = -(-total_rows // rows)
        if not tiles:
            return 0.0
        panel = depth * vectors * placed.machine.vector_bytes
        bandwidth = placed.bandwidth(min(panel, placed.machine.l2_bytes))
        whole, rest = divmod(placed.size(self.column), vectors * self.lanes)
        height = total_rows / tiles
        per_step = whole * self.step_cycles(height, vectors, bandwidth)
        if rest:
            per_step += self.step_cycles(height, -(-rest // self.lanes), bandwidth)
        restarts = prod(map(self.trips, levels[:-1]))
        overhead = (whole + bool(rest)) * (_TILE_CYCLES + _LEVEL_CYCLES * restarts)
        return tiles * (depth * per_step * self._stride_penalty(vectors, levels) + overhead)

    def _stride_penalty(self, vectors: int, levels: Sequence[Level]) -> float:
        """Operands that jump between cache lines defeat the prefetchers and crowd cache sets."""
        if not levels:
            return 1.0
        machine, innermost = self.placed.machine, levels[-1]
        depth, penalty = self.placed.trips(self.depth), 1.0
        for operand, dense in (
            (self.vector, vectors * self.lanes * self.group),
            (self.broadcast, 4),
        ):
            jump = self.reach(operand, innermost)
            if jump > dense:
                spread = depth * jump * dtype_of(operand.read.type).itemsize
                penalty += 0.03 if spread <= machine.l1_bytes else 0.2
                penalty += 0.3 if spread > 2 * machine.l2_bytes else 0.0
        return penalty


def _chain_cycles(sums: float) -> float:
    """A trip waits for the last one's sums, with some slack. A small tile alternates sets."""
    return _LATENCY / 2 if 2 * sums <= CHAINS else _LATENCY * 1.15


def products(placed: Placed) -> Iterator[Product]:
    """Each way to give the operands and loops their parts."""
    if (parts := multiplied(placed.formula)) is None:
        return
    fold, first, second = parts
    lanes = placed.machine.vector_bytes // max(4, dtype_of(fold.type).itemsize)
    loops = placed.formula.loops
    for broadcast, vector in ((first, second), (second, first)):
        rows = [loop for loop in loops if loop in broadcast.loops - vector.loops]
        rows = placed.by_distance(placed.formula.stores[0], rows)
        for column in loops:
            if column in vector.loops - broadcast.loops:
                product = Product(placed, broadcast, vector, column, rows, fold.loops, lanes)
                paired = (
                    loop
                    for loop in product.pairable_loops()
                    if placed.is_contiguous(vector.read, loop, 2)
                    and placed.is_contiguous(vector.read, column, lanes, stride=2)
                )
                yield replace(product, pair_loop=next(paired, None))


def batch_loops(product: Product) -> list[int]:
    own = {product.column, *product.rows}
    return [loop for loop in product.placed.formula.loops if loop not in own]


def epilogue_cycles(product: Product) -> float:
    """For one vector of results."""
    placed, formula = product.placed, product.placed.formula
    inside = set(walk(*formula.folds[0].updates)) - set(walk(*formula.folds[0].inits))
    total = access_cycles(placed, formula.stores[0], product.column, product.lanes)
    for expr in formula.expressions:
        if expr not in inside and formula.free_loops[expr]:
            total += operation_cycles(expr)
            if isinstance(expr, Read | Gather) and product.column in formula.free_loops[expr]:
                total += access_cycles(placed, expr, product.column, product.lanes)
    return total


def best_tile(
    product: Product, levels: Sequence[Level], packable: bool = False
) -> tuple[float, int, int] | None:
    """`(cycles, rows, vectors)`. A `packable` vector operand will be laid out to suit."""
    tiles = [tile for tile in product.tiles() if packable or product.fits(tile[1])]
    return min(((product.cycles(*tile, levels), *tile) for tile in tiles), default=None)


def plan_product(placed: Placed) -> tuple[GemmSchedule, float] | None:
    """The best schedule for a formula whose loops are merged, and its cycles on one core."""
    return plan_among(placed, products(placed))


def plan_among(placed: Placed, options: Iterable[Product]) -> tuple[GemmSchedule, float] | None:
    best: tuple[GemmSchedule, float] | None = None
    for product in options:
        levels = product.levels()
        if levels is None or (tile := best_tile(product, levels)) is None:
            continue
        cycles, rows, vectors = tile
        results = placed.trips(product.rows) * -(-placed.size(product.column) // product.lanes)
        cycles = placed.trips(batch_loops(product)) * (cycles + results * epilogue_cycles(product))
        traffic = sum(
            placed.bytes_of(operand.read.tensor) for operand in (product.vector, product.broadcast)
        )
        cycles = max(cycles, traffic / placed.bandwidth(traffic)) + 0.05 * cycles
        if best is None or cycles < best[1]:
            # The panel in use, the one being prefetched and the rows share L2.
            depth = placed.machine.l2_bytes // 4 // (vectors * placed.machine.vector_bytes)
            best = GemmSchedule(product.column, rows, vectors, depth), cycles
    return best


def product_for(placed: Placed, schedule: GemmSchedule) -> Product | None:
    """The product that a schedule describes, if it can run that way."""
    matching = (product for product in products(placed) if product.column == schedule.column_loop)
    return next((product for product in matching if product.fits(schedule.vectors)), None)
