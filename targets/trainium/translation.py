"""Writes a program as IR, and reads one back."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import (
    FunctionType,
    IntegerAttr,
    MemRefType,
    ModuleOp,
    TensorType,
    UnitAttr,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import SymbolTable

from layline.dialects import memory
from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import element_type_of, scalar_type
from layline.dialects.layout import layout_of, with_layout
from layline.dialects.memory.spaces import DEFAULT_SPACE, space_attribute
from layline.dialects.weights import weight_attr
from layline.targets.trainium.dialect import (
    INDEX,
    INSTRUCTION_OPS,
    ForOp,
    InstructionOp,
    NextTileOp,
    described,
)
from layline.targets.trainium.kernels import shape_or_scalar
from layline.targets.trainium.machine import Machine
from layline.targets.trainium.placement import HBM_ALIGNMENT
from layline.targets.trainium.program import (
    HBM,
    PSUM,
    SBUF,
    Buffer,
    Contents,
    Instruction,
    Item,
    Loop,
    Program,
    Rotation,
    buffers_of,
    extents_of_spaces,
    instructions_in,
)
from layline.targets.trainium.rules import BANK_BYTES, OPCODES
from layline.targets.trainium.syntax import renamed
from layline.targets.trainium.tiler.search import ALIGNMENT

_ALIGNMENTS = {HBM: HBM_ALIGNMENT, SBUF: ALIGNMENT, PSUM: ALIGNMENT}


def declare_spaces(module: ModuleOp, machine: Machine) -> None:
    banks = machine.psum_banks
    spaces = {
        PSUM: {"capacity": banks * BANK_BYTES, "alignment": ALIGNMENT, "banks": banks},
        SBUF: {"capacity": machine.sbuf_bytes, "alignment": ALIGNMENT},
    }
    for name, clauses in spaces.items():
        if SymbolTable.lookup_symbol(module, name) is None:
            attributes = {clause: IntegerAttr(value, i64) for clause, value in clauses.items()}
            space = memory.SpaceOp(name, **attributes)
            Rewriter.insert_op(space, InsertPoint.at_start(module.body.block))


def _memref(buffer: Buffer, shape: Sequence[int] | None = None) -> MemRefType:
    space = space_attribute(DEFAULT_SPACE if buffer.space == HBM else buffer.space)
    shape = [buffer.size] if shape is None else shape
    return MemRefType(element_type_of(buffer.dtype), shape, memory_space=space)


class _Writer:
    def __init__(self, block: Block, program: Program) -> None:
        self.block = block
        self.values: dict[Any, SSAValue] = dict(zip(program.arguments, block.args, strict=True))
        self._constants: dict[Hashable, SSAValue] = {}
        self._pending: list[Operation] = []
        """The buffers that the current top-level op is the first to use."""
        tiles = (t for op in instructions_in(program.body) for t in (*op.results, *op.reads))
        self._used = {tile.buffer for tile in tiles}
        spaces = {buffer.space for buffer in buffers_of(program) if buffer.address is not None}
        self._arenas: dict[str, SSAValue] = {}
        for space, end in extents_of_spaces(program).items():
            if space in spaces:
                name = DEFAULT_SPACE if space == HBM else space
                block.add_op(arena := memory.ArenaOp(end, _ALIGNMENTS[space], name))
                arena.arena.name_hint, self._arenas[space] = space, arena.arena

    def value(self, item: Any, is_buffer: bool = True) -> SSAValue:
        if item not in self.values:
            if item.contents is None:
                op = memory.BufferOp(self._arenas[item.space], item.address, (), _memref(item))
                self._pending.append(op)
                self.values[item] = op.result
            else:
                self.values[item] = self._constant(item, item.contents)
        return self.values[item]

    def _constant(self, buffer: Buffer, contents: Contents) -> SSAValue:
        key, weight, layout = contents
        if (key, layout) not in self._constants:
            tensor = with_layout(TensorType(element_type_of(weight.dtype), weight.shape), layout)
            physical = _memref(buffer, layout.physical_shape(weight.shape))
            self._pending.append(op := memory.ConstantOp(weight_attr(weight, tensor), physical))
            self._constants[key, layout] = op.result
        return self._constants[key, layout]

    def append(self, op: Operation) -> None:
        self.block.add_ops([*self._pending, op])
        self._pending.clear()

    def op_of(self, item: Item) -> Operation:
        if isinstance(item, Rotation):
            op = NextTileOp([self.value(buffer) for buffer in item.buffers])
            self.values[item] = op.result
            return op
        if isinstance(item, Loop):
            body = Block(arg_types=[INDEX, INDEX])
            self.values |= zip((item.counter, item.size), body.args, strict=True)
            needed = (x for x in item.body if not isinstance(x, Rotation) or x in self._used)
            body.add_ops(map(self.op_of, needed))
            holder = renamed(Instruction("", "", (), (), numbers=(item.extent,)), self.value)
            op = ForOp(holder.numbers[0], item.step, Region(body))
            op.location = body.last_op.location if body.last_op else op.location
            return op
        engines = OPCODES[item.opcode].engines
        is_implied = len(engines) == 1 or "load" in engines
        written = renamed(item, self.value)
        op = INSTRUCTION_OPS[item.opcode](replace(written, engine="") if is_implied else written)
        op.location = item.location or (item.origin.location if item.origin else op.location)
        return op


def write_program(function: func.FuncOp, program: Program) -> None:
    """Replaces the body of the function that the program was made from."""
    old = function.body.block
    block = Block()
    for argument in old.args:
        declared = MemRefType(scalar_type(argument.type), shape_or_scalar(argument))
        new = block.insert_arg(declared, argument.index, argument.location)
        new.name_hint = argument.name_hint
    writer = _Writer(block, program)
    for item in program.body:
        writer.append(writer.op_of(item))
    results: list[SSAValue] = []
    for buffer, shape in program.results:
        source = writer.value(buffer)
        assert isinstance(source.type, MemRefType)
        writer.append(
            view := memory.ViewOp(source, (), MemRefType(source.type.element_type, shape))
        )
        results.append(view.result)
    writer.append(func.ReturnOp(*results))
    function.body.detach_block(old)
    old.erase(safe_erase=False)
    function.body.add_block(block)
    types: list[Attribute] = [result.type for result in results]
    function.function_type = FunctionType.from_lists(block.arg_types, types)
    function.attributes[memory.BUFFERIZED] = UnitAttr()


def read_program(function: func.FuncOp) -> Program:
    """The function must have been verified."""
    known: dict[SSAValue, Any] = {}
    results: list[tuple[Buffer, tuple[int, ...]]] = []

    def buffer_of(value: SSAValue) -> Buffer:
        if not isinstance(value.type, MemRefType):
            raise error_at(value, "a lowered function takes and returns memrefs")
        buffer = described(value, known)
        assert isinstance(buffer, Buffer)
        return buffer

    def read(block: Block) -> list[Item]:
        items: list[Item] = []
        for op in block.ops:
            match op:
                case InstructionOp():
                    items.append(op.as_instruction(known.__getitem__))
                case ForOp():
                    items.append(loop := op.as_loop(known.__getitem__))
                    known.update(zip(op.body.block.args, (loop.counter, loop.size), strict=True))
                    loop.body = read(op.body.block)
                case NextTileOp():
                    items.append(rotation := Rotation([known[each] for each in op.buffers]))
                    known[op.result] = rotation
                case memory.BufferOp() if isinstance(op.offset, int):
                    buffer_of(op.result).address = op.offset
                case memory.ConstantOp():
                    contents = Contents(op, op.weight, layout_of(op.tensor_type))
                    buffer_of(op.result).contents = contents
                case memory.ViewOp() if isinstance(known.get(op.source), Buffer):
                    known[op.result] = known[op.source]
                case func.ReturnOp():
                    for value in op.operands:
                        if (buffer := buffer_of(value)).space != HBM:
                            raise error_at(op, "results must be in HBM")
                        assert isinstance(value.type, MemRefType)
                        results.append((buffer, value.type.get_shape()))
                case memory.ArenaOp():
                    pass
                case _:
                    raise error_at(op, f"the trainium simulator cannot run {op.name}")
        return items

    block = function.body.block
    arguments = [buffer_of(argument) for argument in block.args]
    return Program(arguments, results, read(block))
