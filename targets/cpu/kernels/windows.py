"""Several neighbouring results of a fold over a sliding window, computed in registers."""

from collections.abc import Sequence

from layline.targets.cpu.kernels.scope import Scope
from layline.targets.cpu.llvm.builder import Index
from layline.targets.cpu.llvm.types import Value
from layline.targets.cpu.plans.windows import Window


def slide(scope: Scope, window: Window, first: Index, count: int) -> list[Scope]:
    """The scopes of `count` positions, each knowing its fold. `scope` has every other counter."""
    b, fold, formula = scope.b, window.fold, scope.placed.formula
    positions = [{window.position: b.add(first, n)} for n in range(count)]

    def nest(outer: Scope, loops: Sequence[int], totals: list[Value]) -> list[Value]:
        if loops:
            with b.loop(0, scope.frame.size(formula, loops[0]), 1, totals) as trip:
                trip.carried = nest(outer.inside({loops[0]: trip.index}), loops[1:], trip.carried)
            return trip.carried
        taps, totals = [outer.inside({window.tap: n}) for n in range(window.taps)], list(totals)
        for tap in taps:
            tap.hoist([window.term])
        for uses in window.uses(count).values():
            scopes = [(result, taps[tap].inside(positions[result])) for result, tap in uses]
            element = scopes[0][1].value(window.read)
            for result, inner in scopes:
                inner.known.update({window.read: element, fold.carried(): totals[result]})
                totals[result] = inner.spread(inner.value(fold.updates[0]))
        return totals

    results = [scope.inside(position) for position in positions]
    inits = [result.spread(result.value(fold.inits[0])) for result in results]
    others = scope.placed.by_distance(window.read, set(fold.loops) - {window.tap})
    for result, total in zip(results, nest(scope, others, inits), strict=True):
        result.known[fold] = total
    return results
