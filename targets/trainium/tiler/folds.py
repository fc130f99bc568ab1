"""Writes folds: products on the tensor engine, reductions, and recurrences."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod

from layline.targets.trainium.program import (
    PSUM,
    Immediate,
    Instruction,
    Pattern,
)
from layline.targets.trainium.rules import BANK_ELEMENTS, FREE_AXES
from layline.targets.trainium.tiler.analysis import Product
from layline.targets.trainium.tiler.emitter import FLOAT_CASTS, Emitter
from layline.targets.trainium.tiler.moves import F32
from layline.targets.trainium.tiler.normalize import (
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
from layline.transforms.compute.expressions import (
    Apply,
    Constant,
    Expr,
    Read,
)
from layline.transforms.compute.formulas import Fold

_PRODUCT_ROOM = 4  # A sum on the tensor engine is spread over the partitions, so may be longer.
_SHORT_ROW = 64  # An instruction on a row this short mostly waits for the one before it.


class FoldEmitter(Emitter):
    def _whole(self, fold: Fold, scope: Scope) -> AbstractContextManager[Scope]:
        """A fold may share its loops' numbers with loops around it, which may be tiled."""
        whole = {loop: Range.whole(self.analysis.extents[loop]) for loop in fold.loops}
        changed = {loop: each for loop, each in whole.items() if scope.ranges[loop] != each}
        return scope.with_ranges(changed) if changed else nullcontext(scope)

    def fold(self, fold: Fold, scope: Scope, along: int) -> View:
        if along in fold.loops:
            return self._sum_across(fold, scope, along)
        with self._whole(fold, scope) as inner:
            return self._fold(fold, inner, along)

    def _sum_across(self, fold: Fold, scope: Scope, along: int) -> View:
        """No engine reduces across partitions, but a product with ones gives each their sum."""
        step, term = self.analysis.reducers[fold] or ("", fold)
        is_sum = step == "addf" and working_dtype(fold.type) == F32
        if not is_sum or not self._is_shared_total(fold, along):
            raise UnsuitableError
        mover, kept = self.mover, self._axes(fold, scope, along)
        others = [loop for loop in fold.loops if loop != along]
        if scope.volume(kept) > BANK_ELEMENTS or len(kept) == FREE_AXES:
            raise TooLargeError
        result = mover.tile(scope, along, kept, F32, PSUM)
        total = result.pattern(scope, along, kept)
        ones = mover.tile(scope, along, [], F32, depth=1).pattern(scope, along, [])
        mover.emit(scope, "memset", [ones], [Immediate(1.0, F32)])
        with self._whole(fold, scope) as whole:
            room = max(1, self.fold_room // scope.volume(kept))
            steps = fitting_steps(whole, others, room, FREE_AXES - len(kept))
            with whole.split([(along, mover.width(along)), *steps.items()], is_block=True) as inner:
                terms = self.value(term, inner, along)
                if reduced := inner.moving(others):
                    source = terms.pattern(inner, along, [*kept, *reduced])
                    terms = mover.tile(inner, along, kept, F32)
                    self._reduce(step, terms.pattern(inner, along, kept), source, inner)
                moving = mover.in_sbuf(terms, inner, F32).pattern(inner, along, kept)
                stationary = ones._replace(axes=(moving.axes[0], ones.axes[0]))
                self._accumulate(total, stationary, moving, inner, scope)
        return result

    def _reduce(self, step: str, result: Pattern, source: Pattern, scope: Scope) -> None:
        if step != "addf" or len(result.axes) > 1 or not _adds_up(scope, source, result):
            self.mover.emit(scope, "tensor_reduce", [result], [source], steps=(step,))

    def _accumulate(
        self, total: Pattern, stationary: Pattern, moving: Pattern, scope: Scope, start: Scope
    ) -> None:
        """The first product since the loops inside `start` were opened overwrites the total."""
        if stationary.partition != moving.partition:
            raise UnsuitableError
        numbers = (earlier,) if (earlier := scope.count - start.count) else ()
        self.mover.emit(scope, "matmul", [total], (stationary, moving), numbers=numbers)

    def _fold(self, fold: Fold, scope: Scope, along: int) -> View:
        if product := self.analysis.product(fold, along, self.depth):
            return self._product(fold, product, scope, along)
        if factors := self._rows_and_scales(fold, scope, along):
            return self._scaled_sum(fold, factors, scope, along)
        if reducer := self.analysis.reducers[fold]:
            return self._reduction(fold, *reducer, scope, along)
        key = fold.loops, fold.children, along
        if (key, 0) not in scope.known:
            for position, view in enumerate(self._recurrence(fold, scope, along)):
                scope.known[key, position] = view
        return scope.known[key, fold.result]

    def _rows_and_scales(self, fold: Fold, scope: Scope, along: int) -> list[Expr] | None:
        """The factors of a sum whose terms each scale a row by one number for each partition."""
        factors, kept = self.analysis.factors.get(fold), self._axes(fold, scope, along)
        if not factors or working_dtype(fold.type) != F32 or not self.hoists:
            return None
        rows, scales = sorted(factors, key=lambda each: self.free[each].isdisjoint(kept))
        is_plain = self.analysis.with_folds.isdisjoint(factors)
        is_suited = is_plain and _SHORT_ROW < scope.volume(kept) <= BANK_ELEMENTS
        return [rows, scales] if is_suited and self.free[scales].isdisjoint(kept) else None

    def _scaled_sum(self, fold: Fold, factors: Sequence[Expr], scope: Scope, along: int) -> View:
        """As in a depthwise convolution. With the total in PSUM, a term takes the vector engine
        one pass, where multiplying in SBUF and then reducing takes three."""
        mover, kept = self.mover, self._axes(fold, scope, along)
        total = mover.tile(scope, along, kept, F32, PSUM)
        mover.move(total, self.value(fold.inits[0], scope, along), scope)
        room = max(1, self.fold_room * _PRODUCT_ROOM // scope.volume(kept))
        blocks = fitting_steps(scope, fold.loops, room, FREE_AXES)
        with scope.split(blocks.items(), is_block=True) as block:
            staged = [self._factor(factor, block, along, along) for factor in factors]
            with block.split((loop, 1) for loop in fold.loops) as point:
                rows, scales = (
                    view or self.value(factor, point, along)
                    for view, factor in zip(staged, factors, strict=True)
                )
                running = total.pattern(point, along, kept)
                terms = rows.pattern(point, along, kept), scales.pattern(point, along, [])
                steps = ("mulf", "addf")
                mover.emit(point, "scalar_tensor_tensor", [running], (*terms, running), steps=steps)
        return total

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
            self._reduce(step, part, source, inner)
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
                self._accumulate(total.pattern(inner, along, columns), *tiles, inner, scope)
        return total

    def _factor(self, expr: Expr, scope: Scope, along: int, depth: int) -> View | None:
        """A whole block of a factor, with `depth` along the partitions; None to go by chunks."""
        dtype = working_dtype(expr.type)
        order = [*(n for n in self.order if n not in self.analysis.formula.loops), *self.order]
        order = [*dict.fromkeys(n for n in order if n != along), along]
        inner = expr.children[0] if isinstance(expr, Apply) and expr.name in FLOAT_CASTS else expr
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


def _adds_up(scope: Scope, source: Pattern, total: Pattern) -> bool:
    """Has the activation that just wrote `source` sum it as well, if there is one."""
    last = scope.body[-1] if scope.body else None
    if isinstance(last, Instruction) and last.opcode == "activation" and last.results == (source,):
        last.opcode, last.results = "activation_reduce", (source, total)
        return True
    return False
