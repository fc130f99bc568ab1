"""Changes what Ctrl-C does during a block. A program that has its own handler keeps it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def handling_interrupt(handler: Any, replacing: Any) -> Iterator[None]:
    """Gives Ctrl-C to `handler` during the block, if `replacing` is what handles it now."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not replacing:
        yield
        return
    try:
        signal.signal(signal.SIGINT, handler)
        yield
    finally:
        signal.signal(signal.SIGINT, replacing)


def raising_on_interrupt() -> AbstractContextManager[None]:
    """Makes Ctrl-C raise `KeyboardInterrupt` where it would have ended the process."""
    return handling_interrupt(signal.default_int_handler, replacing=signal.SIG_DFL)
