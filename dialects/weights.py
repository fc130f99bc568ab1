"""The weight store: tensor constants that the IR refers to without holding their text.

A large constant is `dense_resource<handle>`, and the handle object itself carries the data.
So a module needs no context to find its weights, and a weight that no op uses is freed.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from xdsl.dialect_interfaces.op_asm import OpAsmDialectInterface
from xdsl.dialects import arith
from xdsl.dialects.builtin import (
    Builtin,
    BytesAttr,
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    ShapedType,
    StringAttr,
    TensorType,
)
from xdsl.ir import Attribute, Operation, OpResult, SSAValue

from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import dtype_of, has_dtype
from layline.errors import LaylineError

INLINE_ELEMENTS = 64
"""Constants up to this size are written out in the IR."""

WeightAttr = DenseIntOrFPElementsAttr | DenseResourceAttr
"""The attributes that hold a weight: see `weight_attr` and `weight_of`."""

_ALIGNMENT = "0x40000000"  # A blob starts with its alignment, as four little-endian bytes.


class Weight:
    """An immutable array, in logical order, that may not have been computed yet."""

    def __init__(
        self, shape: Sequence[int], dtype: DTypeLike, compute: Callable[[], ArrayLike]
    ) -> None:
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        self.splat: np.generic | None = None
        """The value of every element, where it is known without computing that they agree."""
        self._compute = compute
        self._handle_name: str | None = None

    @classmethod
    def of(cls, array: ArrayLike) -> Self:
        """Wraps an array without copying it."""
        held = np.asarray(array)
        weight = cls(held.shape, held.dtype, lambda: held)
        if held.size and all(
            n == 1 or not s for n, s in zip(held.shape, held.strides, strict=True)
        ):
            weight.splat = held.flat[0]
        return weight

    @classmethod
    def lazy(cls, shape: Sequence[int], dtype: DTypeLike, compute: Callable[[], ArrayLike]) -> Self:
        """A weight that `compute` makes whenever it is asked for; the result is not kept."""
        return cls(shape, dtype, compute)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def array(self) -> np.ndarray:
        """The values: perhaps a strided view, and never to be written to."""
        return np.asarray(self._compute(), self.dtype).reshape(self.shape)


class StoredHandle(str):
    """The name of a weight that a pass made. It is unique in the process."""

    weight: Weight


class ParsedHandle(str):
    """The name of a resource in one file. Equal names from two files are different handles."""

    data: np.ndarray | None = None
    """The blob's bytes. They come last in a file, and may be missing from it."""

    def load(self, blob: str) -> None:
        self.data = _blob_bytes(blob)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __hash__(self) -> int:
        return id(self)


def blob_text(array: np.ndarray) -> str:
    return _ALIGNMENT + array.tobytes().hex().upper()


def _blob_bytes(text: str) -> np.ndarray:
    if not text.startswith("0x") or len(text) < len(_ALIGNMENT):
        raise ValueError("a blob is '0x', four bytes of alignment, then the data in hexadecimal")
    return np.frombuffer(bytes.fromhex(text[len(_ALIGNMENT) :]), np.uint8)


class Resources(OpAsmDialectInterface):
    """Gives each parse its own handles. xDSL's own table is shared by the whole process, and
    loses the data of a name that it has seen before."""

    def __init__(self) -> None:
        super().__init__()
        self._awaiting_data = weakref.WeakValueDictionary[str, ParsedHandle]()

    def declare_resource(self, key: str) -> ParsedHandle:
        return self._awaiting_data.setdefault(key, ParsedHandle(key))

    def parse_resource(self, key: str, val: str) -> None:
        self._awaiting_data.pop(str(key)).load(val)

    def lookup(self, key: str) -> str | None:
        if isinstance(key, StoredHandle):
            return blob_text(key.weight.array())
        data = resource_bytes(key)
        return None if data is None else blob_text(data)

    def build_resources(self, keys: Iterable[str]) -> dict[str, str]:
        return {str(key): blob for key in keys if (blob := self.lookup(key))}


class _DeferredBlob:
    """Stands for a stored weight's text in xDSL's own table, so that stock tools print it."""

    def __init__(self, weight: Weight) -> None:
        self._weight = weakref.proxy(weight)

    def __str__(self) -> str:
        return blob_text(self._weight.array())


_STOCK_RESOURCES = cast(OpAsmDialectInterface, Builtin.get_interface(OpAsmDialectInterface))
_serial_numbers = count()


def _handle_for(weight: Weight) -> StoredHandle:
    if weight._handle_name is None:
        name = _STOCK_RESOURCES.declare_resource(f"layline.{next(_serial_numbers)}")
        table: dict[str, Any] = _STOCK_RESOURCES._blob_storage
        table[name] = _DeferredBlob(weight)
        weakref.finalize(weight, table.pop, name, None)
        weight._handle_name = name
    handle = StoredHandle(weight._handle_name)
    handle.weight = weight
    return handle


def resource_bytes(handle: str) -> np.ndarray | None:
    """The data of a resource that was read from text, by our parser or by xDSL's."""
    if isinstance(handle, ParsedHandle):
        return handle.data
    text = _STOCK_RESOURCES.lookup(handle)
    return _blob_bytes(str(text)) if text else None


def _as_array(data: np.ndarray, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    # xDSL stores `true` as 0xFF, which is not a valid NumPy bool.
    return (data != 0 if dtype == np.bool_ else data.view(dtype)).reshape(shape)


def weight_of(attr: Attribute, user: Operation | None = None) -> Weight | None:
    """The weight that an attribute holds, if any. Missing data is reported at `user`, once
    the values are needed."""
    if not isinstance(attr, WeightAttr) or not has_dtype(attr.type):
        return None
    shape, dtype = attr.type.get_shape(), dtype_of(attr.type)
    if isinstance(attr, DenseIntOrFPElementsAttr):
        raw = attr.data.data
        array = _as_array(np.frombuffer(raw, np.uint8), shape, dtype)
        is_splat = raw and raw.startswith(memoryview(raw)[dtype.itemsize :])
        return Weight.of(np.broadcast_to(array.flat[0], shape) if is_splat else array)
    handle = attr.resource_handle.data
    if isinstance(handle, StoredHandle):
        return handle.weight

    def read() -> np.ndarray:
        data = resource_bytes(handle)
        needed = math.prod(shape) * dtype.itemsize
        if data is not None and data.size == needed:
            return _as_array(data, shape, dtype)
        found = "no data" if data is None else f"{data.size} bytes"
        message = f"resource '{handle}' has {found}, but {attr.type} needs {needed} bytes"
        raise LaylineError(message) if user is None else error_at(user, message)

    return Weight.lazy(shape, dtype, read)


def weight_attr(weight: Weight, type: ShapedType) -> WeightAttr:
    """An attribute that holds `weight`: inline if it is small, else by reference."""
    if (weight.shape, weight.dtype) != (type.get_shape(), dtype_of(type)):
        raise ValueError(f"a {weight.dtype} weight of shape {weight.shape} is not a {type}")
    if weight.size > INLINE_ELEMENTS:
        return DenseResourceAttr(StringAttr(_handle_for(weight)), type)
    return dense_attr(weight.array(), type)


def dense_attr(array: np.ndarray, type: ShapedType) -> DenseIntOrFPElementsAttr:
    stored = -array.astype(np.int8) if array.dtype == np.bool_ else array
    return DenseIntOrFPElementsAttr(cast(Any, type), BytesAttr(stored.tobytes()))


def constant_of(value: SSAValue) -> Weight | None:
    """The values of a tensor constant; None for any other value."""
    if isinstance(value, OpResult) and isinstance(value.op, arith.ConstantOp):
        return weight_of(value.op.value, value.op)
    return None


def make_constant(weight: Weight, tensor_type: TensorType) -> arith.ConstantOp:
    """A constant op. Its type may carry a layout, while the weight stays in logical order."""
    return arith.ConstantOp(weight_attr(weight, tensor_type))
