"""Runs any structured linalg op through its indexing maps and body."""

from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation, NamedOperation
from xdsl.dialects.linalg.attrs import IteratorType
from xdsl.dialects.linalg.ops import GenericOp, IndexOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.ir.affine import AffineMap

from layline.dialects.upstream.structured import structure_maps, structure_of
from layline.transforms.evaluator.indexing import (
    Access,
    Box,
    bounded_tiles,
    grids,
    loop_extents,
    spanning,
    tiles,
)
from layline.transforms.evaluator.interpreter import Frame, evaluates
from layline.transforms.evaluator.numbers import widen
from layline.transforms.evaluator.reductions import (
    REDUCERS,
    Accumulation,
    contract,
    match_accumulation,
)
from layline.transforms.evaluator.scalars import scalar_function

Arrays = list[np.ndarray]


class LoopNest:
    """A structured op with the values of its operands."""

    def __init__(
        self,
        op: Operation,
        body: Block,
        maps: Sequence[AffineMap],
        reduction_loops: Iterable[int],
        operands: Arrays,
        frame: Frame,
    ) -> None:
        self.op = op
        self.frame = frame
        self.body = body
        *self.ops, terminator = self.body.ops
        self.yielded = terminator.operands
        self.box = [range(n) for n in loop_extents(op, maps, [x.shape for x in operands])]
        self.accesses = [Access(affine_map) for affine_map in maps]
        self.operands = operands
        self.first_output = len(operands) - len(self.yielded)
        self.writes = self.accesses[self.first_output :]
        self.inits = operands[self.first_output :]
        # Points that write the same element must run in order, whatever their iterator type.
        unwritten = (set(range(len(self.box))) - write.loops for write in self.writes)
        ordered = set(reduction_loops).union(*unwritten)
        self.ordered = tuple(loop for loop in sorted(ordered) if len(self.box[loop]) > 1)

    def run(self) -> Arrays:
        if not all(self.box):
            return self.inits
        for number, (access, array) in enumerate(zip(self.accesses, self.operands, strict=True)):
            access.check_bounds(self.op, number, array.shape, self.box)
        if not self.ordered:
            return self._run_at_once()
        accumulations = self._accumulations()
        return self._run_in_steps() if accumulations is None else self._reduce(accumulations)

    def _compute(self, box: Box, operands: Arrays, ops: Iterable[Operation]) -> None:
        """Runs `ops` of the body at every point of `box`."""
        frame = replace(self.frame, loop_indices=grids(box))
        for argument, access, array in zip(self.body.args, self.accesses, operands, strict=False):
            if argument.first_use is not None:
                frame.values[argument] = access.read(array, box)
        for op in ops:
            frame.run_op(op)

    def _run_at_once(self) -> Arrays:
        self._compute(self.box, self.operands, self.ops)
        results: Arrays = []
        for write, init, value in zip(self.writes, self.inits, self.yielded, strict=True):
            computed = self.frame.values[value]
            if (loops := write.permutation()) is not None:
                unit_loops = [loop for loop in range(len(self.box)) if loop not in loops]
                spread = np.broadcast_to(computed, write.shape(self.box))
                results.append(spread.transpose([*loops, *unit_loops]).reshape(init.shape))
            else:
                results.append(init.copy())
                write.write(results[-1], self.box, computed)
        return results

    def _run_in_steps(self) -> Arrays:
        results = [init.copy() for init in self.inits]
        operands = [*self.operands[: self.first_output], *results]
        steps = [1 if loop in self.ordered else len(r) for loop, r in enumerate(self.box)]
        for box in tiles(self.box, steps):
            self._compute(box, operands, self.ops)
            # A yielded value may be a view of a result that is about to change.
            computed = [self.frame.values[value].copy() for value in self.yielded]
            for write, result, value in zip(self.writes, results, computed, strict=True):
                write.write(result, box, value)
        return results

    def _accumulations(self) -> list[Accumulation] | None:
        accumulators = self.body.args[self.first_output :]
        if not accumulators or any(write.loops & set(self.ordered) for write in self.writes):
            return None
        pairs = zip(accumulators, self.yielded, strict=True)
        matches = [match_accumulation(self.body, *pair) for pair in pairs]
        return [match for match in matches if match] if all(matches) else None

    def _reduce(self, accumulations: Sequence[Accumulation]) -> Arrays:
        varies = self._loops_of_values()
        products = [
            product
            for product in map(Accumulation.product, accumulations)
            if product is not None
            and all(varies.get(x, frozenset()) >= set(self.ordered) for x in product.operands)
        ]
        skipped = {*products, *(accumulation.combiner for accumulation in accumulations)}
        ops = [op for op in self.ops if op not in skipped]
        temporaries = {loops for value, loops in varies.items() if value.owner not in skipped}
        values = self.frame.values
        totals = [widen(init).copy() for init in self.inits]
        for box in bounded_tiles(self.box, temporaries, range(len(self.box))):
            self._compute(box, self.operands[: self.first_output], ops)
            for accumulation, write, total in zip(accumulations, self.writes, totals, strict=True):
                name, term = accumulation.combiner.name, accumulation.term
                if isinstance(term.owner, Operation) and term.owner in products:
                    a, b = (spanning(values[x], box, self.ordered) for x in term.owner.operands)
                    part = contract(a, b, self.ordered)
                else:
                    part = REDUCERS[name](spanning(values[term], box, self.ordered), self.ordered)
                combine = scalar_function(name)
                assert combine is not None
                write.write(total, box, combine(write.read(total, box), part))
        return [t.astype(x.dtype, copy=False) for t, x in zip(totals, self.inits, strict=True)]

    def _loops_of_values(self) -> dict[SSAValue, frozenset[int]]:
        """The loops along which each value of the body varies."""
        varies: dict[SSAValue, frozenset[int]] = {
            argument: access.loops
            for argument, access in zip(self.body.args, self.accesses, strict=True)
        }
        for op in self.ops:
            own = [op.dim.value.data] if isinstance(op, IndexOp) else []
            loops = frozenset(own).union(*(varies.get(operand, ()) for operand in op.operands))
            varies.update(dict.fromkeys(op.results, loops))
        return varies


def deliver(op: Operation, outputs: Arrays, results: Arrays) -> Arrays:
    """An op on tensors returns its results; one on buffers stores them."""
    if op.results:
        return results
    for buffer, result in zip(outputs, [result.copy() for result in results], strict=True):
        buffer[...] = result
    return []


@evaluates(LinalgStructuredOperation, "linalg.broadcast", "linalg.map", "linalg.reduce")
def _structured(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    body, reductions = op.regions[0], []
    if isinstance(op, GenericOp):
        kinds = enumerate(op.iterator_types)
        reductions = [loop for loop, kind in kinds if kind.data != IteratorType.PARALLEL]
    elif isinstance(op, NamedOperation):  # xDSL implies the wrong body for some of these.
        body = structure_of(op).body
        for implied in body.walk():
            implied.location = op.location
    maps = [attribute.data for attribute in structure_maps(op)]
    scope = replace(frame, values=ChainMap({}, frame.values))
    nest = LoopNest(op, body.block, maps, reductions, operands, scope)
    return deliver(op, nest.inits, nest.run())


@evaluates("linalg.index")
def _index(op: IndexOp, operands: Arrays, frame: Frame) -> Arrays:
    return [frame.loop_indices[op.dim.value.data]]
