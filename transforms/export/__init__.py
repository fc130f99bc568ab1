"""Takes IR from any stage on tensors back to the dialects of upstream MLIR."""

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute
from xdsl.passes import ModulePass

from layline.dialects import memory
from layline.dialects.diagnostics import error_at
from layline.transforms.decompose import DecomposePass
from layline.transforms.export.layouts import lower_pins, pin_layouts
from layline.transforms.export.loops import lower_loops
from layline.transforms.functions import open_functions
from layline.transforms.ragged.prelude import PreludePass

_OURS = ("layout.", "memory.", "nn.", "ragged.")


@dataclass(frozen=True)
class ExportPass(ModulePass):
    """Leaves only upstream dialects, with each tensor in the physical shape of its layout.

    `linalg.generic` ops read and write the physical tensors through their indexing maps, constants
    are packed, and a conversion is a copying generic. Arguments and results keep their logical
    shapes. A halo becomes a `tensor.pad`; replicas, places and memory spaces are dropped.
    """

    name = "layline-export"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        functions = [each for each in op.ops if isinstance(each, FuncOp)]
        if lowered := [each for each in op.walk() if _is_bufferized(each)]:
            raise error_at(lowered[0], f"{self.name} needs tensors: run it before bufferization")
        for function in functions:
            function.attributes = _foreign(function.attributes)
            function.arg_attrs = _foreign_lists(function.arg_attrs)
            function.res_attrs = _foreign_lists(function.res_attrs)
        for function in open_functions(op):
            pin_layouts(function)
        PreludePass().apply(ctx, op)
        for function in open_functions(op):
            lower_loops(function)
        DecomposePass().apply(ctx, op)
        for function in open_functions(op):
            lower_pins(function)
        for each in op.walk():
            if each.name.startswith(_OURS):
                raise error_at(each, f"'{each.name}' cannot be exported from here")
            each.attributes = _foreign(each.attributes)


def _is_bufferized(op: object) -> bool:
    return isinstance(op, memory.ArenaOp | memory.LaunchOp | memory.ConstantOp) or (
        isinstance(op, FuncOp) and memory.BUFFERIZED in op.attributes
    )


def _foreign(attributes: Mapping[str, Attribute]) -> dict[str, Attribute]:
    return {name: value for name, value in attributes.items() if not name.startswith(_OURS)}


def _foreign_lists(lists: ArrayAttr[DictionaryAttr] | None) -> ArrayAttr[DictionaryAttr] | None:
    kept = [DictionaryAttr(_foreign(each.data)) for each in lists or ()]
    return ArrayAttr(kept) if any(each.data for each in kept) else None
