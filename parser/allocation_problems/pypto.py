"""PyPTO's captures: version 1 of the problem schema of github.com/tonibohnlein/dsa-solver.

Only hard constraints are read. Reuse and bank costs, and the objective, are left aside.
"""

import math
from collections.abc import Iterable

from layline.parser.allocation_problems.rows import ProblemFile, Row
from layline.parser.layout_problems.document import Document, Path
from layline.solvers.allocation import Buffer, Gap, Problem
from layline.solvers.allocation.problem import LIMIT

MAX_SEPARATIONS = 1 << 22
"""Of those that exclusive pins imply: one for each such pin and each other buffer."""

_BUFFERS, _POOLS = ("problem", "buffers"), ("problem", "pools")
_CONSTRAINTS = ("problem", "constraints")
_KINDS = ("colocations", "separations", "temporal_exclusions", "pinned_allocations")


def _alive_in(intervals: Iterable[tuple[int, int]], size: int, alignment: int) -> Buffer:
    """A buffer that is alive in the union of the intervals."""
    ordered = sorted(intervals)
    lower, upper = ordered[0] if ordered else (0, 0)
    gaps: list[Gap] = []
    for start, end in ordered[1:]:
        if upper < start:
            gaps.append(Gap(upper, start))
        upper = max(upper, end)
    return Buffer(lower, upper, size, alignment, gaps=tuple(gaps))


class _Capture:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.pools = self._by_id(_POOLS)
        self.buffers = self._by_id(_BUFFERS)

    def entries(self, path: Path, optional: bool = False) -> list[Path]:
        values = self.document.get(path, list, [] if optional else ...)
        return [(*path, index) for index in range(len(values))]

    def _by_id(self, path: Path) -> dict[int, Path]:
        found: dict[int, Path] = {}
        for entry in self.entries(path):
            if found.setdefault(self.document.number((*entry, "id")), entry) != entry:
                raise self.document.error((*entry, "id"), "repeats an earlier id")
        return found

    def reference(self, path: Path, known: dict[int, Path]) -> int:
        if (number := self.document.number(path)) not in known:
            raise self.document.error(path, f"refers to the id {number}, which is not defined")
        return number

    def range(self, path: Path, start: str, end: str, least: int = 0) -> tuple[int, int]:
        first = self.document.number((*path, start), LIMIT, least)
        return first, self.document.number((*path, end), LIMIT, first)

    def pool_of(self, buffer: int) -> int:
        path = (*self.buffers[buffer], "allowed_pools")
        if len(self.document.items(path)) != 1:
            raise self.document.error(path, "must name one pool; choosing is not supported")
        return self.reference((*path, 0), self.pools)

    def choose_pool(self, wanted: str | None) -> int:
        names = {n: self.document.get((*at, "name"), str, str(n)) for n, at in self.pools.items()}
        if wanted is None:
            chosen = {self.pool_of(buffer) for buffer in self.buffers} or set(list(names)[:1])
        else:
            chosen = {number for number, name in names.items() if wanted in (str(number), name)}
        if len(chosen) != 1:
            raise self.document.error(_POOLS, f"needs --pool, one of: {', '.join(names.values())}")
        return chosen.pop()

    def intervals(self, buffer: int) -> list[tuple[int, int]]:
        entries = self.entries((*self.buffers[buffer], "live_intervals"))
        return [self.range(entry, "lower", "upper", 1 - LIMIT) for entry in entries]

    def merged(self, members: list[int]) -> Buffer:
        """The one allocation that buffers share: as large as the largest, while any is alive."""
        paths = [self.buffers[member] for member in members]
        return _alive_in(
            (interval for member in members for interval in self.intervals(member)),
            max(self.document.number((*path, "size"), LIMIT) for path in paths),
            math.lcm(*(self.document.number((*path, "alignment"), LIMIT, 1) for path in paths)),
        )

    def pairs(self, kind: str) -> list[tuple[Path, int, int]]:
        return [
            (
                entry,
                self.reference((*entry, "first"), self.buffers),
                self.reference((*entry, "second"), self.buffers),
            )
            for entry in self.entries((*_CONSTRAINTS, kind), optional=True)
        ]

    def colocated(self, pool: int) -> list[list[int]]:
        """The pool's buffers, in groups that must have one offset."""
        group = {buffer: [buffer] for buffer in self.buffers}
        for entry, first, second in self.pairs("colocations"):
            if self.pool_of(first) != self.pool_of(second):
                raise self.document.error(entry, "joins buffers of different pools")
            small, large = sorted((group[first], group[second]), key=len)
            if small is not large:
                large += small
                group |= dict.fromkeys(small, large)
        return [g for buffer, g in group.items() if g[0] == buffer and self.pool_of(buffer) == pool]


def read_pypto(text: str, file: str, pool_name: str | None) -> ProblemFile:
    document = Document(text, file)
    if document.get(("schema_version",), default=1) != 1:
        raise document.error(("schema_version",), "must be 1")
    for kind in document.get(_CONSTRAINTS, dict):
        if kind not in _KINDS:
            raise document.error((*_CONSTRAINTS, kind), "is not a known kind of constraint")
    capture = _Capture(document)
    pool = capture.choose_pool(pool_name)
    groups = capture.colocated(pool)
    slot = {buffer: index for index, group in enumerate(groups) for buffer in group}
    buffers = [capture.merged(group) for group in groups]

    for entry, first, second in capture.pairs("temporal_exclusions"):
        if first in slot and second in slot and slot[first] != slot[second]:
            raise document.error(entry, "is not supported; give the buffers disjoint intervals")
    separations: list[tuple[int, int]] = []
    for entry, first, second in capture.pairs("separations"):
        if first in slot and second in slot:
            if slot[first] == slot[second]:
                raise document.error(entry, "separates buffers that have one offset")
            separations.append((slot[first], slot[second]))
    exclusive: set[int] = set()
    for entry in capture.entries((*_CONSTRAINTS, "pinned_allocations"), optional=True):
        buffer = capture.reference((*entry, "buffer"), capture.buffers)
        if document.number((*entry, "pool")) != capture.pool_of(buffer):
            raise document.error((*entry, "pool"), "is not the pool of that buffer")
        if (index := slot.get(buffer)) is not None:
            offset = document.number((*entry, "offset"), LIMIT)
            if buffers[index].offset not in (None, offset):
                raise document.error(entry, "contradicts an earlier pin")
            buffers[index] = buffers[index]._replace(offset=offset)
            if document.get((*entry, "exclusive_for_all_time"), bool, False):
                exclusive.add(index)
            if len(exclusive) * len(buffers) > MAX_SEPARATIONS:
                raise document.error(entry, f"makes over {MAX_SEPARATIONS:,} pairs to separate")
    separations += [(a, b) for a in sorted(exclusive) for b in range(len(buffers)) if a != b]

    limit = (*capture.pools[pool], "capacity")
    capacity = None if document.get(limit) is None else document.number(limit, 1 << 64)
    ranges = capture.entries((*capture.pools[pool], "reserved_ranges"))
    reserved = [capture.range(entry, "begin", "end") for entry in ranges]
    rows = [Row(str(b), capture.merged([b]), slot[b]) for b in capture.buffers if b in slot]
    return ProblemFile(Problem(buffers, capacity, reserved, separations=separations), rows)
