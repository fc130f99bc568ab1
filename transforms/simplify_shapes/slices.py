"""The parameters of slices and pads, which mix attributes with operands."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects import tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, DenseArrayBase, TensorType, i64
from xdsl.dialects.utils import split_dynamic_index_list
from xdsl.ir import Region, SSAValue

from layline.dialects.diagnostics import error_at
from layline.dialects.tensor_types import shape_of
from layline.transforms.compute.expressions import Constant
from layline.transforms.compute.extents import mixed_list
from layline.transforms.compute.scalar_regions import scalar_expr

Mixed = Sequence[int | SSAValue]
SliceOp = tensor.ExtractSliceOp | tensor.InsertSliceOp


def pad_amounts(op: tensor.PadOp) -> tuple[Mixed, Mixed]:
    return mixed_list(op.static_low, op.low), mixed_list(op.static_high, op.high)


def is_simple_pad(op: tensor.PadOp) -> bool:
    """Whether the pad adds static amounts of one constant."""
    *others, terminator = op.region.block.ops
    return (
        all(isinstance(n, int) and n >= 0 for side in pad_amounts(op) for n in side)
        and isinstance(scalar_expr(terminator.operands[0]), Constant)
        and all(other.name == "arith.constant" for other in others)
    )


class Slice(NamedTuple):
    offsets: Mixed
    sizes: Mixed
    strides: Mixed

    @classmethod
    def of(cls, op: SliceOp) -> Slice:
        return cls(
            mixed_list(op.static_offsets, op.offsets),
            mixed_list(op.static_sizes, op.sizes),
            mixed_list(op.static_strides, op.strides),
        )


def kept_dimensions(op: SliceOp) -> list[int]:
    """The dimensions that the small tensor has; a slice may drop those of size 1."""
    small = op.result if isinstance(op, tensor.ExtractSliceOp) else op.source
    shape = shape_of(small)
    sizes = op.static_sizes.get_values()
    kept: list[int] = []
    for dim, size in enumerate(sizes):
        may_drop = size == 1 and len(sizes) - dim > len(shape) - len(kept)
        if len(kept) < len(shape) and (not may_drop or shape[len(kept)] == 1):
            kept.append(dim)
        elif not may_drop:
            break
    else:
        if len(kept) == len(shape):
            return kept
    raise error_at(op, f"the sizes of this {op.name} do not describe a {small.type}")


def insert_slice(source: SSAValue, dest: SSAValue, where: Slice) -> tensor.InsertSliceOp:
    lists = [split_dynamic_index_list(entries, DYNAMIC_INDEX) for entries in where]
    return tensor.InsertSliceOp.build(
        operands=[source, dest, *(dynamic for _, dynamic in lists)],
        result_types=[dest.type],
        properties={
            f"static_{name}": DenseArrayBase.from_list(i64, static)
            for name, (static, _) in zip(Slice._fields, lists, strict=True)
        },
    )


def pad(source: SSAValue, low: Mixed, high: Mixed, fill: Region, type: TensorType) -> tensor.PadOp:
    static_low, dynamic_low = split_dynamic_index_list(low, DYNAMIC_INDEX)
    static_high, dynamic_high = split_dynamic_index_list(high, DYNAMIC_INDEX)
    return tensor.PadOp(source, dynamic_low, dynamic_high, fill, static_low, static_high, type)
