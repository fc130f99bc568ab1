"""Writing output files so that a failure leaves them untouched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from layline.errors import LaylineError, Location


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` only if the block succeeds."""
    target = Path(path)
    try:
        if target.exists() and not target.is_file():  # A device or pipe cannot be replaced.
            yield target
            return
        target = target.resolve()
        scratch = target.with_name(f".{os.getpid()}.{target.name}")
        try:
            yield scratch
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise LaylineError(f"cannot write: {error.strerror}", Location(str(path))) from None
