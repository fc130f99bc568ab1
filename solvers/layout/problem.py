"""The layout selection problem as plain data.

A *variable* is the layout of one operand or result of one operator. Choosing a row of an
operator's table sets all of its variables. A tensor joins the variable that produces it to the
variables that use it, and pays one conversion for each distinct layout among those uses.
"""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from layline.errors import LaylineError
from layline.solvers.layout.ragged import Array, ranges, starts_of

Matrix = Sequence[Sequence[int | None]]
"""`matrix[produced][wanted]` is the cost of a conversion, or None if it is impossible."""

MAX_COST = 2**63 - 1
"""The largest single cost. Sums of costs have no limit."""

IMPOSSIBLE = -1
"""Stands for None in `Problem.matrix_costs`."""


class Operator(NamedTuple):
    """A table, by column: row r gives `variables[i]` the layout `columns[i][r]`."""

    name: str
    variables: Sequence[int]
    columns: Sequence[Sequence[int]]
    costs: Sequence[int]
    ranks: Sequence[int] = ()
    """The target's preference for each row, lowest first. Only `rule` reads it."""
    anchor: bool = False
    """Whether `rule` gives this operator its preferred row and propagates from it."""
    usages: Sequence[int] = ()
    """The bytes that each row keeps alive during `interval`."""
    interval: tuple[int, int] = (0, 0)
    """Half-open."""


class Tensor(NamedTuple):
    name: str
    source: int
    uses: Sequence[int]
    matrix: int


def _flat(lists: Iterable[Iterable[int]]) -> Array:
    return np.fromiter(chain.from_iterable(lists), np.int64)


class Problem:
    """Operators and tensors, with the same data again as flat arrays. Treat it as frozen.

    `domains[v]` counts the layouts of variable v, which belongs to exactly one operator. If there
    is a `usage_limit`, the usages of the chosen rows may not sum to more at any time.
    """

    def __init__(
        self,
        domains: Sequence[int],
        operators: Sequence[Operator],
        tensors: Sequence[Tensor],
        matrices: Sequence[Matrix],
        usage_limit: int | None = None,
    ) -> None:
        self.domains = domains
        self.operators = operators
        self.tensors = tensors
        self.matrices = matrices
        self.usage_limit = usage_limit

        self.row_counts = _flat([(len(op.costs) for op in operators)])
        self.row_starts = starts_of(self.row_counts)
        self.row_costs = _flat(op.costs for op in operators)
        self.row_usages = _flat(op.usages or [0] * len(op.costs) for op in operators)
        self.intervals = _flat(op.interval for op in operators).reshape(-1, 2)

        variables = _flat(op.variables for op in operators)
        owners = np.repeat(np.arange(len(operators)), [len(op.variables) for op in operators])
        self.owners = np.zeros(len(domains), np.int64)
        self.owners[variables] = owners
        self.column_starts = np.zeros(len(domains), np.int64)
        self.column_starts[variables] = starts_of(self.row_counts[owners])
        self.columns = _flat(column for op in operators for column in op.columns)

        self.sources = _flat([(tensor.source for tensor in tensors)])
        self.use_counts = _flat([(len(tensor.uses) for tensor in tensors)])
        self.uses = _flat(tensor.uses for tensor in tensors)
        self.use_tensors = np.repeat(np.arange(len(tensors)), self.use_counts)

        used = _flat([(tensor.matrix for tensor in tensors)])
        widths = _flat([(len(matrix[0]) if matrix else 0 for matrix in matrices)])
        self.matrix_widths = widths[used]
        self.matrix_starts = starts_of(widths * _flat([map(len, matrices)]))[used]
        self.matrix_costs = _flat(
            [IMPOSSIBLE if cost is None else cost for cost in row]
            for matrix in matrices
            for row in matrix
        )

    def with_operators(self, operators: Sequence[Operator]) -> Problem:
        return Problem(self.domains, operators, self.tensors, self.matrices, self.usage_limit)

    def with_limit(self, usage_limit: int | None) -> Problem:
        other = copy(self)
        other.usage_limit = usage_limit
        return other

    def layouts_of(self, rows: Sequence[int] | Array) -> Array:
        """The layout of every variable, given the row of every operator."""
        return self.columns[self.column_starts + np.asarray(rows, np.int64)[self.owners]]

    def column_of(self, variables: Array) -> Array:
        """The columns of `variables`, end to end."""
        lengths = self.row_counts[self.owners[variables]]
        return self.columns[ranges(self.column_starts[variables], lengths)]

    def cost_of(self, rows: Sequence[int] | Array) -> int | None:
        """The exact total, or None if a conversion is impossible. Ignores the usage limit."""
        layouts, tensors = self.layouts_of(rows), self.use_tensors
        cells = (
            self.matrix_starts[tensors]
            + layouts[self.sources[tensors]] * self.matrix_widths[tensors]
            + layouts[self.uses]
        )
        keys = np.sort(tensors * len(self.matrix_costs) + cells)
        distinct = np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])
        conversions = self.matrix_costs[distinct % max(1, len(self.matrix_costs))]
        if (conversions == IMPOSSIBLE).any():
            return None
        chosen = self.row_costs[self.row_starts + np.asarray(rows, np.int64)]
        return sum(conversions.tolist()) + sum(chosen.tolist())


@dataclass(frozen=True)
class Solution:
    rows: list[int]
    """The row chosen for each operator."""
    cost: int
    lower_bound: int
    """No selection costs less."""
    seconds: float
    interrupted: bool = False
    """Whether Ctrl-C cut the search short."""

    @property
    def optimal(self) -> bool:
        return self.cost == self.lower_bound

    @property
    def gap(self) -> float:
        """The largest share of `cost` that a better selection could save."""
        return (self.cost - self.lower_bound) / max(1, self.cost)


class InfeasibleError(LaylineError):
    """No selection exists. `operators` holds the indices of some that cannot all be satisfied."""

    def __init__(self, message: str, operators: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.operators = tuple(operators)

    @classmethod
    def among(cls, problem: Problem, operators: Sequence[int], cause: str) -> InfeasibleError:
        names = ", ".join(problem.operators[index].name for index in operators[:12])
        more = f" and {len(operators) - 12} more" if len(operators) > 12 else ""
        return cls(f"infeasible: {cause} {names}{more}", operators)
