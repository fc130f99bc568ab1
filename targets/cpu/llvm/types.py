"""How element types and constants look in registers and in memory."""

from typing import Any

import numpy as np
from llvmlite import ir
from xdsl.dialects import builtin
from xdsl.ir import Attribute

from layline.dialects.element_types import dtype_of
from layline.errors import LaylineError

# llvmlite has no annotations, and its base classes lack the attributes of their subclasses.
type Value = Any
type Type = Any

type Element = Attribute | ir.Type
"""An xDSL element type, or an LLVM scalar type that is the same in registers and in memory."""

I1: Type = ir.IntType(1)
I8: Type = ir.IntType(8)
I16: Type = ir.IntType(16)
I32: Type = ir.IntType(32)
I64: Type = ir.IntType(64)
F16: Type = ir.HalfType()
F32: Type = ir.FloatType()
F64: Type = ir.DoubleType()
PTR: Type = ir.PointerType()
VOID: Type = ir.VoidType()


class Splat(ir.Constant):
    """A constant vector of equal lanes, which prints its value once."""

    def __init__(self, scalar: Value, lanes: int) -> None:
        super().__init__(ir.VectorType(scalar.type, lanes), scalar)
        self.scalar = scalar

    def _get_reference(self) -> str:
        return f"splat ({self.scalar})"


def vector_of(scalar: Type, lanes: int | None) -> Type:
    """A vector type, or the scalar type itself when `lanes` is None."""
    return scalar if lanes is None else ir.VectorType(scalar, lanes)


def lanes_of(value: Value) -> int | None:
    return value.type.count if isinstance(value.type, ir.VectorType) else None


def scalar_of(llvm_type: Type) -> Type:
    return llvm_type.element if isinstance(llvm_type, ir.VectorType) else llvm_type


def bits_of(llvm_type: Type) -> int:
    """The width of one lane."""
    scalar = scalar_of(llvm_type)
    return scalar.width if isinstance(scalar, ir.IntType) else {F16: 16, F32: 32}.get(scalar, 64)


def is_half(element: Element) -> bool:
    return isinstance(element, builtin.BFloat16Type | builtin.Float16Type)


def register_type(element: Element) -> Type:
    """The type that arithmetic works in. bf16 and f16 live in f32 registers."""
    if isinstance(element, ir.Type):
        return element
    if isinstance(element, builtin.Float32Type) or is_half(element):
        return F32
    if isinstance(element, builtin.Float64Type):
        return F64
    if isinstance(element, builtin.IndexType):
        return I64
    if isinstance(element, builtin.IntegerType):
        return ir.IntType(element.width.data)
    raise LaylineError(f"the cpu target does not support the element type {element}")


def memory_type(element: Element, lanes: int | None = None) -> Type:
    """The type that loads and stores move. An i1 takes a byte."""
    scalar = I16 if is_half(element) else register_type(element)
    if isinstance(scalar, ir.IntType):
        scalar = ir.IntType(max(8, 1 << (scalar.width - 1).bit_length()))
    return vector_of(scalar, lanes)


def bytes_of(element: Element) -> int:
    return bits_of(memory_type(element)) // 8


def constant(value: float, element: Element, lanes: int | None = None) -> Value:
    """A constant in its register type, rounded or wrapped to fit the element type."""
    scalar_type = register_type(element)
    if isinstance(element, Attribute) and is_half(element):
        with np.errstate(over="ignore"):
            value = float(dtype_of(element).type(value))
    if isinstance(scalar_type, ir.IntType):
        half_range = 1 << (scalar_type.width - 1)
        scalar = ir.Constant(scalar_type, (int(value) + half_range) % (2 * half_range) - half_range)
    else:
        scalar = ir.Constant(scalar_type, float(value))
    return scalar if lanes is None else Splat(scalar, lanes)


def constant_like(value: float, model: Value) -> Value:
    return constant(value, scalar_of(model.type), lanes_of(model))


def known_value(value: Value) -> float | None:
    """The number that every lane is known to hold, if any."""
    scalar = value.scalar if isinstance(value, Splat) else value
    if isinstance(scalar, ir.Constant) and isinstance(scalar.constant, int | float):
        return scalar.constant
    return None
