"""Ops that give the same bytes another shape."""

from collections import Counter
from collections.abc import Sequence
from math import prod

from xdsl.dialects import tensor
from xdsl.ir import Operation, SSAValue

from layline.dialects.layout import layout_of
from layline.dialects.tensor_types import shape_of
from layline.transforms.compute.extents import groups_of
from layline.transforms.compute.index_builder import IndexBuilder, Size


def keeps_bytes(op: Operation) -> bool:
    """Whether the layouts of a view's operand and result put each element at one address."""
    source, result = op.operands[0], op.results[0]
    shape, new_shape = shape_of(source), shape_of(result)
    old, new = layout_of(source.type), layout_of(result.type)
    if old.is_row_major and new.is_row_major:
        return True
    plain_old, plain_new = old.simplified(shape), new.simplified(new_shape)
    if plain_old.is_row_major and plain_new.is_row_major:
        return True
    if isinstance(op, tensor.CollapseShapeOp | tensor.ExpandShapeOp):
        groups = groups_of(op)
        return (
            old.reshaped(shape, new_shape, groups) == plain_new
            or new.reshaped(new_shape, shape, groups) == plain_old
        )
    return not isinstance(op, tensor.ReshapeOp) and (old == new or plain_old == plain_new)


def check_same_volume(
    old: Sequence[Size], new: Sequence[Size], build: IndexBuilder, op: Operation
) -> None:
    def factors(sizes: Sequence[Size]) -> tuple[int, Counter[SSAValue]]:
        known = prod(size for size in sizes if isinstance(size, int))
        return known, Counter(size for size in sizes if isinstance(size, SSAValue))

    if factors(old) != factors(new):
        message = f"the sizes that '{op.name}' gives do not match its operand's"
        build.check("eq", build.product(old), build.product(new), message)
