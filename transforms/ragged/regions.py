"""What the passes need to know about a map's region, and how they move its ops."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects import arith, func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, OpResult, Region, SSAValue
from xdsl.rewriter import Rewriter

from layline.dialects import ragged
from layline.dialects.tensor_types import is_tensor
from layline.transforms.compute.extents import Dim, Extent
from layline.transforms.compute.inlining import COMPUTE_OPS
from layline.transforms.compute.kernels import outside_values
from layline.transforms.functions import open_functions

STORED = "ragged.stored"
"""Marks a map whose tensors have their layouts, so that its ops must stay apart."""

LAYOUTS = "ragged.layouts"
"""The attribute in which a compute op holds the layouts chosen for its results."""


def ops_in[Op: Operation](block: Block, kind: type[Op]) -> list[Op]:
    return [op for op in block.ops if isinstance(op, kind)]


def maps_by_function(module: ModuleOp) -> list[tuple[func.FuncOp, list[ragged.MapOp]]]:
    """The open functions that have any maps."""
    found = ((each, ops_in(each.body.block, ragged.MapOp)) for each in open_functions(module))
    return [(function, maps) for function, maps in found if maps]


def maps_in(module: ModuleOp) -> list[ragged.MapOp]:
    return [op for _, maps in maps_by_function(module) for op in maps]


def compute_ops(block: Block) -> list[Operation]:
    return [op for op in block.ops if isinstance(op, COMPUTE_OPS)]


def varies(extent: Extent, block: Block) -> bool:
    """Whether a value or extent comes from the region, and so may differ between slices."""
    value = extent.tensor if isinstance(extent, Dim) else extent
    return not isinstance(value, int) and block in (value.owner, value.owner.parent)


def store_of(value: SSAValue) -> ragged.StoreOp | None:
    """The store that is a tensor's only user."""
    user = value.get_user_of_unique_use()
    return user if isinstance(user, ragged.StoreOp) else None


def is_flat(op: ragged.MapOp) -> bool:
    """Whether every tensor in the region has storage, so that no op waits for another."""
    block = op.body.block
    results = {result for each in compute_ops(block) for result in each.results}
    stored = {store.value for store in ops_in(block, ragged.StoreOp)}
    return stored == results and all(map(store_of, results))


def windows_of(op: Operation) -> dict[SSAValue, ragged.WindowOp]:
    """Where the tensors of a compute op in a flat map are stored."""
    read = {v: v.owner for v in outside_values(op) if isinstance(v.owner, ragged.SliceOp)}
    return {**read, **{result: store for result in op.results if (store := store_of(result))}}


def copy_with_inputs(
    roots: Iterable[SSAValue],
    block: Block,
    copies: dict[SSAValue, SSAValue],
    add: Callable[[Operation], object],
    stand_in: Callable[[SSAValue], SSAValue | None] = lambda value: None,
) -> None:
    """Clones the ops of `block` that `roots` need, up to the values that have copies already."""
    pending = [(value, False) for value in reversed(list(roots))]
    while pending:
        value, ready = pending.pop()
        if value in copies or not isinstance(value, OpResult) or value.op.parent is not block:
            continue
        if ready:
            add(value.op.clone(copies))
        elif (replacement := stand_in(value)) is not None:
            copies[value] = replacement
        else:
            pending += [(value, True), *((v, False) for v in reversed(outside_values(value.op)))]


def replace_inside(scope: Block | Operation, replacements: dict[SSAValue, SSAValue]) -> None:
    for op in scope.walk():
        for position, operand in enumerate(op.operands):
            if operand in replacements:
                op.operands[position] = replacements[operand]


def _move(ops: Iterable[Operation], block: Block) -> None:
    for op in list(ops):
        op.detach()
        block.add_op(op)


@contextmanager
def as_function(op: ragged.MapOp) -> Iterator[tuple[func.FuncOp, Sequence[SSAValue]]]:
    """Lends the region to a function in a module of its own, where any dense pass can work on it.

    Also gives the values that the function's arguments stand for.
    """
    body, block = op.body.block, Block()
    used = dict.fromkeys(v for inner in body.ops for v in outside_values(inner))
    outside: list[SSAValue] = []
    stand_ins: dict[SSAValue, SSAValue] = {}
    for value in [op.index, *(v for v in used if not varies(v, body))]:
        if isinstance(value.owner, arith.ConstantOp) and not is_tensor(value):
            block.add_op(value.owner.clone(stand_ins))
        else:
            stand_ins[value] = block.insert_arg(value.type, len(outside))
            outside.append(value)
    _move(body.ops, block)
    replace_inside(block, stand_ins)
    block.add_op(func.ReturnOp())
    function = func.FuncOp("slice", (block.arg_types, ()), Region(block))
    function.location = op.location
    ModuleOp([function])
    yield function, outside
    assert block.last_op is not None
    Rewriter.erase_op(block.last_op)
    _move(block.ops, body)
    replace_inside(body, dict(zip(block.args, outside, strict=True)))
