"""Simplifies the index arithmetic in a generic's body with what is known of sizes."""

from dataclasses import replace

from xdsl.dialects.builtin import IndexType, IntegerType, i1

from layline.transforms.compute.expressions import (
    INDEX,
    Apply,
    Captured,
    Constant,
    Expr,
    Gather,
    Position,
    Read,
)
from layline.transforms.compute.indexing import Affine
from layline.transforms.compute.nests import Nest
from layline.transforms.simplify_shapes.accesses import legal_indices
from layline.transforms.simplify_shapes.inference import Shapes
from layline.transforms.simplify_shapes.polynomials import Shape, Size, terms_of
from layline.transforms.simplify_shapes.scalars import (
    Meaning,
    affine_size,
    as_size,
    is_size_type,
    meaning_of,
)


def simplify_body(nest: Nest, loops: Shape, shapes: Shapes) -> Nest:
    """Folds what the ranges of the loops decide, and turns gathers into reads where it can."""
    nest = nest.rewrite(_Simplifier(loops, shapes).simplify)
    holds = Constant(1, i1)
    return replace(nest, checks=tuple(c for c in nest.checks if c.condition is not holds))


class _Simplifier:
    def __init__(self, loops: Shape, shapes: Shapes) -> None:
        self._loops = loops
        self._shapes = shapes
        self._algebra = shapes.algebra
        self._counters = [self._algebra.loop_index(n, size) for n, size in enumerate(loops)]
        self._meanings: dict[Expr, Meaning] = {}

    def simplify(self, expr: Expr) -> Expr:
        if isinstance(expr, Gather):
            expr = self._as_read(expr) or expr
        elif isinstance(expr, Apply) and expr.name == "arith.select":
            condition, chosen, other = expr.operands
            if isinstance(condition, Constant):
                return chosen if condition.value else other
        if not isinstance(expr.type, IntegerType | IndexType):
            return expr
        meaning = self._meaning(expr)
        if meaning is None and is_size_type(expr.type):
            meaning = self._algebra.unknown(None, 0)
        if isinstance(meaning, int):
            expr = Constant(int(meaning), expr.type)
        elif (index := self._as_affine(as_size(meaning))) is not None and index.loop is not None:
            position = Position(index)
            expr = (
                position
                if expr.type == INDEX
                else Apply("arith.index_cast", (position,), expr.type)
            )
        self._meanings.setdefault(expr, meaning)
        return expr

    def _meaning(self, expr: Expr) -> Meaning:
        match expr:
            case Constant(value):
                return bool(value) if expr.type == i1 else int(value)
            case Captured(value):
                return self._shapes.meaning(value)
            case Position(index):
                return affine_size(self._algebra, index.to_expr(), self._counters)
            case Apply():
                operands = [self._meanings.get(operand) for operand in expr.operands]
                return meaning_of(self._algebra, expr, operands)
        return None

    def _as_affine(self, size: Size | None) -> Affine | None:
        if size is None:
            return None
        index = Affine()
        for monomial, coefficient in terms_of(size):
            match monomial:
                case ():
                    index += coefficient
                case (atom,) if atom.kind == "loop" and atom.axis is not None:
                    index += Affine.of_loop(atom.axis) * coefficient
                case _:
                    return None
        return index

    def _as_read(self, gather: Gather) -> Read | None:
        """Reads are not checked when they run, so every index must be proved in range."""
        algebra = self._algebra
        indices: list[Affine] = []
        for expr, extent in zip(gather.indices, self._shapes.of(gather.tensor), strict=True):
            size = as_size(self._meanings.get(expr))
            if size is None or (index := self._as_affine(size)) is None:
                return None
            if not (algebra.nonnegative(size) and algebra.nonnegative(extent - 1 - size)):
                return None
            indices.append(index)
        legal = legal_indices(algebra, indices, self._loops, self._shapes.of(gather.tensor))
        return None if legal is None else Read(gather.tensor, legal)
