"""Replaces the parts of a body that normalise rows by reads of `nn` ops."""

from xdsl.dialects.builtin import AnyFloat
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation

from layline.dialects import nn
from layline.dialects.diagnostics import remark
from layline.dialects.element_types import has_dtype
from layline.transforms.dataflow import Dataflow, long_loops, whole_loops
from layline.transforms.decompose import converted
from layline.transforms.expressions import Apply, Expr, Read, apply, loops_used, walk
from layline.transforms.fold_constants.identities import simplify
from layline.transforms.indexing import loops_in
from layline.transforms.nests import Nest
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


def recognize_rows(graph: Dataflow, op: Operation) -> None:
    nest = graph.nest(op)
    if nest is None or not any(_is_statistic(read, nest) for read in nest.reads()):
        return
    terms = Terms(graph, nest.extents)
    matched = False

    def rule(expr: Expr) -> Expr:
        nonlocal matched
        expr = simplify(expr) or expr
        if (match := _match(terms, expr, nest)) is None:
            return expr
        matched = True
        return _replacement(graph, op, nest, match, expr)

    new = nest.rewrite(rule)
    if matched:
        graph.rebuild(op, new)


def _is_statistic(expr: Expr, nest: Nest) -> bool:
    """Whether `expr` may come from a reduction along a row: it is computed, then broadcast."""
    return (
        isinstance(expr, Read)
        and isinstance(expr.tensor.owner, GenericOp)
        and not long_loops(nest.extents) <= loops_in(expr.indices)
    )


def _match(terms: Terms, expr: Expr, nest: Nest) -> RowMatch | None:
    if not isinstance(expr, Apply) or expr.name not in _PATTERNS:
        return None
    if not isinstance(expr.type, AnyFloat) or not has_dtype(expr.type):
        return None
    if not any(_is_statistic(inner, nest) for inner in walk(expr)):
        return None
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
