"""The ops that change or fix a tensor's layout."""

from xdsl.dialects.builtin import NoneAttr, TensorType
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.printer import Printer
from xdsl.traits import HasCanonicalizationPatternsTrait, Pure
from xdsl.utils.exceptions import VerifyException

from layline.dialects.layout.algebra import Layout
from layline.dialects.layout.encoding import LayoutAttr, layout_of, with_layout


def verify_encoding(tensor: TensorType[Attribute]) -> None:
    """xDSL accepts any attribute as an encoding, so its users check it."""
    if not isinstance(tensor.encoding, LayoutAttr | NoneAttr):
        raise VerifyException(f"{tensor.encoding} is not a layout")
    _verify_rank(layout_of(tensor), tensor)


def _verify_rank(layout: Layout, tensor: TensorType[Attribute]) -> None:
    if any(factor.ragged for factor in layout.factors):
        raise VerifyException("only a ragged.slice or ragged.store can have a ragged layout")
    if layout.rank != tensor.get_num_dims():
        raise VerifyException(
            f"the layout has {layout.rank} dimensions, but the tensor has {tensor.get_num_dims()}"
        )


def _verify_same_tensor(source: TensorType[Attribute], result: TensorType[Attribute]) -> None:
    verify_encoding(source)
    verify_encoding(result)
    if (source.shape, source.element_type) != (result.shape, result.element_type):
        raise VerifyException("the operand and result must have one shape and element type")


class _ConvertPatterns(HasCanonicalizationPatternsTrait):
    @classmethod
    def get_canonicalization_patterns(cls) -> tuple[RewritePattern, ...]:
        return (_ShortenConversions(),)


@irdl_op_definition
class ConvertOp(IRDLOperation):
    """Copies a tensor into another layout. Its elements do not change.

    %b = layout.convert %a : tensor<8x4xf32> to tensor<8x4xf32, #layout.tiled<(d1, d0)>>
    """

    name = "layout.convert"
    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure(), _ConvertPatterns())
    assembly_format = "$source attr-dict `:` type($source) `to` type($result)"

    def __init__(self, source: SSAValue, layout: Layout) -> None:
        super().__init__(operands=[source], result_types=[with_layout(source.type, layout)])

    def verify_(self) -> None:
        assert isinstance(self.source.type, TensorType)
        _verify_same_tensor(self.source.type, self.result.type)


class _ShortenConversions(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ConvertOp, rewriter: PatternRewriter) -> None:
        if op.source.type == op.result.type:
            rewriter.replace(op, [], [op.source])
        elif isinstance(earlier := op.source.owner, ConvertOp):
            op.operands[0] = earlier.source
            rewriter.notify_op_modified(op)


@irdl_op_definition
class PinOp(IRDLOperation):
    """Returns its operand, which layout assignment must store in the given layout.

    Nothing is fused or simplified across a pin.

    %b = layout.pin %a as #layout.tiled<(d1, d0)> : tensor<8x4xf32>
    """

    name = "layout.pin"
    source = operand_def(TensorType)
    layout = prop_def(LayoutAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def __init__(self, source: SSAValue, layout: Layout) -> None:
        super().__init__(
            operands=[source], result_types=[source.type], properties={"layout": LayoutAttr(layout)}
        )

    @classmethod
    def parse(cls, parser: Parser) -> PinOp:
        source = parser.parse_unresolved_operand()
        parser.parse_keyword("as")
        layout = parser.parse_attribute()
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        tensor = parser.parse_type()
        return cls.create(
            operands=[parser.resolve_operand(source, tensor)],
            result_types=[tensor],
            properties={"layout": layout},
            attributes=attributes,
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.source)
        printer.print_string(" as ")
        printer.print_attribute(self.layout)
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        printer.print_attribute(self.source.type)

    def verify_(self) -> None:
        if self.source.type != self.result.type:
            raise VerifyException("the operand and result must have one type")
        _verify_rank(self.layout.data, self.result.type)
