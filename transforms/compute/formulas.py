"""A whole compute op as one expression for each element that it stores.

The tensors inside a group or an `nn` op vanish: elementwise producers are substituted, and
reductions become `Fold` nodes. Targets price and generate kernels from this form.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, SSAValue

from layline.transforms.compute.expressions import (
    INDEX,
    Apply,
    Expr,
    Gather,
    Position,
    Read,
    reindex,
    rewrite,
    walk,
)
from layline.transforms.compute.extents import Extent
from layline.transforms.compute.indexing import Affine, loops_in

Index = Affine | Expr


@dataclass(eq=False)
class Length(Expr):
    """An extent as an index value."""

    extent: Extent

    def __post_init__(self) -> None:
        self.type = INDEX


@dataclass(eq=False)
class Table(Expr):
    """An entry of a small constant that is written inside a group, and so becomes code."""

    entries: Any
    """Nested tuples of numbers."""
    indices: tuple[Expr, ...]
    type: Attribute

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.indices

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Table(self.entries, children, self.type)


@dataclass(eq=False)
class Carried(Expr):
    """One of the running values of the fold over `loops`."""

    loops: tuple[int, ...]
    position: int
    type: Attribute


@dataclass(eq=False)
class Fold(Expr):
    """Starts from `inits`, applies `updates` at each point of `loops`, and gives one result."""

    loops: tuple[int, ...]
    inits: tuple[Expr, ...]
    updates: tuple[Expr, ...]
    result: int = 0

    def __post_init__(self) -> None:
        self.type = self.inits[self.result].type

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.inits + self.updates

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        count = len(self.inits)
        return Fold(self.loops, children[:count], children[count:], self.result)

    def carried(self, position: int = 0) -> Carried:
        return Carried(self.loops, position, self.inits[position].type)

    def combiner(self) -> tuple[str, Expr] | None:
        """`(op, term)` if the fold is `total = op(total, term)` and the term ignores the total."""
        match self.updates:
            case (Apply(name, (first, second)),) if self.carried() in (first, second):
                term = second if first is self.carried() else first
                if self.carried() not in walk(term):
                    return name, term
        return None


@dataclass(eq=False)
class Checked(Expr):
    """`value`, provided that `condition` holds."""

    condition: Expr
    value: Expr
    message: str
    location: LocationAttr

    def __post_init__(self) -> None:
        self.type = self.value.type

    def key(self) -> tuple[object, ...]:
        return self.condition, self.value, self.message, id(self.location)

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.condition, self.value

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Checked(children[0], children[1], self.message, self.location)


class Store(NamedTuple):
    tensor: SSAValue
    indices: tuple[Index, ...]
    value: Expr


Access = Read | Gather | Store


@dataclass(frozen=True)
class Formula:
    """At each point of `loops`, makes `stores`."""

    loops: tuple[int, ...]
    extents: Mapping[int, tuple[Extent, ...]]
    """Of every loop, those of folds included: each is the product of these."""
    stores: tuple[Store, ...]
    ordered: frozenset[int] = frozenset()
    """Loops whose points depend on earlier ones, so must run one by one."""
    targets: tuple[Extent, ...] = ()
    """The sizes of dimensions that are stored at computed indices. If one is 0, nothing runs."""

    @cached_property
    def roots(self) -> tuple[Expr, ...]:
        indices = (i for store in self.stores for i in store.indices if isinstance(i, Expr))
        return (*(store.value for store in self.stores), *indices)

    @cached_property
    def expressions(self) -> list[Expr]:
        return walk(*self.roots)

    @cached_property
    def folds(self) -> list[Fold]:
        return [expr for expr in self.expressions if isinstance(expr, Fold)]

    @cached_property
    def accesses(self) -> list[Access]:
        return [*self.stores, *(e for e in self.expressions if isinstance(e, Read | Gather))]

    @cached_property
    def free_loops(self) -> dict[Expr, frozenset[int]]:
        """The loops on which each expression depends."""
        free: dict[Expr, frozenset[int]] = {}
        for expr in self.expressions:
            loops = frozenset[int]().union(*(free[child] for child in expr.children))
            match expr:
                case Read():
                    loops = loops_in(expr.indices)
                case Position():
                    loops = expr.index.loops
                case Carried():
                    loops = frozenset(expr.loops)
                case Fold():
                    loops -= frozenset(expr.loops)
            free[expr] = loops
        return free

    @cached_property
    def table_loops(self) -> frozenset[int]:
        """The loops to unroll: those that index a table, and the rest of their folds."""
        tables = (self.free_loops[expr] for expr in self.expressions if isinstance(expr, Table))
        loops = frozenset[int]().union(*tables)
        return loops.union(*(fold.loops for fold in self.folds if not loops.isdisjoint(fold.loops)))

    def loops_of(self, index: Index) -> frozenset[int]:
        return index.loops if isinstance(index, Affine) else self.free_loops[index]

    def static_extent(self, loop: int) -> int | None:
        static = [factor for factor in self.extents[loop] if isinstance(factor, int)]
        return prod(static) if len(static) == len(self.extents[loop]) else None

    def with_roots(self, roots: Sequence[Expr]) -> Formula:
        new: dict[Index, Index] = dict(zip(self.roots, roots, strict=True))
        stores = (
            Store(store.tensor, tuple(new.get(index, index) for index in store.indices), value)
            for store, value in zip(self.stores, roots, strict=False)
        )
        return replace(self, stores=tuple(stores))

    def rewrite(self, rule: Callable[[Expr], Expr | None]) -> Formula:
        return self.with_roots(rewrite(self.roots, rule))

    def merged(self, outer: int, inner: int) -> Formula:
        """`inner` runs on through `outer`, which stays as a loop of one trip.

        Its index then passes the end of its dimension, which is right wherever the two
        dimensions are neighbours in memory.
        """
        loops = {loop: Affine.of_loop(loop) for loop in self.extents} | {outer: Affine()}
        extents = {**self.extents, outer: (), inner: self.extents[outer] + self.extents[inner]}
        stores = tuple(
            Store(
                tensor,
                tuple(i.substitute(loops) if isinstance(i, Affine) else i for i in at),
                value,
            )
            for tensor, at, value in self.with_roots(reindex(self.roots, loops)).stores
        )
        kept = tuple(loop for loop in self.loops if loop != outer)
        return replace(self, loops=kept, extents=extents, stores=stores)
