"""Handlers for running totals."""

import numpy as np
from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Operation

from layline.dialects.diagnostics import error_at
from layline.transforms.evaluator.interpreter import Frame, evaluates

Arrays = list[np.ndarray]


def _integer(op: Operation, name: str) -> int:
    attribute = op.get_attr_or_prop(name)
    assert isinstance(attribute, IntegerAttr)
    return attribute.value.data


def _scan(op: Operation, steps: np.ndarray, frame: Frame) -> np.ndarray:
    """The running totals along the first axis."""
    totals = steps.copy()
    if totals.size:
        for step in range(1, len(totals)):
            arguments = totals[step - 1, ...], steps[step, ...]
            (totals[step],) = frame.run_block(op.regions[0].block, arguments)
    return totals


@evaluates("nn.scan")
def _inclusive_scan(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    axis = _integer(op, "axis")
    return [np.moveaxis(_scan(op, np.moveaxis(operands[0], axis, 0), frame), 0, axis)]


@evaluates("tm_tensor.scan")
def _torch_scan(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    source, output, accumulator = operands
    axis = _integer(op, "dimension")
    steps = np.moveaxis(source, axis, 0)
    if output.shape != source.shape or accumulator.shape != steps.shape[1:]:
        raise error_at(op, f"inconsistent shapes in '{op.name}'")
    if not source.size:
        return [output, accumulator]
    if not _integer(op, "inclusive"):
        steps = np.concatenate([accumulator[np.newaxis], steps[:-1]])
    totals = _scan(op, steps, frame)
    return [np.moveaxis(totals, 0, axis), totals[-1]]
