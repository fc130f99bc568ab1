"""Views a tensor in another shape, with as few ops as possible."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import mul

import numpy as np
from xdsl.builder import Builder
from xdsl.dialects import tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    ArrayAttr,
    IntegerAttr,
    NoneAttr,
    TensorType,
    i64,
)
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from layline.dialects.tensor_types import shape_of, tensor_type
from layline.dialects.upstream.tensor import ExpandShapeOp
from layline.dialects.weights import Weight, constant_of, make_constant
from layline.transforms.compute.expressions import INDEX
from layline.transforms.compute.nests import Nest
from layline.transforms.simplify_shapes import slices
from layline.transforms.simplify_shapes.emitter import Emitter
from layline.transforms.simplify_shapes.inference import Shapes, is_plain_cast
from layline.transforms.simplify_shapes.polynomials import Shape, Size, product
from layline.transforms.simplify_shapes.slices import Mixed

_NO_ENCODING = NoneAttr()


def type_with_shape(like: SSAValue, shape: Sequence[Size]) -> TensorType:
    """The type of `like` in another shape, static wherever the size is a constant."""
    old = tensor_type(like)
    dims = tuple(size if isinstance(size, int) else DYNAMIC_INDEX for size in shape)
    return old if dims == old.get_shape() else TensorType(old.element_type, dims, old.encoding)


def insert_before[Op: Operation](new: Op, user: Operation) -> Op:
    """Puts `new` in front of the op that it serves, at the same source location."""
    new.location = user.location
    Rewriter.insert_op(new, InsertPoint.before(user))
    return new


def is_reshape(op: Operation) -> bool:
    """Whether the op's result is its first operand, in a shape that inference knows."""
    if isinstance(op, tensor.ReshapeOp):
        known = isinstance(op.shape.owner, tensor.FromElementsOp) or not shape_of(op.result)
    else:
        known = isinstance(op, tensor.CollapseShapeOp | tensor.ExpandShapeOp) or is_plain_cast(op)
    return known and not has_encodings(op)


def has_encodings(op: Operation) -> bool:
    """An encoding describes one shape, so the tensors of such an op must keep theirs."""
    return any(
        not isinstance(getattr(value.type, "encoding", _NO_ENCODING), NoneAttr)
        for inner in _with_nested(op)
        for value in (*inner.operands, *inner.results)
    )


def _with_nested(op: Operation) -> list[Operation]:
    """What `op.walk()` gives, several times faster."""
    ops = [op]
    for outer in ops:
        for region in outer.regions:
            for block in region.blocks:
                ops += block.ops
    return ops


def reshaped_weight(weight: Weight, shape: Sequence[int]) -> Weight:
    if weight.splat is not None:
        return Weight.of(np.broadcast_to(weight.splat, shape))
    return Weight.lazy(shape, weight.dtype, weight.array)


def matching_groups(left: Shape, right: Shape) -> list[tuple[range, range]]:
    """Cuts two shapes of equal volume into the most runs of equal volume. Neither is rank 0."""
    cuts = [(0, 0)]
    if 0 not in left and 0 not in right:
        ends: dict[Size, list[int]] = {}
        for end, volume in enumerate(accumulate(right[:-1], mul), 1):
            ends.setdefault(volume, []).append(end)
        for end, volume in enumerate(accumulate(left[:-1], mul), 1):
            if ends.get(volume):
                cuts.append((end, ends[volume].pop(0)))
    cuts.append((len(left), len(right)))
    return [(range(a, c), range(b, d)) for (a, b), (c, d) in pairwise(cuts)]


def _reassociation(groups: Sequence[range]) -> ArrayAttr[ArrayAttr[IntegerAttr]]:
    return ArrayAttr([ArrayAttr([IntegerAttr(dim, i64) for dim in group]) for group in groups])


class Reshaper:
    """Tracks which tensors hold the same elements in the same order, and converts between them.

    A pass visits ops in order and calls `alias` for each value that it replaces. Views are made
    only when an op asks for one, so reshapes that undo each other leave nothing.
    """

    def __init__(self, shapes: Shapes, emitter: Emitter) -> None:
        self.shapes = shapes
        self.emitter = emitter
        self.replaced: list[Operation] = []
        """The ops that `erase_replaced` will remove, in order."""
        self._origins: dict[SSAValue, SSAValue] = {}
        self._views: dict[tuple[SSAValue, Shape], SSAValue] = {}
        self._casts: dict[tuple[SSAValue, TensorType], SSAValue] = {}

    def origin(self, value: SSAValue) -> SSAValue:
        while value in self._origins:
            value = self._origins[value]
        return value

    def erase_replaced(self) -> None:
        for op in reversed(self.replaced):
            Rewriter.erase_op(op)

    def alias(self, old: SSAValue, new: SSAValue) -> None:
        """From now on, whoever asks for `old` gets a view of `new`."""
        self._origins[old] = self.origin(new)

    def replace(self, op: Operation, *values: SSAValue) -> None:
        for old, new in zip(op.results, values, strict=True):
            self.alias(old, new)
        self.replaced.append(op)

    def sizes(self, entries: Mixed) -> Shape:
        return tuple(map(self.shapes.size, entries))

    def extents(self, shape: Sequence[Size]) -> tuple[int | SSAValue, ...]:
        return tuple(map(self.emitter.extent, shape))

    def build(self, nest: Nest, loops: Shape, user: Operation) -> list[SSAValue]:
        """Inserts the nest as a generic over loops of the given sizes."""
        op = replace(nest, extents=self.extents(loops)).build(Builder(InsertPoint.before(user)))
        for result, output in zip(op.results, nest.outputs, strict=True):
            self.shapes.define(result, self.shapes.of(output.init))
        # Loops that no operand spans take their sizes from a new, last input.
        if op.inputs and isinstance(bounds := op.inputs[-1].owner, tensor.EmptyOp):
            sizes = iter(self.sizes(bounds.dynamic_sizes))
            static = shape_of(bounds.tensor)
            self.shapes.define(bounds.tensor, [n if n >= 0 else next(sizes) for n in static])
        return list(op.results)

    def padded(
        self,
        like: tensor.PadOp,
        source: SSAValue,
        low: Shape,
        high: Shape,
        user: Operation | None = None,
    ) -> SSAValue:
        """Pads `source` with the fill of `like`, which must be constant if the rank differs."""
        ends = list(zip(low, self.shapes.of(source), high, strict=True))
        type = type_with_shape(source, [_typed(parts, sum(parts)) for parts in ends])
        fill = like.region.clone()
        for _ in range(len(fill.block.args), len(ends)):
            fill.block.insert_arg(INDEX, 0)
        for argument in fill.block.args[len(ends) :]:
            fill.block.erase_arg(argument)
        op = slices.pad(source, self.extents(low), self.extents(high), fill, type)
        return self.define(op, tuple(map(sum, ends)), user or like)

    def define(self, op: Operation, shape: Shape, user: Operation) -> SSAValue:
        """Inserts a new op whose one result has the given shape."""
        (result,) = insert_before(op, user).results
        self.shapes.define(result, shape)
        return result

    def dynamic_sizes(self, shape: Shape) -> list[SSAValue]:
        return [self.emitter.value(size) for size in shape if not isinstance(size, int)]

    def empty(self, like: SSAValue, shape: Shape, user: Operation) -> SSAValue:
        op = tensor.EmptyOp(self.dynamic_sizes(shape), type_with_shape(like, shape))
        return self.define(op, shape, user)

    def view(self, value: SSAValue, shape: Shape, user: Operation) -> SSAValue:
        """`value` in the given shape, and in the most static type of that shape."""
        origin = self.origin(value)
        if self.shapes.of(origin) == shape:
            return self.cast(origin, type_with_shape(origin, shape), user)
        if (origin, shape) not in self._views:
            self._views[origin, shape] = view = self.reshape(origin, shape, user)
            if view is not origin:
                self._origins[view] = origin
        return self._views[origin, shape]

    def cast(self, value: SSAValue, type: TensorType, user: Operation) -> SSAValue:
        if value.type == type:
            return value
        if (value, type) not in self._casts:
            op = tensor.CastOp(value, type)
            self._casts[value, type] = self.define(op, self.shapes.of(value), user)
        return self._casts[value, type]

    def restore_operands(self, op: Operation, user: Operation | None = None) -> None:
        """Gives an op that stays as it is, regions included, operands of their original types.

        Views go before `user`, which must be given if the op is nested in it.
        """
        if not self._origins:
            return
        user = user or op
        for inner in _with_nested(op):
            for position, operand in enumerate(inner.operands):
                if operand in self._origins:
                    view = self.view(operand, self.shapes.of(operand), user)
                    inner.operands[position] = self.cast(view, tensor_type(operand), user)

    def reshape(self, value: SSAValue, shape: Shape, user: Operation) -> SSAValue:
        """Collapses to what both shapes have in common, and expands from there."""
        if isinstance(value.owner, tensor.EmptyOp):
            return self.empty(value, shape, user)
        type = type_with_shape(value, shape)
        if (weight := constant_of(value)) is not None and type.has_static_shape():
            return self.define(
                make_constant(reshaped_weight(weight, type.get_shape()), type), shape, user
            )
        have = self.shapes.of(value)
        value = self.view(value, have, user)
        groups = matching_groups(have, shape) if have and shape else []
        if len(groups) < len(have):
            merged = [product(have[dim] for dim in group) for group, _ in groups]
            op = tensor.CollapseShapeOp.build(
                operands=[value],
                result_types=[self._merged_type(value, have, [group for group, _ in groups])],
                properties={"reassociation": _reassociation([group for group, _ in groups])},
            )
            value = self.define(op, tuple(merged), user)
        wanted = [group for _, group in groups]
        value = self.cast(value, self._merged_type(value, shape, wanted), user)
        if len(groups) < len(shape):
            sizes = self.dynamic_sizes(shape)
            op = ExpandShapeOp(value, sizes, _reassociation(wanted), type.get_shape(), type)
            value = self.define(op, shape, user)
        return value

    @staticmethod
    def _merged_type(like: SSAValue, shape: Shape, groups: Sequence[range]) -> TensorType:
        parts = [[shape[dim] for dim in group] for group in groups]
        return type_with_shape(like, [_typed(part, product(part)) for part in parts])


def _typed(parts: Sequence[Size], combined: Size) -> Size:
    """MLIR types a dimension as dynamic if any part is, even if the parts combine to a constant."""
    return next((part for part in parts if not isinstance(part, int)), combined)
