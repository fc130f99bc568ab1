"""Reads the command traces of AttAcc's and AiM's simulators, gzipped or not."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from layline.errors import LaylineError, Location
from layline.files import place_of, read_bytes

MAX_BYTES = 1 << 31
_LONGEST_LINE = 4096
MOST_LINES = 50_000_000

Forms = Mapping[str, Sequence[str]]
"""The operands that follow each opcode. An opcode may have two words, as in `R MEM`."""


class Line(NamedTuple):
    opcode: str
    operands: tuple[int, ...]
    location: Location


def read_trace(
    path: str | os.PathLike[str], forms: Forms, ranges: Mapping[str, range]
) -> Iterator[Line]:
    """Each command, its operands within `ranges`. `-` is standard input.

    Letter case, blank lines, comments from `#`, and commas in place of spaces make no difference.
    """
    opcodes = {opcode.upper(): opcode for opcode in forms}
    prefixes = {name.split()[0] for name in opcodes if " " in name}
    file = place_of(path).file
    for number, text in _lines(path):
        words = text.partition("#")[0].replace(",", " ").upper().split()
        if not words:
            continue
        location = Location(file, number, 1, text)
        length = 2 if words[0] in prefixes else 1
        name = " ".join(words[:length]).replace(" ISR_", " ")
        if name not in opcodes:
            known = f"note: this machine's commands are {', '.join(forms)}"
            raise LaylineError(f"unknown command {name[:40]!r}", location, [known])
        fields = forms[opcodes[name]]
        if len(words) - length != len(fields):
            wanted = ", ".join(fields) or "no operands"
            cause = f"{opcodes[name]} takes {wanted}, but has {len(words) - length} operand(s)"
            raise LaylineError(cause, location)
        operands = zip(words[length:], fields, strict=True)
        values = tuple(_number(word, field, ranges[field], location) for word, field in operands)
        yield Line(opcodes[name], values, location)


def _number(word: str, field: str, allowed: range, location: Location) -> int:
    try:
        value = int(word, 16 if word.startswith("0X") else 10)
    except ValueError:
        cause = f"the {field} must be a decimal or 0x number"
    else:
        if value in allowed:
            return value
        spell = hex if word.startswith("0X") else str
        cause = f"the {field} must be from {spell(allowed[0])} to {spell(allowed[-1])}"
    column = location.source_line.upper().rfind(word) + 1
    raise LaylineError(f"{cause}, not {word.lower()[:40]!r}", location._replace(column=column))


def _lines(path: str | os.PathLike[str]) -> Iterator[tuple[int, str]]:
    data, where = read_bytes(path, MAX_BYTES, gunzip=True), place_of(path)
    if max(data.count(b"\n"), data.count(b"\r")) > MOST_LINES:
        raise LaylineError(f"a trace may hold {MOST_LINES:,} lines", where)
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig")
    del data
    try:
        for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE + 1), ""), 1):
            if len(line) > _LONGEST_LINE:
                message = f"a line may hold {_LONGEST_LINE} characters"
                raise LaylineError(message, where._replace(line=number))
            yield number, line.rstrip("\n")
    except UnicodeDecodeError:
        raise LaylineError("a trace must be UTF-8 text", where) from None
