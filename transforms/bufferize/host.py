"""The body of a bufferized function, as it is being written."""

from dataclasses import dataclass
from math import prod
from typing import Any, cast

from xdsl.dialects import memref
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    LocationAttr,
    MemRefType,
    TensorType,
    UnknownLoc,
)
from xdsl.ir import Block, Operation, SSAValue

from layline.dialects import memory
from layline.dialects.layout import layout_of
from layline.dialects.memory.ops import physical_shape
from layline.dialects.memory.spaces import DEFAULT_SPACE, space_attribute
from layline.dialects.weights import WeightAttr
from layline.transforms.compute.index_builder import IndexBuilder, Size

_MOST_ELEMENTS = 1 << 44
"""Far more than any memory, and so few that sums of byte counts cannot overflow."""


@dataclass(eq=False)
class Storage:
    """The bytes that a tensor and its views share."""

    contents: SSAValue | WeightAttr
    is_ours: bool = False
    """Whether the function allocated it, and so may overwrite or return it."""
    last_read: int = -1
    is_state: bool = False
    """Then it holds only versions of one argument, and is ours once it has been written."""


@dataclass(frozen=True)
class Tensor:
    type: TensorType
    extents: tuple[Size, ...]
    storage: Storage | None
    """None when its elements are undefined."""


def with_type(constant: WeightAttr, type: TensorType) -> WeightAttr:
    if isinstance(constant, DenseResourceAttr):
        return DenseResourceAttr(constant.resource_handle, type)
    return DenseIntOrFPElementsAttr(cast(TensorType[Any], type), constant.data)


class Host:
    """Scalar ops go ahead of the launches that they do not depend on.

    So sizes are known and checked before the first kernel runs, and one arena can serve them all.
    """

    def __init__(self) -> None:
        self.block = Block()
        self.location: LocationAttr = UnknownLoc()
        """Given to each new op."""
        self.sizes = IndexBuilder(self.scalar)
        self._waiting: list[Operation] = []
        self._constants: dict[WeightAttr, SSAValue] = {}
        self._argument_sizes: dict[SSAValue, list[SSAValue]] = {}

    def scalar[Op: Operation](self, op: Op) -> Op:
        op.location = self.location
        self.block.add_op(op)
        return op

    def in_order[Op: Operation](self, op: Op) -> Op:
        op.location = self.location
        self._waiting.append(op)
        return op

    def flush(self) -> None:
        """Makes later scalar ops wait for the launches so far."""
        self.block.add_ops(self._waiting)
        self._waiting.clear()

    def dynamic_sizes(self, tensor: Tensor) -> list[SSAValue]:
        sizes = zip(tensor.type.get_shape(), tensor.extents, strict=True)
        return [self.sizes.value(size) for declared, size in sizes if declared < 0]

    def _physical_sizes(self, tensor: Tensor) -> list[SSAValue]:
        layout, sizes = layout_of(tensor.type), list[SSAValue]()
        for factor, size in zip(layout.factors, physical_shape(tensor.type), strict=True):
            if size < 0:
                padded = self.sizes.add(tensor.extents[factor.dim], sum(layout.margins(factor.dim)))
                sizes.append(self.sizes.value(self.sizes.divide_up(padded, factor.divisor)))
        return sizes

    def allocate(self, type: TensorType, extents: tuple[Size, ...], name: str | None) -> Storage:
        tensor = Tensor(type, extents, None)
        self.check_size(tensor)
        buffer = self.in_order(memref.AllocOp(self._physical_sizes(tensor), [], buffer_type(type)))
        buffer.memref.name_hint = name
        return Storage(buffer.memref, is_ours=True)

    def check_size(self, tensor: Tensor) -> None:
        """Sizes come from the caller, and their product must not wrap around."""
        known = prod(max(size, 1) for size in tensor.extents if isinstance(size, int))
        room: Size = _MOST_ELEMENTS >> known.bit_length()
        unknown = [size for size in tensor.extents if isinstance(size, SSAValue)]
        for count, size in enumerate(unknown, 1):
            self.sizes.check("ule", size, room, "a tensor's size is negative or too large")
            if count < len(unknown):
                room = self.sizes.divide(room, self.sizes.maximum(size, 1))

    def buffer(self, tensor: Tensor, early: bool = False) -> SSAValue:
        """A memref of the tensor's physical shape; an `early` one is for scalar ops to use."""
        storage = tensor.storage or self.allocate(tensor.type, tensor.extents, None)
        if early and storage.is_ours:
            self.flush()
        whole = storage.contents
        if not isinstance(whole, SSAValue):
            whole = self._constant(whole)
        assert isinstance(whole.type, MemRefType)
        shape, sizes = physical_shape(tensor.type), self._physical_sizes(tensor)
        if whole.type.get_shape() == shape and (not sizes or sizes == self._sizes_of(whole)):
            return whole
        viewed = MemRefType(whole.type.element_type, shape, memory_space=whole.type.memory_space)
        emit = self.scalar if early else self.in_order
        return emit(memory.ViewOp(whole, sizes, viewed)).result

    def _sizes_of(self, buffer: SSAValue) -> list[SSAValue]:
        if isinstance(buffer.owner, memref.AllocOp):
            return list(buffer.owner.dynamic_sizes)
        return self._argument_sizes.get(buffer, [])

    def argument(self, buffer: SSAValue, type: TensorType) -> Tensor:
        """The tensor in an argument, which is row-major unless its shape is static."""
        extents: list[Size] = list(type.get_shape())
        for axis, size in enumerate(type.get_shape()):
            if size < 0:
                dim = memref.DimOp(buffer, self.sizes.value(axis))
                extents[axis] = self.scalar(dim).result
        tensor = Tensor(type, tuple(extents), Storage(buffer))
        self._argument_sizes[buffer] = self.dynamic_sizes(tensor)
        return tensor

    def _constant(self, value: WeightAttr) -> SSAValue:
        if value not in self._constants:
            assert isinstance(value.type, TensorType)
            constant = memory.ConstantOp(value, buffer_type(value.type))
            self._constants[value] = self.scalar(constant).result
        return self._constants[value]


def buffer_type(tensor: TensorType) -> MemRefType:
    space = space_attribute(layout_of(tensor).space or DEFAULT_SPACE)
    return MemRefType(tensor.element_type, physical_shape(tensor), memory_space=space)
