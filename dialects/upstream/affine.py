"""affine.max."""

from typing import Self

from xdsl.dialects import affine
from xdsl.dialects.builtin import AffineMapAttr, IndexType
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.traits import Pure

from layline.dialects.upstream.definitions import assemble, require


@irdl_op_definition
class MaxOp(IRDLOperation):
    name = "affine.max"
    arguments = var_operand_def(IndexType)
    result = result_def(IndexType)
    map = prop_def(AffineMapAttr)
    traits = traits_def(Pure())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        like = affine.MinOp.parse(parser)
        op = assemble(cls, like.arguments, like.result_types, like.properties)
        like.erase()
        return op

    print = affine.MinOp.print  # pyright: ignore[reportAssignmentType]

    def verify_(self) -> None:
        count = self.map.data.num_dims + self.map.data.num_symbols
        require(len(self.arguments) == count, f"needs {count} operands for its map")
        require(self.map.data.results, "needs a map with results")


OPS = [MaxOp]
