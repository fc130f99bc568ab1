"""The `memory` dialect: memory spaces, buffers at offsets in arenas, and kernels that use them."""

from xdsl.ir import Dialect

from layline.dialects.memory.arenas import ArenaOp, BufferOp
from layline.dialects.memory.ops import BUFFERIZED, KERNEL, ConstantOp, LaunchOp, ViewOp, viewed
from layline.dialects.memory.spaces import Space, SpaceOp

Memory = Dialect("memory", [SpaceOp, ArenaOp, BufferOp, ConstantOp, ViewOp, LaunchOp])

__all__ = [
    "BUFFERIZED",
    "KERNEL",
    "ArenaOp",
    "BufferOp",
    "ConstantOp",
    "LaunchOp",
    "Memory",
    "Space",
    "SpaceOp",
    "ViewOp",
    "viewed",
]
