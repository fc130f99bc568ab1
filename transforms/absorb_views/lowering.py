"""States slices, concatenations and other rearrangements as generics."""

from collections.abc import Sequence

from xdsl.dialects import tensor
from xdsl.ir import Block, Operation, SSAValue

from layline.dialects.tensor_types import tensor_type
from layline.transforms.compute.expressions import (
    INDEX,
    Captured,
    Constant,
    Expr,
    Gather,
    Position,
    Read,
    apply,
)
from layline.transforms.compute.indexing import Affine, Indices, loop_indices
from layline.transforms.compute.nests import Nest, Output
from layline.transforms.compute.scalar_regions import Check, OpaqueOpError, read_block, scalar_expr
from layline.transforms.simplify_shapes import slices
from layline.transforms.simplify_shapes.accesses import legal_indices
from layline.transforms.simplify_shapes.polynomials import Shape, Size
from layline.transforms.simplify_shapes.reshaping import Reshaper, has_encodings
from layline.transforms.simplify_shapes.slices import Mixed, Slice, kept_dimensions


def lower_rearrangements(block: Block, reshaper: Reshaper) -> None:
    lowering = _Lowering(reshaper)
    for op in list(block.ops):
        is_lowered = op.name.startswith("tensor.") and not has_encodings(op)
        if is_lowered and (new := lowering.lower(op)) is not None:
            (old,) = op.results
            old.replace_all_uses_with(reshaper.cast(new, tensor_type(old), op))
            reshaper.replaced.append(op)
    reshaper.erase_replaced()


class _Lowering:
    def __init__(self, reshaper: Reshaper) -> None:
        self._reshaper = reshaper
        self._shapes = reshaper.shapes
        self._sizes = reshaper.sizes
        self._extents = reshaper.extents

    def lower(self, op: Operation) -> SSAValue | None:
        match op:
            case tensor.ExtractSliceOp():
                return self._extract(op, op.source, Slice.of(op), kept_dimensions(op))
            case tensor.InsertSliceOp():
                return self._insert(op, op.source, op.dest, Slice.of(op))
            case tensor.ConcatOp():
                return self._concatenate(op)
            case tensor.PadOp():
                return self._pad(op)
            case tensor.SplatOp():
                return self._generate(op, self._shapes.of(op.result), scalar_expr(op.input))
            case tensor.InsertOp():
                return self._insert_element(op, op.scalar, op.dest, op.indices)
            case tensor.FromElementsOp() if op.result.first_use is not None:
                return self._from_elements(op)
        return None

    def _generate(
        self, op: Operation, shape: Shape, value: Expr, checks: Sequence[Check] = ()
    ) -> SSAValue:
        init = self._reshaper.empty(op.results[0], shape, op)
        output = Output(init, loop_indices(range(len(shape))), value)
        nest = Nest((), frozenset(), (output,), tuple(checks), op.location)
        return self._reshaper.build(nest, shape, op)[0]

    def _affine(
        self, where: Slice, counters: Indices, loops: Shape, whole: SSAValue
    ) -> Indices | None:
        """The slice as an indexing map, if one can state it."""
        indices: list[Affine] = []
        for counter, offset, stride in zip(
            counters, self._sizes(where.offsets), self._sizes(where.strides), strict=True
        ):
            if not isinstance(offset, int) or not isinstance(stride, int):
                return None
            indices.append(counter * stride + offset)
        return legal_indices(self._shapes.algebra, indices, loops, self._shapes.of(whole))

    def _extract(
        self, op: Operation, source: SSAValue, where: Slice, kept: Sequence[int]
    ) -> SSAValue:
        sizes = self._sizes(where.sizes)
        loops = tuple(sizes[axis] for axis in kept)
        counters = tuple(
            Affine.of_loop(kept.index(axis)) if axis in kept else Affine()
            for axis in range(len(sizes))
        )
        if (indices := self._affine(where, counters, loops, source)) is not None:
            return self._generate(op, loops, Read(source, indices))
        computed = map(self._computed_index, counters, where.offsets, where.strides, strict=True)
        return self._generate(op, loops, Gather(source, tuple(computed)))

    def _computed_index(
        self, counter: Affine, offset: int | SSAValue, stride: int | SSAValue
    ) -> Expr:
        def scalar(entry: int | SSAValue) -> Expr:
            return Constant(entry, INDEX) if isinstance(entry, int) else Captured(entry)

        if not counter.terms:
            return scalar(offset)
        index: Expr = Position(counter)
        if stride != 1:
            index = apply("arith.muli", index, scalar(stride))
        return index if offset == 0 else apply("arith.addi", index, scalar(offset))

    def _insert(self, op: Operation, source: SSAValue, dest: SSAValue, where: Slice) -> SSAValue:
        loops = self._sizes(where.sizes)
        if len(self._shapes.of(source)) < len(loops):
            source = self._reshaper.view(source, loops, op)
        counters = loop_indices(range(len(loops)))
        if (indices := self._affine(where, counters, loops, dest)) is None:
            new = slices.insert_slice(source, dest, where)
            return self._reshaper.define(new, self._shapes.of(dest), op)
        output = Output(dest, indices, Read(source, counters))
        return self._reshaper.build(Nest((), frozenset(), (output,), (), op.location), loops, op)[0]

    def _place(
        self, op: Operation, part: SSAValue, dest: SSAValue, offsets: Sequence[Size]
    ) -> SSAValue:
        sizes = self._extents(self._shapes.of(part))
        return self._insert(op, part, dest, Slice(self._extents(offsets), sizes, [1] * len(sizes)))

    def _concatenate(self, op: tensor.ConcatOp) -> SSAValue:
        shape, axis = self._shapes.of(op.result), op.dim.value.data
        joined = self._reshaper.empty(op.result, shape, op)
        offsets: list[Size] = [0] * len(shape)
        for part in op.inputs:
            if (length := self._shapes.of(part)[axis]) != 0:
                joined = self._place(op, part, joined, offsets)
                offsets[axis] += length
        return joined

    def _insert_element(
        self, op: Operation, element: SSAValue, dest: SSAValue, indices: Mixed
    ) -> SSAValue:
        ones = (1,) * len(indices)
        single = self._generate(op, ones, scalar_expr(element))
        return self._insert(
            op, single, dest, Slice(self._extents(self._sizes(indices)), ones, ones)
        )

    def _from_elements(self, op: tensor.FromElementsOp) -> SSAValue:
        shape = self._shapes.of(op.result)
        if len(set(op.elements)) == 1:
            return self._generate(op, shape, scalar_expr(op.elements[0]))
        listed = self._reshaper.empty(op.result, (len(op.elements),), op)
        for position, element in enumerate(op.elements):
            listed = self._insert_element(op, element, listed, [position])
        return self._reshaper.view(listed, shape, op)

    def _pad(self, op: tensor.PadOp) -> SSAValue | None:
        amounts = [self._sizes(side) for side in slices.pad_amounts(op)]
        if not any(map(any, amounts)):
            return op.source
        if slices.is_simple_pad(op):
            return None
        shape = self._shapes.of(op.result)
        positions = [Position(index) for index in loop_indices(range(len(shape)))]
        try:
            (fill,), checks = read_block(op.region.block, positions)
        except OpaqueOpError:
            return None
        source = op.source
        crops = [[-min(n, 0) if isinstance(n, int) else 0 for n in side] for side in amounts]
        if any(map(any, crops)):
            sizes = [n - a - b for n, a, b in zip(self._shapes.of(source), *crops, strict=True)]
            where = Slice(crops[0], self._extents(sizes), [1] * len(sizes))
            source = self._extract(op, source, where, range(len(sizes)))
        low = [amount + crop for amount, crop in zip(amounts[0], crops[0], strict=True)]
        return self._place(op, source, self._generate(op, shape, fill, checks), low)
