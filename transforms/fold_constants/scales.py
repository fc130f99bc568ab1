"""Merges constant scales and shifts that follow a reduction into one multiply-add.

Inference batch normalisation, `(x - mean) * rstd * gamma + beta`, becomes `x * a + b`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np
from xdsl.dialects.builtin import f32, f64
from xdsl.ir import Operation, SSAValue

from layline.dialects.diagnostics import remark
from layline.dialects.element_types import dtype_of
from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.compute.expressions import Apply, Expr, Read, apply, walk
from layline.transforms.compute.identities import simplify
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.structure import inlined, is_permutation, multiplied
from layline.transforms.fold_constants.tables import is_known, read_of_table, tabulate

_STEPS = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf")
_MAX_STEPS = 32
_MAX_SHIFT = 2.0**20  # Adding more is meant to lose bits: to round, or to mask a score.


@dataclass
class _Step:
    name: str
    constant: Expr
    constant_first: bool

    @property
    def merged_into(self) -> tuple[str, ...]:
        """The parts of the multiply-add that this step needs."""
        if self.name in ("arith.mulf", "arith.divf"):
            return ("arith.mulf",)
        negates = self.name == "arith.subf" and self.constant_first
        return ("arith.mulf", "arith.addf") if negates else ("arith.addf",)


@dataclass
class _Chain:
    """Arithmetic with constants, outermost first, on a contraction's result."""

    source: Expr
    steps: list[_Step] = field(default_factory=list)


def merge_scales(graph: Dataflow) -> None:
    scaled: set[SSAValue] = set()  # Contractions' results, and what steps alone make of them.
    for op in graph.ops():
        if (nest := graph.nest(op)) is None:
            continue
        if multiplied(nest) is not None:
            scaled.update(op.results)
        if nest.reductions or scaled.isdisjoint(op.operands):
            continue
        while merged := _merge_one(graph, op, nest, scaled):
            nest = merged
        if nest is not graph.nest(op):
            remark(op, "merged constant scales and shifts into one multiply-add")
            op = graph.rebuild(op, nest)
        if op is not None and _chain(graph, op, nest, nest.outputs[0].value, scaled):
            scaled.update(op.results)


def _merge_one(graph: Dataflow, op: Operation, nest: Nest, scaled: set[SSAValue]) -> Nest | None:
    for root in reversed(walk(*nest.roots)):
        if root.type not in (f32, f64) or _step(root) is None:
            continue
        chain = _chain(graph, op, nest, root, scaled)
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


def _chain(
    graph: Dataflow, op: Operation, nest: Nest, root: Expr, scaled: set[SSAValue]
) -> _Chain | None:
    chain, ops = _Chain(root), {op}
    for _ in range(2 * _MAX_STEPS):
        if (found := _step(chain.source)) is not None:
            step, chain.source = found
            chain.steps.append(step)
            continue
        read = chain.source
        if not isinstance(read, Read) or not isinstance(owner := read.tensor.owner, Operation):
            return None
        if read.tensor not in scaled:
            return None
        if (producer := graph.elementwise(read.tensor)) is None:
            return chain
        if producer.checks:
            return None
        if not graph.used_only_by(read.tensor, ops) or not is_permutation(read, nest.extents):
            return None
        ops.add(owner)
        chain.source = inlined(producer, read.indices)[0]
    return None


def _multiply_add(chain: _Chain, nest: Nest, op: Operation) -> Expr | None:
    """None if that saves nothing, or needs a larger table than the chain read, or is unsafe."""
    needed = {name for step in chain.steps for name in step.merged_into}
    if len(chain.steps) <= len(needed):
        return None
    tables = [tabulate(step.constant, nest.extents) for step in reversed(chain.steps)]
    known = [table.astype(np.float64) for table in tables if table is not None]
    if len(known) < len(tables):
        return None
    if prod(np.broadcast_shapes(*(table.shape for table in known))) > max(t.size for t in known):
        return None
    result = chain.source
    with np.errstate(all="ignore"):
        merged = _composed(chain.steps[::-1], known, dtype_of(result.type))
    if merged is None:
        return None
    for name, table in zip(("arith.mulf", "arith.addf"), merged, strict=True):
        if name in needed:
            result = apply(name, result, read_of_table(table, result.type, op))
            result = simplify(result) or result
    return result


def _composed(
    steps: Sequence[_Step], tables: Sequence[np.ndarray], dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale and shift of the steps, innermost first, if `dtype` can hold them."""
    scale, shift = np.ones([1] * tables[0].ndim), np.zeros([1] * tables[0].ndim)
    for step, table in zip(steps, tables, strict=True):
        if "arith.addf" not in step.merged_into:
            factor = table if step.name == "arith.mulf" else 1 / table
            scale, shift = scale * factor, shift * factor
        elif np.abs(table).max() > _MAX_SHIFT:
            return None
        elif step.name == "arith.addf":
            shift = shift + table
        elif step.constant_first:
            scale, shift = -scale, table - shift
        else:
            shift = shift - table
    limits = np.finfo(dtype)
    underflows = (scale != 0) & (np.abs(scale) < limits.tiny)
    if underflows.any() or not all((np.abs(x) <= limits.max).all() for x in (scale, shift)):
        return None
    return scale.astype(dtype), shift.astype(dtype)
