"""Composes generics that compute nothing into the generics that read them."""

from typing import NamedTuple

from xdsl.dialects.builtin import AnyFloat
from xdsl.ir import SSAValue

from layline.dialects.tensor_types import tensor_type
from layline.dialects.weights import constant_of
from layline.transforms.compute.expressions import (
    Apply,
    Captured,
    Constant,
    Expr,
    Gather,
    Position,
    Read,
    reindex,
)
from layline.transforms.compute.indexing import Indices, loop_indices, plain_loops
from layline.transforms.compute.nests import Nest
from layline.transforms.simplify_shapes.accesses import legal_indices, without_idle_divisions
from layline.transforms.simplify_shapes.inference import Shapes
from layline.transforms.simplify_shapes.polynomials import Shape


class Transposition(NamedTuple):
    """Dimension `n` of `source` is dimension `axes[n]` of the view."""

    source: SSAValue
    axes: tuple[int, ...]


def is_uniform(expr: Expr) -> bool:
    return isinstance(expr, Constant | Captured)


def _is_free(expr: Expr) -> bool:
    """Whether the expression costs no more than reading its value from memory."""
    if isinstance(expr, Apply) and expr.name == "arith.index_cast":
        return isinstance(expr.operands[0], Position | Constant)
    return isinstance(expr, Read | Position) or is_uniform(expr)


def splat_of(value: SSAValue) -> Constant | None:
    weight = constant_of(value)
    if weight is None or weight.splat is None:
        return None
    type, number = tensor_type(value).element_type, weight.splat.item()
    if isinstance(type, AnyFloat):
        return Constant(float(number), type)
    return Constant(int(number), type) if weight.dtype.kind in "bi" else None


class Views:
    """The tensors whose elements are known as expressions of their own indices."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self._elements: dict[SSAValue, Expr | None] = {}

    def element(self, value: SSAValue) -> Expr | None:
        if value not in self._elements:
            self._elements[value] = splat_of(value)
        return self._elements[value]

    def record(self, value: SSAValue, element: Expr) -> None:
        self._elements[value] = element

    @staticmethod
    def element_of(nest: Nest) -> Expr | None:
        """If the nest is a view, its element, with loop `n` standing for dimension `n`."""
        if len(nest.outputs) != 1 or nest.checks or not _is_free(nest.outputs[0].value):
            return None
        if not nest.is_elementwise:
            return None
        (output,) = nest.outputs
        return reindex([output.value], nest.at(loop_indices(range(len(output.indices)))))[0]

    def transposition(self, value: SSAValue) -> Transposition | None:
        return self.as_transposition(self.element(value), len(self._shapes.of(value)))

    @staticmethod
    def as_transposition(element: Expr | None, rank: int) -> Transposition | None:
        if not isinstance(element, Read):
            return None
        axes = plain_loops(element.indices)
        return (
            Transposition(element.tensor, axes) if axes is not None and len(axes) == rank else None
        )

    def compose(self, nest: Nest, loops: Shape) -> Nest:
        """The nest, reading through every view."""

        def rule(expr: Expr) -> Expr | None:
            if isinstance(expr, Read):
                return self._composed(expr, loops)
            if isinstance(expr, Gather) and (view := self.transposition(expr.tensor)):
                return Gather(
                    view.source, tuple(expr.indices[axis] for axis in view.axes), expr.location
                )
            return None

        return nest.rewrite(rule)

    def _composed(self, read: Read, loops: Shape) -> Expr | None:
        element = self.element(read.tensor)
        if element is None and all(index.is_linear for index in read.indices):
            return None
        if element is not None:
            element = reindex([element], self._plain(read.indices, loops))[0]
            if not isinstance(element, Read):
                return element
        for candidate in (element, read):
            if (
                candidate
                and (legal := self.tidied(candidate.tensor, candidate.indices, loops)) is not None
            ):
                return Read(candidate.tensor, legal)
        return None

    def _plain(self, indices: Indices, loops: Shape) -> Indices:
        return tuple(without_idle_divisions(self._shapes.algebra, i, loops) for i in indices)

    def tidied(self, tensor: SSAValue, indices: Indices, loops: Shape) -> Indices | None:
        """The simplest legal form of an access, or None if it has none."""
        plain = self._plain(indices, loops)
        return legal_indices(self._shapes.algebra, plain, loops, self._shapes.of(tensor))
