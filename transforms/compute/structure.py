"""What a nest computes and how it reads its inputs, as the passes ask in matching it."""

from collections.abc import Collection, Sequence

from xdsl.dialects import tensor
from xdsl.ir import SSAValue

from layline.dialects.tensor_types import shape_of
from layline.transforms.compute.casts import FLOAT_CASTS, WIDENINGS, rounds_beyond
from layline.transforms.compute.expressions import (
    Accumulator,
    Apply,
    Captured,
    Constant,
    Expr,
    Read,
    reindex,
    walk,
)
from layline.transforms.compute.extents import Extent, groups_of
from layline.transforms.compute.indexing import (
    Affine,
    Indices,
    loops_in,
    tells_loops_apart,
    without_wrap,
)
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.scalar_regions import Check


def is_view(nest: Nest) -> bool:
    """A fill, broadcast or copy: it computes nothing."""
    return (
        nest.is_elementwise
        and not nest.checks
        and isinstance(nest.outputs[0].value, Read | Constant | Captured)
    )


def only_widens(nest: Nest) -> bool:
    """An elementwise cast to a wider type, which a contraction can do as it loads."""
    value = nest.outputs[0].value
    while isinstance(value, Apply) and value.name in WIDENINGS:
        value = value.operands[0]
    cast = value is not nest.outputs[0].value
    return cast and isinstance(value, Read) and nest.is_elementwise and not nest.checks


def spans(extent: Extent, size: int) -> bool:
    """Whether a loop that indexes a dimension reaches its end. Only static ones can stop short."""
    return extent == size or size < 0 or not isinstance(extent, int)


def can_be_sliced(nest: Nest) -> bool:
    """Part of a static loop over a dynamic dimension could not be told from the whole."""
    return not any(
        size < 0 and index.loop is not None and isinstance(nest.extents[index.loop], int)
        for read in nest.reads()
        for index, size in zip(read.indices, shape_of(read.tensor), strict=True)
    )


def whole_loops(read: Read, extents: Sequence[Extent]) -> frozenset[int] | None:
    """The loops that index `read`, if each runs over one whole dimension and none is left out."""
    loops: set[int] = set()
    for index, size in zip(read.indices, shape_of(read.tensor), strict=True):
        if size == 1:
            continue
        loop = index.loop
        if loop is None or loop in loops or not spans(extents[loop], size):
            return None
        loops.add(loop)
    return frozenset(loops)


def long_loops(extents: Sequence[Extent]) -> frozenset[int]:
    return frozenset(loop for loop, extent in enumerate(extents) if extent != 1)


def is_permutation(read: Read, extents: Sequence[Extent]) -> bool:
    """Whether the loops read every element exactly once."""
    return whole_loops(read, extents) == long_loops(extents)


def is_injective(read: Read, extents: Sequence[Extent]) -> bool:
    """Whether no element is read twice."""
    telling = (index for index in read.indices if tells_loops_apart(index, extents))
    return long_loops(extents) <= loops_in(telling)


def never_empty(extents: Sequence[Extent], loops: Collection[int]) -> bool:
    return all(isinstance(size := extents[loop], int) and size > 0 for loop in loops)


def accumulated(nest: Nest, combiner: str, output: int = 0) -> Expr | None:
    """`term`, if the output is updated by `combiner(output, term)` over the reduction loops."""
    value = nest.outputs[output].value
    if not (nest.reductions and isinstance(value, Apply) and nest.covers(output)):
        return None
    total, operands = Accumulator(output, value.type), value.operands
    if value.name == combiner and total in operands:
        term = operands[1] if operands[0] is total else operands[0]
    elif (value.name, combiner) == ("math.fma", "arith.addf") and operands[2] is total:
        term = Apply("arith.mulf", operands[:2], value.type)
    else:
        return None
    return None if any(isinstance(expr, Accumulator) for expr in walk(term)) else term


def multiplied(nest: Nest) -> tuple[Expr, Expr] | None:
    """The two factors, if the nest sums their product."""
    if len(nest.outputs) != 1:
        return None
    term = accumulated(nest, "arith.addf") or accumulated(nest, "arith.addi")
    while isinstance(term, Apply) and term.name in (*FLOAT_CASTS, "arith.extsi", "arith.extui"):
        if rounds_beyond(term, [nest.outputs[0].value.type]):
            return None
        term = term.operands[0]
    match term:
        case Apply("arith.mulf" | "arith.muli", (left, right)):
            return left, right
    return None


def inlined(nest: Nest, indices: Indices) -> tuple[Expr, tuple[Check, ...]]:
    """An elementwise nest's result at `indices`, and the checks made in computing it."""
    loops = nest.at(indices)
    if any(index.loop != loop for loop, index in loops.items()):
        nest = nest.with_roots(reindex(nest.roots, loops))
    return nest.outputs[0].value, nest.checks


def without_unit_dimensions(read: Read) -> Read:
    """The same element before an `expand_shape` that only adds dimensions of size 1."""
    op, shape = read.tensor.owner, shape_of(read.tensor)
    if not isinstance(op, tensor.ExpandShapeOp):
        return read
    groups = [[axis for axis in group if shape[axis] != 1] for group in groups_of(op)]
    if any(len(group) > 1 for group in groups):
        return read
    return Read(op.src, tuple(read.indices[group[0]] if group else Affine() for group in groups))


def without_wraps(tensor: SSAValue, indices: Indices, extents: Sequence[Extent]) -> Indices:
    """Over a dynamic dimension a wrap stays, since a plain counter would claim to span it."""
    return tuple(
        without_wrap(index, extents.__getitem__) if size >= 0 else index
        for index, size in zip(indices, shape_of(tensor), strict=True)
    )
