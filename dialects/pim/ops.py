"""The system level of the `pim` dialect, and the base of the ops at the levels below it."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import I64, DenseArrayBase, IntegerAttr, TensorType, i64
from xdsl.ir import Block, Operation, Region
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent, IsTerminator, NoTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from layline.dialects.pim.steps import Control, Group, Instruction, Program, Step

MACHINE = "pim.machine"
"""The module attribute that names the machine."""

SPACE = "pim"
"""The memory space of a tensor that is laid out for the cores."""
CHANNEL, BANK = "channel", "bank"
"""The places over which a layout spreads it."""


@irdl_op_definition
class LaunchOp(IRDLOperation):
    """Runs one op in the memory. The first region says what, and the second says how.

    The op's operands in the space "pim" are in the banks, spread as their layouts say. An empty
    program is derived from these layouts, and the sizes, when the op runs.

    %y = pim.launch -> tensor<64xf16> {
      %product = linalg.generic ... ins(%x, %w : ...) outs(%zeros : ...)
      pim.yield %product : tensor<64xf16>
    } program {
      pim.group channels [0, 1] { ... }
    }
    """

    name = "pim.launch"
    result = result_def(TensorType)
    body = region_def("single_block")
    groups = region_def()
    traits = traits_def(NoTerminator())
    assembly_format = "`->` type($result) $body `program` $groups attr-dict"

    def __init__(self, op: Operation) -> None:
        """Takes a detached op."""
        body = Region(Block([op, YieldOp(operands=[op.results[0]])]))
        super().__init__(result_types=op.result_types, regions=[body, Region()])
        self.location = op.location

    @property
    def computation(self) -> Operation:
        op = self.body.block.first_op
        assert op is not None
        return op

    def program(self) -> Program:
        groups = (op for block in self.groups.blocks for op in block.ops)
        return tuple(op.group() for op in groups if isinstance(op, GroupOp))

    def set_program(self, program: Program, ops: Mapping[str, type[StepOp]]) -> None:
        for block in tuple(self.groups.blocks):
            self.groups.erase_block(block)
        groups = (
            GroupOp(channels, [ops[name].of(step) for name, step in instructions])
            for channels, instructions in program
        )
        self.groups.add_block(Block(groups))

    def verify_(self) -> None:
        ops = list(self.body.block.ops)
        if len(ops) != 2 or not isinstance(ops[1], YieldOp) or ops[1].value.owner is not ops[0]:
            raise VerifyException("the first region must hold one op, and yield its result")
        if ops[0].result_types != self.result_types:
            raise VerifyException(f"the op must have one result, of type {self.result.type}")
        if not all(isinstance(op, GroupOp) for block in self.groups.blocks for op in block.ops):
            raise VerifyException("a program may hold only pim.group ops")
        channels = [channel for group in self.program() for channel in group.channels]
        if len(set(channels)) != len(channels):
            raise VerifyException("a channel may be in only one group")
        if len({op.dialect_name() for op in self.groups.walk() if isinstance(op, StepOp)}) > 1:
            raise VerifyException("a program's steps must come from one dialect")


@irdl_op_definition
class YieldOp(IRDLOperation):
    """Gives a launch the result of its op."""

    name = "pim.yield"
    value = operand_def(TensorType)
    traits = traits_def(IsTerminator(), Pure(), HasParent(LaunchOp))
    assembly_format = "$value attr-dict `:` type($value)"


@irdl_op_definition
class GroupOp(IRDLOperation):
    """The cores of each of these channels run the region's steps together."""

    name = "pim.group"
    channels = prop_def(DenseArrayBase.constr(i64))
    body = region_def("single_block")
    traits = traits_def(NoTerminator(), HasParent(LaunchOp))
    assembly_format = "`channels` $channels $body attr-dict"

    def __init__(self, channels: Sequence[int], steps: Sequence[Operation]) -> None:
        super().__init__(
            properties={"channels": DenseArrayBase.from_list(i64, channels)},
            regions=[Region(Block(steps))],
        )

    def group(self) -> Group:
        steps = (op for op in self.body.block.ops if isinstance(op, StepOp))
        return Group(self.channels.get_values(), tuple(op.as_instruction() for op in steps))

    def verify_(self) -> None:
        if min(self.channels.get_values(), default=-1) < 0:
            raise VerifyException("a group needs channels, numbered from 0")
        if not all(isinstance(op, StepOp) for op in self.body.block.ops):
            raise VerifyException("a group may hold only steps")


class StepOp(IRDLOperation):
    """Written as its step's fields in order: `pim.store address 32 bursts 16`."""

    STEP: ClassVar[type[Step]]
    traits = traits_def(HasParent(GroupOp))

    @classmethod
    def of(cls, step: Step) -> Self:
        values = (IntegerAttr(value, i64) for value in step)
        return cls.create(properties=dict(zip(step._fields, values, strict=True)))

    def as_instruction(self) -> Instruction:
        values = (getattr(self, field).value.data for field in self.STEP._fields)
        return Instruction(self.name, self.STEP._make(values))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        values = []
        for field in cls.STEP._fields:
            parser.parse_keyword(field)
            values.append(parser.parse_integer(allow_boolean=False))
        op = cls.of(cls.STEP._make(values))
        op.attributes |= parser.parse_optional_attr_dict()
        return op

    def print(self, printer: Printer) -> None:
        for field, value in zip(self.STEP._fields, self.as_instruction().step, strict=True):
            printer.print_string(f" {field} {value}")
        printer.print_op_attributes(self.attributes)

    def verify_(self) -> None:
        if min(self.as_instruction().step, default=0) < 0:
            raise VerifyException("a step's fields cannot be negative")


def step_ops(dialect: str, **steps: type[Step] | str) -> list[type[StepOp]]:
    """An op for each keyword: with the fields of a step, or else as a `Control` described so."""
    described = (
        (name, Control, step) if isinstance(step, str) else (name, step, step.__doc__)
        for name, step in steps.items()
    )
    return [
        irdl_op_definition(
            type(
                f"{dialect}_{name}",
                (StepOp,),
                {
                    "name": f"{dialect}.{name}",
                    "__annotations__": {"STEP": ClassVar[type]},
                    "STEP": step,
                    "__doc__": description,
                    **{field: prop_def(IntegerAttr[I64]) for field in step._fields},
                },
            )
        )
        for name, step, description in described
    ]
