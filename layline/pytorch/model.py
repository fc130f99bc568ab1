"""A PyTorch model on its way through `layline.compile`: imported first, given tensors last."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import has_guarding_hint, optimization_hint
from torch.utils._pytree import SUPPORTED_NODES, TreeSpec

from layline.arguments import Arg, ShapeSource, WeightSource
from layline.dialects.tensor_types import shape_of
from layline.errors import LaylineError
from layline.parser.pytorch.arrays import array_of, tensor_of
from layline.parser.pytorch.program import import_program
from layline.pytorch import export
from layline.pytorch.inputs import Inputs, split_example
from layline.pytorch.weights import ModuleWeights
from layline.transforms.arguments.stored_arguments import mark_state
from layline.transforms.symbols import find_entry

if TYPE_CHECKING:
    from layline.api import Model

NO_GRADIENTS = "Layline computes no gradients; call the model under torch.no_grad()"

_NOT_IN_NUMPY = (torch.bfloat16, torch.uint8)


class _Port(NamedTuple):
    """What one input must be."""

    name: str
    dtype: torch.dtype | None
    shape: Sequence[int]


class Convention(NamedTuple):
    """How a compiled model takes and returns tensors. saving.py stores it."""

    inputs: Inputs
    ports: Sequence[tuple[Any, ...]]
    outputs: Sequence[Any]
    output_spec: TreeSpec

    def apply(self, model: Model) -> None:
        ports = [_Port(*port) for port in self.ports]
        model.__call__ = _caller(model.__call__, self.inputs, ports, self.outputs, self.output_spec)
        model.convention = self


class TorchModel:
    def __init__(
        self,
        model: Any,
        example: Any,
        dynamic: export.Dynamic,
        weights: WeightSource | None,
        state: Any,
        progress: Callable[[str], None],
    ) -> None:
        model = getattr(model, "_orig_mod", model)  # What torch.compile wrapped.
        if isinstance(model, torch.jit.ScriptModule):
            raise LaylineError("TorchScript is not supported; compile the original module")
        is_program = isinstance(model, ExportedProgram)
        if is_program and dynamic is not None:
            raise LaylineError("an ExportedProgram has its dynamic sizes already")
        self.inputs = Inputs.of_program(model) if is_program else Inputs.of_module(model, example)
        self._examples = self._typical = self.inputs.examples
        if is_program and example is not None:
            self._typical = self.inputs.tensors(*split_example(example))
        held = _tensors_of(model)
        self._weights = ModuleWeights(held, weights)
        kept = self.numbers(key for key in _listed(state) if key not in held)
        with export.tracing():
            progress("exporting")
            if is_program:
                exported = export.from_program(model)
            else:
                exported = export.from_module(model, self.inputs, dynamic, kept, not weights)
            progress("importing")
            prefix = "" if is_program else "module."
            imported = import_program(
                exported.program,
                lambda name, tensor: self._weights.read(name.removeprefix(prefix), tensor),
                exported.assumed,
                self.inputs.leaf_names if is_program else self.inputs.names,
                exported.fixed,
            )
        self.module = imported.module
        self._outputs, self._output_spec = imported.outputs, exported.output_spec
        self._state: dict[int, tuple[str, torch.Tensor]] = {
            number: (name.removeprefix(prefix), tensor)
            for number, (name, tensor) in imported.buffers.items()
        }
        for number, name in enumerate(self.inputs.names):
            if number in imported.updates and number not in kept:
                raise LaylineError(
                    f"the model writes to its input {name}; have it write to a clone, "
                    f"or pass layline.compile state=['{name}'] to keep that tensor in the model"
                )
            if number in kept:
                if number not in imported.updates:
                    raise LaylineError(f"{name} cannot be state: the model never writes to it")
                self._state[number] = name, self._typical[number]
        function = find_entry(self.module, None)
        self._shapes = [shape_of(argument) for argument in function.args]
        mark_state(function, imported.updates)

    def numbers(self, keys: Any) -> list[int]:
        return [self.inputs.number_of(key) for key in _listed(keys)]

    def shapes(self, given: ShapeSource | None) -> dict[int, Sequence[int]]:
        """Typical shapes by argument number: those given, and otherwise the example's."""
        if not isinstance(given, Mapping | None):
            raise LaylineError("for a PyTorch model, shapes must map inputs to their shapes")
        shapes: dict[int, Sequence[int]] = {
            number: list(map(optimization_hint, x.shape))
            for number, x in enumerate(self._typical)
            if isinstance(x, torch.Tensor) and x.dim() and all(map(has_guarding_hint, x.shape))
        }
        return shapes | {self.inputs.number_of(key): shape for key, shape in (given or {}).items()}

    def adapt(self, model: Model) -> None:
        """Has the compiled model take and return what the module does."""
        self._weights.give_back()
        for number, (_, tensor) in self._state.items():
            if not isinstance(tensor, torch._subclasses.FakeTensor) and tensor.any():
                model.state[number] = array_of(tensor)
        model.state.rename({number: name for number, (name, _) in self._state.items()})
        free = [number for number in range(len(self._examples)) if number not in self._state]
        ports = [
            _Port(self.inputs.names[n], getattr(self._examples[n], "dtype", None), self._shapes[n])
            for n in free
        ]
        inputs = self.inputs.for_calls(free)
        Convention(inputs, ports, self._outputs, self._output_spec).apply(model)


def _listed(keys: Any) -> Iterable[Arg]:
    if isinstance(keys, str):
        return [key.strip() for key in keys.split(",")]
    return [keys] if isinstance(keys, int) else keys or ()


def _tensors_of(model: torch.nn.Module | ExportedProgram) -> dict[str, Any]:
    if isinstance(model, ExportedProgram):
        return {**model.state_dict, **model.constants}
    parameters = model.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(model.named_buffers(remove_duplicate=False))}


def _caller(
    run: Callable[..., Any],
    inputs: Inputs,
    ports: Sequence[_Port],
    outputs: Sequence[Any],
    spec: TreeSpec,
) -> Callable[..., Any]:
    count = len(ports) if inputs.are_leading else -1
    # The targets would take f32 for bf16, and either sign for an 8-bit integer.
    is_plain = not any(port.dtype in (*_NOT_IN_NUMPY, torch.int8) for port in ports)
    assemble = _assembler(outputs, spec)
    to_numpy = torch.Tensor.numpy

    def checked(tensors: Sequence[Any]) -> list[Any]:
        return list(map(_checked_array, ports, tensors, strict=True))

    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = args if len(args) == count and not kwargs else inputs.tensors(args, kwargs)
        try:
            results = run(*(map(to_numpy, tensors) if is_plain else checked(tensors)))
        except TypeError, RuntimeError:  # Not a tensor, or one that NumPy cannot simply view.
            results = run(*checked(tensors))
        except LaylineError:
            checked(tensors)  # Raises an error in the module's own terms, if there is one.
            raise
        return assemble(results)

    return call


def _checked_array(port: _Port, value: Any) -> Any:
    name, dtype, shape = port
    if dtype is None:  # A number that the program was exported to take at any value.
        return value
    if isinstance(value, np.ndarray):
        value = torch.tensor(value)
    if not isinstance(value, torch.Tensor):
        raise LaylineError(f"{name} must be a tensor, not a {type(value).__name__}") from None
    if value.requires_grad and torch.is_grad_enabled():
        raise LaylineError(f"{name} requires grad, but {NO_GRADIENTS}") from None
    if value.dtype != dtype:
        raise LaylineError(f"{name} has dtype {value.dtype}; expected {dtype}") from None
    if value.is_meta or value.layout != torch.strided or value.is_nested:
        raise LaylineError(f"{name} must be a dense tensor with values") from None
    if value.dim() != len(shape) or any(
        0 <= n != m for n, m in zip(shape, value.shape, strict=True)
    ):
        expected = ", ".join("any" if size < 0 else str(size) for size in shape)
        raise LaylineError(
            f"{name} has shape {tuple(value.shape)}; expected ({expected})"
        ) from None
    return array_of(value)


def _assembler(outputs: Sequence[Any], spec: TreeSpec) -> Callable[[Any], Any]:
    """Makes a function from the compiled model's results to the module's."""

    def converter(kind: Any) -> Callable[[np.ndarray], Any]:
        if kind in _NOT_IN_NUMPY:
            return lambda array: tensor_of(array, kind)
        return torch.from_numpy if isinstance(kind, torch.dtype) else kind

    def builder(node: TreeSpec) -> Callable[[Sequence[Any]], Any]:
        """Walks the structure once. `TreeSpec.unflatten` would take longer than a small model."""
        if not node.is_leaf():
            parts, context = list(map(builder, node.children())), node.context
            unflatten = SUPPORTED_NODES[node.type].unflatten_fn
            return lambda results: unflatten([part(results) for part in parts], context)
        if not _is_computed(kind := next(leaves)):
            return lambda _: kind
        convert, number = converter(kind), next(numbers)
        return lambda results: convert(results[number])

    count, leaves, numbers = sum(map(_is_computed, outputs)), iter(outputs), itertools.count()
    if spec.is_leaf() and count:
        convert = converter(outputs[0])
        return lambda result: None if result is None else convert(result)
    build = builder(spec)

    def assemble(results: Any) -> Any:
        if results is None and count:  # A simulator that only counts cycles.
            return None
        return build([results] if count == 1 else results or ())

    return assemble


def _is_computed(output: Any) -> bool:
    return isinstance(output, torch.dtype | type)
