"""Gives attention one loop over its keys and one over its queries, where an image had several."""

from collections import Counter
from itertools import pairwise

from xdsl.dialects.builtin import DYNAMIC_INDEX
from xdsl.ir import Block

from layline.dialects import nn
from layline.dialects.tensor_types import shape_of
from layline.transforms.compute.indexing import Affine, indices_of, map_of
from layline.transforms.simplify_shapes.emitter import Emitter
from layline.transforms.simplify_shapes.inference import Shapes
from layline.transforms.simplify_shapes.polynomials import Shape, product
from layline.transforms.simplify_shapes.reshaping import (
    Reshaper,
    has_encodings,
    is_reshape,
    type_with_shape,
)


def merge_attention_loops(block: Block, shapes: Shapes, emitter: Emitter) -> None:
    joined = {op: _joined_loops(op) for op in block.ops if isinstance(op, nn.AttentionOp)}
    if not any(joined.values()):
        return
    reshaper = Reshaper(shapes, emitter)
    for op in list(block.ops):
        if isinstance(op, nn.AttentionOp) and joined[op]:
            _rebuild(reshaper, op, joined[op])
        elif is_reshape(op):
            reshaper.replace(op, op.operands[0])
        else:
            reshaper.restore_operands(op)
    reshaper.erase_replaced()


def _joined_loops(op: nn.AttentionOp) -> set[int]:
    """The static loops over keys or queries that follow the same loop in every tensor."""
    if has_encodings(op):
        return set()
    query, key, value, *_ = (attr.data.used_dims() for attr in op.indexing_maps)
    pairs = {
        (outer, inner)
        for loops in (op.loops().keys, query - key - value)
        for outer in loops
        for inner in loops
    }
    for tensor, attr in zip((*op.operands, *op.results), op.indexing_maps, strict=True):
        indices = indices_of(attr.data)
        uses = Counter(loop for index in indices for loop in index.loops)
        along = [
            index.loop if size != DYNAMIC_INDEX and uses[index.loop or 0] == 1 else None
            for index, size in zip(indices, shape_of(tensor), strict=True)
        ]
        pairs = {pair for pair in pairs if pair in pairwise(along) or uses.keys().isdisjoint(pair)}
    return {inner for _, inner in pairs}


def _rebuild(reshaper: Reshaper, op: nn.AttentionOp, joined: set[int]) -> None:
    kept = [loop for loop in range(op.indexing_maps.data[0].data.num_dims) if loop not in joined]
    counters = {loop: Affine.of_loop(number) for number, loop in enumerate(kept)}
    maps = []
    shapes: list[Shape] = []
    for tensor, attr in zip((*op.operands, *op.results), op.indexing_maps, strict=True):
        indices, sizes = indices_of(attr.data), reshaper.shapes.of(tensor)
        starts = [axis for axis, index in enumerate(indices) if index.loop not in joined]
        shapes.append(tuple(product(sizes[a:b]) for a, b in pairwise([*starts, len(sizes)])))
        maps.append(map_of(tuple(indices[n].substitute(counters) for n in starts), len(kept)))
    for inner in op.body.block.ops:
        reshaper.restore_operands(inner, op)
    operands = [reshaper.view(x, shape, op) for x, shape in zip(op.operands, shapes, strict=False)]
    type = type_with_shape(op.results[0], shapes[-1])
    new = nn.AttentionOp(operands, maps, op.body.clone(), type, op.zero_masked is not None)
    reshaper.replace(op, reshaper.define(new, shapes[-1], op))
