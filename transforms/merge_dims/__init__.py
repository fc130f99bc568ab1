"""Gives each contraction as few loops as the shapes of its tensors allow."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from layline.transforms.compute.dead_code import remove_dead_ops
from layline.transforms.compute.extents import remembering_extents
from layline.transforms.functions import open_functions
from layline.transforms.merge_dims.attention import merge_attention_loops
from layline.transforms.merge_dims.merging import merge_dimensions
from layline.transforms.simplify_shapes.rewriting import simplify_shapes


@dataclass(frozen=True)
class MergeDimsPass(ModulePass):
    """Merges the loops of a contraction that run over adjacent dimensions of all its tensors."""

    name = "layline-merge-dims"

    @remembering_extents()
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in open_functions(op):
            block = function.body.block
            shapes, emitter = simplify_shapes(block)
            merge_attention_loops(block, shapes, emitter)
            merge_dimensions(block, shapes, emitter)
            remove_dead_ops(block)
