"""Runs a program's instructions on real data, in byte-addressed memories."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from layline.targets.trainium.hazards import Hazards, executed
from layline.targets.trainium.program import (
    HBM,
    Buffer,
    Immediate,
    Instruction,
    Pattern,
    Program,
    buffers_of,
    extents_of_spaces,
    value_of,
)
from layline.targets.trainium.rules import PARTITIONS
from layline.targets.trainium.simulator.timing import fault
from layline.targets.trainium.steps import REDUCERS, arity_of, function_of
from layline.transforms.evaluator.numbers import is_float, signed, to_float, widen

Constants = dict[Buffer, np.ndarray]


def pack_constants(program: Program) -> Constants:
    held = ((buffer, buffer.contents) for buffer in buffers_of(program))
    return {buffer: own.layout.pack(own.weight.array()) for buffer, own in held if own}


class Core:
    """The order of the text is as good as any that the semaphores allow, once they are checked."""

    def __init__(
        self, program: Program, constants: Constants, arguments: Sequence[np.ndarray]
    ) -> None:
        self._program, self._values = program, dict[Any, Any]()
        given = {**constants, **dict(zip(program.arguments, arguments, strict=True))}
        self._inputs = {buffer: data.reshape(-1).view(np.uint8) for buffer, data in given.items()}
        self._rows = {space: -(-end // 8) * 8 for space, end in extents_of_spaces(program).items()}
        sizes = {s: row * (1 if s == HBM else PARTITIONS) for s, row in self._rows.items()}
        self._memories = {space: np.zeros(size, np.uint8) for space, size in sizes.items()}
        # Nonzero for each byte that holds something of the buffer that is now at its address.
        self._written = {space: np.zeros(size, np.uint8) for space, size in sizes.items()}

    def run(self) -> list[np.ndarray]:
        hazards = Hazards(self._program)
        with np.errstate(all="ignore"):
            for op in executed(self._program, self._values):
                hazards.visit(op, self._values)
                for buffer in hazards.arrivals:
                    rows = self._written[buffer.space].reshape(-1, self._rows[buffer.space])
                    rows[:, buffer.address : (buffer.address or 0) + buffer.nbytes] = 0
                self._execute(op)
        return [
            self._whole(buffer)[: int(np.prod(shape))].reshape(shape).copy()
            for buffer, shape in self._program.results
        ]

    def _whole(self, buffer: Buffer, marks: bool = False) -> np.ndarray:
        """The elements of a buffer in HBM, or their marks."""
        if buffer.address is None:
            return self._inputs[buffer].view(buffer.dtype)
        memory = (self._written if marks else self._memories)[HBM]
        dtype = f"u{buffer.dtype.itemsize}" if marks else buffer.dtype
        return memory[buffer.address : buffer.address + buffer.nbytes].view(dtype)

    def _tile(self, tile: Pattern) -> tuple[np.ndarray, np.ndarray | None]:
        """The elements, and marks that are all ones where they have been written."""
        values = self._values
        buffer = values.get(tile.buffer, tile.buffer)
        width = buffer.dtype.itemsize
        shape = [value_of(axis.size, values) for axis in tile.axes]
        strides = [axis.stride * width for axis in tile.axes]
        start = (buffer.address or 0) + value_of(tile.offset, values) * width
        if buffer.address is None:
            return np.ndarray(shape, buffer.dtype, self._inputs[buffer], start, strides), None
        if buffer.space != HBM:
            strides[0] = self._rows[buffer.space]
            start += value_of(tile.partition, values) * strides[0]
        return (
            np.ndarray(shape, buffer.dtype, self._memories[buffer.space], start, strides),
            np.ndarray(shape, f"i{width}", self._written[buffer.space], start, strides),
        )

    def _read(self, op: Instruction, operand: Pattern | Immediate) -> np.ndarray:
        if isinstance(operand, Immediate):
            return np.array(operand.value).astype(operand.dtype)
        data, marks = self._tile(operand)
        if marks is not None and (marks != -1).any():
            raise fault(op, f"this reads bytes of {operand.buffer.space} that are unwritten")
        return data

    def _write(self, tile: Pattern, value: np.ndarray) -> None:
        data, marks = self._tile(tile)
        assert marks is not None
        data[...] = to_float(value, data.dtype) if is_float(data.dtype) else value
        marks[...] = -1

    def _execute(self, op: Instruction) -> None:
        if op.opcode == "dma_indirect":
            self._indirect(op)
            return
        operands = [self._read(op, operand) for operand in op.operands]
        numbers = [value_of(number, self._values) for number in op.numbers]
        match op.opcode:
            case "check":
                if not operands[0].all():
                    raise fault(op, f"assertion failed: {op.message}")
                return
            case "matmul":
                stationary, moving = map(widen, operands)
                value = np.tensordot(stationary, moving, (0, 0))
                if any(numbers):
                    value += self._read(op, op.results[0])
            case "transpose" | "dma_transpose" if op.reads[0].buffer.space != HBM:
                value = operands[0].T
            case "iota":
                shape = [value_of(axis.size, self._values) for axis in op.results[0].axes]
                grids = zip(np.indices(shape, sparse=True), numbers[1:], strict=True)
                value = np.asarray(numbers[0] + sum(grid * step for grid, step in grids))
            case "tensor_reduce":
                axes = tuple(range(len(op.results[0].axes), operands[0].ndim))
                source = widen(operands[0])
                value = REDUCERS[op.steps[0]].reduce(source, axes, source.dtype)
            case "tensor_scan":
                source = widen(operands[0])
                value = REDUCERS[op.steps[0]].accumulate(source, source.ndim - 1, source.dtype)
            case _:
                value = _apply_steps(op, operands)
        self._write(op.results[0], value)
        if op.opcode == "activation_reduce":
            stored = widen(self._read(op, op.results[0]))
            self._write(op.results[1], stored.sum(tuple(range(1, stored.ndim))))

    def _indirect(self, op: Instruction) -> None:
        source, *indices = op.reads
        remote = source if op.engine == "load" else op.results[0]
        shape = [value_of(axis.size, self._values) for axis in remote.axes]
        grids = zip(np.indices(shape, sparse=True), remote.axes, strict=True)
        at = value_of(remote.offset, self._values) + sum(grid * axis.stride for grid, axis in grids)
        numbers = [value_of(number, self._values) for number in op.numbers]
        for tile, extent, stride in zip(indices, numbers[::2], numbers[1::2], strict=True):
            index = signed(self._read(op, tile)).astype(np.int64)
            if (outside := (index < 0) | (index >= extent)).any():
                cause = f"is out of range for a dimension of size {extent}"
                raise fault(op, f"index {index[outside][0]} {cause}")
            at = at + index * stride
        buffer = self._values.get(remote.buffer, remote.buffer)
        if np.min(at) < 0 or np.max(at) >= buffer.size:
            raise fault(op, f"a tile reaches outside its buffer of {buffer.size} elements")
        if op.engine == "store":
            self._whole(buffer)[at] = self._read(op, source)
            marks = self._whole(buffer, marks=True)
            marks[at] = np.iinfo(marks.dtype).max
        elif buffer.is_input or self._whole(buffer, marks=True)[at].all():
            self._write(op.results[0], self._whole(buffer)[at])
        else:
            raise fault(op, "this reads bytes of hbm that are unwritten")


def _apply_steps(op: Instruction, operands: Sequence[np.ndarray]) -> np.ndarray:
    """Narrow floats are widened first and rounded last. With no steps, this is a copy."""
    first, dtype = operands[0], op.results[0].buffer.dtype
    looks_at_bits = not op.steps or op.steps[0] in ("bitcast", "isnormal")
    value = first if looks_at_bits else widen(first)
    rest = [widen(x).reshape(x.shape + (1,) * (first.ndim - x.ndim)) for x in operands[1:]]
    for step in op.steps:
        count = (arity_of(step) or 1) - 1
        try:
            value = function_of(step)([value, *rest[:count]], dtype)
        except ZeroDivisionError:
            raise fault(op, "integer division by zero") from None
        except TypeError:
            raise fault(op, f"the step '{step}' does not take these types") from None
        del rest[:count]
    return value
