"""How far each element of a result may lie from the reference's, given its number formats.

The reference is run again with every rounding disturbed at random by about one unit in the last
place. An element may differ by twice the most that it moved in those runs. So elements that no
rounding reaches must be exact, and those that a cancellation or a near tie unsettles need not.
"""

from dataclasses import dataclass, field
from math import prod, sqrt
from typing import NamedTuple

import ml_dtypes
import numpy as np
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation

from layline.dialects.upstream.structured import structure_maps
from layline.transforms.evaluator import Frame
from layline.transforms.evaluator.indexing import loop_extents
from layline.transforms.evaluator.numbers import is_float
from layline.transforms.evaluator.scalars import SCALAR_OPS

_MARGIN = 2
_RUNS = (0, 2, 8, 48)
"""More runs only widen the bounds, so they are made only while some element is outside."""
_LIBRARY_ULPS = 8
"""Allowed in f32 and f64, whose transcendental functions are not rounded correctly."""

_EXACT = {
    *(f"arith.{name}" for name in ("negf", "extf", "select", "bitcast")),
    *(f"arith.{name}f" for name in ("maximum", "minimum", "maxnum", "minnum")),
    *(f"math.{name}" for name in ("absf", "floor", "ceil", "round", "roundeven", "trunc")),
}
_ROUNDING = SCALAR_OPS - _EXACT
_ROWS = ("linalg.softmax", "nn.softmax", "nn.layer_norm", "nn.rms_norm", "nn.attention", "nn.scan")


class Formats(NamedTuple):
    """Where a target is documented to round more coarsely than the program's types say."""

    values: type = np.float64
    """Any float may be held in this."""
    factors: type = np.float64
    """The operands and results of sums may be."""
    sums: type = np.float32
    """Running totals are at least as precise as this, or as their own type."""


def _unit(dtype):
    """The relative error of one operation."""
    return float(ml_dtypes.finfo(dtype).eps) * (
        _LIBRARY_ULPS if np.dtype(dtype).itemsize > 2 else 1
    )


def _terms(op, operands):
    """How many terms an op adds up for each element of its result; 0 if it is not a sum."""
    if op.name in _ROWS:
        return max((size for x in operands for size in x.shape), default=1)
    if not (isinstance(op, LinalgStructuredOperation) or op.name == "linalg.reduce"):
        return 0
    if not any(inner.name in ("arith.addf", "arith.mulf") for inner in op.walk()):
        return 0
    maps = [attribute.data for attribute in structure_maps(op)]
    if maps[-1].num_dims <= len(maps[-1].results):
        return 0
    return prod(loop_extents(op, maps, [x.shape for x in operands])) // max(1, operands[-1].size)


@dataclass
class _NoisyFrame(Frame):
    formats: Formats = field(default_factory=Formats)
    noise: np.random.Generator | None = None

    def _disturbed(self, x, dtype, unit, least):
        if not is_float(x.dtype):
            return x
        step = max(least, float(ml_dtypes.finfo(dtype).smallest_subnormal))
        wide = x.astype(np.float64)
        change = self.noise.uniform(-1, 1, x.shape) * (unit * np.abs(wide) + step)
        return np.where(np.isfinite(wide), wide + change, wide).astype(dtype)

    def run_op(self, op):
        formats = self.formats
        may_round = op.name in _ROUNDING or (op.name in _EXACT and formats.values != np.float64)
        operands = [self.values[value] for value in op.operands]
        terms = _terms(op, operands) if op.regions or op.name in _ROWS else 0
        if not (may_round or terms):
            return super().run_op(op)
        results = super().run_op(op)
        if not results or not is_float(dtype := results[0].dtype):
            return results
        coarsest = max(_unit(dtype), _unit(formats.values))
        if not may_round or op.name in _ROUNDING or coarsest > _unit(dtype):
            unit = coarsest
        else:
            return results
        # Sums are scaled to stay in the range of the target's format. Other ops are not.
        least = 0 if terms else float(ml_dtypes.finfo(formats.values).smallest_subnormal)
        if terms:
            total = min(_unit(dtype), _unit(formats.sums))
            total = max(total, _unit(formats.values))
            unit = max(unit, _unit(formats.factors), total * sqrt(terms) / 4)
        if terms or coarsest > _unit(dtype):
            # Cancellation shows only if the terms are disturbed, not just their sum.
            for value, x in zip(op.operands, operands, strict=True):
                widest = max(x.dtype, dtype, key=lambda each: each.itemsize)
                self.values[value] = self._disturbed(x, widest, unit, least)
            results = super().run_op(op)
            self.values.update(zip(op.operands, operands, strict=True))
        results = [self._disturbed(x, x.dtype, unit, least) for x in results]
        self.values.update(zip(op.results, results, strict=True))
        return results


def _distance(a, b):
    """Infinite where only one is finite, or where they are different kinds of non-finite."""
    same = (a == b) | ((a != a) & (b != b))
    gap = np.abs(a.astype(np.float64) - b.astype(np.float64))
    if not is_float(a.dtype):
        gap = np.maximum(gap, 1)  # Neighbouring 64-bit integers are one float.
    return np.where(same, 0, np.where(np.isfinite(gap), gap, np.inf))


class Expectation:
    """The reference's results for a function, and bounds around them."""

    def __init__(self, function, inputs, formats=None):
        self._block, self._inputs = function.body.block, inputs
        self._formats, self._runs = formats or Formats(), 0
        self.results = self._evaluate(Frame(poison=True))
        self.bounds = [np.zeros(x.shape) for x in self.results]

    @np.errstate(all="ignore")
    def _evaluate(self, frame):
        return frame.run_block(self._block, self._inputs)

    @np.errstate(all="ignore")
    def widen(self, runs):
        for run in range(self._runs, runs):
            noise = np.random.default_rng(run)
            moved = self._evaluate(_NoisyFrame(poison=True, formats=self._formats, noise=noise))
            for bound, a, b in zip(self.bounds, moved, self.results, strict=True):
                np.maximum(bound, _MARGIN * _distance(a, b), out=bound)
        self._runs = max(self._runs, runs)

    @np.errstate(all="ignore")
    def mismatch(self, results):
        """What is wrong with these results, or None."""
        kinds = [[(x.shape, x.dtype.name) for x in each] for each in (results, self.results)]
        if kinds[0] != kinds[1]:
            return f"the results are {kinds[0]}, expected {kinds[1]}"
        gaps = [_distance(*pair) for pair in zip(results, self.results, strict=True)]
        for runs in _RUNS:
            self.widen(runs)
            wrong = [gap > bound for gap, bound in zip(gaps, self.bounds, strict=True)]
            if not any(each.any() for each in wrong):
                return None
        n = next(n for n, each in enumerate(wrong) if each.any())
        at = np.unravel_index(np.where(wrong[n], gaps[n], 0).argmax(), gaps[n].shape)
        return (
            f"result {n} differs at {wrong[n].sum()} of {wrong[n].size} positions: at "
            f"{list(map(int, at))} it is {results[n][at]}, expected {self.results[n][at]} "
            f"within {self.bounds[n][at]:.2g}"
        )
