"""The arith and math ops that xDSL lacks, or reads without their flags."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Self, cast

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import (
    AnyFloat,
    IndexType,
    IntegerAttr,
    IntegerType,
    TensorType,
    UnitAttr,
    VectorType,
    i1,
    i32,
    i64,
)
from xdsl.ir import Attribute, Data, Operation, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer
from xdsl.traits import Pure

from layline.dialects.element_types import scalar_type
from layline.dialects.shapes import compatible
from layline.dialects.upstream.definitions import assemble, define, require, shape_of

ROUNDING_MODES = ("to_nearest_even", "downward", "upward", "toward_zero", "to_nearest_away")
_NO_FAST_MATH = arith.FastMathFlagsAttr("none")
_UNIT_FLAGS = {"exact": "isExact", "nneg": "nonNeg"}
_SET_FLAGS = {
    "fastmath": ("fastmath", arith.FastMathFlagsAttr),
    "overflow": ("overflowFlags", arith.IntegerOverflowAttr),
}
_FLAG_KEYWORDS = {*ROUNDING_MODES, *_UNIT_FLAGS, *_SET_FLAGS}


def _parse_flags(parser: Parser) -> dict[str, Attribute]:
    """Parses what stands between an op's operands and its types, the colon included."""
    entries: dict[str, Attribute] = {}
    while keyword := parser.parse_optional_keyword_in(_FLAG_KEYWORDS):
        if keyword in _UNIT_FLAGS:
            entries[_UNIT_FLAGS[keyword]] = UnitAttr()
        elif keyword in _SET_FLAGS:
            key, flags = _SET_FLAGS[keyword]
            entries[key] = flags.new(flags.parse_parameter(parser))
        else:
            entries["roundingmode"] = IntegerAttr(ROUNDING_MODES.index(keyword), i32)
    entries |= parser.parse_optional_attr_dict()
    parser.parse_punctuation(":")
    return entries


def rounding_mode(op: Operation) -> str:
    mode = op.properties.get("roundingmode")
    return ROUNDING_MODES[mode.value.data if isinstance(mode, IntegerAttr) else 0]


def _print_flags(printer: Printer, op: Operation) -> None:
    if "roundingmode" in op.properties:
        printer.print_string(f" {rounding_mode(op)}")
    for keyword, key in _UNIT_FLAGS.items():
        if key in op.properties:
            printer.print_string(f" {keyword}")
    for keyword, (key, _) in _SET_FLAGS.items():
        if (flags := cast(Data[frozenset[str]] | None, op.properties.get(key))) and flags.data:
            printer.print_string(f" {keyword}")
            flags.print_parameter(printer)
    printer.print_op_attributes(op.attributes)
    printer.print_string(" : ")


def _like(type: Attribute, element: Attribute) -> Attribute:
    """`type` with other elements."""
    if isinstance(type, TensorType):
        return TensorType(element, type.shape, type.encoding)
    if isinstance(type, VectorType):
        return VectorType(element, type.shape, type.scalable_dims)
    return element


def _parse_operands(parser: Parser) -> list[UnresolvedOperand]:
    return parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_unresolved_operand)


class _FlaggedOp(IRDLOperation):
    """Reads `%a, %b flags : types`. By default one type serves all operands and results."""

    @classmethod
    def parse_types(
        cls, parser: Parser, operand_count: int
    ) -> tuple[Sequence[Attribute], Sequence[Attribute]]:
        type = parser.parse_type()
        return [type] * operand_count, [type] * len(cls.get_irdl_definition().results)

    def print_types(self, printer: Printer) -> None:
        printer.print_attribute(self.operands[-1].type)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start, names = parser.pos, _parse_operands(parser)
        entries = _parse_flags(parser)
        operand_types, result_types = cls.parse_types(parser, len(names))
        operands = parser.resolve_operands(names, operand_types, start)
        return assemble(cls, operands, result_types, entries)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.operands, printer.print_ssa_value)
        _print_flags(printer, self)
        self.print_types(printer)


def _require_types(values: Sequence[SSAValue], expected: Attribute) -> None:
    for value in values:
        if value.type != expected:
            require(False, f"expects {expected}, not {value.type}")


_Rule = Callable[[Attribute, Attribute], bool]


def _between(source: type, target: type, widths: Callable[[int, int], bool] | None = None) -> _Rule:
    def rule(a: Attribute, b: Attribute) -> bool:
        return (
            isinstance(a, source)
            and isinstance(b, target)
            and (widths is None or widths(*(cast(IntegerType, t).bitwidth for t in (a, b))))
        )

    return rule


def _index_cast(a: Attribute, b: Attribute) -> bool:
    return {type(a), type(b)} == {IndexType, IntegerType}


_FLOAT = cast(type, AnyFloat)
_CASTS: dict[str, _Rule] = {
    "extf": _between(_FLOAT, _FLOAT, int.__lt__),
    "truncf": _between(_FLOAT, _FLOAT, int.__gt__),
    "extsi": _between(IntegerType, IntegerType, int.__lt__),
    "extui": _between(IntegerType, IntegerType, int.__lt__),
    "trunci": _between(IntegerType, IntegerType, int.__gt__),
    "fptosi": _between(_FLOAT, IntegerType),
    "fptoui": _between(_FLOAT, IntegerType),
    "sitofp": _between(IntegerType, _FLOAT),
    "uitofp": _between(IntegerType, _FLOAT),
    "index_cast": _index_cast,
    "index_castui": _index_cast,
}


class _ConvertingOp(_FlaggedOp):
    """Its types are written `operand, operand to result`."""

    @classmethod
    def parse_types(
        cls, parser: Parser, operand_count: int
    ) -> tuple[Sequence[Attribute], Sequence[Attribute]]:
        sources = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        parser.parse_keyword("to")
        return sources, [parser.parse_type()]

    def print_types(self, printer: Printer) -> None:
        printer.print_list(self.operand_types, printer.print_attribute)
        printer.print_string(" to ")
        printer.print_attribute(self.results[0].type)


@irdl_op_definition
class CastOp(_ConvertingOp):
    name = "arith.cast"
    input = operand_def()
    result = result_def()
    fastmath = opt_prop_def(arith.FastMathFlagsAttr)
    overflow_flags = opt_prop_def(arith.IntegerOverflowAttr, prop_name="overflowFlags")
    roundingmode = opt_prop_def(IntegerAttr)
    is_exact = opt_prop_def(UnitAttr, prop_name="isExact")
    non_negative = opt_prop_def(UnitAttr, prop_name="nonNeg")
    traits = traits_def(Pure())

    def verify_(self) -> None:
        source, target = self.input.type, self.result.type
        same_shape = (source is scalar_type(source)) == (
            target is scalar_type(target)
        ) and compatible(shape_of(self.input), shape_of(self.result))
        rule = _CASTS[self.name.removeprefix("arith.")]
        if not (same_shape and rule(scalar_type(source), scalar_type(target))):
            require(False, f"cannot convert {source} to {target}")
        if self.roundingmode:
            known = 0 <= self.roundingmode.value.data < len(ROUNDING_MODES)
            require(known and self.name == "arith.truncf", "cannot round in this mode")


@irdl_op_definition
class ScalingCastOp(_ConvertingOp):
    """A cast to or from a microscaling format. It is read and printed, but nothing runs it."""

    name = "arith.scaling_cast"
    input = operand_def(arith.floatingPointLike)
    scale = operand_def(arith.floatingPointLike)
    result = result_def(arith.floatingPointLike)
    fastmath = opt_prop_def(arith.FastMathFlagsAttr)
    roundingmode = opt_prop_def(IntegerAttr)
    traits = traits_def(Pure())


class _TestOp(_FlaggedOp):
    """Returns i1, or a tensor of it."""

    @classmethod
    def parse_types(
        cls, parser: Parser, operand_count: int
    ) -> tuple[Sequence[Attribute], Sequence[Attribute]]:
        type = parser.parse_type()
        return [type] * operand_count, [_like(type, i1)]

    def verify_(self) -> None:
        _require_types(self.operands, self.operands[0].type)
        _require_types(self.results, _like(self.operands[0].type, i1))


class _ComparisonOp(_TestOp):
    PREDICATES: ClassVar[Sequence[str]]
    predicate = prop_def(IntegerAttr)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        predicate = parser.parse_identifier_or_str_literal()
        require(predicate in cls.PREDICATES, f"has no predicate '{predicate}'")
        parser.parse_punctuation(",")
        op = super().parse(parser)
        op.properties = {"predicate": _PREDICATES[cls.PREDICATES.index(predicate)], **op.properties}
        return op

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.PREDICATES[self.predicate.value.data]},")
        super().print(printer)

    def verify_(self) -> None:
        require(0 <= self.predicate.value.data < len(self.PREDICATES), "has no such predicate")
        super().verify_()


_PREDICATES = [IntegerAttr(number, i64) for number in range(16)]


@irdl_op_definition
class _IntegerComparisonOp(_ComparisonOp):
    name = "arith.cmpi"
    PREDICATES: ClassVar[Sequence[str]] = arith.CMPI_COMPARISON_OPERATIONS
    lhs = operand_def(arith.signlessIntegerLike)
    rhs = operand_def(arith.signlessIntegerLike)
    result = result_def()


@irdl_op_definition
class _FloatComparisonOp(_ComparisonOp):
    name = "arith.cmpf"
    PREDICATES: ClassVar[Sequence[str]] = arith.CMPF_COMPARISON_OPERATIONS
    lhs = operand_def(arith.floatingPointLike)
    rhs = operand_def(arith.floatingPointLike)
    result = result_def()
    fastmath = prop_def(arith.FastMathFlagsAttr, default_value=_NO_FAST_MATH)


@irdl_op_definition
class _SelectOp(_FlaggedOp):
    name = "arith.select"
    cond = operand_def(arith.boolLike)
    lhs = operand_def()
    rhs = operand_def()
    result = result_def()

    @classmethod
    def parse_types(
        cls, parser: Parser, operand_count: int
    ) -> tuple[Sequence[Attribute], Sequence[Attribute]]:
        condition, type = i1, parser.parse_type()
        if parser.parse_optional_punctuation(","):
            condition, type = type, parser.parse_type()
        return [condition, type, type], [type]

    def print_types(self, printer: Printer) -> None:
        if self.cond.type != i1:
            printer.print_string(f"{self.cond.type}, ")
        super().print_types(printer)

    def verify_(self) -> None:
        _require_types([self.lhs, self.rhs], self.result.type)
        if self.cond.type != i1:
            _require_types([self.cond], _like(self.result.type, i1))


@irdl_op_definition
class _ExactOp(_FlaggedOp):
    """A division or right shift, which may promise to lose no bits."""

    name = "arith.exact"
    lhs = operand_def(arith.signlessIntegerLike)
    rhs = operand_def(arith.signlessIntegerLike)
    result = result_def()
    is_exact = opt_prop_def(UnitAttr, prop_name="isExact")

    def verify_(self) -> None:
        _require_types(self.operands, self.result.type)


@irdl_op_definition
class RemfOp(arith.FloatingPointLikeBinaryOperation):
    name = "arith.remf"
    traits = traits_def(Pure())


@irdl_op_definition
class ErfcOp(math.FloatingPointLikeUnaryMathOperation):
    name = "math.erfc"
    traits = traits_def(Pure())


class _FloatOp(_FlaggedOp):
    operand = operand_def(arith.floatingPointLike)
    fastmath = prop_def(arith.FastMathFlagsAttr, default_value=_NO_FAST_MATH)
    traits = traits_def(Pure())


@irdl_op_definition
class ClassifyOp(_TestOp, _FloatOp):
    name = "math.classify"
    result = result_def()


@irdl_op_definition
class SincosOp(_FloatOp):
    name = "math.sincos"
    sin = result_def()
    cos = result_def()

    def verify_(self) -> None:
        _require_types(self.results, self.operand.type)


@irdl_op_definition
class ClampFOp(IRDLOperation):
    name = "math.clampf"
    T: ClassVar = math.FloatingPointLikeUnaryMathOperation.T
    value = operand_def(T)
    min = operand_def(T)
    max = operand_def(T)
    result = result_def(T)
    fastmath = prop_def(arith.FastMathFlagsAttr, default_value=_NO_FAST_MATH)
    traits = traits_def(Pure())
    assembly_format = (
        "$value `to` ` ` `[` $min `,` $max `]` (`fastmath` `` $fastmath^)? attr-dict"
        " `:` type($result)"
    )


_STOCK = {op.name: op for op in arith.Arith.operations}


def _correct(name: str, family: type[IRDLOperation]) -> type[IRDLOperation]:
    stock = _STOCK.get(f"arith.{name}")
    traits = family.traits if stock is None or family is CastOp else stock.traits
    return define(f"arith.{name}", family, stock, traits=traits)


ARITH_OPS = [
    *(_correct(name, CastOp) for name in _CASTS),
    *(_correct(name, _ExactOp) for name in ("divsi", "divui", "shrsi", "shrui")),
    *(_correct(name, ScalingCastOp) for name in ("scaling_extf", "scaling_truncf")),
    _correct("cmpi", _IntegerComparisonOp),
    _correct("cmpf", _FloatComparisonOp),
    _correct("select", _SelectOp),
    RemfOp,
]
MATH_OPS = [
    *(define(f"math.is{kind}", ClassifyOp) for kind in ("finite", "inf", "nan", "normal")),
    ErfcOp,
    SincosOp,
    ClampFOp,
]
