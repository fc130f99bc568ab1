"""Conversions between number formats, as MLIR defines them.

Signless integers are stored as signed arrays, and `i1` as booleans.
"""

import numpy as np


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind not in "biu"  # NumPy does not class bf16 as floating.


def bit_width(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "b" else 8 * dtype.itemsize


def signed(x: np.ndarray) -> np.ndarray:
    """The bits of `x` as a two's complement number, in which a set `i1` is -1."""
    return np.asarray(-x.astype(np.int8)) if x.dtype.kind == "b" else x.view(f"i{x.dtype.itemsize}")


def unsigned(x: np.ndarray) -> np.ndarray:
    # A boolean is true whatever its non-zero byte.
    return x.astype(np.uint8) if x.dtype.kind == "b" else x.view(f"u{x.dtype.itemsize}")


def wrap(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The low bits of the integers `x`."""
    x = np.asarray(x)
    return (x & 1 if dtype.kind == "b" and x.dtype.kind != "b" else x).astype(dtype, copy=False)


def widen(x: np.ndarray) -> np.ndarray:
    """Floats narrower than f32 as f32; anything else unchanged."""
    return x.astype(np.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def round_to_odd(rounded: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Moves inexact values with an even last bit to their other neighbour.

    Rounding the result again to a narrower format then equals rounding once.
    """
    move = (error != 0) & np.isfinite(error) & (unsigned(rounded) & 1 == 0)
    towards = np.copysign(np.inf, error).astype(rounded.dtype)
    return np.where(move, np.nextafter(rounded, towards), rounded)


def to_float(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounds to nearest, ties to even."""
    x = np.asarray(x)
    if dtype.itemsize < 4 and x.dtype.itemsize >= 4 and x.dtype != np.float32:
        single = x.astype(np.float32)  # ml_dtypes would round twice on this way.
        x = round_to_odd(single, np.asarray(x.astype(np.float64) - single))
    return x.astype(dtype, copy=False)


def round_directed(x: np.ndarray, dtype: np.dtype, mode: str) -> np.ndarray:
    """Narrows floats under one of the other rounding modes of `arith.truncf`."""
    nearest, exact = to_float(x, dtype), np.abs(x.astype(np.float64))
    size = np.abs(nearest.astype(np.float64))
    # The next value away from zero has the next bit pattern.
    inner = np.asarray(unsigned(nearest) - (size > exact)).view(dtype)
    outer = np.asarray(unsigned(nearest) + (size < exact)).view(dtype)
    midpoint = np.abs(inner.astype(np.float64) + outer.astype(np.float64)) / 2
    away = {
        "toward_zero": False,
        "upward": x > 0,
        "downward": x < 0,
        "to_nearest_away": (size > exact) | (exact == midpoint),
    }[mode]
    return np.where(away, outer, inner)


def to_integer(x: np.ndarray, dtype: np.dtype, kind: str) -> np.ndarray:
    """Rounds towards zero. Where MLIR gives poison, this saturates and turns NaN into 0."""
    integer = np.dtype(f"{kind}{dtype.itemsize}")
    limits = np.iinfo(integer)
    x = np.nan_to_num(x.astype(np.float64))
    too_large = x >= float(limits.max)
    inside = np.where(too_large, 0, np.maximum(x, float(limits.min))).astype(integer)
    return wrap(np.where(too_large, integer.type(limits.max), inside), dtype)
