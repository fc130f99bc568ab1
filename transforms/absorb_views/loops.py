"""Splits the loops of one generic, and the dimensions that they index."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from xdsl.ir import SSAValue

from layline.transforms.compute.expressions import (
    INDEX,
    Accumulator,
    Captured,
    Constant,
    Expr,
    Gather,
    Position,
    Read,
    apply,
    walk,
)
from layline.transforms.compute.indexing import Affine, Indices, loop_indices
from layline.transforms.compute.nests import Nest, Output
from layline.transforms.simplify_shapes.emitter import Emitter
from layline.transforms.simplify_shapes.inference import Shapes
from layline.transforms.simplify_shapes.polynomials import Shape, Size

View = Callable[[SSAValue, Shape], SSAValue]

_NO_WRAP = 1 << 48
"""Longer than any dimension."""


class Access(NamedTuple):
    """For each dimension of a tensor, the loop that runs along exactly that dimension."""

    tensor: SSAValue
    loops: tuple[int | None, ...]


class Loops:
    """A nest, and which of its loops can be split together with which dimensions."""

    def __init__(self, nest: Nest, sizes: Shape, shapes: Shapes) -> None:
        self.nest = nest
        self.sizes = sizes
        self._shapes = shapes
        self.exprs = walk(*nest.roots)
        self.whole: set[int] = set()
        """The loops of windows, and dynamic loops that have an offset or a stride."""
        accesses = [expr.indices for expr in self.exprs if isinstance(expr, Read)]
        for indices in accesses + [output.indices for output in nest.outputs]:
            for index in indices:
                if index.loop is None and index.terms:
                    used = [loop for loop in index.loops if sizes[loop] != 1]
                    self.whole.update(
                        n for n in used if len(used) > 1 or not isinstance(sizes[n], int)
                    )

    def inputs(self) -> Iterator[Access]:
        for expr in self.exprs:
            if isinstance(expr, Read):
                yield self.access(expr.tensor, expr.indices)
            elif isinstance(expr, Gather):
                yield self.gather_access(expr)

    def access(self, tensor: SSAValue, indices: Sequence[Affine | None]) -> Access:
        sizes = zip(indices, self._shapes.of(tensor), strict=True)
        return Access(tensor, tuple(self._loop_along(index, size) for index, size in sizes))

    def gather_access(self, gather: Gather) -> Access:
        indices = [index.index if isinstance(index, Position) else None for index in gather.indices]
        return self.access(gather.tensor, indices)

    def _loop_along(self, index: Affine | None, size: Size) -> int | None:
        if index is None:
            return None
        loop = index.loop
        if loop is None and index.terms:
            loop = index.substitute(
                [Affine() if n == 1 else Affine.of_loop(k) for k, n in enumerate(self.sizes)]
            ).loop
        return loop if loop is not None and self.sizes[loop] == size else None

    def split(self, factors: Sequence[Shape], view: View, emitter: Emitter) -> tuple[Nest, Shape]:
        """The nest with one loop for each factor, and those loops' sizes.

        `view` supplies each input in its new shape. The inits are left for the caller.
        """
        return _Split(self, factors, self._shapes, emitter).apply(view)


class _Split:
    def __init__(
        self, loops: Loops, factors: Sequence[Shape], shapes: Shapes, emitter: Emitter
    ) -> None:
        self._loops = loops
        self._factors = factors
        self._shapes = shapes
        self._emitter = emitter
        self._counters: list[Indices] = []
        count = 0
        for parts in factors:
            self._counters.append(loop_indices(range(count, count + len(parts))))
            count += len(parts)

    def apply(self, view: View) -> tuple[Nest, Shape]:
        nest = self._loops.nest
        new: dict[Expr, Expr] = {}
        for old in self._loops.exprs:
            if isinstance(old, Read):
                shape, indices = self._accessed(old.tensor, old.indices)
                new[old] = Read(view(old.tensor, shape), indices)
            elif isinstance(old, Gather):
                new[old] = self._gather(old, [new[index] for index in old.indices], view)
            elif isinstance(old, Position):
                assert old.index.loop is not None
                new[old] = self._position(old.index.loop)
            else:
                children = tuple(new[child] for child in old.children)
                new[old] = old if children == old.children else old.with_children(children)
        outputs: list[Output] = []
        for output in nest.outputs:
            shape, indices = self._accessed(output.init, output.indices)
            outputs.append(Output(view(output.init, shape), indices, new[output.value]))
        checks = tuple(check._replace(condition=new[check.condition]) for check in nest.checks)
        reductions = frozenset(
            counter.loop
            for loop in nest.reductions
            for counter in self._counters[loop]
            if counter.loop is not None
        )
        sizes = tuple(size for parts in self._factors for size in parts)
        return Nest((), reductions, tuple(outputs), checks, nest.location), sizes

    def _accessed(self, tensor: SSAValue, indices: Indices) -> tuple[Shape, Indices]:
        shape: list[Size] = []
        new: list[Affine] = []
        along = self._loops.access(tensor, indices).loops
        for index, size, loop in zip(indices, self._shapes.of(tensor), along, strict=True):
            if loop is None and index.loop is not None and len(self._factors[index.loop]) > 1:
                loop = index.loop  # The sizes are equal, though only a run-time check shows it.
            if loop is not None:
                shape += self._factors[loop]
                new += self._counters[loop]
            elif size != 1:
                shape.append(size)
                new.append(self._part_of(size, index))
        return tuple(shape), tuple(new)

    def _part_of(self, size: Size, index: Affine) -> Affine:
        """A window that loses its unit loops must not become a counter that spans `size`."""
        new = index.substitute({n: self._flat(n) for n in index.loops})
        if new.loop is None or index.loop is not None:
            return new
        extent = [part for parts in self._factors for part in parts][new.loop]
        return new % max(1, next(n for n in (extent, size, _NO_WRAP) if isinstance(n, int)))

    def _gather(self, gather: Gather, indices: Sequence[Expr], view: View) -> Gather:
        shape: list[Size] = []
        new: list[Expr] = []
        along = self._loops.gather_access(gather).loops
        for index, size, loop in zip(indices, self._shapes.of(gather.tensor), along, strict=True):
            if loop is not None:
                shape += self._factors[loop]
                new += map(Position, self._counters[loop])
            elif size != 1 or index is not Constant(0, INDEX):
                shape.append(size)
                new.append(index)
        return Gather(view(gather.tensor, tuple(shape)), tuple(new), gather.location)

    def _flat(self, loop: int) -> Affine:
        """The old counter. Only its outermost factor may be dynamic."""
        flat = Affine()
        for counter, size in zip(self._counters[loop], self._factors[loop], strict=True):
            flat = flat * size + counter if isinstance(size, int) else counter
        return flat

    def _position(self, loop: int) -> Expr:
        factors, counters = self._factors[loop], self._counters[loop]
        if not factors:
            return Constant(0, INDEX)
        if all(isinstance(size, int) for size in factors[1:]):
            return Position(self._flat(loop))
        flat: Expr = Position(counters[0])
        for counter, size in zip(counters[1:], factors[1:], strict=True):
            scale = (
                Constant(size, INDEX)
                if isinstance(size, int)
                else Captured(self._emitter.value(size))
            )
            flat = apply("arith.addi", apply("arith.muli", flat, scale), Position(counter))
        return flat


def keep_outputs(nest: Nest, needed: Sequence[bool]) -> tuple[Nest, list[int]]:
    """Drops the outputs that are not needed, even by other outputs. Also lists those that stay."""
    kept = {number for number, is_needed in enumerate(needed) if is_needed} or {0}
    conditions = [check.condition for check in nest.checks]
    while len(kept) < len(needed):
        exprs = walk(*conditions, *(nest.outputs[number].value for number in kept))
        read = {expr.output for expr in exprs if isinstance(expr, Accumulator)}
        if read <= kept:
            order = sorted(kept)
            smaller = replace(nest, outputs=tuple(nest.outputs[number] for number in order))
            return smaller.rewrite(
                lambda expr, order=order: (
                    Accumulator(order.index(expr.output), expr.type)
                    if isinstance(expr, Accumulator)
                    else None
                )
            ), order
        kept |= read
    return nest, list(range(len(needed)))
