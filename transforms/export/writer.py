"""Writes the standard ops that move a tensor between its logical and its physical shape."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from xdsl.builder import Builder
from xdsl.dialects import tensor
from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, TensorType, UnknownLoc, i64
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint

from layline.dialects.layout import Layout
from layline.dialects.tensor_types import shape_of, tensor_type
from layline.transforms.compute.expressions import Expr, Read
from layline.transforms.compute.extents import Extent, empty, extents_of, materialize, static_shape
from layline.transforms.compute.index_builder import IndexBuilder, Size
from layline.transforms.compute.indexing import Affine, Indices, loop_indices
from layline.transforms.compute.nests import Nest, Output
from layline.transforms.generalize.building import dynamic


class Physical(NamedTuple):
    """A tensor of physical shape, and the layout in which it holds a logical one."""

    tensor: SSAValue
    layout: Layout


class Writer:
    """Inserts ops before `anchor`, at its location."""

    def __init__(self, anchor: Operation) -> None:
        self.location = anchor.location
        self.builder = Builder(InsertPoint.before(anchor))
        self.builder.operation_insertion_handler.append(self._locate)
        self.index = IndexBuilder.before(anchor)

    def _locate(self, op: Operation) -> None:
        for inner in op.walk():
            if isinstance(inner.location, UnknownLoc):
                inner.location = self.location

    def add(self, op: Operation) -> SSAValue:
        return self.builder.insert(op).results[0]

    def sizes(self, value: SSAValue) -> list[Size]:
        extents = extents_of(value)
        return [n if isinstance(n, int) else materialize(self.builder, n) for n in extents]

    def physical_sizes(self, layout: Layout, sizes: Sequence[Size]) -> list[Size]:
        index = self.index
        return [
            f.size or index.multiply(index.divide_up(sizes[f.dim], f.granule), f.ragged or 1)
            for f in layout.factors
        ]

    def compute(
        self, nest: Nest, layouts: Sequence[Layout], stored: Mapping[SSAValue, Physical]
    ) -> Sequence[SSAValue]:
        """The results of `nest` in `layouts`, read from the tensors that are `stored`."""
        blocked = [(out.indices, layout) for out, layout in zip(nest.outputs, layouts, strict=True)]
        blocked += [
            (r.indices, stored[r.tensor].layout) for r in nest.reads() if r.tensor in stored
        ]
        nest = _split_loops(nest, blocked)
        extents = nest.extents

        def read(expr: Expr) -> Expr | None:
            if not isinstance(expr, Read) or expr.tensor not in stored:
                return None
            physical, layout = stored[expr.tensor]
            return Read(physical, _digits(layout, expr.indices, extents))

        nest = nest.rewrite(read)
        outputs = tuple(
            Output(self.pack(init, layout, stored), _digits(layout, indices, extents), value)
            for (init, indices, value), layout in zip(nest.outputs, layouts, strict=True)
        )
        return replace(nest, outputs=outputs).build(self.builder).results

    def pack(
        self, value: SSAValue, layout: Layout, stored: Mapping[SSAValue, Physical]
    ) -> SSAValue:
        """The physical form of a logical tensor. It is copied only if its layout is another."""
        present = stored.get(value) or Physical(value, Layout.row_major(layout.rank))
        if present.layout == layout:
            return present.tensor
        sizes, element = self.sizes(value), tensor_type(value).element_type
        if isinstance(value.owner, tensor.EmptyOp):
            return empty(self.builder, self.physical_sizes(layout, sizes), element)
        whole = Read(value, loop_indices(range(len(sizes))))
        copy = Nest.elementwise(self.builder, sizes, whole, self.location)
        return self.compute(copy, [layout], stored)[0]

    def unpack(self, physical: Physical, sizes: Sequence[Size]) -> SSAValue:
        if physical.layout.is_row_major:
            return physical.tensor
        indices = _digits(physical.layout, loop_indices(range(len(sizes))), sizes)
        copy = Nest.elementwise(self.builder, sizes, Read(physical.tensor, indices), self.location)
        return copy.build(self.builder).results[0]

    def reshape(self, value: SSAValue, sizes: Sequence[Size], kept: int = 0) -> SSAValue:
        """The same elements in another shape, whose last `kept` dimensions are the operand's."""
        element, shape = tensor_type(value).element_type, shape_of(value)
        if shape == static_shape(sizes) and len(dynamic(sizes[: len(sizes) - kept])) <= 1:
            return value
        if (joined := len(shape) - kept) != 1:
            known = self.index.product(self.sizes(value)[:joined])
            flat = TensorType(element, (*static_shape([known]), *shape[joined:]))
            groups = {"reassociation": _groups(joined, kept)}
            value = self.add(
                tensor.CollapseShapeOp(operands=[value], result_types=[flat], properties=groups)
            )
        type = TensorType(element, static_shape(sizes))
        if (parts := len(sizes) - kept) != 1:
            groups = _groups(parts, kept)
            return self.add(
                tensor.ExpandShapeOp(value, dynamic(sizes), groups, type.get_shape(), type)
            )
        return self.cast(value, type)

    def cast(self, value: SSAValue, type: TensorType) -> SSAValue:
        return value if value.type == type else self.add(tensor.CastOp(value, type))


def _groups(leading: int, kept: int) -> ArrayAttr[ArrayAttr[IntegerAttr]]:
    groups = [range(leading), *([axis] for axis in range(leading, leading + kept))]
    return ArrayAttr(ArrayAttr(IntegerAttr(axis, i64) for axis in group) for group in groups)


def _digits(layout: Layout, indices: Indices, extents: Sequence[Extent]) -> Indices:
    """Where an element is in the physical tensor."""

    def divide(index: Affine, divisor: int) -> tuple[Affine, Affine]:
        rest = Affine(tuple(t for t in index.terms if t[1] % divisor), index.constant % divisor)
        highest = rest.constant
        for loop, step in rest.terms:
            extent = extents[loop] if isinstance(loop, int) else None
            highest += step * (extent - 1) if isinstance(extent, int) and step > 0 else divisor
        if highest < divisor:
            return (index + rest * -1) // divisor, rest
        return index // divisor, index % divisor

    digits = []
    for factor in layout.factors:
        quotient, _ = divide(indices[factor.dim], factor.divisor)
        digits.append(divide(quotient, factor.size)[1] if factor.size else quotient)
    return tuple(digits)


def _split_loops(nest: Nest, accesses: Sequence[tuple[Indices, Layout]]) -> Nest:
    """Cuts each loop as the first tensor that it indexes is cut, if the blocks are all whole.

    The maps are then permutations, which upstream's tiling and vectorisation need.
    """
    cuts: dict[int, list[int]] = {}
    for indices, layout in accesses:
        for dim, index in enumerate(indices):
            divisors = [digit.divisor for digit in layout.digits(dim)]
            if index.loop is not None and (divisors[1:] or index.loop not in nest.reductions):
                cuts.setdefault(index.loop, divisors)
    extents: list[Extent] = []
    reductions, counters = set[int](), list[Affine]()
    for loop, extent in enumerate(nest.extents):
        divisors, first = cuts.get(loop, [1]), len(extents)
        if isinstance(extent, int) and extent % divisors[0] == 0:
            extents += [outer // inner for outer, inner in pairwise([extent, *divisors])]
        else:
            divisors = [1]
            extents.append(extent)
        counters.append(Affine.of_terms(enumerate(divisors, first)))
        if loop in nest.reductions:
            reductions.update(range(first, len(extents)))
    return nest.reindex(counters, extents, frozenset(reductions))
