"""How a command ends: with a status and at most one message, never with a traceback."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable

from layline.errors import LaylineError
from layline.interrupts import handling_interrupt

_OBJECTS_PER_COLLECTION = 400_000
"""More than the imports make, which leave no garbage."""


def _silence_output() -> None:
    """Exiting would flush standard output, and fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _skip_last_collection() -> None:
    """Python would collect all the IR and modules, only to exit. But Triton, which PyTorch may
    have imported, prints what is left uncollected as leaks."""
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()


def exit_status(command: Callable[[], int]) -> int:
    """Runs `command`, which should do its slow imports itself.

    Ctrl-C ends the process at once, since Python would not see it inside LLVM or a kernel. Code
    that has a file to remove or an answer to keep asks for `KeyboardInterrupt` instead.
    """
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(_skip_last_collection)
    try:
        with handling_interrupt(signal.SIG_DFL, replacing=signal.default_int_handler):
            try:
                return command()
            finally:
                sys.stdout.flush()
    except LaylineError as error:
        print(error, file=sys.stderr)
        return 1
    except MemoryError:
        print(LaylineError("not enough memory"), file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has left.
        _silence_output()
        return 141
    except OSError as error:  # Such as a full disk under standard output.
        print(LaylineError(str(error)), file=sys.stderr)
        _silence_output()
        return 1
    except KeyboardInterrupt:
        return 130
