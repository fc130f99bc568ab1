"""Reading and writing buffer allocation problems: MiniMalloc's CSV and PyPTO's JSON."""

import os
from pathlib import Path

from layline.errors import LaylineError, Location
from layline.parser.allocation_problems.minimalloc import format_csv, read_csv
from layline.parser.allocation_problems.rows import ProblemFile, Row

__all__ = ["ProblemFile", "Row", "format_csv", "read_problem"]

MAX_BYTES = 1 << 28


def _text_of(file: str) -> str:
    try:
        with Path(file).open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise LaylineError(f"cannot read: {error.strerror}", Location(file)) from None
    except UnicodeDecodeError:
        raise LaylineError("the file is not UTF-8 text", Location(file)) from None
    if len(text) > MAX_BYTES:
        raise LaylineError(f"the file is larger than {MAX_BYTES >> 20} MiB", Location(file))
    return text


def read_problem(path: str | os.PathLike[str], pool: str | None = None) -> ProblemFile:
    """Reads either format. `pool` picks one memory, by id or name, of a capture with several."""
    file = os.fspath(path)
    text = _text_of(file)
    if text.lstrip().startswith("{"):
        from layline.parser.allocation_problems.pypto import read_pypto  # Slow to import.

        return read_pypto(text, file, pool)
    if pool is not None:
        raise LaylineError("a CSV file has no pools to choose from", Location(file))
    return read_csv(text, file)
