"""Matches the arguments of a call with those of the example, and lists their tensors."""

import inspect
import re
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, Self

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from layline.errors import LaylineError
from layline.parser.pytorch.guards import user_inputs
from layline.parser.pytorch.program import is_variable
from layline.pytorch.signatures import signature_of

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def split_example(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Mapping):
        return (), dict(example)
    return tuple(example) if isinstance(example, tuple | list) else (example,), {}


class Inputs:
    """The tensors are numbered in the order of the parameters of `forward`. Any other value is
    compiled in, so a call must repeat it."""

    def __init__(
        self,
        parameters: Sequence[str],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        varying: Sequence[bool] | None = None,
    ) -> None:
        """`parameters` names the arguments that can be given by position."""
        self._parameters = list(parameters)
        self._positional = len(args)
        named = self._named(args, kwargs)
        if varying is None:
            order = {name: place for place, name in enumerate(self._parameters)}
            keys = [
                *list(named)[: len(args)],
                *sorted(kwargs, key=lambda k: order.get(k, len(order))),
            ]
            named = {key: named[key] for key in keys}
        self.keys = list(named)
        paths, self._spec = pytree.tree_flatten_with_path(named)
        self._leaves = [torch.as_tensor(x) if isinstance(x, np.ndarray) else x for _, x in paths]
        self.leaf_names = [f"{str(path[0])[2:-2]}{pytree.keystr(path[1:])}" for path, _ in paths]
        varying = varying or [isinstance(x, torch.Tensor) for x in self._leaves]
        self._places = [place for place, varies in enumerate(varying) if varies]
        self.names = [self.leaf_names[place] for place in self._places]
        self.examples = [self._leaves[place] for place in self._places]
        for place in self._places:
            self._leaves[place] = None

    @classmethod
    def of_module(cls, module: torch.nn.Module, example: Any) -> Self:
        if example is None:
            raise LaylineError("compiling a torch.nn.Module needs example_inputs")
        args, kwargs = split_example(example)
        signature = signature_of(module.forward)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            name = type(module).__name__
            raise LaylineError(f"example_inputs do not fit {name}.forward: {error}") from None
        names = [name for name, p in signature.parameters.items() if p.kind in _POSITIONAL]
        inputs = cls(names, args, kwargs)
        for name, leaf in zip(inputs.leaf_names, inputs._leaves, strict=True):
            # Tracing would freeze its attributes, and leave fake tensors in those it writes to.
            if hasattr(leaf, "__dict__") and not (callable(leaf) or isinstance(leaf, Enum)):
                raise LaylineError(
                    f"{name} is a {type(leaf).__name__}, which PyTorch cannot take apart; pass "
                    "tensors, or see torch.export.register_dataclass"
                )
        return inputs

    @classmethod
    def of_program(cls, program: ExportedProgram) -> Self:
        values = [node.meta["val"] for node in user_inputs(program)]
        assert program.call_spec.in_spec is not None
        args, kwargs = program.call_spec.in_spec.unflatten(values)
        signature = program.module_call_graph[0].signature
        names = signature.forward_arg_names if signature else None
        return cls(names or (), args, kwargs, list(map(is_variable, values)))

    def for_calls(self, numbers: Sequence[int]) -> Inputs:
        """The inputs of a model that takes only these tensors. It holds none of the example's."""
        left_out = {name for number, name in enumerate(self.names) if number not in numbers}
        tensors = [torch.empty(0) if n in numbers else None for n in range(len(self.names))]
        args, kwargs = self.arguments(tensors)
        # A container that only holds state goes; in any other, None stands in for it.
        named = {
            key: value
            for key, value in self._named(args, kwargs).items()
            if not any(re.match(rf"{key}\b", name) for name in left_out)
            or any(leaf is not None for leaf in pytree.tree_leaves(value))
        }
        parameters = [key for key in self._named([None] * len(args), {}) if key in named]
        parameters += [p for p in self._parameters[len(args) :] if p in named or p not in self.keys]
        varying = [isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(named)]
        return Inputs(parameters, (), named, varying)

    @property
    def parameters(self) -> Sequence[str]:
        return self._parameters

    @property
    def are_leading(self) -> bool:
        """Whether a call with one positional tensor for each input matches the example."""
        leading = list(self._named([None] * len(self.names), {}))
        return self.names == self.keys == leading

    def number_of(self, key: int | str) -> int:
        """The tensor that a name, an index or `argN` stands for."""
        spellings = [
            (name, number, str(number), f"arg{number}") for number, name in enumerate(self.names)
        ]
        for column in zip(*spellings, strict=True):
            if key in column:
                return column.index(key)
        raise LaylineError(f"'{key}' names no input; the inputs are {', '.join(self.names)}")

    def arguments(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The example's call, with these tensors."""
        leaves = list(self._leaves)
        for place, tensor in zip(self._places, tensors, strict=True):
            leaves[place] = tensor
        named = self._spec.unflatten(leaves)
        return [named.pop(key) for key in self.keys[: self._positional]], named

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensors of a call."""
        named, keys = self._named(args, kwargs), set(self.keys)
        if named.keys() != keys:
            named = {key: x for key, x in named.items() if x is not None or key in keys}
        if named.keys() != keys:
            raise LaylineError(
                f"the model was compiled to take ({', '.join(self.keys)}), "
                f"but got ({', '.join(named)})"
            )
        if self.names == self.keys:
            return [named[key] for key in self.keys]
        try:
            leaves = [named[key] for key in self.keys]
            if self.leaf_names != self.keys:
                leaves = self._spec.flatten_up_to(dict(zip(self.keys, leaves, strict=True)))
        except ValueError as error:
            raise LaylineError(f"the arguments are not nested like the example: {error}") from None
        for place, (given, known) in enumerate(zip(leaves, self._leaves, strict=True)):
            if place not in self._places and (type(given) is not type(known) or given != known):
                name = self.leaf_names[place]
                shown = "a tensor" if isinstance(given, torch.Tensor) else repr(given)
                raise LaylineError(f"the model was compiled for {name}={known!r}, but got {shown}")
        return [leaves[place] for place in self._places]

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if not args:
            return dict(kwargs)
        extra = (f"arg{n}" for n in range(len(self._parameters), len(args)))
        named = dict(zip((*self._parameters, *extra), args, strict=False))
        if twice := named.keys() & kwargs.keys():
            raise LaylineError(f"the argument {min(twice)} is given twice")
        return named | dict(kwargs)
