"""Writes the instructions of one formula, for one choice of tiles.

Every value is a tile with one loop along the partitions. It is computed in the outermost scope
that fixes the loops on which it depends, and operands are brought on chip a block at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from math import prod
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from layline.dialects.tensor_types import shape_of
from layline.targets.trainium.program import (
    HBM,
    PSUM,
    SBUF,
    Immediate,
    Number,
    Pattern,
)
from layline.targets.trainium.rules import FREE_AXES, PARTITIONS, elementwise_opcode
from layline.targets.trainium.steps import REDUCERS, arity_of
from layline.targets.trainium.tiler.analysis import Analysis
from layline.targets.trainium.tiler.moves import F32, Mover
from layline.targets.trainium.tiler.normalize import (
    Scan,
    gather_indices,
    step_of,
    working_dtype,
)
from layline.targets.trainium.tiler.views import (
    SINGLE,
    Range,
    Scope,
    TooLargeError,
    UnsuitableError,
    View,
)
from layline.transforms.compute.expressions import (
    Apply,
    Captured,
    Constant,
    Expr,
    Gather,
    Position,
    Read,
)
from layline.transforms.compute.formulas import Checked, Fold, Index, Store
from layline.transforms.compute.indexing import Affine

FLOAT_CASTS = ("arith.extf", "arith.truncf", "arith.convertf")
_SMALL_OPERAND = 128


class _Link(NamedTuple):
    step: str
    main: Expr
    others: tuple[Expr, ...]


def _base(stored: View, indices: Sequence[Index]) -> View:
    """Where the elements lie if every computed index is 0."""
    return stored.at(
        {dim: i if isinstance(i, Affine) else Affine() for dim, i in enumerate(indices)}
    )


class Emitter(ABC):
    def __init__(
        self,
        analysis: Analysis,
        stored: Mapping[Any, View],
        mover: Mover,
        order: Sequence[int],
        depth: int | None,
        fold_room: int,
    ) -> None:
        """`order` lists every loop, as the axes of tiles do. `fold_room` limits a fold's block."""
        self.analysis, self.stored, self.mover = analysis, stored, mover
        self.order, self.depth, self.fold_room = order, depth, fold_room
        self.free, self.hoists = analysis.free, not analysis.formula.ordered
        self.wanted: dict[SSAValue, set[int | None]] = {}
        """The dimensions of each tensor that were put along the partitions; None for no one."""

    def store_all(self, scope: Scope, along: int) -> None:
        stores = self.analysis.formula.stores
        for milestone in self.analysis.milestones:
            self.value(milestone, scope, along)
        if not self.hoists:  # Every store must see the values from before any of them.
            for store in stores:
                self.value(store.value, scope, along)
        for store in stores:
            self._store(store, scope, along)

    def _store(self, store: Store, scope: Scope, along: int) -> None:
        stored, value = self.stored[store.tensor], store.value
        indices = [index for index in store.indices if isinstance(index, Affine)]
        if len(indices) < len(store.indices):
            tile = self.mover.in_sbuf(self.value(value, scope, along), scope)
            loops = self.analysis.formula.loops
            self._indirect(store.tensor, store.indices, tile, scope, loops, "store")
            return
        self._want(store.tensor, indices, along if self.hoists else SINGLE)
        result = stored.at(dict(enumerate(indices)))
        if isinstance(value, Read) and self.hoists:
            source = self.stored[value.tensor].at(dict(enumerate(value.indices)))
            is_dense = set(source.strides) | {source.along} >= {*result.strides, result.along} - {
                None
            }
            if is_dense and (source.along, result.along) != (None, None):
                self._want(value.tensor, value.indices, along)
                self.mover.move(result, source, scope)
                return
        is_own = self._is_own(value) and result.along == along
        into = result if is_own else None
        is_fresh = self._is_own(value) and isinstance(value, Apply) and self.hoists
        if result.buffer.space == HBM and is_fresh:
            loops = [loop for loop in result.loops if loop != along]
            into = self.mover.tile(scope, along, loops, working_dtype(value.type), SBUF, 1, True)
        tile = self.value(value, scope, along, into)
        if tile is not result:
            is_remote = result.buffer.space == HBM
            self.mover.move(result, self.mover.in_sbuf(tile, scope) if is_remote else tile, scope)

    def _want(self, tensor: SSAValue, indices: Sequence[Affine], along: int) -> None:
        dims = [dim for dim, index in enumerate(indices) if along in index.loops]
        is_plain = len(dims) == 1 and Affine(indices[dims[0]].terms).loop == along
        self.wanted.setdefault(tensor, set()).add(dims[0] if is_plain else None)

    def _axes(self, expr: Expr, scope: Scope, along: int) -> list[int]:
        free = self.free[expr]
        loops = scope.moving(loop for loop in self.order if loop in free and loop != along)
        if len(loops) > FREE_AXES:
            raise TooLargeError
        return loops

    def value(self, expr: Expr, scope: Scope, along: int, into: View | None = None) -> View:
        """The expression's current tile. It is written to `into` where that saves a copy."""
        if isinstance(expr, Read | Captured):
            return self._read(expr, scope, along, None, self.order)
        if self._is_shared_total(expr, along):
            return self._shared(expr, scope.outermost(self.free[expr]), along)
        if into is None and self.hoists:
            scope = scope.outermost(self.free[expr] | {along})
        if (expr, along) not in scope.known:
            scope.known[expr, along] = self._compute(expr, scope, along, into)
        return scope.known[expr, along]

    def _is_shared_total(self, expr: Expr, along: int) -> bool:
        """Whether it follows from a fold across the partitions, so is the same in all of them."""
        analysis = self.analysis
        crosses = self.hoists and along in analysis.along_rows and along not in self.free[expr]
        return crosses and expr in analysis.with_folds

    def _shared(self, expr: Expr, scope: Scope, along: int) -> View:
        if (expr, along) not in scope.known:
            copies = min(self.analysis.extents[along], self.mover.width(along))
            with scope.with_ranges({along: Range.whole(copies)}) as inner:
                scope.known[expr, along] = self._compute(expr, inner, along, None)._replace(width=0)
        return scope.known[expr, along]

    def _read(
        self,
        expr: Read | Captured,
        scope: Scope,
        along: int,
        dtype: np.dtype | None,
        order: Sequence[int],
    ) -> View:
        tensor, indices = (
            (expr.value, ()) if isinstance(expr, Captured) else (expr.tensor, expr.indices)
        )
        dtype = working_dtype(expr.type) if dtype is None else dtype
        if self.hoists:
            # A small operand, such as a bias, comes whole: DMA is slow on a few bytes at a time.
            loops, extents = self.free[expr], self.analysis.extents
            size = prod(-(-extents[n] // PARTITIONS) if n == along else extents[n] for n in loops)
            is_small = size <= _SMALL_OPERAND and len(loops) == 1
            scope = scope.outermost(() if is_small else loops, blocks_only=True)
        if (key := (expr, along, dtype)) not in scope.known:
            self._want(tensor, indices, along)
            stored = self.stored[tensor]
            view = None if stored.along is None else stored.at(dict(enumerate(indices)))
            if view is None or view.along != along or view.buffer.dtype != dtype:
                if along not in self.free[expr]:  # One copy serves every tile along it.
                    whole = {along: Range.whole(self.analysis.extents[along])}
                    context = scope.with_ranges(whole)
                else:
                    context = nullcontext(scope)
                with context as inner:
                    view = self.mover.stage(stored, indices, inner, along, dtype, order.index)
            scope.known[key] = view
        return scope.known[key]

    def _compute(self, expr: Expr, scope: Scope, along: int, into: View | None) -> View:
        mover, loops = self.mover, self._axes(expr, scope, along)
        match expr:
            case Fold():
                return self.fold(expr, scope, along)
            case Checked(condition, value, message, location):
                tile = mover.in_sbuf(self.value(condition, scope, along), scope)
                tested = tile.pattern(scope, along, self._axes(condition, scope, along))
                mover.emit(scope, "check", [], [tested], message=message, location=location)
                return self.value(value, scope, along, into if self._is_own(value) else None)
            case Apply():
                return self._apply(expr, scope, along, into)
            case Gather():
                return self._gather(expr, scope, along, into)
        result = into or mover.tile(scope, along, loops, working_dtype(expr.type))
        if into is not None:
            loops = scope.moving(into.loops)
        target = result.pattern(scope, along, loops)
        match expr:
            case Constant(number):
                mover.emit(scope, "memset", [target], [Immediate(number, result.buffer.dtype)])
            case Position(index):
                start: Number = index.constant
                for loop in index.loops:
                    start += scope.ranges[loop].start * index.coefficient(loop)
                steps = map(index.coefficient, (along, *loops))
                mover.emit(scope, "iota", [target], [], numbers=(start, *steps))
            case Scan(step, term, loop):
                if loop == along:
                    raise UnsuitableError
                if scope.ranges[loop].most < self.analysis.extents[loop]:
                    raise TooLargeError
                loops = [*(other for other in loops if other != loop), loop]
                views = result, self.value(term, scope, along)
                target, source = (view.pattern(scope, along, loops) for view in views)
                mover.emit(scope, "tensor_scan", [target], [source], steps=(step,))
            case _:
                raise AssertionError(f"{type(expr).__name__} has no instruction")
        return result

    def _gather(self, expr: Gather, scope: Scope, along: int, into: View | None) -> View:
        """The tile's axes end with those along which the table is contiguous, as DMA needs."""
        indices = gather_indices(expr, self.analysis.formula)
        strides = _base(self.stored[expr.tensor], indices).strides
        looked_up = set[int]().union(*(self.free[i] for i in indices if isinstance(i, Expr)))
        loops = self._axes(expr, scope, along)
        loops.sort(key=lambda loop: (loop not in looked_up, -abs(strides.get(loop, 0))))
        has_runs = bool(loops) and loops[-1] not in looked_up
        if into is None or (has_runs and into.strides.get(loops[-1]) != 1):
            into = self.mover.tile(scope, along, loops, working_dtype(expr.type))
        self._indirect(expr.tensor, indices, into, scope, into.loops, "load")
        return into

    def _is_own(self, expr: Expr) -> bool:
        return self.analysis.uses[expr] == 1

    def _indirect(
        self,
        tensor: SSAValue,
        indices: Sequence[Index],
        tile: View,
        scope: Scope,
        loops: Sequence[int],
        queue: str,
    ) -> None:
        """Gathers into a tile, or scatters it."""
        stored, along = self.stored[tensor], tile.along
        self.wanted.setdefault(tensor, set()).add(None)
        if stored.buffer.space != HBM or along is None:
            raise UnsuitableError
        loops = [loop for loop in scope.moving(loops) if loop != along]
        views = [tile, _base(stored, indices)][:: 1 if queue == "load" else -1]
        numbers: list[int] = []
        for dim, index in enumerate(indices):
            if isinstance(index, Expr):
                views.append(self.value(index, scope, along))
                numbers += shape_of(tensor)[dim], stored.strides[dim]
        result, *operands = (view.pattern(scope, along, loops) for view in views)
        self.mover.emit(scope, "dma_indirect", [result], operands, queue, numbers=tuple(numbers))

    def _apply(self, expr: Apply, scope: Scope, along: int, into: View | None) -> View:
        dtype, top = working_dtype(expr.type), expr
        if expr.name in FLOAT_CASTS:
            (source,) = expr.operands
            if dtype == F32:  # Engines widen their operands for free.
                is_same = self._is_own(source) and working_dtype(source.type) == F32
                return self.value(source, scope, along, into if is_same else None)
            # They also round their results for free.
            if not (self._continues(source, expr) and isinstance(source, Apply)):
                result = into or self.mover.tile(
                    scope, along, self._axes(expr, scope, along), dtype
                )
                self.mover.move(result, self.value(source, scope, along), scope)
                return result
            top = source
        links, opcode = self._chain(top, scope, along)
        first = self.value(links[0].main, scope, along)
        if opcode == "tensor_scalar" and arity_of(links[0].step) == 1:  # It may look at the bits.
            first = self.mover.in_sbuf(first, scope, working_dtype(links[0].main.type))
        loops = self._axes(expr, scope, along) if into is None else scope.moving(into.loops)
        operands: list[Pattern | Immediate] = [first.pattern(scope, along, loops)]
        in_psum = first.buffer.space == PSUM
        for other in (other for link in links for other in link.others):
            if isinstance(other, Constant):
                operands.append(Immediate(other.value, working_dtype(other.type)))
                continue
            view, is_scalar = self.value(other, scope, along), not self._axes(other, scope, along)
            view = self.mover.in_sbuf(view, scope) if in_psum or is_scalar else view
            in_psum |= view.buffer.space == PSUM
            operands.append(view.pattern(scope, along, [] if is_scalar else loops))
        result = into or self.mover.tile(scope, along, loops, dtype)
        steps = tuple(link.step for link in links)
        self.mover.emit(scope, opcode, [result.pattern(scope, along, loops)], operands, steps=steps)
        return result

    def _continues(self, inner: Expr, outer: Expr) -> bool:
        """Whether `inner` may stay inside the instruction that computes `outer`."""
        return (
            isinstance(inner, Apply)
            and self._is_own(inner)
            and inner.name not in FLOAT_CASTS
            and self.free[inner] == self.free[outer]
            and all(working_dtype(each.type) == F32 for each in (inner, *inner.operands))
        )

    def _chain(self, top: Apply, scope: Scope, along: int) -> tuple[list[_Link], str]:
        """The longest run of ops that ends in `top` and that one instruction can apply."""
        links, opcode, expr = list[_Link](), "", top
        while True:
            longer = [self._link(expr, scope, along), *links]
            scalars = [not self._axes(o, scope, along) for link in longer for o in link.others]
            if (found := elementwise_opcode([link.step for link in longer], scalars)) is None:
                return links, opcode
            links, opcode, main = longer, found, longer[0].main
            if not (isinstance(main, Apply) and self._continues(main, top)):
                return links, opcode
            if working_dtype(top.type) != F32:
                return links, opcode
            expr = main

    def _link(self, expr: Apply, scope: Scope, along: int) -> _Link:
        step, (main, *others) = step_of(expr), expr.operands

        def weight(operand: Expr) -> tuple[int, bool, bool]:
            size = scope.volume(self._axes(operand, scope, along))
            return size, not isinstance(operand, Constant), self._continues(operand, expr)

        if len(others) == 1 and weight(others[0]) > weight(main):
            return _Link(step if step in REDUCERS else f"{step}.reversed", others[0], (main,))
        return _Link(step, main, tuple(others))

    @abstractmethod
    def fold(self, fold: Fold, scope: Scope, along: int) -> View: ...
