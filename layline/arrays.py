"""Reads and writes files of named arrays."""

import os
import tokenize
import zipfile
from collections.abc import Container, Mapping
from pathlib import Path

import numpy as np
import safetensors
from safetensors import SafetensorError

from layline.dialects.element_types import bfloat16, is_bfloat16
from layline.errors import LaylineError, Location
from layline.files import reading_file, replacing

MAX_EXPANSION = 4 << 30
"""The bytes that unpacking may add to an `.npz` file."""

_DAMAGE = (
    ValueError,
    TypeError,
    RuntimeError,
    MemoryError,
    OverflowError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
)


def _read_npz(path: Path, wanted: Container[str] | None) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        assert archive.zip is not None
        unpacked = sum(member.file_size for member in archive.zip.infolist())
        if unpacked > os.fstat(file.fileno()).st_size + MAX_EXPANSION:
            raise ValueError(f"it expands by over {MAX_EXPANSION >> 30} GiB; save it uncompressed")
        names = (name for name in archive if wanted is None or name in wanted)
        arrays = {name: np.asarray(archive[name]) for name in names}
    # NumPy has no name for bf16, so it saves that type as two untyped bytes.
    return {k: x.view(bfloat16()) if x.dtype == "V2" else x for k, x in arrays.items()}


def _read_safetensors(path: Path, wanted: Container[str] | None) -> dict[str, np.ndarray]:
    with safetensors.safe_open(path, "numpy") as file:
        names = [name for name in file.keys() if wanted is None or name in wanted]  # noqa: SIM118
        for name in names:
            dtype = file.get_slice(name).get_dtype()
            if dtype == "BF16":
                bfloat16()  # NumPy must know the type before safetensors asks for it.
            elif dtype.startswith(("F8", "F6", "F4")):
                raise ValueError(f"{name} has the type {dtype}, which is not supported")
        return {name: file.get_tensor(name) for name in names}


def read_arrays(
    path: str | os.PathLike[str], wanted: Container[str] | None = None
) -> dict[str, np.ndarray]:
    """The `wanted` arrays in a `.safetensors` file, or else an `.npz`. Nothing is unpickled."""
    path = Path(path)
    is_safetensors = path.suffix.lower() == ".safetensors"
    try:
        with reading_file(path):
            return (_read_safetensors if is_safetensors else _read_npz)(path, wanted)
    except (*_DAMAGE, SafetensorError) as error:
        kind = ".safetensors" if is_safetensors else ".npz"
        raise LaylineError(f"cannot read as {kind}: {error}", Location(str(path))) from None


def write_npz(path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray]) -> None:
    """Saves arrays as `numpy.savez` does, with bf16 as float32."""
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, array in arrays.items():
            stored = array.astype(np.float32) if is_bfloat16(array.dtype) else array
            # An entry made by hand has a fixed date, so equal results give equal files.
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.save(entry, stored, allow_pickle=False)
