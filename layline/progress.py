"""Shows on a terminal which step a long compilation has reached."""

import sys
import threading
import time
from types import TracebackType
from typing import Any, Self

_QUIET_SECONDS = 1.0


class Progress:
    """Call it with each step's name. It shows nothing until the work has proved slow."""

    def __init__(self) -> None:
        self._step = ""
        self._started = time.monotonic()
        self._status: Any = None
        self._timer: threading.Timer | None = None

    def __call__(self, step: str) -> None:
        self._step = step

    def __rich__(self) -> str:
        return f"Layline: {self._step} ({time.monotonic() - self._started:.0f} s)"

    def __enter__(self) -> Self:
        if sys.stderr is not None and sys.stderr.isatty():
            self._timer = threading.Timer(_QUIET_SECONDS, self._show)
            self._timer.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
        if self._status is not None:
            self._status.stop()

    def _show(self) -> None:
        from rich.console import Console
        from rich.live import Live

        console = Console(stderr=True, highlight=False)
        self._status = Live(self, console=console, transient=True, redirect_stdout=False)
        self._status.start(refresh=True)
        console.show_cursor()  # A process that a signal ends could not bring it back.
