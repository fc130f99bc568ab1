"""A module's tensors as weights, which the IR refers to without a copy."""

import os
import weakref
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from layline.arguments import KEPT_WEIGHT_BYTES, WeightSource
from layline.dialects.weights import Weight
from layline.errors import LaylineError
from layline.parser.pytorch.arrays import array_dtype, array_of


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The addresses, then the counts of writes. PyTorch counts none under inference_mode.

    `torch.compile` asks about every weight in every call, so the usual case has no Python loop.
    """
    addresses = list(map(torch.Tensor.data_ptr, tensors))
    try:
        return [*addresses, *map(attrgetter("_version"), tensors)]
    except RuntimeError:
        return [*addresses, *(0 if x.is_inference() else x._version for x in tensors)]


def version_of(tensor: torch.Tensor) -> list[int]:
    return versions_of([tensor])


class ModuleWeights:
    """The IR holds the tensors only while the model compiles, unless they are small."""

    def __init__(self, named: Mapping[str, torch.Tensor], given: WeightSource | None) -> None:
        """`given` replaces the values of some of the `named` tensors."""
        if isinstance(given, str | os.PathLike) or not isinstance(given, Mapping | None):
            raise LaylineError("for a PyTorch model, weights must map parameter names to values")
        self._given: dict[int, Any] = {}
        for name, value in (given or {}).items():
            if name not in named:
                raise LaylineError(f"'{name}' names no parameter or buffer of the model")
            if named[name].is_complex():
                raise LaylineError(f"'{name}' is complex, so its value cannot be replaced")
            self._given[id(named[name])] = value
        self._loans: list[_Loan] = []

    def read(self, name: str, tensor: torch.Tensor) -> Weight:
        shape, dtype = tuple(tensor.shape), array_dtype(tensor.dtype)
        value = self._given.get(id(tensor), tensor)
        if isinstance(value, torch.Tensor):
            if value.is_meta:
                raise LaylineError(f"'{name}' is on the meta device, so it has no values")
            self._loans.append(_Loan(name, value))
            value = Weight.lazy(value.shape, array_dtype(value.dtype), self._loans[-1])
        weight = value if isinstance(value, Weight) else Weight.of(value)
        if (weight.shape, weight.dtype) != (shape, dtype):
            raise LaylineError(
                f"the weight given for '{name}' is {weight.dtype} {weight.shape}; "
                f"expected {dtype} {shape}"
            )
        return weight

    def give_back(self) -> None:
        """Call once the target has copied what it needs."""
        are_small = sum(loan.nbytes for loan in self._loans) <= KEPT_WEIGHT_BYTES
        for loan in self._loans:
            loan.end(keep_copy=are_small)


class _Loan:
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.nbytes = tensor.nbytes
        self._name = name
        self._held: torch.Tensor | None = tensor
        self._tensor = weakref.ref(tensor)
        self._version = version_of(tensor)

    def end(self, keep_copy: bool) -> None:
        if keep_copy and self._held is not None:
            self._held = self._held.detach().clone()
            self._tensor, self._version = weakref.ref(self._held), version_of(self._held)
        else:
            self._held = None

    def __call__(self) -> np.ndarray:
        if (tensor := self._tensor()) is None or version_of(tensor) != self._version:
            raise LaylineError(
                f"the weight '{self._name}' has been changed or freed; to print or recompile the "
                "IR of a large model, keep its module as it was"
            )
        return array_of(tensor)
