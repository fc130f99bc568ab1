"""`tensor.pad` seen as a layout: a tensor stored with a halo needs no copy to be padded."""

from xdsl.dialects import tensor
from xdsl.dialects.builtin import FloatAttr, IntegerAttr
from xdsl.ir import OpResult

from layline.dialects.layout.algebra import Layout
from layline.dialects.layout.encoding import layout_of


def with_halo(layout: Layout, op: tensor.PadOp) -> Layout | None:
    """The layout of `op`'s operand whose bytes are its result's in `layout`, if there is one."""
    terminator = op.region.block.last_op
    assert terminator is not None
    value = terminator.operands[0]
    fill = value.op.properties.get("value") if isinstance(value, OpResult) else None
    margins = list(zip(op.static_low.get_values(), op.static_high.get_values(), strict=True))
    if (
        layout.padding
        or not isinstance(fill, FloatAttr | IntegerAttr)
        or value.owner.name != "arith.constant"  # pyright: ignore[reportAttributeAccessIssue]
        or any(amount < 0 for pair in margins for amount in pair)
    ):
        return None
    return layout.padded(((int(low), int(high)) for low, high in margins), fill.value.data)


def pad_is_view(op: tensor.PadOp) -> bool:
    return with_halo(layout_of(op.result.type), op) == layout_of(op.source.type)
