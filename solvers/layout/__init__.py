"""Layout selection on plain data: see docs/layout-solver.md."""

from layline.solvers.layout.builder import ProblemBuilder, Row
from layline.solvers.layout.problem import InfeasibleError, Operator, Problem, Solution, Tensor
from layline.solvers.layout.strategies import STRATEGIES, solve

__all__ = [
    "STRATEGIES",
    "InfeasibleError",
    "Operator",
    "Problem",
    "ProblemBuilder",
    "Row",
    "Solution",
    "Tensor",
    "solve",
]
