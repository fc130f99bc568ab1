"""Gives the results of a Dynamo graph the strides and shared memory that they have in PyTorch.

A compiled model returns new, contiguous tensors. But Python runs on after a graph break, and may
view a result, or write to one and read the change through another.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import optimization_hint

from layline.parser.pytorch.mutation import storage_of
from layline.parser.pytorch.sizes import Size, expression_of


def fake_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def memory_order(fake: Any) -> list[int] | None:
    """A tensor's axes, outermost first, unless they are stored in their own order."""
    if not isinstance(fake, torch.Tensor):
        return None
    strides = list(map(optimization_hint, fake.stride()))
    moving = [axis for axis, n in enumerate(strides) if n and expression_of(fake.shape[axis]) != 1]
    by_stride = iter(sorted(moving, key=lambda axis: -strides[axis]))
    order = [next(by_stride) if axis in moving else axis for axis in range(fake.dim())]
    return None if order == sorted(order) else order


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class _Result(NamedTuple):
    source: int
    """Its place among the graph's arguments, followed by the computed values."""
    view: tuple[Sequence[Size], Sequence[Size], Size] | None = None
    """Its sizes, strides, and offset from the source, unless it is the source itself."""


class Aliases:
    def __init__(self, graph: Graph) -> None:
        arguments = graph.find_nodes(op="placeholder")
        outputs: Any = graph.output_node().args[0]
        owners: dict[int, Node] = {}
        for node in graph.nodes:
            if isinstance(fake := fake_of(node), torch.Tensor):
                owners.setdefault(storage_of(fake), node)
        tensors = {id(x): x for x in map(fake_of, outputs) if isinstance(x, torch.Tensor)}
        users = Counter(map(storage_of, tensors.values()))
        sources = list(arguments)
        self._results: list[_Result] = []
        for output in outputs:
            fake, source, view = fake_of(output), output, None
            if isinstance(fake, torch.Tensor):
                source = next((node for node in sources if fake_of(node) is fake), output)
                owner = owners[storage_of(fake)]
                base = fake_of(owner)
                is_shared = owner.op == "placeholder" or users[storage_of(fake)] > 1
                if is_shared and source not in sources and base.dtype == fake.dtype:
                    source, view = owner, None if base is fake else _view_of(fake, base)
            if source not in sources:
                sources.append(source)
            self._results.append(_Result(sources.index(source), view))
        self.nodes: list[Any] = sources[len(arguments) :]
        """What the compiled model must compute."""
        self._orders = [memory_order(fake_of(node)) for node in self.nodes]
        self._inverses = [
            (len(arguments) + number, inverse(order))
            for number, order in enumerate(self._orders)
            if order
        ]
        self._symbols = {
            place: expression_of(fake)
            for place, fake in enumerate(map(fake_of, arguments))
            if isinstance(fake, torch.SymInt)
        }
        self._views: Callable[..., list[Any]] = lru_cache(maxsize=64)(self._evaluated_views)
        plain = [_Result(len(arguments) + number) for number in range(len(self.nodes))]
        self.change_nothing = self._results == plain and not self._inverses

    def as_stored(self, values: Sequence[Any]) -> list[Any]:
        """The values of `nodes`, each with its axes in the order in which PyTorch stores them."""
        pairs = zip(values, self._orders, strict=True)
        return [value.permute(order) if order else value for value, order in pairs]

    def results(self, arguments: Sequence[Any], stored: Sequence[Any]) -> list[Any]:
        """The graph's results, given what the compiled model has made of `as_stored`."""
        sources = [*arguments, *stored]
        for place, order in self._inverses:
            sources[place] = sources[place].permute(order)
        views = self._views(*(arguments[place] for place in self._symbols))
        bases = (sources[result.source] for result in self._results)
        return [
            base.as_strided(*view[:2], base.storage_offset() + view[2]) if view else base
            for base, view in zip(bases, views, strict=True)
        ]

    def _evaluated_views(self, *numbers: int) -> list[Any]:
        values = dict(zip(self._symbols.values(), map(sympy.Integer, numbers), strict=True))

        def evaluated(sizes: Any) -> Any:
            if isinstance(sizes, tuple):
                return tuple(map(evaluated, sizes))
            return int(sympy.sympify(sizes).xreplace(values))

        return [result.view and evaluated(result.view) for result in self._results]


def _view_of(fake: torch.Tensor, base: torch.Tensor) -> Any:
    offset = expression_of(fake.storage_offset()) - expression_of(base.storage_offset())
    return tuple(map(expression_of, fake.shape)), tuple(map(expression_of, fake.stride())), offset


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether the stretches of memory from each tensor's first element to its last meet."""

    def end(x: torch.Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + (last + 1) * x.element_size()

    are_filled = first.numel() > 0 and second.numel() > 0
    return are_filled and first.data_ptr() < end(second) and second.data_ptr() < end(first)
