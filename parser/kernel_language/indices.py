"""Finds what each index of a statement runs over."""

from collections.abc import Mapping
from typing import NamedTuple

from layline.parser.kernel_language.declarations import (
    Size,
    Tensor,
    is_ragged,
    parts_of,
    show,
    size_of,
)
from layline.parser.kernel_language.names import Names
from layline.parser.kernel_language.nodes import Node
from layline.parser.kernel_language.terms import Index

Scope = Mapping[str, Index]


class _Use(NamedTuple):
    """A dimension that an index stands in by itself."""

    size: Size
    batch: Index | None
    subject: str
    node: Node

    def __str__(self) -> str:
        return f"{show(self.size, self.batch.name if self.batch else 'b')} in {self.subject}"


class Indices:
    """`bound` has the index that each range of a statement introduces."""

    def __init__(self, statement: Node, result: Tensor | None, names: Names) -> None:
        self.names = names
        self.bound: dict[Node, Index] = {}
        self.masks: set[Node] = set()
        """The ranges whose bound depends on another index, and so only leaves terms out."""
        self._uses: dict[Index, list[_Use]] = {}
        self._fixed: dict[Index, _Use] = {}
        self._scopes: dict[Index, Scope] = {}
        *ranges, value = statement.children
        written = ranges[0].children if ranges else ()
        self.scope = self._bind(written, {})
        for each in written:
            if each in self.masks:
                raise each.error("the bound of a result's index must be a size, such as len[b]")
        if result is not None:
            for index, use in self._subscripted(statement, result, written, self.scope):
                self._agree(index, self._fixed.setdefault(index, use), use)
        self._visit(value, self.scope)
        for index in self._uses:
            self._resolve(index)

    def _bind(self, ranges: tuple[Node, ...], outer: Scope) -> Scope:
        scope = dict(outer)
        for each in ranges:
            if each.text in scope or each.text in self.names:
                raise each.error(f"the name '{each.text}' is taken, so it cannot be a new index")
            index = scope[each.text] = self.bound[each] = Index(each)
            self._uses[index], self._scopes[index] = [], dict(scope)
            if each.children:
                self._limit(each, index, scope)
        return scope

    def _limit(self, node: Node, index: Index, scope: Scope) -> None:
        (bound,) = node.children
        (limit,) = bound.children
        reads = [part for part in limit.walk() if part.kind == "read"]
        subscripts = [child for each in reads for child in each.children]
        names = (part for part in limit.walk() if part.kind == "name" and part not in subscripts)
        batches = {scope.get(each.text) if each.kind == "name" else None for each in subscripts}
        is_size = bound.text == "<" and None not in batches and len(batches) <= 1
        if not is_size or index in batches or any(name.text in scope for name in names):
            self.masks.add(node)
            self._visit(limit, scope)
            return
        batch = next(iter(batches), None)
        size = size_of(limit, self.names.constants, batch and batch.name)
        self.names.check_size(size, limit)
        if isinstance(size, int) and size < 0:
            raise limit.error(f"a size cannot be {size}")
        self._fixed[index] = _Use(size, batch, "its bound", node)
        self._visit(limit, scope)

    def _visit(self, node: Node, scope: Scope) -> None:
        children = node.children
        if node.kind == "reduce":
            scope, children = self._bind(children[0].children, scope), children[1:]
        elif node.kind == "read":
            for index, use in self._subscripted(node, self.names.tensor(node), children, scope):
                self._uses[index].append(use)
        for child in children:
            self._visit(child, scope)

    def _subscripted(
        self, node: Node, tensor: Tensor, subscripts: tuple[Node, ...], scope: Scope
    ) -> list[tuple[Index, _Use]]:
        if len(subscripts) != len(tensor.shape):
            count = f"{len(tensor.shape)} subscript{'s' * (len(tensor.shape) != 1)}"
            raise node.error(f"'{tensor}' takes {count}, not {len(subscripts)}")
        plain = [scope.get(s.text) if s.kind in ("name", "range") else None for s in subscripts]
        if tensor.fused and plain[0] is None:
            raise subscripts[0].error(f"'{tensor.name}' is ragged, so this must be a plain index")
        return [
            (index, _Use(size, plain[0] if is_ragged(size) else None, f"'{tensor.name}'", written))
            for index, size, written in zip(plain, tensor.shape, subscripts, strict=True)
            if index is not None
        ]

    def _resolve(self, index: Index) -> None:
        """A ragged index may read the start of a dense dimension, and a bounded one of any."""
        uses, fixed = self._uses[index], self._fixed.get(index)
        chosen = fixed or next((use for use in uses if use.batch), next(iter(uses), None))
        if chosen is None:
            advice = f"use it as a subscript, or bound it as in '{index.name} < N'"
            raise index.node.error(f"nothing says what '{index.name}' runs over; {advice}")
        is_bounded = bool(index.node.children) and index.node not in self.masks
        for use in uses:
            if not is_bounded and (use.batch or not chosen.batch):
                self._agree(index, chosen, use)
        if (batch := chosen.batch) is not None:
            if batch is index or batch.name not in self._scopes[index]:
                message = (
                    f"'{index.name}' runs over {chosen}, so '{batch.name}' must come before it"
                )
                raise chosen.node.error(message)
            if batch.batch is not None:
                raise chosen.node.error(f"'{batch.name}' is ragged, so no length can depend on it")
            self._check_lists(chosen, batch)
        index.size, index.batch = chosen.size, batch

    def _check_lists(self, use: _Use, batch: Index) -> None:
        for part in parts_of(use.size):
            if part.kind == "entry" and self.names.tensors[part.name].shape != (batch.size,):
                message = f"'{part.name}' does not have one length for each '{batch.name}'"
                raise use.node.error(message)

    def _agree(self, index: Index, first: _Use, second: _Use) -> None:
        if (first.size, first.batch) != (second.size, second.batch):
            raise second.node.error(f"'{index.name}' runs over {first}, but over {second}")
