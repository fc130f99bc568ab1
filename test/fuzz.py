"""Compiles seeded random programs, and compares their results with the reference's.

By default each program runs once on every target, with a machine and a layout strategy drawn from
its seed. The exit status is 1 unless every trial agreed.
"""

import argparse
import faulthandler
import json
import multiprocessing
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

from fuzzing import trials
from fuzzing.programs import family_of
from fuzzing.trials import AGREED, CRASHED, MACHINES, MISMATCHED, REFUSED, STRATEGIES, Outcome

_MOST_CPU_SECONDS = 60
_DIED = Outcome(CRASHED, f"the process died, or took over {_MOST_CPU_SECONDS} CPU-seconds")
_STATUSES = (AGREED, REFUSED, MISMATCHED, CRASHED)


def seed_range(text):
    first, _, stop = text.partition(":")
    return range(int(first), int(stop) if stop else int(first) + 1)


def _parser():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("seeds", type=seed_range, nargs="*", help="a seed, or a range such as 0:1000")
    add("--targets", nargs="+", choices=list(MACHINES), default=list(MACHINES))
    add("--machines", nargs="+", choices=sorted({m for each in MACHINES.values() for m in each}))
    add("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    breadth = parser.add_mutually_exclusive_group().add_argument
    breadth("--one-target", action="store_true", help="draw the target from the seed too")
    breadth("--every-setting", action="store_true", help="run every machine with every strategy")
    add("--reparses", type=int, default=99, help="print and parse after this many passes (all)")
    add("--log", type=Path, help="append each outcome to this file, and count all that it holds")
    add("--show", action="store_true", help="print each program and its options instead")
    return parser


def _trials(arguments):
    for seed in (seed for each in arguments.seeds for seed in each):
        names = [trials.likely_target(seed)] if arguments.one_target else trials.targets_of(seed)
        for target in (name for name in names if name in arguments.targets):
            machines = [m for m in MACHINES[target] if m in (arguments.machines or [m])]
            if machines and arguments.every_setting:
                for machine in dict.fromkeys(machines):
                    yield from (
                        trials.Trial(seed, target, machine, s) for s in arguments.strategies
                    )
            elif machines:
                yield trials.draw(seed, target, machines, arguments.strategies)


def _limited(function, job):
    faulthandler.enable(sys.__stderr__, all_threads=False)
    signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
    return function(job)


def in_worker(function, jobs):
    """Each job with its result from another process, or with None if it killed that process."""
    # A forked worker imports nothing, so it is cheap to replace.
    new_pool = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("fork"))
    pool = new_pool()
    for job in jobs:
        try:
            yield job, pool.submit(_limited, function, job).result()
        except BrokenProcessPool:
            yield job, None
            pool = new_pool()
    pool.shutdown()


def _timed(trial):
    start = time.process_time()
    try:
        outcome = trials.run(trial)
    except Exception:  # A fault of the generator, the parser or the reference.
        outcome = Outcome(CRASHED, traceback.format_exc())
    return outcome, time.process_time() - start


def _reproducer(trial):
    return (
        f"python test/fuzz.py {trial.seed} --targets {trial.target} --machines {trial.machine} "
        f"--strategies {trial.strategy} --reparses {trial.reparses}"
    )


def _print_counts(records):
    """The latest outcome of a trial replaces earlier ones."""
    latest = {(r["seed"], r["target"], r["machine"], r["strategy"]): r for r in records}.values()
    counts = Counter()
    for record in latest:
        target = record["target"]
        rows = ["all", f"family {family_of(record['seed'])}", target]
        rows += [f"{target} machine {record['machine']}", f"{target} strategy {record['strategy']}"]
        rows += [f"{target} with an op in memory"] * record["in_memory"]
        counts.update((row, record["status"]) for row in rows)
    print(f"{'':32}", *(f"{status:>10}" for status in _STATUSES))
    for row in sorted({row for row, _ in counts}):
        print(f"{row:32}", *(f"{counts[row, status]:10}" for status in _STATUSES))
    programs, seconds = len({r["seed"] for r in latest}), sum(r["seconds"] for r in latest)
    print(f"{programs} programs, {len(latest)} trials, {seconds:.0f} CPU-seconds")


def main(argv=None):
    arguments = _parser().parse_args(argv)
    planned = [trial._replace(reparses=arguments.reparses) for trial in _trials(arguments)]
    records = []
    with tempfile.TemporaryDirectory() as folder:
        if arguments.show:
            print(*(trials.Case(trial, folder).describe() for trial in planned), sep="\n")
            return 0
        log = arguments.log or Path(folder) / "log"
        for trial, result in in_worker(_timed, planned):
            outcome, seconds = result or (_DIED, 0)
            records.append({**trial._asdict(), **outcome._asdict(), "seconds": round(seconds, 3)})
            with log.open("a") as file:
                print(json.dumps(records[-1]), file=file)
            if outcome.status != AGREED:
                print(f"{outcome.status}: {_reproducer(trial)}\n{outcome.detail}\n", flush=True)
        _print_counts(map(json.loads, log.read_text().splitlines() if log.exists() else []))
    return int(any(record["status"] != AGREED for record in records))


if __name__ == "__main__":
    sys.exit(main())
