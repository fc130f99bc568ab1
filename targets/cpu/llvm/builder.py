"""An LLVM IR builder with index folding, structured control flow and typed memory access.

A Python number may stand for an operand: it takes the type of the other operand, or i64. A scalar
that meets a vector is splatted. `lanes=None` means a scalar.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from llvmlite import ir
from xdsl.dialects.builtin import BFloat16Type, Float16Type

from layline.targets.cpu.llvm.types import (
    F16,
    F32,
    I1,
    I16,
    I32,
    I64,
    PTR,
    VOID,
    Element,
    Splat,
    Type,
    Value,
    bytes_of,
    constant,
    constant_like,
    lanes_of,
    memory_type,
    register_type,
    scalar_of,
    vector_of,
)
from layline.targets.cpu.machine import Machine

Index: TypeAlias = Any
"""A Python int or an LLVM integer value."""

Branch: TypeAlias = Callable[[], Sequence[Value] | None]
"""Emits one arm of a conditional, and returns its results."""

_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}


@dataclass
class Loop:
    index: Index
    carried: list[Value]
    """The body reads this and assigns the next trip's values. Afterwards it holds the results."""


def _operation(
    name: str,
    fold: Callable[[Any, Any], Any],
    identity: int | None = None,
    commutes: bool = False,
) -> Any:
    emit = getattr(ir.IRBuilder, name)

    def method(self: "Builder", left: Index, right: Index, **options: Any) -> Index:
        if not isinstance(left, ir.Value) and not isinstance(right, ir.Value):
            return fold(left, right)
        if commutes and not isinstance(left, ir.Value):
            left, right = right, left
        if isinstance(right, int) and right == identity:
            return left
        if isinstance(right, int) and (name, right) in (("mul", 0), ("urem", 1)):
            return 0 if left.type == I64 else constant_like(0, left)
        return emit(self, *self.unify(left, right), **options)

    return method


class Builder(ir.IRBuilder):
    def __init__(self, block: ir.Block, machine: Machine) -> None:
        super().__init__(block)
        self.machine = machine

    @classmethod
    def define(
        cls, module: ir.Module, name: str, result: Type, arguments: Sequence[Type], machine: Machine
    ) -> Self:
        """Starts a function. Its parameters are `builder.function.args`."""
        function = ir.Function(module, ir.FunctionType(result, arguments), name)
        function.attributes.add("nounwind")
        return cls(function.append_basic_block("entry"), machine)

    # Arithmetic

    add = _operation("add", operator.add, 0, commutes=True)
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
        if isinstance(count, int):
            return ir.VectorType(I1, lanes)([int(lane < count) for lane in range(lanes)])
        count = self.resize(self.max(self.min(count, lanes), 0), I32)
        return self.compare("<", self.lane_numbers(lanes, I32), count)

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

    # Control flow

    @contextmanager
    def loop(
        self, start: Index, stop: Index, step: Index = 1, carried: Sequence[Value] = ()
    ) -> Iterator[Loop]:
        """Repeats the `with` body for `range(start, stop, step)`, where step is positive."""
        initial = [self.value(each) for each in carried]
        if all(isinstance(n, int) for n in (start, stop, step)) and 0 < stop - start <= step:
            yield Loop(start, initial)
            return
        before, body = self.block, self.append_basic_block("loop")
        after = ir.Block(self.function, "loop.end")
        self.cbranch(self.value(self.compare("<", start, stop)), body, after)
        self.position_at_end(body)
        index, *phis = self._merge([(before, [self.unify(start, stop)[0], *initial])])
        loop = Loop(index, list(phis))
        yield loop
        following = [self.add(index, step, flags=["nsw"]), *map(self.value, loop.carried)]
        for phi, value in zip([index, *phis], following, strict=True):
            phi.add_incoming(value, self.block)
        last = self.block
        self.cbranch(self.compare("<", following[0], stop), body, after)
        self._continue_in(after)
        loop.carried = self._merge([(before, initial), (last, following[1:])])

    @contextmanager
    def repeat(self) -> Iterator[ir.Block]:
        """Repeats the `with` body until it branches to the block that this yields."""
        body, after = self.append_basic_block("repeat"), ir.Block(self.function, "repeat.end")
        self.branch(body)
        self.position_at_end(body)
        yield after
        if not self.block.is_terminated:
            self.branch(body)
        self._continue_in(after)

    def choose(
        self, condition: Index, if_true: Branch, if_false: Branch | None = None
    ) -> list[Value]:
        """If and else with results. A Python bool emits only its arm."""
        return self.cases(condition, {0: if_false or (lambda: None)}, if_true)

    def cases(self, selector: Index, arms: Mapping[int, Branch], default: Branch) -> list[Value]:
        """A switch with results. An arm may return from the function instead."""
        if not isinstance(selector, ir.Value):
            return list(arms.get(selector, default)() or ())
        blocks = [ir.Block(self.function, "case") for _ in range(len(arms) + 1)]
        after = ir.Block(self.function, "case.end")
        if selector.type == I1 and list(arms) == [0]:
            self.cbranch(selector, blocks[0], blocks[1])
        else:
            switch = self.switch(selector, blocks[0])
            for key, block in zip(arms, blocks[1:], strict=True):
                switch.add_case(key, block)
        exits: list[tuple[ir.Block, Sequence[Value]]] = []
        for block, arm in zip(blocks, [default, *arms.values()], strict=True):
            self._continue_in(block)
            results = arm()
            if not self.block.is_terminated:
                listed = results if isinstance(results, list | tuple) else ()
                exits.append((self.block, [self.value(each) for each in listed]))
                self.branch(after)
        self._continue_in(after)
        return self._merge(exits)

    @contextmanager
    def when(self, condition: Index, likely: bool | None = None) -> Iterator[None]:
        """Runs the `with` body if the condition holds. The body may return from the function."""
        body, after = self.append_basic_block("then"), ir.Block(self.function, "then.end")
        branch = self.cbranch(self.value(condition), body, after)
        if likely is not None:
            branch.set_weights([999, 1] if likely else [1, 999])
        self.position_at_end(body)
        yield
        if not self.block.is_terminated:
            self.branch(after)
        self._continue_in(after)

    def _continue_in(self, block: ir.Block) -> None:
        self.function.blocks.append(block)
        self.position_at_end(block)

    def _merge(self, exits: Sequence[tuple[ir.Block, Sequence[Value]]]) -> list[Value]:
        phis: list[Value] = []
        for values in zip(*(results for _, results in exits), strict=True):
            phis.append(self.phi(values[0].type))
            for (block, _), value in zip(exits, values, strict=True):
                phis[-1].add_incoming(value, block)
        return phis

    # Memory. Offsets count elements, and only element alignment is assumed.

    def address(self, pointer: Value, offset: Index, element: Element) -> Value:
        """`pointer + offset` elements. A vector of offsets gives a vector of pointers."""
        if isinstance(offset, int) and offset == 0:
            return pointer
        offset = self.value(offset)
        address = self.gep(pointer, [offset], source_etype=memory_type(element))
        address.type = vector_of(PTR, lanes_of(offset))
        return address

    def read(
        self,
        pointer: Value,
        offset: Index,
        element: Element,
        lanes: int | None = None,
        mask: Value | None = None,
    ) -> Value:
        """Loads consecutive elements. Lanes that are masked off are not touched, and give 0."""
        address, stored = self.address(pointer, offset, element), memory_type(element, lanes)

        def load() -> list[Value]:
            return [self.load(address, typ=stored, align=bytes_of(element))]

        if mask is None:
            [raw] = load()
        elif lanes is None:
            [raw] = self.choose(mask, load, lambda: [stored(None)])
        else:
            raw = self._masked("load", [address, self.splat(mask, lanes), stored(None)], element)
        return self.from_memory(raw, element)

    def write(
        self,
        pointer: Value,
        offset: Index,
        element: Element,
        value: Value,
        mask: Value | None = None,
    ) -> None:
        address = self.address(pointer, offset, element)
        if not isinstance(value, ir.Value):
            value = constant(value, element)
        raw, lanes = self.to_memory(value, element), lanes_of(value)
        if mask is None:
            self.store(raw, address, align=bytes_of(element))
        elif lanes is None:
            with self.when(mask):
                self.store(raw, address, align=bytes_of(element))
        else:
            self._masked("store", [raw, address, self.splat(mask, lanes)], element)

    def gather(
        self, pointer: Value, offsets: Value, element: Element, mask: Value | None = None
    ) -> Value:
        lanes = lanes_of(offsets)
        mask = self.splat(True if mask is None else mask, lanes)
        operands = [
            self.address(pointer, offsets, element),
            mask,
            memory_type(element, lanes)(None),
        ]
        return self.from_memory(self._masked("gather", operands, element), element)

    def scatter(
        self,
        pointer: Value,
        offsets: Value,
        element: Element,
        value: Value,
        mask: Value | None = None,
    ) -> None:
        """Stores lanes in order, so the last of several equal offsets wins."""
        mask = self.splat(True if mask is None else mask, lanes_of(offsets))
        addresses = self.address(pointer, offsets, element)
        self._masked("scatter", [self.to_memory(value, element), addresses, mask], element)

    def store_atomic(self, value: Value, ptr: Value, ordering: str, align: int) -> Value:
        """llvmlite's own rejects opaque pointers."""
        store = ir.StoreAtomicInstr(self.block, value, ptr, ordering, align)
        self._insert(store)
        return store

    def _masked(self, name: str, operands: Sequence[Value], element: Element) -> Value:
        reads = name in ("load", "gather")
        data, address = (2, 0) if reads else (0, 1)
        overloads = [operands[data].type, operands[address].type]
        call = self.intrinsic(
            f"masked.{name}", operands, overloads[0] if reads else VOID, overloads
        )
        call.arg_attributes[address] = ir.values.ArgumentAttributes()
        call.arg_attributes[address].align = bytes_of(element)
        return call

    def prefetch(
        self, pointer: Value, offset: Index, element: Element, level: int = 1, write: bool = False
    ) -> None:
        """Asks for a cache line in L1, L2 or L3. Any address is harmless."""
        operands = [self.address(pointer, offset, element), I32(int(write)), I32(4 - level), I32(1)]
        self.intrinsic("prefetch", operands, VOID, [PTR])

    def scratch(self, element: Element, count: int = 1) -> Value:
        """Uninitialised stack memory on a cache line boundary, reserved once per call."""
        entry = self.function.entry_basic_block
        slot = ir.AllocaInstr(entry, ir.ArrayType(memory_type(element), count), None, "scratch")
        slot.type, slot.align = PTR, 64
        entry.instructions.insert(0, slot)
        if self.block is entry:
            self.position_at_end(entry)
        return slot

    def from_memory(self, raw: Value, element: Element) -> Value:
        """Converts from an element's memory type to its register type."""
        if isinstance(element, BFloat16Type):
            return self.cast("bitcast", self.shl(self.cast("zext", raw, I32), 16), F32)
        if isinstance(element, Float16Type):
            return self.cast("fpext", self.cast("bitcast", raw, F16), F32)
        if register_type(element) == I1:
            return self.compare("!=", raw, 0)
        return self.cast("trunc", raw, register_type(element))

    def to_memory(self, value: Value, element: Element) -> Value:
        """Converts from an element's register type to its memory type, rounding to nearest."""
        if isinstance(element, BFloat16Type):
            bits = self.cast("bitcast", value, I32)
            rounded = self.add(self.add(bits, 0x7FFF), self.and_(self.lshr(bits, 16), 1))
            is_nan = self.fcmp_unordered("uno", value, value)
            kept = self.where(is_nan, self.or_(bits, 0x400000), rounded)
            return self.cast("trunc", self.lshr(kept, 16), I16)
        if isinstance(element, Float16Type):
            return self.cast("bitcast", self.cast("fptrunc", value, F16), I16)
        return self.cast("zext", value, memory_type(element))


def _suffix(llvm_type: Type) -> str:
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return llvm_type.intrinsic_name
