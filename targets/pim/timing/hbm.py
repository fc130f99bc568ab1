"""An HBM controller, cycle by cycle. It sends one row and one column command in a cycle."""

from layline.solvers.allocation.native import kernel
from layline.targets.pim.timing import device as d
from layline.targets.pim.timing.device import STATUS, State
from layline.targets.pim.timing.rules import BARRIER, PREA, RD, REF

_NOTHING, _ROW_BUS, _COLUMN_BUS = range(3)


@kernel
def _bus_of(command: int) -> int:
    return _ROW_BUS if command <= REF else _COLUMN_BUS


@kernel
def _accept(s: State, channel: int, request: int, now: int) -> bool:
    if d.command_of(request) == RD:  # A waiting write to the same address supplies the data.
        start = d.queue_start(s, channel, d.WRITE_QUEUE)
        for position in range(d.length(s, channel, d.WRITE_QUEUE)):
            if s.queues[start + position] >> d.BANK_SHIFT == request >> d.BANK_SHIFT:
                d.finish_read(s, channel, now)
                return True
    return d.push(s, channel, d.queue_for(d.command_of(request)), request)


@kernel
def _try_queue(s: State, channel: int, queue: int, taken: int, now: int) -> int:
    """Returns the bus that was used."""
    position = d.first_ready(s, channel, queue, now)
    if position < 0:
        return _NOTHING
    request = s.queues[d.queue_start(s, channel, queue) + position]
    step = d.next_step(s, channel, request)
    if _bus_of(step) == taken or d.closes_opened_row(s, channel, step, d.bank_of(request)):
        return _NOTHING
    d.serve(s, channel, queue, position, now)
    return _bus_of(step)


@kernel
def _try_refresh(s: State, channel: int, now: int) -> int:
    """Holds the row bus even while it waits. Column commands go on, and so finish their row."""
    halves = s.settings[d.PSEUDO_CHANNELS]
    bank = (-s.status[channel * STATUS + d.REFRESHES] % halves) * (s.settings[d.BANKS] // halves)
    step = REF if s.status[channel * STATUS + d.COMMON_ROW] == d.CLOSED else PREA
    if d.is_ready(s, channel, step, bank, now):
        d.issue(s, channel, step, bank << d.BANK_SHIFT, now)
        s.status[channel * STATUS + d.REFRESHES] -= step == REF
    return _ROW_BUS


@kernel
def _send_one(s: State, channel: int, taken: int, now: int) -> int:
    """In order of priority: opened rows, refresh, PIM commands, and then reads or writes."""
    bus = _try_queue(s, channel, d.OPENED_QUEUE, taken, now)
    if bus != _NOTHING:
        return bus
    if s.status[channel * STATUS + d.REFRESHES] and taken != _ROW_BUS:
        return _try_refresh(s, channel, now)
    head = s.queues[d.queue_start(s, channel, d.PIM_QUEUE)]
    if d.length(s, channel, d.PIM_QUEUE) and d.command_of(head) == BARRIER:
        d.remove(s, channel, d.PIM_QUEUE, 0)
    bus = _try_queue(s, channel, d.PIM_QUEUE, taken, now)
    return bus or _try_queue(s, channel, d.host_queue(s, channel), taken, now)


@kernel
def _tick(s: State, channel: int, now: int) -> None:
    status = channel * STATUS
    if now == s.status[status + d.NEXT_REFRESH]:
        s.status[status + d.NEXT_REFRESH] += s.settings[d.REFRESH_PERIOD]
        s.status[status + d.REFRESHES] += s.settings[d.PSEUDO_CHANNELS]
    s.status[status + d.WAKE] = s.status[status + d.NEXT_REFRESH]
    taken = _NOTHING
    for _ in range(2):
        taken = _send_one(s, channel, taken, now)
        if taken == _NOTHING:
            break


@kernel
def run(s: State, count: int) -> int:
    """The cycles that `count` requests take. One full queue holds up all the later ones."""
    sent = now = 0
    while True:
        now += 1
        while sent < count and _accept(s, s.targets[sent], s.requests[sent], now):
            sent += 1
        busy, done, wake = sent < count, 0, d.NEVER
        for channel in range(s.settings[d.CHANNELS]):
            status = channel * STATUS
            if s.status[status + d.WAKE] <= now:
                _tick(s, channel, now)
            wake = min(wake, s.status[status + d.WAKE])
            done = max(done, s.status[status + d.READS_DONE], s.status[status + d.WRITES_DONE])
            busy |= s.status[status + d.REFRESHES] > 0
            for queue in range(d.QUEUES):
                busy |= d.length(s, channel, queue) > 0
        if not busy:
            return max(now, done)
        now = max(now, wake - 1)
