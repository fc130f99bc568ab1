"""What a user says about a model's arguments: their values, and their typical shapes."""

import os
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import UnionType
from typing import Any, cast

import numpy as np

from layline.arrays import read_arrays
from layline.dialects.weights import Weight
from layline.errors import LaylineError, Location
from layline.targets.common.signature import Parameter, Signature
from layline.transforms.arguments.shape_hints import parse_shape_hints

Arg = int | str
"""An argument's index, or `argN`."""

ArgList = Arg | Iterable[Arg]
WeightSource = Mapping[Any, Any] | str | os.PathLike[str]
ShapeSource = Mapping[Any, Sequence[int]] | Iterable[str]


KEPT_WEIGHT_BYTES = 16 << 20
"""Up to this total, a model's IR keeps its own copy of the weights."""


def check_kind(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    if not isinstance(value, kind):
        raise LaylineError(f"{name} must be {wanted}, not a {type(value).__name__}")


def numbered[T](
    signature: Signature, items: Iterable[tuple[Arg, T]], file: Location | None = None
) -> dict[int, T]:
    """The items by argument number. `file` is where the keys came from."""
    count = len(signature.parameters)
    result: dict[int, T] = {}
    for key, item in items:
        match = re.fullmatch(r"(?:%?arg)?([0-9]{1,9})", str(key).strip(), re.IGNORECASE)
        if match is None or int(match[1]) >= count:
            known = {0: "none", 1: "only arg0"}.get(count, f"arg0 to arg{count - 1}")
            message = f"'{key}' names no argument of @{signature.function_name}, which has {known}"
            raise LaylineError(message, file or signature.location)
        if int(match[1]) in result:
            raise LaylineError(f"arg{match[1]} is given twice", file or signature.location)
        result[int(match[1])] = item
    return result


def read_number(signature: Signature, argument: Arg | None) -> int | None:
    return None if argument is None else next(iter(numbered(signature, [(argument, None)])))


def words_of(source: object) -> list[str]:
    """The items of a list, or the parts between the commas of anything else."""
    if source is None:
        return []
    is_list = np.iterable(source) and not isinstance(source, str | bytes)
    return list(map(str, cast(Iterable[object], source))) if is_list else str(source).split(",")


def read_numbers(signature: Signature, arguments: ArgList | None) -> list[int]:
    """The numbers of the arguments in a list, or in a string such as `arg1,2`."""
    return list(numbered(signature, ((key, None) for key in words_of(arguments))))


def parameter_of(signature: Signature, number: int) -> Parameter:
    """A parameter whose errors call it `argN`, as files and options do."""
    return replace(signature.parameters[number], name=f"arg{number}")


def read_named_arrays(
    signature: Signature, path: str | os.PathLike[str]
) -> tuple[dict[int, np.ndarray], dict[int, np.ndarray]]:
    """A file's `argN` arrays and its `outN` arrays, each by number."""
    arrays = read_arrays(path)
    names = [name for name in arrays if re.fullmatch(r"out[0-9]{1,9}", name, re.IGNORECASE)]
    results = {int(name[3:]): arrays.pop(name) for name in names}
    return numbered(signature, arrays.items(), Location(str(path))), results


def read_weights(signature: Signature, source: WeightSource | None) -> dict[int, Any]:
    if isinstance(source, str | os.PathLike):
        return read_named_arrays(signature, source)[0]
    check_kind("weights", source, Mapping | None, "a mapping or a file")
    return numbered(signature, (source or {}).items())


def read_shapes(signature: Signature, source: ShapeSource | None) -> dict[int, tuple[int, ...]]:
    """Shapes by argument number, from a mapping or from strings such as `arg0=4x128`."""
    if isinstance(source, Mapping):
        specs = [f"{key}={'x'.join(words_of(shape))}" for key, shape in source.items()]
    else:
        specs = [source] if isinstance(source, str) else words_of(source)
    hints = [hint for spec in specs for hint in parse_shape_hints([spec]).items()]
    shapes = numbered(signature, hints)
    for number, shape in shapes.items():
        parameter_of(signature, number).check_shape(shape)
    return shapes


class BorrowedWeights:
    """The user's arrays as weights, which the IR holds only while the model compiles."""

    def __init__(self, signature: Signature, values: Mapping[int, Any]) -> None:
        arrays = {n: parameter_of(signature, n).convert(value) for n, value in values.items()}
        self._loans: list[_Loan] = []
        if sum(array.nbytes for array in arrays.values()) <= KEPT_WEIGHT_BYTES:
            self.weights = {number: Weight.of(array.copy()) for number, array in arrays.items()}
            return
        self.weights = {}
        for number, array in arrays.items():
            self._loans.append(_Loan(number, array))
            self.weights[number] = Weight.lazy(array.shape, array.dtype, self._loans[-1])

    def give_back(self) -> None:
        """Call once the target has copied what it needs."""
        for loan in self._loans:
            loan.held = None


class _Loan:
    def __init__(self, number: int, array: np.ndarray) -> None:
        self.held: np.ndarray | None = array
        self._number = number
        self._array = weakref.ref(array)

    def __call__(self) -> np.ndarray:
        if (array := self._array()) is None:
            raise LaylineError(
                f"the weight arg{self._number} has been freed; to print or recompile the IR of "
                "a large model, pass its weights as NumPy arrays and keep them"
            )
        return array
