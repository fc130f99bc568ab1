"""`torch.compile(model, backend="layline")`.

Dynamo passes a graph its weights as arguments. They become constants here, so a graph is compiled
at its first call, and again whenever it meets parameters that have changed. A buffer that changes
becomes an input instead. What the graph writes to is returned as a result, and copied back.
"""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_arg
from torch.fx.traceback import preserve_node_meta

from layline import api
from layline.errors import LaylineError
from layline.parser.pytorch.mutation import storage_of
from layline.parser.pytorch.sizes import expression_of
from layline.pytorch.aliases import Aliases, fake_of, inverse, memory_order, overlap
from layline.pytorch.model import NO_GRADIENTS
from layline.pytorch.weights import versions_of

OPTIONS = (
    "target",
    "machine",
    "layout",
    "threads",
    "precision",
    "trace",
    "dump_problem",
    "save_mlir",
)

_DYNAMIC_INTEGERS = range(2, 1 << 24)
"""Such an argument travels as the length of a tensor, so that a new value compiles nothing."""


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `layline.compile`. Every `mode` compiles alike."""
    if unknown := sorted((options or {}).keys() - set(OPTIONS)):
        raise LaylineError(f"unknown option '{unknown[0]}'; the options are {', '.join(OPTIONS)}")
    return _Graph(graph, example_inputs, dict(options or {}))


class _Compiled(NamedTuple):
    model: api.Model
    versions: list[int]
    storages: list[torch.UntypedStorage]
    """While these live, no other weights can take their addresses."""


class _WritesError(LaylineError):
    """Tracing has found the graph to write to these arguments."""

    def __init__(self, places: list[int]) -> None:
        super().__init__("the graph writes to its arguments")
        self.places = places


class _Graph:
    """Arguments are known by their places."""

    def __init__(
        self, graph: GraphModule, examples: Sequence[Any], options: dict[str, Any]
    ) -> None:
        self._graph = graph
        self._options = options
        self._aliases = Aliases(graph.graph)
        self._compiled: dict[Hashable, _Compiled] = {}
        self._weights: list[int] = []
        self._tensors: list[int] = []
        self._numbers: list[int] = []
        self._written: list[int] = []
        self._sizes: dict[int, tuple[int, int]] = {}
        """Integers that are the size of a tensor, with its place and axis."""
        self._dynamic: dict[int, list[int]] = {}
        self._orders: dict[int, list[int]] = {}
        """Transposed inputs, which travel with their axes in the order of memory."""
        nodes: list[Node] = graph.graph.find_nodes(op="placeholder")
        fakes = [node.meta.get("example_value", x) for node, x in zip(nodes, examples, strict=True)]
        self._fakes = fakes
        symbols: dict[Any, tuple[int, int]] = {}
        for place, (node, fake) in enumerate(zip(nodes, fakes, strict=True)):
            if not isinstance(fake, torch.Tensor):
                continue
            if _is_wrapped_number(node):
                self._numbers.append(place)
                continue
            axes = [n for n, size in enumerate(fake.shape) if isinstance(size, torch.SymInt)]
            symbols |= {expression_of(fake.shape[axis]): (place, axis) for axis in axes}
            if _is_weight(node, examples[place]):
                self._weights.append(place)
            else:
                self._tensors.append(place)
                if order := memory_order(fake):
                    self._orders[place], axes = order, list(map(order.index, axes))
            self._dynamic[place] = axes
        for place, fake in enumerate(fakes):
            if isinstance(fake, torch.Tensor) or not nodes[place].users:
                continue
            if (size := symbols.get(expression_of(fake))) is not None:
                self._sizes[place] = size
            else:
                self._numbers.append(place)

    def __call__(self, *arguments: Any) -> Any:
        weights = list(map(arguments.__getitem__, self._weights))
        inputs = {place: arguments[place] for place in self._tensors}
        for place, order in self._orders.items():
            inputs[place] = inputs[place].permute(order)
        constants: dict[int, Any] = {}
        for place in self._numbers:
            number = arguments[place]
            if isinstance(number, int) and number in _DYNAMIC_INTEGERS:
                inputs[place] = torch.empty(number, dtype=torch.bool)
            else:
                constants[place] = number.item() if isinstance(number, torch.Tensor) else number
        key = *map(id, weights), repr(constants)
        versions = versions_of(weights)
        compiled = self._compiled.get(key)
        if compiled is None or compiled.versions != versions:
            if compiled and (changed := self._changed_buffers(arguments, compiled, versions)):
                return self._call_with_inputs(changed, arguments)
            try:
                model = self._compile(arguments, inputs, constants)
            except _WritesError as error:
                self._written += error.places
                return self._call_with_inputs(error.places, arguments)
            if compiled is None:
                for weight in weights:
                    weakref.finalize(weight, _forget, weakref.ref(self), key)
            storages = [weight.untyped_storage() for weight in weights]
            compiled = self._compiled[key] = _Compiled(model, versions, storages)
        results = _run(compiled.model, list(inputs.values()), weights)
        if self._written:
            results = self._write_back(arguments, results)
        return (
            results if self._aliases.change_nothing else self._aliases.results(arguments, results)
        )

    def _changed_buffers(
        self, arguments: Sequence[Any], compiled: _Compiled, versions: Sequence[Any]
    ) -> list[int]:
        """Such as a cache that another graph fills, which would change before every call."""
        entries = zip(cycle(self._weights), compiled.versions, versions)
        changed = sorted({place for place, old, new in entries if old != new})
        return [place for place in changed if not isinstance(arguments[place], torch.nn.Parameter)]

    def _call_with_inputs(self, places: Sequence[int], arguments: Sequence[Any]) -> Any:
        """Starts again, and no longer takes these arguments for constants."""
        self._tensors += [place for place in places if place in self._weights]
        self._weights = [place for place in self._weights if place not in places]
        self._compiled.clear()
        return self(*arguments)

    def _compile(
        self, arguments: Sequence[Any], inputs: Mapping[int, Any], constants: Mapping[int, Any]
    ) -> api.Model:
        sizes = self._sizes | {place: (place, 0) for place in inputs if place in self._numbers}
        weights = {place: arguments[place] for place in self._weights}
        places = _Places(list(inputs), self._orders, sizes, constants, self._written)
        module = _Replay(self._graph, self._aliases, places, weights)
        dynamic: dict[int | str, Sequence[int]] = {
            number: self._dynamic.get(place, [0]) for number, place in enumerate(inputs)
        }
        examples = tuple(inputs.values())
        return api.compile(module, example_inputs=examples, dynamic=dynamic, **self._options)

    def _write_back(self, arguments: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
        """Copies the last results into the written arguments, and returns the others."""
        tensors = {place: arguments[place] for place in (*self._tensors, *self._weights)}
        sharing: dict[int, list[int]] = {}
        for place, tensor in tensors.items():
            sharing.setdefault(tensor.untyped_storage().data_ptr(), []).append(place)
        for place in self._written:
            others = set(sharing[tensors[place].untyped_storage().data_ptr()]) - {place}
            if any(overlap(tensors[place], tensors[other]) for other in others):
                raise LaylineError("the model writes to a tensor that overlaps another input")
        count = len(self._written)
        for place, value in zip(self._written, results[-count:], strict=True):
            is_tracked = self._fakes[place].grad_fn is not None
            with torch.set_grad_enabled(is_tracked and torch.is_grad_enabled()):
                tensors[place].copy_(value)
        return results[:-count]


def _run(model: api.Model, tensors: Sequence[Any], weights: Sequence[Any]) -> Any:
    if not torch.is_grad_enabled() or not any(x.requires_grad for x in (*tensors, *weights)):
        return model(*tensors)
    if any(
        x.requires_grad and x.is_leaf and not isinstance(x, torch.nn.Parameter) for x in tensors
    ):
        raise LaylineError(f"an input requires grad, but {NO_GRADIENTS}")
    return _WithoutBackward.apply(model, len(tensors), *tensors, *weights)


def _forget(graph: weakref.ref[_Graph], key: Hashable) -> None:
    if (living := graph()) is not None:
        living._compiled.pop(key, None)


def _is_weight(node: Node, example: torch.Tensor) -> bool:
    is_buffer = "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
    is_buffer &= not example.is_inference()  # Nothing would show that it has changed.
    is_static = all(isinstance(size, int) for size in node.meta.get("example_value", example).shape)
    return is_static and (isinstance(example, torch.nn.Parameter) or is_buffer)


def _is_wrapped_number(node: Node) -> bool:
    """Dynamo passes a Python float that may vary as a tensor."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)) and all(
        user.target == "item" for user in node.users
    )


class _Item(NamedTuple):
    number: Any

    def item(self) -> Any:
        return self.number


class _Places(NamedTuple):
    inputs: Sequence[int]
    orders: Mapping[int, Sequence[int]]
    sizes: Mapping[int, tuple[int, int]]
    constants: Mapping[int, Any]
    written: Sequence[int]


class _Replay(torch.nn.Module):
    """Dynamo's graph as a module that owns its weights, and writes to none of its arguments. It
    returns the values that `aliases` needs, and then those of the written arguments."""

    def __init__(
        self,
        graph: GraphModule,
        aliases: Aliases,
        places: _Places,
        weights: Mapping[int, torch.Tensor],
    ) -> None:
        super().__init__()
        self.graph, self.aliases, self.places, self.weights = graph, aliases, places, list(weights)
        for place, weight in weights.items():
            self.register_buffer(f"weight{place}", weight.detach())

    def forward(self, *tensors: torch.Tensor) -> Any:
        inputs, orders, sizes, constants, written = self.places
        nodes = self.graph.graph.find_nodes(op="placeholder")
        values: dict[int, Any] = dict(zip(inputs, tensors, strict=True))
        values |= {place: getattr(self, f"weight{place}") for place in self.weights}
        versions = {place: x._version for place, x in values.items() if place not in written}
        values |= {place: values[place].clone() for place in written}
        values |= {place: values[place].permute(inverse(order)) for place, order in orders.items()}
        given = dict(values)
        values |= {place: values[source].shape[axis] for place, (source, axis) in sizes.items()}
        for place, number in constants.items():
            is_wrapped = isinstance(fake_of(nodes[place]), torch.Tensor)
            values[place] = _Item(number) if is_wrapped else number
        interpreter = _KeepingInterpreter(self.graph, self.aliases.nodes)
        with preserve_node_meta():  # Keeps the user's source lines.
            results = interpreter.run(*map(values.get, range(len(nodes))))
        if changed := [place for place, old in versions.items() if given[place]._version != old]:
            raise _WritesError(changed)
        return [*self.aliases.as_stored(results), *(given[place] for place in written)]


class _KeepingInterpreter(Interpreter):
    """Returns the values of the `kept` nodes, in place of the graph's results."""

    def __init__(self, graph: GraphModule, kept: Sequence[Any]) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._kept = kept
        for dying in self.user_to_last_uses.values():
            dying[:] = [node for node in dying if node not in kept]

    def run_node(self, n: Node) -> Any:
        """An input with gaps has none here, so `contiguous` and the like would not copy it."""
        result, fake = super().run_node(n), fake_of(n)
        if isinstance(result, torch.Tensor) and isinstance(fake, torch.Tensor):
            for source in n.all_input_nodes[:1]:
                if _share_memory(result, self.env[source]) > _share_memory(fake, fake_of(source)):
                    return result.clone()
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Export cannot trace Dynamo's form of `.data`."""
        is_data = getattr(target, "__name__", "") == "_get_data_attr"
        return super().call_function(torch.detach if is_data else target, args, kwargs)

    def output(self, *_: Any, **__: Any) -> Any:
        return map_arg(self._kept, self.env.__getitem__)


def _share_memory(tensor: torch.Tensor, other: Any) -> bool:
    return isinstance(other, torch.Tensor) and storage_of(tensor) == storage_of(other)


class _WithoutBackward(torch.autograd.Function):
    """Parameters require grad by default, so only a backward pass shows that it is wanted."""

    @staticmethod
    def forward(ctx: Any, model: api.Model, count: int, *tensors: torch.Tensor) -> Any:
        return tuple(model(*tensors[:count]))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise LaylineError("Layline compiles for inference only, and computes no gradients")
