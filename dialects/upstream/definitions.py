"""Pieces shared by the definitions of upstream ops."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

from xdsl.dialects.builtin import DenseArrayBase, ShapedType, TensorType, i32, i64
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.irdl import IRDLOperation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException


def define[OpT: Operation](
    name: str, family: type[OpT], stock: type | None = None, **fields: Any
) -> type[OpT]:
    """The op `name` of a family. It is also an instance of `stock`, xDSL's class for it."""
    title = "".join(word.title() for word in name.partition(".")[2].split("_")) + "Op"
    bases = (family,) if stock is None else (family, stock)
    return cast(type[OpT], type(title, bases, {"name": name, "__module__": __name__, **fields}))


def require(condition: object, message: str) -> None:
    if not condition:
        raise VerifyException(message)


def shape_of(value: SSAValue) -> tuple[int, ...]:
    """A scalar's shape is empty."""
    return value.type.get_shape() if isinstance(value.type, ShapedType) else ()


def tensor_types(values: Sequence[SSAValue]) -> list[Attribute]:
    return [value.type for value in values if isinstance(value.type, TensorType)]


def segment_sizes(*groups: Sequence[SSAValue]) -> dict[str, Attribute]:
    return {"operandSegmentSizes": _array_of(*map(len, groups))}


@lru_cache(maxsize=256)
def _array_of(*sizes: int) -> Attribute:
    return DenseArrayBase.from_list(i32, sizes)


def assemble[OpT: Operation](
    cls: type[OpT],
    operands: Sequence[SSAValue],
    result_types: Sequence[Attribute],
    entries: Mapping[str, Attribute],
    regions: Sequence[Region] = (),
) -> OpT:
    """Creates an op, sorting `entries` into its properties and its other attributes."""
    known = cast(type[IRDLOperation], cls).get_irdl_definition().properties
    return cls.create(
        operands=operands,
        result_types=result_types,
        properties={key: entry for key, entry in entries.items() if key in known},
        attributes={key: entry for key, entry in entries.items() if key not in known},
        regions=regions,
    )


def parse_group(parser: Parser, keyword: str) -> Sequence[SSAValue]:
    """Parses `ins(%a, %b : type, type)` or the like, if it is there."""
    if parser.parse_optional_keyword(keyword) is None:
        return ()
    start = parser.pos
    parser.parse_punctuation("(")
    if parser.parse_optional_punctuation(")"):
        return ()
    names = parser.parse_comma_separated_list(
        parser.Delimiter.NONE, parser.parse_unresolved_operand
    )
    parser.parse_punctuation(":")
    types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
    parser.parse_punctuation(")")
    return parser.resolve_operands(names, types, start)


def print_group(printer: Printer, keyword: str, values: Sequence[SSAValue]) -> None:
    if values:
        printer.print_string(f" {keyword}(")
        printer.print_list(values, printer.print_ssa_value)
        printer.print_string(" : ")
        printer.print_list((value.type for value in values), printer.print_attribute)
        printer.print_string(")")


def parse_results(parser: Parser) -> Sequence[Attribute]:
    """Parses `-> type, type` or `-> (type, type)`, if it is there."""
    if parser.parse_optional_punctuation("->") is None:
        return ()
    types = parser.parse_optional_comma_separated_list(parser.Delimiter.PAREN, parser.parse_type)
    if types is None:
        return parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
    return types


def print_results(printer: Printer, op: Operation) -> None:
    if op.results:
        printer.print_string(" -> ")
        printer.print_list(op.result_types, printer.print_attribute)


def parse_optional_integers(parser: Parser, keyword: str) -> dict[str, Attribute]:
    """Parses `keyword = [1, 2]` into an entry of that name, if it is there."""
    if parser.parse_optional_keyword(keyword) is None:
        return {}
    parser.parse_punctuation("=")
    values = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_integer)
    return {keyword: DenseArrayBase.from_list(i64, values)}


def parse_integers(parser: Parser, keyword: str) -> dict[str, Attribute]:
    return parse_optional_integers(parser, keyword) or parser.raise_error(f"expected '{keyword}'")


def integers(op: Operation, name: str) -> tuple[int, ...]:
    """The values of an array property; none if it is absent."""
    values = op.properties.get(name)
    return () if values is None else cast(Any, values).get_values()


def print_integers(printer: Printer, op: Operation, keyword: str) -> None:
    printer.print_string(f" {keyword} = {list(integers(op, keyword))}")
