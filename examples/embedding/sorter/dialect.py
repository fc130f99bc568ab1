"""The `sorter` dialect, which has one op."""

import numpy as np
from xdsl.dialects.builtin import I64, IntegerAttr, TensorType
from xdsl.ir import Dialect
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from layline.dialects.tensor_types import shape_of
from layline.dialects.traits import Kernel
from layline.transforms.evaluator.interpreter import Frame, evaluates


@irdl_op_definition
class SortOp(IRDLOperation):
    """Sorts a tensor along one axis.

    %y = sorter.sort %x along 0 : tensor<8x4xf32> -> tensor<8x4xf32>
    """

    name = "sorter.sort"
    input = operand_def(TensorType)
    axis = prop_def(IntegerAttr[I64])
    result = result_def(TensorType)
    traits = traits_def(Pure(), Kernel())
    assembly_format = "$input `along` $axis attr-dict `:` type($input) `->` type($result)"

    def verify_(self) -> None:
        # The two types may differ in their encodings, which is where layouts are written.
        if shape_of(self.input) != shape_of(self.result):
            raise VerifyException("the result must have the operand's shape")
        if not 0 <= self.axis.value.data < len(shape_of(self.input)):
            raise VerifyException("the tensor has no such axis")


@evaluates(SortOp)
def _sort(op: SortOp, operands: list[np.ndarray], frame: Frame) -> list[np.ndarray]:
    """The op's meaning, on logical arrays, for the reference target and `--check`."""
    return [np.sort(operands[0], axis=op.axis.value.data)]


Sorter = Dialect("sorter", [SortOp])
