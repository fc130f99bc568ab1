"""Chooses a kernel's plan: predicts the time of many, and simulates the best few."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf, prod
from typing import NamedTuple

from layline.targets.pim import estimates, learned
from layline.targets.pim.drafts import pruned_plans
from layline.targets.pim.estimates import Task, measure
from layline.targets.pim.machine import ATTACC, LANES
from layline.targets.pim.tiling import Plan, Tiling

FINALISTS = 8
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


def mac_cycles(task: Task) -> int:
    return task.machine.timing["nCCDAB" if task.machine.kind == ATTACC else "nCCDL"]


def _least_transfer(task: Task) -> float:
    elements = sum(prod(each.sizes) * prod(each.repeats) for each in task.kernel.products)
    return task.moved * elements / LANES * task.machine.burst_cycles / task.machine.channels


@lru_cache(maxsize=1024)
def rank(task: Task) -> tuple[Choice, ...]:
    """The finalists, by predicted time. There are none if the data cannot fit."""
    best, fixed, options = inf, _least_transfer(task), []
    for tilings in pruned_plans(task, lambda: (best * _MARGIN - fixed) / mac_cycles(task)):
        options.append(tilings)
        best = min(best, estimates.predict(task, tilings))
    plans = (tuple(tiling.draft for tiling in tilings) for tilings in options)
    choices = sorted(map(Choice, predict(task, options), plans), key=lambda choice: choice.cycles)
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
