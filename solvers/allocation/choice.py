"""Which buffer to place next. The two searches differ only in this."""

from layline.solvers.allocation.native import kernel
from layline.solvers.allocation.state import PLACED, POINT, State

_SNUG = 2 * POINT  # The reward for touching a wall, and for being level with a neighbour.
_BLAME = 3 * POINT // 2  # What the buffer that failed most in an attempt gains.


@kernel
def draw(s: State, below: int) -> int:
    """A pseudo-random number, by Park and Miller's generator."""
    s.random[0] = s.random[0] * 48271 % 2147483647
    return s.random[0] % below


@kernel
def phase_end(s: State) -> int:
    """The first section from which on no unplaced buffer depends on the earliest one."""
    head = s.buffers[0]
    b = s.following[head]
    right = s.right[b]
    while b != head and s.left[b] < right:
        right = max(right, s.right[b])
        b = s.following[b]
    return right


@kernel
def blame(s: State) -> None:
    """Notes the buffers that found no room, so that they are placed sooner."""
    section, largest = s.failed_section[0], -1
    if section >= 0:
        for m in range(s.member_start[section], s.member_start[section + 1]):
            b = s.owner[s.members[m]]
            if s.bound[b] != PLACED:
                s.blamed[b] += 1
                if largest < 0 or s.size[b] > s.size[largest]:
                    largest = b
    s.promoted[0] = largest


@kernel
def rank(s: State) -> None:
    """Scores the buffers for a new attempt, with new weights so that attempts differ."""
    most = 1
    for b in range(s.buffers[0]):
        most = max(most, s.blamed[b])
    size_percent, noise = 50 + draw(s, 120), POINT // 5 + draw(s, 2 * POINT // 3)
    s.rule[0] = draw(s, 10)
    if s.telamalloc[0]:
        s.rule[0], noise = 0, noise if s.attempts[0] else 1
    for b in range(s.buffers[0]):
        s.blame[b] = s.blame[b] * 9 // 10 + s.blamed[b] * _BLAME // most
        s.blamed[b] = 0
        s.score[b] = s.blame[b] + draw(s, noise) + draw(s, noise)
        if not s.telamalloc[0]:
            s.score[b] += s.log_lifetime[b] + s.log_size[b] * size_percent // 100


@kernel
def _gather_lowest(s: State) -> int:
    """Lists the buffers that could go on the lowest floor of the first phase; returns how many."""
    head = s.buffers[0]
    b = s.following[head]
    right, floor, found = s.right[b], PLACED, 0
    while b != head and s.left[b] < right:
        right = max(right, s.right[b])
        if s.bound[b] <= floor and s.bound[b] == s.rest[b]:
            if s.bound[b] < floor:
                floor, found = s.bound[b], 0
            s.candidates[found] = b
            found += 1
        b = s.following[b]
    return found


@kernel
def _gather_phase(s: State) -> int:
    """Lists the buffers of the first phase that are not banned; returns how many."""
    head, end, found = s.buffers[0], phase_end(s), 0
    b = s.following[head]
    while b != head and s.left[b] < end:
        if s.bound[b] == s.rest[b]:
            s.candidates[found] = b
            found += 1
        b = s.following[b]
    return found


@kernel
def _choose_like_telamalloc(s: State) -> int:
    """A pinned buffer, the last to find no room, or else the longest-lived of the most contended.

    After a failure it is the largest instead, and after another the one of largest area. A free
    choice leaves holes that a tight problem cannot afford, so most restarts keep to the floor.
    """
    found = _gather_phase(s) if s.attempts[0] % 8 == 1 else _gather_lowest(s)
    rule, best, best_score = s.rule[0] % 3, -1, -1
    for i in range(found):
        b = s.candidates[i]
        if b == s.promoted[0] or s.rest[b] == s.highest[b]:
            return b
        score = s.score[b] + s.contention[b] * 128 * POINT
        score += s.log_lifetime[b] * (rule != 1) + s.log_size[b] * (rule != 0)
        if score > best_score:
            best, best_score = b, score
    return best


@kernel
def _tightest_section(s: State, found: int) -> int:
    """The section that leaves the candidates least choice, or -1 to let all of them compete."""
    left, right = s.sections[0], 0
    for i in range(found):
        b = s.candidates[i]
        s.coverage[s.first[b]] += 1
        s.coverage[s.last[b]] -= 1
        left, right = min(left, s.first[b]), max(right, s.last[b])
    room, rule, many = s.capacity[0] - s.rest[s.candidates[0]], s.rule[0], s.buffers[0]
    covering, tightest, least = 0, -1, PLACED
    for section in range(left, right):
        covering += s.coverage[section]
        s.coverage[section] = 0
        slack = room - s.remaining[section]
        if slack <= 0:
            freedom = covering
        elif rule == 0:
            freedom = PLACED
        elif rule == 1:
            freedom = covering + many * min(slack, PLACED // 2 // many)
        else:
            freedom = covering + many
        if covering and freedom < least:
            least, tightest = freedom, section
    s.coverage[right] = 0
    return tightest


@kernel
def _snugness(s: State, b: int, section: int) -> int:
    """The reward for how `b` meets the skyline in a section beside it."""
    if section < 0 or section == s.sections[0] or s.remaining[section] <= 0:
        return _SNUG
    height = s.height[section]
    return _SNUG * (height > s.rest[b]) + _SNUG * (height == s.rest[b] + s.size[b])


@kernel
def _choose_lowest(s: State) -> int:
    """The best buffer for the tightest section of the lowest floor."""
    found = _gather_lowest(s)
    if found == 0:
        return -1
    for i in range(found):
        b = s.candidates[i]
        if found == 1 or s.worked[b] == s.rest[b]:
            return b
    section, best, best_score = _tightest_section(s, found), -1, -1
    for i in range(found):
        b = s.candidates[i]
        if section < 0 or s.first[b] <= section < s.last[b]:
            score = s.score[b] + _snugness(s, b, s.first[b] - 1) + _snugness(s, b, s.last[b])
            if score > best_score:
                best, best_score = b, score
    return best


@kernel
def choose(s: State) -> int:
    """An unplaced buffer that is not banned, or -1 if the first phase has none."""
    return _choose_like_telamalloc(s) if s.telamalloc[0] else _choose_lowest(s)
