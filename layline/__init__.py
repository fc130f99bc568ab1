"""Layline: a tensor compiler that decides where data sits for a whole model at once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from layline.errors import LaylineError

if TYPE_CHECKING:
    from layline.api import compile
    from layline.model import Model
    from layline.pytorch.decorator import kernel
    from layline.ragged.batch import Ragged
    from layline.reading import context, parse
    from layline.saving import load

__all__ = ["LaylineError", "Model", "Ragged", "compile", "context", "kernel", "load", "parse"]

# Loaded on first use, so that the solvers and `layline --help` never pay for xDSL.
_LAZY = {
    "Model": "model",
    "Ragged": "ragged.batch",
    "compile": "api",
    "context": "reading",
    "kernel": "pytorch.decorator",
    "load": "saving",
    "parse": "reading",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'layline' has no attribute {name!r}")
    return getattr(import_module(f"layline.{_LAZY[name]}"), name)
