"""The straight-line half of the builder: arithmetic with folding, vectors and calls.

A Python number may stand for an operand: it takes the type of the other operand, or i64. A scalar
that meets a vector is splatted. `lanes=None` means a scalar.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

from llvmlite import ir

from layline.targets.cpu.llvm.types import (
    I1,
    I32,
    I64,
    PTR,
    Splat,
    Type,
    Value,
    constant,
    constant_like,
    lanes_of,
    scalar_of,
    vector_of,
)
from layline.targets.cpu.machine import Machine

type Index = Any
"""A Python int or an LLVM integer value."""

_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}


def _operation(
    name: str,
    fold: Callable[[Any, Any], Any],
    identity: int | None = None,
    commutes: bool = False,
) -> Any:
    emit = getattr(ir.IRBuilder, name)

    def method(self: ValueBuilder, left: Index, right: Index, **options: Any) -> Index:
        if not isinstance(left, ir.Value) and not isinstance(right, ir.Value):
            return fold(left, right)
        if commutes and not isinstance(left, ir.Value):
            left, right = right, left
        if isinstance(right, int) and right == identity:
            return left
        if isinstance(right, int) and (name, right) in (("mul", 0), ("urem", 1)):
            return 0 if cast(Value, left).type == I64 else constant_like(0, left)
        return emit(self, *self.unify(left, right), **options)

    return method


class ValueBuilder(ir.IRBuilder):
    block: Any  # pyright: ignore[reportIncompatibleMethodOverride]

    def __init__(self, block: ir.Block, machine: Machine) -> None:
        super().__init__(block)
        self.machine = machine
        self.counts: dict[Value, Index] = {}
        """How many lanes each mask from `first_lanes` holds."""

    @classmethod
    def define(
        cls, module: ir.Module, name: str, result: Type, arguments: Sequence[Type], machine: Machine
    ) -> Self:
        """Starts a function. Its parameters are `builder.function.args`."""
        function = ir.Function(module, ir.FunctionType(result, arguments), name)
        function.attributes.add("nounwind")
        return cls(function.append_basic_block("entry"), machine)

    # Arithmetic

    add: Any = _operation("add", operator.add, 0, commutes=True)
    sub = _operation("sub", operator.sub, 0)
    mul = _operation("mul", operator.mul, 1, commutes=True)
    udiv = _operation("udiv", operator.floordiv, 1)
    urem = _operation("urem", operator.mod)
    shl = _operation("shl", operator.lshift, 0)
    lshr = _operation("lshr", operator.rshift, 0)
    ashr = _operation("ashr", operator.rshift, 0)
    and_ = _operation("and_", operator.and_, -1, commutes=True)
    or_ = _operation("or_", operator.or_, 0, commutes=True)
    xor = _operation("xor", operator.xor, 0, commutes=True)
    fadd = _operation("fadd", operator.add)
    fsub = _operation("fsub", operator.sub)
    fmul = _operation("fmul", operator.mul)
    fdiv = _operation("fdiv", operator.truediv)

    def value(self, number: Index) -> Value:
        """Makes a Python int an i64 and a bool an i1."""
        if isinstance(number, ir.Value):
            return number
        return constant(number, I1 if isinstance(number, bool) else I64)

    def unify(self, *operands: Index) -> list[Value]:
        """Gives numbers, scalars and vectors one type."""
        values: list[Value] = [each for each in operands if isinstance(each, ir.Value)]
        if not values:
            return [self.value(each) for each in operands]
        model = next((each for each in values if lanes_of(each)), values[0])
        return [
            self.splat(each, lanes_of(model))
            if isinstance(each, ir.Value)
            else constant_like(each, model)
            for each in operands
        ]

    def min(self, left: Index, right: Index) -> Index:
        """The signed minimum."""
        return self.where(self.compare("<", left, right), left, right)

    def max(self, left: Index, right: Index) -> Index:
        """The signed maximum."""
        return self.where(self.compare(">", left, right), left, right)

    def ceildiv(self, left: Index, right: Index) -> Index:
        return self.udiv(self.add(left, self.sub(right, 1)), right)

    def compare(self, relation: str, left: Index, right: Index, unsigned: bool = False) -> Index:
        """A signed or ordered comparison such as `<=`. Two Python numbers give a bool."""
        if not isinstance(left, ir.Value) and not isinstance(right, ir.Value):
            if unsigned:
                left, right = left % (1 << 64), right % (1 << 64)
            return _COMPARISONS[relation](left, right)
        left, right = self.unify(left, right)
        if not isinstance(scalar_of(left.type), ir.IntType | ir.PointerType):
            return self.fcmp_ordered(relation, left, right)
        return (self.icmp_unsigned if unsigned else self.icmp_signed)(relation, left, right)

    def where(self, condition: Index, if_true: Index, if_false: Index) -> Index:
        if not isinstance(condition, ir.Value):
            return if_true if condition else if_false
        arms = self.unify(if_true, if_false)
        return self.select(condition, *(self.splat(arm, lanes_of(condition)) for arm in arms))

    def fmuladd(self, left: Value, right: Value, addend: Value) -> Value:
        """`left * right + addend`, fused where the machine can."""
        return self.intrinsic("fmuladd", self.unify(left, right, addend))

    def cast(self, instruction: str, value: Value, scalar: Type) -> Value:
        """Applies a cast such as `zext` or `bitcast` to each lane."""
        return getattr(self, instruction)(value, vector_of(scalar, lanes_of(value)))

    def resize(self, value: Value, scalar: Type, signed: bool = True) -> Value:
        """Extends or truncates integer lanes."""
        if scalar_of(value.type).width > scalar.width:
            return self.cast("trunc", value, scalar)
        return self.cast("sext" if signed else "zext", value, scalar)

    def freeze(self, value: Value) -> Value:
        """Turns poison into some fixed value."""
        frozen = ir.Instruction(self.block, value.type, "freeze", [value])
        self._insert(frozen)
        return frozen

    # Vectors

    def splat(self, scalar: Index, lanes: int | None) -> Value:
        """Repeats a scalar in each lane. A vector, or `lanes=None`, passes through."""
        scalar = self.value(scalar)
        if lanes is None or lanes_of(scalar):
            return scalar
        if isinstance(scalar, ir.Constant):
            return Splat(scalar, lanes)
        undefined = ir.Constant(ir.VectorType(scalar.type, lanes), None)
        first = self.insert_element(undefined, scalar, I32(0))
        return self.shuffle_vector(first, undefined, ir.Constant(ir.VectorType(I32, lanes), None))

    def shuffle(self, first: Value, second: Value, picks: Sequence[int]) -> Value:
        """Picks lanes from the concatenation of two vectors."""
        return self.shuffle_vector(first, second, ir.VectorType(I32, len(picks))(list(picks)))

    def lane_numbers(self, lanes: int, scalar: Type = I64) -> Value:
        return ir.Constant(ir.VectorType(scalar, lanes), list(range(lanes)))

    def first_lanes(self, count: Index, lanes: int) -> Value:
        """The mask of lanes below `count`, which may be negative or beyond `lanes`."""
        clamped = self.max(self.min(count, lanes), 0)
        if isinstance(count, int):
            mask = ir.VectorType(I1, lanes)([int(lane < count) for lane in range(lanes)])
        else:
            mask = self.compare("<", self.lane_numbers(lanes, I32), self.resize(clamped, I32))
        self.counts[mask] = clamped
        return mask

    def any_lane(self, mask: Value) -> Value:
        return (
            self.intrinsic("vector.reduce.or", [mask], I1, [mask.type]) if lanes_of(mask) else mask
        )

    # Calls

    def call_named(self, name: str, result: Type, arguments: Sequence[Index]) -> Value:
        """Calls a function of this module, declaring it if need be."""
        values = [self.value(argument) for argument in arguments]
        return self.call(self.declare(name, result, [value.type for value in values]), values)

    def declare(self, name: str, result: Type, arguments: Sequence[Type]) -> Value:
        known = self.module.globals.get(name)
        return known or ir.Function(self.module, ir.FunctionType(result, arguments), name)

    def function_pointer(self, name: str) -> Value:
        """The address of a function that is already declared, as an opaque pointer."""
        return ir.FormattedConstant(PTR, self.module.globals[name].get_reference())

    def call_pointer(self, pointer: Value, result: Type, arguments: Sequence[Index]) -> Value:
        values = [self.value(argument) for argument in arguments]
        # llvmlite reads the signature from the callee, where an opaque pointer has none.
        callee: Value = ir.FormattedConstant(PTR, pointer.get_reference())
        callee.function_type = ir.FunctionType(result, [value.type for value in values])
        return self.call(callee, values)

    def intrinsic(
        self,
        name: str,
        arguments: Sequence[Value],
        result: Type | None = None,
        overloads: Sequence[Type] | None = None,
    ) -> Value:
        """Calls `llvm.<name>`. The result and the name's suffix default to the first operand's."""
        result = arguments[0].type if result is None else result
        suffixes = [_suffix(each) for each in ([result] if overloads is None else overloads)]
        return self.call_named(".".join(["llvm", name, *suffixes]), result, arguments)


def _suffix(llvm_type: Type) -> str:
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return llvm_type.intrinsic_name
