"""The forms of layer and RMS normalisation."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from math import inf, prod
from typing import NamedTuple

from xdsl.ir import OpResult

from layline.dialects import nn
from layline.transforms.compute.expressions import INDEX, Apply, Captured, Constant, Expr
from layline.transforms.compute.extents import Extent, extent_of_index
from layline.transforms.compute.identities import rounded
from layline.transforms.compute.scalar_regions import scalar_expr
from layline.transforms.recognize.matches import RowMatch
from layline.transforms.recognize.terms import Axes, Part, Terms

_COUNT_CASTS = ("arith.sitofp", "arith.uitofp", "arith.index_cast", "arith.extf")
_MAX_COUNT_OPS = 32


class _Spread(NamedTuple):
    """`1 / sqrt(s + epsilon)`, where `s` is the variance of `x`, or else its mean square."""

    x: Expr
    axes: Axes
    epsilon: float
    centred: bool


def norms(terms: Terms, expr: Expr) -> Iterator[RowMatch]:
    """`(x - mean) * spread` or `x * spread`, among any other factors."""
    for spread, others in _spreads_among(terms, expr):
        make = partial(nn.LayerNormOp if spread.centred else nn.RmsNormOp, epsilon=spread.epsilon)
        for factor, rest in terms.picks(others, terms.factors):
            if factor.inverted:
                continue
            x = _centred(terms, factor.expr, spread.axes) if spread.centred else factor.expr
            if x is not None and terms.same(x, spread.x):
                yield RowMatch(make, x, spread.axes, rest)


def distributed_norms(terms: Terms, expr: Expr) -> Iterator[RowMatch]:
    """`x * a + b`, where `a = spread * scale` and `b = shift - mean * a`."""
    if not terms.summands(Part(expr)):
        return
    for scaled, others in terms.picks(terms.summands(Part(expr)), terms.summands, depth=2):
        for spread, factors in _spreads_among(terms, scaled.expr):
            for x, scale in terms.picks(factors, terms.factors) if spread.centred else ():
                if x.inverted or not terms.same(x.expr, spread.x):
                    continue
                scale = [*scale, *_sign(scaled)]
                for shifted, rest in terms.picks(others, terms.summands):
                    if _is_scaled_mean(terms, shifted, spread, scale):
                        make = partial(nn.LayerNormOp, epsilon=spread.epsilon)
                        yield RowMatch(make, x.expr, spread.axes, scale, rest)


def _sign(summand: Part) -> list[Part]:
    return [Part(Constant(-1.0, summand.expr.type))] if summand.inverted else []


def _is_scaled_mean(terms: Terms, summand: Part, spread: _Spread, scale: Sequence[Part]) -> bool:
    """Whether `summand` is `-mean * spread * scale`."""
    minus = _sign(summand._replace(inverted=not summand.inverted))
    return any(
        other[1:] == spread[1:]
        and terms.same(other.x, spread.x)
        and not mean.inverted
        and _is_mean_of(terms, mean.expr, spread.x, spread.axes)
        and _same_product(terms, [*rest, *minus], scale)
        for other, factors in _spreads_among(terms, summand.expr)
        for mean, rest in terms.picks(factors, terms.factors)
    )


def _same_product(terms: Terms, first: Sequence[Part], second: Sequence[Part]) -> bool:
    def flattened(parts: Sequence[Part]) -> tuple[int, list[Part]]:
        leaves = [part for part, _ in terms.picks(parts, terms.factors) if not terms.factors(part)]
        signs = [terms.number(part.expr) for part in leaves]
        others = [part for part, sign in zip(leaves, signs, strict=True) if sign not in (1, -1)]
        return signs.count(-1) % 2, others

    # A product too deep to be split into all of its factors cannot be compared.
    for parts in (first, second):
        shallow = sum(1 for _ in terms.picks(parts, terms.factors, depth=5))
        if shallow != sum(1 for _ in terms.picks(parts, terms.factors)):
            return False
    (sign, unmatched), (other_sign, wanted) = flattened(first), flattened(second)
    for part in wanted:
        twins = (
            p for p in unmatched if p.inverted == part.inverted and terms.same(p.expr, part.expr)
        )
        if (twin := next(twins, None)) is None:
            return False
        unmatched.remove(twin)
    return sign == other_sign and not unmatched


def _spreads_among(terms: Terms, product: Expr) -> Iterator[tuple[_Spread, list[Part]]]:
    for factor, others in terms.picks([Part(product)], terms.factors):
        if (radicand := _under_inverse_root(terms, factor)) is None:
            continue
        moment, epsilon = _without_epsilon(terms, radicand)
        for axes, square in _means(terms, moment):
            if (x := _squared(terms, square)) is not None:
                if (uncentred := _centred(terms, x, axes)) is not None:
                    yield _Spread(uncentred, axes, epsilon, True), others
                yield _Spread(x, axes, epsilon, False), others
        for axes, x in _one_pass_variances(terms, moment):
            yield _Spread(x, axes, epsilon, True), others


def _under_inverse_root(terms: Terms, factor: Part) -> Expr | None:
    match terms.opened(factor.expr):
        case Apply("math.sqrt" | "math.rsqrt" as name, (x,)):
            return x if factor.inverted == (name == "math.sqrt") else None
        case Apply("math.powf", (x, exponent)):
            return x if terms.number(exponent) == (0.5 if factor.inverted else -0.5) else None
    return None


def _without_epsilon(terms: Terms, radicand: Expr) -> tuple[Expr, float]:
    match terms.opened(radicand):
        case Apply("arith.addf", (a, b)):
            for moment, constant in ((a, b), (b, a)):
                epsilon = terms.number(constant)
                if epsilon is not None and 0 <= epsilon < inf:
                    return moment, epsilon
    return radicand, 0.0


def _one_pass_variances(terms: Terms, moment: Expr) -> Iterator[tuple[Axes, Expr]]:
    """`mean(x * x) - mean(x) ** 2`, perhaps kept from going below zero."""
    match terms.opened(moment):
        case Apply("arith.maximumf", (a, b)) if 0 in (terms.number(a), terms.number(b)):
            moment = b if terms.number(a) == 0 else a
    match terms.opened(moment):
        case Apply("arith.subf", (mean_square, squared_mean)):
            mean = _squared(terms, squared_mean)
            for axes, square in _means(terms, mean_square):
                x = _squared(terms, square)
                if x is not None and mean is not None and _is_mean_of(terms, mean, x, axes):
                    yield axes, x


def _squared(terms: Terms, expr: Expr) -> Expr | None:
    match terms.opened(expr):
        case Apply("arith.mulf", (a, b)) if terms.same(a, b):
            return a
    return None


def _centred(terms: Terms, expr: Expr, axes: Axes) -> Expr | None:
    """`x`, if `expr` is `x - mean(x)`."""
    parts = terms.summands(Part(expr))
    for x, others in terms.picks(parts, terms.summands, depth=0):
        for mean, rest in terms.picks(others, terms.summands, depth=1):
            is_difference = not rest and mean.inverted and not x.inverted
            if is_difference and _is_mean_of(terms, mean.expr, x.expr, axes):
                return x.expr
    return None


def _is_mean_of(terms: Terms, mean: Expr, x: Expr, axes: Axes) -> bool:
    return any(terms.same(term, x) for _, term in _means(terms, mean, axes))


def _means(terms: Terms, expr: Expr, axes: Axes | None = None) -> Iterator[tuple[Axes, Expr]]:
    parts = terms.factors(Part(expr))
    for total, (count,) in terms.picks(parts, terms.factors, depth=0):
        for found, term in terms.sums(total.expr, axes) if not total.inverted else ():
            if _divides_by(terms, count, [terms.extents[loop] for loop in found]):
                yield found, term


def _divides_by(terms: Terms, factor: Part, extents: Sequence[Extent]) -> bool:
    """Whether `factor` is one over the number of elements, to the last bit of its type."""
    static = prod(extent for extent in extents if isinstance(extent, int))
    dynamic = Counter(extent for extent in extents if not isinstance(extent, int))
    count = terms.opened(factor.expr)
    if isinstance(count, Constant):
        if dynamic or not static:
            return False
        return count is rounded(static if factor.inverted else 1 / static, count.type)
    return factor.inverted and _as_extents(count) == (static, dynamic)


def _as_extents(count: Expr) -> tuple[float, Counter[Extent]] | None:
    """A product of sizes, as a constant and the dynamic extents."""
    static, dynamic, pending = 1.0, Counter[Extent](), [count]
    for _ in range(_MAX_COUNT_OPS):
        if not pending:
            return static, dynamic
        match pending.pop():
            case Constant(number):
                static *= number
            case Apply(name, operands) if name in (*_COUNT_CASTS, "arith.muli"):
                pending += operands
            case Captured(OpResult(op=op)) if op.name in (*_COUNT_CASTS, "arith.muli"):
                pending += map(scalar_expr, op.operands)
            case Captured(value) if value.type == INDEX:
                dynamic[extent_of_index(value)] += 1
            case _:
                return None
    return None
