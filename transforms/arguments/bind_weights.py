"""Turns arguments of a function into constants."""

from collections.abc import Mapping

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import (
    AnyFloat,
    ArrayAttr,
    FloatAttr,
    IndexType,
    IntegerAttr,
    IntegerType,
    TensorType,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation
from xdsl.rewriter import InsertPoint, Rewriter

from layline.dialects.diagnostics import error_at
from layline.dialects.weights import Weight, make_constant


def _constant_for(argument: BlockArgument, weight: Weight) -> list[Operation]:
    """Ops of which the last gives `weight` as a value of the argument's type."""
    match declared := argument.type:
        case TensorType():
            static = TensorType(declared.element_type, weight.shape, declared.encoding)
            constant = make_constant(weight, static)
            return (
                [constant] if static == declared else [constant, tensor.CastOp(constant, declared)]
            )
        case IntegerType() | IndexType():
            return [arith.ConstantOp(IntegerAttr(int(weight.array()), declared))]
        case _ if isinstance(declared, AnyFloat):
            return [arith.ConstantOp(FloatAttr(float(weight.array()), declared))]
    raise error_at(argument, f"cannot bind a weight to an argument of type {declared}")


def bind_weights(function: FuncOp, weights: Mapping[int, Weight]) -> None:
    """Replaces the numbered arguments by references to weights that fit their types."""
    if not weights:
        return
    block = function.body.blocks[0]
    for number in sorted(weights, reverse=True):
        argument = block.args[number]
        ops = _constant_for(argument, weights[number])
        for op in ops:
            op.location = argument.location
        Rewriter.insert_op(ops, InsertPoint.at_start(block))
        argument.replace_all_uses_with(ops[-1].results[0])
        block.erase_arg(argument)
    if function.arg_attrs is not None:
        kept = [attrs for number, attrs in enumerate(function.arg_attrs) if number not in weights]
        function.arg_attrs = ArrayAttr(kept)
    function.update_function_type()
