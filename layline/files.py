"""Reading files up to a limit, and writing them so that a failure leaves them untouched."""

import gzip
import os
import stat
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import IO

from layline.errors import LaylineError, Location
from layline.interrupts import raising_on_interrupt

MAX_GZIP_RATIO = 256
"""How far a gzipped file may expand, once it is past `_ANY_RATIO_BYTES`."""

_ANY_RATIO_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 20

PathLike = str | os.PathLike[str]


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def file_name(path: object, role: str = "a file") -> str:
    """`path` as a string, if it could name a file. `role` starts the error if not."""
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str):
        raise LaylineError(f"{role} is given by its path, not a {type(path).__name__}")
    if "\0" in name:
        raise LaylineError(f"a file name cannot hold a null character: {name!r}")
    return name


@contextmanager
def reading_file(path: PathLike) -> Iterator[None]:
    """Reports a failure to open, read or unpack the file."""
    where = place_of(path)
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise LaylineError(f"cannot read: {_cause(error)}", where) from None


def read_text(path: PathLike, max_bytes: int, *, gunzip: bool = False) -> str:
    """The text of a UTF-8 file. `gunzip` allows a gzipped one."""
    return decode_text(read_bytes(path, max_bytes, gunzip=gunzip), place_of(path))


def place_of(path: PathLike) -> Location:
    return Location("<stdin>" if file_name(path) == "-" else os.fspath(path))


def read_bytes(path: PathLike, max_bytes: int, *, gunzip: bool = False) -> bytearray:
    """`-` is standard input."""
    where = place_of(path)
    with reading_file(path):
        if path == "-":
            data = _joined(_chunks(sys.stdin.buffer), max_bytes, where)
        else:
            with open(path, "rb") as file:
                _check_size(os.fstat(file.fileno()).st_size, max_bytes, where)
                data = _joined(_chunks(file), max_bytes, where)
        if gunzip and data.startswith(b"\x1f\x8b"):
            return _joined(_gunzipped(BytesIO(data), where), max_bytes, where)
    return data


def _check_size(size: int, max_bytes: int, where: Location) -> None:
    if size > max_bytes:
        shift, unit = next(u for u in ((30, "GiB"), (20, "MiB"), (10, "KiB")) if max_bytes >> u[0])
        raise LaylineError(f"the file is larger than {max_bytes >> shift} {unit}", where)


def _chunks(stream: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    """A pipe has no size, and one read would reserve the whole limit."""
    return iter(lambda: stream.read(_CHUNK_BYTES), b"")


def _gunzipped(packed: BytesIO, where: Location) -> Iterator[bytes]:
    stream = gzip.GzipFile(fileobj=packed)
    for chunk in _chunks(stream):
        if stream.tell() > max(_ANY_RATIO_BYTES, MAX_GZIP_RATIO * packed.tell()):
            message = f"the file expands more than {MAX_GZIP_RATIO} times; unpack it first"
            raise LaylineError(message, where)
        yield chunk


def _joined(chunks: Iterator[bytes], max_bytes: int, where: Location) -> bytearray:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        _check_size(len(data), max_bytes, where)
    return data


def with_newlines(text: str) -> str:
    """Every kind of line end as `\\n`."""
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def decode_text(data: bytes | bytearray, where: Location) -> str:
    try:
        return with_newlines(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LaylineError("the file is not UTF-8 text", where._replace(line=line)) from None


def _is_special(path: Path) -> bool:
    """Unlike `Path.exists`, this raises for a name that no file could have."""
    try:
        return not stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:
        return False


@contextmanager
def _scratch_for(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """A path to write, which is gone after the block, and the file that it is meant to become."""
    target = Path(file_name(path))
    try:
        if _is_special(target):  # A device or pipe cannot be replaced.
            yield target, target
            return
        target = Path(os.path.realpath(target))
        # The name is cut, because it may already be as long as a name can be.
        scratch = target.with_name(f".{os.urandom(6).hex()}.{target.name[-50:]}")
        with raising_on_interrupt():
            try:
                yield scratch, target
            finally:
                scratch.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise LaylineError(f"cannot write: {_cause(error)}", Location(str(path))) from None


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` only if the block succeeds."""
    with _scratch_for(path) as (scratch, target):
        yield scratch
        if scratch != target:
            if target.exists():
                scratch.chmod(target.stat().st_mode)
            scratch.replace(target)


def check_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Refuses, before any work, a path that cannot be written or that is one of the `inputs`."""
    with _scratch_for(path) as (scratch, target):
        if target.is_file() and any(os.path.exists(i) and target.samefile(i) for i in inputs):
            raise LaylineError("this input would be overwritten", Location(str(path)))
        if scratch != target or target.is_dir():
            scratch.write_bytes(b"")
