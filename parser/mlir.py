"""xDSL's parser, made quicker, with a location for every op and one kind of error."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, cast

from xdsl.context import Context
from xdsl.dialect_interfaces.op_asm import OpAsmDialectInterface
from xdsl.dialects.builtin import (
    ArrayAttr,
    FileLineColLoc,
    FusedLoc,
    IntAttr,
    LocationAttr,
    ModuleOp,
    NoneAttr,
    ShapedType,
    StringAttr,
    TensorType,
    UnknownLoc,
)
from xdsl.ir import Attribute, Operation, Region, SSAValue, TypeAttribute
from xdsl.ir.affine import AffineExpr, AffineMap, AffineSet
from xdsl.parser import Parser, ParserState, UnresolvedOperand
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input, Span
from xdsl.utils.mlir_lexer import MLIRTokenKind as Kind

from layline.dialects.diagnostics import SourceFile
from layline.dialects.element_types import has_dtype
from layline.dialects.upstream.named import NamedOp
from layline.dialects.upstream.structured import reconcile_body
from layline.dialects.upstream.verifier import describe_failure
from layline.dialects.weights import ParsedHandle, Weight, dense_attr, weight_attr
from layline.errors import LaylineError
from layline.parser.mlir_constants import dense_array
from layline.parser.mlir_lexer import Lexer, Token
from layline.parser.mlir_limits import (
    MAX_DEPTH,
    MAX_EXPANDED_SPLAT,
    MAX_EXPANSION,
    MAX_NESTING,
    Expansions,
    is_too_deep,
    type_fault,
)

_LARGE_SPLAT = 1 << 16  # Elements beyond which a splat is stored as one value.

# Text that is parsed once and then looked up. A match is remembered only if the parser itself
# stopped at its end, so these need not be exact.
_TYPE = re.compile(r"(?:tensor|vector|memref)<[^<>\n]*+(?:<[^<>\n]*+>)?+>|\w++(?![\w$.<])")
_DICTIONARY = re.compile(r"\{[^{}\n]{0,2000}+\}")
_PROPERTIES = re.compile(r"<\{[^{}\n]{0,2000}+\}>")
_GROUPS = re.compile(r"\[[\[\]0-9, ]{0,200}\]")
_LOCATION_ALIAS = re.compile(r"^[ \t]*(#[\w$.-]+)\s*=\s*(?=loc\b)", re.MULTILINE)


def _unchecked[T](cls: type[T], **fields: object) -> T:
    """An attribute that is known to be valid. Checking would double the cost of an op."""
    attr = object.__new__(cls)
    attr.__dict__.update(fields)
    return attr


class _Scope(dict[str, tuple[SSAValue, ...]]):
    """Spares xDSL its copy of all names at every region; the parser pops a region's own."""

    def copy(self) -> _Scope:
        return self


class MlirParser(Parser):
    def __init__(self, ctx: Context, text: str, name: str, first_line: int = 1) -> None:
        super().__init__(ctx, "", name)
        self.attribute_aliases = {}
        self.dialect_resources = set()
        self.ssa_values = _Scope()
        self.resources: dict[str, ParsedHandle] = {}
        self._text = text
        self._file = SourceFile(name)
        blobs = text.find("\n{-#")  # No op stands there, so that text need not be kept.
        self._file.text = "\n" * (first_line - 1) + (text if blobs < 0 else text[:blobs])
        self._file_attr = StringAttr(self._file)
        self._counted = (0, first_line, 0)  # A position, its line, and where that line starts.
        self._remembered: dict[tuple[re.Pattern[str], str], Any] = {}
        self._forward_uses: dict[str, Span] = {}
        self._early_locations: dict[str, LocationAttr] = {}
        self._expansions = Expansions()
        self._depth = 0
        self._op_start = 0
        self._op_name = ""

    def read_module(self, allow_implicit_module: bool = True) -> ModuleOp:
        """Parses the whole text. Whatever goes wrong is raised as a located LaylineError."""
        try:
            self._parser_state = ParserState(Lexer(Input(self._text, self._file)))
            start, is_empty = self._place(self.pos), self._token.kind is Kind.EOF
            module = ModuleOp([]) if is_empty else self.parse_module(allow_implicit_module)
            if isinstance(module.location, UnknownLoc):  # The text has no op for it.
                module.location = start
            return module
        except ParseError as error:
            raise self._error(error.span.start, error.msg) from None
        except RecursionError:
            raise self._error(self.pos, "types, attributes or locations nest too deeply") from None
        except MemoryError:
            raise self._error(self.pos, "not enough memory") from None
        except Exception as error:  # xDSL meets malformed text with all kinds of exception.
            subject = f"'{self._op_name}' op" if self._op_name else "the input"
            start = self._op_start if self._op_name else self.pos
            raise self._error(start, f"{subject} {describe_failure(error)}") from None

    def parse_module(self, allow_implicit_module: bool = True) -> ModuleOp:
        try:
            return super().parse_module(allow_implicit_module)
        except ParseError as error:
            if error.msg.startswith("values used but not defined"):
                span = self._forward_uses[next(iter(self.forward_ssa_references))]
                self.raise_error(f"use of undefined value {span.text}", span)
            if error.msg in ("Could not parse entire input!", " in block definition"):
                self.raise_error("expected an operation")
            raise

    def _error(self, position: int, message: str) -> LaylineError:
        position = min(position, len(self._text.rstrip()))
        line, column = self._line_and_column(position)
        start = position - column + 1
        end = self._text.find("\n", start)
        quoted = self._text[start : end if end >= 0 else None]
        location = self._file.location(line, column)._replace(source_line=quoted)
        message = " ".join(message.split())[:1000]
        return LaylineError(re.sub("^[A-Z](?=[a-z])", lambda m: m[0].lower(), message), location)

    # Tokens: the same as xDSL's methods, without their chains of calls.

    @property
    def _token(self) -> Token:
        return cast(Token, self._parser_state.current_token)

    @property
    def pos(self) -> int:
        return self._parser_state.current_token.start  # pyright: ignore[reportAttributeAccessIssue]

    def _parse_optional_token(self, expected_kind: Kind) -> Any:
        state = self._parser_state
        token = state.current_token
        if token.kind is not expected_kind:
            return None
        state.current_token = state.lexer.lex()
        return token

    def parse_optional_characters(self, text: str) -> Any:
        state = self._parser_state
        if state.current_token.text != text:
            return None
        state.current_token = state.lexer.lex()
        return text

    def parse_optional_keyword(self, keyword: str) -> Any:
        return self.parse_optional_characters(keyword)

    def parse_optional_punctuation(self, punctuation: str) -> Any:
        return self.parse_optional_characters(punctuation)

    def parse_punctuation(self, punctuation: str, context_msg: str = "") -> Any:
        found = self.parse_optional_characters(punctuation)
        return found or self.raise_error(f"expected '{punctuation}'{context_msg}")

    def parse_optional_str_literal(self) -> str | None:
        token = self._token
        if token.kind is Kind.STRING_LIT and "\\" not in token.text:
            return self._consume_token().text[1:-1]
        if token.kind is Kind.BYTES_LIT:  # MLIR escapes each byte of a non-ASCII character.
            start, data = token.start, cast(bytes, self.parse_optional_bytes_literal())
            try:
                return data.decode()
            except UnicodeDecodeError:
                self._resume_from(start)
        return super().parse_optional_str_literal()

    # Types and attributes.

    def _remembering[T](self, pattern: re.Pattern[str], parse: Callable[[], T]) -> T:
        """What `parse` reads here, looked up if the same text has been parsed before."""
        state = self._parser_state
        match = pattern.match(self._text, self.pos)
        if match is None:
            return parse()
        key = (pattern, match[0])
        if (known := self._remembered.get(key)) is not None:
            state.lexer.pos = match.end()
            state.current_token = state.lexer.lex()
            return known
        parsed = parse()
        if self.pos >= match.end() and not self._text[match.end() : self.pos].strip():
            self._remembered[key] = parsed
        return parsed

    def parse_optional_type(self) -> TypeAttribute | None:
        return self._remembering(_TYPE, self._parse_new_type)

    def _parse_new_type(self) -> TypeAttribute | None:
        start, type = self.pos, super().parse_optional_type()
        if type is not None and (fault := type_fault(type)):
            self.raise_error(fault, start)
        return type

    def _parse_alias_def(self) -> None:
        start, name = self.pos, self._token.text
        super()._parse_alias_def()
        value = self.attribute_aliases[name]
        if self._expansions.is_too_large(value) and not isinstance(value, LocationAttr):
            limit = f"{MAX_EXPANSION} attributes, nested {MAX_DEPTH} deep"
            self.raise_error(f"an alias may stand for {limit}, at most", start)

    def _check_depth(self, expressions: Iterable[AffineExpr], start: int) -> None:
        if is_too_deep(expressions):
            self.raise_error(f"an affine expression may nest {MAX_DEPTH} deep at most", start)

    def parse_affine_map(self) -> AffineMap:
        start, parsed = self.pos, super().parse_affine_map()
        self._check_depth(parsed.results, start)
        return parsed

    def parse_affine_map_of_ssa_ids(self, *args: Any, **kwargs: Any) -> Any:
        start, parsed = self.pos, super().parse_affine_map_of_ssa_ids(*args, **kwargs)
        self._check_depth(parsed[0].results, start)
        return parsed

    def parse_affine_set(self) -> AffineSet:
        start, parsed = self.pos, super().parse_affine_set()
        self._check_depth((x for each in parsed.constraints for x in (each.lhs, each.rhs)), start)
        return parsed

    def parse_optional_attribute(self) -> Attribute | None:
        token = self._token
        if token.kind is Kind.L_SQUARE:
            return self._remembering(_GROUPS, super().parse_optional_attribute)
        if token.kind is Kind.BARE_IDENT and (type := self.parse_optional_type()) is not None:
            return type
        return super().parse_optional_attribute()

    def parse_optional_dictionary_attr_dict(self) -> dict[str, Attribute]:
        if self._token.kind is not Kind.L_BRACE:
            return {}
        return dict(self._remembering(_DICTIONARY, super().parse_optional_dictionary_attr_dict))

    def parse_optional_properties_dict(self) -> dict[str, Attribute]:
        return dict(self._remembering(_PROPERTIES, super().parse_optional_properties_dict))

    def _parse_builtin_dense_attr(self) -> Any:
        """xDSL reads `dense<0xFF800000>` as a number, where MLIR means a bit pattern."""
        start = self.pos
        end = self._text.find(">", start)
        if self._token.kind is not Kind.LESS or end < 0:
            self.raise_error("expected a literal between '<' and '>'")
        self._resume_from(end + 1)
        self.parse_punctuation(":", " and the type of the constant")
        type = self.parse_type()
        is_compact = isinstance(type, TensorType) and has_dtype(type)
        count = math.prod(type.get_shape()) if isinstance(type, ShapedType) else 0
        if not is_compact and count > max(MAX_EXPANDED_SPLAT, 8 * (end - start)):
            self.raise_error(f"a splat of this type may have {MAX_EXPANDED_SPLAT} elements", start)
        if not isinstance(type, ShapedType) or not has_dtype(type):
            self._resume_from(start)
            return super()._parse_builtin_dense_attr()
        literal = self._text[start + 1 : end]
        if "//" in literal:
            literal = re.sub("//.*", "", literal)
        try:
            weight = Weight.of(dense_array(literal.strip(), type))
        except ValueError as error:
            self.raise_error(f"invalid constant of {type}: {error}", start)
        if weight.splat is not None and weight.size > _LARGE_SPLAT and is_compact:
            return weight_attr(weight, type)
        return dense_attr(weight.array(), type)

    def _parse_dialect_resource_handle(
        self, dialect_name: str, interface: OpAsmDialectInterface
    ) -> str:
        key = self.parse_identifier_or_str_literal(" to name a resource")
        return self.resources.setdefault(key, ParsedHandle(key))

    def _parse_resource(self, dialect_name: str, interface: OpAsmDialectInterface) -> None:
        handle = cast(ParsedHandle, self._parse_dialect_resource_handle(dialect_name, interface))
        self.parse_punctuation(":")
        start = self.pos
        try:
            handle.load(self.parse_str_literal())
        except ValueError as error:
            self.raise_error(f"invalid data for resource '{handle}': {error}", start)

    def _parse_external_resources(self) -> None:
        """Skips what other tools store in the file, such as a pass pipeline."""
        depth = 0
        while (kind := self._consume_token().kind) is not Kind.EOF:
            depth += (kind is Kind.L_BRACE) - (kind is Kind.R_BRACE)
            if not depth:
                return

    # Locations.

    def _line_and_column(self, position: int) -> tuple[int, int]:
        """Counts on from the last position asked for, which is nearly always just behind."""
        counted, line, line_start = self._counted
        if position < counted:
            line -= self._text.count("\n", position, counted)
            line_start = self._text.rfind("\n", 0, position) + 1
        elif breaks := self._text.count("\n", counted, position):
            line += breaks
            line_start = self._text.rfind("\n", counted, position) + 1
        self._counted = (position, line, line_start)
        return line, position - line_start + 1

    def _place(self, position: int) -> FileLineColLoc:
        line, column = (_unchecked(IntAttr, data=n) for n in self._line_and_column(position))
        return _unchecked(FileLineColLoc, filename=self._file_attr, line=line, column=column)

    def _with_origin(self, place: FileLineColLoc, written: LocationAttr | None) -> LocationAttr:
        if written is None or isinstance(written, UnknownLoc):
            return place
        if self._expansions.is_too_large(written):  # It is only a note, so the op can do without.
            return place
        both = _unchecked(ArrayAttr, data=(place, written))
        return _unchecked(FusedLoc, locations=both, metadata=NoneAttr())

    @cached_property
    def _location_aliases(self) -> dict[str, int]:
        return {match[1]: match.end() for match in _LOCATION_ALIAS.finditer(self._text)}

    def _parse_location(self) -> LocationAttr:
        """Adds aliases that are defined further down, ranges, and fused locations' metadata."""
        token = self._token
        if token.kind is Kind.HASH_IDENT and token.text in self._location_aliases:
            if token.text not in self._early_locations:
                self._resume_from(self._location_aliases[token.text])
                self._early_locations[token.text] = cast(Any, self.parse_optional_location())
            self._resume_from(token.end)
            return self._early_locations[token.text]
        if self.parse_optional_keyword("fused"):
            metadata: Attribute = NoneAttr()
            if self.parse_optional_punctuation("<"):
                metadata = self.parse_attribute()
                self.parse_punctuation(">")
            parts = self.parse_comma_separated_list(self.Delimiter.SQUARE, self._parse_location)
            return FusedLoc(ArrayAttr(parts), metadata)
        if token.kind in (Kind.STRING_LIT, Kind.BYTES_LIT):
            file = StringAttr(self.parse_str_literal())
            if self.parse_optional_punctuation(":"):
                line = self.parse_integer()
                column = self.parse_integer() if self.parse_optional_punctuation(":") else 0
                if self.parse_optional_keyword("to"):
                    self.parse_optional_integer()
                    self.parse_punctuation(":")
                    self.parse_integer()
                return FileLineColLoc(file, IntAttr(line), IntAttr(column))
            self._resume_from(token.start)
        return super()._parse_location()

    # Ops and regions.

    def resolve_operand(self, operand: UnresolvedOperand, type: Any) -> Any:
        name = operand.operand_name
        values = self.ssa_values.get(name)
        if values is None:
            self._forward_uses.setdefault(name, operand.span)
        elif operand.index < len(values) and values[operand.index].type is type:
            return values[operand.index]
        return super().resolve_operand(operand, type)

    def _get_op_by_name(self, name: str) -> type[Operation]:
        stack = self._parser_state.dialect_stack
        if (op_type := self.ctx.get_optional_op(name, dialect_stack=stack)) is None:
            self.raise_error(f"op '{name}' is not supported", self._op_start)
        self._op_name = op_type.name
        return op_type

    def parse_operation(self) -> Operation:
        outer = self._op_start, self._op_name
        self._op_start, self._op_name = self.pos, ""
        place = self._place(self._op_start)
        op = super().parse_operation()
        op.location = self._with_origin(place, op.location)
        self._op_start, self._op_name = outer
        return op

    def _parse_generic_operation(self, op_type: type[Operation]) -> Operation:
        op = super()._parse_generic_operation(op_type)
        return reconcile_body(op) if isinstance(op, NamedOp) else op

    def parse_optional_region(
        self, arguments: Sequence[Parser.Argument] | None = None
    ) -> Region | None:
        if self._depth == MAX_NESTING:
            self.raise_error(f"regions nest more than {MAX_NESTING} deep")
        for argument in arguments or ():
            place = self._place(argument.name.start)
            argument.location = self._with_origin(place, argument.location)
        outer_count = len(self.ssa_values)
        self._depth += 1
        region = super().parse_optional_region(arguments)
        self._depth -= 1
        while len(self.ssa_values) > outer_count:
            self.ssa_values.popitem()
        return region
