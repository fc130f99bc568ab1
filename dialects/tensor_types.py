"""Short ways to ask about a tensor's type."""

from typing import cast

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, SSAValue


def is_tensor(value: SSAValue) -> bool:
    return isinstance(value.type, TensorType)


def tensor_type(value: SSAValue) -> TensorType[Attribute]:
    return cast("TensorType[Attribute]", value.type)  # Subscripting at each call would be slow.


def shape_of(value: SSAValue) -> tuple[int, ...]:
    """Dynamic dimensions are negative."""
    return tuple([size.data for size in tensor_type(value).shape.data])
