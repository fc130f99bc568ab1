"""Pushes an elementwise op into the pieces of a concatenation that it reads.

Rotary embeddings are `x * cos + concat(-x[half:], x[:half]) * sin`. Pushed, each half is one
kernel that writes its part of the result, and the concatenation is never stored.
"""

from dataclasses import replace
from itertools import combinations
from math import prod

from xdsl.dialects import tensor
from xdsl.ir import Operation, OpResult, SSAValue

from layline.dialects.diagnostics import remark
from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.compute.expressions import Read
from layline.transforms.compute.extents import extents_of
from layline.transforms.compute.indexing import Affine, Indices, loops_in
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.structure import (
    can_be_sliced,
    is_permutation,
    long_loops,
    without_wraps,
)
from layline.transforms.fuse.groups import possible_anchors
from layline.transforms.fuse.producers import MAX_BODY_SIZE, accesses, body_size

_MAX_PIECES = 16

_Box = list[range]
"""The indices written along each dimension. A whole dynamic dimension counts as one index."""


def push_into_concatenations(graph: Dataflow) -> None:
    for op in graph.ops():
        if (nest := _pointwise(graph, op)) is None:
            continue
        for source, (use, *others) in accesses(nest).items():
            if others or not isinstance(use, Read) or source is nest.outputs[0].init:
                continue
            pieces = _pieces(graph, source, op)
            if (
                pieces
                and is_permutation(use, nest.extents)
                and body_size(nest) + max(map(body_size, pieces.values())) <= MAX_BODY_SIZE
                and can_be_sliced(nest)
                and not possible_anchors(graph, op)
            ):
                _push(graph, op, nest, use, pieces)
                break


def _pointwise(graph: Dataflow, op: Operation) -> Nest | None:
    """A nest that writes one box of one tensor, each element once."""
    nest = graph.nest(op)
    if nest is None or nest.reductions or len(nest.outputs) != 1 or nest.reads_init():
        return None
    return nest if _box(nest) is not None else None


def _written(nest: Nest) -> Indices:
    return without_wraps(nest.outputs[0].init, nest.outputs[0].indices, nest.extents)


def _box(nest: Nest) -> _Box | None:
    init, indices = nest.outputs[0].init, _written(nest)
    box: _Box = []
    for index, size in zip(indices, extents_of(init), strict=True):
        loop = (index + -index.constant).loop
        if index.terms and loop is None:
            return None
        length = 1 if loop is None else nest.extents[loop]
        if isinstance(length, int) and isinstance(size, int):
            box.append(range(index.constant, index.constant + length))
        elif length == size and not index.constant:
            box.append(range(1))
        else:
            return None
    loops = loops_in(indices)
    once = sum(bool(index.terms) for index in indices) == len(loops)
    return box if once and loops >= long_loops(nest.extents) else None


def _pieces(graph: Dataflow, value: SSAValue, user: Operation) -> dict[Operation, Nest]:
    """The partial writes, last first, that tile `value` and serve only `user`."""
    pieces: dict[Operation, Nest] = {}
    while not isinstance(value.owner, tensor.EmptyOp):
        if not isinstance(value, OpResult) or len(pieces) == _MAX_PIECES:
            return {}
        nest = graph.nest(value.op)
        if nest is None or nest.covers() or not _pointwise(graph, value.op):
            return {}
        if not graph.used_only_by(value, (user,)) or nest.outputs[0].init in accesses(nest):
            return {}
        pieces[value.op] = nest
        user, value = value.op, nest.outputs[0].init
    boxes = [_box(nest) or [] for nest in pieces.values()]
    overlap = any(
        all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in zip(*pair, strict=True))
        for pair in combinations(boxes, 2)
    )
    volume = prod(size for size in extents_of(value) if isinstance(size, int))
    tiles = not overlap and sum(prod(map(len, box)) for box in boxes) == volume
    return pieces if tiles else {}


def _push(
    graph: Dataflow, op: Operation, nest: Nest, read: Read, pieces: dict[Operation, Nest]
) -> None:
    remark(op, f"computed in the {len(pieces)} pieces of the concatenation that it reads")
    result = nest.outputs[0].init
    for piece in reversed(pieces.values()):
        result = graph.build(_over_piece(nest, read, piece, result), op).results[0]
    graph.replace(op, [result])
    for old in pieces:
        graph.erase(old)


def _over_piece(nest: Nest, read: Read, piece: Nest, init: SSAValue) -> Nest:
    value = piece.outputs[0].value
    loops = dict.fromkeys(range(len(nest.extents)), Affine())
    for own, index in zip(read.indices, _written(piece), strict=True):
        if own.loop is not None:
            loops[own.loop] = index
    part = nest.reindex(loops, piece.extents).rewrite(
        lambda expr: value if isinstance(expr, Read) and expr.tensor is read.tensor else None
    )
    indices = tuple(index.substitute(loops) for index in _written(nest))
    outputs = (part.outputs[0]._replace(init=init, indices=indices),)
    return replace(part, outputs=outputs, checks=(*piece.checks, *part.checks))
