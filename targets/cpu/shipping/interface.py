"""What a C program sees of a lowered function: the one description behind the header and code."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from xdsl.dialects.builtin import ShapedType, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute

from layline.dialects.element_types import dtype_of
from layline.errors import LaylineError
from layline.transforms.arguments.stored_arguments import state_results, stored_types

_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,199}")


class Port(NamedTuple):
    """An argument or a result, which the caller holds in row-major order."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    """A dynamic size is negative."""
    is_scalar: bool
    stored_as: TensorType[Attribute] | None = None
    """The type, with its layout, of a buffer that the model keeps for this argument."""
    is_state: bool = False

    @classmethod
    def of(cls, name: str, type: Attribute) -> Self:
        is_shaped = isinstance(type, ShapedType)
        return cls(name, dtype_of(type), type.get_shape() if is_shaped else (), not is_shaped)

    @property
    def is_dynamic(self) -> bool:
        return min(self.shape, default=0) < 0

    @property
    def description(self) -> str:
        sizes = (str(size) if size >= 0 else "?" for size in self.shape)
        return " x ".join([*sizes, self.dtype.name])


@dataclass(frozen=True)
class Interface:
    prefix: str
    """Starts every name that the object defines."""
    entry: str
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]
    external_weights: bool

    @classmethod
    def of(
        cls, function: FuncOp, prefix: str, numbers: list[int], external_weights: bool
    ) -> Interface:
        """`numbers` are those that the arguments had before any was bound."""
        check_prefix(prefix)
        stored, state = stored_types(function), state_results(function)
        arguments = tuple(
            Port.of(f"arg{number}", stored.get(place, type))._replace(
                stored_as=stored.get(place), is_state=place in state
            )
            for place, (number, type) in enumerate(
                zip(numbers, function.function_type.inputs, strict=True)
            )
        )
        outputs = function.function_type.outputs.data
        returned = (n for n in range(len(outputs) + len(state)) if n not in state.values())
        results = tuple(Port.of(f"out{n}", t) for n, t in zip(returned, outputs, strict=True))
        return cls(prefix, function.sym_name.data, arguments, results, external_weights)

    @property
    def given(self) -> list[Port]:
        """The arguments that each call takes."""
        return [port for port in self.arguments if not port.is_state]

    @property
    def state(self) -> list[Port]:
        return [port for port in self.arguments if port.is_state]


def check_prefix(prefix: str) -> None:
    if not _IDENTIFIER.fullmatch(prefix):
        raise LaylineError(
            f"{prefix!r} cannot start names in C: use a letter, then letters, digits and _"
        )


def prefix_from(text: str) -> str:
    """The nearest valid prefix."""
    name = "_".join(re.findall(r"[A-Za-z0-9]+", text))[:64]
    return name if _IDENTIFIER.fullmatch(name) else f"model{name}"
