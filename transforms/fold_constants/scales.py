"""Merges constant scales and shifts that follow a reduction into one multiply-add.

Inference batch normalisation, `(x - mean) * rstd * gamma + beta`, becomes `x * a + b`.
"""

from dataclasses import dataclass, field
from math import prod

import numpy as np
from xdsl.dialects.builtin import f32, f64
from xdsl.ir import Operation

from layline.dialects.diagnostics import remark
from layline.dialects.element_types import dtype_of
from layline.transforms.dataflow import Dataflow, inlined, is_permutation, multiplied
from layline.transforms.expressions import Apply, Expr, Read, apply, walk
from layline.transforms.fold_constants.identities import simplify
from layline.transforms.fold_constants.tables import SMALL, is_known, read_of_table, tabulate
from layline.transforms.nests import Nest

_STEPS = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf")
_MAX_STEPS = 32


@dataclass
class _Step:
    name: str
    constant: Expr
    constant_first: bool


@dataclass
class _Chain:
    """Arithmetic with constants, outermost first, on a contraction's result."""

    source: Expr
    steps: list[_Step] = field(default_factory=list)


def merge_scales(graph: Dataflow) -> None:
    for op in graph.ops(backward=True):
        nest = graph.nest(op)
        while nest is not None and not nest.reductions and (merged := _merge_one(graph, op, nest)):
            remark(op, "constant scales and shifts became one multiply-add")
            nest = merged
        if nest is not None and nest is not graph.nest(op):
            graph.rebuild(op, nest)


def _merge_one(graph: Dataflow, op: Operation, nest: Nest) -> Nest | None:
    for root in reversed(walk(*nest.roots)):
        if root.type not in (f32, f64) or _step(root) is None:
            continue
        chain = _chain(graph, op, nest, root)
        if chain is not None and (merged := _multiply_add(chain, nest, op)) is not None:
            return nest.rewrite({root: merged}.get)
    return None


def _step(expr: Expr) -> tuple[_Step, Expr] | None:
    if not isinstance(expr, Apply) or expr.name not in _STEPS:
        return None
    left, right = expr.operands
    if not right.children and is_known(right):
        return _Step(expr.name, right, False), left
    if not left.children and is_known(left) and expr.name != "arith.divf":
        return _Step(expr.name, left, True), right
    return None


def _chain(graph: Dataflow, op: Operation, nest: Nest, root: Expr) -> _Chain | None:
    chain, ops = _Chain(root), {op}
    for _ in range(2 * _MAX_STEPS):
        if (found := _step(chain.source)) is not None:
            step, chain.source = found
            chain.steps.append(step)
            continue
        read = chain.source
        if not isinstance(read, Read) or not isinstance(owner := read.tensor.owner, Operation):
            return None
        if (producer := graph.nest(owner)) is None:
            return None
        if multiplied(producer) is not None:
            return chain
        if not producer.is_elementwise or producer.checks:
            return None
        if not graph.used_only_by(read.tensor, ops) or not is_permutation(read, nest.extents):
            return None
        ops.add(owner)
        chain.source = inlined(producer, read.indices)[0]
    return None


def _multiply_add(chain: _Chain, nest: Nest, op: Operation) -> Expr | None:
    """None if that saves nothing, or needs a larger table than the chain read, or overflows."""
    scales = any(step.name in _STEPS[2:] for step in chain.steps)
    shifts = any(step.name in _STEPS[:2] for step in chain.steps)
    negates = any(step.name == "arith.subf" and step.constant_first for step in chain.steps)
    scales |= negates
    if len(chain.steps) <= scales + shifts:
        return None
    tables = [tabulate(step.constant, nest.extents) for step in chain.steps]
    known = [table.astype(np.float64) for table in tables if table is not None]
    if len(known) < len(tables):
        return None
    size = prod(np.broadcast_shapes(*(table.shape for table in known)))
    if size > min(SMALL, max(table.size for table in known)):
        return None
    type, unit = chain.source.type, [1] * len(nest.extents)
    scale, shift = np.ones(unit), np.zeros(unit)
    with np.errstate(all="ignore"):
        for step, table in zip(reversed(chain.steps), reversed(known), strict=True):
            if step.name in _STEPS[2:]:
                factor = table if step.name == "arith.mulf" else 1 / table
                scale, shift = scale * factor, shift * factor
            elif step.name == "arith.addf":
                shift = shift + table
            else:
                scale, shift = (
                    (-scale, table - shift) if step.constant_first else (scale, shift - table)
                )
        narrow_scale, shift = scale.astype(dtype_of(type)), shift.astype(dtype_of(type))
    underflows = (scale != 0) & (np.abs(narrow_scale) < np.finfo(narrow_scale.dtype).tiny)
    if not (np.isfinite(narrow_scale).all() and np.isfinite(shift).all()) or underflows.any():
        return None
    result = chain.source
    for wanted, name, table in (
        (scales, "arith.mulf", narrow_scale),
        (shifts, "arith.addf", shift),
    ):
        if wanted:
            result = apply(name, result, read_of_table(table, type, op))
            result = simplify(result) or result
    return result
