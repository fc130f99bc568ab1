"""Opens a problem file and tells its format from its contents."""

import gzip
import os
import zlib
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from layline.errors import LaylineError, Location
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


def _text_of(file: str) -> str:
    try:
        with Path(file).open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=BytesIO(data)).read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise LaylineError("a problem file may hold at most 2 GiB of text", Location(file))
        return data.decode("utf-8-sig")
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise LaylineError(f"cannot read: {cause}", Location(file)) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LaylineError("the file is not UTF-8 text", Location(file, line)) from None


def read_problem(path: str | os.PathLike[str]) -> ProblemFile:
    """Reads `layout-cfn-1`, IOPDDL's JSON or a Trainium dump, each plain or gzipped."""
    file = os.fspath(path)
    text = _text_of(file)
    if not text.lstrip().startswith(("{", "[")):
        problem = read_trainium(text, file)
        return ProblemFile(problem, len(problem.domains))
    document = Document(text, file)
    if "problem" in document.get((), dict):
        problem = read_iopddl(document)
        return ProblemFile(problem, len(problem.operators))
    problem = read_cfn(document)
    return ProblemFile(problem, len(problem.domains))
