"""The container of a saved model: an uncompressed ZIP file that starts with a manifest."""

import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from layline.errors import LaylineError, Location
from layline.files import reading_file

VERSION = 1

_FORMAT = "layline model"
_MANIFEST = "manifest.json"
_CHUNK_BYTES = 256 << 10  # Stays in L2 between being read, checked and copied.
_DAMAGE = (zipfile.BadZipFile, EOFError, KeyError, ValueError, RuntimeError, OverflowError, OSError)

Member = bytes | np.ndarray


def write_archive(
    file: IO[bytes], manifest: Mapping[str, Any], members: Mapping[str, Member]
) -> None:
    text = json.dumps({"format": _FORMAT, "version": VERSION, **manifest})
    with zipfile.ZipFile(file, "w") as archive:
        for name, member in {_MANIFEST: text.encode(), **members}.items():
            data = member if isinstance(member, bytes) else member.reshape(-1).view(np.uint8).data
            entry = zipfile.ZipInfo(name)  # Has a fixed date, so equal models give equal files.
            archive.writestr(entry, data)


def is_archive(path: str) -> bool:
    """A pipe is not, since looking would use up its start."""
    if not os.path.isfile(path):
        return False
    with reading_file(path), open(path, "rb") as file:
        return _starts_with_manifest(file)


def _starts_with_manifest(file: IO[bytes]) -> bool:
    start = file.read(30 + len(_MANIFEST))  # A member's name follows 30 bytes of its header.
    return start.startswith(b"PK") and start.endswith(_MANIFEST.encode())


class Archive:
    """Every read is checked against the member's CRC."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.location = Location(name)
        self._size = file.seek(0, 2)
        file.seek(0)
        if not _starts_with_manifest(file):
            raise LaylineError("this is not a saved Layline model", self.location)
        with self._reading():
            self._zip = zipfile.ZipFile(file)
            self.manifest: dict[str, Any] = json.loads(self.read(_MANIFEST))
        if not isinstance(self.manifest, dict) or self.manifest.get("format") != _FORMAT:
            raise LaylineError("this is not a saved Layline model", self.location)
        if (version := self.manifest.get("version")) not in range(1, VERSION + 1):
            message = f"the file has format version {version}, and this Layline reads {VERSION}"
            raise LaylineError(f"{message}; upgrade Layline", self.location)

    def size(self, name: str) -> int:
        with self._reading():
            entry = self._zip.getinfo(name)
        if entry.compress_type != zipfile.ZIP_STORED or entry.file_size > self._size:
            raise self.damaged(f"{name} is compressed, or larger than the file")
        return entry.file_size

    def read(self, name: str) -> bytes:
        self.size(name)
        with self._reading():
            return self._zip.read(name)

    def read_into(self, name: str, array: np.ndarray) -> None:
        """Fills a contiguous array, which must be exactly as large as the member."""
        if self.size(name) != array.nbytes:
            raise self.damaged(f"{name} must have {array.nbytes} bytes")
        room = array.reshape(-1).view(np.uint8).data
        with self._reading(), self._zip.open(name) as member:
            for start in range(0, len(room), _CHUNK_BYTES):
                room[start : start + _CHUNK_BYTES] = member.read(_CHUNK_BYTES)

    def damaged(self, cause: object) -> LaylineError:
        return LaylineError(f"the saved model is truncated or damaged ({cause})", self.location)

    @contextmanager
    def reading_manifest(self) -> Iterator[None]:
        """For code that takes the manifest's keys and types on trust."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise self.damaged(f"in its manifest: {error}") from None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise self.damaged(error) from None
