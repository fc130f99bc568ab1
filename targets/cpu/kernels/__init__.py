"""Generates LLVM IR for the kernels of the `cpu` dialect."""

from llvmlite import ir
from xdsl.ir import Operation

from layline.dialects import nn
from layline.dialects.diagnostics import error_at
from layline.errors import LaylineError
from layline.targets.cpu.dialect import AttentionOp, GemmOp, KernelOp, LoopSchedule
from layline.targets.cpu.kernels.attention import emit_attention
from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.gemm import emit_gemm
from layline.targets.cpu.kernels.halos import emit_halo
from layline.targets.cpu.kernels.loops import emit_loops
from layline.targets.cpu.llvm.builder import Builder
from layline.targets.cpu.llvm.types import I32, I64, PTR
from layline.targets.cpu.machine import Machine
from layline.targets.cpu.plans import Planner, compute_op, layouts_in
from layline.targets.cpu.plans.access import Placed
from layline.targets.cpu.plans.attention import Attention
from layline.targets.cpu.plans.loops import plan_loops
from layline.targets.cpu.plans.products import product_for
from layline.targets.cpu.runtime.program import Failure
from layline.transforms.typical_sizes import UNKNOWN_EXTENT


def emit_kernel(module: ir.Module, name: str, kernel: Operation, machine: Machine) -> list[Failure]:
    """Defines `i32 name(ptr slots, i64 part, i64 parts)`, which returns 0 or 1 + a failure's index."""
    assert isinstance(kernel, KernelOp)
    op, layouts = compute_op(kernel), layouts_in(kernel)
    planner = Planner(op, machine, lambda n: n if isinstance(n, int) else UNKNOWN_EXTENT)
    try:
        frame = Frame(Builder.define(module, name, I32, [PTR, I64, I64], machine), kernel)
        for result in op.results:
            emit_halo(frame, result)
        if isinstance(kernel, AttentionOp):
            attention = planner.attention and Attention.of(
                planner.place(planner.attention, layouts)
            )
            if not attention or not attention.fits(kernel.schedule.vectors):
                raise _misfit(kernel)
            assert isinstance(op, nn.AttentionOp)
            emit_attention(frame, attention, kernel.schedule, op.zero_masked is not None)
        else:
            _emit_formulas(frame, [planner.place(formula, layouts) for formula in planner.formulas])
    except LaylineError as error:  # An element type or op that the back end lacks.
        raise error if error.location else error_at(op, error.message) from None
    frame.b.ret(I32(0))
    return frame.failures


def _emit_formulas(frame: Frame, formulas: list[Placed]) -> None:
    kernel, (*earlier, last) = frame.kernel, formulas
    if earlier and kernel.max_parts > 1:
        raise _misfit(kernel)
    for placed in earlier:
        emit_loops(frame, placed, plan_loops(placed)[0])
    if isinstance(kernel, GemmOp):
        product = product_for(last, kernel.schedule)
        if product is None or (levels := product.levels()) is None:
            raise _misfit(kernel)
        emit_gemm(frame, product, levels, kernel.schedule)
    elif _suits(kernel.schedule, last):
        emit_loops(frame, last, kernel.schedule)
    else:
        raise _misfit(kernel)


def _suits(schedule: LoopSchedule, placed: Placed) -> bool:
    free = {None, *placed.formula.loops} - placed.formula.ordered
    tiled_well = (
        schedule.vector_loop not in (None, schedule.tile_loop) and not placed.formula.ordered
    )
    return free.issuperset(schedule) and (schedule.tile_loop is None or tiled_well)


def _misfit(kernel: KernelOp) -> LaylineError:
    return error_at(
        kernel, f"the schedule of this {kernel.name} does not suit its body and layouts"
    )
