"""Which instructions are legal. The dialect's verifier enforces these rules."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from layline.targets.trainium.program import (
    HBM,
    PSUM,
    SBUF,
    Immediate,
    Instruction,
    Number,
    Pattern,
    highest,
)
from layline.targets.trainium.steps import ACTIVATIONS, REDUCERS, arity_of
from layline.transforms.evaluator.numbers import is_float

PARTITIONS = 128
QUADRANT = 32
"""Partitions come in groups of this many, which is also the vector engine's largest transpose."""
BANK_ELEMENTS = 512
BANK_BYTES = 4 * BANK_ELEMENTS
FREE_AXES = 4
FREE_ELEMENTS = {SBUF: 65_536, PSUM: 4_096}

Faults = Iterator[str]


def can_start_at(partition: Number, count: int) -> bool:
    alignment = QUADRANT if count <= QUADRANT else 2 * QUADRANT if count <= 64 else PARTITIONS
    inside = highest(partition * -1) <= 0 and highest(partition) + count <= PARTITIONS
    return inside and divmod(partition, alignment)[1] == 0


def elementwise_opcode(steps: Sequence[str], are_scalars: Sequence[bool]) -> str | None:
    """The one instruction that applies these steps, given which further operands are scalars."""
    arities = [arity_of(step) for step in steps]
    if all(are_scalars) and _is_activation(steps):
        return "activation"
    if list(steps) == ["reciprocal"]:
        return "reciprocal"
    if arities == [3]:
        return "select"
    if all(are_scalars) and arities in ([1], [2], [2, 2]):
        return "tensor_scalar"
    if arities == [2]:
        return "tensor_tensor"
    return "scalar_tensor_tensor" if arities == [2, 2] and are_scalars[0] else None


def _is_activation(steps: Sequence[str]) -> bool:
    rest = list(steps)
    for optional in (("mulf",), ("addf", "subf"), ACTIVATIONS):
        if rest and rest[0] in optional:
            del rest[0]
    return not rest


def _sizes(pattern: Pattern) -> list[Number]:
    return [axis.size for axis in pattern.axes]


def _free_elements(pattern: Pattern) -> int:
    return prod(highest(axis.size) for axis in pattern.axes[1:])


def _pattern_faults(pattern: Pattern) -> Faults:
    space = pattern.buffer.space
    if not pattern.axes or any(highest(size * -1) >= 0 for size in _sizes(pattern)):
        yield "a pattern needs a first axis, and positive sizes"
    if len(pattern.axes) > 1 + FREE_AXES:
        yield f"a pattern has at most {FREE_AXES} free axes"
    if (count := highest(pattern.axes[0].size)) > PARTITIONS:
        yield f"a tile has at most {PARTITIONS} partitions, not {count}"
    if space == HBM:
        if pattern.partition != 0:
            yield "HBM has no partitions to start from"
        return
    if pattern.axes[0].stride:
        yield "partitions are contiguous, so the first axis takes no stride on chip"
    if not can_start_at(pattern.partition, count):
        yield f"a tile of {count} partitions cannot start at this partition"
    if _free_elements(pattern) > FREE_ELEMENTS[space]:
        yield f"a tile of {space} has at most {FREE_ELEMENTS[space]} elements on a partition"
    if space == PSUM and pattern.buffer.dtype != "float32":
        yield "psum holds f32"


def _in(space: str, role: str, *patterns: Pattern) -> Faults:
    if any(pattern.buffer.space != space for pattern in patterns):
        yield f"{role} must be in {space}"


def _alike(first: Pattern, *others: Pattern) -> Faults:
    if any(_sizes(other) != _sizes(first) for other in others):
        yield "the tiles must have the same sizes"


def _swapped(result: Pattern, source: Pattern, limit: int) -> Faults:
    if len(source.axes) != 2 or _sizes(result) != _sizes(source)[::-1]:
        yield "the result must have the operand's two sizes, swapped"
    if max(map(highest, _sizes(source))) > limit:
        yield f"this engine transposes at most {limit} x {limit}"


def _convertible(result: Pattern, source: Pattern) -> Faults:
    types = result.buffer.dtype, source.buffer.dtype
    if types[0] != types[1] and not all(map(is_float, types)):
        yield "a copy converts only between floating-point types"


def _dma(op: Instruction) -> Faults:
    result, (source, *indices) = op.results[0], op.reads
    route = source.buffer.space, result.buffer.space
    wanted = (SBUF, HBM) if op.engine == "store" else (HBM, SBUF)
    yield from _convertible(result, source)
    if op.opcode == "dma_transpose":
        if {result.buffer.dtype.itemsize, source.buffer.dtype.itemsize} - {2, 4}:
            yield "DMA transposes elements of 2 or 4 bytes"
        if route == (SBUF, SBUF):
            yield from _swapped(result, source, PARTITIONS)
            return
        if source.axes[0].stride != 1:
            yield "the first axis must be contiguous in HBM"
    if route != wanted:
        yield f"the {op.engine} queue moves data from {wanted[0]} to {wanted[1]}"
    yield from _alike(result, source, *indices)
    yield from _in(SBUF, "indices", *indices)
    if len(op.numbers) != 2 * len(indices) or any(is_float(i.buffer.dtype) for i in indices):
        yield "each index needs an integer tile, an extent and a stride"


def _matmul(op: Instruction) -> Faults:
    (result,), (stationary, moving) = op.results, op.reads
    yield from _in(SBUF, "the operands", stationary, moving)
    yield from _in(PSUM, "the result", result)
    if stationary.buffer.dtype != moving.buffer.dtype or not is_float(moving.buffer.dtype):
        yield "the operands must have one floating-point type"
    if (stationary.axes[0].size, stationary.partition) != (moving.axes[0].size, moving.partition):
        yield "both operands must have the summed axis on the same partitions"
    if len(stationary.axes) != 2 or _sizes(result) != [
        *_sizes(stationary)[1:],
        *_sizes(moving)[1:],
    ]:
        yield "stationary [K, M] and moving [K, N] give [M, N]"
    if max(_free_elements(result), result.buffer.size) > BANK_ELEMENTS:
        yield f"the result must lie in one bank, of {BANK_ELEMENTS} elements"
    if len(op.numbers) > 1:
        yield "expected at most one number, which accumulates unless it is zero"


def _transpose(op: Instruction) -> Faults:
    (result,), (source,) = op.results, op.reads
    yield from _swapped(result, source, PARTITIONS if op.engine == "tensor" else QUADRANT)
    yield from _convertible(result, source)
    if op.engine == "tensor":
        yield from _in(SBUF, "the operand", source)
        yield from _in(PSUM, "the result", result)


def _copy(op: Instruction) -> Faults:
    yield from _alike(op.results[0], *op.reads)
    yield from _convertible(op.results[0], op.reads[0])


def _elementwise(op: Instruction) -> Faults:
    first, *others = op.operands
    if len(others) != sum((arity_of(step) or 1) - 1 for step in op.steps):
        yield "each step takes one operand fewer than its arity"
    scalars = [isinstance(other, Immediate) or len(other.axes) == 1 for other in others]
    found, wanted = elementwise_opcode(op.steps, scalars), op.opcode.removesuffix("_reduce")
    on_vector = found == "activation" and all(arity_of(step) == 2 for step in op.steps)
    if found != wanted and not (on_vector and wanted == "tensor_scalar"):
        yield "this instruction cannot apply these steps to such operands"
    assert isinstance(first, Pattern)
    yield from _alike(op.results[0], first, *(p for p in op.reads if len(p.axes) > 1))
    if any(p.axes[0].size != first.axes[0].size for p in (*op.reads, *op.results)):
        yield "the tiles must have the same number of partitions"
    if sum(pattern.buffer.space == PSUM for pattern in op.reads) > 1:
        yield "at most one operand may be in psum"
    if any(len(total.axes) != 1 for total in op.results[1:]):
        yield "the sums have one element on each partition"


def _reduce(op: Instruction) -> Faults:
    (result,), (source,) = op.results, op.reads
    if len(op.steps) != 1 or op.steps[0] not in REDUCERS:
        yield "expected one associative step"
    if op.opcode == "tensor_scan":
        yield from _alike(result, source)
    elif len(result.axes) >= len(source.axes) or _sizes(source)[: len(result.axes)] != _sizes(
        result
    ):
        yield "the result must have the operand's leading sizes: only free axes are reduced"


def _memset(op: Instruction) -> Faults:
    yield from _in(SBUF, "a sum begins with an overwriting matmul, so the result", *op.results)
    if not isinstance(op.operands[0], Immediate):
        yield "expected a number to fill with"


def _iota(op: Instruction) -> Faults:
    yield from _in(SBUF, "the result", *op.results)
    if len(op.numbers) != 1 + len(op.results[0].axes):
        yield "expected a start, and a step for each axis"


def _check(op: Instruction) -> Faults:
    yield from _in(SBUF, "the condition", *op.reads)


class Opcode(NamedTuple):
    engines: tuple[str, ...]
    """The first is the default."""
    results: int
    tiles: int
    """The operands that must be tiles, which come first."""
    operands: range
    faults: Callable[[Instruction], Faults]


_ONE, _TWO, _SOME = range(1, 2), range(2, 3), range(1, 4)

OPCODES = {
    "dma_copy": Opcode(("load", "store"), 1, 1, _ONE, _dma),
    "dma_transpose": Opcode(("load",), 1, 1, _ONE, _dma),
    "dma_indirect": Opcode(("load", "store"), 1, 2, range(2, 66), _dma),
    "matmul": Opcode(("tensor",), 1, 2, _TWO, _matmul),
    "transpose": Opcode(("tensor", "vector"), 1, 1, _ONE, _transpose),
    "tensor_copy": Opcode(("vector", "scalar"), 1, 1, _ONE, _copy),
    "tensor_scalar": Opcode(("vector",), 1, 1, _SOME, _elementwise),
    "tensor_tensor": Opcode(("vector",), 1, 2, _TWO, _elementwise),
    "scalar_tensor_tensor": Opcode(("vector",), 1, 1, _SOME, _elementwise),
    "select": Opcode(("vector",), 1, 1, _SOME, _elementwise),
    "reciprocal": Opcode(("vector",), 1, 1, _ONE, _elementwise),
    "activation": Opcode(("scalar",), 1, 1, _SOME, _elementwise),
    "activation_reduce": Opcode(("scalar",), 2, 1, _SOME, _elementwise),
    "tensor_reduce": Opcode(("vector",), 1, 1, _ONE, _reduce),
    "tensor_scan": Opcode(("vector",), 1, 1, _ONE, _reduce),
    "memset": Opcode(("vector",), 1, 0, _ONE, _memset),
    "iota": Opcode(("gpsimd",), 1, 0, range(1), _iota),
    "check": Opcode(("gpsimd",), 0, 1, _ONE, _check),
}


def faults_of(op: Instruction) -> Faults:
    """The rules that an instruction breaks. Only the first may be asked for."""
    opcode = OPCODES[op.opcode]
    if op.engine not in opcode.engines:
        yield f"it runs on {' or '.join(opcode.engines)}, not on {op.engine}"
    if len(op.results) != opcode.results or len(op.operands) not in opcode.operands:
        yield "it has the wrong number of results or operands"
    if not all(isinstance(operand, Pattern) for operand in op.operands[: opcode.tiles]):
        yield "a number stands where a tile is needed"
    if op.steps and opcode.faults not in (_elementwise, _reduce):
        yield "it applies no steps"
    for step in op.steps:
        if arity_of(step) is None:
            yield f"unknown step '{step}'"
    for pattern in (*op.results, *op.reads):
        yield from _pattern_faults(pattern)
        if pattern.buffer.space == HBM and opcode.faults is not _dma:
            yield "only DMA reaches HBM"
    if any(result.buffer.is_input for result in op.results):
        yield "arguments and constants are read-only"
    yield from opcode.faults(op)
