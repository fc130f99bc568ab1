"""Proves that padded positions are hidden, by evaluating ops with the mask's value filled in."""

from collections.abc import Sequence
from enum import Flag, auto
from itertools import combinations
from math import inf

import numpy as np
from xdsl.dialects.builtin import AnyFloat, f64
from xdsl.ir import Operation

from layline.dialects import nn
from layline.dialects.weights import constant_of
from layline.transforms.compute.expressions import (
    Accumulator,
    Apply,
    Captured,
    Expr,
    Gather,
    Read,
    loops_used,
    reindex,
    walk,
)
from layline.transforms.compute.indexing import Affine
from layline.transforms.compute.structure import accumulated
from layline.transforms.unpad.axes import TokenGraph
from layline.transforms.unpad.bounds import ACTIVATION, FINITE, Bounds, anything, evaluate, exactly
from layline.transforms.unpad.mask import Axes, Mask
from layline.transforms.unpad.sites import Access, Site, affine_indices, opened

_UNDERFLOW = 104.0  # The exponential of minus this is 0 in f32,
_UNDERFLOW_F64 = 746.0  # and of minus this in f64.

_NEUTRAL = {
    **dict.fromkeys(("arith.addf", "arith.addi", "arith.ori", "arith.xori", "arith.maxui"), 0),
    **dict.fromkeys(("arith.mulf", "arith.muli"), 1),
    "arith.maximumf": -inf,
    "arith.minimumf": inf,
}


class Whole(Flag):
    """The sequences for which a proof does not hold, so that they keep every position."""

    NONE = 0
    EMPTY = auto()
    """Those without a real position."""
    UNUSUAL = auto()
    """Those in which the mask has a value that is neither padding nor the usual one."""
    STRAY = auto()
    """Those in which a position that is read by its number is padding."""
    EMPTY_IF_READ = auto()
    """Like EMPTY, but only if some position is read by its number."""


class Prover:
    def __init__(self, graph: TokenGraph, mask: Mask) -> None:
        self.graph, self.mask = graph, mask
        self._constants: dict[Expr, Bounds] = {}
        self._silent: dict[Operation, tuple[Axes, Whole]] = {}
        """The softmaxes whose results are 0 at padded positions."""
        for op, site in graph.sites.items():
            for loops in self.summed(site) if isinstance(op, nn.SoftmaxOp) else ():
                if (whole := self.hides_keys(site, loops)) is not None:
                    self._silent[op] = loops, whole
                    break

    def summed(self, site: Site) -> list[Axes]:
        """The token loops along which the site mixes positions, within each sequence."""
        pairs = self.graph.token_loops(site)
        return [p for p in pairs if p.sequence in site.mixed and p.batch not in site.mixed]

    def evidence(self) -> tuple[int, int, int]:
        """How many ops give padding no weight, less than real positions, or a value of its own."""
        hidden = lowered = filled = 0
        for site in self.graph.sites.values():
            filled += self._fills_padding(site)
            for loops in self.summed(site) if site.writes[0].tensor in self.graph.data else ():
                if (score := _score(site)) is None:
                    hidden += self.skips_padding(site, loops)
                else:
                    gap = (
                        self._real(score, loops).high - self._padded(score, loops, ACTIVATION).high
                    )
                    hidden, lowered = hidden + (gap > _UNDERFLOW), lowered + (gap > 0)
        return hidden, lowered, filled

    def _fills_padding(self, site: Site) -> bool:
        """Whether it overwrites the data at padded positions, or puts it far below the rest."""
        graph, result = self.graph, site.writes[0].tensor
        if not (site.is_elementwise and result in graph.gated and result in graph.data):
            return False
        for loops in graph.token_loops(site):
            real = self._real(site.roots[0], loops)
            padded = self._padded(site.roots[0], loops, ACTIVATION)
            if real.point is None and (padded.point is not None or padded.high < real.low):
                return True
        return False

    def hides_keys(self, site: Site, keys: Axes, queries: Axes | None = None) -> Whole | None:
        """Whether a softmax or attention gives padded keys a weight of exactly 0.

        A finite mask does so only in a row where some other key scores far higher. That is any
        real key, or else the query's own position, if only kept `queries` matter.
        """
        if (score := _score(site)) is None:
            return None
        highest = self._padded(score, keys, ACTIVATION).high
        if highest == -inf:
            return Whole.NONE
        needed = highest + (_UNDERFLOW_F64 if score.type == f64 else _UNDERFLOW)
        whole = Whole.NONE if self.mask.is_boolean else Whole.UNUSUAL
        if self._real(score, keys).low > needed:
            return whole | (Whole.EMPTY_IF_READ if queries else Whole.EMPTY)
        if queries is not None:
            loops = [Affine.of_loop(loop) for loop in range(len(site.extents))]
            loops[keys.sequence] = loops[queries.sequence]
            if self._real(reindex([score], loops)[0], queries).low > needed:
                return whole | Whole.STRAY
        return None

    def skips_padding(self, site: Site, loops: Axes) -> bool:
        """Whether a reduction leaves its totals as they are at padded positions."""
        if (nest := site.nest) is None:
            return False
        for number, output in enumerate(nest.outputs):
            total, value = Accumulator(number, output.value.type), output.value
            if isinstance(value, Apply) and value.name == "arith.select":
                holds = self._padded(value.operands[0], loops).point
                if holds is not None and value.operands[1 if holds else 2] is total:
                    continue
            terms = ((accumulated(nest, name, number), n) for name, n in _NEUTRAL.items())
            if not any(term and self._padded(term, loops).point == n for term, n in terms):
                return False
        return True

    def live_at_padding(self, site: Site, loops: Axes) -> set[Expr]:
        """The subexpressions whose exact values matter at padded positions."""
        live = set(site.roots)
        for expr in reversed(walk(*site.roots)):
            if expr not in live or not expr.children:
                continue
            children = expr.children
            if isinstance(expr, Apply) and self._is_gated(expr):
                if self._padded(expr, loops).point is not None:
                    continue
                if expr.name == "arith.select":
                    holds = self._padded(children[0], loops).point
                    children = children if holds is None else [children[1 if holds else 2]]
            live.update(children)
        return live

    @property
    def for_softmaxes(self) -> Whole:
        """What it takes for the results of softmaxes to be as they were proven."""
        whole = Whole.NONE
        for _, needed in self._silent.values():
            whole |= needed
        return whole

    def opened(self, expr: Expr) -> Expr:
        """The expression in terms of the mask, positions and constants, as far as it goes."""
        graph = self.graph

        def producer(access: Access) -> Site | None:
            wanted = access.tensor in graph.gated or access.tensor not in graph.data
            return graph.producer(access.tensor) if wanted else None

        return opened(expr, producer)

    def _is_gated(self, expr: Expr) -> bool:
        return any(getattr(part, "tensor", None) in self.graph.gated for part in walk(expr))

    def _padded(self, expr: Expr, loops: Axes, data: Bounds = FINITE) -> Bounds:
        low, high, *_ = self.mask.convention
        return self._bounds(expr, loops, Bounds(low, high), data, padded=True)

    def _real(self, expr: Expr, loops: Axes) -> Bounds:
        usual = exactly(self.mask.convention.usual)
        return self._bounds(expr, loops, usual, ACTIVATION, padded=False)

    def _bounds(self, root: Expr, loops: Axes, given: Bounds, data: Bounds, padded: bool) -> Bounds:
        """Where the mask is `given` at the position that `loops` have reached."""

        def leaf(expr: Expr) -> Bounds:
            is_float = isinstance(expr.type, AnyFloat)
            if not isinstance(expr, Read | Gather):
                is_data = not isinstance(expr, Captured) or expr.value in self.graph.data
                return data if is_float and is_data else anything(expr.type)
            tensor, indices = expr.tensor, affine_indices(expr)
            if tensor is self.mask.argument and _is_at(indices, self.mask.axes, loops):
                return given
            if isinstance(op := tensor.owner, nn.SoftmaxOp):
                silent = padded and op in self._silent
                zero = silent and _is_at(indices, self._silent[op][0], loops)
                return exactly(0.0) if zero else Bounds(0.0, 1.0)
            if tensor in self.graph.data:
                return data if is_float else anything(expr.type)
            if expr not in self._constants:
                self._constants[expr] = _of_constant(expr) or anything(expr.type)
            return self._constants[expr]

        root = self.opened(root)
        return evaluate([root], leaf, data)[root]


def _score(site: Site) -> Expr | None:
    return site.roots[-1] if isinstance(site.op, nn.SoftmaxOp | nn.AttentionOp) else None


def _is_at(indices: Sequence[Affine | None], axes: Axes, loops: Axes) -> bool:
    pairs = zip(axes, loops, strict=True)
    return all(axis is None or ((i := indices[axis]) and i.loop) == loop for axis, loop in pairs)


def _of_constant(access: Access) -> Bounds | None:
    if (weight := constant_of(access.tensor)) is None:
        return None
    array, indices = weight.array(), affine_indices(access)
    for first, second in combinations(range(len(indices)), 2):
        index = indices[first]
        if index is not None and index == indices[second] and loops_used(access):
            array = array.diagonal(0, first, second)
            break
    if array.dtype.kind not in "biu":
        array = array.astype(np.float64)
    elif array.dtype.kind == "b":
        array = array.view(np.uint8)
    if not array.size or np.isnan(array.min()):
        return None
    return Bounds(array.min().item(), array.max().item())
