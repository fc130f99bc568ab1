"""Evaluates the parts of a body that depend only on constants and loop counters."""

from collections.abc import Sequence
from math import prod

import numpy as np
from xdsl.dialects.arith import ConstantOp
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, Operation

from layline.dialects.element_types import has_dtype
from layline.dialects.weights import Weight, constant_of, make_constant
from layline.transforms.compute.expressions import (
    Apply,
    Constant,
    Expr,
    Gather,
    Position,
    Read,
    loops_used,
    walk,
)
from layline.transforms.compute.extents import Extent
from layline.transforms.compute.identities import array_of, compute, constant_from
from layline.transforms.compute.indexing import Affine, loop_indices
from layline.transforms.compute.scalar_regions import index_arithmetic

SMALL = 1 << 16
"""A table of this many elements may be made from less; larger ones must replace as much."""


def is_known(expr: Expr) -> bool:
    """Whether `expr` is known at compile time, provided that its operands are."""
    if isinstance(expr, Read | Gather):
        return isinstance(expr.tensor.owner, ConstantOp) and has_dtype(expr.type)
    return isinstance(expr, Constant | Position | Apply) and has_dtype(expr.type)


def tabulate(root: Expr, extents: Sequence[Extent]) -> np.ndarray | None:
    """`root` at every point, with one axis for each loop; of length 1 if it is not used.

    None unless that is a small table, and computing it reads nothing out of range.
    """
    exprs = walk(root)
    if not all(map(is_known, exprs)):
        return None
    used = loops_used(root)
    sizes = [extent if loop in used else 1 for loop, extent in enumerate(extents)]
    shape = [size for size in sizes if isinstance(size, int)]
    if len(shape) < len(sizes) or not 0 < prod(shape) <= SMALL:
        return None
    counters = np.indices(shape, sparse=True)

    def position(index: Affine) -> np.ndarray:
        if not index.is_linear:
            return np.asarray(tabulate(index_arithmetic(index), extents))
        steps = (counters[loop] * index.coefficient(loop) for loop in index.loops)
        return np.asarray(sum(steps, index.constant))

    values: dict[Expr, np.ndarray] = {}
    for expr in exprs:
        operands = [values[child] for child in expr.children]
        match expr:
            case Constant():
                value = array_of(expr)
            case Position(index):
                value = position(index)
            case Read(tensor, indices):
                value = _look_up(constant_of(tensor), [position(index) for index in indices])
            case Gather(tensor):
                value = _look_up(constant_of(tensor), operands)
            case _:
                assert isinstance(expr, Apply)
                value = compute(expr, operands)
        if value is None:
            return None
        values[expr] = value
    return np.broadcast_to(values[root], shape)


def _look_up(weight: Weight | None, indices: Sequence[np.ndarray]) -> np.ndarray | None:
    if weight is None:
        return None
    if any(i.min() < 0 or i.max() >= size for i, size in zip(indices, weight.shape, strict=True)):
        return None
    return np.asarray(weight.array()[tuple(indices)])


def is_uniform(array: np.ndarray) -> bool:
    """Whether all elements have the same bits."""
    data = array.tobytes()
    return bool(data) and data.startswith(data[array.itemsize :])


def read_of_table(table: np.ndarray, type: Attribute, before: Operation) -> Expr:
    """An expression for a table from `tabulate`. A constant op is made if it varies."""
    if is_uniform(table):
        return constant_from(table.flat[0], type)
    data = np.ascontiguousarray(table.squeeze())
    op = make_constant(Weight.of(data), TensorType(type, data.shape))
    op.location = before.location
    assert before.parent is not None
    before.parent.insert_op_before(op, before)
    return Read(op.result, loop_indices(n for n, size in enumerate(table.shape) if size != 1))


def affine_fit(table: np.ndarray) -> Affine | None:
    """The index, with no negative stride, that a table from `tabulate` lists."""
    origin = int(table.flat[0])
    strides = {
        loop: int(table.take(1, axis=loop).flat[0]) - origin
        for loop, size in enumerate(table.shape)
        if size > 1
    }
    counters = np.indices(table.shape, sparse=True)
    fitted = origin + sum(counters[loop] * stride for loop, stride in strides.items())
    if min(strides.values(), default=0) < 0 or np.any(table != fitted):
        return None
    return Affine.of_terms(strides.items(), origin)
