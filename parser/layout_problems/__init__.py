"""Reading and writing layout selection problems."""

from layline.parser.layout_problems.writer import format_problem, write_problem

__all__ = ["format_problem", "write_problem"]
