"""Static memory allocation: offsets for buffers, so that those alive together never overlap."""

from layline.solvers.allocation.check import find_violation
from layline.solvers.allocation.problem import Allocation, Buffer, Conflict, Gap, Problem
from layline.solvers.allocation.solve import STRATEGIES, Interrupted, allocate
from layline.solvers.allocation.spill import choose_spills

__all__ = [
    "STRATEGIES",
    "Allocation",
    "Buffer",
    "Conflict",
    "Gap",
    "Interrupted",
    "Problem",
    "allocate",
    "choose_spills",
    "find_violation",
]
