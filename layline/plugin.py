"""Registers our dialects, passes and output formats with xDSL, each loaded on first use."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from xdsl.universe import Universe


def _lazy(paths: dict[str, str]) -> dict[str, Callable[[], Any]]:
    def factory(path: str) -> Callable[[], Any]:
        # xDSL takes a factory that has any parameter, as a `partial` would, for another kind.
        return lambda: resolve_name(f"layline.{path}")

    return {name: factory(path) for name, path in paths.items()}


DIALECTS = _lazy(
    {
        "cpu": "targets.cpu.dialect:Cpu",
        "layout": "dialects.layout:LayoutDialect",
        "memory": "dialects.memory:Memory",
        "nn": "dialects.nn:NN",
        "pim": "dialects.pim:Pim",
        "aim": "targets.pim.dialects:Aim",
        "attacc": "targets.pim.dialects:AttAcc",
        "hbm_pim": "targets.pim.dialects:HbmPim",
        "ragged": "dialects.ragged:Ragged",
        "trainium": "targets.trainium.dialect:Trainium",
    }
)

PASSES = _lazy(
    {
        "layline-pin-encodings": "transforms.pin_encodings:PinEncodingsPass",
        "layline-specialize": "transforms.specialize:SpecializePass",
        "layline-generalize": "transforms.generalize:GeneralizePass",
        "layline-simplify-shapes": "transforms.simplify_shapes:SimplifyShapesPass",
        "layline-absorb-views": "transforms.absorb_views:AbsorbViewsPass",
        "layline-fold-constants": "transforms.fold_constants:FoldConstantsPass",
        "layline-recognize": "transforms.recognize:RecognizePass",
        "layline-decompose": "transforms.decompose:DecomposePass",
        "layline-set-precision": "transforms.precision:SetPrecisionPass",
        "layline-fuse": "transforms.fuse:FusePass",
        "layline-merge-dims": "transforms.merge_dims:MergeDimsPass",
        "layline-unpad": "transforms.unpad:UnpadPass",
        "layline-ragged-simplify": "transforms.ragged.simplify:SimplifySlicesPass",
        "layline-ragged-choose-storage": "transforms.ragged.storage:ChooseStoragePass",
        "layline-ragged-fuse-storage": "transforms.ragged.storage_fusion:FuseStoragePass",
        "layline-ragged-fuse-loops": "transforms.ragged.loop_fusion:FuseLoopsPass",
        "layline-ragged-pad-loops": "transforms.ragged.padding:PadLoopsPass",
        "layline-ragged-split": "transforms.ragged.padding:SplitPass",
        "layline-ragged-fuse-horizontally": "transforms.ragged.threads:FuseHorizontallyPass",
        "layline-ragged-balance": "transforms.ragged.threads:BalancePass",
        "layline-ragged-prelude": "transforms.ragged.prelude:PreludePass",
        "layline-ragged": "transforms.ragged.pipeline:RaggedPipeline",
        "layline-assign-layouts": "transforms.assign_layouts:AssignLayoutsPass",
        "layline-export": "transforms.export:ExportPass",
        "layline-bufferize": "transforms.bufferize:BufferizePass",
        "layline-plan-memory": "transforms.plan_memory:PlanMemoryPass",
        "layline-cpu-winograd": "targets.cpu.winograd:WinogradPass",
        "layline-cpu-schedule": "targets.cpu.schedule:SchedulePass",
        "layline-trainium-tile": "targets.trainium.lowering:TilePass",
        "layline-trainium-synchronize": "targets.trainium.synchronize:SynchronizePass",
        "layline-simplify": "transforms.pipelines:SimplifyPipeline",
        "layline-pim-prepare": "targets.pim.passes:PreparePass",
        "layline-pim-schedule": "targets.pim.passes:SchedulePass",
        "layline-pim-commands": "targets.pim.passes:CommandsPass",
        "layline-to-pim": "targets.pim.target:PimPipeline",
        "layline-to-trainium": "targets.trainium.target:TrainiumPipeline",
        "layline-to-cpu": "targets.cpu.target:CpuPipeline",
    }
)

FORMATS = _lazy(
    {
        "layline-llvm": "targets.cpu.listing:LlvmListing",
        "layline-asm": "targets.cpu.listing:AssemblyListing",
    }
)

UNIVERSE = Universe(all_dialects=DIALECTS, all_passes=PASSES, all_targets=FORMATS)
