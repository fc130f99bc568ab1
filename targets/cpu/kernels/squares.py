"""The two innermost loops of a `cpu.loops` whose reads are transposed a square at a time."""

from collections.abc import Callable, Mapping
from functools import partial, reduce

from layline.targets.cpu.kernels.microkernel import CACHE_LINE
from layline.targets.cpu.kernels.scope import Lanes, Scope
from layline.targets.cpu.llvm.builder import Index
from layline.targets.cpu.llvm.transposes import transposed
from layline.targets.cpu.llvm.types import Value, register_type
from layline.targets.cpu.plans.loops import native_lanes, transposed_reads
from layline.transforms.compute.expressions import Expr, Read
from layline.transforms.compute.formulas import Access
from layline.transforms.compute.indexing import Affine

_BLOCK_ROWS, _BLOCK_COLUMNS = 64, 16
_SMALL_BODY = 8  # Expressions, for which a square's rows are written out.


class Squares:
    """Rows are trips of the tile loop, and columns are trips of the vector loop."""

    def __init__(
        self, scope: Scope, vector_loop: int, tile_loop: int, store: Callable[[Scope], None]
    ) -> None:
        self.scope, self.b, self.formula = scope, scope.b, scope.placed.formula
        self.vector_loop, self.tile_loop, self.store = vector_loop, tile_loop, store
        self.side = native_lanes(scope.placed, self.formula.accesses)
        self.reads = transposed_reads(scope.placed, vector_loop, tile_loop)

    def emit(self, spans: Mapping[int, tuple[Index, Index]]) -> None:
        """Squares go in blocks, so that both sides use up their cache lines and pages."""
        b, side = self.b, self.side
        (first, bottom), (start, right) = spans[self.tile_loop], spans[self.vector_loop]
        rows, columns = (max(size, side) for size in (_BLOCK_ROWS, _BLOCK_COLUMNS))
        with (
            b.loop(first, bottom, rows) as band,
            b.loop(start, right, columns) as block,
            b.loop(band.index, b.min(b.add(band.index, rows), bottom), side) as top,
            b.loop(block.index, b.min(b.add(block.index, columns), right), side) as left,
        ):
            height = self._part(self.tile_loop, top.index, bottom)
            width = self._part(self.vector_loop, left.index, right)
            square = partial(self._square, top.index, left.index)
            fills = [b.compare("==", size, side) for size in (height, width) if size is not None]
            is_whole = reduce(b.and_, fills) if fills else True
            b.choose(is_whole, partial(square, None, None), partial(square, height, width))

    def _part(self, loop: int, start: Index, stop: Index) -> Index | None:
        """How much of a square's side exists. None if that is always all of it."""
        size = self.formula.static_extent(loop)
        if size is not None and size % self.side == 0:
            return None
        if size is not None and size < self.side:
            return size
        return self.b.min(self.b.sub(stop, start), self.side)

    def _fetch_ahead(self, access: Access, counters: Mapping[int, Index]) -> None:
        """Asks for the same place in the next block: the hardware cannot follow so many rows."""
        is_narrow = self.scope.placed.machine.vector_bytes < CACHE_LINE
        if is_narrow and all(isinstance(index, Affine) for index in access.indices):
            column = self.b.add(counters[self.vector_loop], _BLOCK_COLUMNS)
            offset = self.scope.inside({**counters, self.vector_loop: column}).offset(access)
            buffer = self.scope.frame.buffers[access.tensor]
            self.b.prefetch(buffer.pointer, offset, buffer.element)

    def _square(self, top: Index, left: Index, height: Index | None, width: Index | None) -> None:
        b, side = self.b, self.side

        def column(read: Read, lane: int) -> Value:
            at = b.add(left, lane if width is None else b.min(lane, b.sub(width, 1)))
            counters = {self.tile_loop: top, self.vector_loop: at}
            self._fetch_ahead(read, counters)
            return self.scope.inside(counters, Lanes(self.tile_loop, side, height)).value(read)

        def store(row: Index, known: dict[Expr, Value]) -> None:
            counters = {self.tile_loop: b.add(top, row), self.vector_loop: left}
            self._fetch_ahead(self.formula.stores[0], counters)
            self.store(self.scope.inside(counters, Lanes(self.vector_loop, side, width), known))

        rows = {r: transposed(b, [column(r, lane) for lane in range(side)]) for r in self.reads}
        count = side if height is None else height
        is_static = isinstance(count, int) and (width is None or isinstance(width, int))
        if is_static and len(self.formula.expressions) <= _SMALL_BODY:
            for row in range(count):
                store(row, {read: vectors[row] for read, vectors in rows.items()})
            return
        kept = {read: b.scratch(register_type(read.type), side * side) for read in rows}
        for read, vectors in rows.items():
            for row, vector in enumerate(vectors):
                b.write(kept[read], row * side, register_type(read.type), vector)
        with b.loop(0, count) as each:
            place = b.mul(each.index, side)
            store(
                each.index, {r: b.read(kept[r], place, register_type(r.type), side) for r in rows}
            )
