"""`torch.compile(model, backend="layline")`.

Dynamo passes a graph its weights as arguments. They become constants here, so a graph is compiled
at its first call, and again whenever it meets weights that have changed.
"""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.traceback import preserve_node_meta

from layline import api
from layline.errors import LaylineError
from layline.parser.pytorch.sizes import expression_of
from layline.pytorch.model import NO_GRADIENTS
from layline.pytorch.weights import version_of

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
    versions: list[tuple[int, int]]
    storages: list[torch.UntypedStorage]
    """While these live, no other weights can take their addresses."""


class _Graph:
    """Arguments are known by their places."""

    def __init__(
        self, graph: GraphModule, examples: Sequence[Any], options: dict[str, Any]
    ) -> None:
        self._graph = graph
        self._options = options
        self._compiled: dict[Hashable, _Compiled] = {}
        self._weights: list[int] = []
        self._tensors: list[int] = []
        self._numbers: list[int] = []
        self._sizes: dict[int, tuple[int, int]] = {}
        """Integers that are the size of a tensor, with its place and axis."""
        self._dynamic: dict[int, list[int]] = {}
        nodes: list[Node] = graph.graph.find_nodes(op="placeholder")
        fakes = [node.meta.get("example_value", x) for node, x in zip(nodes, examples, strict=True)]
        symbols: dict[Any, tuple[int, int]] = {}
        for place, (node, fake) in enumerate(zip(nodes, fakes, strict=True)):
            if not isinstance(fake, torch.Tensor):
                continue
            if _is_weight(node, examples[place]):
                self._weights.append(place)
            elif _is_wrapped_number(node):
                self._numbers.append(place)
            else:
                axes = [n for n, size in enumerate(fake.shape) if isinstance(size, torch.SymInt)]
                symbols |= {expression_of(fake.shape[axis]): (place, axis) for axis in axes}
                self._dynamic[place] = axes
                self._tensors.append(place)
        for place, fake in enumerate(fakes):
            if isinstance(fake, torch.Tensor) or not nodes[place].users:
                continue
            if (size := symbols.get(expression_of(fake))) is not None:
                self._sizes[place] = size
            else:
                self._numbers.append(place)

    def __call__(self, *arguments: Any) -> Any:
        weights = [arguments[place] for place in self._weights]
        inputs = {place: arguments[place] for place in self._tensors}
        constants: dict[int, Any] = {}
        for place in self._numbers:
            number = arguments[place]
            if isinstance(number, int) and number in _DYNAMIC_INTEGERS:
                inputs[place] = torch.empty(number, dtype=torch.bool)
            else:
                constants[place] = number.item() if isinstance(number, torch.Tensor) else number
        key = *map(id, weights), repr(constants)
        versions = list(map(version_of, weights))
        compiled = self._compiled.get(key)
        if compiled is None or compiled.versions != versions:
            if self._compiled.pop(key, None) is None:
                for weight in weights:
                    weakref.finalize(weight, _forget, weakref.ref(self), key)
            model = self._compile(arguments, inputs, constants)
            storages = [weight.untyped_storage() for weight in weights]
            compiled = self._compiled[key] = _Compiled(model, versions, storages)
        tensors = list(inputs.values())
        if not torch.is_grad_enabled() or not any(x.requires_grad for x in (*tensors, *weights)):
            return compiled.model(*tensors)
        if any(x.requires_grad and x.is_leaf for x in tensors):
            raise LaylineError(f"an input requires grad, but {NO_GRADIENTS}")
        return _WithoutBackward.apply(compiled.model, len(tensors), *tensors, *weights)

    def _compile(
        self, arguments: Sequence[Any], inputs: Mapping[int, Any], constants: Mapping[int, Any]
    ) -> api.Model:
        sizes = self._sizes | {place: (place, 0) for place in inputs if place in self._numbers}
        weights = {place: arguments[place] for place in self._weights}
        module = _Replay(self._graph, list(inputs), weights, sizes, constants)
        dynamic: dict[int | str, Sequence[int]] = {
            number: self._dynamic.get(place, [0]) for number, place in enumerate(inputs)
        }
        examples = tuple(inputs.values())
        model = api.compile(module, example_inputs=examples, dynamic=dynamic, **self._options)
        if model.state:
            raise LaylineError(
                "the model writes to a parameter or buffer, which the torch.compile backend does "
                "not support; layline.compile keeps such a buffer as state"
            )
        return model


def _forget(graph: "weakref.ref[_Graph]", key: Hashable) -> None:
    if (living := graph()) is not None:
        living._compiled.pop(key, None)


def _is_weight(node: Node, example: torch.Tensor) -> bool:
    is_buffer = "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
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


class _Replay(torch.nn.Module):
    """Dynamo's graph as a module that owns its weights."""

    def __init__(
        self,
        graph: GraphModule,
        inputs: Sequence[int],
        weights: Mapping[int, torch.Tensor],
        sizes: Mapping[int, tuple[int, int]],
        constants: Mapping[int, Any],
    ) -> None:
        super().__init__()
        self.graph = graph
        self.places = inputs, list(weights), sizes, constants
        for place, weight in weights.items():
            self.register_buffer(f"weight{place}", weight.detach())

    def forward(self, *tensors: torch.Tensor) -> Any:
        inputs, weights, sizes, constants = self.places
        nodes = self.graph.graph.find_nodes(op="placeholder")
        values: dict[int, Any] = dict(zip(inputs, tensors, strict=True))
        values |= {place: getattr(self, f"weight{place}") for place in weights}
        values |= {place: values[source].shape[axis] for place, (source, axis) in sizes.items()}
        for place, number in constants.items():
            is_wrapped = isinstance(nodes[place].meta.get("example_value"), torch.Tensor)
            values[place] = _Item(number) if is_wrapped else number
        interpreter = Interpreter(self.graph)
        interpreter.extra_traceback = False
        with preserve_node_meta():  # Keeps the user's source lines.
            return interpreter.run(*map(values.get, range(len(nodes))))


class _WithoutBackward(torch.autograd.Function):
    """Parameters require grad by default, so only a backward pass shows that it is wanted."""

    @staticmethod
    def forward(ctx: Any, model: api.Model, count: int, *tensors: torch.Tensor) -> Any:
        return tuple(model(*tensors[:count]))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise LaylineError("Layline compiles for inference only, and computes no gradients")
