"""Arenas, the buffers placed in them, and the rules of a valid placement."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    I64,
    IndexType,
    IntegerAttr,
    MemRefType,
    i8,
    i64,
)
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import EffectInstance, MemoryEffect, MemoryEffectKind
from xdsl.utils.exceptions import VerifyException

from layline.dialects.memory.buffers import (
    Size,
    apart_tags,
    describe,
    element_bytes,
    requests_of,
    static_bytes,
    verify_contiguous,
)
from layline.dialects.memory.liveness import Liveness
from layline.dialects.memory.spaces import (
    DEFAULT_ALIGNMENT,
    DEFAULT_SPACE,
    Space,
    find_space,
    space_attribute,
    space_name,
    verify_alignment,
)

_verified_spaces: WeakKeyDictionary[Operation, Space] = WeakKeyDictionary()
"""An arena is verified before its buffers, and saves each of them a search for its space."""


class _AllocatesResult(MemoryEffect):
    """Keeps `cse` from merging equal allocations, and lets `dce` drop unused ones."""

    @classmethod
    def get_effects(cls, op: Operation) -> set[EffectInstance]:
        return {EffectInstance(MemoryEffectKind.ALLOC, op.results[0])}


@irdl_op_definition
class ArenaOp(IRDLOperation):
    """Uninitialised bytes of one memory space, held until the function returns.

        %arena = memory.arena alignment 64 : memref<4096xi8, @sram>
        %arena = memory.arena(%bytes) alignment 64 : memref<?xi8>

    In a space with a capacity or reserved ranges, offsets in the arena are addresses in the space.
    """

    name = "memory.arena"

    size = opt_operand_def(IndexType)
    alignment = prop_def(IntegerAttr[I64])
    arena = result_def(MemRefType.constr(i8))

    traits = traits_def(_AllocatesResult())
    assembly_format = "(`(` $size^ `)`)? `alignment` $alignment attr-dict `:` type($arena)"

    def __init__(
        self, size: Size, alignment: int = DEFAULT_ALIGNMENT, space: str = DEFAULT_SPACE
    ) -> None:
        extent, operand = (size, None) if isinstance(size, int) else (DYNAMIC_INDEX, size)
        super().__init__(
            operands=[operand],
            properties={"alignment": IntegerAttr(alignment, i64)},
            result_types=[MemRefType(i8, [extent], memory_space=space_attribute(space))],
        )

    @property
    def space(self) -> Space:
        return find_space(self, space_name(self.arena.type.memory_space))

    def verify_(self) -> None:
        if self.arena.type.get_num_dims() != 1:
            raise VerifyException("an arena has one dimension")
        verify_contiguous(self.arena.type, self.operands)
        verify_alignment(self.alignment.value.data)
        size, space = static_bytes(self.arena.type), self.space
        _verified_spaces[self] = space
        if size is not None and space.capacity is not None and size > space.capacity:
            raise VerifyException(
                f"an arena of {size} bytes exceeds the capacity of @{space.name}, {space.capacity}"
            )
        if (owner := self.parent_op()) is None:
            return
        # Arenas that start at the same address are checked together, by the first of them.
        arenas = arenas_of(owner.walk(), space) if space.has_addresses else [self]
        if arenas[0] is self:
            placed = sorted((b for arena in arenas for b in arena.placed()), key=lambda b: b[:2])
            _verify_apart(placed)
            if _first_overlap(placed):
                _verify_lifetimes(placed, Liveness(owner))

    def placed(self) -> list[Placed]:
        """The buffers whose bytes are known before the program runs."""
        found: list[Placed] = []
        for use in self.arena.uses:
            op = use.operation
            if isinstance(op, BufferOp) and isinstance(op.offset, int):
                buffer = op.result.type
                if isinstance(buffer, MemRefType) and (size := static_bytes(buffer)):
                    found.append(Placed(op.offset, op.offset + size, op))
        return found


@irdl_op_definition
class BufferOp(IRDLOperation):
    """A contiguous buffer at a byte offset in an arena.

        %a = memory.buffer %arena[128] : memref<4096xi8> to memref<8x4xf32>
        %b = memory.buffer %arena[%at] sizes(%rows) : memref<?xi8> to memref<?x4xf32>

    It is alive from its first use to its last, and undefined until written. Buffers that are alive
    together must not overlap; the verifier checks all whose offset and size are static.
    """

    name = "memory.buffer"

    arena = operand_def(MemRefType.constr(i8))
    dynamic_offset = opt_operand_def(IndexType)
    sizes = var_operand_def(IndexType)
    static_offset = opt_prop_def(IntegerAttr[I64])
    result = result_def(MemRefType)

    traits = traits_def(_AllocatesResult())
    irdl_options = (AttrSizedOperandSegments(),)
    assembly_format = (
        "$arena `[` ($dynamic_offset^) : ($static_offset)? `]` (`sizes` `(` $sizes^ `)`)?"
        " attr-dict `:` type($arena) `to` type($result)"
    )

    def __init__(
        self, arena: SSAValue, offset: Size, sizes: Sequence[SSAValue], result_type: MemRefType
    ) -> None:
        static = isinstance(offset, int)
        super().__init__(
            operands=[arena, None if static else offset, sizes],
            properties={"static_offset": IntegerAttr(offset, i64) if static else None},
            result_types=[result_type],
        )

    @property
    def offset(self) -> Size:
        if self.dynamic_offset is not None:
            return self.dynamic_offset
        return 0 if self.static_offset is None else self.static_offset.value.data

    def verify_(self) -> None:
        arena, buffer = self.arena.owner, self.result.type
        if not isinstance(arena, ArenaOp):
            raise VerifyException("a buffer's arena must be the result of memory.arena")
        if (self.static_offset is None) == (self.dynamic_offset is None):
            raise VerifyException("a buffer needs exactly one offset")
        verify_contiguous(buffer, self.sizes)
        if element_bytes(buffer.element_type) is None:
            raise VerifyException(f"the size of {buffer.element_type} is not known")
        space, requests = _verified_spaces.get(arena) or arena.space, requests_of(self)
        if space_name(buffer.memory_space) != space.name:
            raise VerifyException(f"{buffer} is not in its arena's space, @{space.name}")
        alignment = required_alignment(self, space)
        if arena.alignment.value.data < alignment:
            raise VerifyException(f"the buffer needs an arena aligned to {alignment} bytes")
        if isinstance(start := self.offset, int):
            if start % alignment:
                raise VerifyException(f"offset {start} is not aligned to {alignment} bytes")
            if requests.offset not in (None, start):
                raise VerifyException(f"offset {start} is not the pinned one, {requests.offset}")
            end = start + (static_bytes(buffer) or 0)
            _verify_range(start, end, static_bytes(arena.arena.type), space)
            _verify_bank(start, end, requests.bank, space)


def arenas_of(ops: Iterable[Operation], space: Space) -> list[ArenaOp]:
    arenas = (op for op in ops if isinstance(op, ArenaOp))
    return [op for op in arenas if space_name(op.arena.type.memory_space) == space.name]


def required_alignment(op: Operation, space: Space) -> int:
    """The alignment of an allocation: that of its space, unless it or its elements need more."""
    buffer = op.results[0].type
    assert isinstance(buffer, MemRefType)
    element = element_bytes(buffer.element_type) or 1
    return max(space.alignment, requests_of(op).alignment or 1, element & -element)


def _verify_range(start: int, end: int, arena_bytes: int | None, space: Space) -> None:
    if start < 0 or any(
        limit is not None and end > limit for limit in (arena_bytes, space.capacity)
    ):
        raise VerifyException(f"bytes [{start}, {end}) lie outside the arena")
    for low, high in space.reserved:
        if max(start, low) < min(end, high):
            raise VerifyException(f"bytes [{start}, {end}) touch the reserved [{low}, {high})")


def _verify_bank(start: int, end: int, wanted: int | None, space: Space) -> None:
    size = space.bank_bytes
    bank = start // size if size else 0
    if wanted is not None and wanted >= space.banks:
        raise VerifyException(f"@{space.name} has no bank {wanted}")
    if start < end and wanted not in (None, bank):
        raise VerifyException(f"offset {start} is in bank {bank}, not bank {wanted}")
    if size and end - start <= size and end > (bank + 1) * size:
        raise VerifyException(f"bytes [{start}, {end}) straddle banks {bank} and {bank + 1}")


class Placed(NamedTuple):
    start: int
    end: int
    op: BufferOp

    def __str__(self) -> str:
        return f"{describe(self.op.result)} at [{self.start}, {self.end})"


def _first_overlap(by_address: Iterable[Placed]) -> tuple[Placed, Placed] | None:
    below = None
    for buffer in by_address:
        if below and buffer.start < below.end:
            return below, buffer
        below = buffer
    return None


def _verify_apart(placed: Sequence[Placed]) -> None:
    groups: dict[str, list[Placed]] = {}
    for buffer in placed:
        for tag in apart_tags(buffer.op):
            groups.setdefault(tag, []).append(buffer)
    for tag, group in groups.items():
        if pair := _first_overlap(group):
            raise VerifyException(f'{pair[0]} and {pair[1]} overlap, but "{tag}" keeps them apart')


def _verify_lifetimes(placed: Sequence[Placed], liveness: Liveness) -> None:
    """Sweeps through time. Live buffers are disjoint, so a new one can only meet a neighbour."""
    events: list[tuple[int, bool, int]] = []
    for index, buffer in enumerate(placed):
        if lifetime := liveness.uses_of(buffer.op.result):
            events += [(lifetime.start, True, index), (lifetime.stop, False, index)]
    live: list[int] = []
    for moment, begins, index in sorted(events):
        at = bisect_left(live, index)
        if not begins:
            del live[at]
            continue
        live.insert(at, index)
        if pair := _first_overlap(placed[i] for i in live[max(at - 1, 0) : at + 2]):
            raise VerifyException(
                f"{pair[0]} and {pair[1]} overlap, and both are alive at "
                f"'{liveness.ops[moment].name}'"
            )
