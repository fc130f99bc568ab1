"""What is known of a formula, whatever its tiles."""

from collections import Counter
from functools import cached_property
from math import prod
from typing import NamedTuple

from layline.targets.trainium.tiler.normalize import Scan, factors_of, reducer_of
from layline.targets.trainium.tiler.views import SINGLE
from layline.transforms.compute.expressions import Apply, Expr, walk
from layline.transforms.compute.formulas import Carried, Fold, Formula

_RECURSION = 100


class Product(NamedTuple):
    """A fold as the tensor engine runs it."""

    stationary: Expr
    moving: Expr
    depth: int
    """The summed loop that lies along the partitions."""


class Analysis:
    def __init__(self, formula: Formula) -> None:
        self.formula, self.free = formula, dict(formula.free_loops)
        self.extents = {loop: formula.static_extent(loop) or 0 for loop in formula.extents}
        self.extents[SINGLE] = 1
        self.factors = {fold: pair for fold in formula.folds if (pair := factors_of(fold))}
        self.reducers = {fold: reducer_of(fold) for fold in formula.folds}
        for fold in (fold for fold in formula.folds if not self.reducers[fold]):
            for expr in walk(*fold.updates):  # What is carried varies with every outer loop.
                if expr in self._with_carried and self.free[expr].issuperset(fold.loops):
                    self.free[expr] |= self.free[fold]
        # Computed first and in order, so that a long body needs no deep recursion.
        self.milestones = [
            expr
            for expr in formula.expressions[_RECURSION::_RECURSION]
            if isinstance(expr, Apply) and self.free[expr] <= set(formula.loops)
        ]

    @cached_property
    def uses(self) -> Counter[Expr]:
        children = (child for expr in self.formula.expressions for child in expr.children)
        return Counter((*self.formula.roots, *children))

    @cached_property
    def with_folds(self) -> set[Expr]:
        return self._containing(Fold)

    @cached_property
    def _with_carried(self) -> set[Expr]:
        return self._containing(Carried)

    def _containing(self, kind: type[Expr]) -> set[Expr]:
        found: set[Expr] = set()
        for expr in self.formula.expressions:
            if isinstance(expr, kind) or not found.isdisjoint(expr.children):
                found.add(expr)
        return found

    def depths(self, fold: Fold) -> list[int]:
        """The loops of a sum of products on which both factors depend, longest first."""
        left, right = (self.free[factor] for factor in self.factors[fold])
        return sorted((n for n in fold.loops if n in left & right), key=lambda n: -self.extents[n])

    def product(self, fold: Fold, along: int, depth: int | None) -> Product | None:
        """None unless the tensor engine can give the fold with `along` on the partitions."""
        if fold not in self.factors or not (depths := self.depths(fold)):
            return None
        left, right = sorted(
            self.factors[fold],
            key=lambda each: (along not in self.free[each], len(self.free[each])),
        )
        if along in self.free[right] or (along != SINGLE and along not in self.free[left]):
            return None
        return Product(left, right, depth if depth is not None and depth in depths else depths[0])

    @cached_property
    def along_rows(self) -> set[int]:
        """The loops that a fold or scan runs along, which therefore cannot lie along partitions."""
        scanned = {expr.loop for expr in self.formula.expressions if isinstance(expr, Scan)}
        return scanned.union(*(fold.loops for fold in self.formula.folds))

    @cached_property
    def outer_folds(self) -> list[Fold]:
        inside = set(walk(*(update for fold in self.formula.folds for update in fold.updates)))
        return [fold for fold in self.formula.folds if fold not in inside]

    @cached_property
    def outer_products(self) -> list[Fold]:
        return [fold for fold in self.outer_folds if fold in self.factors and self.depths(fold)]

    @cached_property
    def longest_fold(self) -> int:
        """The most points that any one tile could hold for a fold or a transpose."""
        return prod(self.extents[loop] for loop in set[int]().union(*self.free.values()))

    def single_loops(self, along: int, depth: int | None) -> frozenset[int] | None:
        """The loops that each matmul sees one point of. None if there is no matmul."""
        found = [p for fold in self.outer_products if (p := self.product(fold, along, depth))]
        loops = frozenset[int]().union(*(self.free[product.stationary] for product in found))
        return loops - {along} if found else None
