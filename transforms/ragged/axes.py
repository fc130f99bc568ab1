"""Follows a loop of a compute op through all of its tensors, and gives it another extent."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from xdsl.dialects import tensor
from xdsl.dialects.linalg.attrs import IteratorType
from xdsl.dialects.linalg.ops import GenericOp, IndexOp
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr

from layline.dialects import nn
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.transforms.compute.extents import Dim, Extent, extent_of
from layline.transforms.compute.kernels import outside_values


class Axis(NamedTuple):
    """Dimensions that an op walks together."""

    dims: tuple[Dim, ...]
    extent: Extent
    is_free: bool
    """Each position along it is computed from the same position of the operands alone."""
    is_positional: bool
    """The op computes with the position itself."""

    def position_in(self, value: SSAValue) -> list[int]:
        return [dim.axis for dim in self.dims if dim.tensor is value]


class _Finder:
    def __init__(self) -> None:
        from networkx.utils import UnionFind  # Slow to load, and dense models never need it.

        self.sets = UnionFind()
        self.bound: list[Dim] = []
        self.positional: list[Dim] = []

    def visit(self, op: Operation) -> None:
        tensors = [value for value in (*op.operands, *op.results) if is_tensor(value)]
        dims = [Dim(value, axis) for value in tensors for axis in range(len(shape_of(value)))]
        for dim in dims:
            self.sets.union(dim)
        match op:
            case GenericOp():
                kinds = enumerate(op.iterator_types)
                loops = self._by_maps(op, {n for n, k in kinds if k.data != IteratorType.PARALLEL})
                seen = (each.dim.value.data for each in op.body.ops if isinstance(each, IndexOp))
                self.positional += [loops[loop] for loop in seen if loop in loops]
                self._alike(zip(op.outputs, op.results, strict=True))
            case nn.AttentionOp():
                self._by_maps(op, {*op.loops().keys, *op.loops().depth})
            case nn.RowOp() | nn.ScanOp():
                self._alike([(op.input, op.result)])
                axes = op.row_axes if isinstance(op, nn.RowOp) else [op.axis.value.data]
                self.bound += [Dim(op.input, axis) for axis in axes]
            case nn.FusedOp():
                self._alike(zip(op.yielded, op.results, strict=True))
            case tensor.EmptyOp() | nn.YieldOp():
                pass
            case _:
                self.bound += dims

    def _alike(self, pairs: Iterable[tuple[SSAValue, SSAValue]]) -> None:
        for first, second in pairs:
            for axis in range(len(shape_of(first))):
                self.sets.union(Dim(first, axis), Dim(second, axis))

    def _by_maps(self, op: GenericOp | nn.AttentionOp, summed: set[int]) -> dict[int, Dim]:
        loops: dict[int, Dim] = {}
        bound, written = set(summed), op.indexing_maps.data[-1].data.used_dims()
        for value, attr in zip((*op.operands, *op.results), op.indexing_maps, strict=False):
            for axis, index in enumerate(attr.data.results):
                dim = Dim(value, axis)
                if isinstance(index, AffineDimExpr):
                    self.sets.union(loops.setdefault(index.position, dim), dim)
                else:
                    self.bound.append(dim)
                    bound |= index.used_dims()
        self.bound += [dim for loop, dim in loops.items() if loop in bound or loop not in written]
        return loops


def axes_of(op: Operation) -> list[Axis]:
    """Those of the op's first result come first."""
    finder = _Finder()
    for inner in op.walk():
        finder.visit(inner)
    leaders = finder.sets
    first = [Dim(op.results[0], axis) for axis in range(len(shape_of(op.results[0])))]
    groups: dict[Dim, dict[Dim, None]] = {}
    for dim in (*first, *leaders):
        groups.setdefault(leaders[dim], {})[dim] = None
    bound, positional = ({leaders[d] for d in dims} for dims in (finder.bound, finder.positional))
    axes: list[Axis] = []
    for leader, dims in groups.items():
        distinct = len({dim.tensor for dim in dims}) == len(dims)
        in_results = {dim.tensor for dim in dims}.issuperset(op.results)
        is_free = leader not in bound and distinct and in_results
        axes.append(Axis(tuple(dims), extent_of(*next(iter(dims))), is_free, leader in positional))
    return axes


def resized_sizes(
    value: SSAValue, sizes: Sequence[SSAValue], axis: Axis, new: SSAValue
) -> list[SSAValue]:
    """A list with an entry for each dynamic dimension of `value`, with `new` along the axis."""
    dynamic = [n for n, size in enumerate(shape_of(value)) if size < 0]
    along = axis.position_in(value)
    return [new if n in along else size for n, size in zip(dynamic, sizes, strict=False)]


def resized(
    op: Operation,
    axis: Axis,
    size: SSAValue,
    inputs: Mapping[SSAValue, SSAValue],
    add: Callable[[Operation], object],
) -> Operation:
    """Adds a copy of `op` on other `inputs`, whose free and dynamic axis has this size."""
    copies = dict(inputs)
    for value in outside_values(op):
        if isinstance(value.owner, tensor.EmptyOp):
            add(value.owner.clone(copies))
    copy = op.clone(copies)
    for value in dict.fromkeys(dim.tensor for dim in axis.dims):
        if isinstance(value.owner, tensor.EmptyOp):
            empty = copies[value].owner
            assert isinstance(empty, Operation)
            empty.set_operands(resized_sizes(value, empty.operands, axis, size))
    add(copy)
    return copy
