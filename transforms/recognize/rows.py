"""Replaces the parts of a body that normalise rows by reads of `nn` ops."""

from collections.abc import Collection, Mapping

from xdsl.dialects.builtin import AnyFloat
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.dialects.tensor import ExpandShapeOp
from xdsl.ir import Operation, SSAValue

from layline.dialects import nn
from layline.dialects.diagnostics import remark
from layline.dialects.element_types import has_dtype
from layline.transforms.compute.casts import converted, rounds_beyond
from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.compute.expressions import Apply, Expr, Read, apply, loops_used, walk
from layline.transforms.compute.identities import simplify
from layline.transforms.compute.indexing import loops_in
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.structure import long_loops, whole_loops
from layline.transforms.recognize.matches import RowMatch
from layline.transforms.recognize.norms import distributed_norms, norms
from layline.transforms.recognize.softmax import masked_softmaxes, softmaxes
from layline.transforms.recognize.terms import Terms

_PATTERNS = {
    "arith.mulf": (softmaxes, norms),
    "arith.divf": (softmaxes, norms),
    "arith.addf": (distributed_norms,),
    "arith.subf": (distributed_norms,),
    "math.fma": (distributed_norms,),
    "arith.select": (masked_softmaxes,),
}
_MAX_DISTANCE = 4  # Elementwise ops from the broadcast of a row's statistic to the pattern's end.


def recognize_rows(graph: Dataflow) -> None:
    distances: dict[SSAValue, int] = {}
    for op in graph.ops():
        if (nest := graph.nest(op)) is None:
            continue
        # Every pattern combines a row with something computed from it and then broadcast.
        near = {
            read: distance
            for read in nest.reads()
            if (distance := _distance(read, nest, distances)) <= _MAX_DISTANCE
        }
        if near and (new := _rewritten(graph, op, nest, near)) is not None and not nest.reductions:
            distances.update(dict.fromkeys(new.results, min(near.values()) + 1))


def _distance(read: Read, nest: Nest, distances: Mapping[SSAValue, int]) -> int:
    is_broadcast = not long_loops(nest.extents) <= loops_in(read.indices)
    if is_broadcast and isinstance(read.tensor.owner, GenericOp | ExpandShapeOp):
        return 0
    return distances.get(read.tensor, _MAX_DISTANCE + 1)


def _rewritten(
    graph: Dataflow, op: Operation, nest: Nest, near: Collection[Expr]
) -> Operation | None:
    """The op that now stands for `op`; None if an `nn` op does all of its work."""
    terms = Terms(graph, nest.extents)
    matched = False

    def rule(expr: Expr) -> Expr:
        nonlocal matched
        expr = simplify(expr) or expr
        if (match := _match(terms, expr, near)) is None:
            return expr
        matched = True
        return _replacement(graph, op, nest, match, expr)

    new = nest.rewrite(rule)
    return graph.rebuild(op, new) if matched else op


def _match(terms: Terms, expr: Expr, near: Collection[Expr]) -> RowMatch | None:
    if not isinstance(expr, Apply) or expr.name not in _PATTERNS:
        return None
    if not isinstance(expr.type, AnyFloat) or not has_dtype(expr.type):
        return None
    if not any(inner in near for inner in walk(expr)):
        return None
    if (match := _first_match(terms, expr)) is None:
        return None
    formats = expr.type, terms.format_of(match.input)
    if any(rounds_beyond(cast, formats) for cast in terms.casts):
        return _first_match(Terms(terms.graph, terms.extents, formats), expr)
    return match


def _first_match(terms: Terms, expr: Apply) -> RowMatch | None:
    matches = (match for pattern in _PATTERNS[expr.name] for match in pattern(terms, expr))
    return next((m for m in matches if m.axes and m.axes <= loops_used(m.input)), None)


def _replacement(graph: Dataflow, op: Operation, nest: Nest, match: RowMatch, old: Expr) -> Expr:
    x = match.input
    assert isinstance(x.type, AnyFloat) and isinstance(old.type, AnyFloat)
    if x.type.bitwidth < old.type.bitwidth:
        x = converted(x, old.type)
    if not isinstance(x, Read) or whole_loops(x, nest.extents) is None:
        x = graph.store(x, nest.extents, op, op.location)
    axes = [axis for axis, index in enumerate(x.indices) if index.loop in match.axes]
    row: nn.RowOp = match.make(x.tensor, axes)
    row.location = op.location
    graph.block.insert_op_before(row, op)
    remark(op, f"recognised {row.name} over axes {axes}")
    value = converted(Read(row.result, x.indices), old.type)
    for parts, names in ((match.factors, ("mulf", "divf")), (match.summands, ("addf", "subf"))):
        for part, inverted in parts:
            value = apply(f"arith.{names[inverted]}", value, converted(part, old.type))
            value = simplify(value) or value
    return value
