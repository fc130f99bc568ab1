"""The strategies that prove nothing: `local`, `greedy` and `rule`.

Each returns a row for every operator, and may leave an impossible conversion behind.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from heapq import heapify, heappop, heappush

from layline.solvers.layout.problem import Problem

_IMPOSSIBLE = 1 << 100
_MAX_VISITS = 8
"""Improvement stops after this many visits for each operator."""


class _Selection:
    """Rows for some of the operators, and what each row of another would add in conversions."""

    def __init__(self, problem: Problem) -> None:
        self.operators = problem.operators
        self.rows = [-1] * len(self.operators)
        self._tensors = problem.tensors
        self._matrices = [
            [[_IMPOSSIBLE if cost is None else cost for cost in row] for row in matrix]
            for matrix in problem.matrices
        ]
        self._produced = [-1] * len(self._tensors)
        self._wanted = [Counter[int]() for _ in self._tensors]
        # By operator, then tensor: the column that produces it, and the columns that use it.
        self._ports: list[dict[int, list]] = [{} for _ in self.operators]
        self.consumers: list[list[int]] = [[] for _ in self.operators]
        self.producers: list[list[int]] = [[] for _ in self.operators]
        owners = problem.owners.tolist()
        columns = {
            v: c for op in self.operators for v, c in zip(op.variables, op.columns, strict=True)
        }
        for index, tensor in enumerate(self._tensors):
            producer = owners[tensor.source]
            self._ports[producer][index] = [columns[tensor.source]]
            for use in tensor.uses:
                self._ports[owners[use]].setdefault(index, [None]).append(columns[use])
                self.consumers[producer].append(owners[use])
                self.producers[owners[use]].append(producer)

    def neighbours(self, op: int) -> list[int]:
        return self.consumers[op] + self.producers[op]

    def assign(self, op: int, row: int) -> None:
        """A row of -1 takes the operator out."""
        before, self.rows[op] = self.rows[op], row
        for tensor, (source, *uses) in self._ports[op].items():
            if source is not None:
                self._produced[tensor] = source[row] if row >= 0 else -1
            wanted = self._wanted[tensor]
            for column in uses:
                if before >= 0:
                    wanted[column[before]] -= 1
                    if not wanted[column[before]]:
                        del wanted[column[before]]
                if row >= 0:
                    wanted[column[row]] += 1

    def conversions(self, op: int) -> list[int]:
        """For each row of `op`, which must be out."""
        totals = [0] * len(self.operators[op].costs)
        for tensor, (source, *uses) in self._ports[op].items():
            matrix, wanted = self._matrices[self._tensors[tensor].matrix], self._wanted[tensor]
            if source is None:
                if self._produced[tensor] < 0:
                    continue
                prices = matrix[self._produced[tensor]]
                if len(uses) == 1:
                    added = [0 if layout in wanted else prices[layout] for layout in uses[0]]
                else:
                    asked = [set(row) - wanted.keys() for row in zip(*uses, strict=True)]
                    added = [sum(prices[layout] for layout in row) for row in asked]
            elif uses:
                rows = zip(source, *uses, strict=True)
                added = [sum(matrix[a][b] for b in {*own, *wanted}) for a, *own in rows]
            else:
                added = [sum([matrix[a][b] for b in wanted]) for a in source]
            totals = [a + b for a, b in zip(totals, added, strict=True)]
        return totals

    def totals(self, op: int, conversions: list[int]) -> list[int]:
        return [a + b for a, b in zip(conversions, self.operators[op].costs, strict=True)]

    def choose(self, op: int, scores_of: Callable[[int, list[int]], list]) -> bool:
        """Gives `op` the row with the least score. Says whether that is a change."""
        before = self.rows[op]
        self.assign(op, -1)
        scores = scores_of(op, self.conversions(op))
        least = min(scores)
        self.assign(op, before if before >= 0 and scores[before] == least else scores.index(least))
        return self.rows[op] != before

    def improve(self, ops: Iterable[int], scores_of: Callable[[int, list[int]], list]) -> None:
        """Lets `ops` choose again, each after a change next to it, until none wants to."""
        queue = deque(ops)
        movable, queued = set(queue), set(queue)
        for _ in range(_MAX_VISITS * len(queue)):
            if not queue:
                return
            op = queue.popleft()
            if self.choose(op, scores_of):
                woken = [n for n in self.neighbours(op) if n in movable and n not in queued]
                queue += dict.fromkeys(woken)
                queued.update(woken)
            queued.remove(op)

    def topological_order(self) -> list[int]:
        """Breaks a cycle, which a problem file may have, at its first operator."""
        waiting = [len(producers) for producers in self.producers]
        heap = [(count > 0, op) for op, count in enumerate(waiting)]
        heapify(heap)
        order: dict[int, None] = {}
        while heap:
            if (op := heappop(heap)[1]) not in order:
                order[op] = None
                for consumer in self.consumers[op]:
                    waiting[consumer] -= 1
                    if not waiting[consumer]:
                        heappush(heap, (False, consumer))
        return list(order)


def local(problem: Problem) -> list[int]:
    """Each operator's cheapest row, whatever its neighbours do."""
    return [op.costs.index(min(op.costs)) for op in problem.operators]


def greedy(problem: Problem) -> list[int]:
    """The cheapest row given the producers, in order; then single changes that lower the total."""
    selection = _Selection(problem)
    order = selection.topological_order()
    for op in order:
        selection.choose(op, selection.totals)
    selection.improve(reversed(order), selection.totals)
    return selection.rows


def improved(problem: Problem, rows: list[int]) -> list[int]:
    """`rows` after single changes that lower the total or remove an impossible conversion."""
    selection = _Selection(problem)
    for op, row in enumerate(rows):
        selection.assign(op, row)
    selection.improve(range(len(rows)), selection.totals)
    return selection.rows


def _anchors(problem: Problem) -> list[bool]:
    """Where none is marked: operators whose rows differ by more than a typical conversion."""
    marked = [op.anchor for op in problem.operators]
    if any(marked):
        return marked
    prices = sorted(problem.matrix_costs[problem.matrix_costs > 0].tolist()) or [0]
    return [max(op.costs) - min(op.costs) > prices[len(prices) // 2] for op in problem.operators]


def rule(problem: Problem) -> list[int]:
    """Anchors take their preferred rows, and layouts spread from them, breadth first.

    Any other operator takes the row that converts least, and is then revisited so that pairs of
    conversions cancel. Operator costs only break ties between equal preferences.
    """
    selection, anchors = _Selection(problem), _anchors(problem)

    def preference(index: int, conversions: list[int]) -> list[tuple[int, ...]]:
        op = problem.operators[index]
        rows = zip(conversions, op.ranks or [0] * len(op.costs), op.costs, strict=True)
        if anchors[index]:
            return [(moved // _IMPOSSIBLE, rank, cost, moved) for moved, rank, cost in rows]
        return list(rows)

    order = selection.topological_order()
    for op in order:
        if len(problem.operators[op].costs) == 1:
            selection.assign(op, 0)
    reached = [False] * len(order)
    for seeds in [[op for op in order if anchors[op]], *([op] for op in order)]:
        queue = deque(seeds)
        while queue:
            if not reached[op := queue.popleft()]:
                reached[op] = True
                selection.choose(op, preference)
                queue += selection.neighbours(op)
    selection.improve(order, preference)
    return selection.rows


HEURISTICS = {"greedy": greedy, "local": local, "rule": rule}
