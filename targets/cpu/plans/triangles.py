"""Plans a product that sums only up to its row's diagonal, or only from there on."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from xdsl.dialects.builtin import AnyFloat

from layline.targets.cpu.dialect import GemmSchedule
from layline.targets.cpu.plans.access import Placed
from layline.targets.cpu.plans.products import Product, multiplied, plan_among, products
from layline.transforms.compute.expressions import (
    MAX_SHIFT,
    Apply,
    Constant,
    Expr,
    affine_of,
    apply,
    rewrite,
)
from layline.transforms.compute.formulas import Fold, Formula
from layline.transforms.compute.indexing import Affine

_SLACK = {"sle": (1, 0), "slt": (1, 1), "sge": (-1, 0), "sgt": (-1, 1)}


class Triangle(NamedTuple):
    """A lower one keeps the terms with `depth < row + shift`, and an upper one the rest."""

    whole: Formula
    """The same product with every term."""
    row: int
    depth: int
    shift: int
    is_lower: bool

    @staticmethod
    def of(formula: Formula) -> Triangle | None:
        match formula.folds, formula.stores:
            case [Fold(loops=(depth,)) as fold], [store] if isinstance(fold.type, AnyFloat):
                pass
            case _:
                return None
        match fold.combiner():
            case ("arith.addf", Apply("arith.select", (condition, term, Constant(0)))):
                excess = _excess(condition)
            case _:
                return None
        if excess is None or len(excess.loops) != 2 or not excess.is_linear:
            return None
        sign, row = excess.coefficient(depth), max(excess.loops - {depth})
        if abs(sign) != 1 or excess.coefficient(row) != -sign or abs(excess.constant) > MAX_SHIFT:
            return None
        plain = Fold(fold.loops, fold.inits, (apply("arith.addf", fold.carried(), term),))
        (value,) = rewrite([store.value], lambda expr: plain if expr is fold else None)
        whole = replace(formula, stores=(store._replace(value=value),))
        shift = 1 - excess.constant if sign > 0 else excess.constant
        return Triangle(whole, row, depth, shift, sign > 0) if multiplied(whole) else None

    def products(self, placed: Placed) -> Iterator[Product]:
        """Those whose tiles have their rows along the diagonal. `placed` holds `whole`."""
        for product in products(placed):
            if self.row in product.rows and product.group == 1 and len(product.levels() or ()) == 1:
                yield replace(product, rows=[self.row])

    def product_for(self, placed: Placed, schedule: GemmSchedule) -> Product | None:
        matching = (each for each in self.products(placed) if each.column == schedule.column_loop)
        return next((product for product in matching if product.fits(schedule.vectors)), None)

    def plan(self, placed: Placed) -> tuple[GemmSchedule, float] | None:
        found = plan_among(placed, self.products(placed))
        return found and (found[0], found[1] / 2)


def _excess(condition: Expr) -> Affine | None:
    """What is at most 0 exactly where the condition holds."""
    match condition:
        case Apply("arith.cmpi", (left, right), _, str(predicate)) if predicate in _SLACK:
            first, second, (sign, slack) = affine_of(left), affine_of(right), _SLACK[predicate]
            if first is not None and second is not None:
                return (first + second * -1) * sign + slack
    return None
