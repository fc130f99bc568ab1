"""The text of an instruction: its steps, tiles, numbers and semaphores."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from xdsl.dialects.builtin import AnyFloat, FloatAttr, IntegerAttr
from xdsl.ir import Data, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from layline.dialects.element_types import dtype_of, element_type_of, has_dtype
from layline.targets.trainium.program import (
    ENGINES,
    Axis,
    Immediate,
    Instruction,
    Linear,
    Number,
    Pattern,
    Wait,
)


def renamed(op: Instruction, rename: Callable[[Any, bool], Any]) -> Instruction:
    """A copy with other buffers and variables. `rename` is told whether it has a buffer."""

    def number(old: Number) -> Number:
        if isinstance(old, int):
            return old
        return Linear({rename(v, False): n for v, n in old.terms.items()}, old.constant)

    def tile(old: Pattern) -> Pattern:
        buffer, offset = rename(old.buffer, True), number(old.offset)
        axes = tuple(Axis(number(axis.size), axis.stride) for axis in old.axes)
        return Pattern(buffer, offset, axes, number(old.partition))

    return replace(
        op,
        operands=tuple(tile(x) if isinstance(x, Pattern) else x for x in op.operands),
        results=tuple(map(tile, op.results)),
        numbers=tuple(map(number, op.numbers)),
    )


@irdl_attr_definition
class ClausesAttr(Data[Instruction]):
    """An instruction's text, in which `v0`, `v1`, ... stand for the op's operands."""

    name = "trainium.clauses"

    def _key(self) -> tuple[object, ...]:
        op = self.data
        tiles = [repr(x) if isinstance(x, Immediate) else x for x in (*op.results, *op.operands)]
        return op.engine, op.steps, op.numbers, op.message, op.waits, op.signal, *tiles

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ClausesAttr) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Instruction:
        def operand() -> int | None:
            text = parser._current_token.text
            if text[:1] != "v" or not text[1:].isdecimal():
                return None
            return int(parser.parse_identifier()[1:])

        with parser.in_angle_brackets():
            return parse_clauses(parser, operand)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_clauses(printer, self.data, None)


def print_clauses(
    printer: Printer,
    op: Instruction,
    operands: Sequence[SSAValue] | None,
    only_number: bool = False,
) -> None:
    write = printer.print_string

    def reference(position: int) -> None:
        if operands is None:
            write(f"v{position}")
        else:
            printer.print_ssa_value(operands[position])

    def number(value: Number) -> None:
        terms = [] if isinstance(value, int) else list(value.terms.items())
        for place, (position, factor) in enumerate(terms):
            write(" + " * (place > 0) + f"{factor} * " * (factor != 1))
            reference(position)
        if (constant := value if isinstance(value, int) else value.constant) or not terms:
            write(" + " * bool(terms) + str(constant))

    def operand(value: Pattern | Immediate) -> None:
        if isinstance(value, Immediate):
            printer.print_attribute(_attribute_of(value))
            return
        reference(value.buffer)
        write("[")
        number(value.offset)
        write("](")
        for place, (size, stride) in enumerate(value.axes):
            write(", " * (place > 0))
            number(size)
            write(f" by {stride}" * bool(stride or place))
            if value.partition and not place:
                write(" from ")
                number(value.partition)
        write(")")

    def listed(keyword: str, items: Sequence[Any], show: Callable[[Any], None]) -> None:
        if items:
            write(f" {keyword}(")
            printer.print_list(items, show)
            write(")")

    if only_number:
        number(op.numbers[0])
        return
    write(f" <{', '.join(op.steps)}>" * bool(op.steps))
    listed("ins", op.operands, operand)
    listed("outs", op.results, operand)
    listed("with", op.numbers, number)
    if op.message:
        write(" ")
        printer.print_string_literal(op.message)
    write(f" on {op.engine}" * bool(op.engine))
    listed("wait", op.waits, lambda w: write(f"{w.semaphore}" + f" lag {w.lag}" * bool(w.lag)))
    write(f" signal {op.signal}" * (op.signal is not None))


def _attribute_of(number: Immediate) -> FloatAttr | IntegerAttr:
    element: Any = element_type_of(number.dtype)
    if isinstance(element, AnyFloat):
        with np.errstate(over="ignore"):
            return FloatAttr(float(np.array(number.value).astype(number.dtype)), element)
    return IntegerAttr(int(number.value), element, truncate_bits=True)


def parse_clauses(
    parser: AttrParser, reference: Callable[[], Any], only_number: bool = False
) -> Instruction:
    """`reference` parses a buffer or variable, if one comes next."""

    def integer() -> int:
        value = parser.parse_integer(allow_boolean=False)
        if value.bit_length() > 48:
            parser.raise_error(f"{value} is too large")
        return value

    def term() -> Number:
        if (variable := reference()) is not None:
            return Linear({variable: 1})
        factor = integer()
        if not parser.parse_optional_punctuation("*"):
            return factor
        return Linear({parser.expect(reference, "expected a value of a loop"): 1}) * factor

    def number() -> Number:
        total = term()
        while parser.parse_optional_punctuation("+"):
            total += term()
        return total

    def after(keyword: str, parse: Callable[[], Any], default: Any = 0) -> Any:
        return parse() if parser.parse_optional_keyword(keyword) else default

    def listed(keyword: str, parse: Callable[[], Any]) -> tuple[Any, ...]:
        paren = parser.Delimiter.PAREN
        return tuple(after(keyword, lambda: parser.parse_comma_separated_list(paren, parse), ()))

    def tile(buffer: Any) -> Pattern:
        with parser.in_square_brackets():
            offset = number()
        with parser.in_parens():
            axes, partition = [Axis(number(), after("by", integer))], after("from", number)
            while parser.parse_optional_punctuation(","):
                size = number()
                parser.parse_keyword("by")
                axes.append(Axis(size, integer()))
        return Pattern(buffer, offset, tuple(axes), partition)

    def operand() -> Pattern | Immediate:
        if (buffer := reference()) is not None:
            return tile(buffer)
        constant = parser.parse_attribute()
        if not isinstance(constant, FloatAttr | IntegerAttr) or not has_dtype(constant.type):
            parser.raise_error("expected a tile, or a number with its type")
        return Immediate(constant.value.data, dtype_of(constant.type))

    if only_number:
        return Instruction("", "", (), (), numbers=(number(),))
    steps = parser.parse_optional_comma_separated_list(
        parser.Delimiter.ANGLE, parser.parse_identifier
    )
    operands = listed("ins", operand)
    results = listed("outs", lambda: tile(parser.expect(reference, "expected a tile")))
    numbers, message = listed("with", number), parser.parse_optional_str_literal() or ""
    engine = after("on", lambda: parser.parse_keyword_in(ENGINES), "")
    waits = listed("wait", lambda: Wait(integer(), after("lag", integer)))
    signal = after("signal", integer, None)
    return Instruction(
        "", engine, results, operands, tuple(steps or ()), numbers, message, waits, signal
    )
