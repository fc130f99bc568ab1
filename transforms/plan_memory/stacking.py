"""Offsets that are computed on each call, for buffers in a fixed order from low to high."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from xdsl.dialects import memref

from layline.dialects.memory.arenas import required_alignment
from layline.dialects.memory.spaces import Space
from layline.transforms.compute.index_builder import IndexBuilder, Size
from layline.transforms.plan_memory.allocations import Allocation

_FOREVER = range(1 << 62)


class _Skyline:
    """The first free address at each moment.

    A new buffer replaces the steps that it covers, so all of them together look at a linear number.
    """

    def __init__(self, floor: Size) -> None:
        self._starts = [0]
        self.heights = [floor]

    def _steps(self, lifetime: range) -> slice:
        first = bisect_right(self._starts, lifetime.start) - 1
        return slice(first, bisect_left(self._starts, lifetime.stop))

    def under(self, lifetime: range) -> list[Size]:
        return self.heights[self._steps(lifetime)]

    def cover(self, lifetime: range, height: Size) -> None:
        steps = self._steps(lifetime)
        starts, heights = [lifetime.start], [height]
        if self._starts[steps.start] < lifetime.start:
            starts.insert(0, self._starts[steps.start])
            heights.insert(0, self.heights[steps.start])
        if self._starts[steps.stop : steps.stop + 1] != [lifetime.stop]:
            starts.append(lifetime.stop)
            heights.append(self.heights[steps.stop - 1])
        self._starts[steps], self.heights[steps] = starts, heights


def stack(
    order: Sequence[Allocation], floor: Size, space: Space, build: IndexBuilder
) -> tuple[dict[Allocation, Size], Size]:
    """Rests each buffer on the earlier ones that it is alive with. Also returns the top."""
    skyline = _Skyline(build.align(floor, space.alignment))
    offsets: dict[Allocation, Size] = {}
    for allocation in order:
        lifetime = _FOREVER if allocation.requests.apart else allocation.lifetime
        offset = build.largest(skyline.under(lifetime))
        if (alignment := required_alignment(allocation.op, space)) > space.alignment:
            offset = build.align(offset, alignment)
        offsets[allocation] = offset
        skyline.cover(lifetime, build.add(offset, _padded_bytes(allocation, space, build)))
    return offsets, build.largest(skyline.heights)


def _padded_bytes(allocation: Allocation, space: Space, build: IndexBuilder) -> Size:
    # A size may be negative where the program would not have reached its allocation.
    factors = [
        size
        if isinstance(size, int) or isinstance(size.owner, memref.DimOp)
        else build.maximum(size, 0)
        for size in allocation.factors
    ]
    size = build.product(factors)
    known = build.product(factor for factor in factors if isinstance(factor, int))
    assert isinstance(known, int)
    return size if known % space.alignment == 0 else build.align(size, space.alignment)
