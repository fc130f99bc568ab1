"""What an op of another project declares, so that our passes can do more than leave it alone."""

from xdsl.ir import Operation, SSAValue
from xdsl.traits import OpTrait


class Kernel(OpTrait):
    """An op that only reads its operands, and writes every element of its tensor results.

    Bufferization gives each result a buffer of its own, and outlines the op as a kernel.
    """

    def source_of_size(self, op: Operation, result: int, axis: int) -> tuple[SSAValue, int]:
        """The operand, and its axis, that a dynamic dimension of a result is as large as."""
        return op.operands[0], axis
