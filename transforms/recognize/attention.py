"""Finds a softmax with a contraction on either side of it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import bf16, f16, f32
from xdsl.ir import Operation, OpResult, SSAValue

from layline.dialects import nn
from layline.dialects.diagnostics import remark
from layline.transforms.compute.casts import FLOAT_CASTS, converted, rounds_beyond
from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.compute.expressions import (
    Accumulator,
    Apply,
    Constant,
    Expr,
    Gather,
    Read,
    apply,
    loops_used,
    reindex,
    rewrite,
    substituted,
    walk,
)
from layline.transforms.compute.extents import Extent
from layline.transforms.compute.identities import rounded, simplify
from layline.transforms.compute.indexing import Affine, Indices, plain_loops
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.structure import inlined, is_view, multiplied, whole_loops
from layline.transforms.recognize.terms import Terms

_TYPES = (f32, bf16, f16)
_MAX_OPS = 48  # Elementwise ops that are searched, on either side of the softmax.
_MAX_SCALE = 2.0**16  # A scale further from 1 may be what keeps the product in range.

PRODUCT = Accumulator(0, f32)
"""Stands for the product of a query and a key."""


class Attention(NamedTuple):
    """In the loops of the second contraction, followed by those that the first one sums over."""

    extents: Sequence[Extent]
    query: Expr
    key: Expr
    value: Expr
    score: Expr
    result: Indices
    zero_masked: bool = False


class _MismatchError(Exception):
    """Why a softmax that feeds a contraction is not attention."""


def find_attention(graph: Dataflow, op: Operation) -> Attention | None:
    """The attention that ends in `op`."""
    nest = graph.nest(op)
    if nest is None or (factors := multiplied(nest)) is None:
        return None
    for weights, value in (factors, factors[::-1]):
        read, casts = _through_casts(graph, weights)
        if isinstance(read, Read) and isinstance(softmax := read.tensor.owner, nn.SoftmaxOp):
            try:
                _require_private(graph, [softmax, *casts], op, "probabilities")
                if _uses_of([softmax, *casts], value):
                    raise _MismatchError("the probabilities have other users")
                _require_no_coarse_rounding(graph, nest, weights, value)
                found = _match(graph, nest, softmax, read, value)
                return found._replace(zero_masked=softmax.zero_masked is not None)
            except _MismatchError as reason:
                remark(softmax, f"not part of an attention: {reason}")
    return None


def _through_casts(graph: Dataflow, expr: Expr) -> tuple[Expr, list[Operation]]:
    """Looks past casts and copies, and lists the ops passed."""
    ops: list[Operation] = []
    while len(ops) < _MAX_OPS:
        if isinstance(expr, Apply) and expr.name in FLOAT_CASTS:
            expr = expr.operands[0]
            continue
        if not isinstance(expr, Read) or not isinstance(expr.tensor, OpResult):
            break
        if (nest := graph.elementwise(expr.tensor)) is None or nest.checks:
            break
        ops.append(expr.tensor.op)
        expr = inlined(nest, expr.indices)[0]
    return expr, ops


def _uses_of(ops: Collection[Operation], root: Expr) -> list[Expr]:
    return [e for e in walk(root) if isinstance(e, Read | Gather) and e.tensor.owner in ops]


def _require_private(graph: Dataflow, ops: Sequence[Operation], last: Operation, what: str) -> None:
    if not all(graph.used_only_by(op.results[0], {*ops, last}) for op in ops):
        raise _MismatchError(f"the {what} have other users")


def _require_no_coarse_rounding(graph: Dataflow, nest: Nest, weights: Expr, value: Expr) -> None:
    terms = Terms(graph, nest.extents)
    formats = terms.opened(weights).type, terms.format_of(value), nest.outputs[0].value.type
    if any(rounds_beyond(cast, formats) for cast in terms.casts):
        raise _MismatchError("the probabilities are rounded more coarsely than the values")


def _is_zero(graph: Dataflow, init: SSAValue) -> bool:
    start = graph.fill_value(init)
    return start is not None and start.value == 0


def _match(
    graph: Dataflow, nest: Nest, softmax: nn.SoftmaxOp, weights: Read, value: Expr
) -> Attention:
    init, indices, total = nest.outputs[0]
    if not _is_zero(graph, init) or nest.checks or plain_loops(indices) is None:
        raise _MismatchError("the product with the values is not a plain sum from zero")
    if any(expr.type not in _TYPES for expr in (total, weights, value)):
        raise _MismatchError("it is not in f32, bf16 or f16")
    keys = {weights.indices[axis].loop for axis in softmax.row_axes}
    if whole_loops(weights, nest.extents) is None or keys != nest.reductions:
        raise _MismatchError("the values are not summed along its rows")
    reason = _MismatchError("its input does not come from a product of queries and keys")
    for product, *between in _paths_from_contractions(graph, softmax.input):
        try:
            _require_private(graph, [product, *between], softmax, "scores")
            score = _expanded(graph, Read(softmax.input, weights.indices), between)
            uses = _uses_of([product, *between], score)
            if len(uses) != 1 or not isinstance(read := uses[0], Read):
                raise _MismatchError("a score comes from several products")
            if whole_loops(read, nest.extents) != whole_loops(weights, nest.extents):
                raise _MismatchError("the scores are not the whole of one product")
            return _with_product(graph, nest, read, score, value)
        except _MismatchError as error:
            reason = error
    raise reason


def _paths_from_contractions(graph: Dataflow, scores: SSAValue) -> list[list[Operation]]:
    """Each contraction that `scores` is an elementwise function of, then the ops in between."""
    readers: dict[SSAValue, list[SSAValue]] = {scores: []}
    tensors = [scores]
    for tensor in tensors:
        nest = graph.elementwise(tensor)
        if nest is None or nest.checks or len(tensors) > _MAX_OPS:
            continue
        for source in dict.fromkeys(read.tensor for read in nest.reads()):
            if source not in readers:
                tensors.append(source)
            readers.setdefault(source, []).append(tensor)
    paths: list[list[Operation]] = []
    for tensor in tensors:
        nest = graph.nest(tensor.owner)
        if nest is not None and not nest.checks and multiplied(nest) is not None:
            path = [tensor]
            for step in path:
                path += [reader for reader in readers[step] if reader not in path]
            paths.append([step.op for step in path if isinstance(step, OpResult)])
    return paths


def _expanded(graph: Dataflow, root: Expr, ops: Collection[Operation]) -> Expr:
    bodies: dict[Expr, Expr] = {}

    def rule(expr: Expr) -> Expr | None:
        if not isinstance(expr, Read) or expr.tensor.owner not in ops:
            return simplify(expr)
        if expr not in bodies and (producer := graph.elementwise(expr.tensor)) is not None:
            (bodies[expr],) = rewrite([inlined(producer, expr.indices)[0]], rule)
        return bodies[expr]

    return rewrite([root], rule)[0]


def _with_product(graph: Dataflow, outer: Nest, read: Read, score: Expr, value: Expr) -> Attention:
    product = read.tensor.owner
    nest = graph.nest(product)
    factors = nest and multiplied(nest)
    assert nest is not None and factors is not None and isinstance(product, Operation)
    depth = {loop: len(outer.extents) + n for n, loop in enumerate(sorted(nest.reductions))}
    places = nest.at(read.indices) | {old: Affine.of_loop(new) for old, new in depth.items()}
    query, key = reindex(factors, places)
    if loops_used(query) & outer.reductions:
        query, key = key, query
    in_query, in_key, in_value = map(loops_used, (query, key, value))
    if (
        any(expr.type not in _TYPES for expr in (read, query, key))
        or in_query & outer.reductions
        or not outer.reductions <= in_key & in_value
        or not set(depth.values()) <= in_query & in_key
        or not loops_used(score) <= in_query | in_key
        or not set(range(len(outer.extents))) <= in_query | in_key | in_value
    ):
        raise _MismatchError("its input is not a product of queries and keys")
    (query, query_scale), (key, key_scale) = (_unscaled(graph, x, product) for x in (query, key))
    raw: Expr = apply("arith.mulf", PRODUCT, rounded(query_scale * key_scale, f32))
    raw = converted(simplify(raw) or raw, read.type)
    if not _is_zero(graph, init := nest.outputs[0].init):
        view = graph.elementwise(init)
        is_broadcast = view is not None and is_view(view)
        start = (
            inlined(view, read.indices)[0] if view and is_broadcast else Read(init, read.indices)
        )
        raw = apply("arith.addf", start, raw)
    (score,) = substituted([converted(score, f32)], {read: raw})
    if any(isinstance(expr, Gather) and PRODUCT in walk(expr) for expr in walk(score)):
        raise _MismatchError("a score is used as an index")
    extents = [*outer.extents, *(nest.extents[loop] for loop in depth)]
    return Attention(extents, query, key, value, score, outer.outputs[0].indices)


def _unscaled(graph: Dataflow, operand: Expr, product: Operation) -> tuple[Expr, float]:
    """Takes off a constant factor, which can join the scores' own."""
    body = operand
    if isinstance(operand, Read) and graph.used_only_by(operand.tensor, (product,)):
        nest = graph.elementwise(operand.tensor)
        if nest is not None and not nest.checks:
            (body,) = rewrite([inlined(nest, operand.indices)[0]], simplify)
    match body:
        case Apply("arith.mulf", (Read() as x, Constant(scale)) | (Constant(scale), Read() as x)):
            pass
        case Apply("arith.divf", (Read() as x, Constant(divisor))) if divisor:
            scale = 1 / divisor
        case _:
            return operand, 1.0
    moderate = 1 / _MAX_SCALE <= abs(scale) <= _MAX_SCALE
    return (x, scale) if moderate and loops_used(x) == loops_used(operand) else (operand, 1.0)
