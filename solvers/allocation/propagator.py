"""What follows from placing a buffer at its lowest free offset, or banning it from there.

The reasoning is about the placements with the least sum of size times offset, of which there is
one if there is any. In those no buffer can move down: one that is not at its lowest free offset
is kept from it by a buffer that is still unplaced.

Every change goes on a trail, with the range of sections whose buffers caused it. A failure is
explained by such a range, and placements that changed nothing in it are jumped over.
"""

from layline.solvers.allocation.geometry import lowest_legal
from layline.solvers.allocation.native import kernel
from layline.solvers.allocation.problem import LIMIT
from layline.solvers.allocation.state import PLACED, TRAIL_ENTRY, State

# Why a buffer's bounds changed.
DECIDED, PUSHED, INFERRED = range(3)


@kernel
def _change(s: State, b: int, rest: int, bound: int, cause: int, left: int, right: int) -> None:
    n = s.trail_size[0]
    s.trail[n], s.trail[n + 1], s.trail[n + 2] = b, s.rest[b], s.bound[b]
    s.trail[n + 3], s.trail[n + 4], s.trail[n + 5] = cause, left, right
    s.trail_size[0] = n + TRAIL_ENTRY
    s.rest[b], s.bound[b] = rest, bound
    s.dirty[0], s.dirty[1] = min(s.dirty[0], s.first[b]), max(s.dirty[1], s.last[b])


@kernel
def fail(s: State, left: int, right: int, section: int) -> bool:
    s.conflict[0], s.conflict[1], s.failed_section[0] = left, right, section
    return False


@kernel
def _clearance(at: int, over: int, under: int, grain: int, other: int) -> int:
    """`other`, or the next offset that clears a buffer at `at` if they collide."""
    end = at + over
    if grain > 1:
        at, end = at - at % grain, end + -end % grain
    return end if at - under < other < end else other


@kernel
def _settle(s: State, b: int, at: int) -> int:
    """The first offset from `at` that is legal and free."""
    while True:
        if s.fussy[b]:
            at = lowest_legal(at, s.size[b], s.alignment[b], s.bank_size[0], s.reserved)
        start = at
        if s.holes[0]:
            for e in range(s.edge_start[b], s.edge_start[b + 1]):
                c = s.neighbour[e]
                if s.bound[c] == PLACED or s.rest[c] == s.highest[c]:  # Placed, or pinned.
                    at = _clearance(s.rest[c], s.under[e], s.over[e], s.grain[e], at)
        if at == start:
            return at


@kernel
def _fits(s: State, b: int, at: int) -> bool:
    return at <= s.highest[b] and at + s.size[b] <= s.capacity[0]


@kernel
def place(s: State, b: int) -> bool:
    """Puts `b` at its lowest free offset, and lifts the neighbours that wanted the room."""
    at = s.rest[b]
    _change(s, b, at, PLACED, DECIDED, LIMIT, 0)
    s.following[s.preceding[b]], s.preceding[s.following[b]] = s.following[b], s.preceding[b]
    saved = s.old_heights_size[0]
    for p in range(s.piece_start[b], s.piece_start[b + 1]):
        top, bulk = at + s.top[p], s.bulk[p]
        for section in range(s.begin[p], s.end[p]):
            s.old_heights[saved] = s.height[section]
            saved += 1
            s.height[section] = max(s.height[section], top)
            s.remaining[section] -= bulk
    s.old_heights_size[0] = saved

    for e in range(s.edge_start[b], s.edge_start[b + 1]):
        c = s.neighbour[e]
        if s.bound[c] == PLACED:
            continue
        old = s.rest[c]
        rest = _clearance(at, s.over[e], s.under[e], s.grain[e], old)
        if rest == old:
            continue
        if s.holes[0] or s.fussy[c]:
            rest = _settle(s, c, rest)
        bound = rest
        if s.bound[c] > old and old == at and s.kind[c] == s.kind[b] and s.kind[b] >= 0:
            # Right on top of `b` it could trade places with `b`, and that has failed.
            bound += s.unit[0] if rest == at + s.size[b] else 0
        if s.holes[0]:  # Its other placed neighbours had a say.
            _change(s, c, rest, bound, PUSHED, s.left[c], s.right[c])
        else:
            _change(s, c, rest, bound, PUSHED, LIMIT, 0)
        if not _fits(s, c, bound):
            return fail(s, s.left[c], s.right[c], -1)
    return True


@kernel
def _unplace(s: State, b: int) -> None:
    s.following[s.preceding[b]] = s.preceding[s.following[b]] = b
    saved = s.old_heights_size[0]
    for p in range(s.piece_start[b + 1] - 1, s.piece_start[b] - 1, -1):
        bulk = s.bulk[p]
        for section in range(s.end[p] - 1, s.begin[p] - 1, -1):
            saved -= 1
            s.height[section] = s.old_heights[saved]
            s.remaining[section] += bulk
    s.old_heights_size[0] = saved


@kernel
def _bound_on_a_neighbour(s: State, b: int) -> int:
    """How low `b` can be if an unplaced neighbour takes its lowest free offset."""
    best, rest = PLACED, s.rest[b]
    for e in range(s.edge_start[b], s.edge_start[b + 1]):
        low = s.bound[s.neighbour[e]]
        if low < rest + s.over[e] + s.grain[e] - 1 and low + s.under[e] < best:
            best, s.support[b] = low + s.under[e], e
    return max(best, rest + s.unit[0])


@kernel
def ban(s: State, b: int) -> bool:
    """Records that `b` is not at its lowest free offset, because of the current conflict."""
    at = s.rest[b]
    left, right = min(s.conflict[0], s.left[b]), max(s.conflict[1], s.right[b])
    bound = _bound_on_a_neighbour(s, b)
    if s.overhangs[b] and bound < PLACED:
        # What it rests on may be placed after it, so it has to try each offset in turn.
        at = bound = _settle(s, b, bound)
    if not _fits(s, b, bound):
        return fail(s, left, right, -1)
    _change(s, b, at, bound, INFERRED, left, right)
    if s.kind[b] >= 0:
        for e in range(s.edge_start[b], s.edge_start[b + 1]):
            c = s.neighbour[e]
            if s.kind[c] == s.kind[b] and s.size[c] == s.size[b] and s.bound[c] == s.rest[c] == at:
                _change(s, c, at, at + s.unit[0], INFERRED, left, right)
    return True


@kernel
def _has_room(s: State, section: int) -> bool:
    """Whether the unplaced bytes of a section fit above the lowest of their bounds."""
    floor, capacity = PLACED, s.capacity[0]
    for m in range(s.member_start[section], s.member_start[section + 1]):
        p = s.members[m]
        if s.bound[s.owner[p]] + s.bottom[p] < floor:
            floor, s.witness[section] = s.bound[s.owner[p]] + s.bottom[p], p
    if floor == PLACED:
        return True
    needed = floor + s.remaining[section]
    if s.height[section] > floor:
        for m in range(s.member_start[section], s.member_start[section + 1]):
            p = s.members[m]
            if s.bound[s.owner[p]] == PLACED:
                at = s.rest[s.owner[p]]
                needed += max(at + s.top[p] - max(at + s.bottom[p], floor), 0)
        r = 0
        while s.reserved[r] < capacity:
            begin = s.reserved[r] + -s.reserved[r] % s.grid[0]  # Padding may reach into a range.
            needed += max(min(s.reserved[r + 1], capacity) - max(begin, floor), 0)
            r += 2
    return needed <= capacity


@kernel
def propagate(s: State) -> bool:
    """Raises the bounds of banned buffers, then checks the sections in which bounds changed."""
    head = s.buffers[0]
    b = s.following[head]
    while b != head and s.left[b] < s.dirty[1]:
        if s.bound[b] > s.rest[b]:
            e = s.support[b]
            low = s.bound[s.neighbour[e]]
            if low + s.under[e] > s.bound[b] or low >= s.rest[b] + s.over[e]:
                bound = _bound_on_a_neighbour(s, b)
                if not _fits(s, b, bound):
                    return fail(s, s.left[b], s.right[b], -1)
                if bound > s.bound[b]:
                    _change(s, b, s.rest[b], bound, INFERRED, s.left[b], s.right[b])
        b = s.following[b]

    capacity = s.capacity[0]
    for section in range(s.dirty[0], s.dirty[1]):
        p = s.witness[section]
        if p >= 0:
            floor = max(s.bound[s.owner[p]] + s.bottom[p], s.height[section])
            if floor + s.remaining[section] <= capacity:
                continue
        if not _has_room(s, section):
            return fail(s, section, section + 1, section)
    s.dirty[0], s.dirty[1] = LIMIT, 0
    return True


@kernel
def undo(s: State) -> int:
    """Takes back changes up to the last placement that has a part in the conflict.

    Returns that buffer, or -1 if there is none: then the conflict follows from the problem alone.
    """
    left, right = s.conflict[0], s.conflict[1]
    n, culprit, involved = s.trail_size[0], -1, False
    while n > 0 and culprit < 0:
        n -= TRAIL_ENTRY
        b, cause = s.trail[n], s.trail[n + 3]
        s.rest[b], s.bound[b] = s.trail[n + 1], s.trail[n + 2]
        if s.left[b] < right and left < s.right[b]:
            left, right = min(left, s.trail[n + 4]), max(right, s.trail[n + 5])
            involved = involved or cause != INFERRED
        if cause == DECIDED:
            _unplace(s, b)
            if involved:
                culprit = b
    s.trail_size[0], s.conflict[0], s.conflict[1] = n, left, right
    s.dirty[0], s.dirty[1] = LIMIT, 0
    return culprit


@kernel
def retreat(s: State, placements: int) -> None:
    """Takes back the last few placements, or everything if there are fewer."""
    while placements > 0 and s.trail_size[0] > 0:
        fail(s, 0, s.sections[0], -1)
        undo(s)
        placements -= 1
    s.dirty[0], s.dirty[1] = 0, s.sections[0]
