"""The table of lowerings."""

from collections.abc import Callable
from typing import Any

LOWERINGS: dict[str, Callable[..., Any]] = {}
"""By `name.overload`, or by `name` for every overload; prims start with `prims.`.

A lowering takes the builder, then the op's arguments as its schema orders them, with tensors as
`Tensor` and symbolic numbers as SymPy expressions. It may return NotImplemented, before building
anything, to have the op decomposed. It may give None for a result that is seldom used; the op
is decomposed if it is.
"""

COMPLEX_LOWERINGS: dict[str, Callable[..., Any]] = {}
"""The same, for a call that takes or gives a complex tensor."""


def lowers[F: Callable[..., Any]](
    names: str, table: dict[str, Callable[..., Any]] = LOWERINGS
) -> Callable[[F], F]:
    def register(lowering: F) -> F:
        table.update(dict.fromkeys(names.split(), lowering))
        return lowering

    return register
