"""What a compute op takes from outside itself, and how it treats its destination."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from xdsl.dialects import tensor
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, OpResult, SSAValue

from layline.dialects import nn
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.scatters import scatter_of


def outside_values(op: Operation) -> list[SSAValue]:
    """The operands of `op`, and the values that its regions capture, each once."""
    inside: set[SSAValue] = set()
    used: dict[SSAValue, None] = {}
    for inner in op.walk():
        used.update((value, None) for value in inner.operands if value not in inside)
        inside.update(inner.results)
        for region in inner.regions:
            for block in region.blocks:
                inside.update(block.args)
    return list(used)


def updated_operand(op: Operation, result: int = 0) -> SSAValue | None:
    """The tensor of which `op` overwrites only a part, so that the two must share a buffer."""
    if isinstance(op, tensor.InsertSliceOp):
        return op.dest
    if isinstance(op, nn.FusedOp):
        last = op.yielded[result]
        return updated_operand(last.op, last.index) if isinstance(last, OpResult) else None
    nest = Nest.of(op)
    if nest is None or (nest.covers(result) and not scatter_of(nest)):
        return None
    return nest.outputs[result].init


def tied_inits(op: Operation) -> list[tuple[SSAValue, SSAValue]]:
    """Each init that must have the layout of its result."""
    if isinstance(op, GenericOp):
        return list(zip(op.outputs, op.results, strict=True))
    if isinstance(op, nn.FusedOp | tensor.InsertSliceOp):
        updated = ((updated_operand(op, result.index), result) for result in op.results)
        return [(init, result) for init, result in updated if init is not None]
    return []


def fingerprint(
    ops: Iterable[Operation],
    outside: Sequence[SSAValue],
    extra: Callable[[Operation], Hashable] = lambda op: None,
) -> Hashable:
    """Equal for ops that compute the same from their `outside` values, and agree in `extra`."""
    numbers = {value: number for number, value in enumerate(outside)}
    parts: list[Hashable] = [tuple(value.type for value in outside)]
    for op in (inner for each in ops for inner in each.walk()):
        blocks = [block for region in op.regions for block in region.blocks]
        parts += (
            type(op),
            tuple(numbers.get(operand) for operand in op.operands),
            op.result_types,
            frozenset(op.properties.items()),
            frozenset(op.attributes.items()),
            tuple((block.arg_types, len(block.ops)) for block in blocks),
            extra(op),
        )
        for value in (*op.results, *(argument for block in blocks for argument in block.args)):
            numbers[value] = len(numbers)
    return tuple(parts)
