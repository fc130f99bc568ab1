"""The state of the banks and of a controller's queues, which every kind of machine shares.

This is compiled to machine code, so it works on flat arrays of integers and allocates nothing.
"""

from typing import Any, NamedTuple

from layline.solvers.allocation.native import kernel
from layline.targets.pim.timing.rules import (
    ACT,
    ALL_BANKS,
    BANK_PAIR,
    BARRIER,
    LEVELS,
    NO_BANK,
    RANK,
    RD,
    REF,
    SAME_BANK,
    WR,
)

# The entries of `State.settings`.
(
    CHANNELS,
    BANKS,
    BANKS_PER_GROUP,
    PSEUDO_CHANNELS,
    UNITS,
    COMMANDS,
    DEPTH,
    FOUR_ACTIVATES,
    REFRESH_PERIOD,
    CLOSES_FIRST,
    PROTECTS_HITS,
    SELF_CLOSING,
) = range(12)

# The entries of each channel in `State.status`.
(
    COMMON_ROW,
    WAKE,
    WRITING,
    READS_DONE,
    WRITES_DONE,
    REFRESHES,
    NEXT_REFRESH,
    IN_REGISTER_MODE,
    UNSENT,
    FRUITLESS,
    STATUS,
) = range(11)

PIM_QUEUE, READ_QUEUE, WRITE_QUEUE, OPENED_QUEUE, QUEUES = range(5)
"""A read or write moves to the last queue once its row has been opened for it."""

CLOSED, MIXED = -1, -2
NEVER = 1 << 62

# A request is one integer: its command, and above that its bank, row and column.
BANK_SHIFT, ROW_SHIFT, COLUMN_SHIFT = 6, 17, 47


class State(NamedTuple):
    settings: Any
    reach: Any
    latency: Any
    registers: Any
    blocks: Any
    rule_starts: Any
    rules: Any
    """For each command, triples of a level, a later command and a delay."""
    units: Any
    """For each bank and level, the unit that holds it."""
    requests: Any
    targets: Any
    """Each request's channel. For AiM, a mask of channels."""
    repeats: Any
    ready: Any
    """For each channel, unit and command, the first cycle at which it may be issued."""
    activates: Any
    """For each channel and unit, the times of the latest four."""
    open_rows: Any
    status: Any
    queues: Any
    lengths: Any
    issued: Any


@kernel
def command_of(request: int) -> int:
    return request & ((1 << BANK_SHIFT) - 1)


@kernel
def bank_of(request: int) -> int:
    return (request >> BANK_SHIFT) & ((1 << (ROW_SHIFT - BANK_SHIFT)) - 1)


@kernel
def row_of(request: int) -> int:
    return (request >> ROW_SHIFT) & ((1 << (COLUMN_SHIFT - ROW_SHIFT)) - 1)


@kernel
def queue_start(s: State, channel: int, queue: int) -> int:
    return (channel * QUEUES + queue) * s.settings[DEPTH]


@kernel
def length(s: State, channel: int, queue: int) -> int:
    return s.lengths[channel * QUEUES + queue]


@kernel
def push(s: State, channel: int, queue: int, request: int) -> bool:
    count = length(s, channel, queue)
    if count == s.settings[DEPTH]:
        return False
    s.queues[queue_start(s, channel, queue) + count] = request
    s.lengths[channel * QUEUES + queue] = count + 1
    s.status[channel * STATUS + WAKE] = 0
    return True


@kernel
def remove(s: State, channel: int, queue: int, position: int) -> None:
    start = queue_start(s, channel, queue)
    for later in range(start + position + 1, start + length(s, channel, queue)):
        s.queues[later - 1] = s.queues[later]
    s.lengths[channel * QUEUES + queue] -= 1
    s.status[channel * STATUS + WAKE] = 0


@kernel
def queue_for(command: int) -> int:
    return READ_QUEUE if command == RD else WRITE_QUEUE if command == WR else PIM_QUEUE


@kernel
def _reached(s: State, reach: int, bank: int) -> tuple[int, int]:
    """The first bank within reach, and the distance to each next one."""
    if reach == ALL_BANKS:
        stride = 1
    elif reach == SAME_BANK:
        stride = s.settings[BANKS_PER_GROUP]
    elif reach == BANK_PAIR:
        stride = s.settings[BANKS] // s.settings[PSEUDO_CHANNELS]
    else:
        stride = s.settings[BANKS]
    return bank & (stride - 1), stride


@kernel
def next_step(s: State, channel: int, request: int) -> int:
    """The request's own command, or the precharge or activate that must come before it."""
    command, row = command_of(request), row_of(request)
    reach, common = s.reach[command], s.status[channel * STATUS + COMMON_ROW]
    if reach == NO_BANK or common == row:
        return command
    if common != MIXED:
        return 2 * reach + (common != CLOSED)
    bank, stride = _reached(s, reach, bank_of(request))
    step = command
    while bank < s.settings[BANKS]:
        current = s.open_rows[channel * s.settings[BANKS] + bank]
        if current == CLOSED:
            step = 2 * reach
            if not s.settings[CLOSES_FIRST]:
                break
        elif current != row:
            return 2 * reach + 1
        bank += stride
    return step


@kernel
def is_ready(s: State, channel: int, command: int, bank: int, now: int) -> bool:
    """If it is not, the channel is woken when it is."""
    time = 0
    for level in range(LEVELS):
        unit = channel * s.settings[UNITS] + s.units[bank * LEVELS + level]
        time = max(time, s.ready[unit * s.settings[COMMANDS] + command])
    if time > now:
        s.status[channel * STATUS + WAKE] = min(s.status[channel * STATUS + WAKE], time)
    return time <= now


@kernel
def set_rows(s: State, channel: int, reach: int, bank: int, row: int) -> None:
    bank, stride = _reached(s, reach, bank)
    while bank < s.settings[BANKS]:
        s.open_rows[channel * s.settings[BANKS] + bank] = row
        bank += stride
    common = row
    for other in range(s.settings[BANKS]):
        if s.open_rows[channel * s.settings[BANKS] + other] != row:
            common = MIXED
            break
    s.status[channel * STATUS + COMMON_ROW] = common


@kernel
def issue(s: State, channel: int, command: int, request: int, now: int) -> None:
    bank, first_unit = bank_of(request), channel * s.settings[UNITS]
    for rule in range(s.rule_starts[command], s.rule_starts[command + 1]):
        unit = first_unit + s.units[bank * LEVELS + s.rules[3 * rule]]
        slot = unit * s.settings[COMMANDS] + s.rules[3 * rule + 1]
        s.ready[slot] = max(s.ready[slot], now + s.rules[3 * rule + 2])
    if command == ACT:
        rank = first_unit + s.units[bank * LEVELS + RANK]
        for age in range(3):
            s.activates[4 * rank + age] = s.activates[4 * rank + age + 1]
        s.activates[4 * rank + 3] = now
        if s.activates[4 * rank]:
            slot = rank * s.settings[COMMANDS] + ACT
            s.ready[slot] = max(s.ready[slot], s.activates[4 * rank] + s.settings[FOUR_ACTIVATES])
    if command < REF:
        set_rows(s, channel, command >> 1, bank, CLOSED if command & 1 else row_of(request))
    elif command == s.settings[SELF_CLOSING]:
        set_rows(s, channel, ALL_BANKS, bank, CLOSED)
    s.issued[command] += 1
    s.status[channel * STATUS + WAKE] = 0


@kernel
def finish_read(s: State, channel: int, time: int) -> None:
    """Reads return in order, one in a cycle."""
    done = channel * STATUS + READS_DONE
    s.status[done] = max(s.status[done] + 1, time)


@kernel
def serve(s: State, channel: int, queue: int, position: int, now: int) -> None:
    """Issues the next step of a request."""
    request = s.queues[queue_start(s, channel, queue) + position]
    step = next_step(s, channel, request)
    issue(s, channel, step, request, now)
    s.status[channel * STATUS + FRUITLESS] += 1
    if step == command_of(request):
        s.status[channel * STATUS + FRUITLESS] = 0
        remove(s, channel, queue, position)
        if step == RD or s.blocks[step]:
            finish_read(s, channel, now + s.latency[step])
        else:
            done = channel * STATUS + WRITES_DONE
            s.status[done] = max(s.status[done], now + s.latency[step])
    elif step == ACT and queue != PIM_QUEUE and push(s, channel, OPENED_QUEUE, request):
        remove(s, channel, queue, position)


@kernel
def _has_hit(s: State, channel: int, queue: int, bank: int) -> bool:
    start = queue_start(s, channel, queue)
    for position in range(length(s, channel, queue)):
        request = s.queues[start + position]
        command = command_of(request)
        needs_row = bank_of(request) == bank and s.reach[command] != NO_BANK
        if needs_row and next_step(s, channel, request) == command:
            return True
    return False


@kernel
def _is_thrashing(s: State, channel: int) -> bool:
    """Requests can close each other's rows for ever. Then the oldest must go ahead alone."""
    return s.status[channel * STATUS + FRUITLESS] > QUEUES * s.settings[DEPTH]


@kernel
def first_ready(s: State, channel: int, queue: int, now: int) -> int:
    """The oldest request that can take a step, or -1. Only row commands pass a barrier."""
    start, fenced = queue_start(s, channel, queue), False
    waiting, count = -1, length(s, channel, queue)
    if _is_thrashing(s, channel):
        first = OPENED_QUEUE if length(s, channel, OPENED_QUEUE) else PIM_QUEUE
        count = min(count, 1) if queue == first or not length(s, channel, first) else 0
    for position in range(count):
        request = s.queues[start + position]
        command, bank = command_of(request), bank_of(request)
        if command == BARRIER and position:
            fenced = True
            continue
        step = next_step(s, channel, request)
        attempt = bank << BANK_SHIFT | step
        if attempt == waiting or (fenced and step >= REF):
            continue
        if is_ready(s, channel, step, bank, now):
            is_hit = step == command and s.reach[command] != NO_BANK
            exempt = position == 0 or is_hit or not s.settings[PROTECTS_HITS]
            if exempt or not _has_hit(s, channel, queue, bank):
                return position
        waiting = attempt
    return -1


@kernel
def host_queue(s: State, channel: int) -> int:
    """Writes are drained in batches: from four fifths of their queue down to one fifth."""
    reads, writes = length(s, channel, READ_QUEUE), length(s, channel, WRITE_QUEUE)
    writing, room = channel * STATUS + WRITING, s.settings[DEPTH] - 1
    if reads == 0 or 5 * writes > 4 * room:
        s.status[writing] = 1
    elif 5 * writes < room:
        s.status[writing] = 0
    return WRITE_QUEUE if s.status[writing] else READ_QUEUE


@kernel
def closes_opened_row(s: State, channel: int, step: int, bank: int) -> bool:
    """Whether `step` would close a row before the request that opened it has used it."""
    if step >= REF or not step & 1 or _is_thrashing(s, channel):
        return False
    start = queue_start(s, channel, OPENED_QUEUE)
    for position in range(length(s, channel, OPENED_QUEUE)):
        request = s.queues[start + position]
        if bank_of(request) == bank and next_step(s, channel, request) == command_of(request):
            return True
    return False
