"""The loops that are open while tiling, and where the data of a tile sits."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layline.dialects.layout import REPLICA, Factor, Layout
from layline.targets.trainium.program import (
    HBM,
    SBUF,
    Axis,
    Buffer,
    Item,
    Linear,
    Loop,
    Number,
    Pattern,
    Rotation,
    highest,
)
from layline.targets.trainium.rules import PARTITIONS, can_start_at
from layline.transforms.compute.indexing import Affine

PARTITION = "partition"
SINGLE = -1
"""A loop of one trip, which lies along the partitions when only one of them is used."""


class UnsuitableError(Exception):
    """The kernel cannot work with these layouts, whatever its tile sizes."""


class TooLargeError(Exception):
    """The tiles do not fit."""


class Range(NamedTuple):
    start: Number
    size: Number
    most: int
    """The largest that `size` gets."""

    @staticmethod
    def whole(extent: int) -> Range:
        return Range(0, extent, extent)


class Scope:
    """The body of a loop, with the range that every loop of the formula covers in it."""

    __slots__ = ("body", "bound", "count", "is_block", "known", "met", "parent", "ranges", "trips")

    def __init__(
        self,
        ranges: dict[int, Range],
        parent: Scope | None = None,
        bound: Collection[int] = (),
        is_block: bool = True,
    ) -> None:
        self.ranges, self.parent, self.bound = ranges, parent, bound
        self.is_block = is_block
        """Whether operands are brought on chip for this scope, rather than for one around it."""
        self.body: list[Item] = []
        self.known: dict[Any, View] = {}
        self.count: Number = parent.count if parent else 0
        """The sum of the counters of all open loops."""
        self.trips: int = parent.trips if parent else 1
        """The most times that the body runs."""
        self.met: dict[tuple[Number, Number, int], Loop] = parent.met if parent else {}
        """The kernel's loops so far. Equal ones at one place share variables, so can be joined."""

    def outermost(self, loops: Collection[int], blocks_only: bool = False) -> Scope:
        """Where work that depends on `loops` belongs. It runs before the loops inside."""
        scope = self
        while scope.parent and not (
            any(loop in loops for loop in scope.bound) and (scope.is_block or not blocks_only)
        ):
            scope = scope.parent
        return scope

    def moving(self, loops: Iterable[int]) -> list[int]:
        """The loops that cover more than one point here."""
        return [loop for loop in loops if self.ranges[loop].most > 1]

    def volume(self, loops: Iterable[int]) -> int:
        return prod(self.ranges[loop].most for loop in loops)

    @contextmanager
    def split(self, steps: Iterable[tuple[int, int]], is_block: bool = False) -> Iterator[Scope]:
        """Opens a loop for each `(loop, step)` whose range is longer than the step."""
        scope, opened = self, list[tuple[Scope, Loop]]()
        for loop, step in steps:
            start, extent, most = scope.ranges[loop]
            if most <= step:
                continue
            if (key := (scope.count, extent, step)) not in self.met:
                self.met[key] = Loop.over(extent, step)
            item = self.met[key].twin()
            counter = Linear({item.counter: 1})
            is_even = step == 1 or (isinstance(extent, int) and extent % step == 0)
            tile = Range(start + counter * step, step if is_even else Linear({item.size: 1}), step)
            opened.append((scope, item))
            scope = Scope({**scope.ranges, loop: tile}, scope, (loop,), is_block)
            scope.count, item.body = scope.count + counter, scope.body
            scope.trips *= item.counter.high + 1
        yield scope
        for parent, item in opened:
            parent.body.append(item)

    @contextmanager
    def with_ranges(self, ranges: Mapping[int, Range], is_block: bool = True) -> Iterator[Scope]:
        """Gives loops new ranges, without opening one."""
        scope = Scope({**self.ranges, **ranges}, self, ranges, is_block)
        yield scope
        self.body += scope.body


class View(NamedTuple):
    """The address of an element, as a function of the loops.

    On chip, position `first + counter` of the loop `along` is in partition `position % width`,
    and `chunk` elements on for each `position // width`. A width of 0 means that every partition
    has a copy.
    """

    buffer: Buffer | Rotation
    offset: Number
    strides: Mapping[int, int]
    along: int | None = None
    first: Number = 0
    width: int = 0
    chunk: int = 0

    @property
    def loops(self) -> list[int]:
        """Those that are not along the partitions, by falling stride."""
        return sorted(self.strides, key=lambda loop: -abs(self.strides[loop]))

    def at(self, indices: Mapping[int, Affine]) -> View:
        """The same data, where each of our loops is a linear function of other loops."""
        offset, strides = self.offset, dict[Any, int]()
        for own, stride in self.strides.items():
            offset += stride * indices[own].constant
            for loop, factor in indices[own].terms:
                strides[loop] = strides.get(loop, 0) + stride * factor
        if self.along is None or not self.width:
            return self._replace(offset=offset, strides=strides)
        index = indices[self.along]
        if (along := Affine(index.terms).loop) is None or along in strides:
            raise UnsuitableError
        first = self.first + index.constant
        return View(self.buffer, offset, strides, along, first, self.width, self.chunk)

    def pattern(self, scope: Scope, along: int, loops: Sequence[int]) -> Pattern:
        """The current tile, with `along` as its first axis and then `loops`."""
        ranges, strides, offset = scope.ranges, self.strides, self.offset
        for loop, stride in strides.items():
            offset += ranges[loop].start * stride
        axes = tuple(Axis(ranges[loop].size, strides.get(loop, 0)) for loop in (along, *loops))
        if not self.width:
            return Pattern(self.buffer, offset, axes)
        start, _, most = ranges[along]
        position = start + self.first
        chunk, partition = divmod(position, self.width) if self.chunk else (0, position)
        crosses = self.chunk and isinstance(partition, int) and partition + most > self.width
        if along != self.along or crosses or (partition and not can_start_at(partition, most)):
            raise UnsuitableError
        return Pattern(self.buffer, offset + chunk * self.chunk, axes, partition)


def partition_factor(layout: Layout) -> Factor | None:
    return next((factor for factor in layout.factors if factor.place), None)


def is_supported(layout: Layout) -> bool:
    """In HBM: whole dimensions. In SBUF: those, and one dimension that runs along partitions."""
    if any(factor.dim == REPLICA for factor in layout.factors):
        return False
    if layout.space in ("", HBM):
        return all(factor == Factor(factor.dim) for factor in layout.factors)
    spread = partition_factor(layout)
    if layout.space != SBUF or spread is None or layout.margins(spread.dim) != (0, 0):
        return False
    own = (Factor(spread.dim, 1, spread.size, PARTITION), Factor(spread.dim, spread.size or 1))
    return (spread.size or 0) <= PARTITIONS and all(
        factor in own if factor.dim == spread.dim else factor == Factor(factor.dim)
        for factor in layout.factors
    )


def on_partitions(dim: int, shape: Sequence[int], outer: Collection[int] = ()) -> Layout:
    """In SBUF, with `dim` along the partitions and the `outer` dimensions before the others."""
    own = [Factor(dim, place=PARTITION)]
    if shape[dim] > PARTITIONS:
        own = [Factor(dim, 1, PARTITIONS, PARTITION), Factor(dim, PARTITIONS)]
    order = sorted(range(len(shape)), key=lambda other: other not in outer)
    others = (Factor(other) for other in order if other != dim)
    return Layout((*own, *others), space=SBUF).simplified(shape)


def new_buffer(layout: Layout, shape: Sequence[int], dtype: np.dtype) -> Buffer:
    sizes = zip(layout.factors, layout.physical_shape(shape), strict=True)
    size = prod(size for factor, size in sizes if not factor.place)
    if layout.space != SBUF:
        return Buffer(HBM, dtype, size)
    return Buffer(SBUF, np.dtype(np.float32) if dtype == np.float64 else dtype, size)


def view_of(buffer: Buffer, layout: Layout, shape: Sequence[int]) -> View:
    """A tensor in its buffer. The view's loops are the tensor's dimensions."""
    strides, stride, width = dict[int, int](), 1, 0
    sizes = layout.physical_shape(shape)
    for factor, size in reversed(list(zip(layout.factors, sizes, strict=True))):
        if factor.place:
            width = size
        else:
            strides[factor.dim], stride = stride, stride * size
    offset = sum(layout.margins(dim)[0] * stride for dim, stride in strides.items())
    if (spread := partition_factor(layout)) is None:
        return View(buffer, offset, strides)
    if width > PARTITIONS:
        raise UnsuitableError
    chunk = strides.pop(spread.dim, 0)
    return View(buffer, offset, strides, spread.dim, 0, width, chunk * (shape[spread.dim] > width))


def span_of(index: Affine, scope: Scope) -> Range:
    """The range that a linear index covers."""
    start, size = index.constant, 1
    for loop, factor in index.terms:
        assert isinstance(loop, int)
        own = scope.ranges[loop]
        start += (own.start if factor > 0 else own.start + own.size - 1) * factor
        size += (own.size - 1) * abs(factor)
    return Range(start, size, highest(size))


def fitting_steps(scope: Scope, loops: Sequence[int], room: int, axes: int) -> dict[int, int]:
    """Even tile sizes for `loops`, the last served first, with at most `room` elements in all."""
    steps: dict[int, int] = {}
    for loop in reversed(loops):
        most = scope.ranges[loop].most
        tiles = -(-most // room) if axes > 0 else most
        step = steps[loop] = -(-most // tiles)
        room, axes = room // step if tiles == 1 else 1, axes - (step > 1)
    return {loop: steps[loop] for loop in loops}
