"""Compares the PIM tuner with exhaustive search, on seeded random sizes. Cycles are simulated.

    python benchmarks/pim_search.py [--machine NAME] [--kernels N] [--seed N] [--xgboost]
        [--only KERNEL] [--within FACTOR]

Exhaustive search simulates every plan, except one whose MACs alone take longer than the best.
"""

import argparse
import random
import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count, islice
from math import inf

from pim import add, attention, gemv, reduction

from layline.targets.pim import tuner
from layline.targets.pim.drafts import all_plans, fits, pruned_plans, supports
from layline.targets.pim.estimates import Task, measure, predict
from layline.targets.pim.machine import AIM, ATTACC, HBM_PIM, Machine, load_machine
from layline.targets.pim.tiling import Kernel, Tiling, work


def random_tasks(machine: Machine, seed: int) -> Iterator[tuple[str, Task]]:
    rng = random.Random(seed)

    def size(low: int, high: int) -> int:
        return round(2 ** rng.uniform(low, high))

    while True:
        makers: list[tuple[Callable[..., Kernel], tuple[int, ...]]] = [
            (gemv, (1, size(9, 12), size(9, 11))),
            (gemv, (size(3, 6), size(8, 11), size(6, 8))),
            (gemv, (1, size(9, 11), size(9, 11), size(1, 2))),
            (attention, (size(3, 5), size(9, 11))),
            (reduction, (size(4, 7), size(13, 15))),
            (add, (size(0, 3), size(10, 17))),
        ]
        for make, sizes in makers:
            kernel = make(*sizes)
            if supports(machine, kernel):
                label = f"{make.__name__} {'x'.join(map(str, sizes))}"
                yield label, Task(machine, kernel, moved=make is add)


def search(task: Task, within: float) -> tuple[int, int, float, float]:
    """The sizes of the whole and of the pruned space, and the least cycles in each.

    Plans that do not fit count in neither.
    """
    machine, products = task.machine, task.kernel.products
    tiling_of = cache(lambda number, draft: Tiling(machine, products[number], draft))
    work_of = cache(lambda number, draft: work(products[number], draft))
    kept = [tuple(tiling.draft for tiling in tilings) for tilings in pruned_plans(task)]
    every = [p for p in all_plans(task) if fits(task, list(map(tiling_of, count(), p)))]
    best, bests = tuner.tune(task).cycles, []
    for plans in (kept, every):
        for plan in plans:
            if (sum(map(work_of, count(), plan)) - 1) * machine.mac_cycles >= best:
                continue
            if predict(task, list(map(tiling_of, count(), plan))) <= within * best:
                best = min(best, measure(task, plan, busiest_only=True).total.cycles)
        bests.append(best)
    return len(every), len(kept), bests[1], bests[0]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--machine", action="append", help="repeatable (default: all three)")
    parser.add_argument("--kernels", type=int, default=12, help="for each machine")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--xgboost", action="store_true", help="try that predictor too")
    parser.add_argument("--only", default="", help="gemv, attention, reduction or add")
    parser.add_argument(
        "--within", type=float, default=inf, help="skip plans predicted over this times the best"
    )
    args = parser.parse_args()
    print(f"{'':36}{'plans':>8}{'pruned':>8}{'best':>8}{'kept':>7}  chosen / best (tuning time)")
    for name in args.machine or (ATTACC, HBM_PIM, AIM):
        machines = [load_machine(name + suffix) for suffix in ("", "+xgboost")[: 1 + args.xgboost]]
        for machine in machines:  # Loads the simulator, and trains the predictor.
            tuner.tune(Task(machine, gemv(1, 16, 16)))
        tasks = random_tasks(machines[0], args.seed)
        wanted = (
            each for each in islice(tasks, 100 * args.kernels) if each[0].startswith(args.only)
        )
        for label, task in islice(wanted, args.kernels):
            chosen = []
            for machine in machines:
                started = time.process_time()
                cycles = tuner.tune(task._replace(machine=machine)).cycles
                chosen.append((cycles, time.process_time() - started))
            plans, pruned, best, kept = search(task, args.within)
            ratios = "".join(
                f"{cycles / best:7.3f} ({seconds:.2f} s)" for cycles, seconds in chosen
            )
            row = f"{f'{name} {label}':36}{plans:8}{pruned:8}{best:8.0f}{kept / best:7.3f}{ratios}"
            print(row, flush=True)


if __name__ == "__main__":
    main()
