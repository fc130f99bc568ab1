"""Writes out the loops that index a formula's tables, whose entries then become constants."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from layline.transforms.compute.expressions import Apply, Constant, Expr, reindex, rewrite
from layline.transforms.compute.formulas import Fold, Formula, Store, Table
from layline.transforms.compute.indexing import Affine


def unrolled(formula: Formula) -> Formula:
    """The same stores with no table left. A zero entry drops its term, even an infinite one."""
    fixed = formula.table_loops
    if not fixed:
        return formula

    def points(loops: Sequence[int]) -> Iterator[dict[int, Affine]]:
        others = {loop: Affine.of_loop(loop) for loop in formula.extents}
        for point in product(*(range(formula.static_extent(loop) or 0) for loop in loops)):
            yield others | {loop: Affine((), n) for loop, n in zip(loops, point, strict=True)}

    def expand(expr: Expr) -> Expr | None:
        if not isinstance(expr, Fold) or fixed.isdisjoint(expr.loops):
            return None
        totals = expr.inits
        for point in points(expr.loops):
            current: dict[Expr, Expr] = {expr.carried(n): total for n, total in enumerate(totals)}
            totals = rewrite(reindex(expr.updates, point), current.get)
        return totals[expr.result]

    values = rewrite([store.value for store in formula.stores], expand)
    stores: list[Store] = []
    for point in points([loop for loop in formula.loops if loop in fixed]):
        for store, value in zip(formula.stores, reindex(values, point), strict=True):
            indices = (
                index.substitute(point) if isinstance(index, Affine) else reindex([index], point)[0]
                for index in store.indices
            )
            stores.append(Store(store.tensor, tuple(indices), value))
    values = rewrite([store.value for store in stores], _looked_up)
    return replace(
        formula,
        loops=tuple(loop for loop in formula.loops if loop not in fixed),
        stores=tuple(store._replace(value=v) for store, v in zip(stores, values, strict=True)),
    )


def _looked_up(expr: Expr) -> Expr | None:
    match expr:
        case Table(entries, indices):
            for index in indices:
                assert isinstance(index, Constant)
                entries = entries[int(index.value)]
            return Constant(entries, expr.type)
        case Apply("arith.mulf", (Constant(0 | 1 as factor) as entry, other)):
            return other if factor else entry
        case Apply("arith.addf", (Constant(0), other) | (other, Constant(0))):
            return other
    return None
