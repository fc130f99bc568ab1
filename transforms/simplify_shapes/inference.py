"""Finds every size in a function, and the conditions on which its ops are valid."""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects import affine, cf, tensor
from xdsl.dialects.builtin import IndexType, IntegerType, i1
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Block, Operation, SSAValue

from layline.dialects import nn
from layline.dialects.diagnostics import error_at
from layline.dialects.tensor_types import is_tensor, shape_of, tensor_type
from layline.dialects.weights import INLINE_ELEMENTS, constant_of
from layline.transforms.compute.expressions import Apply, Constant
from layline.transforms.compute.extents import Dim, extent_of, groups_of, mixed_list
from layline.transforms.compute.indexing import Indices, indices_of
from layline.transforms.compute.scalar_regions import OpaqueOpError, read_op, scalar_expr
from layline.transforms.simplify_shapes.accesses import reach
from layline.transforms.simplify_shapes.algebra import Algebra
from layline.transforms.simplify_shapes.polynomials import (
    Condition,
    Polynomial,
    Shape,
    Size,
    common_factor,
    divided,
    product,
)
from layline.transforms.simplify_shapes.requirements import Requirements
from layline.transforms.simplify_shapes.scalars import (
    Meaning,
    affine_size,
    as_size,
    as_truth,
    bounded,
    is_size_type,
    meaning_of,
)
from layline.transforms.simplify_shapes.slices import Slice, SliceOp, kept_dimensions, pad_amounts


def is_plain_cast(op: Operation) -> bool:
    """Whether the op is a cast that changes only which sizes are static."""
    return (
        isinstance(op, tensor.CastOp)
        and is_tensor(op.source)
        and is_tensor(op.dest)
        and tensor_type(op.source).encoding == tensor_type(op.dest).encoding
    )


def maps_of(op: GenericOp | nn.AttentionOp) -> list[Indices] | None:
    try:
        return [indices_of(attr.data) for attr in op.indexing_maps.data]
    except ValueError:
        return None


class Shapes:
    """The symbolic sizes of a function's values. Building it changes nothing."""

    def __init__(self, block: Block) -> None:
        self.algebra = Algebra()
        self.requirements = Requirements(self.algebra)
        self._require = self.requirements.require
        self.understood: set[Operation] = set()
        """The scalar ops and assertions that meanings and requirements stand for."""
        self._meanings: dict[SSAValue, Meaning] = {}
        self._shapes: dict[SSAValue, Shape] = {}
        self._checked_loops: set[object] = set()
        for argument in block.args:
            self._define_opaque(argument, 0)
        for position, op in enumerate(block.ops, 1):
            if not self._visit(op):
                for result in op.results:
                    self._define_opaque(result, position)
        self.requirements.finish()

    def of(self, value: SSAValue) -> Shape:
        shape = self._shapes.get(value)
        if shape is None:
            shape = self._shapes[value] = shape_of(value)
        return tuple(map(self.algebra.resolve, shape)) if self.algebra.has_atoms else shape

    def define(self, value: SSAValue, shape: Sequence[Size]) -> None:
        self._shapes[value] = tuple(shape)

    def meaning(self, value: SSAValue) -> Meaning:
        meaning = self._meanings.get(value)
        if isinstance(meaning, Polynomial):
            return self.algebra.resolve(meaning)
        if isinstance(meaning, Condition):
            return self.algebra.resolve_truth(meaning)
        if meaning is None and isinstance(value.type, IntegerType | IndexType):
            constant = scalar_expr(value)
            if isinstance(constant, Constant):
                return bool(constant.value) if value.type == i1 else int(constant.value)
        return meaning

    def define_scalar(self, value: SSAValue, meaning: Meaning) -> None:
        self._meanings[value] = meaning

    def size(self, value: SSAValue | int) -> Size:
        size = value if isinstance(value, int) else as_size(self.meaning(value))
        assert size is not None
        return self.algebra.wrapped(size)

    def loop_sizes(self, op: GenericOp | nn.AttentionOp) -> Shape | None:
        """None if the indexing maps do not determine them."""
        sizes: dict[int, Size] = {}
        for operand, indices in zip(op.operands, maps_of(op) or (), strict=False):
            for index, size in zip(indices, self._operand_shape(operand), strict=False):
                if index.loop is not None and not isinstance(sizes.get(index.loop), int):
                    sizes[index.loop] = size
        count = op.indexing_maps.data[0].data.num_dims
        return tuple(sizes[loop] for loop in range(count)) if len(sizes) == count else None

    def _operand_shape(self, operand: SSAValue) -> Shape:
        return self.of(operand) if is_tensor(operand) else ()

    def _define_opaque(self, value: SSAValue, position: int) -> None:
        if is_size_type(value.type):
            self._meanings[value] = self.algebra.unknown(value, position)
        elif is_tensor(value):
            self._shapes[value] = tuple(
                self.algebra.dimension(value, axis, position) if size is None else size
                for axis, size in enumerate(self._traced_shape(value))
            )

    def _traced_shape(self, value: SSAValue) -> list[Size | None]:
        """The sizes that follow from what defines `value`, for ops without a rule here."""
        sizes: list[Size | None] = []
        for axis, static in enumerate(shape_of(value)):
            extent = static if static >= 0 else extent_of(value, axis)
            if not isinstance(extent, Dim):
                sizes.append(extent if isinstance(extent, int) else as_size(self.meaning(extent)))
            elif extent.tensor in self._shapes:
                sizes.append(self.of(extent.tensor)[extent.axis])
            else:
                sizes.append(None)
        return sizes

    def _visit(self, op: Operation) -> bool:
        """Learns from one op, and says whether its results are now known."""
        if isinstance(op, cf.AssertOp):
            if (truth := as_truth(self.meaning(op.arg))) is not None:
                self.understood.add(op)
                self.requirements.record(truth, op.msg.data, op)
            return True
        if isinstance(op, GenericOp | nn.AttentionOp):
            self._check_loops(op)
        if isinstance(op, GenericOp):
            for result, init in zip(op.results, op.outputs, strict=False):
                self._shapes[result] = self._shapes.get(init) or shape_of(init)
            return True
        if isinstance(op, nn.FusedOp):
            return self._visit_group(op)
        if len(op.results) != 1:
            return False
        (result,) = op.results
        if not is_tensor(result):
            self._meanings[result] = meaning = self._scalar(op)
            if meaning is not None:
                self.understood.add(op)
            return meaning is not None
        if (shape := self._result_shape(op)) is None:
            return False
        for axis, (size, static) in enumerate(zip(shape, shape_of(result), strict=True)):
            if static >= 0:
                self._require(op, "eq", size, static, f"dimension {axis} must have size {static}")
        self._shapes[result] = tuple(
            size if static < 0 else static
            for size, static in zip(shape, shape_of(result), strict=True)
        )
        return True

    def _visit_group(self, group: nn.FusedOp) -> bool:
        for op in group.body.block.ops:
            if self._visit(op):
                continue
            for result in op.results:
                traced = self._traced_shape(result) if is_tensor(result) else []
                if None in traced or is_size_type(result.type):
                    return False  # A size that exists only inside cannot be checked outside.
                self.define(result, [size for size in traced if size is not None])
        for result, yielded in zip(group.results, group.yielded, strict=True):
            self.define(result, self.of(yielded))
        return True

    def _scalar(self, op: Operation) -> Meaning:
        (result,) = op.results
        if isinstance(op, tensor.ExtractOp):
            self._check_element(op, op.tensor, op.indices)
            return self._element(op) if is_size_type(result.type) else None
        if not is_size_type(result.type) and result.type != i1:
            return None
        if op.name == "arith.constant":
            return self.meaning(result)
        if isinstance(op, tensor.DimOp):
            return self.dimension(op)
        if isinstance(op, affine.ApplyOp):
            sizes, map = [self.size(operand) for operand in op.operands], op.map.data
            dims, symbols = sizes[: map.num_dims], sizes[map.num_dims :]
            return bounded(affine_size(self.algebra, map.results[0], dims, symbols))
        if not op.name.startswith("arith."):
            return None
        try:
            (expr,) = read_op(op, ())
        except OpaqueOpError:
            return None
        assert isinstance(expr, Apply)
        return meaning_of(self.algebra, expr, [self.meaning(operand) for operand in op.operands])

    def dimension(self, op: tensor.DimOp) -> Size | None:
        axis = self.meaning(op.index)
        if not is_tensor(op.source) or not isinstance(axis, int):
            return None
        if not 0 <= axis < len(shape := self.of(op.source)):
            raise error_at(op, f"a {op.source.type} has no dimension {axis}")
        return shape[axis]

    def _element(self, op: tensor.ExtractOp) -> Meaning:
        """An element of a tensor that only lists sizes."""
        indices = [self.size(index) for index in op.indices]
        static = tuple(index for index in indices if isinstance(index, int))
        if len(static) < len(indices):
            return None
        if isinstance(source := op.tensor.owner, tensor.FromElementsOp):
            flat = np.ravel_multi_index(static, shape_of(op.tensor)) if static else 0
            return self.meaning(source.elements[int(flat)])
        weight = constant_of(op.tensor)
        return int(weight.array()[static]) if weight and weight.size <= INLINE_ELEMENTS else None

    def _result_shape(self, op: Operation) -> Sequence[Size] | None:
        match op:
            case tensor.EmptyOp() | tensor.SplatOp():
                given = iter(op.operands[isinstance(op, tensor.SplatOp) :])
                sizes = [next(given, None) if n < 0 else n for n in shape_of(op.results[0])]
                if None in sizes or next(given, None):
                    raise error_at(op, f"{op.name} needs one size for each dynamic dimension")
                return self._given_sizes(op, [size for size in sizes if size is not None])
            case tensor.CastOp() if is_plain_cast(op):
                return self.of(op.source)
            case tensor.CollapseShapeOp():
                shape = self.of(op.src)
                return [product(shape[axis] for axis in group) for group in groups_of(op)]
            case tensor.ExpandShapeOp():
                sizes = mixed_list(op.static_output_shape, op.dynamic_output_shape)
                shape = self._given_sizes(op, sizes)
                for axis, group in enumerate(groups_of(op)):
                    parts = [shape[part] for part in group]
                    self._check_volume(op, [self.of(op.src)[axis]], parts, f"dimension {axis}")
                return shape
            case tensor.ReshapeOp() if isinstance(op.shape.owner, tensor.FromElementsOp):
                shape = self._given_sizes(op, op.shape.owner.elements)
                self._check_volume(op, self.of(op.source), shape, "the operand")
                return shape
            case tensor.ExtractSliceOp():
                return self._check_slice(op, op.source)
            case tensor.InsertSliceOp():
                for axis, size in enumerate(self._check_slice(op, op.dest)):
                    reason = f"dimension {axis} of the source must have the size of the slice"
                    self._require(op, "eq", self.of(op.source)[axis], size, reason)
                return self.of(op.dest)
            case tensor.InsertOp():
                self._check_element(op, op.dest, op.indices)
                return self.of(op.dest)
            case tensor.ConcatOp():
                return self._concatenated(op)
            case tensor.PadOp():
                return self._padded(op)
        return None

    def _given_sizes(self, op: Operation, sizes: Sequence[int | SSAValue]) -> list[Size]:
        for axis, size in enumerate(sizes):
            if not isinstance(size, int):
                self._require(op, "sge", self.size(size), 0, f"size {axis} must not be negative")
        return [self.size(size) for size in sizes]

    def _check_volume(
        self, op: Operation, old: Sequence[Size], new: Sequence[Size], subject: str
    ) -> None:
        before, after = (self.algebra.resolve(product(shape)) for shape in (old, new))
        if before != after:
            factor = common_factor(before, after) if before and after else 1
            reason = f"the new sizes must hold as many elements as {subject}"
            self._require(op, "eq", divided(before, factor), divided(after, factor), reason)

    def _check_slice(self, op: SliceOp, whole: SSAValue) -> list[Size]:
        """Returns the shape of the part."""
        where = Slice.of(op)
        if any(len(entries) != len(shape_of(whole)) for entries in where):
            raise error_at(op, f"{op.name} needs an offset, size and stride for each dimension")
        sizes = self._given_sizes(op, where.sizes)
        for axis, (offset, stride) in enumerate(zip(where.offsets, where.strides, strict=True)):
            first, step, last = self.size(offset), self.size(stride), self.of(whole)[axis] - 1
            span = (sizes[axis] - 1) * step
            reason = f"the slice must lie within dimension {axis}"
            forward = self.algebra.nonnegative(step - 1)
            # The offset stands alone on its side, where no value of it can overflow.
            margins = [(first, 0), (last - span, first), (last, first), (first, -span)]
            for larger, smaller in margins[:2] if forward else margins:
                self.requirements.unless_empty(
                    op, larger, smaller, [] if forward else sizes, reason
                )
            emptiness = [*sizes, sizes[axis] - 1]
            if not isinstance(step, int):  # A huge stride could wrap the span back into range.
                for stretch in (step, -step):
                    self.requirements.unless_empty(op, last, stretch, emptiness, reason)
            if not forward:
                reason = f"the stride of dimension {axis} must not be 0"
                length = self.algebra.maximum(step, -step)
                self.requirements.unless_empty(op, length, 1, emptiness, reason)
        return [sizes[axis] for axis in kept_dimensions(op)]

    def _check_element(self, op: Operation, source: SSAValue, indices: Sequence[SSAValue]) -> None:
        for axis, (index, size) in enumerate(zip(indices, self.of(source), strict=False)):
            reason = f"the index must lie within dimension {axis}"
            self._require(op, "sge", self.size(index), 0, reason)
            self._require(op, "sgt", size, self.size(index), reason)

    def _concatenated(self, op: tensor.ConcatOp) -> list[Size]:
        joined = op.dim.value.data
        shape = list(self.of(op.inputs[0]))
        for number, other in enumerate(op.inputs[1:], 1):
            for axis, size in enumerate(self.of(other)):
                if axis == joined:
                    shape[axis] += size
                else:
                    reason = f"operands 0 and {number} must agree in dimension {axis}"
                    self._require(op, "eq", shape[axis], size, reason)
        return shape

    def _padded(self, op: tensor.PadOp) -> list[Size]:
        shape = list(self.of(op.source))
        for axis, amounts in enumerate(zip(*pad_amounts(op), strict=True)):
            cropped = shape[axis]
            for amount in amounts:
                size = self.size(amount)
                if isinstance(size, int):
                    cropped += min(size, 0)
                else:
                    reason = f"the padding of dimension {axis} must not be negative"
                    self._require(op, "sge", size, 0, reason)
                shape[axis] += size
            self._require(op, "sge", cropped, 0, f"dimension {axis} is too short to crop")
        return shape

    def _check_loops(self, op: GenericOp | nn.AttentionOp) -> None:
        shapes = tuple(map(self._operand_shape, op.operands))
        key = (*map(id, op.indexing_maps.data), shapes)
        if key in self._checked_loops:
            return
        self._checked_loops.add(key)
        loops, maps = self.loop_sizes(op), maps_of(op)
        if loops is None or maps is None:
            return
        accesses = [
            (f"dimension {axis} of operand {number}", index, size)
            for number, (indices, shape) in enumerate(zip(maps, shapes, strict=False))
            for axis, (index, size) in enumerate(zip(indices, shape, strict=False))
        ]
        for subject, index, size in accesses:
            if index.loop is not None:
                reason = f"{subject} must agree with the other operands"
                self._require(op, "eq", size, loops[index.loop], reason)
        for subject, index, size in accesses:
            if index.loop is None:
                loops = tuple(map(self.algebra.resolve, loops))
                least, greatest = reach(self.algebra, index, loops)
                reason = f"index {index} must stay within {subject}"
                self.requirements.unless_empty(op, least, 0, loops, reason)
                self.requirements.unless_empty(op, size - 1, greatest, loops, reason)
