"""Turns the layouts that a user wrote on tensor types into pins."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import tensor
from xdsl.dialects.builtin import FunctionType, ModuleOp, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import VerifyException

from layline.dialects.diagnostics import error_at
from layline.dialects.layout import ConvertOp, LayoutAttr, PinOp, layout_of, verify_encoding
from layline.dialects.tensor_types import tensor_type
from layline.dialects.weights import constant_of, make_constant
from layline.transforms.functions import open_functions


@dataclass(frozen=True)
class PinEncodingsPass(ModulePass):
    """Replaces each layout encoding by a `layout.pin`, so that simplification keeps it."""

    name = "layline-pin-encodings"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in open_functions(op):
            pin_encodings(function)


def pin_encodings(function: FuncOp) -> None:
    block = function.body.block
    for argument in filter(_is_encoded, block.args):
        _pin(argument, InsertPoint.at_start(block), function)
    for op in list(block.ops):
        for inner in op.walk() if op.regions else (op,):
            for result in filter(_is_encoded, inner.results):
                if (weight := constant_of(result)) is not None:
                    inner.properties.update(make_constant(weight, _plain(result)).properties)
                needs_pin = inner is op and not isinstance(op, tensor.EmptyOp | PinOp)
                _pin(result, InsertPoint.after(op) if needs_pin else None, op)
        if isinstance(op, ConvertOp):
            Rewriter.replace_op(op, [], [op.source])
    assert block.last_op is not None
    if any(map(_has_layout, (*function.function_type.inputs, *function.function_type.outputs))):
        function.function_type = FunctionType.from_lists(
            block.arg_types, block.last_op.operand_types
        )


def _has_layout(type: Attribute) -> bool:
    return isinstance(type, TensorType) and isinstance(type.encoding, LayoutAttr)


def _is_encoded(value: SSAValue) -> bool:
    return _has_layout(value.type)


def _plain(value: SSAValue) -> TensorType[Attribute]:
    return TensorType(tensor_type(value).element_type, tensor_type(value).shape.data)


def _pin(value: SSAValue, where: InsertPoint | None, origin: Operation) -> None:
    try:
        verify_encoding(tensor_type(value))
    except VerifyException as error:
        raise error_at(value, str(error)) from None
    layout = layout_of(value.type)
    value = Rewriter.replace_value_with_new_type(value, _plain(value))
    if where is not None:
        pin = PinOp(value, layout)
        pin.location = origin.location
        value.replace_uses_with_if(pin.result, lambda use: use.operation is not pin)
        Rewriter.insert_op(pin, where)
