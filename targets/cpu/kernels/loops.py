"""The generator for `cpu.loops`: any formula as a vectorised loop nest."""

from collections.abc import Sequence
from dataclasses import replace

from layline.targets.cpu.dialect import LoopSchedule
from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.interleaving import store_all
from layline.targets.cpu.kernels.kept_terms import with_kept_terms
from layline.targets.cpu.kernels.scope import Scope
from layline.targets.cpu.kernels.squares import Squares
from layline.targets.cpu.kernels.windows import slide
from layline.targets.cpu.llvm.builder import Index
from layline.targets.cpu.llvm.types import Value, constant
from layline.targets.cpu.plans.access import Placed
from layline.targets.cpu.plans.loops import lanes_for, loop_order, native_lanes, window_for
from layline.targets.cpu.plans.windows import Window
from layline.transforms.compute.expressions import INDEX, Constant, Gather, Position, Read, apply
from layline.transforms.compute.formulas import Formula, Store
from layline.transforms.compute.indexing import Affine, loop_indices
from layline.transforms.compute.unrolling import unrolled

_SMALL_BODY = 48  # Expressions; a larger body has parallelism enough in one vector.


def emit_loops(frame: Frame, placed: Placed, schedule: LoopSchedule) -> None:
    if (rows := _inserted_rows(placed, schedule)) is None:
        return _emit_nest(frame, placed, schedule)
    # Rows that turn out to be as long as their destination's are copied as one.
    formula, (outer, inner) = placed.formula, rows
    width = frame.buffers[formula.stores[0].tensor].shape[-1]
    joined = replace(placed, formula=formula.merged(outer, inner))
    shared = inner if schedule.parallel_loop == outer else schedule.parallel_loop
    frame.b.choose(
        frame.b.compare("==", frame.size(formula, inner), width),
        lambda: _emit_nest(frame, joined, schedule._replace(parallel_loop=shared)),
        lambda: _emit_nest(frame, placed, schedule),
    )


def _inserted_rows(placed: Placed, schedule: LoopSchedule) -> tuple[int, int] | None:
    """The loops over the rows and the dynamic columns of an insertion that starts at column 0."""
    formula = placed.formula
    match formula.stores, formula.loops:
        case [Store(target, (*_, row, column), Read(source, indices))], (*_, outer, inner):
            start = Constant(0, INDEX)
            suits = (
                column is apply("arith.addi", Position(Affine.of_loop(inner)), start)
                and placed.step(row, outer) == 1
                and indices == loop_indices(formula.loops)
                and formula.static_extent(inner) is None
                and (schedule.vector_loop, schedule.tile_loop) == (inner, None)
                and all(placed.layouts[tensor].is_row_major for tensor in (source, target))
            )
            return (outer, inner) if suits else None
    return None


def _emit_nest(frame: Frame, placed: Placed, schedule: LoopSchedule) -> None:
    placed = replace(placed, formula=with_kept_terms(unrolled(placed.formula), schedule))
    points = frame.size(placed.formula, *placed.formula.loops)
    points = frame.product([points, *map(frame.extent, placed.formula.targets)])
    nest = _Nest(frame, placed, schedule)
    runs = frame.b.compare("!=", points, 0)
    if schedule.parallel_loop is None:
        runs = frame.b.and_(frame.b.value(runs), frame.b.compare("==", frame.part, 0))
    frame.b.choose(runs, lambda: nest.enter(Scope(frame, placed), loop_order(placed, schedule)))


class _Nest:
    def __init__(self, frame: Frame, placed: Placed, schedule: LoopSchedule) -> None:
        self.frame, self.b = frame, frame.b
        self.placed, self.formula = placed, placed.formula
        self.schedule = schedule
        self.width = 1
        self.window = window_for(placed, schedule)
        if (loop := schedule.vector_loop) is not None:
            waits = any(loop in self.formula.free_loops[fold] for fold in self.formula.folds)
            small = len(self.formula.expressions) < _SMALL_BODY
            self.width = lanes_for(placed, loop, 4 if waits else 2 if small else 1)
            if schedule.tile_loop is not None:
                self.width = native_lanes(placed, self.formula.accesses)
            if self.window:
                self.width = lanes_for(placed, loop, 1)
        self.spans = {loop: self._span(loop) for loop in self.formula.loops}

    def _span(self, loop: int) -> tuple[Index, Index]:
        """The trips that this part makes. They start at a whole vector."""
        b, size = self.b, self.frame.size(self.formula, loop)
        if loop != self.schedule.parallel_loop:
            return 0, size
        unit = self.width if loop in (self.schedule.vector_loop, self.schedule.tile_loop) else 1
        if self.window and loop == self.window.position:
            unit = self.window.count
        start, stop = self.frame.share(b.ceildiv(size, unit))
        return b.min(b.mul(start, unit), size), b.min(b.mul(stop, unit), size)

    def enter(self, scope: Scope, loops: Sequence[int]) -> None:
        scope.hoist(self.formula.roots)
        vector_loop, tile_loop, _ = self.schedule
        if not loops:
            self.store(scope)
        elif self.window and loops[0] == self.window.position:
            self.windows(scope, self.window, loops[1:])
        elif loops[0] == tile_loop and vector_loop is not None:
            Squares(scope, vector_loop, loops[0], self.store).emit(self.spans)
        elif loops[0] == vector_loop:
            start, stop = self.spans[loops[0]]
            span = (start, self.b.sub(stop, start))
            scope.sweep(loops[0], span, self.width, lambda inner, _: self.enter(inner, loops[1:]))
        elif len(loops) == 1 and (previous := _previous_total(self.formula, loops[0])):
            self.scan(scope, loops[0], previous)
        else:
            with self.b.loop(*self.spans[loops[0]]) as trip:
                self.enter(scope.inside({loops[0]: trip.index}), loops[1:])

    def windows(self, scope: Scope, window: Window, loops: Sequence[int]) -> None:
        """Blocks of positions, with at most the vector loop inside them."""
        b, (start, stop) = self.b, self.spans[window.position]

        def block(first: Index, count: int) -> None:
            def results(inner: Scope, _: list[Value]) -> None:
                store_all(slide(inner, window, first, count), self.formula.stores[0])

            if not loops:
                return results(scope, [])
            left, right = self.spans[loops[0]]
            scope.sweep(loops[0], (left, b.sub(right, left)), self.width, results)

        size = self.formula.static_extent(window.position)
        boundary = b.sub(stop, b.urem(b.sub(stop, start), window.count))
        with b.loop(start, boundary, window.count) as trip:
            block(trip.index, window.count)
        if rest := 1 if size is None else size % window.count:
            with b.loop(boundary, stop, rest) as trip:
                block(trip.index, rest)

    def scan(self, scope: Scope, loop: int, previous: Gather) -> None:
        """The total stays in a register. The first trip does not use it."""
        unused = scope.spread(constant(0, previous.type))
        with self.b.loop(*self.spans[loop], 1, [unused]) as trip:
            inner = scope.inside({loop: trip.index}, known={previous: trip.carried[0]})
            self.store(inner)
            trip.carried = [inner.spread(inner.value(self.formula.stores[0].value))]

    def store(self, scope: Scope) -> None:
        # Every value comes first, since a result may share its buffer with an input.
        values = [scope.value(store.value) for store in self.formula.stores]
        for store, value in zip(self.formula.stores, values, strict=True):
            scope.store(store, value)


def _previous_total(formula: Formula, loop: int) -> Gather | None:
    """The read of what the last trip of `loop` stored, as a scan has."""
    if formula.ordered != {loop}:
        return None
    store, before = formula.stores[0], Position(Affine.of_loop(loop) + -1)
    indices = tuple(
        apply("arith.maxsi", before, Constant(0, INDEX)) if index.loop == loop else Position(index)
        for index in store.indices
        if isinstance(index, Affine)
    )
    previous = Gather(store.tensor, indices)
    return previous if previous in formula.free_loops else None
