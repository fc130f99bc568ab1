"""`layline-ragged`: all the passes on ragged tensors, in order."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from layline.transforms.functions import open_functions
from layline.transforms.pipelines import Pipeline, SimplifyPipeline
from layline.transforms.ragged.loop_fusion import FuseLoopsPass
from layline.transforms.ragged.padding import PadLoopsPass, SplitPass
from layline.transforms.ragged.prelude import PreludePass
from layline.transforms.ragged.regions import compute_ops
from layline.transforms.ragged.simplify import SimplifySlicesPass
from layline.transforms.ragged.storage import ChooseStoragePass
from layline.transforms.ragged.storage_fusion import FuseStoragePass
from layline.transforms.ragged.threads import BalancePass, FuseHorizontallyPass


@dataclass(frozen=True)
class RaggedPipeline(Pipeline):
    """Lowers the maps of simplified functions until each can be one kernel.

    Ops that leave their maps are simplified again, among the dense ops around them.
    """

    name = "layline-ragged"

    target: str = "cpu"
    machine: str | None = None
    strategy: str = "optimal"
    shapes: tuple[str, ...] = ()
    precision: str | None = None

    def passes(self) -> Sequence[ModulePass]:
        return (
            SimplifySlicesPass(self.precision),
            ChooseStoragePass(self.target, self.machine, self.strategy, self.shapes),
            FuseStoragePass(),
            FuseLoopsPass(),
            PadLoopsPass(),
            SplitPass(),
            FuseHorizontallyPass(),
            BalancePass(),
            PreludePass(),
        )

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        before = _dense_ops(op)
        *steps, prelude = self.passes()
        for step in steps:
            step.apply(ctx, op)
        if not _dense_ops(op) <= before:
            SimplifyPipeline(self.precision).apply(ctx, op)
        prelude.apply(ctx, op)


def _dense_ops(module: ModuleOp) -> set[Operation]:
    functions = open_functions(module)
    return {op for function in functions for op in compute_ops(function.body.block)}
