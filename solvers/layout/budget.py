"""When to stop: the user's time limit, or Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter


class Expired(Exception):
    """Unwinds a solver to where the best answer so far is kept."""


class Budget:
    def __init__(self, time_limit: float | None = None) -> None:
        self.time_limit = time_limit
        self.interrupted = False
        self._start = perf_counter()

    @property
    def seconds(self) -> float:
        return perf_counter() - self._start

    @property
    def expired(self) -> bool:
        return self.interrupted or (self.time_limit is not None and self.seconds >= self.time_limit)

    def check(self) -> None:
        if self.expired:
            raise Expired

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock, for loading code."""
        before = perf_counter()
        yield
        self._start += perf_counter() - before

    @contextmanager
    def catching_interrupt(self) -> Iterator[None]:
        """The first Ctrl-C expires the budget; a second one raises as usual.

        A program that has its own handler keeps it.
        """
        usual = signal.default_int_handler
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not usual:
            yield
            return

        def note(*_: object) -> None:
            self.interrupted = True
            signal.signal(signal.SIGINT, usual)

        signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)
