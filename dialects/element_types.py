"""The correspondence between MLIR element types and NumPy dtypes."""

from functools import cache

import numpy as np
from numpy.typing import DTypeLike
from xdsl.dialects.builtin import (
    ContainerType,
    IndexType,
    IntegerType,
    Signedness,
    bf16,
    f16,
    f32,
    f64,
    i1,
)
from xdsl.ir import Attribute

from layline.errors import LaylineError

_WIDTHS = (8, 16, 32, 64)
_ELEMENT_TYPES: dict[np.dtype, Attribute] = {
    np.dtype(np.bool_): i1,
    np.dtype(np.float16): f16,
    np.dtype(np.float32): f32,
    np.dtype(np.float64): f64,
    **{np.dtype(f"int{width}"): IntegerType(width) for width in _WIDTHS},
    **{np.dtype(f"uint{width}"): IntegerType(width, Signedness.UNSIGNED) for width in _WIDTHS},
}
_DTYPES: dict[Attribute, np.dtype] = {
    IndexType(): np.dtype(np.int64),
    **{IntegerType(width, Signedness.SIGNED): np.dtype(f"int{width}") for width in _WIDTHS},
    **{element: dtype for dtype, element in _ELEMENT_TYPES.items()},
}


@cache
def bfloat16() -> np.dtype:
    import ml_dtypes  # It takes longer to import than xDSL does, and most models never need it.

    return np.dtype(ml_dtypes.bfloat16)


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.itemsize == 2 and dtype.name == "bfloat16"


def smallest_normal(dtype: np.dtype) -> float:
    return float(np.finfo(np.float32 if is_bfloat16(dtype) else dtype).smallest_normal)


def scalar_type(type: Attribute) -> Attribute:
    """The element type of a shaped type; any other type itself."""
    return type.get_element_type() if isinstance(type, ContainerType) else type


def has_dtype(type: Attribute) -> bool:
    return (element := scalar_type(type)) in _DTYPES or element == bf16


def dtype_of(type: Attribute) -> np.dtype:
    """How NumPy holds a scalar type, or a shaped type's elements. Signless means signed."""
    element = scalar_type(type)
    if (dtype := _DTYPES.get(element)) is None:
        if element == bf16:
            return bfloat16()
        raise LaylineError(f"element type {element} is not supported")
    return dtype


def element_type_of(dtype: DTypeLike) -> Attribute:
    """The MLIR type of a dtype's values. Signed integers become signless."""
    if (element := _ELEMENT_TYPES.get(np.dtype(dtype))) is None:
        if is_bfloat16(np.dtype(dtype)):
            return bf16
        raise LaylineError(f"arrays of {np.dtype(dtype)} are not supported")
    return element
