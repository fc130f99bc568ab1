"""States a function's choice of layouts as a plain problem for the solver."""

from collections.abc import Container, Mapping, Sequence
from functools import cache

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from layline.dialects.diagnostics import error_at, location_of
from layline.dialects.element_types import dtype_of
from layline.dialects.layout import Layout
from layline.dialects.tensor_types import is_tensor
from layline.solvers.layout import ProblemBuilder, Row
from layline.transforms.arguments.stored_arguments import (
    RESHAPES,
    state_results,
    stored_types,
    versions_of,
)
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.assign_layouts.domains import find_domains
from layline.transforms.assign_layouts.nodes import Choice, Domain, Node, Nodes
from layline.transforms.assign_layouts.sharing import share_constants
from layline.transforms.target.layout_costs import LayoutCosts

_MAX_COST = 1 << 52  # Absurd sizes must not overflow the solver's sums.
_STATE_COPY_FACTOR = 1000  # A copy of state costs its whole size, however little a call touches.


class FunctionProblem:
    """The problem's operators are the function's nodes, its arguments, then its state's results."""

    def __init__(self, function: FuncOp, costs: LayoutCosts, sizes: TypicalSizes) -> None:
        self._function = function
        block = function.body.block
        state = state_results(function)
        nodes = Nodes(costs, sizes, set(state.values()))
        self._nodes = list(filter(None, map(nodes.of, block.ops)))
        self._arguments = arguments = list(filter(is_tensor, block.args))
        assert block.last_op is not None
        updates = {block.args[n]: block.last_op.operands[result] for n, result in state.items()}
        self._domains = find_domains(arguments, self._nodes, updates.items())
        in_place = _updated_in_place(updates, block)
        self._builder = ProblemBuilder()

        @cache
        def matrix(
            shape: tuple[int, ...], dtype: np.dtype, domain: Domain, factor: int
        ) -> list[list[int | None]]:
            def cost(source: Layout, result: Layout) -> int | None:
                exact = 0 if source == result else costs.conversion(shape, dtype, source, result)
                return None if exact is None else min(round(exact) * factor, _MAX_COST)

            return [[cost(source, result) for result in domain] for source in domain]

        results = (value for node in self._nodes for value in node.op.results if is_tensor(value))
        self._tensors: dict[SSAValue, int] = {
            value: self._builder.tensor(
                f"%{value.name_hint or number}",
                matrix(
                    sizes.shape(value),
                    dtype_of(value.type),
                    self._domains[value],
                    _STATE_COPY_FACTOR if value in in_place else 1,
                ),
            )
            for number, value in enumerate((*arguments, *results))
        }
        self._argument_layouts: list[list[Layout]] = []
        self._choices = [self._add(node) for node in self._nodes]
        self._add_arguments(stored_types(function).keys(), updates)
        self.problem = self._builder.build()

    def _add_arguments(
        self, stored: Container[int], updates: Mapping[BlockArgument, SSAValue]
    ) -> None:
        """State passes its layout to its result through a tensor that cannot be converted."""
        returns: list[tuple[str, list[int], list[Row]]] = []
        for argument in self._arguments:
            name, domain = f"arg{argument.index}", self._domains[argument]
            outputs = [self._tensors[argument]]
            allowed = range(len(domain) if argument.index in stored else 1)
            if (result := updates.get(argument)) is not None and result in self._domains:
                same = [[0 if a == b else None for b in allowed] for a in allowed]
                outputs.append(self._builder.tensor(f"layout of {name}", same))
                other = self._domains[result]
                allowed = [n for n in allowed if domain[n] in other]
                rows = [Row([other.index(domain[n]), n], 0) for n in allowed]
                returns.append((f"next {name}", [self._tensors[result], outputs[1]], rows))
            self._argument_layouts.append([domain[n] for n in allowed])
            self._builder.operator(name, [], outputs, [Row([n] * len(outputs), 0) for n in allowed])
        for name, inputs, rows in returns:
            self._builder.operator(name, inputs, [], rows)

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
        chosen = [choices[row] for choices, row in zip(self._choices, rows, strict=False)]
        share_constants(self._nodes, chosen)
        return {
            node.op: dict(zip(node.values, choice.layouts, strict=True))
            for node, choice in zip(self._nodes, chosen, strict=True)
        }

    def argument_layouts(self, rows: Sequence[int]) -> dict[int, Layout]:
        chosen = zip(
            self._arguments, self._argument_layouts, rows[len(self._nodes) :], strict=False
        )
        return {argument.index: layouts[row] for argument, layouts, row in chosen}

    def op_of(self, operators: Sequence[int]) -> Operation:
        """The last op among these operators."""
        known = [number for number in operators if number < len(self._nodes)]
        return self._nodes[max(known)].op if known else self._function


def _updated_in_place(updates: Mapping[BlockArgument, SSAValue], block: Block) -> set[SSAValue]:
    """The versions and views of each state argument that is only partly overwritten."""
    found: set[SSAValue] = set()
    for argument, result in updates.items():
        if (versions := list(versions_of(result)))[-1] is argument:
            found.update(versions)
    for op in block.ops if found else ():
        if isinstance(op, RESHAPES) and op.operands[0] in found:
            found.add(op.results[0])
    return found
