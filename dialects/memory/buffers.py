"""The sizes of buffers, and what an allocation may ask of its place."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    ArrayAttr,
    ComplexType,
    FixedBitwidthType,
    IndexType,
    IntegerAttr,
    MemRefType,
    NoneAttr,
    StringAttr,
    VectorType,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from layline.dialects.memory.spaces import verify_alignment

OFFSET = "memory.offset"
BANK = "memory.bank"
APART = "memory.apart"
SPILLED_FROM = "memory.spilled_from"

Size = int | SSAValue


def element_bytes(element: Attribute) -> int | None:
    """The distance between neighbouring elements, or None when only a target knows it."""
    if isinstance(element, IndexType):
        return 8
    if isinstance(element, ComplexType):
        part = element_bytes(element.element_type)
        return part and 2 * part
    if isinstance(element, VectorType) and not any(
        flag.value.data for flag in element.scalable_dims
    ):
        *rows, lanes = element.get_shape() or (1,)
        lane = element_bytes(element.element_type)
        return lane and prod(rows) * _power_of_two(lanes * lane)
    if isinstance(element, FixedBitwidthType):
        return _power_of_two(-(-element.bitwidth // 8))
    return None


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def static_bytes(buffer: MemRefType) -> int | None:
    """The size of a contiguous buffer, when its type alone gives it."""
    shape, element = buffer.get_shape(), element_bytes(buffer.element_type)
    return None if element is None or DYNAMIC_INDEX in shape else prod(shape) * element


def verify_contiguous(buffer: MemRefType, sizes: Sequence[SSAValue] | None = None) -> None:
    if not isinstance(buffer.layout, NoneAttr):
        raise VerifyException(f"{buffer} must be contiguous, without a memref layout")
    if sizes is not None and len(sizes) != (needed := buffer.get_shape().count(DYNAMIC_INDEX)):
        raise VerifyException(f"{buffer} needs {needed} sizes, but has {len(sizes)}")


class Requests(NamedTuple):
    """What the attributes of a `memref.alloc` or `memory.buffer` ask for."""

    alignment: int | None
    offset: int | None
    bank: int | None
    apart: tuple[str, ...]
    """Buffers with a tag in common share no address, even at different times."""


def requests_of(op: Operation) -> Requests:
    def number(name: str) -> int | None:
        value = op.get_attr_or_prop(name)
        if value is None:
            return None
        if not isinstance(value, IntegerAttr) or value.value.data < 0:
            raise VerifyException(f"'{name}' must be an integer that is not negative")
        return value.value.data

    if not all(isinstance(tag, StringAttr) for tag in _listed_apart(op)):
        raise VerifyException(f"'{APART}' must be a string or a list of strings")
    if (alignment := number("alignment") or None) is not None:
        verify_alignment(alignment)
    return Requests(alignment, number(OFFSET), number(BANK), apart_tags(op))


def apart_tags(op: Operation) -> tuple[str, ...]:
    return tuple({tag.data: None for tag in _listed_apart(op) if isinstance(tag, StringAttr)})


def _listed_apart(op: Operation) -> Sequence[Attribute]:
    apart = op.attributes.get(APART)
    return () if apart is None else apart.data if isinstance(apart, ArrayAttr) else (apart,)


def describe(buffer: SSAValue) -> str:
    """How messages refer to a buffer."""
    return f"%{buffer.name_hint}" if buffer.name_hint else f"a {buffer.type}"
