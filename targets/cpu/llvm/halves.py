"""Converts between f32 and the bits of f16.

Without an instruction for it, LLVM would call, for each lane, a function that not every C
toolchain has.
"""

from layline.targets.cpu.llvm.types import F16, F32, I16, I32, Value
from layline.targets.cpu.llvm.values import ValueBuilder

_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL, _INFINITY, _NAN, _SIGN = 0x400, 0x7C00, 0x7E00, 0x8000
_F32_INFINITY, _F32_HALF = 0x7F800000, 0x3F000000
_DROPPED_BITS = 13


def widen(b: ValueBuilder, raw: Value) -> Value:
    if _is_native(b):
        return b.cast("fpext", b.cast("bitcast", raw, F16), F32)
    bits = b.cast("zext", raw, I32)
    magnitude = b.and_(bits, _SIGN - 1)
    rebias = b.where(b.compare(">=", magnitude, _INFINITY), I32(2 * _REBIAS), I32(_REBIAS))
    normal = b.add(b.shl(magnitude, _DROPPED_BITS), rebias)
    denormal = b.cast("bitcast", b.fmul(b.cast("sitofp", magnitude, F32), 2.0**-24), I32)
    wide = b.where(b.compare("<", magnitude, _SMALLEST_NORMAL), denormal, normal)
    return b.cast("bitcast", b.or_(wide, b.shl(b.and_(bits, _SIGN), 16)), F32)


def narrow(b: ValueBuilder, value: Value) -> Value:
    """Rounds to nearest, with ties to even."""
    if _is_native(b):
        return b.cast("bitcast", b.cast("fptrunc", value, F16), I16)
    bits = b.cast("bitcast", value, I32)
    magnitude = b.and_(bits, 0x7FFFFFFF)
    is_odd = b.and_(b.lshr(magnitude, _DROPPED_BITS), 1)
    rounded = b.add(b.add(magnitude, (1 << (_DROPPED_BITS - 1)) - 1 - _REBIAS), is_odd)
    normal = b.min(b.lshr(rounded, _DROPPED_BITS), _INFINITY)
    # The last place of 0.5 is worth f16's smallest denormal, so the addition does the rounding.
    shifted = b.fadd(b.cast("bitcast", magnitude, F32), 0.5)
    denormal = b.sub(b.cast("bitcast", shifted, I32), _F32_HALF)
    is_small = b.compare("<", magnitude, _REBIAS + (_SMALLEST_NORMAL << _DROPPED_BITS))
    half = b.where(is_small, denormal, normal)
    half = b.where(b.compare(">", magnitude, _F32_INFINITY), _NAN, half)
    return b.cast("trunc", b.or_(half, b.and_(b.lshr(bits, 16), _SIGN)), I16)


def _is_native(b: ValueBuilder) -> bool:
    return b.machine.architecture == "aarch64" or any(map(b.machine.has, ("f16c", "zvfh")))
