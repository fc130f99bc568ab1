"""Chooses a formula's tiles: each choice is written out, and the fastest that fits is kept."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice, product
from typing import Any, NamedTuple

from layline.targets.trainium.estimate import dma_charge, estimate, unstalled_cycles
from layline.targets.trainium.machine import Machine
from layline.targets.trainium.program import PSUM, SBUF, Buffer, Item
from layline.targets.trainium.rules import BANK_ELEMENTS, FREE_AXES, PARTITIONS
from layline.targets.trainium.tiler.analysis import Analysis
from layline.targets.trainium.tiler.balance import busy_cycles, relieve_scalar_engine
from layline.targets.trainium.tiler.emitter import Emitter
from layline.targets.trainium.tiler.folds import FoldEmitter
from layline.targets.trainium.tiler.lanes import interleaved
from layline.targets.trainium.tiler.merging import Chain, chains_of, filled_share
from layline.targets.trainium.tiler.moves import WAYS, Mover
from layline.targets.trainium.tiler.views import (
    SINGLE,
    Range,
    Scope,
    TooLargeError,
    UnsuitableError,
    View,
    fitting_steps,
)
from layline.transforms.compute.expressions import Read
from layline.transforms.compute.formulas import Formula
from layline.transforms.compute.indexing import Affine, loops_in

Stored = Mapping[Any, View]
"""Where each tensor of a formula is."""

Steps = tuple[tuple[int, int], ...]

ALIGNMENT = 32
_BRIEF_CYCLES = 2500
"""A kernel this short is mostly latency, which other tiles do not change."""
_LARGE_SHARE = 0.4
_LANE_SHARE = 0.5
_FULLER = 1.4
"""Merged loops are tried if they fill this many times as much of the partitions."""
_SCRATCH_PRICE = 0.01
"""A plan that fills SBUF must be this much faster, as it leaves no room to keep tensors."""


class Role(NamedTuple):
    """Which loops lie along the partitions. A product's operands swap with `along`."""

    along: int
    """In the results."""
    depth: int | None = None
    """In the operands of a product."""


class _Size(NamedTuple):
    tile: int
    """Elements of a result's tile on each partition."""
    fold: int
    """Points of a fold that are taken at once."""
    buffers: int
    """That take turns."""


_SIZES = (
    *(_Size(4096, 4096, 3), _Size(1024, 4096, 3), _Size(512, 4096, 3), _Size(256, 4096, 2)),
    *(_Size(512, 1024, 2), _Size(256, 256, 2), _Size(64, 64, 1), _Size(8, 8, 1), _Size(1, 1, 1)),
)


class _Blocking(NamedTuple):
    """How many tiles make a block, whose operands are loaded together. 0 is all of them."""

    rows: int = 1
    """Along the partitions."""
    columns: int = 1
    rows_first: bool = True
    """Whether the loop over rows is the outer one."""


_PLAIN_BLOCKINGS = (_Blocking(), _Blocking(rows_first=False))
_PRODUCT_BLOCKINGS = (
    *_PLAIN_BLOCKINGS,
    *(_Blocking(1, 0), _Blocking(4, 0), _Blocking(0, 1), _Blocking(4, 1), _Blocking(8, 1)),
    *(_Blocking(1, 2, False), _Blocking(1, 8, False)),
)


class Tiling(NamedTuple):
    role: Role
    size: _Size
    blocking: _Blocking = _Blocking()
    way: str = WAYS[0]
    lanes: int = 1
    """Iterations of the innermost loop that are interleaved, so that engines overlap."""
    is_lean: bool = False
    """Whether a block that serves a whole inner loop of blocks gets only one buffer."""
    is_balanced: bool = False
    """Whether the vector engine takes over some work of the scalar engine."""
    chain: Chain = ()
    """Loops that are first merged into the last of them."""

    def with_buffers(self, count: int) -> Tiling:
        return self._replace(size=self.size._replace(buffers=count))

    def or_smaller(self) -> list[Tiling]:
        """Itself, and then the same tiles in fewer buffers."""
        fewer = self.with_buffers(min(self.size.buffers, 2))
        return list(dict.fromkeys((self, fewer, fewer._replace(is_lean=True))))


class Plan(NamedTuple):
    tiling: Tiling
    body: list[Item]
    buffers: list[Buffer]
    """The temporary ones, in SBUF and PSUM."""
    cycles: float
    dma: float
    scratch: int
    """Bytes of SBUF on each partition."""
    ways: set[str]
    wanted: Mapping[Any, set[int | None]]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Tiler:
    def __init__(self, formula: Formula, machine: Machine) -> None:
        self.formula, self.machine, self.analysis = formula, machine, Analysis(formula)
        self._known_steps: dict[Any, tuple[Steps, Steps, list[int]]] = {}
        self._merged: dict[Chain, Tiler] = {}

    @cached_property
    def roles(self) -> list[Role]:
        analysis, formula = self.analysis, self.formula
        extents = analysis.extents
        loops = [n for n in formula.loops if extents[n] > 1 and n not in formula.ordered]
        depths: list[int | None] = [None]
        for fold in analysis.outer_products[:1]:
            factors = [analysis.free[factor] for factor in analysis.factors[fold]]
            if any(own & set(loops) <= other for own, other in (factors, factors[::-1])):
                loops.append(SINGLE)  # One factor is a vector.
            reads = [e for e in formula.expressions if isinstance(e, Read)]
            windows = loops_in(i for read in reads for i in read.indices if len(i.terms) > 1)
            summed = analysis.depths(fold)
            depths = list(
                dict.fromkeys([*summed[:1], *[n for n in summed if n not in windows][:1]])
            )
        if all(loop in analysis.along_rows for loop in loops):
            loops.append(SINGLE)
        return [Role(along, depth) for along in dict.fromkeys(loops) for depth in depths or [None]]

    def best(self, roles: Sequence[Role], stored: Stored, room: int) -> Plan | None:
        """None if no role suits the layouts, or nothing fits in `room` bytes of SBUF."""
        plans = list(filter(None, (self._search(role, stored, room) for role in roles)))
        if not plans:
            return None
        along = min(plans, key=self._score).tiling.role.along
        share = _FULLER * filled_share(self.analysis.extents[along])
        share /= 2 if along in self.analysis.along_rows else 1  # Sums across partitions are slow.
        for chain in chains_of(self.analysis, stored, share):
            merged = self.merged(chain)
            for role in (role for role in merged.roles if role.along == chain[-1]):
                if plan := merged._search(role, stored, room):
                    plans.append(plan._replace(tiling=plan.tiling._replace(chain=chain)))
        return min(plans, key=self._score)

    def merged(self, chain: Chain) -> Tiler:
        if chain and chain not in self._merged:
            formula = self.formula
            for outer in chain[:-1]:
                formula = formula.merged(outer, chain[-1])
            self._merged[chain] = Tiler(formula, self.machine)
        return self._merged.get(chain, self)

    def _score(self, plan: Plan) -> float:
        crowding = _SCRATCH_PRICE * plan.scratch / self.machine.sbuf_bytes
        return plan.cycles * (1 + crowding) + dma_charge(plan.dma, self.machine)

    def _score_either_way(self, plan: Plan) -> float:
        """Counts what waiting for loads hides, since those may yet run ahead."""
        return self._score(plan) + unstalled_cycles(plan.body, self.machine)

    def first(self, role: Role, stored: Stored, room: int) -> Plan | None:
        """The plan with the largest tiles that fit."""
        return self._first_fit([Tiling(role, size) for size in _SIZES], stored, room, {})

    def _first_fit(
        self, tilings: Sequence[Tiling], stored: Stored, room: int, tried: dict[Any, Plan | None]
    ) -> Plan | None:
        try:
            options = (option for tiling in tilings for option in tiling.or_smaller())
            return next(
                filter(None, (self._attempt(t, stored, room, tried) for t in options)), None
            )
        except UnsuitableError:
            return None

    def _search(self, role: Role, stored: Stored, room: int) -> Plan | None:
        """Improves one choice at a time."""
        tried: dict[Any, Plan | None] = {}
        best = self._first_fit([Tiling(role, size) for size in _SIZES], stored, room, tried)
        choices = (self._ways, self._sizes, self._blockings, self._ways, self._blockings)
        is_brief = best is not None and best.cycles < _BRIEF_CYCLES
        for neighbours in (self._ways,) if is_brief else (*choices, self._depths):
            for tiling in list(neighbours(best)) if best else ():
                plan = self._first_fit([tiling], stored, room, tried)
                if plan and best and self._score(plan) < self._score(best):
                    best = plan
        if best and not is_brief and (tilings := list(self._overlaps(best))):
            plans = (self._first_fit([tiling], stored, room, tried) for tiling in tilings)
            return min((best, *filter(None, plans)), key=self._score_either_way)
        return best

    def _ways(self, plan: Plan) -> Iterator[Tiling]:
        ways = plan.ways if self.machine.dma_transpose else plan.ways - {"dma"}
        return (plan.tiling._replace(way=way) for way in WAYS if way in ways)

    def _sizes(self, plan: Plan) -> Iterator[Tiling]:
        smaller = (size for size in _SIZES if size[:2] < plan.tiling.size[:2])
        return (plan.tiling._replace(size=size) for size in islice(smaller, 3))

    def _blockings(self, plan: Plan) -> Iterator[Tiling]:
        is_product = self.analysis.single_loops(*plan.tiling.role) is not None
        blockings = _PRODUCT_BLOCKINGS if is_product else _PLAIN_BLOCKINGS
        # What stays on chip decides how often the rest is loaded, so large products try more.
        is_large = is_product and plan.scratch > _LARGE_SHARE * self.machine.sbuf_bytes
        return (
            plan.tiling._replace(size=size, blocking=blocking, is_lean=False)
            for size in (plan.tiling.size, *_SIZES[2:4] * is_large)
            for blocking in blockings
        )

    def _depths(self, plan: Plan) -> Iterator[Tiling]:
        return (plan.tiling.with_buffers(count) for count in (2, 3))

    def _overlaps(self, plan: Plan) -> Iterator[Tiling]:
        """Helps where the lane engines wait for each other, or one does most of the work."""
        busy, folds = busy_cycles(plan.body, self.machine), len(self.formula.folds)
        if folds <= 1 and busy["vector"] + busy["scalar"] < _LANE_SHARE * plan.cycles:
            return
        balances = (False, True) if busy["scalar"] > busy["vector"] else (False,)
        for lanes, is_balanced in islice(product((1, 2, 3) if folds else (1,), balances), 1, None):
            yield plan.tiling._replace(lanes=lanes, is_balanced=is_balanced)

    def _attempt(
        self, tiling: Tiling, stored: Stored, room: int, tried: dict[Any, Plan | None]
    ) -> Plan | None:
        blocks, tiles, _ = self._steps(tiling, stored)
        fold = min(tiling.size.fold, self.analysis.longest_fold)
        key = blocks, tiles, fold, tiling.size.buffers, *tiling[3:]
        if key not in tried:
            try:
                plan = self.plan(tiling, stored)
                banks = sum(buffer.space == PSUM for buffer in plan.buffers)
                fits = plan.scratch <= room and banks <= self.machine.psum_banks
                tried[key] = plan if fits else None
            except TooLargeError:
                tried[key] = None
        return tried[key]

    def plan(self, tiling: Tiling, stored: Stored) -> Plan:
        """Writes the instructions. The same tiling of an equal formula gives the same ones."""
        (along, depth), size = tiling.role, tiling.size
        blocks, tiles, order = self._steps(tiling, stored)
        widths = self._widths(stored)
        mover = Mover(self.machine, widths, tiling.way, size.buffers, size.fold)
        emitter = FoldEmitter(self.analysis, stored, mover, order, depth, size.fold)
        root = Scope({loop: Range.whole(n) for loop, n in self.analysis.extents.items()})
        mover.innermost = blocks[-1][0] if blocks and tiling.is_lean else None
        if tiling.lanes == 1:
            with root.split(blocks, is_block=True) as block, block.split(tiles) as tile:
                emitter.store_all(tile, along)
        else:
            self._interleave(root, blocks, tiles, tiling, emitter)
        if tiling.is_balanced:
            relieve_scalar_engine(root.body, self.machine)
        scratch = sum(aligned(b.nbytes) for b in mover.buffers if b.space == SBUF)
        cycles, dma = estimate(root.body, self.machine)
        return Plan(
            tiling, root.body, mover.buffers, cycles, dma, scratch, mover.ways, emitter.wanted
        )

    def _interleave(
        self, root: Scope, blocks: Steps, tiles: Steps, tiling: Tiling, emitter: Emitter
    ) -> None:
        if tiles or not blocks or self.formula.ordered:
            raise UnsuitableError
        *outer, (loop, step) = blocks
        if self.analysis.extents[loop] % (step * tiling.lanes):
            raise UnsuitableError
        emitter.mover.lanes = tiling.lanes
        with root.split([*outer, (loop, step * tiling.lanes)], is_block=True) as scope:
            lanes: list[Scope] = []
            for emitter.mover.lane in range(tiling.lanes):
                own = Range(scope.ranges[loop].start + step * len(lanes), step, step)
                lanes.append(Scope({**scope.ranges, loop: own}, scope, [loop]))
                emitter.store_all(lanes[-1], tiling.role.along)
            scope.body += interleaved([lane.body for lane in lanes])

    def _widths(self, stored: Stored) -> dict[int, int]:
        """Tiles follow the tensors that are kept on chip in several chunks of partitions."""
        widths: dict[int, int] = {}
        for access in self.formula.accesses:
            view = stored[access.tensor]
            if view.chunk and view.along is not None:
                for loop in self.formula.loops_of(access.indices[view.along]):
                    if widths.setdefault(loop, view.width) != view.width:
                        raise UnsuitableError
        return widths

    def _steps(self, tiling: Tiling, stored: Stored) -> tuple[Steps, Steps, list[int]]:
        """The loops over blocks, those over tiles in a block, and the order of a tile's axes."""
        strides, widths = stored[self.formula.stores[0].tensor].strides, self._widths(stored)
        key = (
            tiling.role,
            tiling.size.tile,
            tiling.blocking,
            *strides.items(),
            None,
            *widths.items(),
        )
        if key not in self._known_steps:
            self._known_steps[key] = self._new_steps(tiling, strides, widths)
        return self._known_steps[key]

    def _new_steps(
        self, tiling: Tiling, strides: Mapping[int, int], widths: Mapping[int, int]
    ) -> tuple[Steps, Steps, list[int]]:
        formula, extents, along = self.formula, self.analysis.extents, tiling.role.along
        store = formula.stores[0]
        distances = dict.fromkeys(formula.loops, 0)
        for dim, index in enumerate(store.indices):
            for loop in index.loops if isinstance(index, Affine) else ():
                distances[loop] = abs(strides.get(dim, 1 << 60))
        # Loops along which a fold's result is constant go inside, so that it is computed once.
        folded = set[int]().union(*(self.analysis.free[fold] for fold in self.analysis.outer_folds))
        rows_of = self.analysis.along_rows
        order = sorted(formula.loops, key=lambda n: (n not in folded, n in rows_of, -distances[n]))
        batch = self.analysis.single_loops(*tiling.role)
        single = [n for n in formula.loops if n in formula.ordered or n in (batch or ())]
        columns = [loop for loop in order if loop != along and loop not in single]
        room = tiling.size.tile if batch is None else min(tiling.size.tile, BANK_ELEMENTS)
        whole = Scope({loop: Range.whole(extents[loop]) for loop in columns})
        steps = fitting_steps(whole, columns, room, FREE_AXES - 1)
        for loop in widths.keys() & steps.keys():
            if steps[loop] < extents[loop]:
                steps[loop] = max(1, steps[loop] // widths[loop]) * widths[loop]
        width = widths.get(along, PARTITIONS)
        rows, count, rows_first = tiling.blocking
        row_block = [(along, _even(extents[along], width, rows))]
        column_blocks = {loop: steps[loop] if count else extents[loop] for loop in columns}
        for loop in [loop for loop in columns if steps[loop] < extents[loop]][-1:]:
            column_blocks[loop] = _even(extents[loop], steps[loop], count)
        both = [row_block, list(column_blocks.items())][:: 1 if rows_first else -1]
        blocks = [*((loop, 1) for loop in single), *both[0], *both[1]]
        sizes = dict(blocks)
        return (
            tuple((loop, step) for loop, step in blocks if step < extents[loop]),
            tuple((n, step) for n, step in ((along, width), *steps.items()) if step < sizes[n]),
            [*order, *(loop for loop in extents if loop not in order)],
        )


def _even(extent: int, tile: int, most: int) -> int:
    """The size of near-equal blocks of at most `most` tiles."""
    tiles = -(-extent // tile)
    return min(extent, -(-tiles // -(-tiles // (most or tiles))) * tile)
