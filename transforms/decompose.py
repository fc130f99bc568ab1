"""`layline-decompose`: leaves no `nn` op in a function."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern
from xdsl.rewriter import InsertPoint

from layline.dialects import nn
from layline.dialects.layout import ConvertOp, layout_of
from layline.transforms.compute.decomposition import decompose
from layline.transforms.functions import open_functions


def dissolve(group: nn.FusedOp, rewriter: PatternRewriter) -> None:
    """Puts the ops of a group in its place."""
    results = list(group.yielded)
    assert group.body.block.last_op is not None
    rewriter.erase(group.body.block.last_op)
    rewriter.inline_block(group.body.block, InsertPoint.before(group))
    rewriter.replace(group, [], results)


class _Decompose(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if isinstance(op, nn.FusedOp):
            dissolve(op, rewriter)
        elif (result := decompose(op, rewriter)) is not None:
            if result.type != op.results[0].type:
                result = rewriter.insert(ConvertOp(result, layout_of(op.results[0].type))).result
            rewriter.replace(op, [], [result])


@dataclass(frozen=True)
class DecomposePass(ModulePass):
    """Replaces every `nn` op by `linalg.generic` ops, and dissolves `nn.fused` groups."""

    name = "layline-decompose"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in open_functions(op):
            PatternRewriteWalker(_Decompose()).rewrite_region(function.body)
