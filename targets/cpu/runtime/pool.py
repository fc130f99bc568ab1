"""The process's thread pool, as LLVM IR over pthreads.

Each worker has a mailbox. The caller posts a share of the parts to each, runs its own share, then
claims and runs any share that has not been taken, so it never waits for a worker to wake up. A
part goes to the same worker from one launch to the next, which keeps that core's cache useful.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from llvmlite import ir

from layline.targets.cpu.llvm.builder import Builder, Index
from layline.targets.cpu.llvm.types import I32, I64, PTR, VOID, Value
from layline.targets.cpu.machine import Machine

RUN_PARTS = "layline_run_parts"
"""`i32 (ptr kernel, ptr slots, i64 parts, i64 cores)`: runs every part on at most `cores` threads.
Returns 0, or the status of a part that failed."""
FORGET_WORKERS = "layline_forget_workers"
"""`void ()`: for the child of a fork, which has none of its parent's threads."""

MAX_THREADS = 1024
_STACK_BYTES = 4 << 20
_OPAQUE_WORDS = 16
"""Room for any platform's mutex, condition variable or thread attributes."""
_AFFINITY_WORDS = 16
"""Linux's `cpu_set_t`."""

# Waiting passes through three stages: spinning, yielding the core, and sleeping.
_SPINS_PER_CLOCK_READ = 32
_YIELD_AFTER_NS = 50_000
_WORKER_SLEEPS_AFTER_NS = 1_000_000
_CALLER_NAPS_AFTER_NS = 2_000_000
_NAP_US = 20


class _Pool(IntEnum):
    """Word offsets. Mailbox 0 is unused, as share 0 is the caller's."""

    BUSY = 0
    WORKERS = 1
    MAILBOXES = 16


class _Mailbox(IntEnum):
    """Word offsets. All that a launch touches is in the first cache line."""

    STATE = 0
    KERNEL = 1
    SLOTS = 2
    PARTS = 3
    SHARES = 4
    SHARE = 5
    STATUS = 6
    ASLEEP = 7
    THREAD = 8
    AFFINITY = 16
    MUTEX = AFFINITY + _AFFINITY_WORDS
    CONDITION = MUTEX + _OPAQUE_WORDS
    SIZE = CONDITION + _OPAQUE_WORDS


_IDLE, _POSTED, _TAKEN = range(3)


def emit_pool(module: ir.Module, machine: Machine) -> None:
    words = ir.ArrayType(I64, _Pool.MAILBOXES + MAX_THREADS * _Mailbox.SIZE)
    pool: Value = ir.GlobalVariable(module, words, "pool")
    pool.linkage, pool.initializer, pool.align, pool.type = "internal", words(None), 128, PTR

    b = Builder.define(module, "worker", PTR, [PTR], machine)
    b.function.linkage = "internal"
    _emit_worker(b, b.function.args[0])

    b = Builder.define(module, RUN_PARTS, I32, [PTR, PTR, I64, I64], machine)
    _emit_run_parts(b, pool, *b.function.args)

    b = Builder.define(module, FORGET_WORKERS, VOID, [], machine)
    for field in (_Pool.BUSY, _Pool.WORKERS):
        b.write(pool, field, I64, 0)
    b.ret_void()


def nanoseconds(b: Builder) -> Value:
    """Reads the monotonic clock."""
    now = b.scratch(I64, 2)
    monotonic = 1 if _is_linux(b) else 6  # Of the machine, not this host: Linux's or macOS's.
    b.call_named("clock_gettime", I32, [I32(monotonic), now])
    return b.add(b.mul(b.read(now, 0, I64), 10**9), b.read(now, 1, I64))


def _emit_run_parts(
    b: Builder, pool: Value, kernel: Value, slots: Value, parts: Value, cores: Value
) -> None:
    wanted = b.min(b.min(parts, cores), MAX_THREADS)
    [alone] = b.choose(
        b.compare(">", wanted, 1),
        lambda: [b.not_(_exchange_if(b, pool, _Pool.BUSY, 0, 1))],
        lambda: [True],
    )
    with b.when(alone):
        b.ret(_run_share(b, kernel, slots, parts, 0, 1))
    _start_workers(b, pool, b.sub(wanted, 1))
    shares = b.min(wanted, b.add(b.read(pool, _Pool.WORKERS, I64), 1))

    with b.loop(1, shares) as loop:
        mailbox = _mailbox(b, pool, loop.index)
        job = {_Mailbox.KERNEL: kernel, _Mailbox.SLOTS: slots}
        for field, value in (job | {_Mailbox.PARTS: parts, _Mailbox.SHARES: shares}).items():
            b.write(mailbox, field, value.type, value)
        _store(b, mailbox, _Mailbox.STATE, _POSTED, "release")
    # Either we see that a worker sleeps, or it sees its post before it does.
    b.fence("seq_cst")
    with b.loop(1, shares) as loop:
        mailbox = _mailbox(b, pool, loop.index)
        with b.when(_holds(b, mailbox, _Mailbox.ASLEEP, 1), likely=False):
            _wake(b, mailbox)

    status = _run_share(b, kernel, slots, parts, 0, shares)
    with b.loop(1, shares) as loop:
        _serve(b, _mailbox(b, pool, loop.index))
    with b.loop(1, shares, carried=[status]) as loop:
        mailbox = _mailbox(b, pool, loop.index)
        with _waiting_for(b, mailbox, _IDLE, _CALLER_NAPS_AFTER_NS):
            b.call_named("usleep", I32, [I32(_NAP_US)])
        loop.carried = [
            _first_failure(b, loop.carried[0], b.trunc(b.read(mailbox, _Mailbox.STATUS, I64), I32))
        ]
    _store(b, pool, _Pool.BUSY, 0, "release")
    b.ret(loop.carried[0])


def _start_workers(b: Builder, pool: Value, count: Value) -> None:
    """Grows the pool to `count` workers, or as near as the system allows. They start asleep."""
    attributes = b.scratch(I64, _OPAQUE_WORDS)
    with b.loop(b.read(pool, _Pool.WORKERS, I64), count):
        share = b.add(b.read(pool, _Pool.WORKERS, I64), 1)
        mailbox = _mailbox(b, pool, share)
        for field, value in {
            _Mailbox.STATE: _IDLE,
            _Mailbox.ASLEEP: 1,
            _Mailbox.SHARE: share,
        }.items():
            b.write(mailbox, field, I64, value)
        for name, field in (("mutex", _Mailbox.MUTEX), ("cond", _Mailbox.CONDITION)):
            b.call_named(f"pthread_{name}_init", I32, [b.address(mailbox, field, I64), PTR(None)])
        b.call_named("pthread_attr_init", I32, [attributes])
        b.call_named("pthread_attr_setstacksize", I32, [attributes, _STACK_BYTES])
        thread, worker = b.address(mailbox, _Mailbox.THREAD, I64), b.function_pointer("worker")
        error = b.call_named("pthread_create", I32, [thread, attributes, worker, mailbox])
        b.call_named("pthread_attr_destroy", I32, [attributes])
        with b.when(b.compare("==", error, 0)):
            _affinity(b, "get", mailbox, b.address(mailbox, _Mailbox.AFFINITY, I64))
            b.write(pool, _Pool.WORKERS, I64, share)


def _emit_worker(b: Builder, mailbox: Value) -> None:
    _await_waking(b, mailbox)
    with b.repeat():
        with _waiting_for(b, mailbox, _POSTED, _WORKER_SLEEPS_AFTER_NS) as stop_waiting:
            _sleep(b, mailbox)
            # Even if the caller has taken the share back, more are likely to follow: spin again.
            b.branch(stop_waiting)
        _serve(b, mailbox)
    b.unreachable()


def _sleep(b: Builder, mailbox: Value) -> None:
    with _locked(b, mailbox):
        _store(b, mailbox, _Mailbox.ASLEEP, 1)
        b.fence("seq_cst")
        with b.when(_holds(b, mailbox, _Mailbox.STATE, _POSTED)):
            _store(b, mailbox, _Mailbox.ASLEEP, 0)
        _affinity(b, "get", mailbox, b.address(mailbox, _Mailbox.AFFINITY, I64))
    _await_waking(b, mailbox)


def _await_waking(b: Builder, mailbox: Value) -> None:
    with _locked(b, mailbox) as mutex, b.repeat() as awake:
        with b.when(_holds(b, mailbox, _Mailbox.ASLEEP, 0)):
            b.branch(awake)
        condition = b.address(mailbox, _Mailbox.CONDITION, I64)
        b.call_named("pthread_cond_wait", I32, [condition, mutex])
    _affinity(b, "set", mailbox, b.address(mailbox, _Mailbox.AFFINITY, I64))


def _wake(b: Builder, mailbox: Value) -> None:
    with _locked(b, mailbox), b.when(_holds(b, mailbox, _Mailbox.ASLEEP, 1)):
        if _is_linux(b):
            # In a virtual machine, Linux tends to queue a woken thread behind its waker for
            # milliseconds. So the worker is barred from this core until it runs.
            allowed, core = b.scratch(I64, _AFFINITY_WORDS), b.call_named("sched_getcpu", I32, [])
            b.write(allowed, 0, I64, b.read(mailbox, _Mailbox.AFFINITY, I64, _AFFINITY_WORDS))
            core = b.urem(b.zext(core, I64), 64 * _AFFINITY_WORDS)
            word, bit = b.udiv(core, 64), b.shl(1, b.urem(core, 64))
            b.write(allowed, word, I64, b.and_(b.read(allowed, word, I64), b.not_(bit)))
            _affinity(b, "set", mailbox, allowed)
        _store(b, mailbox, _Mailbox.ASLEEP, 0)
        b.call_named("pthread_cond_signal", I32, [b.address(mailbox, _Mailbox.CONDITION, I64)])


def _affinity(b: Builder, verb: str, mailbox: Value, cores: Value) -> None:
    """Gets or sets where a worker may run. Setting no cores fails, and changes nothing."""
    if _is_linux(b):
        thread = b.read(mailbox, _Mailbox.THREAD, I64)
        b.call_named(f"pthread_{verb}affinity_np", I32, [thread, 8 * _AFFINITY_WORDS, cores])


def _is_linux(b: Builder) -> bool:
    return "linux" in b.machine.triple


def _serve(b: Builder, mailbox: Value) -> None:
    """Runs the posted share, unless another thread has claimed it."""
    # Looking first leaves the cache line shared when there is nothing to claim.
    with (
        b.when(_holds(b, mailbox, _Mailbox.STATE, _POSTED)),
        b.when(_exchange_if(b, mailbox, _Mailbox.STATE, _POSTED, _TAKEN)),
    ):
        pointers = [b.read(mailbox, field, PTR) for field in (_Mailbox.KERNEL, _Mailbox.SLOTS)]
        fields = (_Mailbox.PARTS, _Mailbox.SHARE, _Mailbox.SHARES)
        status = _run_share(b, *pointers, *(b.read(mailbox, field, I64) for field in fields))
        b.write(mailbox, _Mailbox.STATUS, I64, b.zext(status, I64))
        _store(b, mailbox, _Mailbox.STATE, _IDLE, "release")


def _run_share(
    b: Builder, kernel: Value, slots: Value, parts: Value, share: Index, shares: Index
) -> Value:
    with b.loop(share, parts, shares, carried=[I32(0)]) as loop:
        status = b.call_pointer(kernel, I32, [slots, loop.index, parts])
        loop.carried = [_first_failure(b, loop.carried[0], status)]
    return loop.carried[0]


def _first_failure(b: Builder, earlier: Value, later: Value) -> Value:
    return b.where(b.compare("!=", earlier, 0), earlier, later)


@contextmanager
def _waiting_for(b: Builder, mailbox: Value, state: int, patience_ns: int) -> Iterator[ir.Block]:
    """Waits for a state. The `with` body is how to rest once patience runs out."""
    start = b.scratch(I64)
    b.write(start, 0, I64, 0)
    with b.repeat() as done:
        with b.loop(0, _SPINS_PER_CLOCK_READ):
            with b.when(_holds(b, mailbox, _Mailbox.STATE, state)):
                b.branch(done)
            if b.machine.has("sse2"):
                b.intrinsic("x86.sse2.pause", [], VOID, overloads=[])
        now, since = nanoseconds(b), b.read(start, 0, I64)
        since = b.where(b.compare("==", since, 0), now, since)
        b.write(start, 0, I64, since)
        with b.when(b.compare(">", b.sub(now, since), _YIELD_AFTER_NS)):
            b.call_named("sched_yield", I32, [])
        with b.when(b.compare(">", b.sub(now, since), patience_ns)):
            yield done


@contextmanager
def _locked(b: Builder, mailbox: Value) -> Iterator[Value]:
    mutex = b.address(mailbox, _Mailbox.MUTEX, I64)
    b.call_named("pthread_mutex_lock", I32, [mutex])
    yield mutex
    b.call_named("pthread_mutex_unlock", I32, [mutex])


def _mailbox(b: Builder, pool: Value, share: Index) -> Value:
    return b.address(pool, b.add(b.mul(share, _Mailbox.SIZE), _Pool.MAILBOXES), I64)


def _holds(b: Builder, record: Value, field: int, value: int) -> Value:
    return b.compare(
        "==", b.load_atomic(b.address(record, field, I64), "acquire", 8, typ=I64), value
    )


def _store(b: Builder, record: Value, field: int, value: int, ordering: str = "monotonic") -> None:
    b.store_atomic(b.value(value), b.address(record, field, I64), ordering, 8)


def _exchange_if(b: Builder, record: Value, field: int, old: int, new: int) -> Value:
    address = b.address(record, field, I64)
    return b.extract_value(b.cmpxchg(address, b.value(old), b.value(new), "acquire"), 1)
