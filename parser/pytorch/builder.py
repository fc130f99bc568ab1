"""Builds generics on tensors whose transposes and broadcasts exist only as indexing maps."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from xdsl.dialects import tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AffineMapAttr,
    DenseArrayBase,
    LocationAttr,
    TensorType,
    i64,
)
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.dialects.linalg.ops import GenericOp, IndexOp, YieldOp
from xdsl.dialects.utils import split_dynamic_index_list
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineConstantExpr, AffineDimExpr, AffineExpr, AffineMap

from layline.dialects.tensor_types import is_tensor
from layline.dialects.upstream.tensor import PadOp
from layline.parser.pytorch.scalars import INDEX, Number, Scalar, Writer, element_type
from layline.parser.pytorch.sizes import Shape, Size, Sizes, plain

Indices = Sequence[AffineExpr]
ZERO = AffineConstantExpr(0)

_PARALLEL, _REDUCTION = IteratorTypeAttr.parallel(), IteratorTypeAttr.reduction()


class Meta(NamedTuple):
    shape: Shape
    dtype: torch.dtype


@dataclass(frozen=True)
class Tensor:
    """A view of `value`, which is a tensor, or a scalar that every element equals."""

    value: SSAValue
    shape: Shape
    dtype: torch.dtype
    axes: tuple[int | None, ...]
    """For each axis of `value`, the axis of the view that runs along it; None for a unit axis."""

    @staticmethod
    def whole(value: SSAValue, shape: Iterable[Size], dtype: torch.dtype) -> Tensor:
        shape = tuple(shape)
        return Tensor(value, shape, dtype, tuple(range(len(shape))))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def stored_shape(self) -> Shape:
        return tuple(1 if axis is None else self.shape[axis] for axis in self.axes)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def moved(self, shape: Iterable[Size], places: Mapping[int, int]) -> Tensor:
        """The view of `shape` with each axis at its place. An axis without one has size 1."""
        axes = tuple(None if axis is None else places.get(axis) for axis in self.axes)
        return Tensor(self.value, tuple(shape), self.dtype, axes)

    def permuted(self, order: Sequence[int]) -> Tensor:
        return self.moved([self.shape[n] for n in order], {n: i for i, n in enumerate(order)})

    def broadcast(self, shape: Sequence[Size]) -> Tensor:
        shift = len(shape) - self.rank
        kept = [n for n, size in enumerate(self.shape) if size != 1 or shape[n + shift] == 1]
        return self.moved(shape, {n: n + shift for n in kept})

    def along(self, axis: int, shape: Sequence[Size]) -> Tensor:
        """A vector, repeated along the other axes of `shape`."""
        return self.moved(shape, {0: axis})

    def stored_indices(self, indices: Indices) -> tuple[AffineExpr, ...]:
        return tuple(ZERO if axis is None else indices[axis] for axis in self.axes)


Operand = Tensor | Size
"""A tensor or a number."""


def loops(count: int) -> list[AffineExpr]:
    return [AffineDimExpr(loop) for loop in range(count)]


def tensor_type(shape: Iterable[Size], element: Attribute) -> TensorType:
    return TensorType(element, [n if isinstance(n, int) else DYNAMIC_INDEX for n in shape])


def map_attr(count: int, indices: Indices) -> AffineMapAttr:
    return AffineMapAttr(AffineMap(count, 0, tuple(indices)))


class Body(Writer):
    """The body of a generic. Its inputs are whatever it reads."""

    def __init__(self, builder: Builder, loop_count: int) -> None:
        super().__init__(Block(), builder.location, builder)
        self.builder = builder
        self.loops = loops(loop_count)
        self.inputs: dict[tuple[SSAValue, tuple[AffineExpr, ...]], SSAValue] = {}

    def read(self, source: Tensor, indices: Indices | None = None) -> Scalar:
        """By default, at the first loops' counters."""
        if not is_tensor(source.value):
            return Scalar(self, source.value, source.dtype)
        key = source.value, source.stored_indices(self.loops if indices is None else indices)
        if key not in self.inputs:
            self.inputs[key] = self.block.insert_arg(element_type(source.dtype), len(self.inputs))
        return Scalar(self, self.inputs[key], source.dtype)

    def take(self, operand: Operand, dtype: torch.dtype) -> Scalar:
        if isinstance(operand, Tensor):
            return self.read(operand).to(dtype)
        return Scalar(self, self.builder.scalar(operand, dtype).value, dtype)

    def position(self, loop: int) -> Scalar:
        return self.from_index(self.add(IndexOp(loop)).result)

    def gather(self, source: Tensor, indices: Sequence[Scalar | int]) -> Scalar:
        """The element at computed indices, or at the counters of the loops numbered."""
        computed = [axis for axis, index in enumerate(indices) if isinstance(index, Scalar)]
        if not is_tensor(source.value) or not set(computed) <= set(source.axes):
            source = self.builder.stored(source)  # So that every index is checked.

        def position(axis: int | None) -> SSAValue:
            if axis is None:
                return self.constant(0, INDEX)
            index = indices[axis]
            return (
                index.to_index() if isinstance(index, Scalar) else self.add(IndexOp(index)).result
            )

        where = [position(axis) for axis in source.axes]
        op = self.add(tensor.ExtractOp(source.value, where, element_type(source.dtype)))
        return Scalar(self, op.result, source.dtype)


class Builder(Writer):
    """Appends to a function's block."""

    results: Sequence[Meta] = ()
    """What PyTorch says of the current op's results."""
    gives_complex = False
    """Whether those results are complex, and described by their parts."""
    fakes: Callable[[], Any]
    """Gives PyTorch's view of the current op's positional and keyword arguments."""

    def __init__(self, block: Block, location: LocationAttr, known: Mapping[Any, Any]) -> None:
        super().__init__(block, location)
        self.sizes = Sizes(self, known)
        self.reshaped: dict[Tensor, Tensor] = {}
        """What each reshape was made from."""
        self.progressions: dict[Tensor, tuple[Size, Size]] = {}
        """The start and step of each `arange`."""
        self._shared: dict[Hashable, Any] = {}

    @property
    def result(self) -> Meta:
        return self.results[0]

    def shared(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def scalar(self, number: Size, dtype: torch.dtype) -> Scalar:
        if isinstance(number, Number):
            return self.number(number, dtype)
        return self.shared(("scalar", number, dtype), lambda: self.sizes.scalar(number).to(dtype))

    def item(self, source: Tensor) -> Scalar:
        """The value of a tensor's only element."""
        value = source.value
        if is_tensor(value):
            zeros = [self.constant(0, INDEX)] * len(source.axes)
            value = self.add(tensor.ExtractOp(value, zeros, element_type(source.dtype))).result
        return Scalar(self, value, source.dtype)

    def full(self, shape: Iterable[Size], number: Size, dtype: torch.dtype) -> Tensor:
        return Tensor(self.scalar(number, dtype).value, tuple(shape), dtype, ())

    def empty(self, shape: Shape, dtype: torch.dtype) -> SSAValue:
        def make() -> SSAValue:
            dynamic = [self.sizes.index(n) for n in shape if not isinstance(n, int)]
            return self.add(tensor.EmptyOp(dynamic, tensor_type(shape, element_type(dtype)))).tensor

        return self.shared(("empty", shape, dtype), make)

    def define(self, op: Operation, shape: Iterable[Size], dtype: torch.dtype) -> Tensor:
        return Tensor.whole(self.add(op).results[0], shape, dtype)

    def compute(self, shape: Iterable[Size], element: Callable[[Body], Scalar]) -> Tensor:
        shape = tuple(shape)
        body = Body(self, len(shape))
        value = element(body)
        body.block.insert_arg(value.value.type, len(body.inputs))
        return self._generic(body, shape, len(shape), self.empty(shape, value.dtype), value)

    def map(
        self, function: Callable[..., Scalar], dtype: torch.dtype, *operands: Operand
    ) -> Tensor:
        """The current op's result, from its operands broadcast and converted to `dtype`."""
        shape, result = self.result
        views = [x.broadcast(shape) if isinstance(x, Tensor) else x for x in operands]
        return self.compute(
            shape, lambda at: function(*(at.take(x, dtype) for x in views)).to(result)
        )

    def fold(
        self, start: Tensor, extents: Iterable[Size], step: Callable[[Body, Scalar], Scalar]
    ) -> Tensor:
        """Updates each element of `start` at every point of further loops, which come last."""
        init, extents = self.stored(start).value, (*start.shape, *extents)
        body = Body(self, len(extents))
        total = Scalar(body, body.block.insert_arg(element_type(start.dtype), 0), start.dtype)
        return self._generic(body, extents, start.rank, init, step(body, total))

    def _generic(
        self, body: Body, extents: Shape, rank: int, init: SSAValue, value: Scalar
    ) -> Tensor:
        count = len(extents)
        # linalg takes each loop's extent from an operand that the loop indexes directly.
        bounded = {index for _, indices in body.inputs for index in indices}
        if free := [loop for loop in range(rank, count) if body.loops[loop] not in bounded]:
            shape = tuple(extents[loop] for loop in free)
            window = Tensor.whole(self.empty(shape, torch.bool), shape, torch.bool)
            body.read(window, [body.loops[loop] for loop in free])
        body.add(YieldOp(value.value))
        maps = [*(indices for _, indices in body.inputs), body.loops[:rank]]
        op = GenericOp(
            [source for source, _ in body.inputs],
            [init],
            Region(body.block),
            [map_attr(count, indices) for indices in maps],
            [_PARALLEL] * rank + [_REDUCTION] * (count - rank),
            [init.type],
        )
        return self.define(op, extents[:rank], value.dtype)

    def stored(self, view: Tensor) -> Tensor:
        """The same elements, as a tensor of the view's own shape."""
        if is_tensor(view.value) and view.axes == tuple(range(view.rank)):
            return view
        return self.shared(view, lambda: self.compute(view.shape, lambda at: at.read(view)))

    def convert(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        if source.dtype == dtype:
            return source
        if not is_tensor(source.value):
            value = Scalar(self, source.value, source.dtype).to(dtype).value
            return Tensor(value, source.shape, dtype, ())
        base = Tensor.whole(source.value, source.stored_shape, source.dtype)
        converted = self.compute(base.shape, lambda at: at.take(base, dtype))
        return Tensor(converted.value, source.shape, dtype, source.axes)

    def reshape(self, source: Tensor, shape: Iterable[Size]) -> Tensor:
        shape = tuple(map(plain, shape))
        old, new = ([n for n, size in enumerate(s) if size != 1] for s in (source.shape, shape))
        if not source.axes or [source.shape[n] for n in old] == [shape[n] for n in new]:
            return source.moved(shape, dict(zip(old, new, strict=False)))
        value = self.stored(source).value

        def listed() -> SSAValue:
            sizes = [self.sizes.index(size) for size in shape]
            type = TensorType(INDEX, [len(shape)])
            return self.add(
                tensor.FromElementsOp.create(operands=sizes, result_types=[type])
            ).result

        sizes = self.shared(("shape", shape), listed)
        type = tensor_type(shape, element_type(source.dtype))
        result = self.define(tensor.ReshapeOp(value, sizes, type), shape, source.dtype)
        self.reshaped[result] = source
        return result

    def slice(self, source: Tensor, axis: int, start: Size, size: Size, step: Size = 1) -> Tensor:
        if (start, size, step) == (0, source.shape[axis], 1):
            return source
        shape = (*source.shape[:axis], size, *source.shape[axis + 1 :])
        if axis not in source.axes:
            return Tensor(source.value, shape, source.dtype, source.axes)
        view = Tensor(source.value, shape, source.dtype, source.axes)
        op = self._slice_op(
            tensor.ExtractSliceOp,
            [source.value],
            tensor_type(view.stored_shape, element_type(source.dtype)),
            [start if n == axis else 0 for n in source.axes],
            view.stored_shape,
            [step if n == axis else 1 for n in source.axes],
        )
        return Tensor(self.add(op).results[0], shape, source.dtype, source.axes)

    def insert(self, part: Tensor, whole: Tensor, starts: Shape, steps: Shape) -> Tensor:
        values = [self.stored(part).value, self.stored(whole).value]
        op = self._slice_op(tensor.InsertSliceOp, values, values[1].type, starts, part.shape, steps)
        return self.define(op, whole.shape, whole.dtype)

    def _slice_op(
        self,
        kind: type[tensor.ExtractSliceOp | tensor.InsertSliceOp],
        operands: Sequence[SSAValue],
        type: Attribute,
        *lists: Sequence[Size],
    ) -> Operation:
        static, dynamic = zip(*map(self._mixed, lists), strict=True)
        names = ("static_offsets", "static_sizes", "static_strides")
        properties = {
            name: DenseArrayBase.from_list(i64, entries)
            for name, entries in zip(names, static, strict=True)
        }
        return kind.build(
            operands=[*operands, *dynamic], result_types=[type], properties=properties
        )

    def _mixed(self, sizes: Sequence[Size]) -> tuple[list[int], list[SSAValue]]:
        entries = [n if isinstance(n, int) else self.sizes.index(n) for n in map(plain, sizes)]
        return split_dynamic_index_list(entries, DYNAMIC_INDEX)

    def pad(self, source: Tensor, low: Sequence[Size], high: Sequence[Size], fill: Size) -> Tensor:
        """Pads the last axes. A static amount may be negative."""
        low, high = ([0] * (source.rank - len(side)) + list(side) for side in (low, high))
        for axis, amounts in enumerate(zip(low, high, strict=True)):
            first, last = (-min(n, 0) if isinstance(n, int) else 0 for n in amounts)
            source = self.slice(source, axis, first, plain(source.shape[axis] - first - last))
            low[axis], high[axis] = low[axis] + first, high[axis] + last
        if all(amount == 0 for amount in (*low, *high)):
            return source
        shape = [plain(sum(parts)) for parts in zip(low, source.shape, high, strict=True)]
        region = Writer(Block(arg_types=[INDEX] * source.rank), self.location, self)
        region.add(tensor.YieldOp(self.scalar(fill, source.dtype).value))
        (static_low, dynamic_low), (static_high, dynamic_high) = self._mixed(low), self._mixed(high)
        value, type = self.stored(source).value, tensor_type(shape, element_type(source.dtype))
        body = Region(region.block)
        op = PadOp(value, dynamic_low, dynamic_high, body, static_low, static_high, type)
        return self.define(op, shape, source.dtype)
