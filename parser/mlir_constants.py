"""Reads the literal in `dense<...>` with NumPy, as MLIR defines it."""

import math
import re

import numpy as np
from xdsl.dialects.builtin import IntegerType, ShapedType, Signedness

from layline.dialects.element_types import dtype_of, scalar_type

_SEPARATORS = str.maketrans("[],", "   ")
_ELEMENT = re.compile(r"[^\s\[\],]+")
_FLOATS = re.compile(r"(?:\s*+(?:-?[0-9]++(?:\.[0-9]*+(?:[eE][+-]?[0-9]++)?)?|0x\w++)\s)*+\s*")


def _check_nesting(literal: str, shape: tuple[int, ...], count: int) -> None:
    expected = "e"
    written = shape[: shape.index(0) + 1] if 0 in shape else shape
    if count == math.prod(shape) and math.prod(filter(None, written)) <= len(literal):
        for size in reversed(written):
            expected = f"[{','.join([expected] * size)}]"
    if "".join(_ELEMENT.sub("e", literal).split()) != expected:
        raise ValueError(f"the literal does not have the shape {list(shape)}")


def _floats(words: list[str], dtype: np.dtype) -> np.ndarray:
    """A hexadecimal word is a bit pattern."""
    patterns = {n: int(word, 16) for n, word in enumerate(words) if word.startswith("0x")}
    decimals = [0.0 if n in patterns else float(word) for n, word in enumerate(words)]
    with np.errstate(over="ignore"):
        values = np.array(decimals).astype(dtype)
    if patterns:
        if max(patterns.values()).bit_length() > 8 * dtype.itemsize:
            raise ValueError("a hexadecimal value has more bits than its type")
        values.view(f"u{dtype.itemsize}")[list(patterns)] = list(patterns.values())
    return values


def _integers(words: list[str], type: ShapedType) -> np.ndarray:
    element, dtype = scalar_type(type), dtype_of(type)
    named = {"true": 1, "false": 0} if dtype == np.bool_ else {}
    values = [named[w] if w in named else int(w, 16 if "x" in w else 10) for w in words]
    ranged = element if isinstance(element, IntegerType) else IntegerType(64, Signedness.SIGNLESS)
    low, high = ranged.value_range()
    for extreme in (min(values, default=0), max(values, default=0)):
        if not low <= extreme < high:
            raise ValueError(f"{extreme} does not fit {element}")
    return np.array([value % 2**64 for value in values], np.uint64).astype(dtype)


def _from_hex(digits: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    data, count = np.frombuffer(bytes.fromhex(digits), np.uint8), math.prod(shape)
    if dtype == np.bool_:
        is_splat = data.size == 1 and data[0] in (0, 0xFF)
        if data.size == -(-count // 8) and not is_splat:  # MLIR packs eight to a byte.
            data = np.unpackbits(data, count=count, bitorder="little")
        data = (data != 0).view(np.uint8)
    if data.size == dtype.itemsize:
        return np.broadcast_to(data.view(dtype)[0], shape)
    if data.size != count * dtype.itemsize:
        raise ValueError(f"the literal has {data.size} bytes, not {count * dtype.itemsize}")
    return data.view(dtype).reshape(shape)


def dense_array(literal: str, type: ShapedType) -> np.ndarray:
    """The values of a literal; a single one is broadcast. Raises ValueError if it is wrong."""
    shape, dtype = type.get_shape(), dtype_of(type)
    if any(size < 0 for size in shape):
        raise ValueError("a constant needs a static shape")
    if literal.startswith('"0x') and literal.endswith('"'):
        return _from_hex(literal[3:-1], shape, dtype)
    if not literal and not math.prod(shape):
        return np.empty(shape, dtype)
    flat = literal.translate(_SEPARATORS)
    words = flat.split()
    is_list = literal.startswith("[")
    _check_nesting(literal, shape if is_list else (), len(words))
    if dtype.kind in "biu":
        values = _integers(words, type)
    elif _FLOATS.fullmatch(flat + " "):
        values = _floats(words, dtype)
    else:
        raise ValueError("expected floating-point numbers")
    return values.reshape(shape) if is_list else np.broadcast_to(values[0], shape)
