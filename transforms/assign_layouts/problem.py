"""States a function's choice of layouts as a plain problem for the solver."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from layline.dialects.diagnostics import error_at, location_of
from layline.dialects.element_types import dtype_of
from layline.dialects.layout import Layout
from layline.dialects.tensor_types import is_tensor
from layline.solvers.layout import ProblemBuilder, Row
from layline.transforms.assign_layouts.domains import find_domains
from layline.transforms.assign_layouts.nodes import Choice, Domain, Node, Nodes
from layline.transforms.layout_costs import LayoutCosts
from layline.transforms.typical_sizes import TypicalSizes

_MAX_COST = 1 << 52  # Absurd sizes must not overflow the solver's sums.


class FunctionProblem:
    """The problem's operators are the function's nodes, and then its arguments."""

    def __init__(self, function: FuncOp, costs: LayoutCosts, sizes: TypicalSizes) -> None:
        self._function = function
        block = function.body.block
        self._nodes = list(filter(None, map(Nodes(costs, sizes).of, block.ops)))
        arguments = list(filter(is_tensor, block.args))
        self._domains = find_domains(arguments, self._nodes)
        self._builder = ProblemBuilder()

        @cache
        def matrix(
            shape: tuple[int, ...], dtype: np.dtype, domain: Domain
        ) -> list[list[int | None]]:
            def cost(source: Layout, result: Layout) -> int | None:
                exact = 0 if source == result else costs.conversion(shape, dtype, source, result)
                return None if exact is None else min(round(exact), _MAX_COST)

            return [[cost(source, result) for result in domain] for source in domain]

        results = (value for node in self._nodes for value in node.op.results if is_tensor(value))
        self._tensors = {
            value: self._builder.tensor(
                f"%{value.name_hint or number}",
                matrix(sizes.shape(value), dtype_of(value.type), self._domains[value]),
            )
            for number, value in enumerate((*arguments, *results))
        }
        self._choices = [self._add(node) for node in self._nodes]
        for argument in arguments:
            self._builder.operator(
                f"arg{argument.index}", [], [self._tensors[argument]], [Row([0], 0)]
            )
        self.problem = self._builder.build()

    def _add(self, node: Node) -> list[Choice]:
        domains = [self._domains.get(value) for value in node.values]
        choices = node.kind.choices(domains)
        if not choices:
            raise error_at(node.op, f"the target has no layouts in which {node.op.name} can run")
        rows = [
            Row(
                [d.index(layout) for d, layout in zip(domains, choice.layouts, strict=True) if d],
                min(choice.cost, _MAX_COST),
                choice.rank,
            )
            for choice in choices
        ]
        variables = [value for value in node.values if value in self._domains]
        place = location_of(node.op)
        self._builder.operator(
            f"{node.op.name} at line {place.line}" if place else node.op.name,
            [self._tensors[value] for value in variables if value.owner is not node.op],
            [self._tensors[value] for value in variables if value.owner is node.op],
            rows,
            anchor=node.kind.is_anchor,
        )
        return choices

    def layouts(self, rows: Sequence[int]) -> dict[Operation, dict[SSAValue, Layout]]:
        """What a solution means for each op."""
        return {
            node.op: dict(zip(node.values, choices[row].layouts, strict=True))
            for node, choices, row in zip(self._nodes, self._choices, rows, strict=False)
        }

    def op_of(self, operators: Sequence[int]) -> Operation:
        """The last op among these operators."""
        known = [number for number in operators if number < len(self._nodes)]
        return self._nodes[max(known)].op if known else self._function
