"""Generates LLVM IR for the kernels of the `cpu` dialect."""

from collections.abc import Mapping, Sequence
from functools import partial

from llvmlite import ir
from xdsl.ir import Operation, SSAValue

from layline.dialects import nn
from layline.dialects.diagnostics import error_at
from layline.dialects.layout import Layout
from layline.dialects.ragged import MapOp
from layline.errors import LaylineError
from layline.targets.cpu.dialect import (
    AttentionSchedule,
    GemmSchedule,
    KernelOp,
    LoopSchedule,
    RaggedOp,
    Schedule,
)
from layline.targets.cpu.kernels.attention import emit_attention
from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.gemm import emit_gemm
from layline.targets.cpu.kernels.halos import emit_halo
from layline.targets.cpu.kernels.loops import emit_loops
from layline.targets.cpu.kernels.ragged import emit_map
from layline.targets.cpu.kernels.triangle import TriangularGemm
from layline.targets.cpu.kernels.varying_gemm import VaryingGemm
from layline.targets.cpu.llvm.builder import Builder
from layline.targets.cpu.llvm.types import I32, I64, PTR
from layline.targets.cpu.machine import Machine
from layline.targets.cpu.plans import Planner, compute_op, layouts_in
from layline.targets.cpu.plans.access import Placed
from layline.targets.cpu.plans.attention import Attention
from layline.targets.cpu.plans.loops import plan_loops
from layline.targets.cpu.plans.slices import layouts_for
from layline.targets.cpu.runtime.program import Failure
from layline.transforms.arguments.typical_sizes import UNKNOWN_EXTENT
from layline.transforms.compute.expressions import Read
from layline.transforms.compute.extents import extents_of
from layline.transforms.compute.formulas import Formula, Store
from layline.transforms.compute.indexing import loop_indices
from layline.transforms.compute.kernels import updated_operand


def emit_kernel(module: ir.Module, name: str, kernel: Operation, machine: Machine) -> list[Failure]:
    """Defines `i32 name(ptr slots, i64 part, i64 parts)`, returning 0 or 1 + a failure's index."""
    assert isinstance(kernel, KernelOp)
    op, layouts = compute_op(kernel), layouts_in(kernel)
    try:
        frame = Frame(Builder.define(module, name, I32, [PTR, I64, I64], machine), kernel)
        if isinstance(op, MapOp) != isinstance(kernel, RaggedOp):
            raise _misfit(kernel)
        if isinstance(op, MapOp):
            emit_map(frame, op, partial(_emit_in_slice, layouts))
        else:
            for result in op.results:
                emit_halo(frame, result)
            _emit_op(frame, op, layouts, kernel.schedule)
    except LaylineError as error:  # An element type or op that the back end lacks.
        raise error if error.location else error_at(op, error.message) from None
    frame.b.ret(I32(0))
    return frame.failures


def _emit_in_slice(shared: Mapping[SSAValue, Layout], frame: Frame, op: Operation) -> None:
    if (schedule := RaggedOp.schedule_of(op)) is None:
        raise error_at(op, f"this {op.name} has no schedule: run layline-cpu-schedule first")
    # A slice cannot take over another's memory, so what an op leaves unchanged is copied.
    sources = ((result, updated_operand(op, result.index)) for result in op.results)
    copies = [
        _copy(source, result)
        for result, source in sources
        if source is not None and source in frame.buffers
    ]
    _emit_op(frame, op, layouts_for(op, shared), schedule, copies)


def _copy(source: SSAValue, result: SSAValue) -> Formula:
    extents = {loop: (extent,) for loop, extent in enumerate(extents_of(result))}
    indices = loop_indices(extents)
    return Formula(tuple(extents), extents, (Store(result, indices, Read(source, indices)),))


def _emit_op(
    frame: Frame,
    op: Operation,
    layouts: Mapping[SSAValue, Layout],
    schedule: Schedule,
    first: Sequence[Formula] = (),
) -> None:
    kernel, machine = frame.kernel, frame.b.machine
    planner = Planner(op, machine, lambda n: n if isinstance(n, int) else UNKNOWN_EXTENT)
    if isinstance(schedule, AttentionSchedule):
        attention = planner.attention and Attention.of(planner.place(planner.attention, layouts))
        if not attention or not attention.fits(schedule.vectors):
            raise _misfit(kernel)
        assert isinstance(op, nn.AttentionOp)
        emit_attention(frame, attention, schedule, op.zero_masked is not None)
        return
    *earlier, last = (planner.place(formula, layouts) for formula in (*first, *planner.exact))
    if earlier:
        frame.go_alone()
    for placed in earlier:
        emit_loops(frame, placed, plan_loops(placed)[0])
    if isinstance(schedule, GemmSchedule):
        product = planner.product(layouts, schedule)
        if product is None or (levels := product.levels()) is None:
            raise _misfit(kernel)
        varies = product.placed.formula.static_extent(product.column) is None
        if not (planner.triangle or varies or schedule.staged or isinstance(kernel, RaggedOp)):
            emit_gemm(frame, product, levels, schedule)
        elif frame.return_if_empty(product.placed.formula):
            return
        elif planner.triangle:
            TriangularGemm(frame, product, schedule, planner.triangle).emit()
        else:
            VaryingGemm(frame, product, levels, schedule).emit()
    elif _suits(schedule, last):
        emit_loops(frame, last, schedule)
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
