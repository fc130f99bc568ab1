"""A batch of arrays of different sizes, stored end to end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layline.errors import LaylineError


@dataclass(frozen=True, eq=False)
class Ragged:
    """Slice `b` is `values[offsets[b] : offsets[b + 1]]`.

    Slices with a ragged dimension that is not their first are stored flattened up to it. `shapes`
    then holds each one's shape as a row. A model checks the offsets when it is called.
    """

    values: Any
    offsets: Any
    shapes: np.ndarray | None = None

    @classmethod
    def from_lengths(cls, values: Any, lengths: Sequence[int] | np.ndarray) -> Ragged:
        lengths = np.asarray(lengths)
        if lengths.size and lengths.dtype.kind not in "iu":
            raise LaylineError(f"lengths must be integers, not {lengths.dtype}")
        return cls(values, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    @property
    def lengths(self) -> np.ndarray:
        """The number of rows of `values` in each slice."""
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, number: int | slice) -> Any:
        """A view of one slice, or a list of several."""
        if isinstance(number, slice):
            return [self[each] for each in range(len(self))[number]]
        number = range(len(self))[number]
        rows = self.values[int(self.offsets[number]) : int(self.offsets[number + 1])]
        return rows if self.shapes is None else rows.reshape(tuple(map(int, self.shapes[number])))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))
