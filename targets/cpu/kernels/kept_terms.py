"""Keeps a fold's costly terms in the result's memory, as a softmax does its exponentials."""

from dataclasses import dataclass, replace

from layline.dialects.tensor_types import shape_of, tensor_type
from layline.targets.cpu.dialect import LoopSchedule
from layline.targets.cpu.plans.loops import operation_cycles
from layline.transforms.compute.expressions import Expr, Gather, Read, reindex, rewrite, walk
from layline.transforms.compute.formulas import Fold, Formula, Store
from layline.transforms.compute.indexing import Affine, loops_in

_STORE_AND_LOAD_CYCLES = 2


@dataclass(eq=False)
class Kept(Expr):
    """A value that is also stored as it is computed."""

    store: Store

    def __post_init__(self) -> None:
        self.type = self.store.value.type

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.store.value,)

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Kept(self.store._replace(value=children[0]))


def with_kept_terms(formula: Formula, schedule: LoopSchedule) -> Formula:
    """Where the result uses each term of its row's last fold again, it reads the term back."""
    if len(formula.stores) != 1 or not formula.folds or formula.ordered:
        return formula
    (store,), fold = formula.stores, formula.folds[-1]
    indices = tuple(index for index in store.indices if isinstance(index, Affine))
    own, summed = (
        [loop for loop in loops if formula.static_extent(loop) != 1]
        for loops in (set(formula.loops) - formula.free_loops[fold], fold.loops)
    )
    if (
        (combiner := fold.combiner()) is None
        or operation_cycles(term := combiner[1]) <= _STORE_AND_LOAD_CYCLES
        or term.type != tensor_type(store.tensor).element_type
        or len(indices) != len(store.indices)
        or [formula.extents[loop] for loop in sorted(own)] != [formula.extents[n] for n in summed]
        or not formula.free_loops[term] >= formula.free_loops[fold].union(summed)
        or not loops_in(indices).issuperset(own)
        or schedule.parallel_loop in own
        or schedule.tile_loop is not None
    ):
        return formula
    same = {loop: Affine.of_loop(loop) for loop in formula.extents}
    pairs = list(zip(sorted(own), summed, strict=True))
    (again,) = reindex([term], same | {inner: same[outer] for outer, inner in pairs})
    if again not in formula.free_loops:
        return formula
    within = same | {outer: same[inner] for outer, inner in pairs}
    within |= {loop: Affine() for loop in formula.loops if formula.static_extent(loop) == 1}
    kept = Kept(Store(store.tensor, tuple(index.substitute(within) for index in indices), term))
    stored = Read(store.tensor, indices)
    (value,) = rewrite([store.value], {again: stored, term: kept}.get)
    # The result may have taken over an input's memory, which the kept terms then overwrite.
    later = walk(*rewrite([store.value], {again: stored, fold: stored}.get))
    if any(
        isinstance(expr, Fold)
        or (isinstance(expr, Read | Gather) and expr is not stored and _may_share(expr, store))
        for expr in later
    ):
        return formula
    return replace(formula, stores=(store._replace(value=value),))


def _may_share(read: Read | Gather, store: Store) -> bool:
    return shape_of(read.tensor) == shape_of(store.tensor)
