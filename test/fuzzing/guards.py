"""Runs generated CPU code with each buffer against a page that may not be touched."""

import ctypes
import mmap
from unittest import mock

import numpy as np
from xdsl.dialects import memref
from xdsl.rewriter import Rewriter

from layline.dialects import memory
from layline.targets.cpu.runtime import native
from layline.targets.cpu.runtime.executable import CpuExecutable
from layline.targets.cpu.runtime.memory import RESERVE, Block

_LIBC = ctypes.CDLL(None)
_LIBC.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_LIBC.malloc.restype = ctypes.c_void_p
_RESERVE_TYPE = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64), *[ctypes.c_size_t] * 3
)
_PAGE = mmap.PAGESIZE
_GUARD_BYTES = 256 * _PAGE
"""Wide, because an index that is off by one row lands far from the buffer."""


def _guarded(size, at_end, contents=None):
    """Bytes that end or start at a guard: a read-only copy of `contents`, or else NaNs."""
    inner = -(-size // _PAGE) * _PAGE
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * _GUARD_BYTES, mmap.MAP_PRIVATE), np.uint8)
    usable = pages[_GUARD_BYTES : _GUARD_BYTES + inner]
    usable[:] = 0xFF
    start = _GUARD_BYTES + (inner - size if at_end else 0)
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if contents is not None:
        pages[start : start + size], access = np.frombuffer(contents, np.uint8), mmap.PROT_READ
    assert _LIBC.mprotect(pages.ctypes.data, pages.size, 0) == 0
    assert _LIBC.mprotect(pages.ctypes.data + _GUARD_BYTES, inner, access) == 0
    return pages, start


def guarded_copy(array, at_end):
    pages, start = _guarded(array.nbytes, at_end, array.tobytes())
    return np.ndarray(array.shape, array.dtype, pages, start)


def run_guarded(executable, module, threads, inputs, at_end):
    """The results of one call, in which arguments, weights, results and arenas all have guards."""
    kept = []

    @_RESERVE_TYPE
    def reserve(block, size, alignment, huge_from):
        pages, start = _guarded(size, at_end)
        kept.append(pages)
        # The runtime frees `OWNED` along with the result.
        block[Block.OWNED], block[Block.DATA] = _LIBC.malloc(1), pages.ctypes.data + start
        return block[Block.DATA]

    saved = executable.code, [guarded_copy(weight, at_end) for weight in executable.weights]
    address = ctypes.cast(reserve, ctypes.c_void_p).value
    with mock.patch.dict(native._runtime().symbols, {RESERVE: address}):
        relinked = CpuExecutable(module, "main", executable.machine, threads, saved)
    results = relinked(*(guarded_copy(x, at_end) for x in inputs))
    return [x.copy() for x in (results if isinstance(results, tuple) else [results])]


def separate_buffers(module):
    """Gives each buffer of an arena an allocation of its own. False if that changes nothing."""
    buffers = [op for op in module.walk() if isinstance(op, memory.BufferOp)]
    for op in buffers:
        Rewriter.replace_op(op, memref.AllocOp(op.sizes, [], op.results[0].type))
    return bool(buffers)
