"""The forms of softmax."""

from collections.abc import Iterator
from functools import partial
from math import copysign, inf

from layline.dialects import nn
from layline.transforms.compute.expressions import Apply, Expr, Read
from layline.transforms.compute.structure import whole_loops
from layline.transforms.recognize.matches import RowMatch
from layline.transforms.recognize.terms import Axes, Part, Terms


def softmaxes(terms: Terms, expr: Expr) -> Iterator[RowMatch]:
    """`exp(x) / sum(exp(x))`, among any other factors."""
    for total, others in terms.picks([Part(expr)], terms.factors):
        for axes, term in terms.sums(total.expr) if total.inverted else ():
            weight = terms.opened(term)
            if not isinstance(weight, Apply) or weight.name != "math.exp":
                continue
            for factor, rest in terms.picks(others, terms.factors):
                if not factor.inverted and terms.same(terms.opened(factor.expr), weight):
                    x = _without_maximum(terms, weight.operands[0], axes)
                    yield RowMatch(nn.SoftmaxOp, x, axes, rest)


def _without_maximum(terms: Terms, shifted: Expr, axes: Axes) -> Expr:
    match terms.opened(shifted):
        case Apply("arith.subf", (x, largest)):
            for combiner in ("arith.maximumf", "arith.maxnumf"):
                for _, term in terms.reductions(largest, combiner, -inf, axes):
                    if terms.same(term, x):
                        return x
    return shifted


def masked_softmaxes(terms: Terms, expr: Expr) -> Iterator[RowMatch]:
    """`select(all(x == -inf), 0, softmax(x))`."""
    if not isinstance(expr, Apply) or expr.name != "arith.select":
        return
    condition, yes, no = expr.operands
    for zero, kept, truth in ((yes, no, True), (no, yes, False)):
        number, read = terms.number(zero), terms.opened(kept)
        if number is None or number != 0 or copysign(1, number) < 0 or not isinstance(read, Read):
            continue
        op = read.tensor.owner
        if not isinstance(op, nn.SoftmaxOp) or whole_loops(read, terms.extents) is None:
            continue
        loops = [read.indices[axis].loop for axis in op.row_axes]
        axes = frozenset(loop for loop in loops if loop is not None)
        x = Read(op.input, read.indices)
        if _tells_masked_row(terms, condition, truth, x, axes):
            yield RowMatch(partial(nn.SoftmaxOp, zero_masked=True), x, axes)


def _without_negations(terms: Terms, condition: Expr, truth: bool) -> tuple[Expr, bool]:
    match condition := terms.opened(condition):
        case Apply("arith.xori", (inner, one)) if terms.number(one) == 1:
            return terms.opened(inner), not truth
    return condition, truth


def _tells_masked_row(terms: Terms, condition: Expr, truth: bool, x: Expr, axes: Axes) -> bool:
    """Whether `condition` equals `truth` just when the row is all minus infinity."""
    condition, truth = _without_negations(terms, condition, truth)
    if (compared := _compared_with_minus_infinity(terms, condition, truth)) is not None:
        maxima = terms.reductions(compared, "arith.maximumf", -inf, axes)
        return any(terms.same(term, x) for _, term in maxima)
    for _, term in terms.reductions(condition, "arith.andi" if truth else "arith.ori", truth, axes):
        compared = _compared_with_minus_infinity(terms, *_without_negations(terms, term, truth))
        if compared is not None and terms.same(compared, x):
            return True
    return False


def _compared_with_minus_infinity(terms: Terms, condition: Expr, truth: bool) -> Expr | None:
    match condition:
        case Apply("arith.cmpf", (a, b), _, predicate) if predicate == ("oeq" if truth else "une"):
            return a if terms.number(b) == -inf else b if terms.number(a) == -inf else None
    return None
