"""Which ops bufferization accepts, and its messages about the rest."""

from xdsl.dialects import arith, func, tensor
from xdsl.dialects.builtin import TensorType, UnrankedTensorType
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from layline.dialects import layout, ragged
from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import has_dtype
from layline.dialects.memory.liveness import name_of
from layline.dialects.tensor_types import is_tensor, tensor_type
from layline.dialects.traits import Kernel
from layline.transforms.arguments.stored_arguments import RESHAPES
from layline.transforms.compute.inlining import COMPUTE_OPS
from layline.transforms.functions import ASSIGNED

_OTHERS = (tensor.EmptyOp, tensor.DimOp, tensor.ExtractOp, arith.ConstantOp, func.ReturnOp)
_SIMPLIFIED_DIALECTS = ("arith", "math", "linalg", "tensor", "func")


def is_compute(op: Operation) -> bool:
    return isinstance(op, (*COMPUTE_OPS, ragged.MapOp)) or bool(op.get_trait(Kernel))


def touches_tensors(op: Operation) -> bool:
    """Whether `op`, or an op inside it, takes or gives a tensor."""
    return any(
        isinstance(value.type, TensorType | UnrankedTensorType)
        for inner in op.walk()
        for values in (
            inner.operands,
            inner.results,
            *(block.args for region in inner.regions for block in region.blocks),
        )
        for value in values
    )


def is_view(op: Operation) -> bool:
    if isinstance(op, layout.ConvertOp):
        return layout.layout_of(op.source.type) == layout.layout_of(op.result.type)
    return isinstance(op, RESHAPES)


def is_shape_list(op: Operation) -> bool:
    """Whether `op` only lists sizes for `tensor.reshape`, and so needs no buffer."""
    return isinstance(op, tensor.FromElementsOp) and all(
        isinstance(use.operation, tensor.ReshapeOp) and use.index == 1 for use in op.result.uses
    )


def check_function(function: func.FuncOp) -> None:
    if len(function.body.blocks) != 1:
        raise error_at(function, "a function on tensors must be one block to be bufferized")
    values: list[SSAValue] = [*function.args]
    for op in function.body.ops:
        values += op.results
        if isinstance(op, GenericOp) and op.results and not all(map(is_tensor, op.outputs)):
            raise error_at(op, "'linalg.generic' cannot write both tensors and buffers")
        if isinstance(op, (*RESHAPES, *_OTHERS)) or is_compute(op) or is_shape_list(op):
            continue
        if touches_tensors(op):
            if ASSIGNED not in function.attributes and op.dialect_name() in _SIMPLIFIED_DIALECTS:
                raise error_at(op, f"cannot bufferize '{op.name}'; run layline-simplify first")
            if isinstance(op, ragged.OffsetsOp):
                raise error_at(op, f"cannot bufferize '{op.name}'; run layline-ragged first")
            raise error_at(op, f"unsupported op '{name_of(op)}' on tensors")
    for value in values:
        if isinstance(value.type, UnrankedTensorType):
            raise error_at(value, f"cannot bufferize the unranked type {value.type}")
        if is_tensor(value):
            if not has_dtype(value.type):
                raise error_at(value, f"the element type of {value.type} is not supported")
            try:
                layout.verify_encoding(tensor_type(value))
            except VerifyException as mistake:
                raise error_at(value, str(mistake)) from None
