"""Removes the ops of a block that nothing needs, in one backward sweep."""

from xdsl.ir import Block
from xdsl.rewriter import Rewriter

from layline.transforms.compute.dataflow import is_pure


def remove_dead_ops(block: Block) -> None:
    for op in reversed(list(block.ops)):
        if all(result.first_use is None for result in op.results) and is_pure(op):
            Rewriter.erase_op(op)
