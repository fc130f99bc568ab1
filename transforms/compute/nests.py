"""A `linalg.generic` as an immutable value, which is easier to match and compose than a region."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from xdsl.builder import Builder
from xdsl.dialects.builtin import ArrayAttr, LocationAttr, i1
from xdsl.dialects.linalg.attrs import IteratorType, IteratorTypeAttr
from xdsl.dialects.linalg.ops import GenericOp, YieldOp
from xdsl.ir import Block, Operation, Region, SSAValue

from layline.dialects.tensor_types import is_tensor, shape_of, tensor_type
from layline.dialects.upstream.definitions import segment_sizes
from layline.transforms.compute.expressions import (
    Accumulator,
    Expr,
    Gather,
    Read,
    reindex,
    rewrite,
    walk,
)
from layline.transforms.compute.extents import Extent, empty, extent_of
from layline.transforms.compute.indexing import (
    Affine,
    Indices,
    indices_of,
    loop_indices,
    map_of,
    plain_loops,
)
from layline.transforms.compute.scalar_regions import (
    Check,
    OpaqueOpError,
    read_block,
    scalar_expr,
    write_block,
)

_PARALLEL, _REDUCTION = IteratorTypeAttr.parallel(), IteratorTypeAttr.reduction()


def reduces(op: GenericOp) -> bool:
    return any(kind.data != IteratorType.PARALLEL for kind in op.iterator_types)


class Output(NamedTuple):
    """At every point of the loops, `result[indices] = value`. The result starts as `init`."""

    init: SSAValue
    indices: Indices
    value: Expr


@dataclass(frozen=True)
class Nest:
    """Loops are numbered by their place in `extents`. The inputs are whatever is read."""

    extents: tuple[Extent, ...]
    reductions: frozenset[int]
    outputs: tuple[Output, ...]
    checks: tuple[Check, ...]
    location: LocationAttr

    @staticmethod
    def of(op: Operation | Block) -> Nest | None:
        """None unless `op` is a generic on tensors with a body that expressions can state."""
        if not isinstance(op, GenericOp) or not op.results:
            return None
        try:
            return Nest.read(op)
        except OpaqueOpError, ValueError:
            return None

    @staticmethod
    def read(op: GenericOp) -> Nest:
        """Like `of`, but raises OpaqueOpError to name the op in the way."""
        operands = tuple(op.operands)
        maps = [indices_of(attr.data) for attr in op.indexing_maps.data]
        input_count = len(operands) - len(op.results)
        arguments = [
            Read(operand, indices) if is_tensor(operand) else scalar_expr(operand)
            for operand, indices in zip(operands[:input_count], maps, strict=False)
        ]
        arguments += [
            Accumulator(position, argument.type)
            for position, argument in enumerate(op.body.block.args[input_count:])
        ]
        values, checks = read_block(op.body.block, arguments)
        iterators = op.iterator_types.data
        extents: dict[int, Extent] = {}
        # Outputs first: their sizes are the ones that shape simplification makes canonical.
        for position in (*range(input_count, len(operands)), *range(input_count)):
            shape = shape_of(operands[position]) if maps[position] else ()
            for axis, (index, size) in enumerate(zip(maps[position], shape, strict=True)):
                loop = index.loop
                if loop is None or isinstance(extents.get(loop), int):
                    continue
                if size >= 0:
                    extents[loop] = size
                elif loop not in extents:
                    extents[loop] = extent_of(operands[position], axis)
        return Nest(
            tuple(extents[loop] for loop in range(len(iterators))),
            frozenset(n for n, kind in enumerate(iterators) if kind.data != IteratorType.PARALLEL),
            tuple(map(Output, operands[input_count:], maps[input_count:], values, strict=True)),
            tuple(checks),
            op.location,
        )

    @staticmethod
    def elementwise(
        builder: Builder, extents: Sequence[Extent], value: Expr, location: LocationAttr
    ) -> Nest:
        """`result[d0, d1, ...] = value`, on a new `tensor.empty`."""
        identity = loop_indices(range(len(extents)))
        output = Output(empty(builder, extents, value.type), identity, value)
        return Nest(tuple(extents), frozenset(), (output,), (), location)

    def build(self, builder: Builder) -> GenericOp:
        """Inserts the generic."""
        reads = self.reads()
        inputs = [read.tensor for read in reads]
        maps = [self._legal(read.tensor, read.indices) for read in reads]
        output_maps = [self._legal(output.init, output.indices) for output in self.outputs]
        # linalg takes each loop's extent from an operand that the loop indexes directly.
        bounded = {index.loop for indices in maps + output_maps for index in indices}
        if unbounded := [loop for loop in range(len(self.extents)) if loop not in bounded]:
            inputs.append(empty(builder, [self.extents[loop] for loop in unbounded], i1))
            maps.append(loop_indices(unbounded))
        inits = [output.init for output in self.outputs]
        block = Block(arg_types=[tensor_type(operand).element_type for operand in inputs + inits])
        bound: dict[Expr, SSAValue] = dict(zip(reads, block.args, strict=False))
        for position, argument in enumerate(block.args[len(inputs) :]):
            bound[Accumulator(position, argument.type)] = argument
        values = [output.value for output in self.outputs]
        yielded = write_block(block, bound, values, self.checks, self.location)
        terminator = YieldOp.create(operands=yielded)
        block.add_op(terminator)
        loop_count = len(self.extents)
        kinds = [_REDUCTION if loop in self.reductions else _PARALLEL for loop in range(loop_count)]
        properties = {
            "indexing_maps": ArrayAttr([map_of(each, loop_count) for each in maps + output_maps]),
            "iterator_types": ArrayAttr(kinds),
            **segment_sizes(inputs, inits),
        }
        # The constructors check their arguments, which takes longer than all the rest.
        op = GenericOp.create(
            operands=inputs + inits,
            result_types=[init.type for init in inits],
            properties=properties,
            regions=[Region(block)],
        )
        op.location = terminator.location = self.location
        return builder.insert(op)

    def _legal(self, tensor: SSAValue, indices: Indices) -> Indices:
        """linalg takes a plain counter to span its dimension, so a prefix is `d mod extent`."""
        legal = list(indices)
        for axis, size in enumerate(shape_of(tensor)):
            loop = indices[axis].loop
            if loop is not None and isinstance(extent := self.extents[loop], int) and extent < size:
                legal[axis] %= extent or size
        return tuple(legal)

    @property
    def roots(self) -> tuple[Expr, ...]:
        """The outputs' values, then the checks' conditions."""
        return tuple([out.value for out in self.outputs] + [c.condition for c in self.checks])

    def with_roots(self, roots: Sequence[Expr]) -> Nest:
        if tuple(roots) == self.roots:
            return self
        values, conditions = roots[: len(self.outputs)], roots[len(self.outputs) :]
        return replace(
            self,
            outputs=tuple(o._replace(value=v) for o, v in zip(self.outputs, values, strict=True)),
            checks=tuple(
                check._replace(condition=condition)
                for check, condition in zip(self.checks, conditions, strict=True)
            ),
        )

    def rewrite(self, rule: Callable[[Expr], Expr | None]) -> Nest:
        return self.with_roots(rewrite(self.roots, rule))

    def reindex(
        self,
        loops: Sequence[Affine] | Mapping[int, Affine],
        extents: Sequence[Extent],
        reductions: frozenset[int] = frozenset(),
    ) -> Nest:
        """The nest over new loops, in terms of which each old loop `n` is `loops[n]`."""
        moved = self.with_roots(reindex(self.roots, loops))
        outputs = tuple(
            output._replace(indices=tuple(index.substitute(loops) for index in output.indices))
            for output in moved.outputs
        )
        return Nest(tuple(extents), reductions, outputs, moved.checks, self.location)

    def reads(self) -> list[Read]:
        return [expr for expr in walk(*self.roots) if isinstance(expr, Read)]

    def gathers(self) -> list[Gather]:
        return [expr for expr in walk(*self.roots) if isinstance(expr, Gather)]

    def reads_init(self, output: int = 0) -> bool:
        return any(
            isinstance(expr, Accumulator) and expr.output == output for expr in walk(*self.roots)
        )

    def covers(self, output: int = 0) -> bool:
        """Whether the output's indices are a permutation of the parallel loops.

        An index of 0 into a unit dimension does not count against that.
        """
        init, indices, _ = self.outputs[output]
        shape = shape_of(init)
        loops = plain_loops(i for i, n in zip(indices, shape, strict=True) if i.terms or n != 1)
        parallel = {
            loop
            for loop, extent in enumerate(self.extents)
            if loop not in self.reductions and extent != 1
        }
        return loops is not None and {n for n in loops if self.extents[n] != 1} == parallel

    @property
    def is_elementwise(self) -> bool:
        """One result, every element of which is computed once, whatever the init held."""
        return (
            not self.reductions
            and len(self.outputs) == 1
            and self.covers()
            and not self.reads_init()
        )

    def at(self, indices: Indices, output: int = 0) -> dict[int, Affine]:
        """The parallel loops' counters when `result[indices]` is written. Needs `covers`."""
        loops = {loop: Affine() for loop in range(len(self.extents)) if loop not in self.reductions}
        for own, index in zip(self.outputs[output].indices, indices, strict=True):
            if own.loop is not None:
                loops[own.loop] = index
        return loops
