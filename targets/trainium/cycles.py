"""How long one instruction takes, by the published formulas. Costs and the simulator share it."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from layline.targets.trainium.machine import Machine
from layline.targets.trainium.program import HBM, PSUM, SBUF, Instruction, Number, Pattern
from layline.transforms.evaluator.numbers import is_float

Sizer = Callable[[Number], float]

_SHORTEST = 64
_DEPENDENT = 100
"""Engine cycles before a result can be used."""
_WIDE_STRIDE_BYTES = 16
_DIVISIONS = ("divf", "divsi", "divui", "remf", "remsi", "remui", "floordiv", "ceildiv", "recip")
_TRANSPOSE_RATES = {HBM: 0.9, SBUF: 0.5}


class Timing(NamedTuple):
    """In cycles of the tensor engine."""

    busy: float
    """For which it holds its engine, and its `port`."""
    before: float = 0
    """From being ready to starting. Later instructions of a DMA queue overlap this."""
    after: float = 0
    """From ending to its result being usable."""
    port: str | None = None
    """What it shares with other engines."""
    dma_bytes: float = 0


def timing_of(op: Instruction, machine: Machine, size: Sizer) -> Timing:
    if op.engine in ("load", "store"):
        return _transfer(op, machine, size)
    if op.engine == "tensor":
        return Timing(_tensor_cycles(op, size), after=_DEPENDENT)
    ratio = machine.tensor_ghz / getattr(machine, f"{op.engine}_ghz")
    tiles = (*op.results, *op.reads)
    port = None
    if machine.engines_share_ports:
        in_psum = any(tile.buffer.space == PSUM for tile in tiles)
        port = PSUM if in_psum else None if op.engine == "scalar" else SBUF
    return Timing(_lane_cycles(op, tiles, machine, size) * ratio, 0, _DEPENDENT * ratio, port)


def _free(tile: Pattern, size: Sizer) -> float:
    return prod(size(axis.size) for axis in tile.axes[1:])


def _slowdown(tile: Pattern) -> int:
    stride = abs(tile.axes[-1].stride) * tile.buffer.dtype.itemsize
    return 2 if stride > _WIDE_STRIDE_BYTES else 1


def _tensor_cycles(op: Instruction, size: Sizer) -> float:
    first, *rest = op.reads
    loading = min(_SHORTEST, _free(first, size)) * _slowdown(first)
    if op.opcode == "transpose":
        return max(size(first.axes[0].size), loading)
    passes = 4 if first.buffer.dtype.itemsize == 4 else 1
    return max(loading, _free(rest[0], size) * _slowdown(rest[0])) * passes


def _lane_cycles(op: Instruction, tiles: Sequence[Pattern], machine: Machine, size: Sizer) -> float:
    """Of the engines that have a lane for each partition."""
    tiles = [tile for tile in tiles if len(tile.axes) > 1] or tiles
    main = op.reads[0] if op.reads else op.results[0]
    widths = {tile.buffer.dtype.itemsize for tile in tiles}
    elements = _free(main, size) * max(map(_slowdown, tiles)) * (2 if 8 in widths else 1)
    if op.engine == "gpsimd":
        return 150 + elements
    is_narrow = widths == {2} and is_float(main.buffer.dtype)
    is_packed = is_narrow and all(tile.axes[-1].stride == 1 for tile in tiles)
    is_fast = is_packed and machine.fast_16_bit_vector and op.engine == "vector"
    match op.opcode:
        case _ if any(step.startswith(_DIVISIONS) for step in op.steps):
            rate = 8
        case "tensor_tensor" | "scalar_tensor_tensor":
            is_simple = is_packed and all(step[:4] in ("addf", "subf", "mulf") for step in op.steps)
            in_psum = any(tile.buffer.space == PSUM for tile in op.reads)
            rate = 0.5 if is_fast else 1 if is_simple or in_psum else 2
        case "select":
            rate = 3  # A copy, then a predicated copy of two operands.
        case "tensor_scan":
            rate = 2
        case "tensor_reduce":
            return elements / (2 if is_narrow and op.steps[0][:3] in ("add", "max") else 1)
        case "memset":
            rate = 0.5 if is_narrow and op.operands[0][0] == 0 else 1
        case "tensor_copy" | "tensor_scalar" if is_fast:
            rate = 0.25
        case _:
            rate = 1
    return max(_SHORTEST, elements * rate) + (_SHORTEST if op.opcode == "activation_reduce" else 0)


def _transfer(op: Instruction, machine: Machine, size: Sizer) -> Timing:
    result, (source, *indices) = op.results[0], op.reads
    remote = result if op.engine == "store" else source
    itemsize = remote.buffer.dtype.itemsize
    moved = size(remote.axes[0].size) * _free(remote, size) * itemsize
    if op.opcode == "dma_transpose":
        share = _TRANSPOSE_RATES[source.buffer.space]
    else:
        run = 1.0
        for axis in range(len(remote.axes) - 1, 0, -1):
            strides = {result.axes[axis].stride, source.axes[axis].stride}
            if strides != {run} or any(index.axes[axis].stride for index in indices):
                break
            run *= size(remote.axes[axis].size)
        share = dma_efficiency(run * itemsize, machine)
    busy = moved / machine.dma_bytes_per_cycle / share
    return Timing(busy, machine.dma_start_cycles, 0, HBM, moved)


def dma_efficiency(run_bytes: float, machine: Machine) -> float:
    """The share of the peak rate, when a partition's data comes in contiguous runs this long."""
    overhead, saturating = machine.dma_run_overhead_bytes, machine.dma_saturating_bytes
    return min(1.0, run_bytes / (run_bytes + overhead) * (saturating + overhead) / saturating)
