"""MiniMalloc's CSV: `id,lower,upper,size`, with optional alignment, offset, hint, gaps and bank."""

import csv
import difflib
import io
import re
from collections.abc import Iterator, Sequence

from layline.errors import LaylineError, Location
from layline.parser.allocation_problems.rows import ProblemFile, Row
from layline.solvers.allocation import Buffer, Gap, Problem

_REQUIRED = ("id", "lower", "upper", "size")
_OPTIONAL = ("alignment", "offset", "hint", "gaps", "bank")
_ALIASES = {"buffer": "id", "buffer_id": "id", "start": "lower", "begin": "lower", "end": "upper"}
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 100  # Lines.
_GAP = re.compile(r"(-?\d{1,19})-(-?\d{1,19})(?:@(\d{1,19}):(\d{1,19}))?")
_ZERO_FRACTION = re.compile(r"[-+]?\d{1,19}[.,]00?")  # Not 1.000, which may be a thousand.
_NUMBERS_IN_A_ROW = re.compile(r"\d\W\d|\d\W+\d+\W+\d")


class _RowError(Exception):
    """What is wrong with the line that is being read."""


def _heading(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _column(cell: str) -> str:
    return _ALIASES.get(_heading(cell), _heading(cell))


def _find_header(lines: list[str], file: str) -> tuple[int, str]:
    """The index of the line that names the columns, and its separator."""
    missing, nearest = list(_REQUIRED), 0
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in _SEPARATORS:
            names = {_column(cell.strip().strip('"')) for cell in line.split(separator)}
            absent = [name for name in _REQUIRED if name not in names]
            if not absent:
                return index, separator
            if len(absent) < len(missing):
                missing, nearest = absent, index
    message = f"the header lacks {', '.join(missing)}; it needs the columns {','.join(_REQUIRED)}"
    raise LaylineError(message, Location(file, nearest + 1, 0, lines[nearest]))


def _integer(text: str, column: str) -> int:
    try:
        return int(text)
    except ValueError:
        if _ZERO_FRACTION.fullmatch(text.strip()):
            return int(re.split("[.,]", text)[0])
        problem = f"'{text.strip()[:40]}'" if text.strip() else "empty"
        raise _RowError(f"{column} is {problem}; write a whole number in plain digits") from None


class _Columns:
    def __init__(self, header: list[str]) -> None:
        names = [_column(cell) for cell in header]
        for name in _REQUIRED:
            if name not in names:
                raise _RowError(f"the header lacks {name}")
        self.width = len(names)
        self.named = max(number for number, name in enumerate(names, 1) if name)
        self.index = {name: names.index(name) for name in (*_REQUIRED, *_OPTIONAL) if name in names}
        self.needed = max(self.index.values()) + 1
        self.inclusive = int("end" in map(_heading, header))
        absent = [name for name in _OPTIONAL if name not in names]
        for name in names:
            if name in self.index and names.count(name) > 1:
                raise _RowError(f"two columns give the {name}")
            # Other columns are ignored, so a slip here would silently drop a constraint.
            named = [word for word in re.findall("[a-z]+", name) if word in absent]
            if meant := named or difflib.get_close_matches(name, absent, 1, 0.7):
                raise _RowError(f"unknown column '{name}'; call it '{meant[0]}' or something else")

    def _optional(self, cells: list[str], name: str) -> int | None:
        text = cells[self.index[name]] if name in self.index else ""
        return _integer(text, name) if text.strip() else None

    def _gaps(self, text: str) -> Iterator[Gap]:
        for word in text.split():
            if not (match := _GAP.fullmatch(word)):
                raise _RowError(f"the gap '{word[:40]}' is not LOWER-UPPER or LOWER-UPPER@FROM:TO")
            window = (int(match[3]), int(match[4])) if match[3] else None
            yield Gap(int(match[1]), int(match[2]) + self.inclusive, window)

    def row(self, cells: list[str], slot: int, line: int) -> Row:
        if len(cells) < self.needed or "".join(cells[self.width :]).strip():
            raise _RowError(f"the row has {len(cells)} fields, and the header {self.width}")
        if "".join(cells[self.named :]).strip():
            raise _RowError("the row has a field in a column with no heading")
        index = self.index
        lower = _integer(cells[index["lower"]], "lower")
        upper = _integer(cells[index["upper"]], "upper") + self.inclusive
        size = _integer(cells[index["size"]], "size")
        buffer, hint = Buffer(lower, upper, size), None
        if len(index) > len(_REQUIRED):
            alignment, offset, hint, bank = (
                self._optional(cells, name) for name in ("alignment", "offset", "hint", "bank")
            )
            gaps = tuple(self._gaps(cells[index["gaps"]])) if "gaps" in index else ()
            alignment = 1 if alignment is None else alignment
            buffer = Buffer(lower, upper, size, alignment, offset, gaps, bank)
        name = cells[index["id"]].strip()
        if fault := buffer.fault():
            raise _RowError(f"buffer '{name}': {fault}")
        return Row(name, buffer, slot, None if hint is None or hint < 0 else hint, line)


def _is_total(row: Row, others: Sequence[Row]) -> bool:
    named = re.fullmatch(r"(grand )?totals?:?|sum:", row.id, re.IGNORECASE)
    return bool(named) and row.buffer.size == sum(other.buffer.size for other in others)


def read_csv(text: str, file: str) -> ProblemFile:
    """A column named `end` is inclusive, and then so are the ends of gaps."""
    lines = [*text.split("\n"), ""]  # Only an open quote makes a row reach the last one.
    skipped, separator = _find_header(lines, file)
    records = csv.reader(
        (line + "\n" for line in lines[skipped:]),
        delimiter=separator,
        skipinitialspace=True,
    )
    rows: list[Row] = []
    line, after_blank = skipped + 1, False
    try:
        columns = _Columns(next(records))
        if skipped + records.line_num == len(lines):
            raise _RowError("a quote in the header is never closed")
        line = skipped + records.line_num + 1
        for cells in records:
            if line < skipped + records.line_num == len(lines):
                raise _RowError("a quote in this row is never closed")
            filled = [cell for cell in cells if cell.strip()]
            # MiniMalloc stops at a blank line, so notes may follow one. Buffers there still count.
            is_note = after_blank and len(filled) == 1 and not _NUMBERS_IN_A_ROW.search(filled[0])
            if filled and not is_note:
                rows.append(columns.row(cells, len(rows), line))
            after_blank = is_note or not filled
            line = skipped + records.line_num + 1
        if rows and _is_total(rows[-1], rows[:-1]):
            line = rows[-1].line
            raise _RowError("this row adds up the others; remove it, or give it another id")
    except (_RowError, csv.Error) as error:
        raise LaylineError(str(error), Location(file, line, 0, lines[line - 1])) from None
    return ProblemFile(Problem([row.buffer for row in rows]), rows)


def _format_gaps(gaps: Sequence[Gap]) -> str:
    return " ".join(
        f"{lower}-{upper}" + (f"@{window[0]}:{window[1]}" if window else "")
        for lower, upper, window in gaps
    )


def format_csv(rows: Sequence[Row], offsets: Sequence[int]) -> str:
    """The rows with their offsets. As in MiniMalloc, optional columns appear only when used."""
    buffers = [row.buffer for row in rows]
    columns: dict[str, Sequence[object]] = {
        "id": [row.id for row in rows],
        "lower": [buffer.lower for buffer in buffers],
        "upper": [buffer.upper for buffer in buffers],
        "size": [buffer.size for buffer in buffers],
    }
    for name, default, values in (
        ("alignment", 1, [buffer.alignment for buffer in buffers]),
        ("hint", -1, [-1 if row.hint is None else row.hint for row in rows]),
        ("gaps", "", [_format_gaps(buffer.gaps) for buffer in buffers]),
        ("bank", None, [buffer.bank for buffer in buffers]),
    ):
        if any(value != default for value in values):
            columns[name] = values
    columns["offset"] = [offsets[row.slot] for row in rows]
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(zip(*columns.values(), strict=True))
    return output.getvalue()
