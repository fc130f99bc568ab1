"""Vectorised work on many short lists that are stored end to end in one array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def starts_of(lengths: Array) -> Array:
    return lengths.cumsum() - lengths


def ranges(starts: Array, lengths: Array) -> Array:
    """`range(start, start + length)` for each pair, end to end."""
    result = (starts - starts_of(lengths)).repeat(lengths)
    result += np.arange(len(result))
    return result


def enumerated(lengths: Array) -> tuple[Array, Array]:
    """For each element, the list that holds it and its position there."""
    lists = np.arange(len(lengths)).repeat(lengths)
    return lists, np.arange(len(lists)) - starts_of(lengths)[lists]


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
    cells *= np.arange(len(cells))
    cells += (row_starts - starts_of(lengths) * steps).repeat(lengths)
    return cells
