"""Typed scalar expressions, and the rules that choose their types."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.dialects.builtin import AnyFloat, IntegerType, f32, f64, i1, i32, i64

from layline.dialects.element_types import dtype_of
from layline.parser.kernel_language.declarations import ELEMENTS, Element, Size, Tensor
from layline.parser.kernel_language.nodes import Node


@dataclass(eq=False)
class Index:
    node: Node
    size: Size = 0
    batch: Index | None = None
    """The index on which a ragged size depends."""

    @property
    def name(self) -> str:
        return self.node.text


@dataclass(frozen=True, eq=False)
class Term:
    """Its kind is `number`, `index`, `size`, `read` or the name of an op.

    `detail` is then the number, `Index`, `Size`, `Tensor` or predicate.
    """

    kind: str
    element: Element
    operands: tuple[Term, ...] = ()
    detail: object = None
    node: Node | None = None

    @property
    def is_float(self) -> bool:
        return isinstance(self.element, AnyFloat)

    @property
    def index(self) -> Index | None:
        return self.detail if isinstance(self.detail, Index) else None

    @property
    def tensor(self) -> Tensor | None:
        return self.detail if isinstance(self.detail, Tensor) else None

    def walk(self) -> Iterator[Term]:
        """Each distinct part once."""
        parts, seen = list[Term]([self]), set[Term]([self])
        for part in parts:
            yield part
            parts += [each for each in dict.fromkeys(part.operands) if each not in seen]
            seen.update(part.operands)

    def indices(self) -> set[Index]:
        return {part.index for part in self.walk() if part.index}


def number(value: float) -> Term:
    """A literal. It takes on the type of whatever it is combined with."""
    return Term("number", i64 if isinstance(value, int) else f32, detail=value)


def counter(index: Index) -> Term:
    return Term("index", i64, detail=index)


def read(tensor: Tensor, subscripts: Sequence[Term], node: Node) -> Term:
    return Term("read", tensor.element, tuple(subscripts), tensor, node)


def _fits(value: float, element: IntegerType) -> bool:
    return (
        isinstance(value, int) and -(1 << element.bitwidth - 1) <= value < 1 << element.bitwidth - 1
    )


def cast(term: Term, element: Element) -> Term:
    source, is_float = term.element, isinstance(element, AnyFloat)
    if term.kind == "number" and isinstance(value := term.detail, int | float):
        if isinstance(element, IntegerType):
            if element != i1 and _fits(value, element):
                return Term("number", element, detail=value)
        else:
            with np.errstate(over="ignore"):
                return Term(
                    "number", element, detail=float(np.array(value).astype(dtype_of(element)))
                )
    if source == element:
        return term
    if element == i1:
        return compare("!=", term, number(0))
    if term.is_float and is_float and source.bitwidth == element.bitwidth:
        return cast(cast(term, f32), element)
    wider = source.bitwidth < element.bitwidth
    if term.is_float:
        name = ("extf" if wider else "truncf") if is_float else "fptosi"
    elif is_float:
        name = "uitofp" if source == i1 else "sitofp"
    else:
        name = "extui" if source == i1 else "extsi" if wider else "trunci"
    return Term(f"arith.{name}", element, (term,))


def promoted(*terms: Term, as_float: bool = False) -> list[Term]:
    """The terms in the type that arithmetic on them uses: f32, f64, i32 or i64."""
    typed = [term for term in terms if term.kind != "number"] or terms
    if as_float or any(term.is_float for term in terms):
        element: Element = f64 if any(term.element == f64 for term in typed) else f32
    else:
        literals = (t.detail for t in terms if isinstance(t.detail, int) and t.kind == "number")
        small = all(t.element != i64 for t in typed) and all(_fits(n, i32) for n in literals)
        element = i32 if small else i64
    return [cast(term, element) for term in terms]


_RELATIONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_ARITHMETIC = {  # For floats, and for integers.
    "+": ("arith.addf", "arith.addi"),
    "-": ("arith.subf", "arith.subi"),
    "*": ("arith.mulf", "arith.muli"),
    "maximum": ("arith.maximumf", "arith.maxsi"),
    "minimum": ("arith.minimumf", "arith.minsi"),
    "abs": ("math.absf", "math.absi"),
}
_ON_FLOATS = {
    "/": "arith.divf",
    "pow": "math.powf",
    **{
        n: f"math.{n}"
        for n in ("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos", "floor")
    },
}
_ARITIES = {"maximum": 2, "minimum": 2, "pow": 2, "where": 3}
FUNCTIONS = sorted(
    name
    for name in (*_ARITHMETIC, *_ON_FLOATS, *ELEMENTS, "where", "relu", "gelu")
    if name[0].isalpha()
)


def compare(relation: str, left: Term, right: Term) -> Term:
    operands, predicate = tuple(promoted(left, right)), _RELATIONS[relation]
    if operands[0].is_float:
        return Term("arith.cmpf", i1, operands, ("u" if relation == "!=" else "o") + predicate)
    return Term("arith.cmpi", i1, operands, ("" if relation in ("==", "!=") else "s") + predicate)


def where(condition: Term, then: Term, otherwise: Term) -> Term:
    then, otherwise = promoted(then, otherwise)
    return Term("arith.select", then.element, (cast(condition, i1), then, otherwise))


def apply(name: str, *terms: Term) -> Term:
    """An operator, or a function that is a single op."""
    if name in _RELATIONS:
        return compare(name, *terms)
    if name in ("and", "or"):
        return Term(f"arith.{name}i", i1, tuple(cast(term, i1) for term in terms))
    operands = tuple(promoted(*terms, as_float=name in _ON_FLOATS))
    op = _ON_FLOATS.get(name) or _ARITHMETIC[name][not operands[0].is_float]
    return Term(op, operands[0].element, operands)


def negated(term: Term) -> Term:
    if term.kind == "number" and isinstance(term.detail, int | float):
        return number(-term.detail)
    (term,) = promoted(term)
    return (
        Term("arith.negf", term.element, (term,)) if term.is_float else apply("-", number(0), term)
    )


def binary(node: Node, left: Term, right: Term) -> Term:
    if node.text not in ("//", "%"):
        return apply(node.text, left, right)
    left, right = promoted(left, right)
    if left.is_float:
        raise node.error(f"'{node.text}' needs integers")
    quotient = Term("arith.floordivsi", left.element, (left, right), node=node)
    return quotient if node.text == "//" else apply("-", left, apply("*", quotient, right))


def call(node: Node, terms: Sequence[Term]) -> Term:
    name = node.text
    if name not in FUNCTIONS:
        raise node.error(f"unknown function '{name}'; the functions are {', '.join(FUNCTIONS)}")
    if len(terms) != (arity := _ARITIES.get(name, 1)):
        raise node.error(f"{name} takes {arity} argument{'s' * (arity > 1)}, not {len(terms)}")
    x = terms[0]
    if name in ELEMENTS:
        return cast(x, ELEMENTS[name])
    if name == "where":
        return where(*terms)
    if name == "relu":
        return apply("maximum", x, number(0))
    if name == "gelu":
        below = apply("+", apply("erf", apply("*", x, number(math.sqrt(0.5)))), number(1.0))
        return apply("*", x, apply("*", below, number(0.5)))
    return apply(name, *terms)
