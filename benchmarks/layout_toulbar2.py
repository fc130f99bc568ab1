"""Times `optimal` beside pytoulbar2, which gets its best setting for each instance.

    python benchmarks/layout_toulbar2.py FOLDER [NAME...] [--seeds 0 1 2]

FOLDER holds `layout-cfn-1` files. Seed 0 is a file's own costs. Both solvers are timed from a
model in memory to the proof, and the costs must agree. A timeout counts as the limit.
"""

import argparse
import multiprocessing
from itertools import combinations
from pathlib import Path
from statistics import geometric_mean, median
from time import process_time

import pytoulbar2
from layout_instances import reseeded

from layline.parser.layout_problems import read_problem
from layline.solvers.layout import Problem, solve

SETTINGS = ("default", "btd", "vac", "eliminate")
TOP = 10**12


def _model(problem: Problem, setting: str) -> pytoulbar2.CFN:
    """A variable for each operator, and one for the set of layouts of each shared tensor."""
    model = pytoulbar2.CFN(TOP, vac=int(setting == "vac"))
    if setting == "btd":
        model.Option.btdMode = 1
        model.Option.setVarOrder("-3")  # Minimum fill-in.
    if setting == "eliminate":
        model.Option.elimDegree_preprocessing = 8
    owner, column = {}, {}
    for index, op in enumerate(problem.operators):
        model.AddVariable(f"op{index}", range(len(op.costs)))
        model.AddFunction([index], list(op.costs))
        for variable, layouts in zip(op.variables, op.columns, strict=True):
            owner[variable], column[variable] = index, layouts
    for index, tensor in enumerate(problem.tensors):
        matrix = [[TOP if c is None else c for c in row] for row in problem.matrices[tensor.matrix]]
        produced, uses = column[tensor.source], tensor.uses
        if len(uses) == 1:
            costs = [matrix[a][b] for a in produced for b in column[uses[0]]]
            model.AddFunction([owner[tensor.source], owner[uses[0]]], costs)
        elif uses:
            asked = sorted({layout for use in uses for layout in column[use]})
            sets = [
                s for n in range(min(len(uses), len(asked))) for s in combinations(asked, n + 1)
            ]
            chosen = model.AddVariable(f"set{index}", range(len(sets)))
            costs = [min(TOP, sum(matrix[a][b] for b in s)) for a in produced for s in sets]
            model.AddFunction([owner[tensor.source], chosen], costs)
            for use in uses:
                costs = [0 if b in s else TOP for b in column[use] for s in sets]
                model.AddFunction([owner[use], chosen], costs)
    return model


def _toulbar2(problem: Problem, setting: str, limit: float, runs: int) -> tuple[float, int] | None:
    """Median seconds, and the cost. Its options are global, so each setting gets a process."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child() -> None:
        for _ in range(runs):
            model = _model(problem, setting)
            sender.send("built")
            start = process_time()
            cost = model.Solve()[1]
            sender.send((process_time() - start, round(cost)))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    results = []
    while len(results) < runs and receiver.recv() and receiver.poll(limit):
        results.append(receiver.recv())
        if results[-1][0] > 0.3:  # Long runs vary little.
            break
    process.kill()
    process.join()
    return (median(seconds for seconds, _ in results), results[0][1]) if results else None


def _ours(problem: Problem, runs: int) -> tuple[float, int]:
    solutions = [solve(problem) for _ in range(runs)]
    assert solutions[0].optimal
    return median(solution.seconds for solution in solutions), solutions[0].cost


def compare(name: str, problem: Problem, limit: float, runs: int) -> float:
    ours, cost = _ours(problem, runs)
    best, theirs = None, limit
    for setting in SETTINGS:
        if result := _toulbar2(problem, setting, min(limit, 1.5 * theirs + 0.02), runs):
            assert result[1] == cost, f"{name}: toulbar2 found {result[1]}, not {cost}"
            if result[0] < theirs:
                best, theirs = setting, result[0]
    ratio = theirs / ours
    print(
        f"{name:20} {len(problem.operators):7} {cost:9} {ours * 1e3:9.1f}"
        f" {theirs * 1e3:9.1f} {best or 'timeout':9} {ratio:6.1f}x",
        flush=True,
    )
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--limit", type=float, default=10, help="seconds for a toulbar2 run")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    print(f"{'instance':20} {'ops':>7} {'cost':>9} {'ours ms':>9} {'peer ms':>9} setting")
    ratios = []
    for path in sorted(args.folder.glob("*.json*")):
        name = path.name.partition(".")[0]
        if name in args.names or not args.names:
            given = read_problem(path).problem
            for seed in args.seeds:
                problem = reseeded(given, seed) if seed else given
                ratios.append(compare(f"{name}/{seed}", problem, args.limit, args.runs))
    print(f"geometric mean: {geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
