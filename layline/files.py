"""Reading files up to a limit, and writing them so that a failure leaves them untouched."""

import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from layline.errors import LaylineError, Location

_CHUNK_BYTES = 1 << 24


def read_text(path: str | os.PathLike[str], max_bytes: int, *, gunzip: bool = False) -> str:
    """The text of a UTF-8 file, with its line ends as they are. `gunzip` allows a gzipped one."""
    return decode_text(read_bytes(path, max_bytes, gunzip=gunzip), Location(os.fspath(path)))


def read_bytes(path: str | os.PathLike[str], max_bytes: int, *, gunzip: bool = False) -> bytearray:
    where = Location(os.fspath(path))
    try:
        with open(path, "rb") as file:
            if gunzip and file.peek(2).startswith(b"\x1f\x8b"):
                data = _read_at_most(gzip.GzipFile(fileobj=file), max_bytes)
            else:
                fits = os.fstat(file.fileno()).st_size <= max_bytes
                data = _read_at_most(file, max_bytes) if fits else None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise LaylineError(f"cannot read: {cause}", where) from None
    if data is None:
        limit = f"{max_bytes >> 30} GiB" if max_bytes >> 30 else f"{max_bytes >> 20} MiB"
        raise LaylineError(f"the file is larger than {limit}", where)
    return data


def _read_at_most(stream: BufferedIOBase, max_bytes: int) -> bytearray | None:
    """In chunks, because a pipe has no size and one read would reserve the whole limit."""
    data = bytearray()
    while chunk := stream.read(_CHUNK_BYTES):
        data += chunk
        if len(data) > max_bytes:
            return None
    return data


def decode_text(data: bytes | bytearray, where: Location) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LaylineError("the file is not UTF-8 text", where._replace(line=line)) from None


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` only if the block succeeds."""
    target = Path(path)
    try:
        if target.exists() and not target.is_file():  # A device or pipe cannot be replaced.
            yield target
            return
        target = target.resolve()
        # The name is cut, because it may already be as long as a name can be.
        scratch = target.with_name(f".{os.urandom(6).hex()}.{target.name[-50:]}")
        try:
            yield scratch
            if target.exists():
                scratch.chmod(target.stat().st_mode)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise LaylineError(f"cannot write: {error.strerror}", Location(str(path))) from None
