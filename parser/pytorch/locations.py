"""The place in the user's Python source that each node of a graph came from."""

import linecache
import re
from functools import reduce
from pathlib import Path

import torch
from torch.fx import Node
from xdsl.dialects.builtin import CallSiteLoc, FileLineColLoc, IntAttr, LocationAttr, StringAttr

from layline.dialects.diagnostics import SourceFile

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_LIBRARIES = (str(Path(torch.__file__).parent / "_")[:-1], "<eval_with_key>")
_OWN_FILES = re.compile(r"layline[/\\]torch_\w+\.py$")


class Locations:
    def __init__(self) -> None:
        self._files: dict[str, StringAttr] = {}
        self._traces: dict[str, LocationAttr | None] = {}

    def of(self, node: Node) -> LocationAttr | None:
        return self.of_trace(node.meta.get("stack_trace") or "")

    def of_trace(self, trace: str) -> LocationAttr | None:
        """The innermost frame outside PyTorch, called from the others."""
        if trace not in self._traces:
            frames = [f for f in _FRAME.findall(trace) if not _OWN_FILES.search(f[0])]
            frames = [f for f in frames if not f[0].startswith(_LIBRARIES)] or frames[-1:]
            places: list[LocationAttr] = [self._place(file, int(line)) for file, line in frames]
            self._traces[trace] = (
                reduce(lambda caller, callee: CallSiteLoc(callee, caller), places)
                if places
                else None
            )
        return self._traces[trace]

    def _place(self, file: str, line: int) -> FileLineColLoc:
        if file not in self._files:
            source = SourceFile(file)
            source.text = "".join(linecache.getlines(file))
            self._files[file] = StringAttr(source)
        text = linecache.getline(file, line)
        column = len(text) - len(text.lstrip()) + 1
        return FileLineColLoc(self._files[file], IntAttr(line), IntAttr(column))
