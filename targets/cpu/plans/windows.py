"""Finds folds over a sliding window, such as depthwise convolutions and pools."""

from dataclasses import dataclass
from math import prod

from layline.targets.cpu.plans.access import Placed
from layline.transforms.compute.expressions import Expr, Read, walk
from layline.transforms.compute.formulas import Fold

_MAX_TAPS = 9  # Along the axis that is written out.
_MAX_TERMS = 1024  # A longer sum needs blocks to stay accurate.
_MAX_RESULTS = 8  # Enough running values to hide the latency of combining.
_SMALL_TERM = 8  # Expressions.


@dataclass(frozen=True)
class Window:
    """`count` trips of `position` are folded together, and load each element of `read` once."""

    fold: Fold
    term: Expr
    read: Read
    position: int
    tap: int
    taps: int
    count: int
    position_step: int
    tap_step: int

    def uses(self, count: int) -> dict[int, list[tuple[int, int]]]:
        """For each element along the axis, the `(result, tap)` pairs that take it."""
        uses: dict[int, list[tuple[int, int]]] = {}
        for result in range(count):
            for tap in range(self.taps):
                place = result * self.position_step + tap * self.tap_step
                uses.setdefault(place, []).append((result, tap))
        return dict(sorted(uses.items()))


def window_of(placed: Placed, vector_loop: int | None) -> Window | None:
    """The window along the result's innermost axis, other than the lanes'."""
    formula = placed.formula
    if len(formula.folds) != 1 or len(formula.stores) != 1 or formula.ordered | formula.table_loops:
        return None
    (fold,) = formula.folds
    sizes = [formula.static_extent(loop) or 0 for loop in fold.loops]
    if vector_loop not in formula.free_loops[fold] or not 0 < prod(sizes) <= _MAX_TERMS:
        return None
    # A loop that shares the fold would repeat it, and its kept terms would overwrite results.
    if any(formula.static_extent(n) != 1 for n in set(formula.loops) - formula.free_loops[fold]):
        return None
    if (combiner := fold.combiner()) is None or len(parts := walk(combiner[1])) > _SMALL_TERM:
        return None
    found: dict[int, Window] = {}
    for read in (part for part in parts if isinstance(part, Read)):
        for index in read.indices:
            own, summed = index.loops.difference(fold.loops), index.loops.intersection(fold.loops)
            users = [other for other in read.indices if other.loops & index.loops]
            if len(own) != 1 or len(summed) != 1 or len(users) > 1 or not index.is_linear:
                continue
            (position,), (tap,) = own, summed
            taps, size = formula.static_extent(tap) or 0, formula.static_extent(position)
            # The results, a filter's row and one element fill the registers.
            count = min(_MAX_RESULTS, placed.machine.vector_registers - taps - 2)
            steps = index.coefficient(position), index.coefficient(tap)
            overlaps = abs(steps[0]) < taps * abs(steps[1]) and size not in (0, 1)
            if overlaps and position != vector_loop and taps <= _MAX_TAPS and count > 1:
                count = -(-size // -(-size // count)) if size else count
                found[position] = Window(
                    fold, combiner[1], read, position, tap, taps, count, *steps
                )
    return found[placed.by_distance(formula.stores[0], found)[-1]] if found else None
