"""Vectorised work on many short lists that are stored end to end in one array."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

CHUNK = 1 << 15
"""Elements to work on at once: their temporaries stay in cache, and their memory is reused."""


_RAMP = np.arange(2 * CHUNK)


def _ramp(length: int) -> Array:
    """`np.arange(length)`, only to be read."""
    return _RAMP[:length] if length <= len(_RAMP) else np.arange(length)


def starts_of(lengths: Array) -> Array:
    return lengths.cumsum() - lengths


def ranges(starts: Array, lengths: Array) -> Array:
    """`range(start, start + length)` for each pair, end to end."""
    result = (starts - starts_of(lengths)).repeat(lengths)
    result += _ramp(len(result))
    return result


def chunks(lengths: Array) -> list[slice]:
    """Cuts the lists into runs of about `CHUNK` elements."""
    ends = lengths.cumsum()
    if not len(ends) or ends[-1] <= CHUNK:
        return [slice(0, len(ends))]
    cuts = {0, len(ends), *ends.searchsorted(np.arange(CHUNK, ends[-1], CHUNK)).tolist()}
    return [slice(a, b) for a, b in pairwise(sorted(cuts))]


def gather(source: Array, starts: Array, lengths: Array, out: Array) -> Array:
    """Copies `source[ranges(starts, lengths)]` to the front of `out`, and returns that."""
    done = 0
    for chunk in chunks(lengths):
        cells = ranges(starts[chunk], lengths[chunk])
        out[done : done + len(cells)] = source.take(cells)
        done += len(cells)
    return out


def enumerated(lengths: Array) -> tuple[Array, Array]:
    """For each element, the list that holds it and its position there."""
    lists = _ramp(len(lengths)).repeat(lengths)
    return lists, _ramp(len(lists)) - starts_of(lengths)[lists]


def minima(values: Array, starts: Array) -> Array:
    """The least of each list. No list may be empty."""
    return np.minimum.reduceat(values, starts)


def argminima(values: Array, lengths: Array) -> Array:
    """The position of the first least element in each list. No list may be empty."""
    starts = starts_of(lengths)
    least = (values == minima(values, starts).repeat(lengths)).nonzero()[0]
    return least[least.searchsorted(starts)] - starts


def matrix_cells(offsets: Array, heights: Array, widths: Array, transposed: Array) -> Array:
    """Where the cells of some matrices lie, row by row. Those `transposed` are stored by column."""
    owner, row = enumerated(heights)
    row_starts = offsets[owner] + row * np.where(transposed, 1, widths)[owner]
    lengths, steps = widths[owner], np.where(transposed, heights, 1)[owner]
    cells = steps.repeat(lengths)
    cells *= _ramp(len(cells))
    cells += (row_starts - starts_of(lengths) * steps).repeat(lengths)
    return cells
