"""Finds and validates the TOML files that describe machines."""

import difflib
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from layline.errors import LaylineError, Location
from layline.files import read_text

_SIZE_LIMIT = 16 << 10  # On a long dotted key, tomllib takes quadratic memory.


class MachineFile:
    """A machine's settings. Each getter checks one and reports a mistake at its line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._asked: set[str] = set()
        text = read_text(path, _SIZE_LIMIT)
        self._lines = text.split("\n")
        self._settings = self._parse(text)

    @classmethod
    def find(cls, machine: str, folder: Path, also: Sequence[str] = ()) -> MachineFile:
        """Opens a machine of `folder` by name, or any file by path.

        `also` lists the names that the caller resolves itself, for the error message.
        """
        built_in = {path.stem: path for path in folder.glob("*.toml")}
        if machine.lower() in built_in:
            return cls(built_in[machine.lower()])
        if machine.lower().endswith(".toml") or os.path.isfile(machine):
            return cls(Path(machine))
        known = ", ".join(sorted([*built_in, *also]))
        raise LaylineError(f"unknown machine '{machine}'; give a TOML file or one of {known}")

    def integer(self, key: str, low: int, high: int) -> int:
        return self._in_range(key, self._get(key, (int,), "an integer"), low, high)

    def number(self, key: str, low: float, high: float) -> float:
        return float(self._in_range(key, self._get(key, (int, float), "a number"), low, high))

    def flag(self, key: str) -> bool:
        return self._get(key, (bool,), "true or false")

    def text(self, key: str) -> str:
        return self._get(key, (str,), "a string")

    def texts(self, key: str) -> tuple[str, ...]:
        values = self._get(key, (list,), "a list of strings")
        if not all(isinstance(value, str) for value in values):
            raise self.error(key, f"'{key}' must be a list of strings")
        return tuple(values)

    def reject_unknown_settings(self) -> None:
        """Call after the last getter, so that a misspelt setting is not silently ignored."""
        for key in self._settings:
            if key not in self._asked:
                raise self.error(key, f"unknown setting '{key}'")

    def error(self, key: str, message: str) -> LaylineError:
        """An error located at the line that sets `key`."""
        assignment = re.compile(rf"\s*\[?[\"']?({re.escape(key)})[\"']?\s*[=\].]")
        for number, line in enumerate(self._lines, 1):
            if found := assignment.match(line):
                column = found.start(1) + 1
                return LaylineError(message, Location(str(self.path), number, column, line))
        return LaylineError(message, Location(str(self.path)))

    def _parse(self, text: str) -> dict[str, Any]:
        location = Location(str(self.path))
        try:
            return tomllib.loads(text)
        except RecursionError:
            raise LaylineError("invalid TOML: nested too deeply", location) from None
        except ValueError as error:
            cause = str(error)
            if found := re.search(r" \(at line (\d+), column (\d+)\)", cause):
                line, column = int(found[1]), int(found[2])
                location = Location(str(self.path), line, column, self._lines[line - 1])
                cause = cause[: found.start()]
            raise LaylineError(f"invalid TOML: {cause}", location) from None

    def _get(self, key: str, kinds: tuple[type, ...], description: str) -> Any:
        self._asked.add(key)
        if key not in self._settings:
            unread = [name for name in self._settings if name not in self._asked]
            for near in difflib.get_close_matches(key, unread, n=1, cutoff=0.92):
                raise self.error(near, f"missing setting '{key}'; is '{near}' meant to be it?")
            raise self.error(key, f"missing setting '{key}'")
        value = self._settings[key]
        if type(value) not in kinds:
            raise self.error(key, f"'{key}' must be {description}")
        return value

    def _in_range(self, key: str, value: Any, low: float, high: float) -> Any:
        if not low <= value <= high:
            raise self.error(key, f"'{key}' must be between {low} and {high}, not {value}")
        return value
