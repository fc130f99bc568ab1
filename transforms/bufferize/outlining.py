"""Moves compute ops into functions of their own, one for each set of equal ops."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from xdsl.dialects import arith, func, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, ModuleOp, StringAttr, UnitAttr
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Block, BlockArgument, Operation, OpResult, Region, SSAValue

from layline.dialects import nn
from layline.dialects.memory import KERNEL
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.transforms.compute.effects import is_checked
from layline.transforms.compute.extents import Extent, extents_of
from layline.transforms.compute.kernels import fingerprint, updated_operand
from layline.transforms.compute.nests import reduces


class Role(Enum):
    """What an op needs of a value from outside it."""

    VALUE = auto()
    DESTINATION = auto()
    """A tensor that it may update, and which must therefore be an argument of its own."""
    SHAPE = auto()


class Capture(NamedTuple):
    """A use, inside a compute op, of a value from outside it."""

    user: Operation
    operand: int
    value: SSAValue
    role: Role


def captures_of(op: Operation) -> list[Capture]:
    inside: set[Operation | Block] = set()
    captures: list[Capture] = []
    for user in op.walk():
        inside.update((user, *(block for region in user.regions for block in region.blocks)))
        captures += [
            Capture(user, index, value, _role(user, index))
            for index, value in enumerate(user.operands)
            if value.owner not in inside
        ]
    return captures


def _role(user: Operation, index: int) -> Role:
    if isinstance(user, tensor.InsertSliceOp) and index == 1:
        return Role.DESTINATION
    if isinstance(user, GenericOp) and is_tensor(user.operands[index]):
        if index >= len(user.inputs) and not _is_permutation(user, index):
            return Role.DESTINATION
        if index >= len(user.inputs) and reduces(user) and updated_operand(user) is not None:
            return Role.DESTINATION
        if user.body.block.args[index].first_use is None:
            return Role.SHAPE
    return Role.VALUE


def _is_permutation(op: GenericOp, operand: int) -> bool:
    access = op.indexing_maps.data[operand].data
    return len(access.results) == access.num_dims and access.is_projected_permutation()


@dataclass(frozen=True)
class Kernel:
    """An outlined function, and what a launch must know of it."""

    name: str
    extents: list[tuple[Extent, ...]]
    """Those of each result, in terms of the function's arguments."""
    updated: list[int | None]
    """For each result, the argument that must share its buffer."""
    reusable: list[int]
    """The arguments whose buffer the only result may overwrite."""


class Kernels:
    """The kernels of one module."""

    def __init__(self, module: ModuleOp) -> None:
        self._module = module
        self._known: dict[Hashable, Kernel] = {}
        self._counts = Counter[str]()
        names = (op.get_attr_or_prop("sym_name") for op in module.ops)
        self._taken = {name.data for name in names if isinstance(name, StringAttr)}

    def outline(
        self,
        op: Operation,
        captures: Sequence[Capture],
        sizes_of: Callable[[SSAValue], Sequence[SSAValue]],
        kind: str | None = None,
    ) -> tuple[Kernel, list[SSAValue]]:
        """Takes `op` out of its block. Returns its kernel and the values to launch it with.

        `sizes_of` gives the dynamic sizes of a tensor of which only the shape is needed.
        """
        if op.parent is not None:
            op.detach()
        body = _Body(sizes_of)
        replacements = [body.stand_in(capture) for capture in captures]
        for capture, replacement in zip(captures, replacements, strict=True):
            capture.user.operands[capture.operand] = replacement
        body.block.add_op(op)
        key = _fingerprint(body.block)
        if (kernel := self._known.get(key)) is None:
            kernel = self._known[key] = self._define(body.block, op, kind or kind_of(op))
        return kernel, body.inputs

    def _define(self, block: Block, op: Operation, kind: str) -> Kernel:
        while (name := f"{kind}_{self._counts[kind]}") in self._taken:
            self._counts[kind] += 1
        self._taken.add(name)
        block.add_op(terminator := func.ReturnOp(*op.results))
        function = func.FuncOp(name, (block.arg_types, op.result_types), Region(block), "private")
        function.attributes[KERNEL] = UnitAttr()
        function.location = terminator.location = op.location
        self._module.body.block.add_op(function)
        return Kernel(
            name,
            [extents_of(result) for result in op.results],
            [_updated_argument(result) for result in op.results],
            _reusable_arguments(op),
        )


class _Body:
    """The arguments of a kernel, and the ops that are cheaper to repeat in it than to pass."""

    def __init__(self, sizes_of: Callable[[SSAValue], Sequence[SSAValue]]) -> None:
        self.block = Block()
        self.inputs: list[SSAValue] = []
        self._sizes_of = sizes_of
        self._stand_ins: dict[tuple[SSAValue, Role], SSAValue] = {}

    def stand_in(self, capture: Capture) -> SSAValue:
        if capture.role is Role.DESTINATION:
            return self._make(capture.value, capture.role, capture.user)
        return self._value(capture.value, capture.role, capture.user)

    def _value(self, value: SSAValue, role: Role, user: Operation) -> SSAValue:
        if (value, role) not in self._stand_ins:
            self._stand_ins[value, role] = self._make(value, role, user)
        return self._stand_ins[value, role]

    def _make(self, value: SSAValue, role: Role, user: Operation) -> SSAValue:
        if role is Role.SHAPE:
            sizes = [self._value(size, Role.VALUE, user) for size in self._sizes_of(value)]
            op: Operation = tensor.EmptyOp(sizes, value.type)
            op.location = (value.op if isinstance(value, OpResult) else user).location
        elif isinstance(value.owner, arith.ConstantOp) and not is_tensor(value):
            op = value.owner.clone()
        else:
            self.inputs.append(value)
            return self.block.insert_arg(value.type, len(self.block.args))
        self.block.add_op(op)
        return op.results[0]


def _fingerprint(block: Block) -> Hashable:
    """Equal for blocks that compute the same, and that report failures at the same places."""
    return fingerprint(block.ops, block.args, lambda op: op.location if _can_fail(op) else None)


def _can_fail(op: Operation) -> bool:
    if isinstance(op, tensor.InsertSliceOp):
        return len(op.operands) > 2 or DYNAMIC_INDEX in shape_of(op.dest)
    return is_checked(op)


def _updated_argument(result: SSAValue | None) -> int | None:
    while isinstance(result, OpResult):
        result = updated_operand(result.op, result.index)
    return result.index if isinstance(result, BlockArgument) else None


def _reusable_arguments(op: Operation) -> list[int]:
    if not isinstance(op, GenericOp) or len(op.results) != 1 or reduces(op):
        return []
    maps, last = op.indexing_maps.data, len(op.operands) - 1
    return [
        argument.index
        for argument in dict.fromkeys(op.operands)
        if isinstance(argument, BlockArgument)
        and argument.type == op.results[0].type
        and _is_permutation(op, last)
        and all(use.operation is op and maps[use.index] == maps[last] for use in argument.uses)
    ]


def kind_of(op: Operation) -> str:
    """A word for what the op spends its time on."""
    if isinstance(op, nn.FusedOp):
        kinds = [kind_of(inner) for inner in op.body.ops if any(map(is_tensor, inner.results))]
        minor = ("empty", "constant", "fill", "elementwise", "gather", "reduction")
        return max(kinds, key=lambda kind: minor.index(kind) if kind in minor else len(minor))
    if not isinstance(op, GenericOp):
        return op.name.rpartition(".")[2]
    read = [arg for arg in op.body.block.args[: len(op.inputs)] if arg.first_use is not None]
    if reduces(op):
        return "contraction" if len(read) > 1 else "reduction"
    if any(isinstance(inner, tensor.ExtractOp) for inner in op.walk()):
        return "gather"
    return "elementwise" if any(arg.first_use for arg in op.body.block.args) else "fill"
