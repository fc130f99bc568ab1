"""Lets Ctrl-C stop numba between two of its passes.

An exception raised at any other moment may land in a callback from LLVM, which loses it.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from numba.core.event import Event, Listener, install_listener

from layline.interrupts import handling_interrupt


class _Stopper(Listener):
    def __init__(self, was_interrupted: Callable[[], bool]) -> None:
        self.pressed = False
        self._was_interrupted = was_interrupted

    def press(self, *_: object) -> None:
        self.pressed = True

    def on_start(self, event: Event) -> None:
        if self.pressed or self._was_interrupted():
            raise KeyboardInterrupt

    def on_end(self, event: Event) -> None:
        pass


@contextmanager
def interruptible(was_interrupted: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Raises `KeyboardInterrupt`. A caller that handles Ctrl-C itself says whether it has come."""
    stopper = _Stopper(was_interrupted)
    usual = signal.default_int_handler
    with install_listener("numba:run_pass", stopper), handling_interrupt(stopper.press, usual):
        yield
    if stopper.pressed:
        raise KeyboardInterrupt
