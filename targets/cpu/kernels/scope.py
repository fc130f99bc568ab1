"""Emits a formula's expressions at one place in a loop nest, as scalars or vectors."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from math import inf, prod
from typing import NamedTuple

from xdsl.dialects import cf, tensor
from xdsl.dialects.builtin import f32
from xdsl.ir import Operation

from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.kept_terms import Kept
from layline.targets.cpu.llvm import arithmetic, strided, vector_math
from layline.targets.cpu.llvm.builder import Index
from layline.targets.cpu.llvm.transposes import transposed
from layline.targets.cpu.llvm.types import Value, constant, lanes_of
from layline.targets.cpu.plans.access import Placed
from layline.targets.cpu.plans.loops import IDENTITIES, fold_lanes, fold_lanes_apart, lanes_for
from layline.transforms.compute import formulas
from layline.transforms.compute.expressions import (
    INDEX,
    Apply,
    Captured,
    Constant,
    Expr,
    Gather,
    Position,
    Read,
    walk,
)
from layline.transforms.compute.formulas import Access, Checked, Fold, Length, Store
from layline.transforms.compute.indexing import Affine

_UNROLLED_SIZE = 48  # Expressions: enough for a 3x3 window of multiply-adds.
_FOLD_REGISTERS = 4  # Independent running values, to hide the latency of combining.
_LARGEST_STEP = 1 << 32  # Of an index that cannot wrap round within a vector.
_SUM_BLOCK = 1024  # Terms in one running sum, whose rounding error grows with their number.


class Lanes(NamedTuple):
    """`width` consecutive trips of `loop`, of which `active` (all, if None) really exist."""

    loop: int
    width: int
    active: Index | None = None


Sweep = Callable[["Scope", list[Value]], Sequence[Value] | None]
"""Emits a loop's body, from its carried values to the next trip's."""


class Scope:
    """A value that is the same in every lane stays a scalar."""

    def __init__(
        self,
        frame: Frame,
        placed: Placed,
        counters: Mapping[int, Index] | None = None,
        lanes: Lanes | None = None,
        known: ChainMap[Expr, Value] | None = None,
    ) -> None:
        self.frame, self.b = frame, frame.b
        self.placed = placed
        self.counters = counters or {}
        self.lanes = lanes
        self.known = ChainMap() if known is None else known
        self.mask: Value | None = None

    def inside(
        self,
        counters: Mapping[int, Index],
        lanes: Lanes | None = None,
        known: Mapping[Expr, Value] | None = None,
    ) -> Scope:
        """A scope in which more loops have counters. That of `lanes` is its first lane's."""
        merged, memory = {**self.counters, **counters}, self.known.new_child(dict(known or {}))
        scope = Scope(self.frame, self.placed, merged, lanes or self.lanes, memory)
        if lanes is None:
            scope.mask = self.mask
        elif lanes.active is not None:
            scope.mask = self.b.first_lanes(lanes.active, lanes.width)
        return scope

    def hoist(self, roots: Iterable[Expr]) -> None:
        """Emits every part of the expressions whose loops all have counters here."""
        free, seen = self.placed.formula.free_loops, set[Expr]()
        stack = [(root, False) for root in roots][::-1]
        while stack:
            expr, ready = stack.pop()
            if expr in self.known:
                continue
            if ready:
                if free[expr] <= self.counters.keys():
                    self.known[expr] = self._emit(expr)
                elif isinstance(expr, Read):
                    self._hoist_divisions(expr.indices)
            elif expr not in seen:
                seen.add(expr)
                children = expr.children
                if isinstance(expr, Checked) and expr.value is not expr.condition:
                    # The check stands alone, so that it precedes the gather that it guards.
                    alone = expr.with_children((expr.condition, expr.condition))
                    free.setdefault(alone, free[expr.condition])
                    children = (alone, expr.value)
                stack += [(expr, True), *((child, False) for child in reversed(children))]

    def _hoist_divisions(self, indices: Iterable[Affine]) -> None:
        for atom, _ in (term for index in indices for term in index.terms):
            if not isinstance(atom, int) and atom.dividend.loops <= self.counters.keys():
                position = Position(Affine(((atom, 1),)))
                if not self._varies(atom.dividend) and position not in self.known:
                    self.known[position] = self._index(position, False)

    def value(self, expr: Expr) -> Value:
        self.hoist([expr])
        return self.known[expr]

    def spread(self, value: Value) -> Value:
        return self.b.splat(value, self.lanes and self.lanes.width)

    def store(self, store: Store, value: Value | None = None) -> None:
        value = self.spread(self.value(store.value) if value is None else value)
        buffer = self.frame.buffers[store.tensor]
        if self.lanes and (spaced := self._spaced(store)):
            return strided.write(self.b, *spaced, buffer.element, value, self.lanes.active)
        offset = self.offset(store)
        write = self.b.scatter if lanes_of(self.b.value(offset)) else self.b.write
        write(buffer.pointer, offset, buffer.element, value, self.mask)

    def offset(self, access: Access) -> Index:
        """A scalar where the lanes' elements are neighbours, else one offset for each lane."""
        lanes = self.lanes
        whole = lanes is not None and not self.placed.is_contiguous(access, lanes.loop, lanes.width)
        indices = [self._index(index, whole) for index in access.indices]
        return self.frame.buffers[access.tensor].offset(indices)

    def _spaced(self, access: Access) -> tuple[Value, Index] | None:
        """The first lane's address and the stride, if lanes have even gaps between them."""
        b, lanes, buffer = self.b, self.lanes, self.frame.buffers[access.tensor]
        if lanes is None or self.placed.is_contiguous(access, lanes.loop, lanes.width):
            return None
        if (steps := self.placed.even_steps(access, lanes.loop)) is None:
            return None
        first = buffer.offset([self._index(index, False) for index in access.indices])
        stride = reduce(b.add, (buffer.step(*each) for each in steps.items()))
        return b.address(buffer.pointer, first, buffer.element), stride

    def sweep(
        self,
        loop: int,
        span: tuple[Index, Index],
        width: int,
        body: Sweep,
        carried: Callable[[int], Sequence[Value]] = lambda count: (),
        finish: Callable[[list[Value]], None] = lambda results: None,
    ) -> None:
        """Runs `body` over a span (start, length) in vectors of up to `width` lanes.

        Vectors of each width start from `carried(lanes)`, and hand their results to `finish`.
        """
        b, (start, length) = self.b, span
        native = min(width, self.placed.machine.vector_bytes // 4)

        def run(first: Index, last: Index, count: int, masked: bool) -> None:
            with b.loop(first, last, count, carried(count)) as trip:
                lanes = Lanes(loop, count, b.sub(last, trip.index) if masked else None)
                trip.carried = list(
                    body(self.inside({loop: b.add(start, trip.index)}, lanes), trip.carried) or ()
                )
            finish(trip.carried)

        boundary = b.sub(length, b.urem(length, width))
        if not isinstance(length, int):
            run(0, boundary, width, False)
            run(boundary, length, native, True)
            return
        if length >= width:
            run(0, boundary, width, False)
        if rest := length % width:
            count = max(1 << (rest - 1).bit_length(), 2)
            run(boundary, length, count, count != rest)

    def reduce_lanes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        b = self.b
        while (count := lanes_of(vector) or 1) > 1:
            halves = [b.shuffle(vector, vector, range(n, n + count // 2)) for n in (0, count // 2)]
            if count == 2:
                halves = [b.extract_element(vector, b.value(lane)) for lane in (0, 1)]
            vector = combine(*halves)
        return vector

    def _varies(self, item: formulas.Index) -> bool:
        return self.lanes is not None and self.lanes.loop in self.placed.formula.loops_of(item)

    def _index(self, index: formulas.Index, every_lane: bool) -> Index:
        """The index in every lane, or else in the first."""
        b = self.b
        if isinstance(index, Position):
            index = index.index
        if isinstance(index, Affine):
            total: Index = index.constant
            for atom, coefficient in index.terms:
                if isinstance(atom, int):
                    term = self.counters[atom]
                    if every_lane and self.lanes and atom == self.lanes.loop:
                        term = b.add(b.lane_numbers(self.lanes.width), term)
                elif (term := self.known.get(Position(Affine(((atom, 1),))))) is None:
                    operands = b.unify(self._index(atom.dividend, every_lane), atom.divisor)
                    term = arithmetic.apply(b, "arith.floordivsi", operands, [INDEX] * 2, INDEX)
                    if atom.remainder:
                        term = b.sub(operands[0], b.mul(term, atom.divisor))
                total = b.add(total, b.mul(term, coefficient))
            return total
        if every_lane or not self._varies(index):
            return self.value(index)
        assert isinstance(index, Apply)  # One of the few through which a step can be traced.
        operands = [b.value(self._index(operand, False)) for operand in index.operands]
        return self._apply(index, operands)

    def _emit(self, expr: Expr) -> Value:
        match expr:
            case Constant(number):
                return constant(number, expr.type)
            case Captured(value):
                return self.frame.scalars[value]
            case Length(extent):
                return self.b.value(self.frame.extent(extent))
            case Position():
                return self.b.value(self._index(expr, True))
            case Read() | Gather():
                return self._load(expr)
            case Checked(condition, value) if value is not condition:
                return self.known[value]
            case Checked(condition, value, message, location):
                self._require(
                    self.known[condition],
                    lambda op: isinstance(op, cf.AssertOp) and op.location == location,
                    message,
                )
                return self.known[value]
            case Kept(store):
                self.store(store)
                return self.known[store.value]
            case Fold():
                return self._fold(expr)
            case Apply(
                "arith.addf",
                (Constant(1), Apply("math.exp", (power,)))
                | (Apply("math.exp", (power,)), Constant(1)),
            ) if expr.type == f32:  # As in a sigmoid.
                term = vector_math.exp_flushed(self.b, self.known[power])
                return self.b.fadd(term, 1.0, flags=["contract"])
            case Apply(name, children):
                operands = [self.known[child] for child in children]
                if name in arithmetic.DIVISIONS and not (
                    isinstance(children[1], Constant) and children[1].value
                ):
                    nonzero = self.b.compare("!=", operands[1], 0)
                    self._require(nonzero, lambda op: op.name == name, "integer division by zero")
                # LLVM would turn a scatter's select, on a mask, into a slow masked store.
                branches = name == "arith.select" and bool(self.placed.formula.ordered)
                if any(map(lanes_of, operands)) and not branches:
                    operands = [self.spread(operand) for operand in operands]
                return self._apply(expr, operands)
        raise AssertionError(f"{type(expr).__name__} is bound by its fold")

    def _apply(self, expr: Apply, operands: Sequence[Value]) -> Value:
        types = [operand.type for operand in expr.operands]
        return arithmetic.apply(
            self.b, expr.name, operands, types, expr.type, expr.predicate, expr.result
        )

    def _require(self, holds: Index, culprit: Callable[[Operation], bool], message: str) -> None:
        if holds is not True:
            wrong = self.b.xor(self.b.value(holds), 1)
            if self.mask is not None and lanes_of(wrong):
                wrong = self.b.and_(wrong, self.mask)
            self.frame.fail_if(wrong, culprit, message)

    def _load(self, access: Read | Gather) -> Value:
        b, buffer = self.b, self.frame.buffers[access.tensor]
        if isinstance(access, Gather):
            for index, size in zip(access.indices, buffer.shape, strict=True):
                self._require(
                    self._is_below(index, size),
                    lambda op: isinstance(op, tensor.ExtractOp) and op.location == access.location,
                    "tensor.extract index is out of range",
                )
        if self.lanes and (spaced := self._spaced(access)):
            return strided.read(b, *spaced, buffer.element, self.lanes.width, self.lanes.active)
        offset = self.offset(access)
        if lanes_of(b.value(offset)):
            return b.gather(buffer.pointer, offset, buffer.element, self.mask)
        if self.lanes and self.placed.is_contiguous(access, self.lanes.loop, self.lanes.width):
            return self._load_vector(access, offset, self.lanes.width)
        return b.read(buffer.pointer, offset, buffer.element)

    def _load_vector(self, access: Read | Gather, offset: Index, width: int) -> Value:
        """Where masks are slow, a partial vector is read whole if the tensor goes on that far."""
        b, buffer, mask = self.b, self.frame.buffers[access.tensor], self.mask

        def read(mask: Value | None = None) -> Value:
            return b.read(buffer.pointer, offset, buffer.element, width, mask)

        if mask is None or b.machine.has_masks or isinstance(access, Gather):
            return read(mask)
        # A constant index stays as it is, since the pointer may have been moved to its slice.
        ends = zip(access.indices, buffer.shape, strict=True)
        last = buffer.offset([b.sub(size, 1) if i.terms else i.constant for i, size in ends])
        zeros = constant(0, buffer.element, width)
        return b.choose(
            b.compare("<=", b.add(offset, width - 1), last),
            lambda: [b.select(mask, read(), zeros)],
            lambda: [read(mask)],
        )[0]

    def _is_below(self, index: Expr, size: Index) -> Index:
        """Whether an index is in range. One that moves evenly need only be so at both ends."""
        b, lanes = self.b, self.lanes
        if isinstance(index, Position) and index.index.loop is not None and isinstance(size, int):
            extent = self.placed.formula.static_extent(index.index.loop)
            if extent is not None and extent <= size:
                return True
        step = lanes and self.placed.step(index, lanes.loop)
        if not lanes or not step or abs(step) > _LARGEST_STEP:
            return b.compare("<", self.known[index], size, unsigned=True)
        count = lanes.width if lanes.active is None else b.min(lanes.active, lanes.width)
        first = b.value(self._index(index, False))
        ends = first, b.add(first, b.mul(b.sub(count, 1), step))
        inside = b.and_(*(b.compare("<", end, size, unsigned=True) for end in ends))
        return b.or_(inside, b.value(b.compare("<=", count, 0)))

    def _fold(self, fold: Fold) -> Value:
        placed, varies = self.placed, self._varies(fold)
        across = None if varies else fold_lanes(placed, fold)
        if varies and self.lanes and (apart := fold_lanes_apart(placed, fold, self.lanes.loop)):
            return self._fold_apart(fold, self.lanes, *apart)
        loops = [loop for loop in fold.loops if loop != across]
        combiner = fold.combiner()
        body = walk(*fold.updates)
        reads, body_size = [expr for expr in body if isinstance(expr, Read)], len(body)
        if reads and combiner and combiner[0] in IDENTITIES:
            loops = placed.by_distance(max(reads, key=lambda r: len(r.indices)), loops)
        inits = [self.known[init] for init in fold.inits]
        # A scalar fold inside a vector loop has no use for that loop's lanes.
        outer = self if varies else Scope(self.frame, placed, self.counters, None, self.known)

        def nest(scope: Scope, remaining: Sequence[int], totals: list[Value]) -> list[Value]:
            if not remaining:
                if across is not None:
                    return [scope._fold_across(fold, across, totals[0])]
                return scope._update(fold, totals)
            size = self.frame.size(placed.formula, remaining[0])

            def step(counter: Index, totals: list[Value]) -> list[Value]:
                inner = scope.inside({remaining[0]: counter})
                if across is not None or remaining[1:]:
                    inner.hoist(fold.updates)
                return nest(inner, remaining[1:], totals)

            sizes = [placed.formula.static_extent(loop) or inf for loop in remaining]
            if across is None and prod(sizes) * body_size <= _UNROLLED_SIZE:
                return reduce(lambda sums, counter: step(counter, sums), range(size), totals)

            def run(start: Index, length: Index, totals: list[Value]) -> list[Value]:
                with self.b.loop(start, self.b.add(start, length), 1, totals) as trip:
                    trip.carried = step(trip.index, trip.carried)
                return trip.carried

            block = int(max(1, _SUM_BLOCK // prod(sizes[1:])))
            return self._in_blocks(fold, size, block, totals, run)

        results = nest(outer, loops, [outer.spread(init) for init in inits])
        for position, result in enumerate(results):
            self.known[Fold(fold.loops, fold.inits, fold.updates, position)] = result
        return results[fold.result]

    def _in_blocks(
        self,
        fold: Fold,
        size: Index,
        block: int,
        totals: list[Value],
        run: Callable[[Index, Index, list[Value]], list[Value]],
    ) -> list[Value]:
        """Folds `size` trips with `run(start, length, totals)`. A long sum of floats adds up the
        sums of its blocks, which rounds far less."""
        b, combiner = self.b, fold.combiner()
        if not combiner or combiner[0] != "arith.addf" or (isinstance(size, int) and size <= block):
            return run(0, size, totals)
        zero = b.splat(constant(-0.0, fold.type), lanes_of(totals[0]))
        with b.loop(0, size, block, totals) as trip:
            part = run(trip.index, b.min(b.sub(size, trip.index), block), [zero])
            types = [fold.type] * 2
            trip.carried = [arithmetic.apply(b, combiner[0], trip.carried + part, types, fold.type)]
        return trip.carried

    def _update(self, fold: Fold, totals: list[Value]) -> list[Value]:
        scope = self.inside({}, known={fold.carried(n): total for n, total in enumerate(totals)})
        return [scope.spread(scope.value(update)) for update in fold.updates]

    def _fold_apart(self, fold: Fold, lanes: Lanes, loop: int, name: str, term: Expr) -> Value:
        """Each lane has a vector of running values along `loop`. A transpose joins them."""
        b, identity, width = self.b, IDENTITIES[name], lanes_for(self.placed, loop, 1)
        init = self.spread(self.known[fold.inits[0]])
        last = lanes.width if lanes.active is None else b.min(lanes.active, lanes.width)
        counters = {**self.counters, **dict.fromkeys(fold.loops, 0)}
        first = counters[lanes.loop]
        rows = [b.add(first, b.min(lane, b.sub(last, 1))) for lane in range(lanes.width)]

        def combine(left: Value, right: Value) -> Value:
            return arithmetic.apply(b, name, [left, right], [fold.type] * 2, fold.type)

        def step(scope: Scope, partials: list[Value]) -> list[Value]:
            combined: list[Value] = []
            for row, partial in zip(rows, partials, strict=True):
                own = Scope(self.frame, self.placed, scope.counters, scope.lanes)
                own.mask = scope.mask
                total = combine(partial, own.spread(own.inside({lanes.loop: row}).value(term)))
                combined.append(total if own.mask is None else b.select(own.mask, total, partial))
            return combined

        def run(start: Index, length: Index, totals: list[Value]) -> list[Value]:
            partials = [
                b.splat(b.extract_element(init, b.value(lane)), width)
                if identity is None
                else constant(identity, fold.type, width)
                for lane in range(lanes.width)
            ]
            whole = b.sub(length, b.urem(length, width))
            for begin, end, is_cut in ((0, whole, False), (whole, length, True)):
                with b.loop(begin, end, width, partials) as trip:
                    along = Lanes(loop, width, b.sub(end, trip.index) if is_cut else None)
                    scope = Scope(self.frame, self.placed, counters)
                    scope = scope.inside({loop: b.add(start, trip.index)}, along)
                    trip.carried = step(scope, trip.carried)
                partials = trip.carried
            partials += partials[-1:] * (-len(partials) % width)
            squares = (partials[n : n + width] for n in range(0, len(partials), width))
            joined = [_pairwise(combine, transposed(b, square)) for square in squares]
            total = _pairwise(lambda x, y: b.shuffle(x, y, range(2 * (lanes_of(x) or 1))), joined)
            return [combine(totals[0], b.shuffle(total, total, range(lanes.width)))]

        size = self.frame.size(self.placed.formula, loop)
        return self._in_blocks(fold, size, _SUM_BLOCK * width, [init], run)[0]

    def _fold_across(self, fold: Fold, loop: int, total: Value) -> Value:
        combiner = fold.combiner()
        assert combiner is not None
        (name, term), element, b = combiner, fold.type, self.b
        identity = IDENTITIES[name]
        start = total if identity is None else constant(identity, element)

        def combine(left: Value, right: Value) -> Value:
            return arithmetic.apply(b, name, [left, right], [element, element], element)

        def step(scope: Scope, partial: list[Value]) -> list[Value]:
            combined = combine(partial[0], scope.spread(scope.value(term)))
            return [combined if scope.mask is None else b.select(scope.mask, combined, partial[0])]

        def run(first: Index, length: Index, totals: list[Value]) -> list[Value]:
            results = list(totals)

            def finish(partial: list[Value]) -> None:
                results[0] = combine(results[0], self.reduce_lanes(partial[0], combine))

            self.sweep(loop, (first, length), width, step, lambda n: [b.splat(start, n)], finish)
            return results

        size = self.frame.size(self.placed.formula, loop)
        width = lanes_for(self.placed, loop, _FOLD_REGISTERS)
        return self._in_blocks(fold, size, _SUM_BLOCK * width, [total], run)[0]


def _pairwise(combine: Callable[[Value, Value], Value], values: list[Value]) -> Value:
    """Combines a power of two of values as a balanced tree."""
    while len(values) > 1:
        values = list(map(combine, values[::2], values[1::2], strict=True))
    return values[0]
