"""A predictor that XGBoost learns from simulated plans, once for each machine.

It starts from the analytic prediction, and learns the ratio of the simulated time to that.
"""

import random
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from math import log, prod
from pathlib import Path
from typing import Any

import numpy as np

from layline.cache import cached_bytes, key_of, source_digest
from layline.errors import LaylineError
from layline.targets.pim import estimates
from layline.targets.pim.drafts import pruned_plans, supports
from layline.targets.pim.estimates import Task
from layline.targets.pim.kinds import kind_of
from layline.targets.pim.machine import LANES, Machine
from layline.targets.pim.tiling import (
    ATTENTION,
    ELEMENTWISE,
    PRODUCT,
    Kernel,
    Operation,
    Product,
    Tiling,
)

TRAINING_KERNELS = 96
_PLANS_PER_KERNEL = 16
_LARGEST_WORK = 1024
_ROUNDS = 200
_SETTINGS = {"max_depth": 6, "eta": 0.1, "base_score": 0.0, "nthread": 1, "seed": 0}


def _xgboost() -> Any:
    try:
        import xgboost
    except ImportError:
        raise LaylineError("this predictor needs XGBoost: pip install 'layline[xgboost]'") from None
    return xgboost


def _features(task: Task, tilings: Sequence[Tiling]) -> list[float]:
    """The first is the analytic prediction."""
    kind, total = kind_of(task.kernel, tilings), estimates.predict(task, tilings)
    features = [total, kind.predict() / total, len(tilings), len(task.kernel.operations)]
    for tiling in (tilings[0], tilings[-1]):
        traffic = kind.traffic(tiling)
        features += (
            *(tiling.work, tiling.bursts, tiling.items, tiling.outputs, tiling.steps),
            *(tiling.is_dot, tiling.vector_sets, prod(tiling.draft.channels), *tiling.draft.cores),
            *(traffic.writes, traffic.reads),
            *(traffic.write_cycles / total, traffic.read_cycles / total),
        )
    return features


def _random_tasks(machine: Machine) -> Iterator[Task]:
    """Sizes are spread evenly in their logarithm, up to a fixed amount of work for each core."""
    rng = random.Random(0)
    width = machine.channels * machine.cores * LANES

    def size(largest: float) -> int:
        return max(1, round(2 ** rng.uniform(0, max(1, log(largest, 2)))))

    while True:
        elements, batch = width * size(_LARGEST_WORK) // 4 + 1, size(64)
        depth = LANES * size(min(256, elements / batch / LANES))
        outputs = max(1, elements // (batch * depth))
        first, add = Product((batch, outputs, depth)), (Operation("load", 0), Operation("add", 1))
        kernel = rng.choice(
            [
                Kernel(PRODUCT, (first,)),
                Kernel(PRODUCT, (first._replace(vectors=size(4)),)),
                Kernel(PRODUCT, (Product((1, batch, outputs * depth), is_sum=True),)),
                Kernel(ATTENTION, (first, Product((batch, depth, outputs)))),
                Kernel(ELEMENTWISE, (Product((1, elements, 1)),), add[: size(2)]),
            ]
        )
        if supports(machine, kernel):
            yield Task(machine, kernel, moved=rng.random() < 0.3 and elements < width * 32)


def _train(machine: Machine) -> Any:
    rows, ratios, rng = [], [], random.Random(0)
    for task in islice(_random_tasks(machine), TRAINING_KERNELS):
        options = list(islice(pruned_plans(task), 3 * _PLANS_PER_KERNEL))
        for tilings in rng.sample(options, min(len(options), _PLANS_PER_KERNEL)):
            plan = tuple(tiling.draft for tiling in tilings)
            rows.append(_features(task, tilings))
            cycles = estimates.measure(task, plan, busiest_only=True).total.cycles
            ratios.append(log(cycles / rows[-1][0]))
    xgboost = _xgboost()
    return xgboost.train(_SETTINGS, xgboost.DMatrix(np.array(rows), np.array(ratios)), _ROUNDS)


@cache
def _model(machine: Machine) -> Any:
    """Kept in the user's cache folder as JSON, under a key of all that it depends on."""
    xgboost = _xgboost()
    sources = source_digest(Path(__file__).parent)
    key = key_of(xgboost.__version__, repr(machine), str(TRAINING_KERNELS), sources)
    text = cached_bytes(key, lambda: bytes(_train(machine).save_raw("json")))
    return xgboost.Booster({"nthread": 1}, model_file=bytearray(text))


def predict(task: Task, options: Sequence[Sequence[Tiling]]) -> list[float]:
    if not options:
        return []
    rows = np.array([_features(task, tilings) for tilings in options])
    return (rows[:, 0] * np.exp(_model(task.machine).inplace_predict(rows))).tolist()
