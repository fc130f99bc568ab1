"""Removes the ops that only rearrange data, by changing how other ops index it."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from layline.transforms.absorb_views.lowering import lower_rearrangements
from layline.transforms.absorb_views.refinement import gathers_and_indices, refine
from layline.transforms.compute.dead_code import remove_dead_ops
from layline.transforms.functions import open_functions
from layline.transforms.simplify_shapes.reshaping import Reshaper
from layline.transforms.simplify_shapes.rewriting import simplify_shapes


@dataclass(frozen=True)
class AbsorbViewsPass(ModulePass):
    """Turns reshapes, transposes, broadcasts and slices into loops and indexing maps."""

    name = "layline-absorb-views"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in open_functions(op):
            block = function.body.block
            shapes, emitter = simplify_shapes(block)
            lower_rearrangements(block, Reshaper(shapes, emitter))
            # Gathers go first: those that turn out to be affine tie more dimensions together.
            if gathers := gathers_and_indices(block):
                refine(block, shapes, emitter, gathers)
            refine(block, shapes, emitter, set(block.ops))
            remove_dead_ops(block)
