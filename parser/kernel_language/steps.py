"""Breaks statements into steps, each of which is one op."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from xdsl.dialects.builtin import AnyFloat, i64

from layline.parser.kernel_language import terms
from layline.parser.kernel_language.declarations import MAX_RANK, Element, Formula, Tensor
from layline.parser.kernel_language.indices import Indices, Scope
from layline.parser.kernel_language.names import Names, literal
from layline.parser.kernel_language.nodes import Node
from layline.parser.kernel_language.terms import Index, Term, apply, cast, counter, number

COMBINERS = {"sum": "+", "prod": "*", "max": "maximum", "min": "minimum"}
_DEFAULT_EPSILON = 1e-5


@dataclass(frozen=True, eq=False)
class Step:
    """`result[indices] = value`, or else its reduction or row op of that `kind` over `over`."""

    result: Tensor
    indices: tuple[Index, ...]
    value: Term
    node: Node
    batch: Index | None
    """The first index, if the step runs slice by slice."""
    kind: str = ""
    over: tuple[Index, ...] = ()
    epsilon: float = _DEFAULT_EPSILON


def identity(kind: str, element: Element) -> Term:
    """The result of reducing nothing."""
    if kind in ("sum", "prod"):
        return cast(number(int(kind == "prod")), element)
    if isinstance(element, AnyFloat):
        return cast(number(math.inf if kind == "min" else -math.inf), element)
    limit = 1 << element.bitwidth - 1
    return cast(number(limit - 1 if kind == "min" else -limit), element)


def _batch_of(value: Term, indices: Sequence[Index], node: Node) -> Index | None:
    reads = (part for part in value.walk() if part.tensor and part.tensor.fused)
    batches = {part.operands[0].index for part in reads} | {index.batch for index in indices}
    found = sorted(filter(None, batches), key=lambda index: index.name)
    if len(found) > 1:
        names = f"both '{found[0].name}' and '{found[1].name}'"
        raise node.error(f"one expression cannot take ragged slices by {names}")
    if found and found[0].batch:
        raise node.error(f"'{found[0].name}' is ragged, so it cannot choose a slice")
    return found[0] if found else None


class Statement:
    """Appends the steps of one statement to `steps`."""

    def __init__(self, node: Node, result: Tensor | None, names: Names, steps: list[Step]) -> None:
        self.node, self.names, self.steps = node, names, steps
        self.indices = Indices(node, result, names)
        scope = self.indices.scope
        value, own = self._term(node.children[-1], scope), tuple(scope.values())
        if result is not None:
            if value.is_float and not isinstance(result.element, AnyFloat):
                name = str(result).split()[1].partition("[")[0]
                raise node.error(f"'{result.name}' holds integers; convert with {name}(...)")
            value = cast(value, result.element)
        batch = _batch_of(value, own, node)
        if batch is not None and batch is not own[0]:
            if any(index.batch for index in own):
                raise node.error(
                    f"'{node.text}' is ragged, so '{batch.name}' must be its first index"
                )
            value = self._temporary(value, scope, node)
        self.result = result or self._tensor(node.text, value.element, own, node)
        steps.append(Step(self.result, own, value, node, _batch_of(value, own, node)))

    def _tensor(self, name: str, element: Element, indices: Sequence[Index], node: Node) -> Tensor:
        if len(indices) > MAX_RANK:
            raise node.error(f"a tensor may have {MAX_RANK} dimensions at most")
        label = indices[0].name if indices else "b"
        return Tensor(name, element, tuple(index.size for index in indices), node, label)

    def _temporary(
        self,
        value: Term,
        scope: Scope,
        node: Node,
        kind: str = "",
        over: Sequence[Index] = (),
        epsilon: float = _DEFAULT_EPSILON,
    ) -> Term:
        """Computes the value into a tensor over the indices that it needs, and reads it back."""
        used = value.indices() | set(over)
        batch = _batch_of(value, list(used), node)
        if batch is not None and batch in over:
            if kind not in COMBINERS:
                raise node.error(f"{kind} cannot run across ragged slices")
            rest = [index for index in over if index is not batch]
            each = self._temporary(value, scope, node, kind if rest else "", rest)
            return self._temporary(each, scope, node, kind, [batch])
        gone = {batch, *(over if kind in COMBINERS else ())}
        others = (index for index in scope.values() if index in used - gone)
        kept = (*filter(None, [batch]), *others)
        result = self._tensor("", value.element, kept, node)
        self.steps.append(Step(result, kept, value, node, batch, kind, tuple(over), epsilon))
        return terms.read(result, [counter(index) for index in kept], node)

    def _term(self, node: Node, scope: Scope) -> Term:
        if node.kind == "number":
            return number(literal(node))
        if node.kind == "name":
            return self._named(node, scope)
        if node.kind == "reduce":
            return self._reduction(node, scope)
        if node.kind == "row":
            return self._row_op(node, scope)
        operands = [self._term(child, scope) for child in node.children]
        if node.kind == "read":
            for subscript, written in zip(operands, node.children, strict=True):
                if subscript.is_float:
                    raise written.error("a subscript must be an integer")
            return terms.read(self.names.tensor(node), [cast(s, i64) for s in operands], node)
        if node.kind == "negate":
            return terms.negated(*operands)
        return terms.call(node, operands) if node.kind == "call" else terms.binary(node, *operands)

    def _named(self, node: Node, scope: Scope) -> Term:
        name, names = node.text, self.names
        if name in scope:
            return counter(scope[name])
        if name in names.constants:
            return number(names.constants[name])
        if name in names.symbols:
            return Term("size", i64, detail=Formula("symbol", name))
        if (tensor := names.tensor(node)).shape:
            raise node.error(f"'{tensor}' needs subscripts")
        return terms.read(tensor, (), node)

    def _condition(self, ranges: Sequence[Node], scope: Scope) -> Term | None:
        conditions = [
            terms.compare(
                bound.text, counter(scope[each.text]), self._term(bound.children[0], scope)
            )
            for each in ranges
            for bound in each.children
        ]
        return reduce(lambda a, b: apply("and", a, b), conditions) if conditions else None

    def _reduction(self, node: Node, outer: Scope) -> Term:
        ranges, body = node.children
        over = [self.indices.bound[each] for each in ranges.children]
        scope = {**outer, **{index.name: index for index in over}}
        kind, masks = node.text, [each for each in ranges.children if each in self.indices.masks]
        condition = self._condition(masks, scope)
        (value,) = terms.promoted(self._term(body, scope), as_float=kind == "mean")
        scales: list[tuple[str, Term]] = []
        if kind in ("sum", "mean"):
            value = self._as_contraction(_unscaled(value, scales), scope, node, over)

        def fold(kind: str, term: Term) -> Term:
            if condition is not None:
                term = terms.where(condition, term, identity(kind, term.element))
            return self._temporary(term, scope, node, kind, over)

        total = fold("sum" if kind == "mean" else kind, value)
        for operator, scale in reversed(scales):
            total = apply(operator, total, scale)
        if kind == "mean":  # The mean of nothing is 0.
            total = apply("/", total, apply("maximum", fold("sum", number(1)), number(1)))
        return total

    def _as_contraction(self, value: Term, scope: Scope, node: Node, over: Sequence[Index]) -> Term:
        """Computes beforehand each factor that a product would otherwise compute many times."""
        if value.kind not in ("arith.mulf", "arith.muli"):
            return value
        everything = value.indices()

        def stored(factor: Term) -> Term:
            own, source = factor.indices(), factor
            while source.kind in ("arith.extf", "arith.extsi", "arith.sitofp"):
                (source,) = source.operands
            is_plain = source.tensor is not None and all(s.index for s in source.operands)
            is_reused = own < everything and not own.isdisjoint(over)
            return self._temporary(factor, scope, node) if is_reused and not is_plain else factor

        return apply("*", *map(stored, value.operands))

    def _row_op(self, node: Node, scope: Scope) -> Term:
        (ranges, body, *extra), kind = node.children, node.text
        names = [each.text for each in ranges.children]
        for each in ranges.children:
            if each.text not in scope or names.count(each.text) > 1:
                raise each.error(
                    f"{kind} keeps its indices, so each must be in use around it, once"
                )
            if each.children and kind != "softmax":
                raise each.error(f"the indices of {kind} cannot have bounds")
        if extra and kind == "softmax":
            raise extra[0].error("softmax takes one argument")
        epsilon = float(self.names.constant(extra[0])) if extra else _DEFAULT_EPSILON
        (value,) = terms.promoted(self._term(body, scope), as_float=True)
        if (condition := self._condition(ranges.children, scope)) is not None:
            value = terms.where(condition, value, number(-math.inf))
        return self._temporary(value, scope, node, kind, [scope[name] for name in names], epsilon)


def _unscaled(value: Term, scales: list[tuple[str, Term]]) -> Term:
    """Takes the factors that no index affects off a term, so that they apply after its sum."""
    if value.kind in ("arith.mulf", "arith.divf"):
        (left, right), operator = value.operands, "*" if value.kind == "arith.mulf" else "/"
        if not right.indices():
            scales.append((operator, right))
            return _unscaled(left, scales)
        if operator == "*" and not left.indices():
            scales.append((operator, left))
            return _unscaled(right, scales)
        if operator == "*":
            return apply("*", _unscaled(left, scales), right)
    return value
