"""Building a problem from a dataflow graph."""

from collections.abc import Sequence
from typing import NamedTuple

from layline.solvers.layout.problem import MAX_COST, Matrix, Operator, Problem, Tensor


class Row(NamedTuple):
    """One way to run an operator."""

    layouts: Sequence[int]
    """One for each input, then one for each output."""
    cost: int
    rank: int = 0
    """The target's preference, lowest first. Only `rule` reads it."""
    usage: int = 0
    """Bytes kept alive during the operator's interval."""


def _check_cost(cost: int, name: str) -> None:
    if not 0 <= cost <= MAX_COST or cost != int(cost):
        raise ValueError(f"{name}: {cost} is not a whole number from 0 to 2^63 - 1")


class ProblemBuilder:
    """Collects tensors and operators, in any order. Every tensor that is used needs a producer."""

    def __init__(self) -> None:
        self._domains: list[int] = []
        self._operators: list[Operator] = []
        self._matrices: dict[Matrix, int] = {}
        self._tensors: list[tuple[str, Matrix]] = []
        self._sources: dict[int, int] = {}
        self._uses: dict[int, list[int]] = {}

    def tensor(self, name: str, conversions: Matrix) -> int:
        """Adds a tensor and returns its index. `conversions[produced][wanted]` is square."""
        matrix = tuple(tuple(c if c is None else int(c) for c in row) for row in conversions)
        if matrix not in self._matrices:
            for row in conversions:
                if len(row) != len(matrix):
                    raise ValueError(f"{name}: the conversion matrix is not square")
                for cost in row:
                    _check_cost(cost or 0, name)
            self._matrices[matrix] = len(self._matrices)
        self._tensors.append((name, matrix))
        return len(self._tensors) - 1

    def operator(
        self,
        name: str,
        inputs: Sequence[int],
        outputs: Sequence[int],
        rows: Sequence[Row],
        *,
        anchor: bool = False,
        interval: tuple[int, int] = (0, 0),
    ) -> int:
        """Adds an operator and returns its index. `inputs` may name a tensor more than once."""
        domains = [len(self._tensors[tensor][1]) for tensor in (*inputs, *outputs)]
        for row in rows:
            _check_cost(row.cost, name)
            if not all(0 <= x < size for x, size in zip(row.layouts, domains, strict=True)):
                raise ValueError(f"{name}: {row.layouts} names a layout that does not exist")
        variables = range(len(self._domains), len(self._domains) + len(domains))
        self._domains += domains
        for tensor, variable in zip(inputs, variables, strict=False):
            self._uses.setdefault(tensor, []).append(variable)
        for tensor, variable in zip(outputs, variables[len(inputs) :], strict=True):
            if self._sources.setdefault(tensor, variable) != variable:
                raise ValueError(f"{self._tensors[tensor][0]} has two producers")
        self._operators.append(
            Operator(
                name,
                variables,
                [[int(row.layouts[i]) for row in rows] for i in range(len(domains))],
                [int(row.cost) for row in rows],
                [int(row.rank) for row in rows],
                anchor,
                [int(row.usage) for row in rows],
                interval,
            )
        )
        return len(self._operators) - 1

    def build(self, usage_limit: int | None = None) -> Problem:
        tensors = []
        for index, uses in sorted(self._uses.items()):
            name, matrix = self._tensors[index]
            if index not in self._sources:
                raise ValueError(f"{name} has no producer")
            tensors.append(Tensor(name, self._sources[index], uses, self._matrices[matrix]))
        return Problem(self._domains, self._operators, tensors, list(self._matrices), usage_limit)
