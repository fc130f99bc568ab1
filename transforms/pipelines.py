"""Passes that run other passes."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from layline.transforms.absorb_views import AbsorbViewsPass
from layline.transforms.fold_constants import FoldConstantsPass
from layline.transforms.fuse import FusePass
from layline.transforms.generalize import GeneralizePass
from layline.transforms.merge_dims import MergeDimsPass
from layline.transforms.pin_encodings import PinEncodingsPass
from layline.transforms.precision import SetPrecisionPass
from layline.transforms.recognize import RecognizePass
from layline.transforms.simplify_shapes import SimplifyShapesPass


class Pipeline(ModulePass):
    @abstractmethod
    def passes(self) -> Sequence[ModulePass]: ...

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for step in self.passes():
            step.apply(ctx, op)


@dataclass(frozen=True)
class SimplifyPipeline(Pipeline):
    """Every target-independent pass that comes before layouts are chosen."""

    name = "layline-simplify"

    precision: str | None = None

    def passes(self) -> Sequence[ModulePass]:
        return (
            PinEncodingsPass(),
            GeneralizePass(),
            SimplifyShapesPass(),
            AbsorbViewsPass(),
            FoldConstantsPass(),
            RecognizePass(),
            *([SetPrecisionPass(self.precision, store_all=True)] if self.precision else []),
            FusePass(),
            MergeDimsPass(),
        )
