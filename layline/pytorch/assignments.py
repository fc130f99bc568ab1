"""Tensors that `forward` replaces, as in `self.total = self.total + x`, which export would miss."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from layline.errors import LaylineError

_DATA = vars(torch._C.TensorBase)["data"]
_CONVERSIONS = {"to", "type", "type_as", "cpu", "float", "half", "bfloat16", "contiguous", "detach"}
_DEPTH = 4  # Of containers within a module's attributes, which may hold each other.

type _Path = tuple[Any, ...]


def _tensors_in(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, dict | list | tuple) and len(path) < _DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(item, (*path, key))


class Assignments(TorchFunctionMode):
    """Watches one call of a module. A replaced tensor matters only if the call has read it."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._modules = dict(module.named_modules())
        self._before = self._held()
        self._read: set[int] = set()
        self._conversions: dict[int, tuple[Tensor, Tensor]] = {}
        """A converted tensor, kept so that its id stays its own, and its original."""

    def _held(self) -> dict[_Path, Tensor]:
        return dict(_tensors_in({name: vars(each) for name, each in self._modules.items()}))

    def _original(self, tensor: Any) -> Any:
        return self._conversions.get(id(tensor), (None, tensor))[1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func == _DATA.__set__:
            if self._original(args[1]) is args[0] and args[1].dtype == args[0].dtype:
                return None
            raise NotImplementedError("an assignment to .data is not traced; use copy_")
        # Export would take `.data` for a new constant, and miss a write through it.
        func = Tensor.detach if func == _DATA.__get__ else func
        result = func(*args, **(kwargs or {}))
        if any(_tensors_in(result)) or result is None:  # Not a mere size or type.
            self._read.update(id(x) for _, x in _tensors_in((args, kwargs)))
        if isinstance(result, Tensor) and args and getattr(func, "__name__", "") in _CONVERSIONS:
            self._conversions[id(result)] = result, self._original(args[0])
        return result

    def as_writes(self, outputs: list[Any]) -> list[Any]:
        """Puts replaced buffers back, and writes their new values to them. Returns the outputs."""
        after, names = self._held(), Counter(map(id, self._before.values()))
        replaced = {
            path: after.get(path)
            for path, old in self._before.items()
            if self._original(after.get(path)) is not old
        }
        for owner, kind, *keys in replaced:
            if kind == "_buffers":
                self._modules[owner]._buffers[keys[0]] = self._before[owner, kind, *keys]
        read = self._read.union(map(id, outputs), map(id, replaced.values()))
        writes: list[tuple[Tensor, Tensor]] = []
        for path, new in replaced.items():
            if id(old := self._before[path]) not in read:
                continue
            owner, kind, *keys = path
            is_buffer = kind == "_buffers"
            fits = new is not None and (new.dtype, new.shape) == (old.dtype, old.shape)
            if new is None or not (is_buffer and fits and names[id(old)] == 1):
                parts = (owner, *keys) if is_buffer or kind == "_parameters" else path
                name = ".".join(map(str, parts)).lstrip(".")
                raise LaylineError(
                    f"the model reads and replaces '{name}'; to be kept between calls, a tensor "
                    "must be one registered buffer, of a fixed shape and type"
                )
            writes.append((old, new.clone()))
        if writes:  # An output may be a view of an old value.
            outputs = [x.clone() if isinstance(x, Tensor) else x for x in outputs]
        for old, new in writes:
            old.copy_(new)
        return outputs
