"""A model's packed constants as one image, for an object file or a file beside it."""

import hashlib
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from layline.dialects import memory
from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import dtype_of
from layline.dialects.memory.buffers import static_bytes
from layline.targets.cpu.runtime.memory import ALIGNMENT

STAMP_BYTES = ALIGNMENT
_MAGIC = b"Layline weights\n".ljust(STAMP_BYTES - hashlib.sha256().digest_size, b"\0")


class WeightImage:
    """A stamp, which ties a file to its object, and then each constant at its offset."""

    def __init__(self, constants: Sequence[memory.ConstantOp]) -> None:
        sizes = [static_bytes(op.result.type) or 0 for op in constants]
        padded = (size + -size % ALIGNMENT for size in sizes)
        *self.offsets, total = accumulate(padded, initial=STAMP_BYTES)
        try:
            self.data = np.zeros(total, np.uint8)
            for op, offset in zip(constants, self.offsets, strict=True):
                type = op.result.type
                op.pack(out=np.ndarray(type.get_shape(), dtype_of(type), self.data, offset))
        except MemoryError, OverflowError:
            largest = constants[sizes.index(max(sizes))]
            raise error_at(largest, f"not enough memory for {total} bytes of constants") from None
        self.stamp = _MAGIC + hashlib.sha256(self.data.data).digest()
        self.data[:STAMP_BYTES] = np.frombuffer(self.stamp, np.uint8)
