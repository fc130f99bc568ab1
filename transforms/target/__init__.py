"""The interface that a back end implements, and how back ends are found."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from layline.errors import LaylineError

if TYPE_CHECKING:
    from layline.transforms.arguments.state import State
    from layline.transforms.target.layout_costs import LayoutCosts
    from layline.transforms.target.timeline import Timeline


@dataclass(frozen=True)
class Options:
    """What the user chose for one compilation."""

    machine: str | None = None
    """A machine's name or TOML file; None is the target's default."""
    layout: str = "optimal"
    """The layout strategy."""
    threads: int | None = None
    """None uses every core that the process may run on."""
    shapes: tuple[str, ...] = ()
    """Representative argument shapes for costs, each like `arg0=4x128`."""
    dump_problem: str | None = None
    """A file to receive the layout problem."""
    precision: str | None = None
    """`f32` or `bf16` for the operands of products; None keeps the model's own types."""
    timing_only: bool = False
    """A simulator counts cycles, and computes no results."""
    trace: str | None = None
    """A file to receive a simulator's trace."""
    resident: tuple[int, ...] = ()
    """The arguments that already sit in the device's memory."""


class Executable(ABC):
    """A model that is ready to run."""

    state: State | None = None
    """The arguments that it keeps between calls."""

    @abstractmethod
    def __call__(self, *arguments: Any) -> Any:
        """Checks the arguments and runs. Returns an array, or a tuple for several results."""

    def statistics(self) -> dict[str, float]:
        """Figures from the latest run, such as `peak_bytes`."""
        return {}

    def timeline(self, *arguments: Any) -> Timeline | None:
        """When each op ran in one call on these arguments, if the target can tell."""
        return None

    def working_dtypes(self) -> Sequence[np.dtype]:
        """Number formats that it computes in, beyond the model's own."""
        return ()


class Target(ABC):
    """A back end, registered in the entry-point group `layline.targets`."""

    name: ClassVar[str]
    extra_options: ClassVar[frozenset[str]] = frozenset()
    """Which of `precision`, `timing_only`, `trace` and `resident` it takes."""

    @abstractmethod
    def passes(self, options: Options) -> Sequence[ModulePass]:
        """The pipeline that takes IR at any stage to what `load` accepts."""

    @abstractmethod
    def load(self, module: ModuleOp, entry: str, options: Options) -> Executable:
        """Makes the function `entry` of a lowered module callable."""

    def layout_costs(self, options: Options) -> LayoutCosts:
        """The candidates and costs from which layouts are chosen."""
        raise LaylineError(f"target '{self.name}' offers no layouts to choose from")


def find_target(name: str) -> Target:
    return _target_class(name)()


@cache
def _target_class(name: str) -> type[Target]:
    """Listing entry points reads a file of every installed package."""
    registered = entry_points(group="layline.targets")
    if name not in registered.names:
        known = ", ".join(sorted(registered.names))
        raise LaylineError(f"unknown target '{name}'; the targets are {known}")
    return registered[name].load()
