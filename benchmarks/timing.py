"""Times contenders in turn, and prints figures beside their goals."""

import gc
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from layline.comparison import compare

BATCH_SECONDS = 2e-3
"""Quick calls are timed in batches this long, so that the clock's own cost vanishes."""


class Contender(NamedTuple):
    """`function(*arguments)` is what is timed."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    fetch: Callable[[], Any] | None = None
    """Gives the results, if the function leaves them in buffers instead of returning them."""


def check(name: str, contender: Contender, expected: Sequence[np.ndarray]) -> float:
    """Stops the benchmark unless the results are right. Returns their largest relative error."""
    returned = contender.function(*contender.arguments)
    results = contender.fetch() if contender.fetch else returned
    results = results if isinstance(results, list | tuple) else [results]
    outcomes = [compare(np.asarray(x), y) for x, y in zip(results, expected, strict=True)]
    for number, outcome in enumerate(outcomes):
        if outcome.mismatch:
            raise SystemExit(f"{name}: result {number} {outcome.mismatch}")
    return max(outcome.error for outcome in outcomes)


def wait_for_idle_threads() -> None:
    """Thread pools spin for a while after a call, on the cores that the next contender needs."""
    nap = 0.005
    for _ in range(200):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 10:
            return
    raise SystemExit("a thread pool never stops spinning, so timings would be unfair")


def _seconds_per_call(contender: Contender, calls: int) -> float:
    function, arguments, _ = contender
    start = time.perf_counter()
    for _ in range(calls):
        function(*arguments)
    return (time.perf_counter() - start) / calls


def best_seconds(
    contenders: Mapping[str, Contender],
    rounds: int,
    turn_seconds: float,
    threaded: bool,
    between_rounds: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Each contender's best time for a call, over rounds in which each has one turn."""
    best = dict.fromkeys(contenders, float("inf"))
    gc.disable()
    try:
        for _ in range(rounds):
            for name, contender in contenders.items():
                if threaded:
                    wait_for_idle_threads()
                deadline = time.perf_counter() + turn_seconds
                best[name] = min(best[name], _seconds_per_call(contender, 1))
                while time.perf_counter() < deadline:
                    calls = max(1, int(BATCH_SECONDS / best[name]))
                    best[name] = min(best[name], _seconds_per_call(contender, calls))
            if threaded:
                wait_for_idle_threads()
            between_rounds()
    finally:
        gc.enable()
    return best


def print_goal(what: str, figure: float, goal: float, unit: str, at_most: bool = False) -> None:
    met = figure <= goal if at_most else figure >= goal
    bound = f"{'at most' if at_most else 'at least'} {goal:.4g}{unit}"
    print(f"{what:<62}{f'{figure:.4g}{unit}':>10}   goal: {bound:<18}{'met' if met else 'MISSED'}")
