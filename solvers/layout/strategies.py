"""The entry point."""

from layline.errors import LaylineError
from layline.solvers.layout import dp
from layline.solvers.layout.budget import Budget
from layline.solvers.layout.encoding import encode
from layline.solvers.layout.problem import InfeasibleError, Problem, Solution

STRATEGIES = ("optimal", "dp", "maxsat", "greedy", "local", "rule")


def solve(problem: Problem, strategy: str = "optimal", time_limit: float | None = None) -> Solution:
    if strategy not in ("optimal", "dp"):
        raise LaylineError(f"layout strategy '{strategy}' is not available")
    budget = Budget()
    if empty := [i for i, op in enumerate(problem.operators) if not op.costs]:
        raise InfeasibleError.among(problem, empty, "no layout suits")
    network = encode(problem)
    plan = dp.plan(network, float("inf"))
    if plan is None:
        raise LaylineError("the graph is too wide for dp")
    rows = dp.run(network, plan, budget)[: len(problem.operators)].tolist()
    cost = problem.cost_of(rows)
    if cost is None:
        raise InfeasibleError.among(problem, range(len(rows)), "no layouts suit all of")
    return Solution(rows, cost, cost, budget.seconds)
