"""What a compute op takes from outside itself, and how it treats its destination."""

from xdsl.dialects import tensor
from xdsl.ir import Operation, OpResult, SSAValue

from layline.dialects import nn
from layline.transforms.nests import Nest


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
    return None if nest is None or nest.covers(result) else nest.outputs[result].init
