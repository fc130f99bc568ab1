"""Keeps compiled objects in the cache on disk."""

import json
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite

from layline import dialects, targets, transforms
from layline.cache import cached_bytes, key_of, source_digest
from layline.targets.cpu.llvm.compiler import Compiler


class Entry(NamedTuple):
    code: bytes
    notes: Any = None
    """JSON data that the generator wants back with the code."""


def key_for(compiler: Compiler, subject: str) -> str:
    """A name for the code of `subject`, which changes with anything that could change the code."""
    parts = (_generator_version(), repr(compiler.machine), compiler.triple, compiler.features)
    return key_of(*parts, subject)


def cached(key: str, build: Callable[[], Entry]) -> Entry:
    def encoded() -> bytes:
        entry = build()
        return json.dumps(entry.notes).encode() + b"\n" + entry.code

    notes, _, code = cached_bytes(key, encoded).partition(b"\n")
    return Entry(code, json.loads(notes))


@cache
def _generator_version() -> str:
    folders = (Path(package.__path__[0]) for package in (dialects, transforms, targets))
    return key_of(llvmlite.__version__, version("xdsl"), *map(source_digest, folders))
