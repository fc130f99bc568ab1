"""Reductions that NumPy can do in one call: sums of products, and the usual combiners."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from layline.transforms.evaluator.numbers import signed, unsigned, widen, wrap

Axes = tuple[int, ...]
_Reducer = Callable[[np.ndarray, Axes], np.ndarray]


def _reducer(ufunc: np.ufunc, view: Callable[[np.ndarray], np.ndarray]) -> _Reducer:
    def reduce(x: np.ndarray, axes: Axes) -> np.ndarray:
        viewed = view(x)
        result = ufunc.reduce(viewed, axis=axes, keepdims=True, dtype=viewed.dtype)
        return result if view is widen else wrap(result, x.dtype)

    return reduce


def _sum(x: np.ndarray, axes: Axes) -> np.ndarray:
    """In f64, because NumPy keeps one running sum along any axis but the last."""
    wide = widen(x)
    return wide.sum(axes, np.float64, keepdims=True).astype(wide.dtype)


def _extremum(ufunc: np.ufunc, preferred_zero: float) -> _Reducer:
    def reduce(x: np.ndarray, axes: Axes) -> np.ndarray:
        result = _reducer(ufunc, widen)(x, axes)
        if result.all():
            return result
        zero = np.array(preferred_zero, x.dtype)
        has_it = np.any(unsigned(x) == unsigned(zero), axis=axes, keepdims=True)
        return np.where((result == 0) & has_it, widen(zero), result)

    return reduce


REDUCERS: dict[str, _Reducer] = {
    "arith.addf": _sum,
    "arith.addi": _reducer(np.add, signed),
    "arith.andi": _reducer(np.bitwise_and, signed),
    "arith.maximumf": _extremum(np.maximum, 0.0),
    "arith.maxnumf": _extremum(np.fmax, 0.0),
    "arith.maxsi": _reducer(np.maximum, signed),
    "arith.maxui": _reducer(np.maximum, unsigned),
    "arith.minimumf": _extremum(np.minimum, -0.0),
    "arith.minnumf": _extremum(np.fmin, -0.0),
    "arith.minsi": _reducer(np.minimum, signed),
    "arith.minui": _reducer(np.minimum, unsigned),
    "arith.mulf": _reducer(np.multiply, widen),
    "arith.muli": _reducer(np.multiply, signed),
    "arith.ori": _reducer(np.bitwise_or, signed),
    "arith.xori": _reducer(np.bitwise_xor, signed),
}
"""Each reduces over axes, keeping them. Narrow floats come back as f32."""


@dataclass(frozen=True)
class Accumulation:
    """A body's result of the form `combiner(accumulator, term)`."""

    combiner: Operation
    term: SSAValue

    def product(self) -> Operation | None:
        """The multiplication, if this is a sum of products that nothing else uses."""
        owner = self.term.owner
        if (
            isinstance(owner, Operation)
            and owner.parent is self.combiner.parent
            and self.term.has_one_use()
            and (self.combiner.name, owner.name)
            in (("arith.addf", "arith.mulf"), ("arith.addi", "arith.muli"))
        ):
            return owner
        return None


def match_accumulation(
    body: Block, accumulator: SSAValue, yielded: SSAValue
) -> Accumulation | None:
    """Matches only if no other part of the body sees the running value."""
    combiner = yielded.owner
    if not (
        isinstance(combiner, Operation)
        and combiner.parent is body
        and combiner.name in REDUCERS
        and accumulator in combiner.operands
        and accumulator.has_one_use()
        and yielded.has_one_use()
    ):
        return None
    lhs, rhs = combiner.operands
    return Accumulation(combiner, rhs if lhs is accumulator else lhs)


def contract(a: np.ndarray, b: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """`(a * b).sum(axes, keepdims=True)` as one matrix product. Both must span all of `axes`."""
    if a.dtype.kind == "b":
        return wrap(contract(signed(a), signed(b), axes), a.dtype)
    kept = [axis for axis in range(a.ndim) if axis not in axes]
    batch = [axis for axis in kept if a.shape[axis] == b.shape[axis]]
    rows = [axis for axis in kept if a.shape[axis] > b.shape[axis]]
    columns = [axis for axis in kept if a.shape[axis] < b.shape[axis]]

    def matrices(x: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
        order = [axis for group in groups for axis in group]
        order += [axis for axis in range(x.ndim) if axis not in order]
        sizes = [prod(x.shape[axis] for axis in group) for group in groups]
        return widen(x).transpose(order).reshape(sizes)

    product = matrices(a, batch, rows, axes) @ matrices(b, batch, axes, columns)
    order = [*batch, *rows, *columns, *axes]
    sizes = [1 if axis in axes else max(a.shape[axis], b.shape[axis]) for axis in order]
    return product.reshape(sizes).transpose(np.argsort(order))
