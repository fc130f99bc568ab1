"""Reading and writing buffer allocation problems: MiniMalloc's CSV and PyPTO's JSON."""

import os

from layline.errors import LaylineError, Location
from layline.files import read_text
from layline.parser.allocation_problems.minimalloc import format_csv, read_csv
from layline.parser.allocation_problems.rows import ProblemFile, Row

__all__ = ["ProblemFile", "Row", "format_csv", "read_problem"]

MAX_BYTES = 1 << 28


def read_problem(path: str | os.PathLike[str], pool: str | None = None) -> ProblemFile:
    """Reads either format. `pool` picks one memory, by id or name, of a capture with several."""
    file = os.fspath(path)
    text = read_text(file, MAX_BYTES)
    if text.lstrip().startswith("{") or file.lower().endswith(".json"):
        from layline.parser.allocation_problems.pypto import read_pypto  # Slow to import.

        return read_pypto(text, file, pool)
    if pool is not None:
        raise LaylineError("a CSV file has no pools to choose from", Location(file))
    return read_csv(text, file)
