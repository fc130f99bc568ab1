"""Replaces layouts by tensors of physical shape."""

from xdsl.dialects import tensor
from xdsl.dialects.builtin import TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from layline.dialects.layout import REPLICA, ConvertOp, Layout, PinOp, layout_of
from layline.dialects.tensor_types import is_tensor, shape_of, tensor_type
from layline.dialects.weights import Weight, constant_of, make_constant
from layline.transforms.compute.dead_code import remove_dead_ops
from layline.transforms.compute.extents import groups_of
from layline.transforms.compute.nests import Nest
from layline.transforms.export.writer import Physical, Writer
from layline.transforms.pin_encodings import pin_encodings


def pin_layouts(function: FuncOp) -> None:
    """Moves every layout from a type to a pin, where the other steps of export leave it alone."""
    for op in list(function.body.ops):
        if isinstance(op, ConvertOp) and (layout := layout_of(op.result.type)).is_row_major:
            pin = PinOp(op.result, layout)
            pin.location = op.location
            op.result.replace_uses_with_if(pin.result, lambda use, p=pin: use.operation is not p)
            Rewriter.insert_op(pin, InsertPoint.after(op))
    pin_encodings(function)


def lower_pins(function: FuncOp) -> None:
    """Each pinned value becomes an unpacking of its physical tensor, which dies unless an op
    other than a generic or a view reads it."""
    stored: dict[SSAValue, Physical] = {}
    changed: dict[Block, None] = {}
    for op in list(function.walk()):
        wanted = [_wanted_layout(result) for result in op.results if is_tensor(result)]
        if not wanted or len(wanted) != len(op.results) or op.parent is None:
            continue
        if isinstance(op, PinOp | ConvertOp):
            wanted = [_in_one_memory(op.layout.data)] if isinstance(op, PinOp) else wanted
        elif all(each.is_row_major for each in wanted) and stored.keys().isdisjoint(op.operands):
            continue
        changed[op.parent] = None
        writer = Writer(op)
        if (weight := constant_of(op.results[0])) is not None:
            stored[op.results[0]] = _packed_constant(writer, weight, op.results[0], wanted[0])
        elif tensors := _physical_results(writer, op, wanted, stored):
            results = []
            for result, physical in zip(
                op.results, map(Physical, tensors, wanted, strict=True), strict=True
            ):
                logical = writer.unpack(physical, writer.sizes(result))
                results.append(writer.cast(logical, tensor_type(result)))
                if not physical.layout.is_row_major:
                    stored[results[-1]] = physical
            Rewriter.replace_op(op, [], results)
    for block in reversed(changed):
        remove_dead_ops(block)
    if changed:
        remove_dead_ops(function.body.block)


def _in_one_memory(layout: Layout) -> Layout:
    return Layout(tuple(f._replace(place="") for f in layout.factors if f.dim != REPLICA))


def _wanted_layout(value: SSAValue) -> Layout:
    if isinstance(pin := value.get_user_of_unique_use(), PinOp):
        return _in_one_memory(pin.layout.data)
    return Layout.row_major(len(shape_of(value)))


def _packed_constant(writer: Writer, weight: Weight, value: SSAValue, layout: Layout) -> Physical:
    shape = layout.physical_shape(weight.shape)
    packed = Weight.lazy(shape, weight.dtype, lambda: layout.pack(weight.array()))
    type = TensorType(tensor_type(value).element_type, shape)
    return Physical(writer.add(make_constant(packed, type)), layout)


def _physical_results(
    writer: Writer, op: Operation, wanted: list[Layout], stored: dict[SSAValue, Physical]
) -> list[SSAValue]:
    """Empty for an op that has to run on logical tensors."""
    if isinstance(op, PinOp | ConvertOp):
        return [writer.pack(op.source, wanted[0], stored)]
    if (nest := Nest.of(op)) is not None:
        return list(writer.compute(nest, wanted, stored))
    if not isinstance(op, tensor.PadOp | tensor.CollapseShapeOp | tensor.ExpandShapeOp):
        return []
    source, result, layout = op.operands[0], op.result, wanted[0]
    old_shape, new_shape = shape_of(source), shape_of(result)
    physical, old = stored.get(source) or Physical(source, Layout.row_major(len(old_shape)))
    if isinstance(op, tensor.PadOp):
        return _padded(writer, op, physical, layout) if old == layout else []
    groups = groups_of(op)
    if groups and (
        old.reshaped(old_shape, new_shape, groups) == layout.simplified(new_shape)
        or layout.reshaped(new_shape, old_shape, groups) == old.simplified(old_shape)
    ):
        return [writer.reshape(physical, writer.physical_sizes(layout, writer.sizes(result)))]
    return []


def _padded(writer: Writer, op: tensor.PadOp, physical: SSAValue, layout: Layout) -> list[SSAValue]:
    """The same pad on the physical tensor, if it is constant and touches no blocked dimension."""
    low, high = op.static_low.get_values(), op.static_high.get_values()
    body = op.region.block
    blocked = (dim for dim in range(layout.rank) if len(layout.digits(dim)) > 1)
    if op.low or op.high or any(low[dim] or high[dim] for dim in blocked):
        return []
    if body.first_op is None or body.first_op is not body.last_op:
        return []
    if (fill := body.first_op.operands[0]).owner is body:
        return []
    indices = [body.args[0].type] * len(layout.factors)
    region = Region(Block([tensor.YieldOp(fill)], arg_types=indices))
    low, high = ([side[factor.dim] for factor in layout.factors] for side in (low, high))
    type = TensorType(fill.type, layout.physical_shape(shape_of(op.result)))
    return [writer.add(tensor.PadOp(physical, [], [], region, low, high, type))]
