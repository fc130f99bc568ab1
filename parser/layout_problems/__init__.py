"""Reading and writing layout selection problems."""

from layline.parser.layout_problems.reader import ProblemFile, read_problem
from layline.solvers.layout.writer import format_problem, write_problem

__all__ = ["ProblemFile", "format_problem", "read_problem", "write_problem"]
