"""The meaning of every op, in vectorised NumPy.

Tensors are logical arrays, whatever their encoding, and scalars are arrays of rank 0. Results may
be read-only views of operands or constants: copy one before changing it.
"""

from layline.transforms.evaluator import (
    buffers,
    control_flow,
    core,
    neural,
    packing,
    pim,
    scans,
    slices,
    structured,
    tensors,
)
from layline.transforms.evaluator.interpreter import (
    Frame,
    can_evaluate,
    evaluate_function,
    evaluate_op,
    evaluates,
)
from layline.transforms.evaluator.scalars import scalar_function

# Importing a module of handlers registers them.
_HANDLER_MODULES = (
    buffers,
    control_flow,
    core,
    neural,
    packing,
    pim,
    scans,
    slices,
    structured,
    tensors,
)

__all__ = [
    "Frame",
    "can_evaluate",
    "evaluate_function",
    "evaluate_op",
    "evaluates",
    "scalar_function",
]
