"""Brings data to where an engine needs it: tiles, DMA, and the ways to transpose."""

from collections.abc import Callable, Mapping, Sequence
from math import gcd, prod
from typing import Any

import numpy as np

from layline.dialects.layout import Factor, Layout
from layline.targets.trainium.estimate import AHEAD_SHARE
from layline.targets.trainium.machine import Machine
from layline.targets.trainium.program import (
    HBM,
    PSUM,
    SBUF,
    Axis,
    Buffer,
    Immediate,
    Instruction,
    Number,
    Pattern,
    Rotation,
)
from layline.targets.trainium.rules import FREE_AXES, FREE_ELEMENTS, OPCODES, PARTITIONS, QUADRANT
from layline.targets.trainium.tiler.views import (
    Range,
    Scope,
    TooLargeError,
    UnsuitableError,
    View,
    fitting_steps,
    span_of,
    view_of,
)
from layline.transforms.compute.indexing import Affine
from layline.transforms.evaluator.numbers import is_float

F32 = np.dtype(np.float32)
WAYS = ("tensor", "dma", "strided", "vector")
"""To transpose: on either engine, by transposing DMA, or by DMA of single elements."""

_SHORT_RUN_BYTES = 128
_MOST_BUFFERS = 8
_AHEAD = 4
_DENSE_STRIDE = 8  # Up to this stride, loading the gaps as well beats loading single elements.
_TRANSPOSE_BANKS = 4


class Mover:
    """Writes instructions that move data, and owns the kernel's temporary buffers."""

    def __init__(
        self, machine: Machine, widths: Mapping[int, int], way: str, depth: int, room: int
    ) -> None:
        self.machine, self.widths, self.way = machine, widths, way
        self.depth = depth
        """How many buffers take turns to receive a loaded tile."""
        self.room = room
        """The most elements on a partition for a tile in passing."""
        self.lane, self.lanes = 0, 1
        """Which of several interleaved iterations is being written."""
        self.innermost: int | None = None
        """If set, an operand gets several buffers only once this loop is open."""
        self.buffers: list[Buffer] = []
        self.ways: set[str] = set()
        """The ways that could have served the transposes so far."""
        self._transpose_banks: list[Buffer] = []

    def width(self, loop: int) -> int:
        return self.widths.get(loop, PARTITIONS)

    def emit(
        self,
        scope: Scope,
        opcode: str,
        results: Sequence[Pattern],
        operands: Sequence[Pattern | Immediate],
        engine: str | None = None,
        **fields: Any,
    ) -> None:
        engine = engine or OPCODES[opcode].engines[0]
        scope.body.append(Instruction(opcode, engine, tuple(results), tuple(operands), **fields))

    def tile(
        self,
        scope: Scope,
        along: int,
        loops: Sequence[int],
        dtype: np.dtype,
        space: str = SBUF,
        depth: int = 2,
        for_dma: bool = False,
    ) -> View:
        """Room for the ranges of these loops. Inside a loop, `depth` buffers take turns."""
        strides, offset, size = dict[int, int](), 0, 1
        for loop in reversed(scope.moving(loops)):
            strides[loop] = size
            offset -= scope.ranges[loop].start * size
            size *= scope.ranges[loop].most
        start, _, most = scope.ranges[along]
        width = min(most, self.width(along))
        chunks = -(-most // width)
        if size > FREE_ELEMENTS[space]:
            raise TooLargeError
        if for_dma and self.depth > 1:  # Short transfers need many in flight to hide latency.
            ahead = self.machine.sbuf_bytes * AHEAD_SHARE // (size * chunks * dtype.itemsize)
            depth = max(depth, self.depth, min(int(ahead), _MOST_BUFFERS, scope.trips))
        elif self.lanes > 1 or self.depth == 1:
            depth = 1
        count = depth if scope.count else 1
        buffers = [Buffer(space, dtype, size * chunks) for _ in range(count)]
        self.buffers += buffers
        buffer = self._in_turn(scope, buffers)
        return View(buffer, offset, strides, along, start * -1, width, size * (chunks > 1))

    def _in_turn(self, scope: Scope, buffers: list[Buffer]) -> Buffer | Rotation:
        if len(buffers) == 1 or not scope.count:
            return buffers[0]
        scope.body.append(rotation := Rotation(buffers))
        return rotation

    def in_sbuf(self, view: View, scope: Scope, dtype: np.dtype | None = None) -> View:
        dtype = view.buffer.dtype if dtype is None else dtype
        if view.buffer.space == SBUF and view.buffer.dtype == dtype:
            return view
        assert view.along is not None
        copy = self.tile(scope, view.along, view.loops, dtype)
        self.move(copy, view, scope)
        return copy

    def move(self, result: View, source: View, scope: Scope) -> None:
        """Copies the current range of the result's loops. At least one side is on chip."""
        if HBM in (result.buffer.space, source.buffer.space):
            self._transfer(result, source, scope)
        elif result.along == source.along:
            engine = "scalar" if is_float(result.buffer.dtype) else "vector"
            self._copy("tensor_copy", engine, result, source, scope)
        else:
            self._transpose(result, source, scope)

    def _copy(self, opcode: str, engine: str, result: View, source: View, scope: Scope) -> None:
        along = source.along if result.along is None else result.along
        assert along is not None
        loops = [loop for loop in scope.moving(result.loops) if loop != along]
        steps = fitting_steps(scope, loops, FREE_ELEMENTS[SBUF], FREE_AXES)
        with scope.split([(along, self.width(along)), *steps.items()]) as inner:
            tiles = [view.pattern(inner, along, inner.moving(loops)) for view in (result, source)]
            self.emit(inner, opcode, tiles[:1], tiles[1:], engine)

    def _transfer(self, result: View, source: View, scope: Scope) -> None:
        is_load = source.buffer.space == HBM
        remote, local = (source, result) if is_load else (result, source)
        queue, along = "load" if is_load else "store", local.along
        assert along is not None
        other = self.better_partition_loop(remote, along, scope)
        if other is None and self._breaks_runs(local, remote, scope):
            loops = [loop for loop in scope.moving(remote.loops) if loop != along]
            steps = fitting_steps(scope, loops, self.room, FREE_AXES)
            with scope.split([(along, self.width(along)), *steps.items()]) as inner:
                passing = self.tile(inner, along, loops, local.buffer.dtype, for_dma=True)
                self.move(passing, source, inner)
                self.move(result, passing, inner)
        elif other is None:
            self._copy("dma_copy", queue, result, source, scope)
        elif is_load and remote.strides[along] == 1 and self._dma_transposes(result, source):
            self._copy("dma_transpose", queue, result, source, scope)
        else:
            loops = [loop for loop in scope.moving(remote.loops) if loop != other]
            rest = scope.volume(loop for loop in loops if loop != along)
            chunks = max(1, self.room // (rest * self.width(along)))
            steps = [(other, self.width(other)), (along, chunks * self.width(along))]
            trips = prod(-(-scope.ranges[loop].most // step) for loop, step in steps)
            # With a buffer for each trip, the queue can run on to the loads that follow.
            depth = trips if trips <= _AHEAD and self.depth > 1 else 1
            with scope.split(steps) as inner:
                dtype = local.buffer.dtype
                passing = self.tile(inner, other, loops, dtype, depth=depth, for_dma=True)
                if is_load:
                    self._copy("dma_copy", queue, passing, source, inner)
                    self._transpose(result, passing, inner)
                else:
                    self._transpose(passing, source, inner)
                    self._copy("dma_copy", queue, result, passing, inner)

    def _breaks_runs(self, local: View, remote: View, scope: Scope) -> bool:
        """Whether the tile's order would leave DMA single elements, where HBM has runs."""
        loops = [loop for loop in scope.moving(remote.loops) if loop != local.along]
        if not loops or remote.strides[loops[-1]] != 1 or local.strides.get(loops[-1]) == 1:
            return False
        self.ways |= {"tensor", "strided"}
        return self.way != "strided"

    def better_partition_loop(self, remote: View, along: int, scope: Scope) -> int | None:
        """A loop to put along the partitions first, if `along` would leave DMA short runs."""
        loops = scope.moving(remote.loops)
        if along not in loops or not remote.strides[along]:
            return None
        step = abs(remote.strides[along])
        outer = [loop for loop in loops if abs(remote.strides[loop]) > step]
        if not outer or step * remote.buffer.dtype.itemsize >= _SHORT_RUN_BYTES:
            return None
        self.ways |= {"tensor", "dma", "strided"}
        return None if self.way == "strided" else max(outer, key=lambda n: scope.ranges[n].most)

    def _dma_transposes(self, result: View, source: View) -> bool:
        sizes = {view.buffer.dtype.itemsize for view in (result, source)}
        return self.way == "dma" and self.machine.dma_transpose and sizes <= {2, 4}

    def _transpose(self, result: View, source: View, scope: Scope) -> None:
        new, old = result.along, source.along
        assert new is not None and old is not None
        self.ways |= {"tensor", "dma"}
        if min(scope.ranges[new].most, scope.ranges[old].most) <= QUADRANT:
            self.ways.add("vector")  # Larger tiles would take it 16 instructions each.
        on_vector = self.way == "vector" or not is_float(source.buffer.dtype)
        if not on_vector:
            source = self.in_sbuf(source, scope)
        others = [(loop, 1) for loop in result.loops if loop != old]
        steps = [(old, self.width(old)), *others, (new, self.width(new))]
        with scope.split(steps + [(old, QUADRANT), (new, QUADRANT)] * on_vector) as inner:
            before, after = source.pattern(inner, old, [new]), result.pattern(inner, new, [old])
            if on_vector:
                self.emit(inner, "transpose", [after], [before], "vector")
            elif self._dma_transposes(result, source):
                self.emit(inner, "dma_transpose", [after], [before])
            else:
                axes = (after.axes[0], Axis(after.axes[1].size, 1))
                landed = Pattern(self._in_turn(inner, self._banks()), 0, axes)
                self.emit(inner, "transpose", [landed], [before])
                self.emit(inner, "tensor_copy", [after], [landed], "scalar")

    def _banks(self) -> list[Buffer]:
        """All of a kernel's transposes land in these, and are copied out at once."""
        if not self._transpose_banks:
            count = 1 if self.depth == 1 else _TRANSPOSE_BANKS // (1 + (self.lanes > 2))
            self._transpose_banks = [Buffer(PSUM, F32, PARTITIONS) for _ in range(count)]
            self.buffers += self._transpose_banks
        first = self.lane * max(1, len(self._transpose_banks) // self.lanes)
        return self._transpose_banks[first:] + self._transpose_banks[:first]

    def stage(
        self,
        stored: View,
        indices: Sequence[Affine],
        scope: Scope,
        along: int,
        dtype: np.dtype,
        rank: Callable[[int], int],
    ) -> View:
        """A copy in SBUF of the box that `indices` cover, with `along` on the partitions.

        Where the copy's order is free, loops of a higher `rank` get the smaller strides.
        """
        ranges, own, meanings = _box(stored, indices, scope, along)
        source = stored.at(dict(enumerate(own)))
        is_shared = along not in source.strides and source.along != along
        if is_shared and source.along is not None:
            raise UnsuitableError
        if is_shared:
            ranges[along] = Range.whole(min(scope.ranges[along].most, self.width(along)))
        loops = [loop for loop in (*source.loops, source.along) if loop not in (along, None)]
        order = sorted(meanings, key=lambda loop: max(map(rank, meanings[loop].loops)))
        with scope.with_ranges(ranges) as inner:
            packed = _packed(stored, own, inner, along, self.width(along), order)
            is_plain = not packed and source.along in (None, along)
            is_plain = is_plain and self.better_partition_loop(source, along, inner) is None
            is_loaded = packed or (source.along is None and (is_plain or self.way == "dma"))
            loops = [loop for loop in loops if loop is not None] if is_plain else order
            rotates = self.innermost is None or bool(scope.ranges[self.innermost].start)
            copy = self.tile(inner, along, loops, dtype, SBUF, 1, bool(is_loaded) and rotates)
            if packed:
                (buffer, offset), size = packed, copy.buffer.size
                axes = Axis(copy.width, 0 if is_shared else size), Axis(size, 1)
                local = Pattern(copy.buffer, 0, (Axis(copy.width, 0), axes[1]))
                self.emit(inner, "dma_copy", [local], [Pattern(buffer, offset, axes)])
            else:
                self.move(copy, source, inner)
        copy = copy._replace(width=0) if is_shared else copy
        return copy.at({along: Affine.of_loop(along), **meanings})


def _box(
    stored: View, indices: Sequence[Affine], scope: Scope, along: int
) -> tuple[dict[int, Range], list[Affine], dict[int, Affine]]:
    """Replaces each index that mixes loops by a new loop over its span, as a window needs.

    Returns the new loops' ranges, the indices in terms of them, and what each loop stands for.
    """
    ranges, own, meanings = dict[int, Range](), list[Affine](), dict[int, Affine]()
    for dim, index in enumerate(indices):
        spread = Affine.of_loop(along) * index.coefficient(along)
        rest = Affine.of_terms(term for term in index.terms if term[0] != along)
        step = gcd(*(factor for _, factor in rest.terms))
        if stored.strides.get(dim) == 1 and step <= _DENSE_STRIDE:
            step = 1
        constant = index.constant
        if rest.terms:
            meaning = rest // step
            if (loop := meaning.loop) is None:
                loop, meaning, constant = -2 - dim, meaning + constant // step, constant % step
                ranges[loop] = span_of(meaning, scope)
            meanings[loop], rest = meaning, Affine.of_loop(loop) * step
        own.append(spread + rest + constant)
    return ranges, own, meanings


def _packed(
    stored: View,
    indices: Sequence[Affine],
    scope: Scope,
    along: int,
    width: int,
    order: Sequence[int],
) -> tuple[Buffer, Number] | None:
    """A constant laid out as the very tiles that are loaded, and the offset of the current one."""
    buffer, loops = stored.buffer, [index.loop for index in indices]
    contents = buffer.contents if isinstance(buffer, Buffer) else None
    if contents is None or None in loops or len(set(loops)) < len(loops):
        return None
    assert isinstance(buffer, Buffer)
    if stored != view_of(buffer, contents.layout, contents.weight.shape):  # It was reshaped.
        return None
    outer, inner, positions = list[Factor](), dict[int, list[Factor]](), list[Number]()
    for dim, (loop, extent) in enumerate(zip(loops, contents.weight.shape, strict=True)):
        assert loop is not None
        start, _, block = scope.ranges[loop]
        position, remainder = divmod(start, block)
        is_whole, is_chunked = block == extent, loop == along and block > width
        if remainder or (is_chunked and not is_whole and block % width):
            return None
        if not is_whole:
            outer.append(Factor(dim, block))
            positions.append(position)
        inner[loop] = [Factor(dim, 1, None if is_whole else block)]
        if is_chunked:
            chunks = Factor(dim, width, None if is_whole else block // width)
            inner[loop] = [Factor(dim, 1, width), chunks]
    layout = Layout((*outer, *(f for loop in (along, *order) for f in inner.get(loop, ()))))
    sizes = layout.physical_shape(contents.weight.shape)
    offset = sum(position * prod(sizes[n + 1 :]) for n, position in enumerate(positions))
    packed = contents._replace(layout=layout)
    return Buffer(HBM, buffer.dtype, prod(sizes), None, packed, True), offset
