"""Makes the `nn.attention` op for an attention that has been found."""

from collections.abc import Hashable, Sequence

from xdsl.dialects.builtin import f32
from xdsl.ir import Block, Operation, Region, SSAValue

from layline.dialects import nn
from layline.dialects.diagnostics import remark
from layline.dialects.tensor_types import shape_of
from layline.transforms.compute.casts import unwidened
from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.compute.expressions import (
    Accumulator,
    Captured,
    Constant,
    Expr,
    Read,
    loops_used,
    reindex,
    substituted,
    walk,
)
from layline.transforms.compute.extents import Extent
from layline.transforms.compute.indexing import Affine, loop_indices, map_of
from layline.transforms.compute.scalar_regions import write_block
from layline.transforms.compute.structure import spans
from layline.transforms.recognize.attention import PRODUCT, Attention


class AttentionBuilder:
    def __init__(self, graph: Dataflow) -> None:
        self.graph = graph
        self._stored: dict[Hashable, SSAValue] = {}
        """Masks and biases that were made for one layer, and may serve the next."""

    def replace(self, op: Operation, attention: Attention) -> None:
        extents = attention.extents
        parts = _independent_parts(attention.score)
        reads = [
            self._as_read(expr, extents, op)
            for expr in (
                *map(unwidened, (attention.query, attention.key, attention.value)),
                *parts,
            )
        ]
        for loop in range(len(extents)):  # Each loop takes its extent from a whole dimension.
            if not any(index.loop == loop for read in reads for index in read.indices):
                place = next(n for n, read in enumerate(reads) if loop in loops_used(read))
                reads[place] = self._store(reads[place], extents, op)
        maps = [*(read.indices for read in reads), attention.result]
        new = nn.AttentionOp(
            [read.tensor for read in reads],
            [map_of(indices, len(extents)) for indices in maps],
            _score_region(attention.score, parts, op),
            op.results[0].type,
            attention.zero_masked,
        )
        new.location = op.location
        remark(op, f"recognised nn.attention, with {len(parts)} extra operands for its scores")
        self.graph.block.insert_op_before(new, op)
        self.graph.replace(op, new.results)

    def _as_read(self, expr: Expr, extents: Sequence[Extent], before: Operation) -> Read:
        if isinstance(expr, Read) and all(
            index.loop is None or spans(extents[index.loop], size)
            for index, size in zip(expr.indices, shape_of(expr.tensor), strict=True)
        ):
            return expr
        return self._store(expr, extents, before)

    def _store(self, expr: Expr, extents: Sequence[Extent], before: Operation) -> Read:
        loops = sorted(loops_used(expr))
        places = {loop: Affine.of_loop(place) for place, loop in enumerate(loops)}
        key = reindex([expr], places), tuple(extents[loop] for loop in loops)
        if key not in self._stored or self._stored[key].owner.parent is None:
            self._stored[key] = self.graph.store(expr, extents, before, before.location).tensor
        return Read(self._stored[key], loop_indices(loops))


def _independent_parts(score: Expr) -> list[Expr]:
    """The largest parts of `score` that do not need the product: its masks and biases."""
    dependent: set[Expr] = {PRODUCT}
    parts: dict[Expr, None] = {}
    for expr in walk(score):
        if not dependent.isdisjoint(expr.children):
            dependent.add(expr)
            parts.update((child, None) for child in expr.children if child not in dependent)
    return [part for part in parts if not isinstance(part, Constant | Captured)]


def _score_region(score: Expr, parts: Sequence[Expr], op: Operation) -> Region:
    arguments: dict[Expr, Expr] = {
        part: Accumulator(place, part.type) for place, part in enumerate(parts, 1)
    }
    block = Block(arg_types=[f32, *(part.type for part in parts)])
    bound = dict[Expr, SSAValue](zip([PRODUCT, *arguments.values()], block.args, strict=True))
    values = write_block(block, bound, substituted([score], arguments), (), op.location)
    terminator = nn.YieldOp(*values)
    terminator.location = op.location
    block.add_op(terminator)
    return Region(block)
