"""Resolves sizes symbolically, and checks at run time whatever cannot be proved of them."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from layline.transforms.compute.dead_code import remove_dead_ops
from layline.transforms.functions import open_functions
from layline.transforms.simplify_shapes.rewriting import simplify_shapes


@dataclass(frozen=True)
class SimplifyShapesPass(ModulePass):
    """Folds shape arithmetic, and asserts each condition on dynamic sizes once."""

    name = "layline-simplify-shapes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in open_functions(op):
            simplify_shapes(function.body.block)
            remove_dead_ops(function.body.block)
