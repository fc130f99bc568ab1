"""Lets a tool see each choice of layouts, however deep in a pipeline it is made."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from xdsl.dialects.func import FuncOp

from layline.solvers.layout import Solution
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.assign_layouts.problem import FunctionProblem
from layline.transforms.target.layout_costs import LayoutCosts


class Assignment(NamedTuple):
    """A function whose layouts have just been written, and the reasons for them."""

    function: FuncOp
    graph: FunctionProblem
    solution: Solution
    costs: LayoutCosts
    sizes: TypicalSizes


Observer = Callable[[Assignment], None]
_observer = ContextVar[Observer | None]("observer", default=None)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def announce(assignment: Assignment) -> None:
    if (observer := _observer.get()) is not None:
        observer(assignment)
