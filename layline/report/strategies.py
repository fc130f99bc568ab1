"""Solves one layout problem with every strategy."""

from typing import NamedTuple

from layline.errors import LaylineError
from layline.solvers.layout import STRATEGIES, Problem, Solution, solve


class Outcome(NamedTuple):
    strategy: str
    solution: Solution | None = None
    op_cost: int = 0
    """The rest of the solution's cost is that of conversions."""
    failure: str = ""


class Comparison(NamedTuple):
    outcomes: list[Outcome]
    bound: int
    """No choice of layouts costs less."""

    @property
    def is_proved(self) -> bool:
        return any(each.solution and each.solution.cost == self.bound for each in self.outcomes)

    def gap(self, solution: Solution) -> float:
        return (solution.cost - self.bound) / max(1, self.bound)


def compare_strategies(
    problem: Problem, used: str, known: Solution, time_limit: float | None
) -> Comparison:
    outcomes = []
    for strategy in STRATEGIES:
        try:
            solution = known if strategy == used else solve(problem, strategy, time_limit)
        except LaylineError as error:
            outcomes.append(Outcome(strategy, failure=error.message))
            continue
        if solution.interrupted:
            raise KeyboardInterrupt
        rows = zip(problem.operators, solution.rows, strict=True)
        outcomes.append(Outcome(strategy, solution, sum(op.costs[row] for op, row in rows)))
    return Comparison(
        outcomes, max(each.solution.lower_bound for each in outcomes if each.solution)
    )
