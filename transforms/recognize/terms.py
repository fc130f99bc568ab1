"""Algebra on the expressions of one nest, looking through the ops that feed it.

A read of an elementwise op stands for that op's body, and a read of a reduction for its term. They
are opened only as far as a question needs, so the answers do not depend on where ops were split.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice, permutations
from typing import NamedTuple

from xdsl.ir import Attribute, BlockArgument, OpResult

from layline.transforms.compute.casts import FLOAT_CASTS, rounds_beyond
from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.compute.expressions import (
    Apply,
    Constant,
    Expr,
    Read,
    apply,
    reindex,
    rewrite,
)
from layline.transforms.compute.extents import Extent
from layline.transforms.compute.identities import COMMUTATIVE, simplify
from layline.transforms.compute.indexing import Affine, loops_in
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.structure import (
    accumulated,
    inlined,
    long_loops,
    without_unit_dimensions,
)

_MAX_SPLITS = 6  # How deep a factor or summand is sought.
_MAX_COMPARISON_DEPTH = 24
_MAX_COPIES = 32  # Copies and casts in a row that are seen through.
_MAX_PAIRINGS = 120  # Ways to pair a reduction's loops with the nest's.

Axes = frozenset[int]
"""The loops of the nest that run along a row."""


class Part(NamedTuple):
    """A factor or a summand. An inverted one divides, or is subtracted."""

    expr: Expr
    inverted: bool = False


Split = Callable[[Part], list[Part]]


def _may_pair(nest: Nest, loop: int, extent: Extent) -> bool:
    """An argument's dynamic size may go by another name. If both loops turn out to read the same
    dimension of it, which every pattern goes on to ask, they are equally long."""
    if isinstance(extent, int) or isinstance(nest.extents[loop], int):
        return nest.extents[loop] == extent
    return nest.extents[loop] == extent or any(
        isinstance(read.tensor, BlockArgument) and Affine.of_loop(loop) in read.indices
        for read in nest.reads()
    )


class Terms:
    """Given `formats`, it does not look past a rounding to a coarser one."""

    def __init__(
        self, graph: Dataflow, extents: Sequence[Extent], formats: Sequence[Attribute] = ()
    ) -> None:
        self.graph = graph
        self.extents = extents
        self._formats = formats
        self.casts: set[Expr] = set()
        """Those that it has looked past."""
        self._opened: dict[Expr, Expr] = {}
        self._same: dict[tuple[Expr, Expr], bool] = {}

    def opened(self, expr: Expr, through: Collection[str] = FLOAT_CASTS) -> Expr:
        """The op that computes `expr`, looking past copies and the given casts."""
        for _ in range(_MAX_COPIES):
            if isinstance(expr, Apply) and expr.name in through:
                if self._formats and rounds_beyond(expr, self._formats):
                    break
                self.casts.add(expr)
                expr = expr.operands[0]
            elif isinstance(expr, Read) and (body := self._body(expr)) is not expr:
                expr = body
            else:
                break
        return expr

    def format_of(self, expr: Expr) -> Attribute:
        """Its type before any widening."""
        return self.opened(expr, ("arith.extf",)).type

    def _body(self, read: Read) -> Expr:
        if read not in self._opened:
            nest = self.graph.elementwise(read.tensor)
            if nest is None:
                self._opened[read] = self.graph.fill_value(read.tensor) or without_unit_dimensions(
                    read
                )
            else:
                (self._opened[read],) = rewrite([inlined(nest, read.indices)[0]], simplify)
        return self._opened[read]

    def number(self, expr: Expr) -> float | None:
        constant = self.opened(expr)
        return constant.value if isinstance(constant, Constant) else None

    def same(self, a: Expr, b: Expr, depth: int = _MAX_COMPARISON_DEPTH) -> bool:
        """Whether the two are known to be equal, though one may be in a wider type."""
        if a is b:
            return True
        a, b = self.opened(a, ("arith.extf",)), self.opened(b, ("arith.extf",))
        if a is b or not (isinstance(a, Apply) and isinstance(b, Apply)):
            return a is b
        if (a, b) not in self._same:
            orders = [b.operands, b.operands[::-1]][: 1 + (b.name in COMMUTATIVE)]
            self._same[a, b] = (
                depth > 0
                and a.with_children(b.operands) is b
                and any(
                    all(self.same(x, y, depth - 1) for x, y in zip(a.operands, order, strict=True))
                    for order in orders
                )
            )
        return self._same[a, b]

    def factors(self, part: Part) -> list[Part]:
        """One step of splitting a product; nothing if `part` is not one."""
        match self.opened(part.expr):
            case Apply("arith.mulf" | "arith.divf" as name, (left, right)):
                inverted = part.inverted != (name == "arith.divf")
                return [Part(left, part.inverted), Part(right, inverted)]
            case Apply("arith.negf", (operand,)):
                return [Part(Constant(-1.0, operand.type)), Part(operand, part.inverted)]
        return []

    def summands(self, part: Part) -> list[Part]:
        """One step of splitting a sum."""
        match self.opened(part.expr):
            case Apply("arith.addf" | "arith.subf" as name, (left, right)):
                inverted = part.inverted != (name == "arith.subf")
                return [Part(left, part.inverted), Part(right, inverted)]
            case Apply("math.fma", (a, b, c)):
                return [Part(apply("arith.mulf", a, b), part.inverted), Part(c, part.inverted)]
            case Apply("arith.negf", (operand,)):
                return [Part(operand, not part.inverted)]
        return []

    def picks(
        self, parts: Sequence[Part], split: Split, depth: int = _MAX_SPLITS
    ) -> Iterator[tuple[Part, list[Part]]]:
        """Each part at any depth, with the rest, which is split no further than it must be."""
        for place, part in enumerate(parts):
            others = [*parts[:place], *parts[place + 1 :]]
            yield part, others
            if depth:
                for inner, rest in self.picks(split(part), split, depth - 1):
                    yield inner, [*rest, *others]

    def reductions(
        self, expr: Expr, combiner: str, start: float, axes: Axes | None = None
    ) -> Iterator[tuple[Axes, Expr]]:
        """Each way to see `expr` as a term combined along whole loops of the nest."""
        read = self.opened(expr)
        if not isinstance(read, Read) or not isinstance(result := read.tensor, OpResult):
            return
        nest = self.graph.nest(result.op)
        if nest is None or (term := accumulated(nest, combiner, result.index)) is None:
            return
        init = self.graph.fill_value(nest.outputs[result.index].init)
        own = sorted(nest.reductions & long_loops(nest.extents))
        if init is None or init.value != start or not own:
            return
        free = (long_loops(self.extents) if axes is None else axes) - loops_in(read.indices)
        if axes is not None and not len(own) == len(free) == len(axes):
            return
        loops = nest.at(read.indices, result.index) | dict.fromkeys(nest.reductions, Affine())
        for chosen in islice(permutations(sorted(free), len(own)), _MAX_PAIRINGS):
            pairs = list(zip(own, chosen, strict=True))
            if all(_may_pair(nest, theirs, self.extents[ours]) for theirs, ours in pairs):
                loops.update((theirs, Affine.of_loop(ours)) for theirs, ours in pairs)
                yield frozenset(chosen), rewrite(reindex([term], loops), simplify)[0]

    def sums(self, expr: Expr, axes: Axes | None = None) -> Iterator[tuple[Axes, Expr]]:
        return self.reductions(expr, "arith.addf", 0.0, axes)
