"""`layline solve`: layout selection on a problem file."""

import argparse
import gc
import json
import math
import sys

from layline.errors import located_at
from layline.files import place_of
from layline.interrupts import raising_on_interrupt
from layline.parser.layout_problems import read_problem
from layline.solvers.layout import STRATEGIES, solve


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number of seconds")
    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "problem", help="layout-cfn-1 or IOPDDL JSON, or a Trainium dump; plain or gzipped"
    )
    parser.add_argument(
        "--strategy", "--layout", choices=STRATEGIES, default="optimal", help="default: optimal"
    )
    parser.add_argument(
        "--time-limit",
        type=_seconds,
        metavar="SECONDS",
        help="return the best answer by then (default: a fixed count of steps)",
    )
    parser.add_argument(
        "--no-usage-limit", action="store_true", help="ignore the file's limit on live bytes"
    )
    parser.add_argument(
        "--json", action="store_true", help="print one object, with the selection itself"
    )


def run(args: argparse.Namespace) -> int:
    gc.disable()  # Reading makes millions of lists and no cycles.
    try:
        file = read_problem(args.problem)
        gc.freeze()
    finally:
        gc.enable()
    problem = file.problem.with_limit(None) if args.no_usage_limit else file.problem
    with located_at(place_of(args.problem)), raising_on_interrupt():
        solution = solve(problem, args.strategy, args.time_limit)

    if args.json:
        report = {
            "strategy": args.strategy,
            "cost": solution.cost,
            "lower_bound": solution.lower_bound,
            "gap": solution.gap,
            "optimal": solution.optimal,
            "interrupted": solution.interrupted,
            "seconds": solution.seconds,
            "assignment": file.assignment(solution),
            "rows": solution.rows,
        }
        print(json.dumps(report))
        return 0
    status = "optimal" if solution.optimal else f"gap {100 * solution.gap:.3g}%"
    sys.stdout.write(
        f"cost         {solution.cost} ({status})\n"
        f"lower bound  {solution.lower_bound}\n"
        f"seconds      {solution.seconds:.3f}{' (interrupted)' * solution.interrupted}\n"
    )
    return 0
