"""Writes the instructions of one formula, for one choice of tiles.

Every value is a tile with one loop along the partitions. It is computed in the outermost scope
that fixes the loops on which it depends, and operands are brought on chip a block at a time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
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
    Instruction,
    Number,
    Pattern,
)
from layline.targets.trainium.rules import BANK_ELEMENTS, FREE_AXES, PARTITIONS, elementwise_opcode
from layline.targets.trainium.steps import REDUCERS, arity_of
from layline.targets.trainium.tiler.analysis import Analysis, Product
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
    fitting_steps,
)
from layline.transforms.expressions import (
    Apply,
    Captured,
    Constant,
    Expr,
    Gather,
    Position,
    Read,
)
from layline.transforms.formulas import Checked, Fold, Index, Store
from layline.transforms.indexing import Affine

_FLOAT_CASTS = ("arith.extf", "arith.truncf", "arith.convertf")
_SMALL_OPERAND = 128
_PRODUCT_ROOM = 4  # A sum on the tensor engine is spread over the partitions, so may be longer.


class _Link(NamedTuple):
    step: str
    main: Expr
    others: tuple[Expr, ...]


class Emitter:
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
        if into is None and self.hoists:
            scope = scope.outermost(self.free[expr] | {along})
        if (expr, along) not in scope.known:
            scope.known[expr, along] = self._compute(expr, scope, along, into)
        return scope.known[expr, along]

    def _read(
        self,
        expr: Read | Captured,
        scope: Scope,
        along: int,
        dtype: np.dtype | None,
        order: Sequence[int],
    ) -> View:
        tensor, indices = (expr.value, ()) if isinstance(expr, Captured) else _parts(expr)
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
                with self._whole(expr, scope) as inner:
                    return self._fold(expr, inner, along)
            case Checked(condition, value, message, location):
                tile = mover.in_sbuf(self.value(condition, scope, along), scope)
                tested = tile.pattern(scope, along, self._axes(condition, scope, along))
                mover.emit(scope, "check", [], [tested], message=message, location=location)
                return self.value(value, scope, along, into if self._is_own(value) else None)
            case Apply():
                return self._apply(expr, scope, along, into)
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
            case Gather(tensor):
                indices = gather_indices(expr, self.analysis.formula)
                self._indirect(tensor, indices, result, scope, loops, "load")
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
        base = {dim: i if isinstance(i, Affine) else Affine() for dim, i in enumerate(indices)}
        views, numbers = [tile, stored.at(base)][:: 1 if queue == "load" else -1], list[int]()
        for dim, index in enumerate(indices):
            if isinstance(index, Expr):
                views.append(self.value(index, scope, along))
                numbers += shape_of(tensor)[dim], stored.strides[dim]
        result, *operands = (view.pattern(scope, along, loops) for view in views)
        self.mover.emit(scope, "dma_indirect", [result], operands, queue, numbers=tuple(numbers))

    def _apply(self, expr: Apply, scope: Scope, along: int, into: View | None) -> View:
        dtype, top = working_dtype(expr.type), expr
        if expr.name in _FLOAT_CASTS:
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
            and inner.name not in _FLOAT_CASTS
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

    def _whole(self, fold: Fold, scope: Scope) -> AbstractContextManager[Scope]:
        """A fold may share its loops' numbers with loops around it, which may be tiled."""
        whole = {loop: Range.whole(self.analysis.extents[loop]) for loop in fold.loops}
        changed = {loop: each for loop, each in whole.items() if scope.ranges[loop] != each}
        return scope.with_ranges(changed) if changed else nullcontext(scope)

    def _fold(self, fold: Fold, scope: Scope, along: int) -> View:
        if along in fold.loops:  # No engine reduces across partitions.
            raise UnsuitableError
        if product := self.analysis.product(fold, along, self.depth):
            return self._product(fold, product, scope, along)
        if reducer := self.analysis.reducers[fold]:
            return self._reduction(fold, *reducer, scope, along)
        key = fold.loops, fold.children, along
        if (key, 0) not in scope.known:
            for position, view in enumerate(self._recurrence(fold, scope, along)):
                scope.known[key, position] = view
        return scope.known[key, fold.result]

    def _reduction(self, fold: Fold, step: str, term: Expr, scope: Scope, along: int) -> View:
        mover, kept, dtype = self.mover, self._axes(fold, scope, along), working_dtype(fold.type)
        if len(kept) == FREE_AXES:
            raise TooLargeError
        room = max(1, self.fold_room // scope.volume(kept))
        steps = fitting_steps(scope, fold.loops, room, FREE_AXES - len(kept))
        total = mover.tile(scope, along, kept, dtype)
        result = total.pattern(scope, along, kept)
        is_split = any(size < scope.ranges[loop].most for loop, size in steps.items())
        if is_split:
            (identity,) = fold.inits
            assert isinstance(identity, Constant)
            mover.emit(scope, "memset", [result], [Immediate(identity.value, dtype)])
        with scope.split(steps.items(), is_block=True) as inner:
            reduced = inner.moving(fold.loops) or [SINGLE]
            source = self.value(term, inner, along).pattern(inner, along, [*kept, *reduced])
            tile = mover.tile(inner, along, kept, dtype) if is_split else total
            part = tile.pattern(inner, along, kept)
            if step != "addf" or kept or not _adds_up(inner, source, part):
                mover.emit(inner, "tensor_reduce", [part], [source], steps=(step,))
            if is_split:
                opcode = "tensor_tensor" if kept else "tensor_scalar"
                mover.emit(inner, opcode, [result], [result, part], steps=(step,))
        return total

    def _recurrence(self, fold: Fold, scope: Scope, along: int) -> list[View]:
        """Any other fold, such as an argmax, goes one point at a time."""
        mover, kept = self.mover, self._axes(fold, scope, along)
        states = [mover.tile(scope, along, kept, working_dtype(x.type)) for x in fold.inits]
        for state, init in zip(states, fold.inits, strict=True):
            mover.move(state, self.value(init, scope, along), scope)
        room = max(1, self.fold_room // scope.volume(kept))
        blocks = fitting_steps(scope, fold.loops, room, FREE_AXES)
        with (
            scope.split(blocks.items(), is_block=True) as block,
            block.split((loop, 1) for loop in fold.loops) as point,
            point.with_ranges({n: point.ranges[n] for n in fold.loops}, is_block=False) as inner,
        ):
            for position, state in enumerate(states):
                inner.known[fold.carried(position), along] = state
            updates = [self.value(update, inner, along) for update in fold.updates]
            for position, update in enumerate(updates):
                if any(update is state for state in states):
                    updates[position] = mover.tile(inner, along, kept, update.buffer.dtype)
                    mover.move(updates[position], update, inner)
            for state, update in zip(states, updates, strict=True):
                mover.move(state, update, inner)
        return states

    def _product(self, fold: Fold, product: Product, scope: Scope, along: int) -> View:
        loops = self._axes(fold, scope, along)
        single = [loop for loop in loops if loop in self.free[product.stationary]]
        columns = [loop for loop in loops if loop not in single]
        steps = dict.fromkeys(single, 1) | fitting_steps(scope, columns, BANK_ELEMENTS, FREE_AXES)
        if all(step == scope.ranges[loop].most for loop, step in steps.items()):
            return self._multiply(fold, product, scope, along)
        result = self.mover.tile(scope, along, loops, F32)
        with scope.split(steps.items()) as inner:
            self.mover.move(result, self._multiply(fold, product, inner, along), inner)
        return result

    def _multiply(self, fold: Fold, product: Product, scope: Scope, along: int) -> View:
        """One bank of PSUM, summed over the whole fold."""
        mover, columns, depth = self.mover, self._axes(fold, scope, along), product.depth
        total = mover.tile(scope, along, columns, F32, PSUM)
        taps, width = [loop for loop in fold.loops if loop != depth], mover.width(depth)
        room = max(1, self.fold_room * _PRODUCT_ROOM // width)
        blocks = fitting_steps(scope, taps, room, FREE_AXES)
        chunks = max(1, room // prod(blocks.values()))
        with scope.split([(depth, chunks * width), *blocks.items()], is_block=True) as block:
            staged = [self._factor(factor, block, along, depth) for factor in product[:2]]
            with block.split([(depth, width), *((loop, 1) for loop in taps)]) as inner:
                stationary, moving = (
                    view or mover.in_sbuf(self.value(x, inner, depth), inner, working_dtype(x.type))
                    for view, x in zip(staged, product[:2], strict=True)
                )
                tiles = (
                    stationary.pattern(inner, depth, [along]),
                    moving.pattern(inner, depth, columns),
                )
                if tiles[0].partition != tiles[1].partition:
                    raise UnsuitableError
                earlier = inner.count - scope.count
                result = total.pattern(inner, along, columns)
                mover.emit(inner, "matmul", [result], tiles, numbers=(earlier,) if earlier else ())
        return total

    def _factor(self, expr: Expr, scope: Scope, along: int, depth: int) -> View | None:
        """A whole block of a factor, with `depth` along the partitions; None to go by chunks."""
        dtype = working_dtype(expr.type)
        order = [*(n for n in self.order if n not in self.analysis.formula.loops), *self.order]
        order = [*dict.fromkeys(n for n in order if n != along), along]
        inner = expr.children[0] if isinstance(expr, Apply) and expr.name in _FLOAT_CASTS else expr
        if isinstance(inner, Read):
            return self._read(inner, scope, depth, dtype, order)
        if expr not in self.analysis.with_folds:
            return None
        # Folds need their own loops along the free axes, so the factor is computed and then turned.
        scope = scope.outermost(self.free[expr])
        if (key := (expr, depth, dtype)) not in scope.known:
            loops = [loop for loop in order if loop in self.free[expr] and loop != depth]
            rows = max(
                (loop for loop in scope.moving(loops) if loop not in self.analysis.along_rows),
                key=lambda n: (n == along, scope.ranges[n].most),
                default=SINGLE,
            )
            turned = scope.known[key] = self.mover.tile(scope, depth, loops, dtype)
            with scope.split([(rows, self.mover.width(rows))]) as chunk:
                self.mover.move(turned, self.value(expr, chunk, rows), chunk)
        return scope.known[key]


def _parts(read: Read) -> tuple[SSAValue, Sequence[Affine]]:
    return read.tensor, read.indices


def _adds_up(scope: Scope, source: Pattern, total: Pattern) -> bool:
    """Has the activation that just wrote `source` sum it as well, if there is one."""
    last = scope.body[-1] if scope.body else None
    if isinstance(last, Instruction) and last.opcode == "activation" and last.results == (source,):
        last.opcode, last.results = "activation_reduce", (source, total)
        return True
    return False
