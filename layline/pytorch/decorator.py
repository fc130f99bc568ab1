"""`@layline.kernel`: compiles a Python function of PyTorch tensors when it is first called."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, overload

from layline import api
from layline.errors import LaylineError
from layline.pytorch.signatures import signature_of

_NOT_OPTIONS = ("model", "example_inputs", "entry", "weights")


class Kernel:
    """Call it as you would the function. It compiles once for each set of shapes and dtypes.

    With `dynamic`, one compilation serves every size of the dimensions that it frees. Arguments
    other than tensors are constants, so each new value compiles again.
    """

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._options = function, {"dynamic": False, **options}
        self._signature = signature_of(function)
        self._models: dict[Hashable, api.Model] = {}
        self.model: api.Model | None = None
        """The compiled model that the latest call ran."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        torch = _torch()
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise LaylineError(f"{self._function.__name__}(): {error}") from None
        bound.apply_defaults()
        tensors = {name: x for name, x in bound.arguments.items() if isinstance(x, torch.Tensor)}
        key = tuple(
            self._traits(name, list(tensors).index(name), x)
            if name in tensors
            else _constant(name, x)
            for name, x in bound.arguments.items()
        )
        if key not in self._models:
            module = self._module({n: x for n, x in bound.arguments.items() if n not in tensors})
            examples = tuple(tensors.values())
            self._models[key] = api.compile(module, example_inputs=examples, **self._options)
        self.model = self._models[key]
        return self.model(*tensors.values())

    def statistics(self) -> dict[str, float]:
        """Those of the latest call, such as a simulator's `cycles`."""
        if self.model is None:
            raise LaylineError(f"{self._function.__name__}() has not been called yet")
        return self.model.statistics()

    def _traits(self, name: str, position: int, tensor: Any) -> Hashable:
        """What a compiled model fixes about an argument."""
        dynamic = self._options["dynamic"]
        free: Any = ()
        if isinstance(dynamic, Mapping):
            keys = (name, position, f"arg{position}")
            free = next((dynamic[key] for key in keys if key in dynamic), ())
        axes = free if isinstance(free, Iterable) else [free]  # Compiling refuses the wrong ones.
        free = {axis + tensor.dim() * (axis < 0) for axis in axes if isinstance(axis, int)}
        return tensor.dtype, tuple(-1 if n in free else size for n, size in enumerate(tensor.shape))

    def _module(self, constants: Mapping[str, Any]) -> Any:
        """A module whose `forward` takes the function's tensors, under their own names."""
        function, signature = self._function, self._signature
        names = [name for name in signature.parameters if name not in constants]

        def forward(_: Any, *args: Any, **kwargs: Any) -> Any:
            given = {**dict(zip(names, args, strict=False)), **kwargs, **constants}
            bound = signature.bind_partial()
            bound.arguments.update(given)
            return function(*bound.args, **bound.kwargs)

        plain = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, plain) for name in ("_self", *names)]
        forward.__dict__["__signature__"] = inspect.Signature(parameters)
        return type(function.__name__, (_torch().nn.Module,), {"forward": forward})().eval()


def _torch() -> Any:
    try:
        import torch
    except ImportError:
        raise LaylineError("layline.kernel needs PyTorch: pip install 'layline[torch]'") from None
    return torch


def _constant(name: str, value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return type(value), tuple(_constant(name, each) for each in value)
    if isinstance(value, dict):
        return tuple((key, _constant(name, each)) for key, each in value.items())
    if isinstance(value, _torch().Tensor) or not isinstance(value, Hashable):
        cause = f"'{name}' holds a {type(value).__name__}"
        raise LaylineError(f"{cause}; pass each tensor as a torch.Tensor argument of its own")
    return type(value), value


@overload
def kernel(function: Callable[..., Any], /, **options: Any) -> Kernel: ...
@overload
def kernel(**options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """A decorator, used bare or with the options of `layline.compile`.

    Options may name an argument, or give its position among the tensors:

        @layline.kernel(target="pim", machine="attacc", resident=["matrix"])
        def gemv(matrix, vector):
            return matrix @ vector
    """
    known = [name for name in signature_of(api.compile).parameters if name not in _NOT_OPTIONS]
    if unknown := [name for name in options if name not in known]:
        raise LaylineError(f"unknown option '{unknown[0]}'; the options are {', '.join(known)}")
    if function is None:
        return functools.partial(kernel, **options)
    if not (callable(function) and hasattr(function, "__name__")):
        raise LaylineError(f"layline.kernel takes a function, not a {type(function).__name__}")
    return Kernel(function, options)
