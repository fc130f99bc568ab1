"""Finds the spatial dimensions: those along which some window slides."""

from collections.abc import Hashable
from itertools import pairwise

from xdsl.dialects import tensor
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.disjoint_set import DisjointSet

from layline.dialects import nn
from layline.dialects.tensor_types import shape_of
from layline.transforms.compute.indexing import Affine
from layline.transforms.simplify_shapes.inference import Shapes, maps_of
from layline.transforms.simplify_shapes.polynomials import Shape

_SPATIAL = "spatial"


class SpatialLoops:
    """A 1x1 convolution is a plain product, but it must keep its neighbours' image dimensions
    for one layout to serve them all."""

    def __init__(self, block: Block, shapes: Shapes) -> None:
        self._sets = DisjointSet[Hashable]([_SPATIAL])
        self._known: set[Hashable] = {_SPATIAL}
        for outer in block.ops:
            for op in outer.body.block.ops if isinstance(outer, nn.FusedOp) else (outer,):
                if isinstance(op, GenericOp):
                    self._tie_loops(op, shapes)
                elif isinstance(op, nn.RowOp | nn.ScanOp | tensor.PadOp):
                    self._tie_tensors(op.result, op.operands[0])
            if isinstance(outer, nn.FusedOp):
                for result, yielded in zip(outer.results, outer.yielded, strict=True):
                    self._tie_tensors(result, yielded)

    def includes(self, op: Operation, loop: int) -> bool:
        return (op, loop) in self._known and self._sets.connected((op, loop), _SPATIAL)

    def _tie_tensors(self, first: SSAValue, second: SSAValue) -> None:
        for axis in range(len(shape_of(first))):
            self._tie((first, axis), (second, axis))

    def _tie_loops(self, op: GenericOp, shapes: Shapes) -> None:
        maps = maps_of(op)
        if maps is None or not op.results:
            return
        # Results stand in for inits, which unrelated ops may share.
        for value, indices in zip((*op.inputs, *op.results), maps, strict=True):
            for axis, index in enumerate(indices):
                if index.loop is not None:
                    self._tie((op, index.loop), (value, axis))
                elif _is_window(index, shapes.loop_sizes(op)):
                    self._tie((value, axis), _SPATIAL)
                    for loop in index.loops:
                        self._tie((op, loop), _SPATIAL)

    def _tie(self, first: Hashable, second: Hashable) -> None:
        for node in (first, second):
            if node not in self._known:
                self._known.add(node)
                self._sets.add(node)
        self._sets.union(first, second)


def _is_window(index: Affine, loops: Shape | None) -> bool:
    """Whether the index mixes loops other than as the digits of one number."""
    if loops is None or not index.is_linear:
        return False
    terms = sorted((abs(index.coefficient(loop)), loop) for loop in index.loops)
    return any(step * loops[loop] != outer for (step, loop), (outer, _) in pairwise(terms))
