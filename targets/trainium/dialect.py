"""The `trainium` dialect: loops of instructions on buffers in HBM, SBUF and PSUM.

An on-chip memref lists the elements of one partition, and the buffer takes that room in all 128.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from xdsl.dialects.builtin import I64, IndexType, IntegerAttr, MemRefType, i64
from xdsl.ir import BlockArgument, Dialect, Operation, OpResult, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect, NoTerminator
from xdsl.utils.exceptions import VerifyException

from layline.dialects import memory
from layline.dialects.element_types import dtype_of, has_dtype
from layline.dialects.memory.spaces import DEFAULT_SPACE, space_name
from layline.targets.trainium.program import (
    HBM,
    PSUM,
    SBUF,
    Buffer,
    Instruction,
    Loop,
    Number,
    Variable,
)
from layline.targets.trainium.rules import OPCODES, faults_of
from layline.targets.trainium.syntax import ClausesAttr, parse_clauses, print_clauses, renamed

MACHINE = "trainium.machine"
"""Marks a lowered function, and names the machine that it was lowered for."""
OBJECTIVE_CYCLES = "trainium.objective_cycles"
PREDICTED_CYCLES = "trainium.predicted_cycles"
SPILLS = "trainium.spills"

INDEX = IndexType()


@irdl_op_definition
class ForOp(IRDLOperation):
    """Covers an extent in tiles. The body gets the tile's number, and its size.

        trainium.for %i, %n = 300 by 128 { ... }      // (0, 128), (1, 128), (2, 44)
        trainium.for %j, %m = %n by 32 { ... }

    The extent is a number, or a linear function of the values of the loops around it.
    """

    name = "trainium.for"

    variables = var_operand_def(INDEX)
    extent = prop_def(ClausesAttr)
    step = prop_def(IntegerAttr[I64])
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def __init__(self, extent: Number, step: int, body: Region) -> None:
        operands, clauses = _numbered(Instruction("", "", (), (), numbers=(extent,)))
        properties = {"extent": clauses, "step": IntegerAttr(step, i64)}
        super().__init__(operands=[operands], properties=properties, regions=[body])

    def as_loop(self, resolve: Callable[[SSAValue], Any]) -> Loop:
        """Without its body."""
        (extent,) = _resolved(self, self.extent, resolve).numbers
        return Loop.over(extent, self.step.value.data)

    def verify_(self) -> None:
        if self.step.value.data < 1 or len(self.extent.data.numbers) != 1:
            raise VerifyException("a loop needs one extent, and a positive step")
        if self.body.block.arg_types != (INDEX, INDEX):
            raise VerifyException("the body takes the tile's number and size")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.body.block.args, printer.print_ssa_value)
        printer.print_string(" = ")
        print_clauses(printer, self.extent.data, self.operands, only_number=True)
        printer.print_string(f" by {self.step.value.data} ")
        printer.print_region(self.body, print_entry_block_args=False)
        printer.print_op_attributes(self.attributes)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        names = parser.parse_comma_separated_list(
            parser.Delimiter.NONE, lambda: parser.parse_argument(expect_type=False)
        )
        parser.parse_punctuation("=")
        (extent,) = parse_clauses(parser, partial(_parse_defined, parser), only_number=True).numbers
        parser.parse_keyword("by")
        step = parser.parse_integer(allow_boolean=False)
        op = cls(extent, step, parser.parse_region([name.resolve(INDEX) for name in names]))
        op.attributes |= parser.parse_optional_attr_dict()
        return op


@irdl_op_definition
class NextTileOp(IRDLOperation):
    """Gives its first buffer when it is first run, then the second, and so on round.

    %tile = trainium.next_tile %a, %b : memref<512xf32, @sbuf>
    """

    name = "trainium.next_tile"

    buffers = var_operand_def(MemRefType)
    result = result_def(MemRefType)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self, buffers: Sequence[SSAValue]) -> None:
        super().__init__(operands=[buffers], result_types=[buffers[0].type])

    def verify_(self) -> None:
        if not self.buffers or any(
            not isinstance(each.owner, memory.BufferOp) or each.type != self.result.type
            for each in self.buffers
        ):
            raise VerifyException("expected results of memory.buffer, of the result's type")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.buffers, printer.print_ssa_value)
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        printer.print_attribute(self.result.type)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        buffers = parser.parse_comma_separated_list(
            parser.Delimiter.NONE,
            lambda: parser.expect(partial(_parse_defined, parser), "expected a buffer"),
        )
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        return cls.create(
            operands=buffers, result_types=[parser.parse_type()], attributes=attributes
        )


class InstructionOp(IRDLOperation):
    """One instruction of one engine. Each is written in this form:

        trainium.activation <mulf, exp> ins(%x[0](128, 512 by 1), 0.5 : f32)
            outs(%y[512 * %i](128, 512 by 1)) wait(3, 7 lag 1) signal 8

    A tile is `buffer[offset](partitions, size by stride, ...)`, counted in elements.
    """

    values = var_operand_def()
    clauses = prop_def(ClausesAttr)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def __init__(self, instruction: Instruction) -> None:
        """Its buffers and variables are SSA values."""
        operands, clauses = _numbered(instruction)
        super().__init__(operands=[operands], properties={"clauses": clauses})

    @property
    def opcode(self) -> str:
        return self.name.removeprefix("trainium.")

    def as_instruction(self, resolve: Callable[[SSAValue], Any]) -> Instruction:
        instruction = _resolved(self, self.clauses, resolve)
        instruction.opcode, instruction.origin = self.opcode, self
        instruction.engine = instruction.engine or self._default_engine(instruction)
        return instruction

    def _default_engine(self, instruction: Instruction) -> str:
        engines = OPCODES[self.opcode].engines
        to_hbm = any(getattr(each.buffer, "space", "") == HBM for each in instruction.results)
        return "store" if to_hbm and "store" in engines else engines[0]

    def verify_(self) -> None:
        known: dict[SSAValue, Any] = {}
        instruction = self.as_instruction(lambda value: described(value, known))
        if (fault := next(faults_of(instruction), None)) is not None:
            raise VerifyException(f"{self.name}: {fault}")
        if min((instruction.signal or 0, *(min(wait) for wait in instruction.waits))) < 0:
            raise VerifyException("semaphores and lags cannot be negative")

    def print(self, printer: Printer) -> None:
        print_clauses(printer, self.clauses.data, self.operands)
        printer.print_op_attributes(self.attributes)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        op = cls(parse_clauses(parser, partial(_parse_defined, parser)))
        op.attributes |= parser.parse_optional_attr_dict()
        return op


def _parse_defined(parser: Parser) -> SSAValue | None:
    """Operands are written without their types, so must be defined earlier in the text."""
    if (operand := parser.parse_optional_unresolved_operand()) is None:
        return None
    defined = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(defined):
        parser.raise_error("this value is not defined here", operand.span)
    return defined[operand.index]


def _numbered(instruction: Instruction) -> tuple[list[SSAValue], ClausesAttr]:
    positions: dict[SSAValue, int] = {}

    def number(value: SSAValue, is_buffer: bool) -> int:
        return positions.setdefault(value, len(positions))

    clauses = ClausesAttr(
        replace(renamed(instruction, number), opcode="", origin=None, location=None)
    )
    return list(positions), clauses


def _resolved(
    op: Operation, clauses: ClausesAttr, resolve: Callable[[SSAValue], Any]
) -> Instruction:
    def lookup(position: int, is_buffer: bool) -> Any:
        if position >= len(op.operands):
            raise VerifyException(f"there is no operand {position}")
        if isinstance(op.operands[position].type, MemRefType) != is_buffer:
            raise VerifyException("a tile needs a memref, and a number needs values of loops")
        return resolve(op.operands[position])

    return renamed(clauses.data, lookup)


def described(value: SSAValue, known: dict[SSAValue, Any]) -> Buffer | Variable:
    """What the types and the loops say of a buffer or variable."""
    if value in known:
        return known[value]
    if isinstance(value.type, MemRefType):
        space = space_name(value.type.memory_space)
        space = HBM if space == DEFAULT_SPACE else space
        if space not in (HBM, SBUF, PSUM) or not has_dtype(value.type):
            raise VerifyException(f"the core has no memory for a {value.type}")
        if min(value.type.get_shape(), default=0) < 0:
            raise VerifyException("buffers have static sizes")
        is_input = not isinstance(value, OpResult) or isinstance(value.op, memory.ConstantOp)
        size = value.type.element_count()
        known[value] = Buffer(space, dtype_of(value.type), size, is_input=is_input)
    elif isinstance(value, BlockArgument) and isinstance(op := value.block.parent_op(), ForOp):
        op.verify_()
        loop = op.as_loop(lambda outer: described(outer, known))
        known.update(zip(value.block.args, (loop.counter, loop.size), strict=True))
    else:
        raise VerifyException("a number may use only the values of trainium.for")
    return known[value]


_MANUAL = {
    "dma_copy": "Copies a tile from HBM to SBUF or back. It may convert between float types.",
    "dma_transpose": "Loads a tile whose first axis is contiguous, or transposes one within SBUF.",
    "dma_indirect": "Gathers or scatters. `with` has an extent and a stride for each index tile.",
    "matmul": "Stationary [K, M] times moving [K, N]. It adds to PSUM if `with` is not zero.",
    "transpose": "Swaps the partition and free axes, on the tensor or the vector engine.",
    "tensor_copy": "Copies on chip. It may convert between float types.",
    "tensor_scalar": "Applies one or two steps, whose other operands are one number a partition.",
    "tensor_tensor": "Applies one step to two tiles.",
    "scalar_tensor_tensor": "Applies a step with one number a partition, and then one with a tile.",
    "select": "Applies a step of three operands, such as `select`.",
    "reciprocal": "Applies the step `reciprocal`.",
    "activation": "Scales, shifts and applies a function such as `exp`. Each is optional.",
    "activation_reduce": "An activation whose second result is each partition's sum.",
    "tensor_reduce": "Reduces the trailing free axes that the result lacks.",
    "tensor_scan": "An inclusive scan along the last free axis.",
    "memset": "Fills a tile of SBUF with a number.",
    "iota": "Fills a tile with indices. `with` has the start, and a step for each axis.",
    "check": "Stops the program with its message if any element is zero.",
}


def _instruction_op(opcode: str) -> type[InstructionOp]:
    name = "".join(map(str.title, opcode.split("_"))) + "Op"
    fields = {"name": f"trainium.{opcode}", "__module__": __name__, "__doc__": _MANUAL[opcode]}
    return irdl_op_definition(type(name, (InstructionOp,), fields))


INSTRUCTION_OPS = {opcode: _instruction_op(opcode) for opcode in OPCODES}

Trainium = Dialect("trainium", [ForOp, NextTileOp, *INSTRUCTION_OPS.values()], [ClausesAttr])
