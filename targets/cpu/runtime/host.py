"""Generates the one native function that runs a model. It knows nothing of Python.

    i32 layline_main(ptr settings, ptr blocks, ptr arguments, ptr results)

All four are arrays of 8-byte words:
- `settings` is laid out as `Setting`.
- `blocks` holds a `Block` for each allocation. It starts as zeros and serves one call at a time.
- `arguments` holds a pointer to the data and a pointer to the shape of each argument.
- `results` receives the address of each result's block, followed by its shape.

It returns 0, or 1 + an index into `HostFunction.failures`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import reduce
from itertools import chain
from math import prod
from typing import NamedTuple, cast

from llvmlite import ir
from xdsl.dialects import arith, cf, func, memref
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    ContainerType,
    FloatAttr,
    IntegerAttr,
    MemRefType,
    TensorType,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from layline.dialects import memory
from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import has_dtype
from layline.dialects.memory.buffers import requests_of, static_bytes, verify_contiguous
from layline.targets.cpu.dialect import KernelOp
from layline.targets.cpu.llvm import arithmetic
from layline.targets.cpu.llvm.builder import Builder, Index
from layline.targets.cpu.llvm.types import (
    I1,
    I8,
    I32,
    I64,
    PTR,
    Value,
    bytes_of,
    constant,
    known_value,
    register_type,
)
from layline.targets.cpu.machine import Machine
from layline.targets.cpu.runtime.memory import (
    ALIGNMENT,
    HUGE_FROM,
    RESERVE,
    RESULT_HUGE_FROM,
    Block,
)
from layline.targets.cpu.runtime.origins import Origins
from layline.targets.cpu.runtime.pool import RUN_PARTS, nanoseconds
from layline.targets.cpu.runtime.program import Failure, Kernel

MAIN = "layline_main"

_PREDICATES = {
    "arith.cmpi": arith.CMPI_COMPARISON_OPERATIONS,
    "arith.cmpf": arith.CMPF_COMPARISON_OPERATIONS,
}


class Setting(IntEnum):
    """Word offsets."""

    THREADS = 0
    CORES = 1
    SCRATCH_BYTES = 2
    """Written by each call: how much memory it needed besides its results."""
    TIMINGS = 3
    """Points to a word for each launch, where a timed function writes its nanoseconds."""
    CONSTANTS = 4
    """From here on, the address of each of `HostFunction.constants`."""


@dataclass
class HostFunction:
    module: ir.Module
    failures: list[Failure] = field(default_factory=list)
    constants: list[memory.ConstantOp] = field(default_factory=list)
    launches: list[memory.LaunchOp] = field(default_factory=list)
    blocks: int = 0
    static_scratch_bytes: int = 0


class _Buffer(NamedTuple):
    data: Value
    shape: Sequence[Index]
    size: Index
    """In bytes."""
    block: int | None = None
    """The block that starts with this buffer, if a result may take it."""


def build_host(
    function: func.FuncOp,
    kernels: Mapping[Operation, Kernel],
    machine: Machine,
    symbol: str = MAIN,
    timed: bool = False,
) -> HostFunction:
    return _Emitter(function, kernels, machine, symbol, timed).emit()


class _Emitter:
    def __init__(
        self,
        function: func.FuncOp,
        kernels: Mapping[Operation, Kernel],
        machine: Machine,
        symbol: str,
        timed: bool,
    ) -> None:
        self.body, self.kernels, self.timed = function.body.block, kernels, timed
        self.host = HostFunction(ir.Module("host"))
        self.b = b = Builder.define(self.host.module, symbol, I32, [PTR] * 4, machine)
        self.settings, self.blocks, self.arguments, self.results = b.function.args
        self.slots = b.scratch(I64, max(len(op.operands) for op in self.body.ops))
        self.scalars: dict[SSAValue, Value] = {}
        self.buffers: dict[SSAValue, _Buffer] = {}
        self.constant_numbers: dict[Attribute, int] = {}
        self.sizes: dict[tuple[int, tuple[Value, ...]], Value] = {}
        self.scratch_bytes: Index = 0
        self.returned = {
            memory.viewed(value) for value in cast(Operation, self.body.last_op).operands
        }

    def emit(self) -> HostFunction:
        for argument in self.body.args:
            self.bind_argument(argument, 2 * argument.index)
        for op in self.body.ops:
            for result in op.results:
                _check_type(result)
            self.emit_op(op)
        return self.host

    def bind_argument(self, argument: SSAValue, slot: int) -> None:
        _check_type(argument)
        b, type = self.b, argument.type
        data = b.read(self.arguments, slot, PTR)
        if not isinstance(type, MemRefType):
            self.scalars[argument] = b.read(data, 0, type)
            return
        shape = [
            b.read(b.read(self.arguments, slot + 1, PTR), axis, I64) if n == DYNAMIC_INDEX else n
            for axis, n in enumerate(type.get_shape())
        ]
        self.buffers[argument] = _Buffer(data, shape, self.size_of(shape, type.element_type))

    def emit_op(self, op: Operation) -> None:
        match op:
            case arith.ConstantOp(value=IntegerAttr() | FloatAttr() as number):
                self.scalars[op.result] = constant(number.value.data, op.result.type)
            case cf.AssertOp():
                self.require(self.scalars[op.arg], op, op.msg.data)
            case memory.LaunchOp():
                self.launch(op)
            case memory.ConstantOp():
                self.constant(op)
            case memory.ArenaOp():
                self.allocate(op, op.operands, op.alignment.value.data)
            case memref.AllocOp():
                self.allocate(op, op.dynamic_sizes, requests_of(op).alignment or ALIGNMENT)
            case memref.DeallocOp():
                pass  # The block is kept for the next call.
            case memory.BufferOp():
                offset = op.offset if isinstance(op.offset, int) else self.index(op.offset)
                self.place(op, op.sizes, self.buffers[op.arena]._replace(block=None), offset)
            case memory.ViewOp():
                self.place(op, op.sizes, self.buffers[op.source], 0)
            case memref.DimOp():
                self.dimension(op)
            case memref.LoadOp():
                self.load(op)
            case func.ReturnOp():
                self.finish(op)
            case _ if arithmetic.supports(op.name) and all(v in self.scalars for v in op.operands):
                self.compute(op)
            case _:
                raise error_at(op, f"the cpu target cannot compile '{op.name}'")

    def compute(self, op: Operation) -> None:
        operands, predicate = [self.scalars[value] for value in op.operands], None
        if op.name in arithmetic.DIVISIONS:
            self.require(self.b.compare("!=", operands[1], 0), op, "division by zero")
        if isinstance(op, arith.CmpiOp | arith.CmpfOp):
            predicate = _PREDICATES[op.name][op.predicate.value.data]
        for result in op.results:
            self.scalars[result] = arithmetic.apply(
                self.b, op.name, operands, op.operand_types, result.type, predicate, result.index
            )

    def dimension(self, op: memref.DimOp) -> None:
        b, shape, axis = self.b, self.buffers[op.source].shape, self.index(op.index)
        self.require(b.compare("<", axis, len(shape), unsigned=True), op, "no such dimension")
        extent: Index = 0
        for candidate, size in enumerate(shape):
            extent = b.where(b.compare("==", axis, candidate), size, extent)
        self.scalars[op.result] = b.value(extent)

    def load(self, op: memref.LoadOp) -> None:
        b, buffer = self.b, self.buffers[op.memref]
        offset: Index = 0
        for value, extent in zip(op.indices, buffer.shape, strict=True):
            index = self.index(value)
            self.require(b.compare("<", index, extent, unsigned=True), op, "index out of range")
            offset = b.add(b.mul(offset, extent), index)
        self.scalars[op.res] = b.read(buffer.data, offset, op.res.type)

    def constant(self, op: memory.ConstantOp) -> None:
        number = self.constant_numbers.setdefault(op.value, len(self.host.constants))
        if number == len(self.host.constants):
            self.host.constants.append(op)
        data = self.b.read(self.settings, Setting.CONSTANTS + number, PTR)
        type = op.result.type
        self.buffers[op.result] = _Buffer(data, type.get_shape(), static_bytes(type))

    def allocate(self, op: Operation, sizes: Sequence[SSAValue], alignment: int) -> None:
        shape, size = self.measure(op, sizes)
        is_result = op.results[0] in self.returned
        data, block = self.reserve(op, size, alignment, is_result)
        self.buffers[op.results[0]] = _Buffer(data, shape, size, block if is_result else None)
        if not is_result:
            self.scratch_bytes = self.b.add(self.scratch_bytes, size)
            self.host.static_scratch_bytes += size if isinstance(size, int) else 0

    def reserve(
        self, op: Operation, size: Index, alignment: int, is_result: bool
    ) -> tuple[Value, int]:
        b, block = self.b, self.host.blocks
        self.host.blocks += 1
        huge_from = RESULT_HUGE_FROM if is_result else HUGE_FROM
        data = b.call_named(RESERVE, PTR, [self.block_address(block), size, alignment, huge_from])
        what = "a result" if is_result else "intermediate values"
        self.require(b.compare("!=", data, PTR(None)), op, f"not enough memory for {what}")
        return data, block

    def place(
        self, op: Operation, sizes: Sequence[SSAValue], parent: _Buffer, offset: Index
    ) -> None:
        """Checks the bounds because the arithmetic that planned them can overflow."""
        b = self.b
        shape, size = self.measure(op, sizes)
        fits = b.and_(
            b.compare("<=", offset, parent.size, unsigned=True),
            b.compare("<=", size, b.sub(parent.size, offset), unsigned=True),
        )
        self.require(fits, op, "a tensor is too large for the memory that holds it")
        data = b.address(parent.data, offset, I8)
        self.buffers[op.results[0]] = _Buffer(data, shape, size, parent.block)

    def measure(self, op: Operation, sizes: Sequence[SSAValue]) -> tuple[list[Index], Index]:
        """The shape and bytes of an op's result."""
        type = cast(MemRefType, op.results[0].type)
        dynamic = [self.index(value) for value in sizes]
        for extent in dynamic:
            self.require(self.b.compare(">=", extent, 0), op, "a tensor's size is negative")
        shape = [dynamic.pop(0) if n == DYNAMIC_INDEX else n for n in type.get_shape()]
        return shape, self.size_of(shape, type.element_type)

    def size_of(self, shape: Sequence[Index], element: Attribute) -> Index:
        """The bytes of a buffer, or the largest unsigned number if that overflows."""
        static = min(
            prod(n for n in shape if isinstance(n, int)) * bytes_of(element), (1 << 64) - 1
        )
        key = static, tuple(n for n in shape if not isinstance(n, int))
        if key not in self.sizes:
            b, size = self.b, static
            for extent in key[1]:
                product = b.umul_with_overflow(b.value(size), extent)
                size = b.where(b.extract_value(product, 1), -1, b.extract_value(product, 0))
            self.sizes[key] = size
        return self.sizes[key]

    def launch(self, op: memory.LaunchOp) -> None:
        b, kernel = self.b, self.kernels[op.callee()]
        offsets = self.offsets(op, kernel.origins) if kernel.origins else {}
        for slot, operand in enumerate(op.operands):
            value = self.buffers[operand].data if operand in self.buffers else self.scalars[operand]
            value = b.address(value, offsets.get(slot, 0), I8)
            element = PTR if operand in self.buffers else register_type(operand.type)
            b.write(b.address(self.slots, slot, I64), 0, element, value)
        start = nanoseconds(b) if self.timed else None
        if kernel.max_parts == 1:
            status = b.call_named(kernel.symbol, I32, [self.slots, 0, 1])
        else:
            b.declare(kernel.symbol, I32, [PTR, I64, I64])
            parts = b.min(b.read(self.settings, Setting.THREADS, I64), self.parts(op))
            cores = b.read(self.settings, Setting.CORES, I64)
            operands = [b.function_pointer(kernel.symbol), self.slots, parts, cores]
            status = b.call_named(RUN_PARTS, I32, operands)
        if self.timed:
            timings = b.read(self.settings, Setting.TIMINGS, PTR)
            b.write(timings, len(self.host.launches), I64, b.sub(nanoseconds(b), start))
        self.host.launches.append(op)
        if kernel.failures:
            with b.when(b.compare("!=", status, 0), likely=False):
                b.ret(b.add(status, len(self.host.failures)))
            # The ops of a shared kernel carry the locations of only one of its launches.
            shared = kernel.launches > 1
            self.host.failures += [f._replace(op=op) if shared else f for f in kernel.failures]

    def offsets(self, op: memory.LaunchOp, origins: Origins) -> dict[int, Index]:
        """The bytes from the start of each operand that has an origin to that element."""
        b, sizes, offsets = self.b, map(self.index, op.sizes), dict[int, Index]()
        for slot, type in enumerate(chain(*op.signature())):
            if isinstance(type, TensorType):
                shape = [next(sizes) if n == DYNAMIC_INDEX else n for n in type.get_shape()]
                offset: Index = 0
                for dim, index in origins.get(slot, {}).items():
                    offset = b.add(b.mul(offset, shape[dim]), index)
                offsets[slot] = b.mul(offset, bytes_of(type.element_type))
        return offsets

    def parts(self, op: memory.LaunchOp) -> Index:
        """The most threads that are worth waking at this call's sizes."""
        b, callee = self.b, op.callee()
        most = self.kernels[callee].max_parts
        if not isinstance(callee, KernelOp) or not callee.part_bytes:
            return most
        sizes = [self.buffers[operand].size for operand in op.operands if operand in self.buffers]
        dynamic = reduce(b.add, (size for size in sizes if not isinstance(size, int)), 0)
        return b.min(b.max(b.udiv(dynamic, callee.part_bytes), callee.parts), most)

    def finish(self, op: func.ReturnOp) -> None:
        b, slot, taken = self.b, 0, set[int]()
        for value in op.operands:
            buffer = self.buffers.get(value)
            block = buffer.block if buffer else None
            if block is None or block in taken:
                size = buffer.size if buffer else bytes_of(value.type)
                data, block = self.reserve(op, size, ALIGNMENT, is_result=True)
                if buffer:
                    b.call_named("memcpy", PTR, [data, buffer.data, size])
                else:
                    b.write(data, 0, value.type, self.scalars[value])
            taken.add(block)
            for word in (self.block_address(block), *(buffer.shape if buffer else ())):
                b.write(self.results, slot, b.value(word).type, b.value(word))
                slot += 1
        b.write(self.settings, Setting.SCRATCH_BYTES, I64, self.scratch_bytes)
        b.ret(I32(0))

    def block_address(self, block: int) -> Value:
        return self.b.address(self.blocks, block * Block.SIZE, I64)

    def index(self, value: SSAValue) -> Index:
        known = known_value(self.scalars[value])
        return self.scalars[value] if known is None else known

    def require(self, condition: Index, op: Operation, message: str) -> None:
        if not isinstance(condition, ir.Value):
            if condition:
                return
            condition = I1(0)
        self.host.failures.append(Failure(op, message))
        with self.b.when(self.b.not_(condition), likely=False):
            self.b.ret(I32(len(self.host.failures)))


def _check_type(value: SSAValue) -> None:
    type = value.type
    if isinstance(type, MemRefType):
        try:
            verify_contiguous(type)
        except VerifyException as error:
            raise error_at(value, str(error)) from None
        type = type.element_type
    if not has_dtype(type) or isinstance(type, ContainerType):
        owner = f" in '{value.owner.name}'" if isinstance(value.owner, Operation) else ""
        raise error_at(value, f"the cpu target cannot compile a value of {value.type}{owner}")
