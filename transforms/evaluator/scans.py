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


@evaluates("tm_tensor.scan")
def _torch_scan(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    source, output, accumulator = operands
    axis, inclusive = _integer(op, "dimension"), bool(_integer(op, "inclusive"))
    steps = np.moveaxis(source, axis, 0)
    if output.shape != source.shape or accumulator.shape != steps.shape[1:]:
        raise error_at(op, f"inconsistent shapes in '{op.name}'")
    if not source.size:
        return [output, accumulator]
    totals = np.empty_like(steps)
    totals[0] = steps[0] if inclusive else accumulator
    for step in range(1, len(steps)):
        arguments = totals[step - 1, ...], steps[step if inclusive else step - 1, ...]
        (totals[step],) = frame.run_block(op.regions[0].block, arguments)
    return [np.moveaxis(totals, 0, axis), totals[-1]]
