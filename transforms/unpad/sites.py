"""One view of every op whose accesses we understand: loops, what it reads and what it writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from xdsl.dialects import tensor
from xdsl.ir import Operation, SSAValue

from layline.dialects import nn
from layline.dialects.tensor_types import shape_of
from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.compute.decomposition import attention_extents, attention_reads
from layline.transforms.compute.expressions import (
    Accumulator,
    Expr,
    Gather,
    Read,
    affine_of,
    position_of,
    reindex,
    rewrite,
    walk,
)
from layline.transforms.compute.extents import Extent, extents_of, groups_of
from layline.transforms.compute.indexing import Affine, Indices, indices_of, loop_indices
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.scalar_regions import OpaqueOpError, read_block

Access = Read | Gather
Reshape = tensor.CollapseShapeOp | tensor.ExpandShapeOp

_MAX_DEPTH = 32  # Of elementwise ops that one expression is followed through.


@dataclass(frozen=True)
class Site:
    op: Operation
    extents: Sequence[Extent]
    roots: tuple[Expr, ...]
    """What it evaluates at each point. For attention: the query, key, value and score."""
    writes: tuple[Read, ...]
    mixed: frozenset[int] = frozenset()
    """The loops along which one element of a result depends on several points."""
    nest: Nest | None = None

    @cached_property
    def accesses(self) -> list[Access]:
        return accesses_in(*self.roots)

    @cached_property
    def is_elementwise(self) -> bool:
        return self.nest.is_elementwise if self.nest else isinstance(self.op, Reshape)

    def value_at(self, indices: Indices) -> Expr:
        """An element of an elementwise op's result."""
        return reindex(self.roots[:1], self.nest.at(indices) if self.nest else indices)[0]


def accesses_in(*roots: Expr) -> list[Access]:
    return [expr for expr in walk(*roots) if isinstance(expr, Read | Gather)]


def affine_indices(access: Access) -> tuple[Affine | None, ...]:
    return access.indices if isinstance(access, Read) else tuple(map(affine_of, access.indices))


def index_expressions(access: Access) -> tuple[Expr, ...]:
    if isinstance(access, Gather):
        return access.indices
    return tuple(map(position_of, access.indices))


def product_of(op: nn.AttentionOp) -> Expr:
    """Stands for the product of a query and a key in a site's score."""
    return Accumulator(0, op.score_type)


def site_of(graph: Dataflow, op: Operation) -> Site | None:
    if (nest := graph.nest(op)) is not None:
        pairs = list(zip(op.results, nest.outputs, strict=True))
        writes = tuple(Read(result, output.indices) for result, output in pairs)
        inits = (
            Read(output.init, output.indices)
            for result, output in pairs
            if nest.reads_init(result.index) or not nest.covers(result.index)
        )
        return Site(op, nest.extents, (*nest.roots, *inits), writes, nest.reductions, nest)
    if isinstance(op, nn.AttentionOp):
        return _attention_site(op)
    if not isinstance(op, nn.RowOp | nn.ScanOp | Reshape):
        return None
    extents = extents_of(op.results[0])
    identity = loop_indices(range(len(extents)))
    writes = (Read(op.results[0], identity),)
    if isinstance(op, Reshape):
        source = _reshaped(op)
        return None if source is None else Site(op, extents, (Read(op.src, source),), writes)
    axes = op.row_axes if isinstance(op, nn.RowOp) else [op.axis.value.data]
    return Site(op, extents, (Read(op.input, identity),), writes, frozenset(axes))


def _attention_site(op: nn.AttentionOp) -> Site | None:
    query, key, value, *extras = attention_reads(op)
    try:
        (score,), checks = read_block(op.body.block, [product_of(op), *extras])
    except OpaqueOpError:
        return None
    write = Read(op.result, indices_of(op.indexing_maps.data[-1].data))
    mixed = frozenset(op.loops().keys + op.loops().depth)
    roots = (query, key, value, score)
    return None if checks else Site(op, attention_extents(op), roots, (write,), mixed)


def _reshaped(op: Reshape) -> Indices | None:
    """The source's indices, given the result's. None where a stride is dynamic."""
    collapses = isinstance(op, tensor.CollapseShapeOp)
    shape = shape_of(op.src if collapses else op.results[0])
    indices = [Affine()] * len(shape_of(op.src))
    for whole, group in enumerate(groups_of(op)):
        parts = [axis for axis in group if shape[axis] != 1]
        for place, axis in enumerate(parts):
            inner = [shape[later] for later in parts[place + 1 :]]
            if min(inner, default=1) <= 0:
                return None
            if collapses:
                index = Affine.of_loop(whole) // prod(inner)
                indices[axis] = index % shape[axis] if place else index
            else:
                indices[whole] += Affine.of_loop(axis) * prod(inner)
    return tuple(indices)


def opened(root: Expr, producer: Callable[[Access], Site | None]) -> Expr:
    """Replaces accesses by what computes them, wherever `producer` gives an elementwise site."""
    done: dict[Expr, Expr] = {}

    def expand(body: Expr, depth: int) -> Expr:
        def rule(expr: Expr) -> Expr | None:
            if not isinstance(expr, Read | Gather) or depth == _MAX_DEPTH:
                return None
            if expr not in done:
                site = producer(expr)
                indices = tuple(filter(None, affine_indices(expr)))
                if not (site and site.is_elementwise and len(indices) == len(expr.indices)):
                    return None
                done[expr] = expand(site.value_at(indices), depth + 1)
            return done[expr]

        return rewrite([body], rule)[0]

    return expand(root, 0)


def producer_in(sites: dict[Operation, Site], value: SSAValue) -> Site | None:
    return sites.get(value.owner) if isinstance(value.owner, Operation) else None
