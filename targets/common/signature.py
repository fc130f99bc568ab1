"""Checks the arguments of a call against a function's signature."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from xdsl.dialects.builtin import IntegerType, ShapedType, Signedness, StringAttr
from xdsl.ir import Operation, SSAValue

from layline.dialects.diagnostics import error_at, location_of
from layline.dialects.element_types import dtype_of, has_dtype, is_bfloat16, scalar_type
from layline.dialects.shapes import fits, format_shape
from layline.errors import LaylineError, Location

_ARRAY_INTERFACES = ("__array__", "__array_interface__")


@dataclass(frozen=True)
class Parameter:
    """What one argument must be. It holds no IR, so it keeps no weights alive."""

    name: str
    shape: tuple[int, ...]
    """A dynamic size is negative, and a scalar has no sizes."""
    dtype: np.dtype
    signless: bool
    type_text: str
    location: Location | None

    @classmethod
    def of(cls, argument: SSAValue, name: str) -> Self:
        declared, element = argument.type, scalar_type(argument.type)
        is_unranked = element != declared and not isinstance(declared, ShapedType)
        if is_unranked or not has_dtype(declared):
            raise error_at(argument, f"arguments of type {declared} are not supported")
        return cls(
            name,
            declared.get_shape() if isinstance(declared, ShapedType) else (),
            dtype_of(declared),
            isinstance(element, IntegerType) and element.signedness.data == Signedness.SIGNLESS,
            str(declared),
            location_of(argument),
        )

    def check_shape(self, shape: Sequence[int]) -> None:
        if not fits(shape, self.shape):
            raise self._error(f"has shape {format_shape(shape)}")

    def convert(self, value: Any) -> np.ndarray:
        """`value` as an array of this shape and dtype, copied only if its dtype must change."""
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise self._error(f"is not an array ({error})") from None
        if any(hasattr(value, name) for name in _ARRAY_INTERFACES):
            array = self._from_array(array)
        else:
            array = self._from_python(array, type(value).__name__)
        self.check_shape(array.shape)
        return array

    def _from_array(self, array: np.ndarray) -> np.ndarray:
        given = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        same_bits = self.signless and given.kind == "u" and given.itemsize == self.dtype.itemsize
        holds_bf16 = is_bfloat16(self.dtype) and given == np.float32
        if not (given == self.dtype or holds_bf16 or (same_bits and self.dtype.kind == "i")):
            raise self._error(f"has dtype {given}, not {self.dtype}")
        return array.astype(self.dtype, copy=False)

    def _from_python(self, array: np.ndarray, type_name: str) -> np.ndarray:
        """Python's numbers have no width, so they take the parameter's if they fit."""
        is_integer = self.dtype.kind in "biu"
        if array.size and array.dtype.kind not in ("biu" if is_integer else "biuf"):
            raise self._error(f"is a {type_name}" + (f" of {array.dtype}" if array.ndim else ""))
        converted = array.astype(self.dtype)
        if is_integer and not np.array_equal(converted, array):
            raise self._error(f"has a value that does not fit in {self.dtype}")
        return converted

    def _error(self, problem: str) -> LaylineError:
        return LaylineError(f"{self.name} {problem}; expected {self.type_text}", self.location)


@dataclass(frozen=True)
class Signature:
    function_name: str
    parameters: tuple[Parameter, ...]
    location: Location | None

    @classmethod
    def of(cls, function: Operation) -> Self:
        """The signature of a function-like op that has a body."""
        name = function.get_attr_or_prop("sym_name")
        assert isinstance(name, StringAttr)
        arguments = function.regions[0].blocks[0].args
        parameters = tuple(Parameter.of(a, f"argument {a.index}") for a in arguments)
        return cls(name.data, parameters, location_of(function))

    def check(self, arguments: Sequence[Any]) -> list[np.ndarray]:
        """The arguments as C-contiguous, aligned, native-endian arrays; scalars have rank 0."""
        count = len(self.parameters)
        if len(arguments) != count:
            raise LaylineError(
                f"@{self.function_name} takes {count} argument{'' if count == 1 else 's'}, "
                f"but got {len(arguments)}",
                self.location,
            )
        return [
            np.require(parameter.convert(argument), requirements=("C", "A"))
            for parameter, argument in zip(self.parameters, arguments, strict=True)
        ]
