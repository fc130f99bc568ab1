"""Handlers for the loops and branches of the `scf` dialect."""

import numpy as np
from xdsl.dialects import scf

from layline.dialects.diagnostics import error_at
from layline.transforms.evaluator.interpreter import Frame, evaluates

Arrays = list[np.ndarray]


@evaluates("scf.for")
def _for(op: scf.ForOp, operands: Arrays, frame: Frame) -> Arrays:
    start, stop, step, *carried = operands
    if start.size * stop.size * step.size != 1 or step.item() <= 0:
        raise error_at(op, "a loop needs one pair of bounds and a positive step")
    for index in range(start.item(), stop.item(), step.item()):
        carried = frame.run_block(op.body.block, [np.array(index, start.dtype), *carried])
    return carried


@evaluates("scf.if")
def _if(op: scf.IfOp, operands: Arrays, frame: Frame) -> Arrays:
    (condition,) = operands
    if condition.size != 1:
        raise error_at(op, "unsupported op 'scf.if' on the elements of a tensor")
    block = (op.true_region if condition.item() else op.false_region).first_block
    return [] if block is None else frame.run_block(block, [])
