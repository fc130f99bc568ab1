"""What one core of this computer can do at best: the ceilings that kernels are measured against.

Run it to print the FMA peak and the read bandwidth of each access pattern.
"""

import ctypes
import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from layline.targets.cpu.llvm.builder import Builder
from layline.targets.cpu.llvm.compiler import Compiler, Library
from layline.targets.cpu.llvm.types import F32, I64, PTR, VOID, Value, constant
from layline.targets.cpu.machine import host_machine
from layline.targets.cpu.runtime.memory import aligned_bytes

MACHINE = host_machine()
LANES = MACHINE.vector_bytes // 4
CHAINS = MACHINE.vector_registers * 3 // 4
LINES_PER_TRIP = 4
BEYOND_CACHES = max(512 << 20, 8 * MACHINE.l3_bytes)


class Pattern(NamedTuple):
    streams: int
    """How many distant parts of the buffer are read in step."""
    prefetch_bytes: int = 0
    prefetch_level: int = 1


PATTERNS = [
    Pattern(streams, *prefetch)
    for streams in (1, 2, 4, 8, 16)
    for prefetch in ((), (1024, 1), (4096, 2))
]


def fma_peak(repeats: int = 5) -> float:
    """f32 GFLOP/s of independent multiply-adds in registers."""
    trips, data = 200_000, np.zeros((CHAINS + 1) * LANES, np.float32)
    seconds = _best_seconds(_fma_loop(), data, trips, repeats)
    return 2 * LANES * CHAINS * trips / seconds / 1e9


def read_bandwidth(size: int = BEYOND_CACHES, repeats: int = 2) -> float:
    """GB/s of the fastest pattern over `size` bytes on huge pages."""
    return max(pattern_bandwidths(size, repeats).values())


def pattern_bandwidths(size: int = BEYOND_CACHES, repeats: int = 2) -> dict[Pattern, float]:
    data = aligned_bytes(size).view(np.float32)
    data.fill(1)  # Untouched pages would all be one page of zeros.
    bandwidths: dict[Pattern, float] = {}
    for pattern in PATTERNS:
        trip = LINES_PER_TRIP * 16
        # An odd number of trips keeps the streams in different cache sets.
        length = ((len(data) // pattern.streams // trip - 1) | 1) * trip
        seconds = _best_seconds(_read_loop(pattern), data, length, repeats)
        bandwidths[pattern] = 4 * length * pattern.streams / seconds / 1e9
    return bandwidths


@cache
def _fma_loop() -> Callable[[int, int], None]:
    def emit(b: Builder, data: Value, trips: Value) -> list[Value]:
        factor, *sums = (b.read(data, n * LANES, F32, LANES) for n in range(CHAINS + 1))
        with b.loop(0, trips, carried=sums) as loop:
            loop.carried = [b.fmuladd(factor, factor, each) for each in loop.carried]
        return loop.carried

    return _compile(emit)


@cache
def _read_loop(pattern: Pattern) -> Callable[[int, int], None]:
    def emit(b: Builder, data: Value, length: Value) -> list[Value]:
        streams = [b.address(data, b.mul(length, n), F32) for n in range(pattern.streams)]
        with b.loop(0, length, LINES_PER_TRIP * 16, [constant(0, F32, LANES)] * 8) as loop:
            for stream in streams:
                start = b.address(stream, loop.index, F32)
                for offset in range(0, LINES_PER_TRIP * 16, LANES):
                    if pattern.prefetch_bytes and offset % 16 == 0:
                        ahead = offset + pattern.prefetch_bytes // 4
                        b.prefetch(start, ahead, F32, pattern.prefetch_level)
                    oldest = loop.carried.pop(0)
                    loop.carried.append(b.fadd(oldest, b.read(start, offset, F32, LANES)))
        return loop.carried

    return _compile(emit)


def _compile(emit: Callable[[Builder, Value, Value], list[Value]]) -> Callable[[int, int], None]:
    """Stores the vectors that `emit` returns, so that computing them is not optimised away."""
    module = ir.Module()
    b = Builder.define(module, "loop", VOID, [PTR, I64], MACHINE)
    data, count = b.function.args
    for position, result in enumerate(emit(b, data, count)):
        b.write(data, position * LANES, F32, result)
    b.ret_void()
    library = Library([Compiler(MACHINE).object_code(module)], ["loop"])
    return library.function("loop", None, ctypes.c_void_p, ctypes.c_int64)


def _best_seconds(
    loop: Callable[[int, int], None], data: np.ndarray, count: int, repeats: int
) -> float:
    address, best = data.ctypes.data, float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        loop(address, count)
        best = min(best, time.perf_counter() - start)
    return best


if __name__ == "__main__":
    print(f"FMA peak: {fma_peak(50):.0f} GFLOP/s")
    for pattern, bandwidth in pattern_bandwidths().items():
        print(f"{pattern}: {bandwidth:.1f} GB/s")
