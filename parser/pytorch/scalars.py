"""Scalar arithmetic with PyTorch's types, written with Python's operators."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from xdsl.dialects import arith, cf, math
from xdsl.dialects.builtin import (
    AnyFloat,
    FloatAttr,
    IndexType,
    IntegerAttr,
    IntegerType,
    LocationAttr,
    bf16,
    f16,
    f32,
    f64,
    i1,
    i8,
    i16,
    i32,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, SSAValue

from layline.dialects.upstream.elementwise import ARITH_OPS, MATH_OPS
from layline.dialects.upstream.scalars import convert

INDEX = IndexType()

Number = bool | int | float

_ELEMENT_TYPES: dict[torch.dtype, AnyFloat | IntegerType] = {
    torch.bool: i1,
    torch.uint8: i8,
    torch.int8: i8,
    torch.int16: i16,
    torch.int32: i32,
    torch.int64: i64,
    torch.bfloat16: bf16,
    torch.float16: f16,
    torch.float32: f32,
    torch.float64: f64,
}
_OPS: dict[str, type[Operation]] = {
    op.name: op for op in (*arith.Arith.operations, *math.Math.operations, *ARITH_OPS, *MATH_OPS)
}
# The op for floats, signed integers, unsigned integers and bools.
_BINARY = {
    "add": ("addf", "addi", "addi", "ori"),
    "sub": ("subf", "subi", "subi", "xori"),
    "mul": ("mulf", "muli", "muli", "andi"),
    "div": ("divf", "divsi", "divui", "divui"),
    "rem": ("remf", "remsi", "remui", "remui"),
    "max": ("maximumf", "maxsi", "maxui", "ori"),
    "min": ("minimumf", "minsi", "minui", "andi"),
    "shl": ("", "shli", "shli", "shli"),
    "shr": ("", "shrsi", "shrui", "shrui"),
    **{name: ("", *[f"{name}i"] * 3) for name in ("and", "or", "xor")},
}


class UnsupportedError(Exception):
    """Says what cannot be imported. The importer adds where it is."""


def element_type(dtype: torch.dtype) -> AnyFloat | IntegerType:
    if dtype not in _ELEMENT_TYPES:
        raise UnsupportedError(f"tensors of {dtype} are not supported")
    return _ELEMENT_TYPES[dtype]


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """PyTorch computes narrow floats in f32, and rounds each op's result."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


class Writer:
    """Appends ops to a block. Constants go once into the outermost block."""

    def __init__(self, block: Block, location: LocationAttr, outer: Writer | None = None) -> None:
        self.block = block
        self.location = location
        self._root: Writer = outer._root if outer else self
        self._constants: dict[tuple[str, Attribute], SSAValue] = {}

    def add[Op: Operation](self, op: Op) -> Op:
        op.location = self.location
        self.block.add_op(op)
        return op

    def op(self, name: str, type: Attribute, *operands: SSAValue) -> SSAValue:
        return self.add(_OPS[name].create(operands=operands, result_types=[type])).results[0]

    def compare(self, predicate: str, left: SSAValue, right: SSAValue) -> SSAValue:
        kind = arith.CmpfOp if isinstance(left.type, AnyFloat) else arith.CmpiOp
        return self.add(kind(left, right, predicate)).result

    def require(self, condition: SSAValue, message: str) -> None:
        self.add(cf.AssertOp(condition, message))

    def constant(self, number: Number, type: AnyFloat | IntegerType | IndexType) -> SSAValue:
        key, root = (repr(number), type), self._root
        if key not in root._constants:
            if isinstance(type, AnyFloat):
                attr = FloatAttr(float(number), type)
            else:
                attr = IntegerAttr(int(number), type, truncate_bits=True)
            root._constants[key] = root.add(arith.ConstantOp(attr)).result
        return root._constants[key]

    def number(self, number: Number, dtype: torch.dtype) -> Scalar:
        if dtype == torch.bool:
            number = bool(number)
        elif dtype.is_floating_point and abs(number) > 1:  # Beyond the range lies infinity.
            number = torch.tensor(number, dtype=torch.float64).to(dtype).item()
        return Scalar(self, self.constant(number, element_type(dtype)), dtype)

    def from_index(self, index: SSAValue) -> Scalar:
        return Scalar(self, self.op("arith.index_cast", i64, index), torch.int64)


def _operator(name: str, swapped: bool = False) -> Callable[[Scalar, Scalar | Number], Scalar]:
    def apply(self: Scalar, other: Scalar | Number) -> Scalar:
        return self.like(other).binary(name, self) if swapped else self.binary(name, other)

    return apply


def _comparison(relation: str) -> Callable[[Scalar, Scalar | Number], Scalar]:
    return lambda self, other: self.compare(relation, other)


@dataclass(frozen=True, eq=False)
class Scalar:
    """A value in the block of `writer`. Both sides of an operator have one dtype."""

    writer: Writer
    value: SSAValue
    dtype: torch.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def is_unsigned(self) -> bool:
        return self.dtype in (torch.bool, torch.uint8)

    def like(self, other: Scalar | Number) -> Scalar:
        return other if isinstance(other, Scalar) else self.writer.number(other, self.dtype)

    def call(self, name: str, *others: Scalar | Number) -> Scalar:
        operands = [self.value, *(self.like(other).value for other in others)]
        return Scalar(self.writer, self.writer.op(name, self.value.type, *operands), self.dtype)

    def binary(self, name: str, other: Scalar | Number) -> Scalar:
        kind = 0 if self.is_float else 3 if self.dtype == torch.bool else 1 + self.is_unsigned
        return self.call(f"arith.{_BINARY[name][kind]}", other)

    def compare(self, relation: str, other: Scalar | Number) -> Scalar:
        if self.is_float:
            relation = "une" if relation == "ne" else f"o{relation}"
        elif relation not in ("eq", "ne"):
            relation = ("u" if self.is_unsigned else "s") + relation
        value = self.writer.compare(relation, self.value, self.like(other).value)
        return Scalar(self.writer, value, torch.bool)

    def where(self, then: Scalar | Number, otherwise: Scalar | Number) -> Scalar:
        """At least one choice must be a Scalar."""
        model = then if isinstance(then, Scalar) else otherwise
        assert isinstance(model, Scalar)
        choices = model.like(then).value, model.like(otherwise).value
        value = self.writer.op("arith.select", model.value.type, self.value, *choices)
        return Scalar(self.writer, value, model.dtype)

    def to(self, dtype: torch.dtype) -> Scalar:
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self.compare("ne", 0)
        if self.is_float and dtype == torch.uint8:
            return self.to(torch.int64).to(dtype)
        converted = convert(self.value, element_type(dtype), self.is_unsigned)
        fresh, value = [], converted
        while value is not self.value:
            assert isinstance(value.owner, Operation)
            fresh.append(value.owner)
            value = value.owner.operands[0]
        for op in reversed(fresh):
            self.writer.add(op)
        return Scalar(self.writer, converted, dtype)

    def widened(self) -> Scalar:
        return self.to(working_dtype(self.dtype))

    def to_index(self) -> SSAValue:
        return self.writer.op("arith.index_cast", INDEX, self.to(torch.int64).value)

    def is_nan(self) -> Scalar:
        return self.compare("ne", self)

    def __neg__(self) -> Scalar:
        return self.call("arith.negf") if self.is_float else 0 - self

    def __invert__(self) -> Scalar:
        return self ^ -1

    def __abs__(self) -> Scalar:
        if self.is_unsigned:
            return self
        return self.call("math.absf" if self.is_float else "math.absi")

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")
    maximum, minimum = _operator("max"), _operator("min")
    equals = _comparison("eq")
