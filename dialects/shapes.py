"""Shapes as plain sequences, in which `DYNAMIC_INDEX` stands for a size given at run time."""

from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import DYNAMIC_INDEX

MAX_RANK = 64  # NumPy's limit.
MAX_ELEMENTS = 1 << 56
"""With an empty dimension counted as 1. Sizes in bytes then fit in 64 bits, with room to spare."""


def filled[T](static: Iterable[int], dynamic: Iterable[T]) -> list[int | T]:
    """Replaces each dynamic entry by the next of `dynamic`, of which it takes no more."""
    given = iter(dynamic)
    return [next(given) if entry == DYNAMIC_INDEX else entry for entry in static]


def compatible(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes can be equal at run time."""
    return len(first) == len(second) and all(
        a == b or DYNAMIC_INDEX in (a, b) for a, b in zip(first, second, strict=True)
    )


def fits(shape: Sequence[int], declared: Sequence[int]) -> bool:
    """Whether `shape` has the rank and static sizes of `declared`."""
    return len(shape) == len(declared) and all(
        wanted < 0 or size == wanted for size, wanted in zip(shape, declared, strict=True)
    )


def format_shape(shape: Iterable[int]) -> str:
    return "x".join("?" if size < 0 else str(size) for size in shape) or "()"
