"""The values of a model's state arguments."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from layline.dialects.layout import Layout
from layline.errors import LaylineError

Key = int | str


class Slot(NamedTuple):
    """One state argument."""

    buffer: np.ndarray
    layout: Layout
    shape: tuple[int, ...]
    result: int
    """The number of the result that updates it."""
    convert: Callable[[Any], np.ndarray]
    """Checks a user's value."""

    def read(self) -> np.ndarray:
        return np.array(self.layout.unpack(self.buffer, self.shape), order="C")

    def write(self, value: np.ndarray) -> None:
        self.layout.pack(value, out=self.buffer)

    def clear(self) -> None:
        self.write(np.broadcast_to(np.zeros((), self.buffer.dtype), self.shape))


class State(Mapping[Key, np.ndarray]):
    """Reads give a row-major copy, and assignments copy a value in. Each starts as zeros.

    A key is an argument's index or `argN`, or the name that it was given.
    """

    def __init__(self, slots: Mapping[Key, Slot]) -> None:
        self.slots = dict(slots)
        self.lock = threading.RLock()
        """Held during a call, so that calls and accesses from several threads take turns."""
        _LIVING[id(self)] = self

    def __getitem__(self, key: Key) -> np.ndarray:
        with self.lock:
            return self._slot(key).read()

    def __setitem__(self, key: Key, value: Any) -> None:
        slot = self._slot(key)
        array = slot.convert(value)
        with self.lock:
            slot.write(array)

    def __contains__(self, key: object) -> bool:
        return _normalised(key) in self.slots

    def __iter__(self) -> Iterator[Key]:
        return iter(self.slots)

    def __len__(self) -> int:
        return len(self.slots)

    def __repr__(self) -> str:
        return f"<layline state of {list(self.slots)}>"

    def reset(self) -> None:
        """Makes every element zero."""
        with self.lock:
            for slot in self.slots.values():
                slot.clear()

    def layout(self, key: Key) -> Layout:
        return self._slot(key).layout

    def rename(self, names: Mapping[Any, Key]) -> None:
        self.slots = {names.get(key, key): slot for key, slot in self.slots.items()}

    def _slot(self, key: Key) -> Slot:
        if key not in self:
            known = ", ".join(f"arg{k}" if isinstance(k, int) else k for k in self.slots)
            raise _UnknownKeyError(f"{key!r} is not state; the model keeps {known or 'nothing'}")
        return self.slots[_normalised(key)]


class _UnknownKeyError(LaylineError, KeyError):
    pass


def _normalised(key: Any) -> Any:
    digits = key.removeprefix("arg") if isinstance(key, str) else ""
    return int(digits) if digits.isdecimal() else key


_LIVING = weakref.WeakValueDictionary[int, State]()


def _renew_locks() -> None:
    """The thread that held one may not exist in a forked child."""
    for state in _LIVING.values():
        state.lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
