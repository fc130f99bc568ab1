"""Winograd's minimal filtering for 3x3 convolutions (Lavin and Gray, arXiv 1509.09308).

A tile of m x m outputs takes (m + 2)^2 products for each pair of channels instead of 9 m^2.
The input tiles are transformed, multiplied by the transformed filter in one batched contraction,
and transformed back. Each of the three steps becomes an `nn.fused` group.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xdsl.builder import Builder
from xdsl.dialects import arith
from xdsl.dialects.builtin import TensorType, f32
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint

from layline.dialects import nn
from layline.dialects.tensor_types import shape_of
from layline.dialects.weights import Weight, constant_of, make_constant
from layline.transforms.compute.decomposition import LoopSpace
from layline.transforms.compute.expressions import (
    Apply,
    Constant,
    Expr,
    Read,
    apply,
    reindex,
    rewrite,
)
from layline.transforms.compute.extents import Extent, empty, extents_of
from layline.transforms.compute.formulas import Checked, Fold, Formula, Length, Table
from layline.transforms.compute.indexing import Affine, loop_indices, plain_loops
from layline.transforms.compute.nests import Nest, Output

TAPS = 3
POINTS = {2: (0, 1, -1), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}
"""For each tile size, where polynomials are evaluated. Points near the unit circle round least."""


def matrices(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`(A, G, B)` such that `A @ ((G @ filter) * (B @ inputs))` is `tile` outputs of one row."""

    def evaluation(terms: int) -> np.ndarray:
        at_infinity = np.eye(terms)[-1]
        return np.vstack([np.vander(POINTS[tile], terms, increasing=True), at_infinity])

    interpolation = np.linalg.inv(evaluation(tile + TAPS - 1)).T.round(12)
    # Scaling each row to end in 1 moves its awkward fractions into the filter.
    scales = np.array([row[np.nonzero(row)[0][-1]] for row in interpolation])[:, None]
    return evaluation(tile).T, evaluation(TAPS) * scales, (interpolation / scales).round(9)


class Window(NamedTuple):
    position: int
    tap: int
    """The loops whose sum indexes one dimension of the image."""


@dataclass(frozen=True)
class Convolution:
    """An f32 convolution by a constant 3x3 filter, with strides and dilations of 1."""

    formula: Formula
    image: Read
    filter: Read
    windows: tuple[Window, ...]
    channel: int
    feature: int

    @staticmethod
    def of(formula: Formula) -> Convolution | None:
        stored = [index for index in formula.stores[0].indices if isinstance(index, Affine)]
        if (
            len(formula.folds) != 1
            or len(formula.stores) != 1
            or sorted(plain_loops(stored) or ()) != sorted(formula.loops)
            or [(n,) for n in extents_of(formula.stores[0].tensor)]
            != [formula.extents.get(index.loop or 0) for index in stored]
            or any(isinstance(expr, Checked | Length | Table) for expr in formula.expressions)
        ):
            return None
        match formula.folds[0].combiner():
            case ("arith.addf", Apply("arith.mulf", (Read() as a, Read() as b))) if a.type == f32:
                return Convolution._with(formula, a, b) or Convolution._with(formula, b, a)
        return None

    @staticmethod
    def _with(formula: Formula, image: Read, filter: Read) -> Convolution | None:
        summed, weight_loops = set(formula.folds[0].loops), plain_loops(filter.indices) or ()
        windows = tuple(
            Window(min(index.loops - summed), min(index.loops & summed))
            for index in image.indices
            if len(index.loops & summed) == len(index.loops - summed) == 1
            and [coefficient for _, coefficient in index.terms] == [1, 1]
            and index.is_linear
            and not index.constant
        )
        rest = plain_loops(index for index in image.indices if len(index.loops) != 2) or ()
        channels, features = summed.intersection(rest), set(weight_loops) - summed
        sizes = [formula.static_extent(loop) for loop in weight_loops]
        expected = {*rest, *features, *(loop for window in windows for loop in window)}
        if (
            (len(windows), len(channels), len(features), len(weight_loops)) != (2, 1, 1, 4)
            or len(rest) + 2 != len(image.indices)
            or len(expected) != len(rest) + 5
            or expected != {*formula.loops, *summed}
            or tuple(sizes) != shape_of(filter.tensor)
            or constant_of(filter.tensor) is None
            or any(formula.static_extent(window.tap) != TAPS for window in windows)
            or not all(formula.static_extent(window.position) for window in windows)
        ):
            return None
        return Convolution(formula, image, filter, windows, min(channels), min(features))

    @property
    def batch(self) -> list[int]:
        own = {self.feature, *(window.position for window in self.windows)}
        return [loop for loop in self.formula.loops if loop not in own]

    def tiles(self, tile: int) -> list[int]:
        sizes = (self.formula.static_extent(window.position) or 0 for window in self.windows)
        return [-(-size // tile) for size in sizes]


def rewrite_convolution(
    op: Operation, convolution: Convolution, tile: int, builder: Builder
) -> SSAValue:
    """Inserts the ops that compute `op`'s result in tiles of `tile` by `tile` outputs."""
    return _Rewrite(op, convolution, tile, builder).result()


class _Rewrite:
    def __init__(
        self, op: Operation, convolution: Convolution, tile: int, builder: Builder
    ) -> None:
        self.op, self.conv, self.tile, self.builder = op, convolution, tile, builder
        formula = convolution.formula
        self.extents: list[Extent] = [formula.extents[n][0] for n in range(len(formula.extents))]
        side = tile + TAPS - 1
        # Each of these is a pair of loops: one for the height and one for the width.
        self.tiles = self._loops(convolution.tiles(tile))
        self.inputs, self.points = self._loops([side] * 2), self._loops([side] * 2)
        self.outputs = self._loops([tile] * 2)
        self.outer = [*convolution.batch, *self.tiles]
        self.A, self.G, self.B = matrices(tile)

    def _loops(self, extents: Sequence[Extent]) -> list[int]:
        self.extents += extents
        return list(range(len(self.extents) - len(extents), len(self.extents)))

    def result(self) -> SSAValue:
        conv = self.conv
        spread = self._group(self._transform_input)
        filter = Read(self._filter(), loop_indices([*self.points, conv.channel, conv.feature]))
        term, kept = apply("arith.mulf", spread, filter), [*self.outer, *self.points, conv.feature]
        products = self._group(
            lambda space: space.reduce("arith.addf", 0.0, term, kept, [conv.channel])
        )
        sizes = [self.extents[window.position] for window in conv.windows]
        (store,) = conv.formula.stores
        if sizes == [count * self.tile for count in conv.tiles(self.tile)]:
            return self._group(lambda space: self._transform_output(space, products, True)).tensor
        # The last tiles hang over the edge, so the epilogue takes its part in a pass of its own.
        whole = self._group(lambda space: self._transform_output(space, products, False))
        order = [index.loop or 0 for index in store.indices if isinstance(index, Affine)]
        value = self._epilogue(Read(whole.tensor, loop_indices(order)))
        return LoopSpace(self.builder, self.extents, self.op.location).store(value, order).tensor

    def _group(self, build: Callable[[LoopSpace], Read]) -> Read:
        block = Block()
        read = build(LoopSpace(Builder(InsertPoint.at_end(block)), self.extents, self.op.location))
        ops = [block.detach_op(op) for op in list(block.ops)]
        sizes = [op for op in ops if not isinstance(op.results[0].type, TensorType)]
        self.builder.insert(sizes)
        group = nn.FusedOp([op for op in ops if op not in sizes], [read.tensor])
        group.location = self.op.location
        return Read(self.builder.insert(group).results[0], read.indices)

    def _mixed(
        self,
        space: LoopSpace,
        matrix: np.ndarray,
        value: Read,
        old: Sequence[int],
        new: Sequence[int],
        channel: int,
    ) -> Read:
        """Multiplies by `matrix` along the height, then the width: loops `old` become `new`."""
        table = _constant(space.builder, Weight.of(matrix.astype(np.float32)), self.op)
        for axis, pair in enumerate([(new[0], old[1]), new]):
            term = apply("arith.mulf", Read(table, loop_indices([new[axis], old[axis]])), value)
            value = space.reduce(
                "arith.addf", 0.0, term, [*self.outer, *pair, channel], [old[axis]]
            )
        return value

    def _transform_input(self, space: LoopSpace) -> Read:
        conv, indices = self.conv, list(self.conv.image.indices)
        for window, tile, row in zip(conv.windows, self.tiles, self.inputs, strict=True):
            axis = next(
                n for n, index in enumerate(conv.image.indices) if window.tap in index.loops
            )
            indices[axis] = Affine.of_loop(tile) * self.tile + Affine.of_loop(row)
            size, position = self.extents[tile], self.extents[window.position]
            if isinstance(size, int) and isinstance(position, int) and size * self.tile != position:
                indices[axis] %= position + TAPS - 1  # What wraps round reaches no real output.
        image = Read(conv.image.tensor, tuple(indices))
        return self._mixed(space, self.B, image, self.inputs, self.points, conv.channel)

    def _transform_output(self, space: LoopSpace, products: Read, with_epilogue: bool) -> Read:
        conv, (store,) = self.conv, self.conv.formula.stores
        value = self._mixed(space, self.A, products, self.points, self.outputs, conv.feature)
        tiled = {loop: Affine.of_loop(loop) for loop in range(len(self.extents))}
        extents = list(self.extents)
        for window, tile, row, count in zip(
            conv.windows, self.tiles, self.outputs, conv.tiles(self.tile), strict=True
        ):
            tiled[window.position] = Affine.of_loop(tile) * self.tile + Affine.of_loop(row)
            extents[window.position] = count * self.tile
        if with_epilogue:
            (value,) = reindex([self._epilogue(value)], tiled)
        order = [index.loop or 0 for index in store.indices if isinstance(index, Affine)]
        init = empty(space.builder, [extents[loop] for loop in order], value.type)
        output = Output(init, tuple(tiled[loop] for loop in order), value)
        loops = [*self.outer, *self.outputs, conv.feature]
        nest = Nest((), frozenset(), (output,), (), self.op.location).reindex(
            {loop: Affine.of_loop(place) for place, loop in enumerate(loops)},
            [self.extents[loop] for loop in loops],
        )
        return Read(nest.build(space.builder).results[0], loop_indices(order))

    def _epilogue(self, total: Expr) -> Expr:
        def substitute(expr: Expr) -> Expr | None:
            if not isinstance(expr, Fold):
                return None
            (init,) = expr.inits
            return total if init is Constant(0.0, f32) else apply("arith.addf", total, init)

        return rewrite([self.conv.formula.stores[0].value], substitute)[0]

    def _filter(self) -> SSAValue:
        conv, G = self.conv, self.G
        weight, loops = constant_of(conv.filter.tensor), plain_loops(conv.filter.indices)
        assert weight is not None and loops is not None
        wanted = [*(window.tap for window in conv.windows), conv.channel, conv.feature]
        axes = [loops.index(loop) for loop in wanted]
        shape = (len(G), len(G), *(weight.shape[axis] for axis in axes[2:]))
        both = np.kron(G, G).astype(np.float32)

        def transform() -> np.ndarray:
            return both @ weight.array().transpose(axes).reshape(TAPS * TAPS, -1)

        return _constant(self.builder, Weight.lazy(shape, np.float32, transform), self.op)


def _constant(builder: Builder, weight: Weight, origin: Operation) -> SSAValue:
    op: arith.ConstantOp = make_constant(weight, TensorType(f32, weight.shape))
    op.location = origin.location
    return builder.insert(op).result
