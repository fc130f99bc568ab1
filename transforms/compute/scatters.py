"""Writes at computed indices, such as `cache[positions] = new`.

linalg can state one only as a reduction, in which every element looks through all the points for
those that name it. Recognised, it updates its init in place and touches only those elements.
"""

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.dialects.builtin import i64
from xdsl.ir import Operation

from layline.transforms.compute.expressions import (
    INDEX,
    Accumulator,
    Apply,
    Constant,
    Expr,
    Gather,
    Position,
    apply,
    loops_used,
    rewrite,
    walk,
)
from layline.transforms.compute.formulas import Formula, Length, Store
from layline.transforms.compute.indexing import Affine
from layline.transforms.compute.inlining import with_checks
from layline.transforms.compute.nests import Nest


class Scatter(NamedTuple):
    nest: Nest
    targets: dict[int, Expr]
    """For some parallel loops, the only trip at which a point can change anything."""


def scatter_of(nest: Nest | None) -> Scatter | None:
    if nest is None or not nest.reductions or len(nest.outputs) != 1:
        return None
    match nest.outputs[0].value:
        case Apply("arith.select", (condition, _, Accumulator())) if nest.covers():
            targets = dict(_equalities(condition, nest))
        case _:
            return None
    points = {loop for loop in nest.reductions if nest.extents[loop] != 1}
    counters = {Position(Affine.of_loop(loop)) for loop in targets}
    others = [e for e in walk(*nest.roots) if not e.children and e not in counters]
    conditions = [check.condition for check in nest.checks]
    is_scatter = (
        targets
        and points <= loops_used(*targets.values())
        and loops_used(*targets.values(), *conditions, *others).isdisjoint(targets)
        and not any(isinstance(e, Accumulator) for e in walk(*targets.values(), *conditions))
    )
    return Scatter(nest, targets) if is_scatter else None


def _equalities(condition: Expr, nest: Nest) -> Iterator[tuple[int, Expr]]:
    """Each parallel loop whose counter must equal something for the condition to hold."""
    pending = [condition]
    while pending:
        match pending.pop():
            case Apply("arith.andi", operands):
                pending += operands
            case Apply("arith.cmpi", sides, predicate="eq") if sides[0].type in (INDEX, i64):
                for counter, target in (sides, sides[::-1]):
                    match counter:
                        case Position(index) | Apply("arith.index_cast", (Position(index),)):
                            loop = index.loop
                            if (
                                loop is not None
                                and loop not in nest.reductions
                                and nest.extents[loop]
                            ):
                                yield loop, target


def scatter_formula(op: Operation) -> Formula | None:
    """Visits the points alone. The result must already hold the init."""
    if (scatter := scatter_of(Nest.of(op))) is None:
        return None
    nest, targets = scatter
    # A point that names no element visits the nearest, where its condition then fails.
    places: dict[Expr, Expr] = {}
    for loop, target in targets.items():
        extent = nest.extents[loop]
        size = Constant(extent, INDEX) if isinstance(extent, int) else Length(extent)
        index = target if target.type == INDEX else Apply("arith.index_cast", (target,), INDEX)
        index = apply("arith.minsi", index, apply("arith.subi", size, Constant(1, INDEX)))
        places[Position(Affine.of_loop(loop))] = apply("arith.maxsi", index, Constant(0, INDEX))
    _, indices, value = nest.outputs[0]
    where = tuple(places.get(Position(index), Position(index)) for index in indices)
    value = with_checks(value, nest.checks)
    places[Accumulator(0, value.type)] = Gather(op.results[0], where)
    store = Store(op.results[0], where, rewrite([value], places.get)[0])
    loops = tuple(loop for loop in range(len(nest.extents)) if loop not in targets)
    extents = {loop: (nest.extents[loop],) for loop in loops}
    sizes = tuple(nest.extents[loop] for loop in targets)
    return Formula(loops, extents, (store,), nest.reductions, sizes)
