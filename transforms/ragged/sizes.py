"""What is known of a ragged extent before the program runs: its schedule and its typical size."""

from collections.abc import Callable, Mapping
from math import prod

from xdsl.ir import OpResult, SSAValue

from layline.dialects import ragged
from layline.transforms.arguments.typical_sizes import UNKNOWN_EXTENT, TypicalSizes
from layline.transforms.compute.extents import Dim, Extent, extent_of, extent_of_index, extents_of
from layline.transforms.ragged.regions import ops_in


def schedule_along(extent: Extent) -> ragged.Schedule:
    return ragged.schedule_of(extent.op) if isinstance(extent, OpResult) else ragged.Schedule()


class SliceSizes(TypicalSizes):
    """The sizes in one slice of a map, given those outside it.

    With `estimate`, a length is the average that the sizes of the function's arguments imply.
    """

    def __init__(
        self, op: ragged.MapOp, outer: Callable[[Extent], int], estimate: bool = False
    ) -> None:
        self._outer = outer
        self._inside = {result for inner in op.body.ops for result in inner.results} | {op.index}
        self._originals: Mapping[SSAValue, SSAValue] = {}
        self._lengths: dict[Extent, int] = {}
        self.count = outer(extent_of_index(op.count))
        for each in ops_in(op.body.block, ragged.SliceOp) if estimate else ():
            fused = extents_of(each.result)[: each.fused]
            lengths = [extent for extent in fused if extent in self._inside]
            if lengths and not isinstance(each.source, OpResult):
                others = prod(self(extent) for extent in fused if extent not in lengths)
                cells = outer(Dim(each.source, 0)) / max(1, self.count * others)
                for length in lengths:
                    self._lengths.setdefault(length, max(1, round(cells ** (1 / len(lengths)))))

    def rename(self, originals: Mapping[SSAValue, SSAValue]) -> None:
        """Makes values stand for those from outside the map."""
        self._originals = originals

    def __call__(self, extent: Extent) -> int:
        if isinstance(extent, int):
            return extent
        value = extent.tensor if isinstance(extent, Dim) else extent
        value = self._originals.get(value, value)
        if value in self._inside:
            return self._lengths.get(extent, UNKNOWN_EXTENT)
        outside = (
            extent_of(value, extent.axis) if isinstance(extent, Dim) else extent_of_index(value)
        )
        return self._outer(outside)
