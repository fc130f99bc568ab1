"""Checked access to a JSON file, with errors that point at the offending value."""

import json
import re
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from layline.errors import LaylineError, Location
from layline.solvers.layout.problem import MAX_COST

Path = tuple[str | int, ...]
"""The keys and indices that lead from the root to a value."""

_SEPARATORS = re.compile(r"[\s,:]*")
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}


def _exact(text: str) -> float:
    """Keeps the last digits of a large whole number that is written like `1.5e18`."""
    value = float(text)
    if 2**53 <= abs(value) <= 2**64 and (exact := Decimal(text)) == int(exact):
        return int(exact)
    return value


class Document:
    def __init__(self, text: str, file: str) -> None:
        self._text = text
        self._file = file
        try:
            self.root: Any = json.loads(text, parse_float=_exact)
        except json.JSONDecodeError as error:
            raise LaylineError(f"invalid JSON: {error.msg}", self._location(error.pos)) from None
        except RecursionError:
            raise LaylineError("the JSON is nested too deeply", Location(file, 1)) from None
        except ValueError:
            raise LaylineError("a number has too many digits", Location(file)) from None

    def _location(self, offset: int) -> Location:
        start = self._text.rfind("\n", 0, offset) + 1
        line = self._text[start : offset + 200].partition("\n")[0]
        return Location(self._file, self._text.count("\n", 0, start) + 1, offset - start + 1, line)

    def _skip(self, offset: int) -> int:
        match = _SEPARATORS.match(self._text, offset)
        return match.end() if match else offset

    def _offset_of(self, path: Path) -> int:
        decode = json.JSONDecoder().raw_decode
        offset = self._skip(0)
        for step in path:
            offset, index, found = self._skip(offset + 1), 0, offset
            while self._text[offset] not in "]}":  # Of equal keys, the last one counts.
                key = index
                if isinstance(step, str):
                    key, end = decode(self._text, offset)
                    offset = self._skip(end)
                if key == step:
                    found = offset
                offset, index = self._skip(decode(self._text, offset)[1]), index + 1
            offset = found
        return offset

    def error(self, path: Path, message: str) -> LaylineError:
        name = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in path).lstrip(".")
        location = self._location(self._offset_of(path))
        return LaylineError(f"{name or 'the file'} {message}", location)

    def get(self, path: Path, kind: type = object, default: Any = ...) -> Any:
        """The value at `path`. With a default, it may be absent or null."""
        value = self.root
        for depth, step in enumerate(path):
            if isinstance(step, str):
                if not isinstance(value, dict):
                    raise self.error(path[:depth], "must be an object")
                if default is not ... and value.get(step) is None:
                    return default
                if step not in value:
                    raise self.error(path[:depth], f'lacks "{step}"')
            value = value[step]
        if not isinstance(value, kind):
            raise self.error(path, f"must be {_KINDS[kind]}")
        return value

    def refuse_misspelt(self, path: Path, optional: str) -> None:
        """Unknown keys are ignored, so a slip in an optional one would drop it silently."""
        given = self.get(path, dict)
        for key in () if optional in given else given:
            if get_close_matches(key.lower(), [optional], 1, 0.75):
                raise self.error((*path, key), f'is not a known key; write "{optional}"')

    def items(self, path: Path, length: int | None = None) -> list[Any]:
        values = self.get(path, list)
        if length is not None and len(values) != length:
            raise self.error(path, f"must have {length} entries, not {len(values)}")
        return values

    def number(self, path: Path, below: int = MAX_COST + 1, least: int = 0) -> int:
        value = self.get(path)
        if type(value) is float and value.is_integer():  # As in 1e18.
            value = int(value)
        if type(value) is not int or not least <= value < below:
            if below <= least:
                raise self.error(path, "refers to a list that is empty")
            last = "2^63 - 1" if below > MAX_COST else below - 1
            raise self.error(path, f"must be a whole number from {least} to {last}")
        return value

    def numbers(
        self, path: Path, length: int | None = None, below: int = MAX_COST + 1, least: int = 0
    ) -> list[int]:
        values = self.items(path, length)
        if are_numbers(values, below, least):
            return values
        return [self.number((*path, i), below, least) for i in range(len(values))]


def are_numbers(values: Any, below: int = MAX_COST + 1, least: int = 0) -> bool:
    """A quick check of a whole list; `Document.number` then finds the culprit."""
    return set(map(type, values)) == {int} and min(values) >= least and max(values) < below
