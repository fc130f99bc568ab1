"""The tensor encoding that wraps a layout."""

import math

from xdsl.dialects.builtin import NoneAttr, TensorType
from xdsl.ir import Attribute, Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from layline.dialects.layout.algebra import REPLICA, Factor, Layout
from layline.dialects.shapes import MAX_RANK


@irdl_attr_definition
class LayoutAttr(Data[Layout]):
    """Lists a layout's factors, outermost first, and then its options.

    #layout.tiled<(d0, d2, d3, d1)>                              NHWC
    #layout.tiled<(d1 floordiv 64, d0, d1 mod 64)>               GEMM panels
    #layout.tiled<(d0, d1), pad = [1:1, 1:1], fill = 0.0>        a halo of zeros
    #layout.tiled<(d0 mod 128 on partition, d0 floordiv 128), space = "sbuf">
    #layout.tiled<(copies 16 on bank, d0)>                       replicated
    #layout.tiled<(d0, d1 ragged 16)>                            a slice with padded rows
    """

    name = "layout.tiled"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Layout:
        start = parser.pos
        padding: list[tuple[int, int]] = []
        fill, space = 0, ""
        with parser.in_angle_brackets():
            factors = parser.parse_comma_separated_list(
                parser.Delimiter.PAREN, lambda: _parse_factor(parser)
            )
            while parser.parse_optional_punctuation(","):
                option = parser.parse_identifier()
                parser.parse_punctuation("=")
                if option == "pad":
                    padding = parser.parse_comma_separated_list(
                        parser.Delimiter.SQUARE, lambda: _parse_margins(parser)
                    )
                elif option == "fill":
                    fill = _parse_fill(parser)
                elif option == "space":
                    space = parser.parse_str_literal()
                else:
                    parser.raise_error("expected 'pad', 'fill' or 'space'", start)
        try:
            return Layout(tuple(factors), tuple(padding), fill, space)
        except ValueError as error:
            parser.raise_error(str(error), start)

    def print_parameter(self, printer: Printer) -> None:
        layout = self.data
        with printer.in_angle_brackets():
            printer.print_string(describe(layout))
            if layout.space:
                printer.print_string(", space = ")
                printer.print_string_literal(layout.space)


def describe(layout: Layout) -> str:
    text = f"({', '.join(map(_describe_factor, layout.factors))})"
    if layout.padding:
        margins = ", ".join(f"{low}:{high}" for low, high in layout.padding)
        fill = repr(layout.fill)
        if "e" in fill and "." not in fill:  # MLIR's float literals need a point.
            fill = fill.replace("e", ".0e")
        text += f", pad = [{margins}], fill = {fill}"
    return text


def _describe_factor(factor: Factor) -> str:
    if factor.dim == REPLICA:
        text = f"copies {factor.size}"
    else:
        text = f"d{factor.dim}"
        text += f" floordiv {factor.divisor}" if factor.divisor != 1 else ""
        text += f" mod {factor.size}" if factor.size else ""
        text += f" ragged {factor.ragged}" if factor.ragged else ""
    return f"{text} on {factor.place}" if factor.place else text


def _parse_factor(parser: AttrParser) -> Factor:
    def number_after(keyword: str) -> int | None:
        return (
            parser.parse_integer(False, False) if parser.parse_optional_keyword(keyword) else None
        )

    start = parser.pos
    if (copies := number_after("copies")) is not None:
        dim, divisor, size = REPLICA, None, copies
    else:
        name = parser.parse_identifier()
        if not (name[0] == "d" and name[1:].isdigit() and int(name[1:]) < MAX_RANK):
            parser.raise_error("expected a dimension, such as d0, or 'copies'", start)
        dim, divisor, size = int(name[1:]), number_after("floordiv"), number_after("mod")
    ragged = number_after("ragged") or 0
    place = parser.parse_identifier() if parser.parse_optional_keyword("on") else ""
    return Factor(dim, 1 if divisor is None else divisor, size, place, ragged)


def _parse_margins(parser: AttrParser) -> tuple[int, int]:
    low = parser.parse_integer(False)
    parser.parse_punctuation(":")
    return low, parser.parse_integer(False)


def _parse_fill(parser: AttrParser) -> float:
    sign = -1 if parser.parse_optional_punctuation("-") else 1
    if parser.parse_optional_keyword("inf"):
        return sign * math.inf
    return math.nan if parser.parse_optional_keyword("nan") else sign * parser.parse_number()


def layout_of(tensor: Attribute) -> Layout:
    """The layout of a tensor type. No encoding means row-major."""
    assert isinstance(tensor, TensorType)
    if isinstance(tensor.encoding, LayoutAttr):
        return tensor.encoding.data
    return Layout.row_major(tensor.get_num_dims())


def with_layout(tensor: Attribute, layout: Layout) -> TensorType[Attribute]:
    assert isinstance(tensor, TensorType)
    encoding = NoneAttr() if layout.is_row_major else LayoutAttr(layout)
    return TensorType(tensor.element_type, tensor.shape.data, encoding)
