"""Static memory allocation: offsets for buffers, so that those alive together never overlap."""

from layline.solvers.allocation.problem import Allocation, Buffer, Conflict, Gap, Problem
from layline.solvers.allocation.solve import STRATEGIES, allocate, choose_spills

__all__ = [
    "STRATEGIES",
    "Allocation",
    "Buffer",
    "Conflict",
    "Gap",
    "Problem",
    "allocate",
    "choose_spills",
]
