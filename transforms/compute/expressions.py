"""Scalar expressions as immutable values: what the body of a `linalg.generic` computes.

Expressions are interned, so equal ones are the same object, and `match` takes them apart:

    case Apply("arith.addf", (Accumulator(), Apply("arith.mulf", (Read() as a, Read() as b)))):
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from xdsl.dialects.builtin import IndexType, LocationAttr, i1, i64
from xdsl.ir import Attribute, SSAValue

from layline.dialects.tensor_types import tensor_type
from layline.transforms.compute.indexing import Affine, Indices

INDEX = IndexType()

MAX_SHIFT = 1 << 32
"""A sum with a larger constant may wrap around, which an `Affine` never does."""

_INTERNED: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class _Interned(type):
    def __call__[T](cls: type[T], *args: Any, **kwargs: Any) -> T:
        fresh = type.__call__(cls, *args, **kwargs)
        return _INTERNED.setdefault((cls, *fresh.key()), fresh)


class Expr(metaclass=_Interned):
    type: Attribute

    def key(self) -> Iterable[Any]:
        return vars(self).values()

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return self


@dataclass(eq=False)
class Constant(Expr):
    """Integers are signed, except that an i1 is 0 or 1."""

    value: int | float
    type: Attribute

    def key(self) -> Iterable[Any]:
        return repr(self.value), self.type  # Tells -0.0 from 0.0, and equates NaNs.


@dataclass(eq=False)
class Captured(Expr):
    """A scalar defined outside the body."""

    value: SSAValue

    def __post_init__(self) -> None:
        self.type = self.value.type


@dataclass(eq=False)
class Position(Expr):
    """An affine function of the loop counters: `linalg.index`, and arithmetic on it."""

    index: Affine

    def __post_init__(self) -> None:
        self.type = INDEX


@dataclass(eq=False)
class Read(Expr):
    """An input's element, at indices that are known to be in range."""

    tensor: SSAValue
    indices: Indices

    def __post_init__(self) -> None:
        self.type = tensor_type(self.tensor).element_type

    def key(self) -> Iterable[Any]:
        return self.tensor, self.indices


@dataclass(eq=False)
class Gather(Expr):
    """`tensor.extract`: an element at computed indices, which are checked when it runs."""

    tensor: SSAValue
    indices: tuple[Expr, ...]
    location: LocationAttr | None = None

    def __post_init__(self) -> None:
        self.type = tensor_type(self.tensor).element_type

    def key(self) -> Iterable[Any]:
        return self.tensor, self.indices  # Equal gathers fail together, so one place will do.

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.indices

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Gather(self.tensor, children, self.location)


@dataclass(eq=False)
class Accumulator(Expr):
    """The current element of an output: at first, its init's."""

    output: int
    type: Attribute


@dataclass(eq=False)
class Apply(Expr):
    """A result of an arith or math op. A comparison has a `predicate`, such as "olt"."""

    name: str
    operands: tuple[Expr, ...]
    type: Attribute
    predicate: str | None = None
    result: int = 0

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operands

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Apply(self.name, children, self.type, self.predicate, self.result)


def apply(name: str, *operands: Expr) -> Apply:
    """An op whose result has the type of its last operand, as `select` and most others do."""
    return Apply(name, operands, operands[-1].type)


def compare(name: str, predicate: str, left: Expr, right: Expr) -> Apply:
    return Apply(name, (left, right), i1, predicate)


def position_of(index: Affine) -> Expr:
    return Position(index) if index.terms else Constant(index.constant, INDEX)


def affine_of(expr: Expr) -> Affine | None:
    """An integer as a function of the loop counters, if it is a sum of them and constants."""
    if expr.type not in (INDEX, i64):
        return None
    match expr:
        case Position(index):
            return index
        case Constant(number) if abs(number) <= MAX_SHIFT:
            return Affine((), int(number))
        case Apply("arith.index_cast", (operand,)):
            return affine_of(operand)
        case Apply("arith.addi" | "arith.subi" as name, (left, right)):
            if (first := affine_of(left)) and (second := affine_of(right)):
                return first + second * (1 if name == "arith.addi" else -1)
    return None


def walk(*roots: Expr) -> list[Expr]:
    """Each distinct subexpression once, operands before their users."""
    done: dict[Expr, None] = {}
    path: list[Expr] = []
    unvisited = [iter(roots)]
    while unvisited:
        for expr in unvisited[-1]:
            if expr in done:
                continue
            if children := expr.children:
                path.append(expr)
                unvisited.append(iter(children))
                break
            done[expr] = None
        else:
            unvisited.pop()
            if path:
                done[path.pop()] = None
    return list(done)


def rewrite(roots: Sequence[Expr], rule: Callable[[Expr], Expr | None]) -> tuple[Expr, ...]:
    """Applies `rule` once to each subexpression, bottom-up. None keeps it."""
    new: dict[Expr, Expr] = {}
    for old in walk(*roots):
        before = old.children
        children = before and tuple([new[child] for child in before])
        expr = old if children == before else old.with_children(children)
        new[old] = rule(expr) or expr
    return tuple(new[root] for root in roots)


def substituted(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """Replaces subexpressions. Where one lies inside another, the outer one wins."""
    new: dict[Expr, Expr] = {}
    for old in walk(*roots):
        children = tuple(new[child] for child in old.children)
        new[old] = replacements.get(old) or old.with_children(children)
    return [new[root] for root in roots]


def reindex(
    roots: Sequence[Expr], loops: Sequence[Affine] | Mapping[int, Affine]
) -> tuple[Expr, ...]:
    """The same expressions with each loop `n` replaced by `loops[n]`."""

    def substitute(expr: Expr) -> Expr | None:
        if isinstance(expr, Read):
            return Read(expr.tensor, tuple(index.substitute(loops) for index in expr.indices))
        if isinstance(expr, Position):
            return position_of(expr.index.substitute(loops))
        return None

    return rewrite(roots, substitute)


def loops_used(*roots: Expr) -> frozenset[int]:
    used: set[int] = set()
    for expr in walk(*roots):
        if isinstance(expr, Read):
            used.update(*(index.loops for index in expr.indices))
        elif isinstance(expr, Position):
            used.update(expr.index.loops)
    return frozenset(used)
