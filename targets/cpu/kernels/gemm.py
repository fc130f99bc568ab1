"""The generator for `cpu.gemm`: the loops around the microkernel, and its epilogue.

for each batch point, block of rows and panel of columns:   # shared between the parts
  for each stretch of the sum:        # this much of the panel stays in L2
    for each tile of rows:
      microkernel, while prefetching the next stretch
      the last stretch applies the epilogue and stores; earlier ones keep partial sums
"""

from collections.abc import Callable, Sequence
from functools import partial

from xdsl.dialects.builtin import i16

from layline.targets.cpu.dialect import GemmSchedule
from layline.targets.cpu.kernels import interleaving
from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.microkernel import (
    CACHE_LINE,
    Microkernel,
    Prefetch,
    Source,
    Steps,
    Tile,
    add,
    column_masks,
    is_constant,
    loops_of,
    source_at,
)
from layline.targets.cpu.kernels.scope import Lanes, Scope
from layline.targets.cpu.llvm.builder import Index
from layline.targets.cpu.llvm.types import I8, Value, bytes_of
from layline.targets.cpu.plans.products import (
    BLOCK_TILES,
    Level,
    Product,
    batch_loops,
    epilogue_cycles,
)
from layline.transforms.compute.expressions import Constant, Gather
from layline.transforms.compute.indexing import Affine

_MAX_PARTIAL_BYTES = 256 << 10  # Of stack.
_INLINE_EPILOGUE_CYCLES = 6  # A costlier epilogue runs as a loop over rows, to keep code small.
_FEW_TILES = 3
_SHORT_STRETCH = 64
_STREAMS = 4
_STREAM_AHEAD = 2048  # Bytes, when each vector is used by one tile only.


def emit_gemm(frame: Frame, product: Product, levels: list[Level], schedule: GemmSchedule) -> None:
    if not frame.return_if_empty(product.placed.formula):
        Gemm(frame, product, levels, schedule).emit()


class Gemm:
    def __init__(
        self, frame: Frame, product: Product, levels: list[Level], schedule: GemmSchedule
    ) -> None:
        self.frame, self.b = frame, frame.b
        self.product, self.formula = product, product.placed.formula
        self.schedule = schedule
        self.fold = self.formula.folds[0]
        self.width = schedule.vectors * product.lanes
        self.origin = dict.fromkeys(product.depth, 0)
        self.sums = loops_of(frame, product, levels)
        self.row_count = frame.size(self.formula, *product.rows)
        self.columns = frame.size(self.formula, product.column)
        tile_bytes = schedule.rows * self.width * bytes_of(self.fold.type)
        self.block_tiles = max(1, min(BLOCK_TILES, _MAX_PARTIAL_BYTES // tile_bytes))
        # The first `taller` tiles have one row more than the rest.
        self.tiles = self.b.ceildiv(self.row_count, schedule.rows)
        self.height = self.b.udiv(self.row_count, self.tiles)
        self.taller = self.b.urem(self.row_count, self.tiles)
        self.stretch, self.stretches = self._stretches()
        self.partials = None
        if not is_constant(self.stretches, 1):
            self.partials = self.b.scratch(
                self.fold.type, self.block_tiles * schedule.rows * self.width
            )
        longest = self.stretch if isinstance(self.stretch, int) else schedule.depth
        self.wide_rows = None
        is_bounded = isinstance(self.stretch, int) or self.partials is not None
        if product.widens_rows and len(self.sums) == 1 and is_bounded:
            # An odd number of cache lines keeps the rows in different sets.
            per_line = CACHE_LINE // bytes_of(self.fold.type)
            self.pitch = (-(-longest // per_line) | 1) * per_line
            if schedule.rows * self.pitch * bytes_of(self.fold.type) <= _MAX_PARTIAL_BYTES:
                self.wide_rows = self.b.scratch(self.fold.type, schedule.rows * self.pitch)

    def _stretches(self) -> tuple[Index, Index]:
        """The trips of the sum's outermost loop in each stretch, and the number of stretches."""
        b, within = self.b, self.frame.product(steps.trips for steps in self.sums[1:])
        if not self.sums or not isinstance(within, int) or not within or is_constant(self.tiles, 1):
            return (self.sums[0].trips if self.sums else 1), 1
        total, most = self.sums[0].trips, max(1, self.schedule.depth // within)
        placed = self.product.placed
        if placed.bytes_of(self.product.vector.read.tensor) > placed.machine.l2_bytes:
            # A few tiles outrun memory, and short stretches keep its requests flowing evenly.
            few = b.and_(b.compare(">", self.tiles, 1), b.compare("<=", self.tiles, _FEW_TILES))
            most = b.where(few, min(most, max(1, _SHORT_STRETCH // within)), most)
        if not (isinstance(total, int) and isinstance(most, int)):
            return most, b.max(b.ceildiv(total, most), 1)
        count = max(1, -(-total // most))
        stretch = -(-total // count)
        stretch += stretch % 2 if count > 1 and len(self.sums) == 1 else 0
        return stretch, -(-total // stretch) if total else 1

    def emit(self) -> None:
        b, frame, batch = self.b, self.frame, batch_loops(self.product)
        points, panels = frame.size(self.formula, *batch), b.ceildiv(self.columns, self.width)
        blocks = self._row_blocks(b.mul(points, panels))
        root = Scope(frame, self.product.placed)
        root.hoist(self.formula.roots)
        with b.loop(*self.share(frame.product([points, blocks, panels]))) as item:
            rest, panel = b.udiv(item.index, panels), b.urem(item.index, panels)
            point, block = b.udiv(rest, blocks), b.urem(rest, blocks)
            scope = root.inside(frame.point(self.formula, batch, point))
            tiles = [b.udiv(b.mul(b.add(block, n), self.tiles), blocks) for n in (0, 1)]
            column = b.mul(panel, self.width)
            whole = partial(self._panel, scope, column, None, *tiles)
            rest = b.urem(self.columns, self.width)
            cut = partial(self._panel, scope, column, rest, *tiles)
            if is_constant(rest, 0):
                whole()
            else:
                b.choose(b.compare("<=", b.add(column, self.width), self.columns), whole, cut)

    def share(self, items: Index) -> Sequence[Index]:
        """This part's range of the panels of all blocks of rows."""
        return self.frame.share(items)

    def multiply(self, kernel: Microkernel, sums: list[Steps], top: Index, start: Index) -> Tile:
        """The sums of the tile at row `top`, over the stretch that begins at trip `start`."""
        return kernel.run(sums)

    def _row_blocks(self, other_items: Index) -> Index:
        """Parts take different rows when columns are few, or fewer than the rows."""
        b, parts = self.b, self.frame.parts
        blocks = b.ceildiv(self.tiles, self.block_tiles)
        if is_constant(parts, 1):
            return blocks
        items = b.mul(blocks, other_items)
        # A few tiles wait for their weights, which parts that split the rows would each stream.
        enough = b.mul(parts, b.where(b.compare("<=", self.tiles, _FEW_TILES), 1, 8))
        uneven = b.and_(b.compare("!=", b.urem(items, parts), 0), b.compare("<", items, enough))
        by_rows = b.or_(uneven, b.value(b.compare(">", self.row_count, self.columns)))
        return b.where(by_rows, b.min(b.mul(b.ceildiv(blocks, parts), parts), self.tiles), blocks)

    def _panel(
        self, scope: Scope, column: Index, columns: Index | None, first: Index, last: Index
    ) -> None:
        b, product = self.b, self.product
        panel = source_at(scope.inside({product.column: column, **self.origin}), product.vector)
        masks = column_masks(b, columns, self.schedule.vectors, product.lanes)
        if product.is_padded():
            masks = [None] * len(masks)
        with b.loop(0, self.stretches) as stretch:
            sums = list(self.sums)
            if self.partials is not None:
                start, total = b.mul(stretch.index, self.stretch), sums[0].trips
                even = is_constant(b.urem(total, self.stretch), 0)
                length = self.stretch if even else b.min(b.sub(total, start), self.stretch)
                sums[0] = sums[0]._replace(trips=length)
            else:
                start = 0
            moved = panel.moved(b, b.mul(start, sums[0].vector)) if sums else panel
            shift = b.mul(start, sums[0].broadcast) if sums else 0
            prefetch_at = self._prefetches(moved, sums, b.sub(last, first))
            with b.loop(first, last) as tile:
                place = b.sub(tile.index, first)
                top = b.add(b.mul(tile.index, self.height), b.min(tile.index, self.taller))

                def run(rows: int) -> None:
                    scopes = [self._row(scope, b.add(top, row)) for row in range(rows)]
                    sources = [
                        source_at(each.inside(self.origin), product.broadcast).moved(b, shift)
                        for each in scopes
                    ]
                    if self.wide_rows is not None:
                        sources = self._widened(sources, sums[0].trips)
                    self._fetch_ends(scopes, column, len(masks))
                    streams = self._streams(rows)
                    kernel = Microkernel(
                        b,
                        self.fold.type,
                        product.lanes,
                        sources,
                        moved,
                        masks,
                        prefetch_at(place, rows) if streams == 1 else None,
                        product.group == 2,
                        streams,
                    )
                    finish = partial(self._epilogue, scope, scopes, top, column, columns)
                    totals = self.multiply(kernel, sums, top, start)
                    self._accumulate(totals, place, stretch.index, finish)

                self._for_height(tile.index, run)

    def _widened(self, rows: list[Source], length: Index) -> list[Source]:
        b, lanes, element = self.b, self.product.lanes, self.fold.type
        group = self.product.group
        load = Source.load_pairs if group == 2 else Source.load
        wide = [Source(self.wide_rows, element).moved(b, n * self.pitch) for n in range(len(rows))]
        whole = b.sub(length, b.urem(length, lanes))
        for start, stop, step, width in ((0, whole, lanes, lanes), (whole, length, 1, None)):
            if not is_constant(b.sub(stop, start), 0):
                with b.loop(start, stop, step) as trip:
                    for row, copy in zip(rows, wide, strict=True):
                        value = load(row, b, b.mul(trip.index, group), width)
                        b.write(copy.pointer, trip.index, element, value)
        return [copy._replace(element=i16) for copy in wide] if group == 2 else wide

    def _row(self, scope: Scope, row: Index) -> Scope:
        return scope.inside(self.frame.point(self.formula, self.product.rows, row))

    def _for_height(self, tile: Index, run: Callable[[int], None]) -> None:
        b = self.b
        if not isinstance(self.height, int):
            height = b.add(self.height, b.where(b.compare("<", tile, self.taller), 1, 0))
            shorter = {rows: partial(run, rows) for rows in range(1, self.schedule.rows)}
            b.cases(height, shorter, partial(run, self.schedule.rows))
        elif self.taller:
            taller = b.compare("<", tile, self.taller)
            b.choose(taller, partial(run, self.height + 1), partial(run, self.height))
        else:
            run(self.height)

    def _is_only_tile(self, rows: int) -> bool:
        """Tiles are balanced, so one of under half the full height has no others."""
        return is_constant(self.tiles, 1) or 2 * rows < self.schedule.rows

    def _streams(self, rows: int) -> int:
        """A lone tile waits for memory. Where a vector is less than a cache line, several streams
        come faster than one, with or without prefetches."""
        placed = self.product.placed
        is_large = placed.bytes_of(self.product.vector.read.tensor) > placed.machine.l2_bytes
        is_narrow = placed.machine.vector_bytes < CACHE_LINE
        waits = is_large and len(self.sums) == 1 and self._is_only_tile(rows)
        return _STREAMS if waits and is_narrow else 1

    def _prefetches(
        self, panel: Source, sums: list[Steps], tiles: Index
    ) -> Callable[[Index, int], Prefetch | None]:
        """A packed operand is read from start to end, so what comes next is known."""
        b, placed = self.b, self.product.placed
        row_elements = self.width * self.product.group
        row_bytes = row_elements * bytes_of(panel.element)
        packed = bool(sums) and is_constant(sums[-1].vector, row_elements)
        if (
            not packed
            or placed.bytes_of(self.product.vector.read.tensor) <= placed.machine.l1_bytes
        ):
            return lambda place, rows: None
        trips = self.frame.product(steps.trips for steps in sums)
        following = b.address(panel.pointer, b.mul(trips, row_bytes), I8)
        most = -(-row_bytes // min(self.tiles if isinstance(self.tiles, int) else 2, 8))
        per_trip = b.min(b.ceildiv(row_bytes, tiles), most)

        def prefetch(place: Index, rows: int) -> Prefetch | None:
            if rows == 1:  # Its own loads are one dense stream, which the hardware follows better.
                return None
            if self._is_only_tile(rows):
                return Prefetch(
                    b.address(panel.pointer, _STREAM_AHEAD, I8), row_bytes, row_bytes, 1
                )
            start = b.address(following, b.mul(place, b.mul(per_trip, trips)), I8)
            return Prefetch(start, per_trip, most, 2)

        return prefetch

    def _fetch_ends(self, rows: list[Scope], column: Index, vectors: int) -> None:
        """Starts loading what the epilogue will read and write, unless L2 already has it."""
        placed, loop, lanes = self.product.placed, self.product.column, self.product.lanes
        ends = [
            access
            for access in self.formula.accesses
            if not isinstance(access, Gather)
            and all(isinstance(index, Affine) for index in access.indices)
            and access not in (self.product.broadcast.read, self.product.vector.read)
            and placed.is_contiguous(access, loop, vectors * lanes)
        ]
        large = [end for end in ends if placed.bytes_of(end.tensor) > placed.machine.l1_bytes]
        if sum(placed.bytes_of(end.tensor) for end in large) * 2 <= placed.machine.l2_bytes:
            return
        for access, row in ((access, row) for access in large for row in rows):
            buffer = self.frame.buffers[access.tensor]
            start = self.b.address(
                buffer.pointer, row.inside({loop: column}).offset(access), buffer.element
            )
            for offset in range(0, vectors * lanes * bytes_of(buffer.element), CACHE_LINE):
                self.b.prefetch(start, offset, I8, 2)

    def _accumulate(
        self, tile: Tile, place: Index, stretch: Index, finish: Callable[[Tile], None]
    ) -> None:
        """Adds the sums of earlier stretches, and keeps the total unless this is the last."""
        if self.partials is None:
            finish(tile)
            return
        b, element, lanes = self.b, self.fold.type, self.product.lanes
        kept = b.address(self.partials, b.mul(place, self.schedule.rows * self.width), element)
        flat = [vector for row in tile for vector in row]

        def with_earlier() -> list[Value]:
            return [
                self._add(v, b.read(kept, n * lanes, element, lanes)) for n, v in enumerate(flat)
            ]

        flat = b.choose(b.compare(">", stretch, 0), with_earlier, lambda: flat)

        def keep() -> None:
            for n, vector in enumerate(flat):
                b.write(kept, n * lanes, element, vector)

        count = len(tile[0])
        totals = [flat[n : n + count] for n in range(0, len(flat), count)]
        b.choose(b.compare("==", stretch, b.sub(self.stretches, 1)), lambda: finish(totals), keep)

    def _epilogue(
        self,
        scope: Scope,
        rows: list[Scope],
        top: Index,
        column: Index,
        columns: Index | None,
        tile: Tile,
    ) -> None:
        b, element, lanes = self.b, self.fold.type, self.product.lanes
        common = isinstance(self.height, int) or len(tile) >= self.schedule.rows - 1
        if len(tile) == 1 or (common and epilogue_cycles(self.product) <= _INLINE_EPILOGUE_CYCLES):
            for row, sums in zip(rows, tile, strict=True):
                self._store(self._vectors(row, column, columns, sums))
            return
        count = len(tile[0])
        spilled = b.scratch(element, len(tile) * count * lanes)
        for n, vector in enumerate(vector for row in tile for vector in row):
            b.write(spilled, n * lanes, element, vector)
        fit_two = interleaving.helps(b.machine) and 2 * count <= interleaving.CHAINS
        together = 2 if fit_two and len(tile) % 2 == 0 else 1
        with b.loop(0, len(tile), together) as trip:
            scopes: list[Scope] = []
            for row in (b.add(trip.index, n) for n in range(together)):
                start = b.address(spilled, b.mul(row, count * lanes), element)
                sums = [b.read(start, n * lanes, element, lanes) for n in range(count)]
                scopes += self._vectors(self._row(scope, b.add(top, row)), column, columns, sums)
            self._store(scopes)

    def _vectors(
        self, row: Scope, column: Index, columns: Index | None, sums: list[Value]
    ) -> list[Scope]:
        """A scope for each vector of a row, which knows its sum."""
        b, product, (init,) = self.b, self.product, self.fold.inits
        scopes: list[Scope] = []
        for n, total in enumerate(sums):
            active = None if columns is None else b.sub(columns, n * product.lanes)
            if isinstance(active, int) and active >= product.lanes:
                active = None
            counter = {product.column: b.add(column, n * product.lanes)}
            scope = row.inside(counter, Lanes(product.column, product.lanes, active))
            if not (isinstance(init, Constant) and init.value == 0):
                total = self._add(total, scope.spread(scope.value(init)))
            scope.known[self.fold] = total
            scopes.append(scope)
        return scopes

    def _store(self, scopes: list[Scope]) -> None:
        interleaving.store_all(scopes, self.formula.stores[0])

    def _add(self, left: Value, right: Value) -> Value:
        return add(self.b, self.fold.type, left, right)
