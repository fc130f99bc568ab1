"""States the allocator's problem for one memory space, and explains its answer."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import combinations
from math import inf, prod

from xdsl.ir import Operation

from layline.dialects.diagnostics import error_at, location_of
from layline.dialects.memory.arenas import required_alignment
from layline.dialects.memory.liveness import Liveness, name_of
from layline.dialects.memory.spaces import Space
from layline.errors import LaylineError
from layline.solvers import allocation as solver
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.plan_memory.allocations import Allocation
from layline.transforms.plan_memory.spilling import spill, spill_cost

Ranges = Sequence[tuple[int, int]]

_SEARCH_STEPS = 200_000
_LARGEST_BUFFER = 1 << 48
_NAMED_BUFFERS = 8


class Placer:
    """Places buffers of one function in one space.

    `occupied` gives the addresses that an op needs for itself while it runs: a call needs those of
    its callee's buffers.
    """

    def __init__(
        self,
        space: Space,
        liveness: Liveness,
        typical_sizes: Callable[[], TypicalSizes],
        occupied: Mapping[Operation, Ranges],
        strategy: str,
    ) -> None:
        self.space, self._liveness, self._strategy = space, liveness, strategy
        # Made on demand: only then has the arithmetic behind sizes been hoisted out of loops.
        self._typical_sizes = cache(typical_sizes)
        self._occupied = [(op, *span) for op, ranges in occupied.items() for span in ranges]

    @property
    def floor(self) -> int:
        """The address above everything that is not ours to place."""
        return max((span[-1] for span in (*self.space.reserved, *self._occupied)), default=0)

    def size_of(self, allocation: Allocation) -> int:
        factors = (
            n if isinstance(n, int) else self._typical_sizes()(n) for n in allocation.factors
        )
        size = prod(max(factor, 0) for factor in factors)
        if size > _LARGEST_BUFFER and allocation.is_static:
            raise error_at(allocation.op, f"{allocation} is too large: {size} bytes")
        return min(size, _LARGEST_BUFFER)

    def place(self, allocations: Sequence[Allocation]) -> dict[Allocation, int]:
        """Offsets of static buffers, leaving out those that had to be spilled."""
        for allocation in allocations:
            self._check_requests(allocation)
        problem = solver.Problem(
            [*map(self._buffer, allocations), *self._fixed_buffers()],
            self.space.capacity,
            self.space.reserved,
            self.space.bank_bytes,
            _separations(allocations),
        )
        answer, spilled = self._solve(problem), ()
        if answer.status != "solved" and self.space.spill is not None:
            costs = [spill_cost(each, self.size_of(each), self._liveness) for each in allocations]
            costs += [inf] * len(self._occupied)
            spilled, answer = solver.choose_spills(problem, costs, self._strategy)
        if answer.status != "solved":
            raise self._failure(allocations, answer)
        offsets = dict(zip(allocations, answer.offsets, strict=False))
        for index in spilled:
            size = self.size_of(allocations[index])
            spill(allocations[index], self.space, f"its {size} bytes are the cheapest to move")
            del offsets[allocations[index]]
        return offsets

    def stacking_order(self, allocations: Sequence[Allocation]) -> list[Allocation]:
        """From the lowest to the highest in a good placement at representative sizes."""
        buffers = [self._buffer(allocation)._replace(bank=None) for allocation in allocations]
        offsets = self._solve(solver.Problem(buffers)).offsets
        return [allocations[i] for i in sorted(range(len(buffers)), key=offsets.__getitem__)]

    def _solve(self, problem: solver.Problem) -> solver.Allocation:
        # Greedy passes come close to the lowest peak in a fraction of the time that a search takes.
        if self._strategy == "auto":
            answer = solver.allocate(problem, "greedy", minimize=True)
            if answer.status != "timeout":
                return answer
        minimize = problem.capacity is None or self._strategy == "greedy"
        return solver.allocate(problem, self._strategy, minimize=minimize, steps=_SEARCH_STEPS)

    def _buffer(self, allocation: Allocation) -> solver.Buffer:
        return solver.Buffer(
            allocation.lifetime.start,
            allocation.lifetime.stop,
            self.size_of(allocation),
            required_alignment(allocation.op, self.space),
            allocation.requests.offset,
            bank=allocation.requests.bank if self.space.bank_bytes else None,
        )

    def _fixed_buffers(self) -> list[solver.Buffer]:
        position = self._liveness.position
        return [
            solver.Buffer(position[op], position[op] + 1, end - start, offset=start)
            for op, start, end in self._occupied
        ]

    def _check_requests(self, allocation: Allocation) -> None:
        offset, bank = allocation.requests.offset, allocation.requests.bank
        alignment = required_alignment(allocation.op, self.space)
        if offset is not None and offset % alignment:
            raise error_at(allocation.op, f"offset {offset} is not aligned to {alignment} bytes")
        if offset is not None and offset > _LARGEST_BUFFER:
            raise error_at(allocation.op, f"offset {offset} is too large")
        if bank is not None and bank >= self.space.banks:
            raise error_at(allocation.op, f"@{self.space.name} has no bank {bank}")

    def _failure(
        self, allocations: Sequence[Allocation], answer: solver.Allocation
    ) -> LaylineError:
        space, conflict = self.space.name, answer.conflict
        if conflict is None:
            return error_at(
                self._liveness.scope,
                f"strategy '{self._strategy}' gave up on fitting {len(allocations)} buffers in "
                f"@{space}; a placement may still exist",
            )
        ours = [allocations[i] for i in conflict.buffers if i < len(allocations)]
        ours.sort(key=self.size_of, reverse=True)
        named = [f"{each} ({self.size_of(each)} bytes)" for each in ours[:_NAMED_BUFFERS]]
        notes = [
            f"{place}: note: {name} is allocated here"
            for each, name in zip(ours, named, strict=False)
            if (place := location_of(each.op))
        ]
        if len(ours) > _NAMED_BUFFERS:
            named.append(f"{len(ours) - _NAMED_BUFFERS} more")
        if len(ours) < len(conflict.buffers):
            named.append("those of a called function")
        if conflict.moment is None:
            at, moment = ours[0].op if ours else self._liveness.scope, ""
        else:
            at = self._liveness.ops[conflict.moment]
            moment = f" at '{name_of(at)}'"
        message = f"buffers do not fit in @{space}{moment}: {conflict.reason}"
        if named:
            message += f"; they are {', '.join(named)}"
        return LaylineError(message, location_of(at), notes)


def _separations(allocations: Sequence[Allocation]) -> list[tuple[int, int]]:
    groups: dict[str, list[int]] = {}
    for index, allocation in enumerate(allocations):
        for tag in allocation.requests.apart:
            groups.setdefault(tag, []).append(index)
    return sorted({pair for group in groups.values() for pair in combinations(group, 2)})
