"""Lets attention read a broadcast mask where it lies."""

from xdsl.dialects.builtin import ArrayAttr

from layline.dialects import nn
from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.compute.decomposition import attention_reads
from layline.transforms.compute.expressions import Read
from layline.transforms.compute.indexing import map_of
from layline.transforms.compute.structure import (
    inlined,
    is_view,
    whole_loops,
    without_unit_dimensions,
)


def absorb_mask_views(graph: Dataflow) -> None:
    """A padding mask then stays one row for each sequence, instead of a square."""
    for op in graph.ops():
        if not isinstance(op, nn.AttentionOp):
            continue
        maps = list(op.indexing_maps)
        for position, read in list(enumerate(attention_reads(op)))[3:]:
            source = _source(graph, read)
            # Every loop must still have an operand that gives its extent.
            needed = {loop for index in read.indices for loop in index.loops}
            if source is not read and all(_bounded_by_products(op, loop) for loop in needed):
                maps[position] = map_of(source.indices, maps[position].data.num_dims)
                graph.set_operand(op, position, source.tensor)
        op.indexing_maps = ArrayAttr(maps)


def _source(graph: Dataflow, read: Read) -> Read:
    while True:
        read = without_unit_dimensions(read)
        nest = graph.elementwise(read.tensor)
        if nest is None or not is_view(nest):
            return read
        earlier = inlined(nest, read.indices)[0]
        if not isinstance(earlier, Read) or whole_loops(nest.reads()[0], nest.extents) is None:
            return read
        read = earlier


def _bounded_by_products(op: nn.AttentionOp, loop: int) -> bool:
    return any(index.loop == loop for read in attention_reads(op)[:3] for index in read.indices)
