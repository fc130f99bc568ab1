"""Compares `optimal` with the best entry of the IOPDDL contest, under the usage limit.

    python benchmarks/layout_iopddl.py FOLDER [LETTER...] [--time-limit 60]

FOLDER holds asplos-2025-iopddl-*.json.gz from github.com/google/iopddl, and
iopddl_final_results.csv from github.com/asplos-contest/2025.
"""

import argparse
import csv
import gzip
import json
from collections import Counter
from itertools import accumulate
from pathlib import Path

from layline.parser.layout_problems import read_problem
from layline.solvers.layout import solve


def checked_cost(path: Path, strategies: list[int]) -> int:
    """The contest's score, from the file itself rather than from our reading of it."""
    problem = json.loads(gzip.decompress(path.read_bytes()))["problem"]
    nodes, edges = problem["nodes"], problem["edges"]
    cost = sum(costs[s] for costs, s in zip(nodes["costs"], strategies, strict=True))
    for (a, b), costs in zip(edges["nodes"], edges["costs"], strict=True):
        cost += costs[strategies[a] * len(nodes["costs"][b]) + strategies[b]]
    changes = Counter[int]()
    for (start, end), usages, s in zip(
        nodes["intervals"], nodes["usages"], strategies, strict=True
    ):
        if start < end:
            changes[start] += usages[s]
            changes[end] -= usages[s]
    assert max(accumulate(changes[t] for t in sorted(changes))) <= problem["usage_limit"]
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("letters", nargs="*")
    parser.add_argument("--time-limit", type=float, default=60)
    args = parser.parse_args()
    with (args.folder / "iopddl_final_results.csv").open(encoding="utf-8-sig") as stream:
        entries = list(csv.DictReader(stream))
    for path in sorted(args.folder.glob("asplos-2025-iopddl-?.json.gz")):
        letter = path.name.partition(".")[0][-1]
        if letter in args.letters or not args.letters:
            file = read_problem(path)
            solution = solve(file.problem, time_limit=args.time_limit)
            assert checked_cost(path, file.assignment(solution)) == solution.cost
            best = min(int(e[letter]) for e in entries if e[letter].isdecimal() and int(e[letter]))
            print(
                f"{letter}: cost {solution.cost}, best entry {best},"
                f" ratio {solution.cost / best:.4f}, gap {solution.gap:.2%},"
                f" {solution.seconds:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
