"""Computes elementwise ops inside the bodies of their consumers."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue

from layline.dialects import nn
from layline.dialects.diagnostics import remark
from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.compute.expressions import (
    INDEX,
    Apply,
    Constant,
    Expr,
    Gather,
    Position,
    Read,
    loops_used,
    rewrite,
    walk,
)
from layline.transforms.compute.extents import Extent
from layline.transforms.compute.indexing import Affine
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.scalar_regions import Check
from layline.transforms.compute.structure import (
    inlined,
    is_injective,
    is_permutation,
    is_view,
    long_loops,
    multiplied,
    never_empty,
    only_widens,
    whole_loops,
)

MAX_BODY_SIZE = 96
"""The most operations and reads in a fused body, which bounds compile time and spills."""

_CHEAP_WITH_READ, _CHEAP_WITHOUT_READ = 2, 8  # Operations that cost less than a pass over memory.
_SLOW = ("math.", "arith.div", "arith.rem", "arith.ceildiv", "arith.floordiv")

Access = Read | Gather


def body_size(nest: Nest) -> int:
    return sum(isinstance(expr, Apply | Read | Gather) for expr in walk(*nest.roots))


def accesses(nest: Nest) -> dict[SSAValue, list[Access]]:
    found: dict[SSAValue, list[Access]] = {}
    for expr in walk(*nest.roots):
        if isinstance(expr, Read | Gather):
            found.setdefault(expr.tensor, []).append(expr)
    return found


def fuse_elementwise(graph: Dataflow) -> None:
    """Fuses into ops without reductions."""
    for op in graph.ops(backward=True):
        nest = graph.nest(op)
        if nest is not None and not nest.reductions and not _stays_a_view(graph, op, nest):
            _absorb_producers(graph, op, nest, ())


def fuse_into_reductions(graph: Dataflow, keep: Collection[Operation]) -> None:
    for op in graph.ops(backward=True):
        if (nest := graph.nest(op)) is not None and nest.reductions:
            _absorb_producers(graph, op, nest, keep)


def _stays_a_view(graph: Dataflow, op: Operation, nest: Nest) -> bool:
    """A broadcast that starts a reduction is copied into each group that it starts."""
    return is_view(nest) and graph.is_init(op.results[0])


def _absorb_producers(
    graph: Dataflow, op: Operation, nest: Nest, keep: Collection[Operation]
) -> None:
    absorbed = {op: None}
    while True:
        contracts = _is_contraction(nest)
        room = MAX_BODY_SIZE - body_size(nest)
        chosen: dict[SSAValue, Nest] = {}
        consumed: list[Operation] = []
        for tensor, uses in accesses(nest).items():
            producer = graph.elementwise(tensor)
            if (
                producer is None
                or tensor.owner in keep
                or (contracts and not only_widens(producer))
            ):
                continue
            is_init = any(output.init is tensor for output in nest.outputs)
            alone = not is_init and graph.used_only_by(tensor, absorbed)
            growth = (body_size(producer) - 1) * len(uses)
            if growth <= room and (contracts or _is_worth_inlining(producer, nest, uses, alone)):
                room -= growth
                chosen[tensor] = producer
                if alone and isinstance(tensor.owner, Operation):
                    consumed.append(tensor.owner)
        if not chosen:
            break
        nest = _substitute(nest, chosen)
        absorbed.update(dict.fromkeys(consumed))
    if nest is graph.nest(op):
        return
    _, *producers = absorbed
    for merged in producers:
        remark(merged, "fused into its only consumer")
    graph.rebuild(op, nest)
    for merged in producers:  # Those with checks are left: their checks are now the consumer's.
        graph.erase(merged)


def _is_contraction(nest: Nest) -> bool:
    """A sum of products that reuses an operand, as matmuls and convolutions do."""
    factors = multiplied(nest)
    if factors is None:
        return False
    loops = long_loops(nest.extents)
    spans = [loops_used(factor) & loops for factor in factors]
    return all(span & nest.reductions for span in spans) and not all(
        is_injective(read, nest.extents) for read in nest.reads()
    )


def _is_worth_inlining(producer: Nest, nest: Nest, uses: Sequence[Access], alone: bool) -> bool:
    reads = [use for use in uses if isinstance(use, Read)]
    if len(reads) < len(uses):
        return alone and len(uses) == 1 and _can_be_gathered(producer, nest)
    if alone and len(reads) == 1 and is_injective(reads[0], nest.extents):
        return not producer.checks or _reaches_every_element(reads[0], nest.extents)
    if nest.reductions and any(whole_loops(read, nest.extents) is None for read in reads):
        return False
    if is_view(nest) and not is_view(producer):
        return False
    return _is_cheap_to_repeat(producer)


def _is_cheap_to_repeat(nest: Nest) -> bool:
    exprs = walk(*nest.roots)
    names = [expr.name for expr in exprs if isinstance(expr, Apply)]
    if nest.checks or nest.gathers() or any(name.startswith(_SLOW) for name in names):
        return False
    reads = nest.reads()
    if not reads or not names:
        return len(names) <= _CHEAP_WITHOUT_READ
    return len(reads) == 1 and len(names) <= _CHEAP_WITH_READ and not _follows_a_kernel(nest)


def _follows_a_kernel(nest: Nest) -> bool:
    """Whether an input comes from an op that may do this nest's work as it stores."""
    return any(
        isinstance(read.tensor.owner, GenericOp | nn.RowOp | nn.FusedOp) for read in nest.reads()
    )


def _reaches_every_element(read: Read, extents: Sequence[Extent]) -> bool:
    loops = whole_loops(read, extents)
    return loops is not None and never_empty(extents, long_loops(extents) - loops)


def _can_be_gathered(producer: Nest, consumer: Nest) -> bool:
    """Its reads become gathers. One of them must span its result, to check every index."""
    reads = producer.reads()
    if producer.checks or producer.gathers() or _follows_a_kernel(producer):
        return False
    positions = [expr.index for expr in walk(*producer.roots) if isinstance(expr, Position)]
    indices = [*positions, *(index for read in reads for index in read.indices)]
    if any(index.terms and index.loop is None for index in indices):
        return False
    if 1 in producer.extents or not all(index.terms for index in producer.outputs[0].indices):
        return False
    if not any(is_permutation(read, producer.extents) for read in reads):
        return False
    made, needed = _volume(producer), _volume(consumer)
    return _is_cheap_to_repeat(producer) or 0 < needed <= made


def _volume(nest: Nest) -> int:
    """The number of points, or 0 if that is not known."""
    volume = 1
    for extent in nest.extents:
        volume *= extent if isinstance(extent, int) else 0
    return volume


def _gathered(producer: Nest, gather: Gather) -> Expr:
    indices = gather.indices
    at = {own.loop: index for own, index in zip(producer.outputs[0].indices, indices, strict=True)}

    def computed(index: Affine) -> Expr:
        return at[index.loop] if index.terms else Constant(index.constant, INDEX)

    def rule(expr: Expr) -> Expr | None:
        if isinstance(expr, Read):
            return Gather(expr.tensor, tuple(map(computed, expr.indices)), gather.location)
        return computed(expr.index) if isinstance(expr, Position) else None

    return rewrite(producer.roots, rule)[0]


def _substitute(nest: Nest, producers: dict[SSAValue, Nest]) -> Nest:
    checks: list[Check] = []

    def rule(expr: Expr) -> Expr | None:
        if not isinstance(expr, Read | Gather) or expr.tensor not in producers:
            return None
        if isinstance(expr, Gather):
            return _gathered(producers[expr.tensor], expr)
        value, own_checks = inlined(producers[expr.tensor], expr.indices)
        checks.extend(own_checks)
        return value

    nest = nest.rewrite(rule)
    return replace(nest, checks=(*checks, *nest.checks))
