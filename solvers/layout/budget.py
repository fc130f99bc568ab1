"""When to stop: after a count of steps, at the user's time limit, or on Ctrl-C."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf
from time import perf_counter

from layline.interrupts import handling_interrupt


class Expired(Exception):
    """Unwinds a solver to where the best answer so far is kept."""


@dataclass
class Clock:
    """Shared by a budget and all its parts."""

    start: float = field(default_factory=perf_counter)
    steps: float = 0
    """Work so far. One step stands for about a nanosecond."""
    interrupted: bool = False

    @property
    def seconds(self) -> float:
        return perf_counter() - self.start

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For loading code."""
        before = perf_counter()
        try:
            yield
        finally:
            self.start += perf_counter() - before

    @contextmanager
    def catching_interrupt(self) -> Iterator[None]:
        """The first Ctrl-C expires every budget; a second one raises as usual.

        A program that has its own handler keeps it.
        """
        usual = signal.default_int_handler

        def note(*_: object) -> None:
            self.interrupted = True
            signal.signal(signal.SIGINT, usual)

        with handling_interrupt(note, replacing=usual):
            yield


@dataclass(frozen=True)
class Budget:
    """Expires when the clock reaches `seconds` or `steps`."""

    seconds: float = inf
    steps: float = inf
    clock: Clock = field(default_factory=Clock)

    @property
    def expired(self) -> bool:
        clock = self.clock
        return clock.interrupted or clock.steps >= self.steps or clock.seconds >= self.seconds

    def spend(self, steps: float) -> None:
        self.clock.steps += steps

    def check(self) -> None:
        if self.expired:
            raise Expired

    def part(self, share: float, steps: float = inf) -> Budget:
        """A share of what is left, and no more than `steps`."""
        clock = self.clock
        seconds = clock.seconds + share * (self.seconds - clock.seconds)
        return Budget(seconds, clock.steps + min(steps, share * (self.steps - clock.steps)), clock)
