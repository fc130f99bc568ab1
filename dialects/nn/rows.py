"""Ops that work along rows and keep their operand's shape."""

from collections.abc import Sequence

from xdsl.dialects.builtin import (
    AnyFloat,
    DenseArrayBase,
    Float64Type,
    FloatAttr,
    IntegerAttr,
    TensorType,
    UnitAttr,
    f64,
    i64,
)
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
)
from xdsl.traits import Pure, RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from layline.dialects.nn.regions import verify_region
from layline.dialects.tensor_types import tensor_type

_TYPES = "attr-dict `:` type($input) `->` type($result)"


def _verify_rows(op: Operation, axes: Sequence[int]) -> None:
    source, result = tensor_type(op.operands[0]), tensor_type(op.results[0])
    if (source.shape, source.element_type) != (result.shape, result.element_type):
        raise VerifyException("the operand and result must have one shape and element type")
    rank = source.get_num_dims()
    if not axes or list(axes) != sorted(set(axes)) or not 0 <= axes[0] <= axes[-1] < rank:
        raise VerifyException(f"expected increasing axes from 0 to {rank - 1}")


class RowOp(IRDLOperation):
    """Normalises each row: the elements that differ only along `axes`.

    Types narrower than f32 are computed in f32 and rounded once.
    """

    input = operand_def(TensorType)
    axes = prop_def(DenseArrayBase.constr(i64))
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def __init__(
        self, input: SSAValue, axes: Sequence[int], **properties: Attribute | None
    ) -> None:
        super().__init__(
            operands=[input],
            result_types=[input.type],
            properties={"axes": DenseArrayBase.from_list(i64, axes), **properties},
        )

    @property
    def row_axes(self) -> tuple[int, ...]:
        return tuple(map(int, self.axes.get_values()))

    def verify_(self) -> None:
        _verify_rows(self, self.row_axes)
        if not isinstance(self.result.type.element_type, AnyFloat):
            raise VerifyException("expected floating-point elements")


@irdl_op_definition
class SoftmaxOp(RowOp):
    """`exp(x - max(x)) / sum(exp(x - max(x)))`.

    A row that is all minus infinity gives NaN, or zeros under `zero_masked`.

    %p = nn.softmax %x axes [1] zero_masked : tensor<8x4xf32> -> tensor<8x4xf32>
    """

    name = "nn.softmax"
    zero_masked = opt_prop_def(UnitAttr)
    assembly_format = f"$input `axes` $axes (`zero_masked` $zero_masked^)? {_TYPES}"

    def __init__(self, input: SSAValue, axes: Sequence[int], zero_masked: bool = False) -> None:
        super().__init__(input, axes, zero_masked=UnitAttr() if zero_masked else None)


class NormOp(RowOp):
    epsilon = prop_def(FloatAttr[Float64Type])
    assembly_format = f"$input `axes` $axes `epsilon` $epsilon {_TYPES}"

    def __init__(self, input: SSAValue, axes: Sequence[int], epsilon: float) -> None:
        super().__init__(input, axes, epsilon=FloatAttr(epsilon, f64))


@irdl_op_definition
class LayerNormOp(NormOp):
    """`(x - mean(x)) / sqrt(variance(x) + epsilon)`. A scale and bias are separate ops.

    %y = nn.layer_norm %x axes [1] epsilon 1.0e-05 : tensor<8x4xf32> -> tensor<8x4xf32>
    """

    name = "nn.layer_norm"


@irdl_op_definition
class RmsNormOp(NormOp):
    """`x / sqrt(mean(x * x) + epsilon)`, written like `nn.layer_norm`."""

    name = "nn.rms_norm"


@irdl_op_definition
class ScanOp(IRDLOperation):
    """An inclusive scan: `y[0] = x[0]`, and `y[i] = region(y[i - 1], x[i])` along `axis`.

    %y = nn.scan %x axis 1 {
    ^bb0(%total: f32, %next: f32):
      %sum = arith.addf %total, %next : f32
      nn.yield %sum : f32
    } : tensor<8x4xf32> -> tensor<8x4xf32>
    """

    name = "nn.scan"
    input = operand_def(TensorType)
    axis = prop_def(IntegerAttr.constr(i64))
    result = result_def(TensorType)
    body = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect())
    assembly_format = f"$input `axis` $axis $body {_TYPES}"

    def __init__(self, input: SSAValue, axis: int, body: Region) -> None:
        super().__init__(
            operands=[input],
            result_types=[input.type],
            properties={"axis": IntegerAttr(axis, i64)},
            regions=[body],
        )

    def verify_(self) -> None:
        _verify_rows(self, [self.axis.value.data])
        element = self.result.type.element_type
        verify_region(self.body, [element, element], [element])
