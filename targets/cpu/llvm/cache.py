"""Compiled objects on disk. A missing, damaged or unwritable cache only costs time."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import platformdirs

from layline import dialects, targets, transforms
from layline.targets.cpu.llvm.compiler import Compiler

_SIZE_LIMIT = 256 << 20
_SUFFIX = ".object"
_DIGEST_BYTES = hashlib.sha256().digest_size


class Entry(NamedTuple):
    code: bytes
    notes: Any = None
    """JSON data that the generator wants back with the code."""


def key_for(compiler: Compiler, subject: str) -> str:
    """A name for the code of `subject`, which changes with anything that could change the code."""
    parts = (_generator_version(), repr(compiler.machine), compiler.triple, compiler.features)
    return hashlib.sha256("\0".join((*parts, subject)).encode()).hexdigest()[:32]


def cached(key: str, build: Callable[[], Entry]) -> Entry:
    folder = Path(os.environ.get("LAYLINE_CACHE_DIR") or platformdirs.user_cache_dir("layline"))
    path = folder / f"{key}{_SUFFIX}"
    with suppress(OSError):
        stored = path.read_bytes()
        digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if digest == _digest(key, payload):
            notes, _, code = payload.partition(b"\n")
            return Entry(code, json.loads(notes))
    entry = build()
    payload = json.dumps(entry.notes).encode() + b"\n" + entry.code
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _trim_once(folder)
        # Unlike `files.replacing`, this name is unique among threads as well as processes.
        scratch = folder / f"{uuid.uuid4().hex}{_SUFFIX}"
        try:
            scratch.write_bytes(_digest(key, payload) + payload)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    return entry


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


@cache
def _trim_once(folder: Path) -> None:
    """Deletes the oldest entries beyond the size limit."""
    entries = [(path.stat(), path) for path in folder.glob(f"{'[0-9a-f]' * 32}{_SUFFIX}")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > _SIZE_LIMIT:
            path.unlink(missing_ok=True)


@cache
def _generator_version() -> str:
    digest = hashlib.sha256(f"{llvmlite.__version__} {version('xdsl')}".encode())
    for package in (dialects, transforms, targets):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
