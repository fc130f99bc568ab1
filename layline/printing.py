"""Prints IR that reads back exactly, with its weights inside the text or in a file beside it."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import (
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    FusedLoc,
    ShapedType,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.printer import Printer
from xdsl.syntax_printer import SyntaxPrinter

from layline.dialects.diagnostics import written_location
from layline.dialects.weights import StoredHandle, blob_text, resource_bytes, weight_of
from layline.files import replacing

INLINE_BYTES = 1 << 24
"""A saved module whose weights are larger than this, in all, keeps them in a second file."""

_MOST_LISTED = 100  # Longer constants print in hexadecimal, as in MLIR.


def weights_path(path: str | os.PathLike[str]) -> Path:
    """The suffix is added, so that a user's `model.safetensors` is never overwritten."""
    return Path(f"{os.fspath(path)}.safetensors")


@dataclass(frozen=True)
class Style:
    generic: bool = False
    debuginfo: bool = False
    properties_as_attributes: bool = False
    highlight: bool = False
    elide_above: int | None = None
    """Constants with more elements than this are left out, so the text no longer runs."""


class _Printer(Printer):
    def __init__(self, style: Style) -> None:
        self.text = StringIO()
        super().__init__(self.text, style.generic, style.properties_as_attributes, style.debuginfo)
        self.elide_above = style.elide_above
        self.resources: dict[str, Callable[[], np.ndarray]] = {}
        self.resource_bytes = 0
        self._names: dict[str, str] = {}

    def print_ssa_value(self, value: SSAValue) -> str:
        # xDSL numbers repeated names, so it would print a second %a and a first %a_1 alike.
        if (hint := value.name_hint) and hint[-1].isdigit():
            value.name_hint = re.sub(r"(_\d+)+$", "", hint)
        return super().print_ssa_value(value)

    def print_attribute(self, attribute: Attribute) -> None:
        if isinstance(attribute, DenseIntOrFPElementsAttr | DenseResourceAttr):
            self._print_constant(attribute)
            self.print_string(" : ")
            attribute = attribute.type
        elif isinstance(attribute, FusedLoc):
            attribute = written_location(attribute)
        super().print_attribute(attribute)

    def _print_constant(self, attr: DenseIntOrFPElementsAttr | DenseResourceAttr) -> None:
        weight = weight_of(attr)
        if weight is not None and weight.splat is not None:
            self._print_values(np.asarray(weight.splat), attr.type)
        elif self.elide_above is not None and attr.type.element_count() > self.elide_above:
            self.print_string("dense_resource<__elided__>")
        elif isinstance(attr, DenseResourceAttr):
            self.print_string("dense_resource<")
            self.print_identifier_or_string_literal(self._resource_name(attr))
            self.print_string(">")
        elif weight is None or not weight.size:
            attr.print_without_type(self)
        elif weight.size > _MOST_LISTED and weight.dtype != np.bool_:
            self.print_string(f'dense<"0x{attr.data.data.hex().upper()}">')
        else:  # xDSL would take [0.0, -0.0] for a splat.
            self._print_values(weight.array(), attr.type)

    def _print_values(self, values: np.ndarray, type: ShapedType) -> None:
        element = cast(Any, type).get_element_type()

        def print_part(part: Any) -> None:
            if part.ndim:
                with self.in_square_brackets():
                    self.print_list(part, print_part)
            elif part.dtype.kind in "biu":
                self.print_int(int(part), element)
            else:
                self.print_float(float(part), element)

        self.print_string("dense")
        with self.in_angle_brackets():
            print_part(values)

    def _resource_name(self, attr: DenseResourceAttr) -> str:
        """Names stored weights in order of appearance, so that output is reproducible."""
        handle = attr.resource_handle.data
        if handle in self._names:
            return self._names[handle]
        if isinstance(handle, StoredHandle):
            name, read, size = (
                f"weight_{len(self._names)}",
                handle.weight.array,
                handle.weight.nbytes,
            )
        elif (data := resource_bytes(handle)) is None:
            return str(handle)
        else:
            weight = weight_of(attr)
            name, size = str(handle), data.size
            read = weight.array if weight and weight.nbytes == size else data.view
        while name in self.resources:
            name += "_"
        self._names[handle], self.resources[name] = name, read
        self.resource_bytes += size
        return name

    def print_resources(self) -> None:
        if not self.resources:
            return
        self.print_string("\n{-#\n  dialect_resources: {\n    builtin: {\n")
        for number, (name, read) in enumerate(self.resources.items()):
            self.print_string(",\n      " if number else "      ")
            self.print_identifier_or_string_literal(name)
            self.print_string(f': "{blob_text(read())}"')
        self.print_string("\n    }\n  }\n#-}\n")


class _HighlightingPrinter(_Printer, SyntaxPrinter):
    pass


def _printed(op: Operation, style: Style | None) -> _Printer:
    style = style or Style()
    printer = (_HighlightingPrinter if style.highlight else _Printer)(style)
    printer.print_op(op)
    printer.print_string("\n")
    return printer


def to_text(op: Operation, style: Style | None = None) -> str:
    """Self-contained text: the data of every weight follows the ops."""
    printer = _printed(op, style)
    printer.print_resources()
    return printer.text.getvalue()


def save(op: Operation, path: str | os.PathLike[str], style: Style | None = None) -> None:
    """Writes IR to `path`, and weights too large for text to `weights_path(path)`."""
    printer = _printed(op, style)
    with ExitStack() as files:
        text_file = files.enter_context(replacing(path))
        if printer.resource_bytes > INLINE_BYTES and text_file != Path(path):
            from safetensors.numpy import save_file

            arrays = {
                name: np.ascontiguousarray(read()) for name, read in printer.resources.items()
            }
            save_file(arrays, files.enter_context(replacing(weights_path(path))))
        else:
            printer.print_resources()
        text_file.write_text(printer.text.getvalue(), encoding="utf-8")
