"""Simplifies one generic, given what is known of its inputs."""

from dataclasses import replace

from xdsl.ir import Operation

from layline.dialects.diagnostics import remark
from layline.dialects.tensor_types import shape_of
from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.compute.effects import INTEGER_DIVISIONS
from layline.transforms.compute.expressions import (
    Apply,
    Constant,
    Expr,
    Gather,
    Position,
    Read,
    loops_used,
    rewrite,
    substituted,
    walk,
)
from layline.transforms.compute.extents import extent_of
from layline.transforms.compute.identities import simplify
from layline.transforms.compute.indexing import Affine
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.structure import (
    inlined,
    is_view,
    long_loops,
    never_empty,
    whole_loops,
    without_unit_dimensions,
)
from layline.transforms.fold_constants.tables import affine_fit, is_known, read_of_table, tabulate


def simplify_body(graph: Dataflow, op: Operation) -> Operation | None:
    """The op that now stands for `op`; None if its result was already there."""
    if (nest := graph.nest(op)) is None:
        return op

    def rule(expr: Expr) -> Expr | None:
        if isinstance(expr, Gather) and (read := _as_read(expr, nest)) is not None:
            remark(op, "a gather with affine indices became a plain read")
            expr = without_unit_dimensions(read)
        if isinstance(expr, Read):
            return _through_view(graph, expr) or expr
        return simplify(expr)

    new = nest.rewrite(rule)
    checks = tuple(check for check in new.checks if not _always_holds(check.condition, new))
    new = _with_tables(replace(new, checks=checks), op)
    return op if new.roots == nest.roots else graph.rebuild(op, new)


def _through_view(graph: Dataflow, read: Read) -> Expr | None:
    """What a read of a fill, broadcast, copy or iota comes to."""
    nest = graph.elementwise(read.tensor)
    if nest is None:
        return graph.fill_value(read.tensor)
    if nest.checks:
        return None
    value = nest.outputs[0].value
    if isinstance(value, Read) and whole_loops(value, nest.extents) is None:
        return None
    if isinstance(value, Apply) and value.name == "arith.index_cast":
        value = value.operands[0]
    if not is_view(nest) and not isinstance(value, Position):
        return None
    return rewrite([inlined(nest, read.indices)[0]], simplify)[0]


def _as_read(gather: Gather, nest: Nest) -> Read | None:
    indices: list[Affine] = []
    for axis, (index, size) in enumerate(zip(gather.indices, shape_of(gather.tensor), strict=True)):
        loop = index.index.loop if isinstance(index, Position) else None
        if loop is not None and nest.extents[loop] == extent_of(gather.tensor, axis):
            indices.append(Affine.of_loop(loop))
            continue
        table = tabulate(index, nest.extents)
        if table is None or table.min() < 0 or table.max() >= size:
            return None
        if (fitted := affine_fit(table)) is None:
            return None
        indices.append(fitted)
    return Read(gather.tensor, tuple(indices))


def _always_holds(condition: Expr, nest: Nest) -> bool:
    table = tabulate(condition, nest.extents)
    return table is not None and bool(table.all())


def _with_tables(nest: Nest, op: Operation) -> Nest:
    """Replaces arithmetic on small constants, in a body that also reads other tensors."""
    exprs = walk(*nest.roots)
    known: set[Expr] = set()
    for expr in exprs:
        if is_known(expr) and known.issuperset(expr.children):
            known.add(expr)
    tables: dict[Expr, Expr] = {}
    for part in (part for expr in exprs if expr not in known for part in expr.children):
        if part not in known or not part.children or part in tables:
            continue
        reads_data = any(isinstance(expr, Read | Gather) for expr in walk(part))
        if reads_data and (table := tabulate(part, nest.extents)) is not None:
            tables[part] = read_of_table(table, part.type, op)
    if not tables:
        return nest
    return nest.with_roots(substituted(nest.roots, tables)).rewrite(simplify)


def shrink(graph: Dataflow, op: Operation) -> list[Operation]:
    """Splits an op that repeats its work along some loops into a smaller op and a broadcast."""
    nest = graph.nest(op)
    if nest is None or not nest.is_elementwise or isinstance(nest.outputs[0].value, Constant):
        return [op]
    value = nest.outputs[0].value
    idle = long_loops(nest.extents) - loops_used(*nest.roots)
    if not idle or not value.children:
        return [op]
    # Loops that may not run at all must not start to raise errors.
    if _may_fail(nest) and not never_empty(nest.extents, idle):
        return [op]
    remark(op, "computed once, instead of along the dimensions that it is the same on")
    small = graph.store(value, nest.extents, op, nest.location, nest.checks)
    broadcast = graph.rebuild(op, replace(nest, checks=()).with_roots([small]))
    return [part for part in (small.tensor.owner, broadcast) if isinstance(part, Operation)]


def _may_fail(nest: Nest) -> bool:
    return bool(nest.checks) or any(
        isinstance(expr, Gather)
        or (isinstance(expr, Apply) and expr.name.endswith(INTEGER_DIVISIONS))
        for expr in walk(*nest.roots)
    )
