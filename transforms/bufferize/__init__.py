"""`layline-bufferize`: turns functions on tensors into kernel launches on buffers."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from layline.dialects.memory import KERNEL, LaunchOp
from layline.transforms.bufferize.function import FunctionBufferizer
from layline.transforms.bufferize.outlining import Kernels
from layline.transforms.bufferize.support import check_function, touches_tensors


@dataclass(frozen=True)
class BufferizePass(ModulePass):
    """Outlines each compute op into a kernel, and gives every tensor a buffer in its layout."""

    name = "layline-bufferize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        launched = {inner.callee() for inner in op.walk() if isinstance(inner, LaunchOp)}
        functions = [
            function
            for function in op.ops
            if isinstance(function, func.FuncOp)
            and KERNEL not in function.attributes
            and function not in launched
            and touches_tensors(function)
        ]
        for function in functions:
            check_function(function)
        kernels = Kernels(op)
        for function in functions:
            FunctionBufferizer(function, kernels).run()
