"""Moves expressions and tensors between the padded form and the packed one."""

from collections.abc import Hashable, Sequence
from functools import cached_property

from xdsl.builder import Builder
from xdsl.dialects import tensor
from xdsl.dialects.builtin import AnyFloat
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint

from layline.dialects.tensor_types import shape_of, tensor_type
from layline.transforms.compute.decomposition import LoopSpace
from layline.transforms.compute.expressions import (
    INDEX,
    Constant,
    Expr,
    Gather,
    Position,
    Read,
    apply,
    loops_used,
    reindex,
    substituted,
    walk,
)
from layline.transforms.compute.extents import Extent, empty, extents_of
from layline.transforms.compute.indexing import Affine, loop_indices
from layline.transforms.compute.scalar_regions import index_arithmetic
from layline.transforms.compute.structure import is_view
from layline.transforms.unpad.mask import Axes
from layline.transforms.unpad.plan import Plan
from layline.transforms.unpad.sites import Access, Site, index_expressions
from layline.transforms.unpad.tables import Tables, build_tables


class Tokens:
    """A packed tensor has the tokens first, and then the other axes that are longer than 1.

    Expressions keep their op's loop numbers, but the sequence loop comes to run over all tokens,
    and the batch loop goes.
    """

    def __init__(self, plan: Plan, first: Operation) -> None:
        """`first` is the first op to be packed."""
        self.plan, self.graph, self._first = plan, plan.graph, first
        self.packed: dict[SSAValue, SSAValue] = {}
        self._stored: dict[Hashable, SSAValue] = {}
        self._checked: set[tuple[Extent, Extent]] = set()

    @cached_property
    def tables(self) -> Tables:
        builder = Builder(InsertPoint.before(self._first))
        return build_tables(self.plan, builder, self.plan.mask.argument.location)

    def space(self, op: Operation, extents: Sequence[Extent], *pairs: Axes | None) -> LoopSpace:
        """Writes before `op`, with these loops running over tokens."""
        extents, builder = list(extents), Builder(InsertPoint.before(op))
        for loops in filter(None, pairs):
            self.check(op, extents, loops)
        for batch, sequence in filter(None, pairs):
            extents[sequence] = self.tables.tokens
            if batch is not None:
                extents[batch] = 1
        return LoopSpace(builder, extents, op.location)

    def check(self, op: Operation, extents: Sequence[Extent], loops: Axes) -> None:
        builder, mask = Builder(InsertPoint.before(op)), self.plan.mask
        for loop, wanted in zip(loops, (mask.batch, mask.length), strict=True):
            pair = (wanted if loop is None else extents[loop]), wanted
            if pair[0] != wanted and pair not in self._checked:
                self._checked.add(pair)
                mask.require_equal(builder, *pair)

    def convert(
        self, site: Site, roots: Sequence[Expr], space: LoopSpace, loops: Axes
    ) -> list[Expr]:
        """The same values, for the token that the sequence loop has reached."""
        counters = self.tables.counters(loops)
        plain: dict[Expr, Expr] = {
            Position(Affine.of_loop(loop)): new for loop, new in counters.items()
        }
        new: dict[Expr, Expr] = {}

        def index(expr: Expr) -> Expr:
            if isinstance(expr, Position) and not expr.index.loops.isdisjoint(counters):
                return substituted([index_arithmetic(expr.index)], plain)[0]
            return new.get(expr, expr)

        for old in walk(*roots):
            if not isinstance(old, Read | Gather):
                new[old] = index(old.with_children(tuple(new[child] for child in old.children)))
                continue
            indices = tuple(map(index, index_expressions(old)))
            axes = self.graph.axes_at(site, old, loops)
            if axes and old.tensor in self.packed:
                new[old] = self._own_token(old, indices, axes, loops.sequence)
            elif old.tensor in self.packed and (site.op, old) in self.plan.picks:
                new[old] = self.at_position(old, indices)
            elif isinstance(old, Read) and loops_used(old).isdisjoint(counters):
                new[old] = Read(self.padded(old.tensor, site.op), old.indices)
            else:
                place = old.location if isinstance(old, Gather) else None
                new[old] = Gather(self.padded(old.tensor, site.op), indices, place)
                if isinstance(old, Read) and not loops_used(old).isdisjoint(site.mixed):
                    new[old] = self.store(new[old], space, loops.sequence)
        return without_unit_loops([new[root] for root in roots], space.extents)

    def _own_token(self, old: Access, indices: Sequence[Expr], axes: Axes, loop: int) -> Expr:
        packed, features = self.packed[old.tensor], self.graph.features(old.tensor, axes)
        token = Affine.of_loop(loop)
        if isinstance(old, Read):
            return Read(packed, (token, *(old.indices[axis] for axis in features)))
        return Gather(packed, (Position(token), *(indices[n] for n in features)), old.location)

    def at_position(self, access: Access, indices: Sequence[Expr]) -> Expr:
        """An element of a packed tensor, by its indices in the padded one."""
        (axes,) = self.graph.axes(access.tensor)
        batch = Constant(0, INDEX) if axes.batch is None else indices[axes.batch]
        token = self.tables.token_at(batch, indices[axes.sequence])
        features = (indices[axis] for axis in self.graph.features(access.tensor, axes))
        return Gather(self.packed[access.tensor], (token, *features))

    def store(self, value: Expr, space: LoopSpace, first: int | None = None) -> Read:
        """Computes a value into a tensor, over loop `first` and the others that it uses."""
        (value,) = without_unit_loops([value], space.extents)
        loops = sorted({first, *loops_used(value)} - {None}, key=lambda n: (n != first, n))
        order = [loop for loop in loops if loop is not None]
        places = {loop: Affine.of_loop(place) for place, loop in enumerate(order)}
        key = reindex([value], places), tuple(space.extents[loop] for loop in order)
        if key not in self._stored:
            self._stored[key] = space.store(value, order).tensor
        return Read(self._stored[key], loop_indices(order))

    def rows(self, value: Expr, space: LoopSpace, loop: int) -> Read:
        """A converted value as a read of a tensor that has the tokens first."""
        if isinstance(value, Read) and value.indices and value.indices[0].loop == loop:
            return value
        return self.store(value, space, loop)

    def whole(self, value: SSAValue, axes: Axes, before: Operation) -> SSAValue:
        """The packed form of any tensor that has these axes."""
        if value in self.packed and self.graph.axes(value) == [axes]:
            return self.packed[value]
        extents = extents_of(value)
        space = self.space(before, extents, axes)
        order = [axes.sequence, *self.graph.features(value, axes)]
        if isinstance(value.owner, tensor.EmptyOp):
            sizes = [space.extents[axis] for axis in order]
            return empty(space.builder, sizes, tensor_type(value).element_type)
        identity = loop_indices(range(len(extents)))
        element: Expr = self.graph.flow.fill_value(value) or Read(value, identity)
        source = self.graph.producer(value)
        if source and source.nest and is_view(source.nest) and value not in self.graph.data:
            element = source.value_at(identity)
        (element,) = self.convert(Site(before, extents, (), ()), [element], space, axes)
        return space.store(element, order).tensor

    def padded(self, value: SSAValue, before: Operation) -> SSAValue:
        """A tensor in its own shape. If it is packed, dropped positions hold 0."""
        if value not in self.packed:
            return value
        if value not in self._stored:
            indices = loop_indices(range(len(shape_of(value))))
            (axes,) = self.graph.axes(value)
            positions = index_expressions(Read(value, indices))
            batch = Constant(0, INDEX) if axes.batch is None else positions[axes.batch]
            kept = self.tables.is_kept(batch, positions[axes.sequence])
            self._stored[value] = self.selected(value, [kept], before)
        return self._stored[value]

    def selected(self, value: SSAValue, conditions: Sequence[Expr], before: Operation) -> SSAValue:
        """The tensor in its own shape, with 0 wherever a condition fails."""
        extents = extents_of(value)
        loops = range(len(extents))
        element: Expr = Read(value, loop_indices(loops))
        if value in self.packed:
            element = self.at_position(element, index_expressions(element))
        for axes in self.graph.axes(value):
            self.check(before, extents, axes)
        zero = Constant(0.0 if isinstance(element.type, AnyFloat) else 0, element.type)
        for condition in conditions:
            element = apply("arith.select", condition, element, zero)
        space = LoopSpace(Builder(InsertPoint.before(before)), extents, before.location)
        return space.store(element, loops).tensor


def without_unit_loops(roots: Sequence[Expr], extents: Sequence[Extent]) -> list[Expr]:
    loops = [Affine() if size == 1 else Affine.of_loop(n) for n, size in enumerate(extents)]
    return list(reindex(roots, loops))


def renumbering(extents: Sequence[Extent], *first: int) -> tuple[list[Affine], list[int]]:
    """Each loop in a nest that starts with `first` and has no unit loops, and the old numbers."""
    order = [*first, *(n for n, size in enumerate(extents) if size != 1 and n not in first)]
    places = {loop: Affine.of_loop(place) for place, loop in enumerate(order)}
    return [places.get(loop, Affine()) for loop in range(len(extents))], order
