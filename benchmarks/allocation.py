"""Times the allocator beside MiniMalloc and CP-SAT.

The data folder holds `minimalloc/NAME.CAPACITY.csv`, from benchmarks/challenging of
github.com/google/minimalloc, and `idealloc/*.csv`, from benchmarks/iopddl and
benchmarks/somas_tensors of github.com/cappadokes/idealloc.
"""

import argparse
import json
import math
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from timing import print_goal

from layline.parser.allocation_problems import read_problem
from layline.solvers.allocation import Allocation, Buffer, Problem, allocate, find_violation

COPIES = ("original", "reversed", "shuffled")
PARTS = (*COPIES, "cpsat", "telamalloc", "minimize", "large")


def check(problem: Problem, offsets: Sequence[int]) -> None:
    if violation := find_violation(problem, offsets):
        raise SystemExit(f"wrong answer: {violation}")


def solved(problem: Problem, result: Allocation) -> Allocation:
    if result.status != "solved":
        raise SystemExit(f"not solved: {result.status}")
    check(problem, result.offsets)
    return result


def challenging(data: Path, copy: str = "original") -> dict[str, Problem]:
    problems = {}
    for path in sorted(data.glob("minimalloc/?.*.csv")):
        name, capacity, _ = path.name.split(".")
        buffers = list(read_problem(path).problem.buffers)
        if copy == "reversed":
            end = max(buffer.upper for buffer in buffers)
            buffers = [Buffer(end - b.upper, end - b.lower, b.size) for b in buffers]
        elif copy == "shuffled":
            random.Random(0).shuffle(buffers)
        problems[name] = Problem(buffers, int(capacity))
    if not problems:
        raise SystemExit(f"{data}/minimalloc holds no instances")
    return problems


def time_command(command: Sequence[str], problem: Problem) -> tuple[float, float]:
    """The solver's and the whole command's seconds, for a command with MiniMalloc's flags."""
    with tempfile.TemporaryDirectory() as folder:
        source, answer = Path(folder, "in.csv"), Path(folder, "out.csv")
        rows = (f"{i},{b.lower},{b.upper},{b.size}\n" for i, b in enumerate(problem.buffers))
        source.write_text("id,lower,upper,size\n" + "".join(rows))
        flags = [f"--capacity={problem.capacity}", f"--input={source}", f"--output={answer}"]
        start = time.perf_counter()
        done = subprocess.run([*command, *flags], check=True, capture_output=True, text=True)
        whole = time.perf_counter() - start
        check(problem, [buffer.offset or 0 for buffer in read_problem(answer).problem.buffers])
    return float(re.findall(r"Elapsed time ([\d.]+)s", done.stderr)[0]), whole


def compare_with_minimalloc(args: argparse.Namespace, copy: str) -> None:
    print(f"{copy:<10}{'solver':>10}{'worst':>10}{'command':>10}{'MiniMalloc':>12}{'command':>10}")
    totals, our_commands, peer_solver, peer_commands = [0.0] * args.seeds, 0.0, 0.0, 0.0
    for name, problem in challenging(args.data, copy).items():
        times = [solved(problem, allocate(problem, seed=s)).seconds for s in range(args.seeds)]
        _, whole = time_command([sys.executable, "-m", "layline.cli", "allocate"], problem)
        peer = time_command([args.minimalloc], problem) if args.minimalloc else (math.nan,) * 2
        totals = [total + seconds for total, seconds in zip(totals, times, strict=True)]
        our_commands += whole
        peer_solver, peer_commands = peer_solver + peer[0], peer_commands + peer[1]
        ours = f"{statistics.median(times):>10.3f}{max(times):>10.3f}{whole:>10.3f}"
        print(f"{name:<10}{ours}{peer[0]:>12.3f}{peer[1]:>10.3f}", flush=True)
    ours = f"{statistics.median(totals):>10.3f}{max(totals):>10.3f}{our_commands:>10.3f}"
    print(f"{'total':<10}{ours}{peer_solver:>12.3f}{peer_commands:>10.3f}")
    if args.minimalloc:
        goal = 50 if copy == "original" else 30
        print_goal("solver, against MiniMalloc", peer_solver / statistics.median(totals), goal, "x")
        print_goal("whole command, against MiniMalloc", peer_commands / our_commands, 3, "x")


def cpsat_seconds(problem: Problem, limit: float) -> float | None:
    """With sizes divided by their common factor, and every core."""
    from ortools.sat.python import cp_model

    unit = math.gcd(*(buffer.size for buffer in problem.buffers))
    model, capacity = cp_model.CpModel(), (problem.capacity or 0) // unit
    offsets, times, spaces = [], [], []
    for buffer in problem.buffers:
        offsets.append(model.new_int_var(0, capacity - buffer.size // unit, ""))
        times.append(
            model.new_fixed_size_interval_var(buffer.lower, buffer.upper - buffer.lower, "")
        )
        spaces.append(model.new_fixed_size_interval_var(offsets[-1], buffer.size // unit, ""))
    model.add_no_overlap_2d(times, spaces)
    solver = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds = limit
    solver.parameters.num_workers = os.cpu_count() or 1
    if solver.solve(model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return None
    check(problem, [solver.value(offset) * unit for offset in offsets])
    return solver.wall_time


def telamalloc_seconds(problem: Problem, limit: float) -> float | None:
    result = allocate(problem, "telamalloc", time_limit=limit)
    return None if result.status == "timeout" else solved(problem, result).seconds


def run_limited(args: argparse.Namespace, part: str) -> None:
    seconds = cpsat_seconds if part == "cpsat" else telamalloc_seconds
    times = {name: seconds(problem, args.limit) for name, problem in challenging(args.data).items()}
    finished = {name: round(t, 3) for name, t in times.items() if t is not None}
    print(f"{part}: {len(finished)} of {len(times)} in {args.limit} s each: {json.dumps(finished)}")


def minimize(args: argparse.Namespace) -> None:
    for name, problem in challenging(args.data).items():
        problem = replace(problem, capacity=None)
        result = solved(problem, allocate(problem, minimize=True, time_limit=args.limit))
        bound, peak = result.lower_bound / 1024, result.peak / 1024
        print(f"{name}: {peak:.0f} KiB, bound {bound:.0f}, {result.seconds:.2f} s", flush=True)


def large(args: argparse.Namespace) -> None:
    for path in sorted(args.data.glob("idealloc/*.csv")):
        problem = read_problem(path).problem
        result = solved(problem, allocate(problem, minimize=True))
        excess = f"{result.peak / result.lower_bound - 1:.2%} over max load"
        print(f"{path.stem}: {len(problem.buffers)} buffers, {excess}, {result.seconds:.2f} s")
    rng = random.Random(0)
    starts = [rng.randrange(1000) for _ in range(1000)]
    problem = Problem([Buffer(t, t + rng.randint(1, 50), rng.randint(1, 4096)) for t in starts])
    problem = replace(problem, capacity=allocate(problem).lower_bound * 5 // 4)
    milliseconds = solved(problem, allocate(problem)).seconds * 1e3
    print_goal("1,000 random buffers, 25% to spare", milliseconds, 50, " ms", at_most=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--minimalloc", metavar="BINARY", help="a release build of the C++ peer")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--limit", type=float, default=10, help="seconds, for runs that need one")
    args = parser.parse_args()
    for part in args.parts:
        if part in COPIES:
            compare_with_minimalloc(args, part)
        elif part in ("cpsat", "telamalloc"):
            run_limited(args, part)
        else:
            (minimize if part == "minimize" else large)(args)


if __name__ == "__main__":
    main()
