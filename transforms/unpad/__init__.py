"""Removes padding from a model: computes only the positions that a mask calls real."""

import re
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from layline.dialects.diagnostics import error_at, remark
from layline.errors import LaylineError
from layline.transforms.functions import is_public, open_functions
from layline.transforms.pipelines import SimplifyPipeline
from layline.transforms.recognize import RecognizePass
from layline.transforms.unpad.axes import TokenGraph
from layline.transforms.unpad.mask import UNPADDED, Mask, record, zero_padding
from layline.transforms.unpad.plan import Plan
from layline.transforms.unpad.proofs import Prover
from layline.transforms.unpad.rewriting import apply_plan

__all__ = ["UNPADDED", "UnpadPass", "zero_padding"]


@dataclass(frozen=True)
class UnpadPass(ModulePass):
    """Computes only the real positions, wherever the argument `mask` provably hides the others.

    It first runs the passes of `layline-simplify` up to `layline-recognize`.
    """

    name = "layline-unpad"

    mask: int | str

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if (match := re.fullmatch(r"(?:arg)?(\d{1,9})", str(self.mask))) is None:
            raise LaylineError(f"cannot read the mask '{self.mask}'; write it like 1 or arg1")
        if all(UNPADDED in function.attributes for function in open_functions(op)):
            return
        for function in open_functions(op):
            if UNPADDED not in function.attributes and (ragged := _first_ragged_op(function)):
                raise error_at(ragged, "a ragged kernel has no padding for a mask to remove")
        _simplify(ctx, op)
        functions = open_functions(op)
        public = list(filter(is_public, functions))
        for function in public or functions:
            if UNPADDED not in function.attributes:
                if Mask.of(function, int(match[1])).skip_reshapes():
                    _simplify(ctx, op)
                _unpad(function, Mask.of(function, int(match[1])))


def _first_ragged_op(function: FuncOp) -> Operation | None:
    return next((op for op in function.walk() if op.name.startswith("ragged.")), None)


def _simplify(ctx: Context, module: ModuleOp) -> None:
    for step in SimplifyPipeline().passes():
        step.apply(ctx, module)
        if isinstance(step, RecognizePass):
            break


def _unpad(function: FuncOp, mask: Mask) -> None:
    graph = TokenGraph(function, mask)
    provers = (Prover(graph, reading) for reading in mask.readings())
    plan = Plan(max(provers, key=Prover.evidence))
    summed = sum(packing.summed is not None for packing in plan.packed.values())
    remark(
        function,
        f"padding is where the mask is {plan.mask.convention.description}: "
        f"{len(plan.packed) - summed} op(s) run on packed tokens, and {summed} on each sequence",
    )
    record(function, plan.mask, apply_plan(plan))
