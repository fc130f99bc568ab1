"""`layline-specialize`: fixes the shapes of dynamic arguments."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import tensor
from xdsl.dialects.builtin import ModuleOp, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import VerifyException

from layline.dialects import nn
from layline.dialects.diagnostics import error_at
from layline.dialects.layout import PinOp
from layline.dialects.shapes import fits, format_shape
from layline.dialects.tensor_types import is_tensor, shape_of, tensor_type
from layline.transforms.arguments.shape_hints import parse_shape_hints
from layline.transforms.decompose import dissolve
from layline.transforms.functions import is_public, open_functions
from layline.transforms.generalize import GeneralizePass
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
        for function in filter(is_public, open_functions(op)):
            for number in dynamic_arguments(function):
                _fix(function, number, shapes.get(number))
        # Sizes stop at pins and nn ops, so each round takes them past the next of those.
        while any(map(_is_barrier, op.walk())):
            for group in [each for each in op.walk() if isinstance(each, nn.FusedOp)]:
                dissolve(group, PatternRewriter(group))
            GeneralizePass().apply(ctx, op)
            SimplifyShapesPass().apply(ctx, op)
            if not sum(map(_move_casts_below, list(filter(_is_barrier, op.walk())))):
                break


def _is_barrier(op: Operation) -> bool:
    kinds = PinOp | nn.RowOp | nn.ScanOp | nn.AttentionOp | nn.FusedOp
    tensors = filter(is_tensor, (*op.operands, *op.results))
    return isinstance(op, kinds) and any(min(shape_of(each), default=0) < 0 for each in tensors)


def _move_casts_below(op: Operation) -> bool:
    """Does nothing, and says so, until every operand's shape is known."""
    sources = [x.owner.source if isinstance(x.owner, tensor.CastOp) else x for x in op.operands]
    if any(min(shape_of(source), default=0) < 0 for source in sources):
        return False
    op.set_operands(sources)
    declared = tensor_type(op.results[0])
    shape = shape_of(sources[0])
    if isinstance(op, nn.AttentionOp):
        axes = map(op.source_of_result_axis, range(declared.get_num_dims()))
        shape = tuple(shape_of(source)[axis] for source, axis in axes)
    _retype(op.results[0], shape, InsertPoint.after(op))
    try:
        op.verify_()
    except VerifyException as mistake:
        raise error_at(op, f"the shapes do not suit {op.name}: {mistake}") from None
    return True


def _retype(value: SSAValue, shape: tuple[int, ...], place: InsertPoint) -> None:
    """Its users get a cast back to the type that they expect."""
    declared = tensor_type(value)
    static = TensorType(declared.element_type, shape, declared.encoding)
    fixed = Rewriter.replace_value_with_new_type(value, static)
    cast = tensor.CastOp(fixed, declared)
    origin = fixed.op if isinstance(fixed, OpResult) else fixed
    assert isinstance(origin, Operation | BlockArgument)
    cast.location = origin.location
    Rewriter.insert_op(cast, place)
    fixed.replace_uses_with_if(cast.dest, lambda use: use.operation is not cast)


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
    _retype(argument, shape, InsertPoint.at_start(function.body.block))
    outputs = function.function_type.outputs.data
    function.function_type = function.function_type.from_lists(
        function.body.block.arg_types, outputs
    )
