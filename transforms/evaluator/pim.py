"""A launch means what its op means. Only the `pim` target executes its program."""

import numpy as np

from layline.dialects.pim import GroupOp, LaunchOp, StepOp
from layline.transforms.evaluator.interpreter import Frame, evaluates


@evaluates(LaunchOp)
def _launch(op: LaunchOp, operands: list[np.ndarray], frame: Frame) -> list[np.ndarray]:
    return frame.run_block(op.body.block, ())


@evaluates(GroupOp, StepOp)
def _program(op: GroupOp | StepOp, operands: list[np.ndarray], frame: Frame) -> list[np.ndarray]:
    return []
