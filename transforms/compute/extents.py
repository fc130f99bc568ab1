"""The sizes of a tensor's dimensions, traced back to where they were first given."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from xdsl.builder import Builder
from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, DenseArrayBase, TensorType
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.ir import Attribute, OpResult, SSAValue

from layline.dialects import layout, nn, ragged
from layline.dialects.shapes import filled
from layline.dialects.tensor_types import shape_of
from layline.dialects.traits import Kernel
from layline.transforms.compute.expressions import INDEX, Constant
from layline.transforms.compute.scalar_regions import constant_op, scalar_expr

_SAME_SHAPE_OPS = (nn.RowOp, nn.ScanOp, layout.ConvertOp, layout.PinOp, tensor.CastOp)


class Dim(NamedTuple):
    """A dynamic dimension that no SSA value gives, such as an argument's."""

    tensor: SSAValue
    axis: int


Extent = int | SSAValue | Dim
"""Extents that compare equal are equal. `tensor.dim` of an argument is always a `Dim`."""

_SHORTCUTS: ContextVar[dict[SSAValue | Dim, SSAValue | Dim] | None] = ContextVar(
    "shortcuts", default=None
)


def extents_of(value: SSAValue) -> tuple[Extent, ...]:
    return tuple(
        size if size >= 0 else extent_of(value, axis) for axis, size in enumerate(shape_of(value))
    )


def extent_of(value: SSAValue, axis: int) -> Extent:
    size = shape_of(value)[axis]
    return size if size >= 0 else _trace(Dim(value, axis))


def extent_of_index(value: SSAValue) -> Extent:
    """An index value as an extent."""
    return _trace(value)


@contextmanager
def remembering_extents() -> Iterator[None]:
    """Lets a trace skip what earlier ones crossed, so that a long chain of ops is followed once.

    Meanwhile ops may be replaced and erased, but no value may change its size.
    """
    token = _SHORTCUTS.set({})
    try:
        yield
    finally:
        _SHORTCUTS.reset(token)


def _trace(extent: Extent) -> Extent:
    shortcuts = _SHORTCUTS.get()
    crossed: list[SSAValue | Dim] = []
    while not isinstance(extent, int):
        if shortcuts and (further := shortcuts.get(extent)) is not None and _is_in_use(further):
            crossed.append(extent)
            extent = further
        if (earlier := _earlier(extent)) is None:
            break
        crossed.append(extent)
        extent = earlier
    if shortcuts is not None and len(crossed) > 1:
        # A shortcut stops one step early, so that the answer is always read from the present IR.
        shortcuts.update(dict.fromkeys(crossed[:-1], crossed[-1]))
    return extent


def _is_in_use(extent: SSAValue | Dim) -> bool:
    value = extent.tensor if isinstance(extent, Dim) else extent
    return value.first_use is not None and value.owner.parent is not None


def _earlier(extent: SSAValue | Dim) -> Extent | None:
    if not isinstance(extent, Dim):
        if isinstance(constant := scalar_expr(extent), Constant):
            return max(0, int(constant.value))
        op = extent.owner
        if isinstance(op, tensor.DimOp) and isinstance(axis := scalar_expr(op.index), Constant):
            return Dim(op.source, int(axis.value))
        return None
    value, axis = extent
    shape = shape_of(value)
    if shape[axis] >= 0:
        return shape[axis]
    if not isinstance(value, OpResult):
        return None
    match op := value.op:
        case tensor.EmptyOp():
            return op.dynamic_sizes[sum(size < 0 for size in shape[:axis])]
        case LinalgStructuredOperation():
            return Dim(op.outputs[value.index], axis)
        case tensor.InsertSliceOp() | tensor.InsertOp():
            return Dim(op.dest, axis)
        case tensor.ExpandShapeOp():
            return mixed_list(op.static_output_shape, op.dynamic_output_shape)[axis]
        case tensor.ExtractSliceOp() if len(shape) == len(op.static_sizes):
            return mixed_list(op.static_sizes, op.sizes)[axis]
        case tensor.CollapseShapeOp():
            group = [i for i in groups_of(op)[axis] if shape_of(op.src)[i] != 1]
            return Dim(op.src, group[0]) if len(group) == 1 else None
        case tensor.PadOp() if _padding(op, axis) == [0, 0]:
            return Dim(op.source, axis)
        case ragged.SliceOp():
            return op.sizes[sum(size < 0 for size in shape[:axis])]
        case ragged.MapOp():
            return op.sizes_of(value.index)[sum(size < 0 for size in shape[:axis])]
        case nn.FusedOp():
            return Dim(op.yielded[value.index], axis)
        case nn.AttentionOp():
            return Dim(*op.source_of_result_axis(axis))
        case _ if isinstance(op, _SAME_SHAPE_OPS) and isinstance(op.operands[0].type, TensorType):
            return Dim(op.operands[0], axis)
        case _ if (kernel := op.get_trait(Kernel)) is not None:
            return Dim(*kernel.source_of_size(op, value.index, axis))
    return None


def materialize(builder: Builder, extent: Extent) -> SSAValue:
    """The extent as an index value. It uses `tensor.dim` only where arithmetic cannot give it."""
    if isinstance(extent, SSAValue):
        return extent
    if isinstance(extent, int):
        return builder.insert(constant_op(Constant(extent, INDEX))).result
    op = extent.tensor.owner
    if isinstance(op, tensor.CollapseShapeOp):
        combine, parts = arith.MuliOp, [extent_of(op.src, i) for i in groups_of(op)[extent.axis]]
    elif isinstance(op, tensor.PadOp):
        combine, parts = arith.AddiOp, _summands(extent)
    else:
        return builder.insert(tensor.DimOp(extent.tensor, materialize(builder, extent.axis))).result
    total = materialize(builder, parts[0])
    for part in parts[1:]:
        total = builder.insert(combine(total, materialize(builder, part))).result
    return total


def _summands(extent: Extent) -> list[Extent]:
    """The extent before any number of pads in a row, and what they add."""
    amounts: list[int | SSAValue] = []
    while isinstance(extent, Dim) and isinstance(op := extent.tensor.owner, tensor.PadOp):
        amounts += _padding(op, extent.axis)
        extent = extent_of(op.source, extent.axis)
    static = sum(amount for amount in amounts if isinstance(amount, int))
    return [extent, *filter(None, [static, *(n for n in amounts if not isinstance(n, int))])]


def static_shape(extents: Sequence[Extent]) -> tuple[int, ...]:
    return tuple(extent if isinstance(extent, int) else DYNAMIC_INDEX for extent in extents)


def empty(
    builder: Builder, extents: Sequence[Extent], element_type: Attribute
) -> SSAValue[Attribute]:
    sizes = [materialize(builder, extent) for extent in extents if not isinstance(extent, int)]
    return builder.insert(
        tensor.EmptyOp(sizes, TensorType(element_type, static_shape(extents)))
    ).tensor


def groups_of(op: tensor.CollapseShapeOp | tensor.ExpandShapeOp) -> list[list[int]]:
    """For each dimension of the collapsed tensor, its dimensions in the expanded one."""
    return [[axis.value.data for axis in group] for group in op.reassociation]


def mixed_list(static: DenseArrayBase[Any], dynamic: Sequence[SSAValue]) -> list[int | SSAValue]:
    """Joins the two halves in which MLIR stores offsets, sizes and strides."""
    return filled(map(int, static.get_values()), dynamic)


def _padding(op: tensor.PadOp, axis: int) -> list[int | SSAValue]:
    return [mixed_list(op.static_low, op.low)[axis], mixed_list(op.static_high, op.high)[axis]]
