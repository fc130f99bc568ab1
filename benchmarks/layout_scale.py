"""Solves a graph of 100,000 operators, made of copies of a model that share tensors.

python benchmarks/layout_scale.py MODEL.json.gz [--operators N] [--seed N]
"""

import argparse
import resource
import time
from pathlib import Path

from layout_instances import entangled

from layline.parser.layout_problems import read_problem
from layline.solvers.layout import solve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--operators", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    model = read_problem(args.model).problem
    problem = entangled(model, -(-args.operators // len(model.operators)), args.seed)
    start = time.process_time()
    solution = solve(problem)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(
        f"{args.model.name}: {len(problem.operators)} operators, cost {solution.cost},"
        f" bound {solution.lower_bound}, {seconds:.2f} CPU-seconds, {peak} MiB"
    )


if __name__ == "__main__":
    main()
