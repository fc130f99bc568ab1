"""Reduces the many ways of writing a computation to the few that later passes know."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import GreedyRewritePatternApplier, PatternRewriteWalker

from layline.transforms.functions import open_functions
from layline.transforms.generalize import loops, rearranging, scalars
from layline.transforms.generalize.inlining import inline_calls


@dataclass(frozen=True)
class GeneralizePass(ModulePass):
    """Inlines calls, and rewrites named linalg ops and whole-tensor arithmetic as linalg.generic.

    Softmax and scan become `nn` ops, and affine maps become arith.
    """

    name = "layline-generalize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        inline_calls(op)
        patterns = GreedyRewritePatternApplier(
            [*loops.PATTERNS, *rearranging.PATTERNS, *scalars.PATTERNS], dce_enabled=False
        )
        for function in open_functions(op):
            PatternRewriteWalker(patterns).rewrite_region(function.body)
