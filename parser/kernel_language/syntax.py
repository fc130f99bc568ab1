"""The grammar, and its errors."""

from functools import cache

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from layline.dialects.diagnostics import SourceFile
from layline.errors import LaylineError, Location
from layline.parser.kernel_language.nodes import Node

MAX_CHARACTERS = 1 << 20
MAX_DEPTH = 100

# A rule's first named token gives its node's text and place.
_GRAMMAR = r"""
file: (constant | kernel)*
constant: "const" NAME "=" expression ";"?
kernel: "kernel" NAME parameters "->" results body schedule
parameters: "(" _list{parameter}? ")"
results: parameter | "(" _list{parameter} ")"
parameter: NAME ":" element shape?
element: NAME
shape: "[" _list{_dimension}? "]"
_dimension: labelled | expression
labelled: NAME ":" expression
body: "{" (statement ";"?)* "}"
statement: NAME ranges_in_brackets? "=" expression
ranges_in_brackets: "[" _list{range}? "]" -> ranges
ranges: "(" _list{range} ")"
range: NAME bound?
bound: RELATION sum

schedule: ("schedule" "{" (_directive ";"?)* "}")?
_directive: pad_loops | pad_storage | split | parallel | fuse
pad_loops: "pad" NAME "to" number
pad_storage: "store" NAME "padded" "to" number
split: "split" NAME "by" number
parallel: "parallel" names "by" NAME
fuse: "fuse" NAME word
names: word ("," word)*
word: NAME

?expression: conjunction | expression OR conjunction -> binary
?conjunction: comparison | conjunction AND comparison -> binary
?comparison: sum | sum RELATION sum -> binary
?sum: term | sum (PLUS | MINUS) term -> binary
?term: product | scaled
?scaled: reduction | product TIMES reduction -> binary
?reduction: REDUCER ranges term -> reduce | MINUS reduction -> negate
?product: factor | product TIMES factor -> binary
?factor: atom | MINUS factor -> negate
?atom: number
    | NAME -> name
    | NAME "[" _list{expression}? "]" -> read
    | NAME "(" _list{expression} ")" -> call
    | ROW_OP ranges "(" expression ("," expression)? ")" -> row
    | "(" expression ")"
number: NUMBER
_list{item}: item ("," item)* ","?

REDUCER.2: /(sum|prod|max|min|mean)\b/
ROW_OP.2: /(softmax|layer_norm|rms_norm)\b/
AND.2: /and\b/
OR.2: /or\b/
RELATION: "<=" | ">=" | "==" | "!=" | "<" | ">"
TIMES: "*" | "//" | "/" | "%"
PLUS: "+"
MINUS: "-"
NAME: /[A-Za-z_][A-Za-z0-9_]*/
NUMBER: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?/
%ignore /\s+/
%ignore /#[^\n]*/
"""

_DESCRIPTIONS = {
    "NAME": "a name",
    "NUMBER": "a number",
    "$END": "the end of the file",
    **dict.fromkeys(("AND", "OR", "RELATION", "TIMES", "PLUS", "MINUS"), "an operator"),
}


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", start=["file", "parameter"], maybe_placeholders=False)


def _describe(terminal: str) -> str:
    return _DESCRIPTIONS.get(terminal) or f"'{_parser().get_terminal(terminal).pattern.value}'"


def _syntax_error(error: UnexpectedToken | UnexpectedCharacters, file: SourceFile) -> LaylineError:
    if isinstance(error, UnexpectedCharacters):
        where = file.location(error.line, error.column)
        return LaylineError(f"unexpected character {error.char!r}", where)
    token, expected = error.token, set(error.accepts or error.expected)
    at_end = token.type == "$END"
    line, column = (token.end_line, token.end_column) if at_end else (token.line, token.column)
    if "NUMBER" in expected and "NAME" in expected:
        wanted = ["an expression"]
    else:
        wanted = sorted(set(map(_describe, expected)))
    listed = " or ".join(filter(None, (", ".join(wanted[:-1]), wanted[-1])))
    found = "the file ends" if at_end else f"found '{token[:40]}'"
    return LaylineError(f"expected {listed}, but {found}", file.location(line or 1, column or 1))


def _node(tree: Tree[Token], file: SourceFile, around: Token, depth: int) -> Node:
    token = next((child for child in tree.children if isinstance(child, Token)), None)
    place = token or around
    line, column = place.line or 1, place.column or 1
    if depth > MAX_DEPTH:
        message = f"an expression may nest {MAX_DEPTH} deep at most; give its parts names"
        raise LaylineError(message, file.location(line, column))
    subtrees = (child for child in tree.children if isinstance(child, Tree))
    children = tuple(_node(child, file, place, depth + 1) for child in subtrees)
    return Node(str(tree.data), str(token or ""), children, file, line, column)


def _parse(text: str, name: str, start: str) -> Node:
    file = SourceFile(name)
    file.text = text
    if len(text) > MAX_CHARACTERS:
        raise LaylineError(f"a kernel file may have {MAX_CHARACTERS} characters", Location(name))
    try:
        tree = _parser().parse(text, start)
    except (UnexpectedToken, UnexpectedCharacters) as error:
        raise _syntax_error(error, file) from None
    return _node(tree, file, Token("NAME", ""), 0)


def parse_kernels(text: str, name: str, first_line: int) -> tuple[list[Node], list[Node]]:
    """A file's constants and its kernels."""
    file = _parse("\n" * (first_line - 1) + text, name, "file")
    constants, kernels = ([n for n in file.children if n.kind == k] for k in ("constant", "kernel"))
    if not kernels:
        raise LaylineError("the file has no kernel", Location(name))
    return constants, kernels


def parse_parameter(text: str) -> Node:
    return _parse(text, "<declaration>", "parameter")
