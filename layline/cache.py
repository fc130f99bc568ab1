"""What is slow to make, kept on disk. A missing, damaged or unwritable cache only costs time."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

_SIZE_LIMIT = 256 << 20
_SUFFIX = ".object"
_KEY_DIGITS = 32
_DIGEST_BYTES = hashlib.sha256().digest_size


def key_of(*parts: str) -> str:
    """The name of an entry. `parts` must hold everything that could change its bytes."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:_KEY_DIGITS]


@cache
def source_digest(folder: Path) -> str:
    """Changes with any Python file below `folder`."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def cached_bytes(key: str, build: Callable[[], bytes]) -> bytes:
    folder = Path(os.environ.get("LAYLINE_CACHE_DIR") or platformdirs.user_cache_dir("layline"))
    path = folder / f"{key}{_SUFFIX}"
    with suppress(OSError):
        stored = path.read_bytes()
        digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if digest == _digest(key, payload):
            return payload
    payload = build()
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _trim_once(folder)
        # Named like an entry, so that one left by a killed process is trimmed in time.
        scratch = folder / f"{os.urandom(_KEY_DIGITS // 2).hex()}{_SUFFIX}"
        try:
            scratch.write_bytes(_digest(key, payload) + payload)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    return payload


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


@cache
def _trim_once(folder: Path) -> None:
    """Deletes the oldest entries beyond the size limit."""
    entries = [(path.stat(), path) for path in folder.glob(f"{'[0-9a-f]' * _KEY_DIGITS}{_SUFFIX}")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > _SIZE_LIMIT:
            path.unlink(missing_ok=True)
