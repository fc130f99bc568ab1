"""`layline-specialize`: fixes the shapes of dynamic arguments."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import tensor
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from layline.dialects.diagnostics import error_at
from layline.dialects.layout import PinOp
from layline.transforms.evaluator.interpreter import fits, format_shape
from layline.transforms.functions import open_functions
from layline.transforms.generalize import GeneralizePass
from layline.transforms.shape_hints import parse_shape_hints
from layline.transforms.simplify_shapes import SimplifyShapesPass


def dynamic_arguments(function: FuncOp) -> list[int]:
    return [
        number
        for number, declared in enumerate(function.function_type.inputs)
        if isinstance(declared, TensorType) and not declared.has_static_shape()
    ]


@dataclass(frozen=True)
class SpecializePass(ModulePass):
    """Gives each dynamic argument of a public function its shape, written like `arg0=4x128`.

    `layline-simplify-shapes` then carries the sizes through the body.
    """

    name = "layline-specialize"

    shapes: tuple[str, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        shapes = parse_shape_hints(self.shapes)
        for function in open_functions(op):
            if function.sym_visibility is None or function.sym_visibility.data == "public":
                for number in dynamic_arguments(function):
                    _fix(function, number, shapes.get(number))
        pins = [pin for pin in op.walk() if isinstance(pin, PinOp)] if shapes else []
        # Sizes stop at a pin, so each round takes them past the next ones.
        while pins := [
            pin for pin in pins if pin.parent and not pin.result.type.has_static_shape()
        ]:
            GeneralizePass().apply(ctx, op)
            SimplifyShapesPass().apply(ctx, op)
            if not sum(map(_move_cast_below, pins)):
                break


def _move_cast_below(pin: PinOp) -> bool:
    cast = pin.source.owner
    if pin.parent is None or not isinstance(cast, tensor.CastOp):
        return False
    static = PinOp(cast.source, pin.layout.data)
    restored = tensor.CastOp(static, pin.result.type)
    static.location = restored.location = pin.location
    Rewriter.replace_op(pin, [static, restored])
    return True


def _fix(function: FuncOp, number: int, shape: tuple[int, ...] | None) -> None:
    argument = function.body.block.args[number]
    declared = argument.type
    assert isinstance(declared, TensorType)
    if shape is None:
        raise error_at(
            argument,
            f'argument {number} is dynamic; give its shape, as in shapes="arg{number}=4x128"',
        )
    if not fits(shape, declared.get_shape()):
        raise error_at(argument, f"the shape {format_shape(shape)} does not fit {declared}")
    static = TensorType(declared.element_type, shape, declared.encoding)
    fixed = Rewriter.replace_value_with_new_type(argument, static)
    cast = tensor.CastOp(fixed, declared)
    cast.location = argument.location
    Rewriter.insert_op(cast, InsertPoint.at_start(function.body.block))
    fixed.replace_uses_with_if(cast.dest, lambda use: use.operation is not cast)
    outputs = function.function_type.outputs.data
    function.function_type = function.function_type.from_lists(
        function.body.block.arg_types, outputs
    )
