"""The generator for `cpu.loops`: any formula as a vectorised loop nest."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from layline.targets.cpu.dialect import LoopSchedule
from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.scope import Lanes, Scope
from layline.targets.cpu.llvm.builder import Builder, Index
from layline.targets.cpu.llvm.types import Value, register_type
from layline.targets.cpu.plans.access import Placed
from layline.targets.cpu.plans.loops import lanes_for, loop_order, native_lanes, transposed_reads
from layline.transforms.compute.expressions import Expr, Read
from layline.transforms.compute.unrolling import unrolled

_SMALL_BODY = 48  # Expressions; a larger body has parallelism enough in one vector.


def emit_loops(frame: Frame, placed: Placed, schedule: LoopSchedule) -> None:
    placed = replace(placed, formula=unrolled(placed.formula))
    points = frame.size(placed.formula, *placed.formula.loops)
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

    def span(self, loop: int, unit: int = 1) -> tuple[Index, Index]:
        """The trips that this part makes. It starts at a multiple of `unit`."""
        b, size = self.b, self.frame.size(self.formula, loop)
        if loop != self.schedule.parallel_loop:
            return 0, size
        start, stop = self.frame.share(b.ceildiv(size, unit))
        return b.min(b.mul(start, unit), size), b.min(b.mul(stop, unit), size)

    def enter(self, scope: Scope, loops: Sequence[int]) -> None:
        scope.hoist(self.formula.roots)
        vector_loop, tile_loop, _ = self.schedule
        if not loops:
            self.store(scope)
        elif loops[0] == tile_loop and vector_loop is not None:
            self.squares(scope, vector_loop, loops[0])
        elif loops[0] == vector_loop:
            waits = any(vector_loop in self.formula.free_loops[f] for f in self.formula.folds)
            small = len(self.formula.expressions) < _SMALL_BODY
            width = lanes_for(self.placed, loops[0], 4 if waits else 2 if small else 1)
            start, stop = self.span(loops[0], width)
            span = (start, self.b.sub(stop, start))
            scope.sweep(loops[0], span, width, lambda inner, _: self.enter(inner, loops[1:]))
        else:
            with self.b.loop(*self.span(loops[0])) as trip:
                self.enter(scope.inside({loops[0]: trip.index}), loops[1:])

    def store(self, scope: Scope) -> None:
        # Every value comes first, since a result may share its buffer with an input.
        values = [scope.value(store.value) for store in self.formula.stores]
        for store, value in zip(self.formula.stores, values, strict=True):
            scope.store(store, value)

    def squares(self, scope: Scope, vector_loop: int, tile_loop: int) -> None:
        """Transposes reads a square at a time, through scratch memory."""
        b, side = self.b, native_lanes(self.placed, self.formula.accesses)
        staged = {
            read: b.scratch(register_type(read.type), side * side)
            for read in transposed_reads(self.placed, vector_loop, tile_loop)
        }

        def over(loop: int, body: Callable[[Index, Index | None], None]) -> None:
            start, stop = self.span(loop, side)
            size = self.formula.static_extent(loop)
            with b.loop(start, stop, side) as trip:
                even = size is not None and size % side == 0
                body(trip.index, None if even else b.min(b.sub(stop, trip.index), side))

        def square(top: Index, height: Index | None, left: Index, width: Index | None) -> None:
            for read, scratch in staged.items():
                rows = [load(read, top, height, left, width, lane) for lane in range(side)]
                for place, vector in enumerate(transposed(b, rows)):
                    b.write(scratch, place * side, register_type(read.type), vector)
            with b.loop(0, side if height is None else height) as row:
                known: dict[Expr, Value] = {
                    read: b.read(scratch, b.mul(row.index, side), register_type(read.type), side)
                    for read, scratch in staged.items()
                }
                counters = {tile_loop: b.add(top, row.index), vector_loop: left}
                self.store(scope.inside(counters, Lanes(vector_loop, side, width), known))

        def load(
            read: Read,
            top: Index,
            height: Index | None,
            left: Index,
            width: Index | None,
            lane: int,
        ) -> Value:
            column = b.add(left, lane if width is None else b.min(lane, b.sub(width, 1)))
            counters = {tile_loop: top, vector_loop: column}
            return scope.inside(counters, Lanes(tile_loop, side, height)).value(read)

        over(
            tile_loop,
            lambda top, height: over(vector_loop, lambda *rest: square(top, height, *rest)),
        )


def transposed(b: Builder, rows: list[Value]) -> list[Value]:
    """Interleaving the upper half of a square with the lower, log2(side) times, transposes it."""
    side = len(rows)
    half = side // 2
    picks = [[n // 2 + start + side * (n % 2) for n in range(side)] for start in (0, half)]
    for _ in range(side.bit_length() - 1):
        rows = [b.shuffle(rows[n], rows[n + half], pick) for n in range(half) for pick in picks]
    return rows
