"""The rules that tie a structured op's operands to its loops and its body."""

import math
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import DYNAMIC_INDEX, AffineMapAttr, ArrayAttr, MemRefType, TensorType
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.dialects.linalg.ops import YieldOp
from xdsl.ir import Block, SSAValue
from xdsl.ir.affine import AffineBinaryOpExpr, AffineDimExpr, AffineExpr, AffineMap
from xdsl.ir.affine import AffineBinaryOpKind as Kind
from xdsl.utils.exceptions import VerifyException

from layline.dialects.element_types import scalar_type
from layline.dialects.upstream.definitions import require, shape_of, tensor_types

_MOST_POINTS = 1 << 22  # Beyond this many, a non-linear index is checked at its corners only.


def projection(loop_count: int, loops: Iterable[int]) -> AffineMap:
    return AffineMap(loop_count, 0, tuple(AffineDimExpr(loop) for loop in loops))


@lru_cache(maxsize=1024)
def maps_attr(*maps: AffineMap) -> ArrayAttr[AffineMapAttr]:
    return ArrayAttr(AffineMapAttr(map) for map in maps)


@cache
def iterators_for(output: AffineMap) -> ArrayAttr[IteratorTypeAttr]:
    """Loops that index the output are parallel; the others reduce."""
    kept = output.used_dims()
    return ArrayAttr(
        IteratorTypeAttr.parallel() if loop in kept else IteratorTypeAttr.reduction()
        for loop in range(output.num_dims)
    )


def _index_range(index: AffineExpr, extents: Sequence[int]) -> tuple[int, int]:
    """The least and greatest values of an index over static, non-empty loops."""
    used = sorted(index.used_dims())
    linear = all(
        part.kind in (Kind.Add, Kind.Mul)
        for part in index.dfs()
        if isinstance(part, AffineBinaryOpExpr)
    )
    exhaustive = not linear and math.prod(extents[loop] for loop in used) <= _MOST_POINTS
    axes = [np.arange(extents[loop]) if exhaustive else [0, extents[loop] - 1] for loop in used]
    point: list[Any] = [0] * len(extents)
    for loop, axis in zip(used, np.ix_(*axes), strict=True):
        point[loop] = axis
    with np.errstate(divide="raise"):
        values = np.asarray(index.eval(point, []))
    return int(values.min()), int(values.max())


def _loop_extents(shapes: Sequence[Sequence[int]], maps: Sequence[AffineMap]) -> list[int]:
    extents: dict[int, int] = {}
    for number, (shape, map) in enumerate(zip(shapes, maps, strict=True)):
        for axis, (size, index) in enumerate(zip(shape, map.results, strict=True)):
            if not isinstance(index, AffineDimExpr):
                continue
            known = extents.get(index.position, DYNAMIC_INDEX)
            if known == DYNAMIC_INDEX:
                extents[index.position] = size
            elif size not in (known, DYNAMIC_INDEX):
                raise VerifyException(
                    f"dimension {axis} of operand {number} has size {size}, "
                    f"but loop {index} runs {known} times"
                )
    loops = range(maps[0].num_dims if maps else 0)
    for loop in loops:
        require(loop in extents, f"loop d{loop} has no extent: no map has it alone as a result")
    return [extents[loop] for loop in loops]


@lru_cache(maxsize=4096)
def _verify_shapes(
    shapes: tuple[tuple[int, ...], ...], maps: tuple[AffineMap, ...], loop_count: int
) -> None:
    require(len(maps) == len(shapes), f"has {len(shapes)} operands but {len(maps)} indexing maps")
    for number, (shape, map) in enumerate(zip(shapes, maps, strict=True)):
        require(not map.num_symbols, f"indexing map {number} has symbols")
        require(map.num_dims == loop_count, f"indexing map {number} must have {loop_count} dims")
        require(
            len(map.results) == len(shape),
            f"operand {number} has rank {len(shape)}, but is indexed by {len(map.results)} values",
        )
    extents = _loop_extents(shapes, maps)
    if 0 in extents:
        return
    for number, (shape, map) in enumerate(zip(shapes, maps, strict=True)):
        for axis, (size, index) in enumerate(zip(shape, map.results, strict=True)):
            static = all(extents[loop] != DYNAMIC_INDEX for loop in index.used_dims())
            if static and not isinstance(index, AffineDimExpr):
                low, high = _index_range(index, extents)
                require(
                    low >= 0 and (size == DYNAMIC_INDEX or high < size),
                    f"indices {low} to {high} fall outside dimension {axis} of operand {number}",
                )


def _listed(types: Iterable[object]) -> str:
    return f"({', '.join(map(str, types))})"


def verify_block(block: Block, arguments: Sequence[SSAValue], yielded: Sequence[SSAValue]) -> None:
    """Checks that a body takes elements of `arguments` and yields elements of `yielded`."""
    last = block.last_op
    for verb, found, values in (
        ("take", block.arg_types, arguments),
        ("yield", last.operand_types if last else (), yielded),
    ):
        expected = tuple(scalar_type(value.type) for value in values)
        if tuple(found) != expected:
            raise VerifyException(f"body must {verb} {_listed(expected)}, not {_listed(found)}")


def verify_results(results: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
    found, expected = [result.type for result in results], tensor_types(outputs)
    if found != expected:
        raise VerifyException(
            f"results must have the types of outs, {_listed(expected)}, not {_listed(found)}"
        )


def verify_loops(operands: Sequence[SSAValue], maps: Sequence[AffineMap], loop_count: int) -> None:
    kinds = {type(operand.type) for operand in operands}
    require(not {TensorType, MemRefType} <= kinds, "mixes tensors and memrefs")
    _verify_shapes(tuple(shape_of(operand) for operand in operands), tuple(maps), loop_count)


def verify_structured(op: LinalgStructuredOperation) -> None:
    """Unlike xDSL, checks results and yields, partly dynamic shapes, and allows empty loops."""
    maps = [map.data for map in op.get_indexing_maps()]
    operands, outputs = tuple(op.operands), cast(Sequence[SSAValue], op.outputs)
    verify_loops(operands, maps, len(op.get_iterator_types()))
    verify_results(op.results, outputs)
    require(isinstance(op.body.block.last_op, YieldOp), "body must end with linalg.yield")
    verify_block(op.body.block, operands, outputs)
