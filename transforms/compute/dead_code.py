"""Removes the ops of a block that nothing needs, in one backward sweep."""

from xdsl.ir import Block
from xdsl.rewriter import Rewriter

from layline.transforms.compute.effects import is_dead


def remove_dead_ops(block: Block) -> None:
    for op in reversed(list(block.ops)):
        if is_dead(op):
            Rewriter.erase_op(op)
