"""Aligned memory on huge pages: from Python for weights, and from native code for each call."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import accumulate

import numpy as np
from llvmlite import ir

from layline.targets.cpu.llvm.builder import Builder
from layline.targets.cpu.llvm.types import I8, I32, I64, PTR, VOID, Value
from layline.targets.cpu.machine import Machine

RESERVE = "layline_reserve"
"""`ptr (ptr block, i64 bytes, i64 alignment, i64 huge_from)`: makes a block hold at least `bytes`,
on huge pages from `huge_from` bytes. Returns its data, which is not preserved, or null."""

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
HUGE_FROM = 256 << 10
"""Even this much gains from a huge page, which spreads it evenly over the sets of L2."""
RESULT_HUGE_FROM = 32 << 20
"""Below this, malloc hands back pages that an earlier call's result has already touched."""
_PREFETCHED_BYTES = 256 << 10
_LARGEST = 1 << 47
_HUGE_PAGE_ADVICE = 14
"""Linux's MADV_HUGEPAGE."""


class Block(IntEnum):
    """Word offsets in the record of one allocation. All zeros is an empty block."""

    OWNED = 0
    """What to pass to `free`."""
    DATA = 1
    CAPACITY = 2
    SIZE = 3


def aligned_bytes(size: int) -> np.ndarray:
    """Zeroed memory that is returned to the system with the array. May raise MemoryError."""
    boundary = HUGE_PAGE if size >= HUGE_FROM else ALIGNMENT
    try:
        pages = mmap.mmap(-1, size + 2 * boundary, flags=mmap.MAP_PRIVATE)
    except OSError, OverflowError:
        raise MemoryError from None
    if boundary == HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # The kernel may lack huge pages.
            pages.madvise(_HUGE_PAGE_ADVICE)
    memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % boundary
    return memory[start : start + size]


def aligned_parts(sizes: Sequence[int]) -> list[np.ndarray]:
    """Aligned stretches, in order, of one region from `aligned_bytes`."""
    *starts, total = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
    region = aligned_bytes(total + min(max(sizes, default=0), _PREFETCHED_BYTES))
    # A product prefetches past its weights. On a page never touched, each try walks the tables.
    region[total:].fill(0)
    return [region[start : start + size] for start, size in zip(starts, sizes, strict=True)]


def emit_reserve(module: ir.Module, machine: Machine) -> None:
    b = Builder.define(module, RESERVE, PTR, [PTR, I64, I64, I64], machine)
    block, size, alignment, huge_from = b.function.args
    with b.when(b.compare("<", size, b.read(block, Block.CAPACITY, I64), unsigned=True)):
        b.ret(b.read(block, Block.DATA, PTR))
    with b.when(b.compare(">", size, _LARGEST, unsigned=True)):
        b.ret(PTR(None))
    b.call_named("free", VOID, [b.read(block, Block.OWNED, PTR)])
    disown(b, block)

    is_huge = b.compare(">=", size, huge_from)
    alignment = b.max(alignment, b.where(is_huge, HUGE_PAGE, ALIGNMENT))
    capacity = b.and_(b.add(size, alignment), b.neg(alignment))
    owned = b.call_named("malloc", PTR, [b.add(capacity, alignment)])
    with b.when(b.compare("==", owned, PTR(None))):
        b.ret(owned)
    data = b.address(owned, b.and_(b.neg(b.ptrtoint(owned, I64)), b.sub(alignment, 1)), I8)
    if "linux" in machine.triple:
        with b.when(is_huge):
            b.call_named("madvise", I32, [data, capacity, I32(_HUGE_PAGE_ADVICE)])
    for field, value in {Block.OWNED: owned, Block.DATA: data, Block.CAPACITY: capacity}.items():
        b.write(block, field, value.type, value)
    b.ret(data)


def disown(b: Builder, block: Value) -> None:
    """Empties a block without freeing its memory."""
    b.write(block, Block.OWNED, PTR, PTR(None))
    b.write(block, Block.CAPACITY, I64, 0)
