"""The place in the user's Python source that each node of a graph came from."""

import inspect
import linecache
import os
import re
from collections.abc import Callable
from functools import cache, reduce
from types import FrameType
from typing import Any

import torch
from torch.fx import Node
from torch.fx.traceback import preserve_node_meta, set_stack_trace
from torch.overrides import TorchFunctionMode
from xdsl.dialects.builtin import CallSiteLoc, FileLineColLoc, IntAttr, LocationAttr, StringAttr

from layline.dialects.diagnostics import SourceFile

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_OWN_FILES = re.compile(r"layline[/\\](torch_backend|pytorch[/\\]\w+)\.py$|^<eval_with_key>")


def _is_own(file: str) -> bool:
    return file == __file__ or _OWN_FILES.search(file) is not None


@cache
def _is_users(file: str) -> bool:
    return not (_is_own(file) or file.startswith(_TORCH_FOLDER))


class LineRecorder(TorchFunctionMode):
    """Gives traced nodes every frame below `outermost`. Export keeps only those of `forward`."""

    def __init__(self, outermost: FrameType | None) -> None:
        super().__init__()
        self._outermost = outermost

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        lines: list[str] = []
        frame = inspect.currentframe()
        while frame is not None and frame is not self._outermost:
            if _is_users(file := frame.f_code.co_filename):
                lines.append(f'  File "{file}", line {frame.f_lineno}, in {frame.f_code.co_name}\n')
            frame = frame.f_back
        with preserve_node_meta():
            if lines:
                set_stack_trace(lines[::-1])
            return func(*args, **(kwargs or {}))


class Locations:
    def __init__(self) -> None:
        self._files: dict[str, StringAttr] = {}
        self._traces: dict[str, LocationAttr | None] = {}

    def of(self, node: Node) -> LocationAttr | None:
        return self.of_trace(node.meta.get("stack_trace") or "")

    def of_trace(self, trace: str) -> LocationAttr | None:
        """The innermost frame outside PyTorch, called from the others."""
        if trace not in self._traces:
            frames = [frame for frame in _FRAME.findall(trace) if not _is_own(frame[0])]
            frames = [frame for frame in frames if _is_users(frame[0])] or frames[-1:]
            places: list[LocationAttr] = [self._place(file, int(line)) for file, line in frames]
            self._traces[trace] = reduce(_called, places) if places else None
        return self._traces[trace]

    def _place(self, file: str, line: int) -> FileLineColLoc:
        if file not in self._files:
            source = SourceFile(file)
            source.text = "".join(linecache.getlines(file))
            self._files[file] = StringAttr(source)
        text = linecache.getline(file, line)
        column = len(text) - len(text.lstrip()) + 1
        return FileLineColLoc(self._files[file], IntAttr(line), IntAttr(column))


def _called(caller: LocationAttr, callee: LocationAttr) -> LocationAttr:
    return CallSiteLoc(callee, caller)
