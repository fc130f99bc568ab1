"""An LLVM IR builder with structured control flow and typed memory access."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import cast

from llvmlite import ir
from xdsl.dialects.builtin import BFloat16Type, Float16Type

from layline.targets.cpu.llvm import halves
from layline.targets.cpu.llvm.types import (
    F32,
    I1,
    I16,
    I32,
    PTR,
    VOID,
    Element,
    Value,
    bytes_of,
    constant,
    lanes_of,
    memory_type,
    register_type,
    vector_of,
)
from layline.targets.cpu.llvm.values import Index, ValueBuilder

__all__ = ["Builder", "Index", "Loop"]

type Branch = Callable[[], Sequence[Value] | None]
"""Emits one arm of a conditional, and returns its results."""


@dataclass
class Loop:
    index: Index
    carried: list[Value]
    """The body reads this and assigns the next trip's values. Afterwards it holds the results."""


class Builder(ValueBuilder):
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
        if cast(Value, selector).type == I1 and list(arms) == [0]:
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
        elif mask in self.counts and lanes.bit_count() == 1 and not self.machine.has_masks:
            self._store_first(raw, address, element, self.counts[mask])
        else:
            self._masked("store", [raw, address, self.splat(mask, lanes)], element)

    def _store_first(self, raw: Value, address: Value, element: Element, count: Index) -> None:
        """One plain store for each bit of `count`. AMD's masked store takes a dozen cycles."""
        lanes = lanes_of(raw) or 1

        def store_half(rest: Value, at: Value, size: int) -> list[Value]:
            self.store(self.shuffle(rest, rest, range(size)), at, align=bytes_of(element))
            return [
                self.shuffle(rest, rest, range(size, 2 * size)),
                self.address(at, size, element),
            ]

        def skip_half(rest: Value, at: Value, size: int) -> list[Value]:
            return [self.shuffle(rest, rest, range(size)), at]

        def pieces() -> None:
            state, size = [raw, address], lanes
            while size := size // 2:
                arms = (partial(arm, *state, size) for arm in (store_half, skip_half))
                state = self.choose(self.compare("!=", self.and_(count, size), 0), *arms)

        def whole() -> None:
            self.store(raw, address, align=bytes_of(element))

        self.choose(self.compare("==", count, lanes), whole, pieces)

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
        slot: Value = ir.AllocaInstr(
            entry, ir.ArrayType(memory_type(element), count), None, "scratch"
        )
        slot.type, slot.align = PTR, 64  # pyright: ignore[reportAttributeAccessIssue]
        entry.instructions.insert(0, slot)
        if self.block is entry:
            self.position_at_end(entry)
        return slot

    def from_memory(self, raw: Value, element: Element) -> Value:
        """Converts from an element's memory type to its register type."""
        if isinstance(element, BFloat16Type):
            return self.cast("bitcast", self.shl(self.cast("zext", raw, I32), 16), F32)
        if isinstance(element, Float16Type):
            return halves.widen(self, raw)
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
            return halves.narrow(self, value)
        return self.cast("zext", value, memory_type(element))
