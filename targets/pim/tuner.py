"""Chooses a kernel's plan: predicts the time of many, and simulates the best few."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf, prod
from typing import NamedTuple

import numpy as np

from layline.dialects.pim.steps import Mac
from layline.targets.pim import estimates, learned
from layline.targets.pim.drafts import is_valid, pruned_plans
from layline.targets.pim.estimates import Task, measure
from layline.targets.pim.loops import build_program
from layline.targets.pim.machine import LANES
from layline.targets.pim.tiling import Plan, Tiling

FINALISTS = 12
_MARGIN = 1.15
"""A plan that is predicted to take this many times as long as another is not the better one."""
_LONGEST_SIMULATION = 400_000
"""In cycles. Beyond this, what prediction misses at a program's ends no longer matters."""


class Choice(NamedTuple):
    cycles: float
    plan: Plan


def predict(task: Task, options: Sequence[Sequence[Tiling]]) -> list[float]:
    """By the predictor that the machine names."""
    if task.machine.learned:
        return learned.predict(task, options)
    return [estimates.predict(task, tilings) for tilings in options]


def _least_transfer(task: Task) -> float:
    elements = sum(prod(each.sizes) * prod(each.repeats) for each in task.kernel.products)
    return task.moved * elements / LANES * task.machine.burst_cycles / task.machine.channels


@lru_cache(maxsize=1024)
def rank(task: Task) -> tuple[Choice, ...]:
    """The finalists, by predicted time. There are none if the data cannot fit."""
    best, fixed, options = inf, _least_transfer(task), []

    def most_work() -> float:
        return (best - fixed) * _MARGIN / task.machine.mac_cycles

    for tilings in pruned_plans(task, most_work):
        options.append(tilings)
        best = min(best, estimates.predict(task, tilings))
    plans = (tuple(tiling.draft for tiling in tilings) for tilings in options)
    choices = sorted(
        map(Choice, predict(task, options), plans, strict=True), key=lambda choice: choice.cycles
    )
    return tuple(c for c in choices[:FINALISTS] if c.cycles <= choices[0].cycles * _MARGIN)


@lru_cache(maxsize=8192)
def cycles_of(task: Task, plan: Plan) -> float:
    """Simulated, unless that would take long."""
    (predicted,) = predict(task, [task.tilings(plan)])
    if predicted > _LONGEST_SIMULATION:
        return predicted
    return measure(task, plan, busiest_only=True).total.cycles


def tune(task: Task) -> Choice:
    """The fastest finalist, for a task that has one."""
    timed = (Choice(cycles_of(task, plan), plan) for _, plan in rank(task))
    return min(timed, key=lambda choice: choice.cycles)


def predict_masked(task: Task, plan: Plan, windows: np.ndarray) -> float:
    """Scales the time at the mean length by the MACs that the busiest channels really need."""
    typical = _with_keys(task, np.diff(windows).mean())
    tilings = typical.tilings(plan)
    groups = build_program(task.kernel, task.tilings(plan), windows)[:1]
    steps = (step for group in groups for _, step in group.instructions)
    macs = sum(step.outputs * step.steps for step in steps if isinstance(step, Mac))
    return predict(typical, [tilings])[0] * macs / sum(tiling.work for tiling in tilings)


def _with_keys(task: Task, count: float) -> Task:
    return task._replace(kernel=task.kernel.with_keys(int(count), task.kernel.has_bias))


def predicted_best(task: Task, windows: np.ndarray | None = None) -> Plan | None:
    """For sizes, or windows on the keys, that are known only at run time. Simulates nothing."""
    if windows is None or task.moved:
        return next((plan for _, plan in rank(task)), None)
    lengths = np.diff(windows)
    longest = _with_keys(task, lengths.max())
    # Plans for short sequences have small tiles, which waste less at the ends of a window.
    counts = (
        (lengths.max(), lengths.mean(), lengths.mean() / 8) if np.ptp(lengths) else lengths.flat[:1]
    )
    plans = dict.fromkeys(plan for n in counts for _, plan in rank(_with_keys(task, n)))
    valid = (plan for plan in plans if is_valid(longest, plan))
    return min(valid, key=lambda plan: predict_masked(task, plan, windows), default=None)
