"""Reading MLIR text, with the corrections that real models need, and `.lay` kernels."""

import gc
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import DenseResourceAttr, ModuleOp
from xdsl.universe import Universe

from layline import plugin
from layline.arrays import read_arrays
from layline.dialects import upstream
from layline.dialects.upstream.verifier import verify
from layline.dialects.weights import ParsedHandle, weight_of
from layline.errors import LaylineError
from layline.files import decode_text, place_of, read_bytes, with_newlines
from layline.parser.mlir import MlirParser
from layline.printing import save, to_text, weights_path

__all__ = ["context", "parse", "parse_text", "read_text", "save", "to_text", "verify"]

MAX_BYTES = 4 << 30
"""The largest file that is read."""

_BYTECODE_MAGIC = b"ML\xefR"
_ZIP_MAGIC = b"PK\x03\x04"
_KERNEL_START = re.compile(r"(?:\s++|#[^\r\n]*+)*+(?:kernel|const)\s+[A-Za-z_]")

multiverse = cache(Universe.get_multiverse)
"""What xDSL and its plugins offer. Finding them reads a file of every installed package."""


def context(allow_unregistered: bool = False) -> Context:
    """A context with every dialect that xDSL knows, Layline's among them, and our corrections."""
    ctx = Context(allow_unregistered=allow_unregistered)
    stock = multiverse().all_dialects
    for name, factory in {**stock, **plugin.DIALECTS, **upstream.DIALECTS}.items():
        ctx.register_dialect(name, factory)
    return ctx


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file, or of standard input for `-`."""
    where, data = place_of(path), read_bytes(path, MAX_BYTES)
    if data.startswith(_BYTECODE_MAGIC):
        raise LaylineError("this is MLIR bytecode; print it as text with mlir-opt", where)
    if data.startswith(_ZIP_MAGIC):
        advice = "note: `layline run` and `layline.load` take a saved model; --inputs takes an .npz"
        raise LaylineError("this is a ZIP archive, not the text of a model", where, [advice])
    return decode_text(data, where)


def _load_weights(path: Path, missing: Mapping[str, ParsedHandle]) -> None:
    for name, array in read_arrays(path, missing).items():
        missing[name].data = array.reshape(-1).view(np.uint8)


def _check_resources(module: ModuleOp) -> None:
    """Data of the wrong size is refused now. Absent data is an error only once it is needed."""
    for op in module.walk():
        value = op.properties.get("value")
        if isinstance(value, DenseResourceAttr) and (weight := weight_of(value, op)):
            handle = value.resource_handle.data
            if isinstance(handle, ParsedHandle) and handle.data is not None:
                weight.array()


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For work that makes many objects and frees few, on which collections would be wasted."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@without_garbage_collection()
def parse_text(
    text: str,
    name: str,
    ctx: Context,
    *,
    first_line: int = 1,
    implicit_module: bool = True,
    verified: bool = True,
) -> ModuleOp:
    """Parses text that starts at `first_line` of the file called `name`.

    It is in the kernel language if the name ends in `.lay`, or the first word is one of its own.
    """
    text = with_newlines(text.removeprefix("\ufeff"))
    if name.lower().endswith(".lay") or _KERNEL_START.match(text):
        from layline.parser.kernel_language.reader import read_kernels

        return read_kernels(text, name, first_line)
    parser = MlirParser(ctx, text, name, first_line)
    module = parser.read_module(implicit_module)
    missing = {key: handle for key, handle in parser.resources.items() if handle.data is None}
    if missing and os.path.exists(weights_path(name)):
        _load_weights(weights_path(name), missing)
    if verified:
        verify(module)
        if parser.resources:
            _check_resources(module)
    return module


def parse(source: str | os.PathLike[str], ctx: Context | None = None) -> ModuleOp:
    """Reads and verifies a module from a path, from `-` (standard input) or from text.

    A string is taken for text if it is empty or has a line break, a brace, `%` or a quote, and
    names no file.
    """
    ctx = ctx or context()
    if isinstance(source, str) and re.search(r'[\n{%"]|^$', source) and not os.path.isfile(source):
        return parse_text(source, "<input>", ctx)
    return parse_text(read_text(source), place_of(source).file, ctx)
