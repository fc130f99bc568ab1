"""AiM's controllers, cycle by cycle. A decoder unrolls one instruction at a time over them."""

from layline.solvers.allocation.native import kernel
from layline.targets.pim.timing import device as d
from layline.targets.pim.timing.device import STATUS, State
from layline.targets.pim.timing.rules import BARRIER, MODE, PRE, RD


@kernel
def _accept(s: State, channel: int, request: int, now: int) -> bool:
    """PIM commands wait for ordinary accesses to leave their queues, and the reverse."""
    queue = d.queue_for(d.command_of(request))
    writes = d.length(s, channel, d.WRITE_QUEUE)
    if queue == d.PIM_QUEUE:
        if writes or d.length(s, channel, d.READ_QUEUE):
            return False
    elif d.length(s, channel, d.PIM_QUEUE):
        return False
    if d.command_of(request) == RD and writes:  # Traces name no column, so any write may match.
        d.finish_read(s, channel, now)
        return True
    return d.push(s, channel, queue, request)


@kernel
def _tick(s: State, channel: int, now: int) -> int:
    """Returns 1 if it completed a command for which the decoder waits."""
    status = channel * STATUS
    s.status[status + d.WAKE] = d.NEVER
    queue = d.OPENED_QUEUE
    position = d.first_ready(s, channel, queue, now)
    if position < 0:
        in_order = d.length(s, channel, d.PIM_QUEUE) > 0
        queue = d.PIM_QUEUE if in_order else d.host_queue(s, channel)
        position = 0 if in_order else d.first_ready(s, channel, queue, now)
    if position < 0:
        return 0
    request = s.queues[d.queue_start(s, channel, queue) + position]
    command, bank = d.command_of(request), d.bank_of(request)
    if command == BARRIER:
        d.remove(s, channel, queue, position)
        d.finish_read(s, channel, max(now, s.status[status + d.WRITES_DONE]) + 1)
        return 1
    step = d.next_step(s, channel, request)
    if not d.is_ready(s, channel, step, bank, now):
        return 0
    if step == PRE and d.closes_opened_row(s, channel, step, bank):
        return 0
    if s.registers[command] != s.status[status + d.IN_REGISTER_MODE]:
        s.status[status + d.IN_REGISTER_MODE] = s.registers[command]
        d.issue(s, channel, MODE, request, now)
        return 0
    d.serve(s, channel, queue, position, now)
    return s.blocks[step]


@kernel
def run(s: State, count: int) -> int:
    """The cycles that `count` instructions take."""
    now = 0
    for number in range(count):
        request, mask = s.requests[number], s.targets[number]
        blocks = s.blocks[d.command_of(request)]
        awaited = release = 0
        for channel in range(s.settings[d.CHANNELS]):
            repeats = s.repeats[number] if mask >> channel & 1 else 0
            s.status[channel * STATUS + d.UNSENT] = repeats
            awaited += repeats * blocks
        unsent = 1
        while unsent or awaited or now < release:
            now += 1
            unsent = 0
            for channel in range(s.settings[d.CHANNELS]):
                status = channel * STATUS
                while s.status[status + d.UNSENT] and _accept(s, channel, request, now):
                    s.status[status + d.UNSENT] -= 1
                unsent += s.status[status + d.UNSENT]
                if s.status[status + d.WAKE] <= now and _tick(s, channel, now):
                    awaited -= 1
                    release = max(release, s.status[status + d.READS_DONE])
    return now
