"""Opens a problem file and tells its format from its contents."""

import os
from typing import NamedTuple

from layline.files import read_text
from layline.parser.layout_problems.cfn import read_cfn
from layline.parser.layout_problems.document import Document
from layline.parser.layout_problems.iopddl import read_iopddl
from layline.parser.layout_problems.trainium import read_trainium
from layline.solvers.layout import Problem, Solution

MAX_BYTES = 1 << 31


class ProblemFile(NamedTuple):
    problem: Problem
    variables: int
    """How many of the problem's variables, the first ones, are the file's own."""

    def assignment(self, solution: Solution) -> list[int]:
        return self.problem.layouts_of(solution.rows)[: self.variables].tolist()


def read_problem(path: str | os.PathLike[str]) -> ProblemFile:
    """Reads `layout-cfn-1`, IOPDDL's JSON or a Trainium dump, each plain or gzipped."""
    file = os.fspath(path)
    text = read_text(file, MAX_BYTES, gunzip=True)
    if not text.lstrip().startswith(("{", "[")):
        problem = read_trainium(text, file)
        return ProblemFile(problem, len(problem.domains))
    document = Document(text, file)
    if "problem" in document.get((), dict):
        problem = read_iopddl(document)
        return ProblemFile(problem, len(problem.operators))
    problem = read_cfn(document)
    return ProblemFile(problem, len(problem.domains))
