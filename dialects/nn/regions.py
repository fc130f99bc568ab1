"""The terminator of the dialect's regions, and the op that groups others into one kernel."""

from collections.abc import Sequence

from xdsl.dialects.builtin import TensorType
from xdsl.dialects.utils import AbstractYieldOperation
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, region_def, traits_def, var_result_def
from xdsl.traits import IsTerminator, Pure, RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException


@irdl_op_definition
class YieldOp(AbstractYieldOperation[Attribute]):
    name = "nn.yield"
    traits = traits_def(IsTerminator(), Pure())


def _without_layout(type: Attribute) -> Attribute:
    return TensorType(type.element_type, type.shape.data) if isinstance(type, TensorType) else type


def verify_region(
    region: Region, arguments: Sequence[Attribute], results: Sequence[Attribute]
) -> None:
    def listed(types: Sequence[Attribute]) -> str:
        return f"({', '.join(map(str, types))})"

    if tuple(region.block.arg_types) != tuple(arguments):
        raise VerifyException(f"the region must take {listed(arguments)}")
    terminator = region.block.last_op
    if not isinstance(terminator, YieldOp) or (
        list(map(_without_layout, terminator.operand_types)) != list(map(_without_layout, results))
    ):
        raise VerifyException(f"the region must end in an nn.yield of {listed(results)}")


@irdl_op_definition
class FusedOp(IRDLOperation):
    """Runs its region as one kernel. The tensors inside are never stored, so have no layout.

    %y = nn.fused -> tensor<8x4xf32> {
      %zeros = linalg.generic ...
      %product = linalg.generic ... ins(%x, %w : ...) outs(%zeros : ...)
      %relu = linalg.generic ... ins(%product : ...)
      nn.yield %relu : tensor<8x4xf32>
    }
    """

    name = "nn.fused"
    outputs = var_result_def(TensorType)
    body = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect())
    assembly_format = "`->` type($outputs) $body attr-dict"

    def __init__(self, ops: Sequence[Operation], results: Sequence[SSAValue]) -> None:
        """Groups detached `ops`, among whose results are `results`."""
        super().__init__(
            result_types=[[result.type for result in results]],
            regions=[Region(Block([*ops, YieldOp(*results)]))],
        )

    @property
    def yielded(self) -> Sequence[SSAValue]:
        terminator = self.body.block.last_op
        assert terminator is not None
        return terminator.operands

    def verify_(self) -> None:
        verify_region(self.body, (), self.result_types)
        if any(value.owner.parent is not self.body.block for value in self.yielded):
            raise VerifyException("the region must compute what it yields")
