"""The declarations of a kernel's arguments, and the sizes that they imply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, StringAttr
from xdsl.dialects.func import FuncOp

from layline.dialects.diagnostics import error_at
from layline.errors import LaylineError
from layline.parser.kernel_language.declarations import (
    DECLARED,
    OPERATORS,
    Formula,
    Size,
    Tensor,
    declared,
    parts_of,
    stored_dims,
)

_TYPICAL_LENGTH = 12
_MAX_SLICES = 1 << 24


def declarations(function: FuncOp) -> tuple[list[Tensor], list[Tensor]] | None:
    """Those of the arguments and of the results, if the function came from a kernel."""
    arguments, results = (_texts(listed) for listed in (function.arg_attrs, function.res_attrs))
    if not results or len(arguments) != len(function.args):
        return None
    from layline.parser.kernel_language.syntax import parse_parameter  # Other models need no Lark.

    try:
        tensors = [declared(parse_parameter(text), {}) for text in (*arguments, *results)]
    except LaylineError as error:
        raise error_at(function, f"cannot read a {DECLARED} attribute: {error.message}") from None
    return tensors[: len(arguments)], tensors[len(arguments) :]


def _texts(listed: ArrayAttr[DictionaryAttr] | None) -> list[str]:
    found = (attributes.data.get(DECLARED) for attributes in listed or ())
    return [text.data for text in found if isinstance(text, StringAttr)]


def lists_in(tensors: Sequence[Tensor]) -> set[str]:
    """The names of the lists of lengths on which the tensors depend."""
    parts = (part for tensor in tensors for size in tensor.shape for part in parts_of(size))
    return {part.name for part in parts if part.kind == "entry"}


@dataclass
class Sizes:
    """The values of a kernel's symbols and lengths in one call. The first that is given counts."""

    known: dict[Size, Any] = field(default_factory=dict)

    def learn(self, size: Size, value: Any) -> None:
        if isinstance(size, Formula) and size.kind in ("symbol", "entry"):
            self.known.setdefault(size, value)

    def learn_stored(self, tensor: Tensor, shape: Sequence[int]) -> None:
        for axis, size in stored_dims(tensor):
            if axis < len(shape):
                self.learn(size, shape[axis])

    def of(self, size: Size, count: int) -> Any:
        """A number, or one for each slice. Raises KeyError if it is not known."""
        if isinstance(size, int):
            return size
        if size.operands:
            return OPERATORS[size.kind](*(self.of(operand, count) for operand in size.operands))
        return np.arange(count) if size.kind == "slice" else self.known[size]

    def slice_shapes(self, tensor: Tensor) -> np.ndarray:
        """A row for each slice."""
        count = self.of(tensor.shape[0], 0)
        shapes = np.empty((count, len(tensor.shape) - 1), np.int64)
        for dim, size in enumerate(tensor.shape[1:]):
            shapes[:, dim] = self.of(size, count)
        return shapes

    def rows(self, tensor: Tensor) -> np.ndarray:
        """How much of the first dimension of a ragged tensor's storage each slice takes."""
        return self.slice_shapes(tensor)[:, : tensor.fused].prod(axis=1)


def made_up_sizes(
    function: FuncOp, hints: Mapping[int, Sequence[int]], default: int, seed: int
) -> tuple[dict[int, tuple[int, ...]], dict[int, np.ndarray]]:
    """Argument shapes that agree with each other, and the lists of lengths behind them."""
    arguments, results = declarations(function) or ([], [])
    sizes, rng = Sizes(), np.random.default_rng(seed)
    for number in hints.keys() & range(len(arguments)):
        sizes.learn_stored(arguments[number], hints[number])
    for tensor in arguments:
        sizes.learn_stored(tensor, [default] * len(tensor.shape))
    totals = {
        tensor.shape[1]: hints[number][0]
        for number, tensor in enumerate(arguments)
        if tensor.fused == 1 and number in hints
    }
    names, lengths = lists_in([*arguments, *results]), dict[int, np.ndarray]()
    for number, tensor in enumerate(arguments):
        if tensor.name in names:
            entry, count = Formula("entry", tensor.name), sizes.of(tensor.shape[0], 0)
            if count > _MAX_SLICES:
                raise error_at(function, f"{count} lengths are too many to make up as inputs")
            if entry in totals and count:
                lengths[number] = rng.multinomial(totals[entry], rng.dirichlet([2.0] * count))
            else:
                lengths[number] = rng.integers(1, 2 * _TYPICAL_LENGTH, count)
            sizes.learn(entry, lengths[number])
    shapes: dict[int, tuple[int, ...]] = {}
    for number, tensor in enumerate(arguments):
        first = [sizes.rows(tensor).sum()] if tensor.fused else []
        stored = (*first, *(sizes.of(size, 0) for _, size in stored_dims(tensor)))
        shapes[number] = tuple(max(0, int(size)) for size in stored)
    return shapes, lengths
