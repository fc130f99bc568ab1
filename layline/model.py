"""A compiled model, as `layline.compile` and `layline.load` return it."""

from __future__ import annotations  # So that `inspect` needs no PyTorch.

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from xdsl.dialects.builtin import IntegerAttr, ModuleOp
from xdsl.traits import SymbolTable

from layline.files import PathLike
from layline.ragged.calls import RaggedCalls
from layline.transforms.arguments.state import State
from layline.transforms.target import Executable, Options
from layline.transforms.target.timeline import Timeline

if TYPE_CHECKING:
    from layline.pytorch.model import Convention


class Model:
    """A compiled model. Call it with NumPy arrays; it returns one, or a tuple of several."""

    __slots__ = ("__call__", "__dict__", "__weakref__")

    # A slot rather than a method, so that a call reaches native code without a Python frame.
    __call__: Callable[..., Any]

    def __init__(
        self, executable: Executable, module: ModuleOp, entry: str, target: str, options: Options
    ) -> None:
        self.__call__ = getattr(executable, "fast_call", executable)
        self._executable = executable
        self.module = module
        """The IR that the target loaded."""
        self.entry = entry
        self.target = target
        self.options = options
        self.convention: Convention | None = None
        """How a model made from PyTorch takes and returns tensors."""
        self.ragged_calls: RaggedCalls | None = None
        function = SymbolTable.lookup_symbol(module, entry)
        count = function.attributes.get("layout.conversions") if function else None
        self._conversions = count.value.data if isinstance(count, IntegerAttr) else 0
        self.state = State({}) if executable.state is None else executable.state
        """The arguments that the model keeps between calls."""

    def take_ragged_values(self, calls: RaggedCalls) -> None:
        """Lets a call give and get ragged values, instead of the arrays that store them."""
        self.__call__, self.ragged_calls = calls.around(self.__call__), calls

    def statistics(self) -> dict[str, float]:
        """`conversions` between layouts, and the latest run's `peak_bytes` and any `cycles`."""
        return {"conversions": self._conversions, **self._executable.statistics()}

    def timeline(self, *arguments: Any) -> Timeline | None:
        """When each op ran in one call on these NumPy arrays, if the target can tell."""
        return self._executable.timeline(*arguments)

    def working_dtypes(self) -> Sequence[np.dtype]:
        """Number formats that the target computes in, beyond the model's own."""
        return self._executable.working_dtypes()

    def save(self, path: PathLike) -> None:
        """Writes the model, with its weights and present state, for `layline.load`."""
        from layline import saving

        saving.save(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        from layline import saving

        return saving.from_bytes, (saving.to_bytes(self),)

    def __repr__(self) -> str:
        return f"<layline.Model @{self.entry} on {self.target}>"
