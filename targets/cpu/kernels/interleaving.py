"""Computes one expression for several vectors in step.

An exponential is a long chain of dependent instructions. One after another, few such chains fit a
core's scheduler, so it waits on each. As one wide vector, they come out of LLVM interleaved.
"""

from collections.abc import Sequence
from itertools import batched

from layline.targets.cpu.kernels.scope import Lanes, Scope
from layline.targets.cpu.llvm import arithmetic
from layline.targets.cpu.llvm.builder import Builder
from layline.targets.cpu.llvm.types import Value, lanes_of
from layline.targets.cpu.machine import Machine
from layline.targets.cpu.plans.loops import operation_cycles
from layline.transforms.compute.expressions import Apply, Constant, Expr, walk
from layline.transforms.compute.formulas import Store

CHAINS = 4
"""More than this many at a time would spill."""


def helps(machine: Machine) -> bool:
    """AVX-512 has a shorter exponential, but only at the width of one register."""
    return not machine.has("avx512f")


def store_all(scopes: Sequence[Scope], store: Store) -> None:
    """Makes the store in each scope. All have the same number of lanes, along one loop."""
    # Every value comes first, since a result may share its buffer with an input.
    for scope, value in zip(scopes, _values(scopes, store.value), strict=True):
        scope.store(store, value)


def _values(scopes: Sequence[Scope], root: Expr) -> list[Value]:
    first = scopes[0]
    lanes, b = first.lanes, first.b
    joint, leaves = _cut(first, root)
    if not lanes or not helps(b.machine) or all(operation_cycles(x) < 1 for x in joint):
        return [scope.value(root) for scope in scopes]
    values: list[Value] = []
    for group in batched(scopes, CHAINS, strict=False):
        known = {x: _joined(b, [each.spread(each.value(x)) for each in group]) for x in leaves}
        wide = Scope(first.frame, first.placed, first.counters)
        wide = wide.inside({}, Lanes(lanes.loop, lanes.width * len(group)), known)
        result = wide.value(root)
        starts = range(0, lanes.width * len(group), lanes.width)
        values += [b.shuffle(result, result, range(n, n + lanes.width)) for n in starts]
    return values


def _cut(scope: Scope, root: Expr) -> tuple[list[Expr], list[Expr]]:
    """The arithmetic on lanes at the top of `root`, and what it takes other than constants."""
    free, order = scope.placed.formula.free_loops, walk(root)
    reached, joint = {root}, list[Expr]()
    for expr in reversed(order):
        if (
            expr in reached
            and isinstance(expr, Apply)
            and expr.name not in arithmetic.DIVISIONS  # These check their active lanes.
            and scope.lanes is not None
            and scope.lanes.loop in free[expr]
        ):
            joint.append(expr)
            reached.update(expr.operands)
    reached.difference_update(joint)
    return joint, [expr for expr in order if expr in reached and not isinstance(expr, Constant)]


def _joined(b: Builder, vectors: Sequence[Value]) -> Value:
    whole, *rest = vectors
    for vector in rest:
        size, more = lanes_of(whole) or 1, lanes_of(vector) or 1
        vector = b.shuffle(vector, vector, [lane % more for lane in range(size)])
        whole = b.shuffle(whole, vector, range(size + more))
    return whole
