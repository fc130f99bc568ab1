"""Decides whether a problem is feasible, and finds the operators in conflict if it is not."""

from contextlib import suppress

import numpy as np
from pysat.solvers import Solver

from layline.solvers.layout.budget import Budget, Expired
from layline.solvers.layout.maxsat import decide
from layline.solvers.layout.problem import InfeasibleError, Problem
from layline.solvers.layout.ragged import argminima, starts_of

_MOST_SHRUNK = 500
"""A larger conflict is reported as the SAT solver found it."""


def _add_clauses(solver: Solver, problem: Problem) -> None:
    """Literal i + 1 says that operator i needs a row; those for rows and layouts follow."""
    count = len(problem.operators)
    rows = (problem.row_starts + count + 1).tolist()
    layouts = (
        starts_of(np.array(problem.domains, np.int64)) + count + len(problem.row_costs) + 1
    ).tolist()
    for index, op in enumerate(problem.operators):
        solver.add_clause([-(index + 1), *range(rows[index], rows[index] + len(op.costs))])
        for variable, column in zip(op.variables, op.columns, strict=True):
            for row, layout in enumerate(column, rows[index]):
                solver.add_clause([-row, layouts[variable] + layout])
    impossible = [
        [(a, b) for a, row in enumerate(matrix) for b, cost in enumerate(row) if cost is None]
        for matrix in problem.matrices
    ]
    for tensor in problem.tensors:
        for use in tensor.uses:
            for a, b in impossible[tensor.matrix]:
                if a < problem.domains[tensor.source] and b < problem.domains[use]:
                    solver.add_clause([-(layouts[tensor.source] + a), -(layouts[use] + b)])


def feasible_rows(problem: Problem, budget: Budget) -> list[int]:
    """Some selection, whatever its cost and usage.

    If there is none, the error names operators that cannot all have a row, though without any
    one of them the rest can. Raises `Expired`.
    """
    count = len(problem.operators)
    with Solver(name="g3") as solver:
        _add_clauses(solver, problem)
        if decide(solver, range(1, count + 1), budget):
            literals = np.array(solver.get_model())[count : count + len(problem.row_costs)]
            return argminima(literals < 0, problem.row_counts).tolist()
        core = sorted(solver.get_core() or [])
        with suppress(Expired):
            for candidate in core if len(core) <= _MOST_SHRUNK else ():
                rest = [literal for literal in core if literal != candidate]
                if not decide(solver, rest, budget):
                    core = rest
    operators = [literal - 1 for literal in core]
    raise InfeasibleError.among(problem, operators, "no conversions can join the layouts of")
