"""Makes up reproducible inputs that a model can accept."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod, sqrt

import numpy as np
from xdsl.dialects.builtin import ShapedType
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from layline.dialects.diagnostics import error_at
from layline.ragged.signature import made_up_sizes
from layline.targets.common.signature import Parameter
from layline.targets.common.stored import logical_signature

DEFAULT_SIZE = 4
"""The size of a dynamic dimension that nobody has chosen."""

_MAX_ELEMENTS = 2**31

_POSITIVE_OPERAND = {
    **dict.fromkeys(("math.sqrt", "math.rsqrt", "math.log", "math.log2", "math.log10"), 0),
    **dict.fromkeys(("arith.divsi", "arith.divui", "arith.remsi", "arith.remui"), 1),
    **dict.fromkeys(("arith.floordivsi", "arith.ceildivsi", "arith.ceildivui"), 1),
}
_HIDES_RANGE = {
    *("arith.cmpf", "arith.cmpi", "arith.mulf", "arith.sitofp", "arith.uitofp", "arith.fptosi"),
    *("math.absf", "math.exp", "math.fpowi", "math.powf", "tensor.dim"),
}


@dataclass
class _Needs:
    positive: bool = False
    limit: int | None = None
    """The smallest dimension that the argument's values index."""


def _needs_of(function: FuncOp, shapes: Sequence[Sequence[int]]) -> list[_Needs]:
    """Follows each argument's values to the gathers, roots and divisions that restrict them."""
    arguments = function.body.blocks[0].args
    needs = [_Needs() for _ in arguments]
    origins: dict[SSAValue, frozenset[int]] = {a: frozenset([a.index]) for a in arguments}
    for op in function.body.walk():
        sources = [origins.get(operand, frozenset[int]()) for operand in op.operands]
        if op.name in _POSITIVE_OPERAND:
            for number in sources[_POSITIVE_OPERAND[op.name]]:
                needs[number].positive = True
        if op.name == "tensor.extract" and isinstance(table := op.operands[0].type, ShapedType):
            given = op.operands[0] in arguments
            sizes = shapes[arguments.index(op.operands[0])] if given else table.get_shape()
            for size, numbers in zip(sizes, sources[1:], strict=True):
                for need in (needs[number] for number in numbers):
                    need.limit = min(size if size > 0 else 1, need.limit or 2**31)
            sources = sources[:1]
        parent = op.parent_op()
        if op.name == "linalg.yield" and parent is not None:
            origins.update(zip(parent.results, sources, strict=False))
        elif op.name.startswith("linalg.") and op.regions:
            origins.update(zip(op.regions[0].block.args, sources, strict=False))
        elif op.name not in _HIDES_RANGE:
            origins.update(dict.fromkeys(op.results, frozenset[int]().union(*sources)))
    return needs


def _floats(
    rng: np.random.Generator, shape: Sequence[int], need: _Needs, first: bool
) -> np.ndarray:
    if need.positive:
        return np.asarray(rng.uniform(0.5, 1.5, shape))
    # Later arguments tend to be weights, which must shrink for a deep model to stay finite.
    scale = 1 if first else 1 / sqrt(prod(shape[1:]) or 1)
    values = np.asarray(rng.standard_normal(shape, np.float32))
    values *= scale
    return values


def _integers(rng: np.random.Generator, shape: Sequence[int], need: _Needs, cap: int) -> np.ndarray:
    low = int(need.positive)
    values = rng.integers(low, max(low + 1, min(need.limit or 2 + 6 * low, cap)), shape)
    if need.limit is None and values.ndim and cap > 1:
        values[..., :1] = 1  # It may be a mask, which should leave something in each row.
    return values


def _shape_of(parameter: Parameter, chosen: Sequence[int] | None) -> tuple[int, ...]:
    return tuple(chosen or (DEFAULT_SIZE if size < 0 else size for size in parameter.shape))


def candidate_inputs(
    function: FuncOp,
    shapes: Mapping[int, Sequence[int]] | None = None,
    wanted: Sequence[int] | None = None,
    seed: int = 0,
) -> Iterator[list[np.ndarray]]:
    """Values for the `wanted` arguments (by default all), each set more cautious than the last.

    The first set serves unless the model computes on its indices before it uses them.
    """
    parameters = logical_signature(function).parameters
    consistent, lengths = made_up_sizes(function, shapes or {}, DEFAULT_SIZE, seed)
    shapes = {**(shapes or {}), **consistent}
    sizes = [_shape_of(p, shapes.get(number)) for number, p in enumerate(parameters)]
    needs = _needs_of(function, sizes)
    numbers = range(len(parameters)) if wanted is None else wanted
    has_integers = any(parameters[number].dtype.kind in "iu" for number in numbers)

    def draw(cap: int) -> list[np.ndarray]:
        rng = np.random.default_rng(seed)
        arrays: list[np.ndarray] = []
        for number in numbers:
            dtype = parameters[number].dtype
            if number in lengths:
                values = lengths[number]
            elif dtype.kind in "biu":
                fitting = min(cap, 2 if dtype.kind == "b" else np.iinfo(dtype).max)
                values = _integers(rng, sizes[number], needs[number], fitting)
            else:
                values = _floats(rng, sizes[number], needs[number], number == 0)
            arrays.append(values.astype(dtype, copy=False))
        return arrays

    if (count := sum(prod(sizes[number]) for number in numbers)) > _MAX_ELEMENTS:
        raise error_at(function, f"{count} elements are too many to make up as inputs")
    return map(draw, (2**31, 2, 1) if has_integers else (2,))
