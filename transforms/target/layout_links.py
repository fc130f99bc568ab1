"""How layouts pass through an op, as its indexing maps dictate."""

from collections.abc import Iterator, Sequence

from xdsl.ir import SSAValue

from layline.dialects.layout import REPLICA, Factor, Layout
from layline.dialects.layout.algebra import Shape
from layline.transforms.compute.expressions import Position
from layline.transforms.compute.formulas import Access, Formula
from layline.transforms.compute.indexing import Affine

Link = tuple[SSAValue, SSAValue, tuple[int | None, ...]]


def links_of(formula: Formula) -> Iterator[Link]:
    """Pairs a result with each tensor whose dimensions all move with some of its own, both ways."""
    store = formula.stores[0]
    own = _loops_by_dim(formula, store)
    for access in formula.accesses[1:]:
        other = _loops_by_dim(formula, access)
        for (a, first), (b, second) in (
            ((store.tensor, own), (access.tensor, other)),
            ((access.tensor, other), (store.tensor, own)),
        ):
            dims = tuple(second.index(n) if n is not None and n in second else None for n in first)
            mapped = [dim for dim in dims if dim is not None]
            if a is not b and len(second) > 1 and sorted(mapped) == list(range(len(second))):
                yield a, b, dims


def _loops_by_dim(formula: Formula, access: Access) -> list[int | None]:
    """The one loop over results, if any, with which each dimension's index moves."""
    loops: list[int | None] = []
    loops_over_results = set(formula.loops) - formula.table_loops
    for index in access.indices:
        direct = isinstance(index, Affine | Position) or access is formula.stores[0]
        moving = formula.loops_of(index).intersection(loops_over_results) if direct else ()
        loops.append(min(moving) if len(moving) == 1 else None)
    return loops


def followed(layout: Layout, dims: Sequence[int | None], shape: Shape) -> Layout:
    """The layout in which a tensor of `shape` is walked in the same order as one in `layout`.

    A dimension that the blocks do not divide is kept whole, where its innermost block was.
    """
    factors: list[Factor] = []
    for factor in layout.factors:
        if factor.dim == REPLICA or (dim := dims[factor.dim]) is None:
            continue
        digits = layout.digits(factor.dim)
        if len(digits) == 1 or (shape[dim] > 0 and shape[dim] % digits[0].divisor == 0):
            factors.append(factor._replace(dim=dim))
        elif factor == digits[-1]:
            factors.append(Factor(dim, place=factor.place))
    return Layout(tuple(factors), space=layout.space).simplified(shape)
