"""Gives each outlined kernel its schedule."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from layline.dialects import memory, ragged
from layline.dialects.diagnostics import error_at, remark
from layline.dialects.element_types import dtype_of
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.targets.cpu import dialect as cpu
from layline.targets.cpu.machine import Machine, load_machine
from layline.targets.cpu.plans import Planner, compute_op, layouts_in, part_bytes_for, parts_for
from layline.targets.cpu.plans.slices import MapPlanner
from layline.transforms.arguments.typical_sizes import UNKNOWN_EXTENT, TypicalSizes
from layline.transforms.compute.extents import Dim, Extent, extents_of


@dataclass(frozen=True)
class SchedulePass(ModulePass):
    """Turns each kernel into a `cpu.gemm`, `cpu.attention`, `cpu.loops` or `cpu.ragged`.

    It takes the plan by which layout assignment priced the kernel. Kernels that were scheduled
    for another machine are scheduled again.
    """

    name = "layline-cpu-schedule"

    machine: str | None = None
    shapes: tuple[str, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        earlier = op.attributes.get(cpu.MACHINE)
        name = self.machine or (earlier.data if isinstance(earlier, StringAttr) else "host")
        machine = load_machine(name)
        # What the host is depends on where the IR is read, so its schedules are never trusted.
        stale = earlier is not None and (earlier != StringAttr(name) or name == "host")
        op.attributes[cpu.MACHINE] = StringAttr(name)
        done: set[str] = set()
        for function in [each for each in op.ops if isinstance(each, FuncOp) and each.body.blocks]:
            if memory.KERNEL in function.attributes:
                continue
            if len(function.body.blocks) > 1:
                raise error_at(function, "the cpu target needs a function with a body of one block")
            if any(is_tensor(value) for inner in function.body.ops for value in inner.results):
                raise error_at(function, f"{self.name} needs buffers: run layline-bufferize first")
            sizes = TypicalSizes(function, self.shapes)
            for launch in function.body.ops:
                if isinstance(launch, memory.LaunchOp) and launch.kernel.string_value() not in done:
                    done.add(launch.kernel.string_value())
                    if stale or not isinstance(launch.callee(), cpu.KernelOp):
                        _schedule(launch, machine, sizes)


def _schedule(launch: memory.LaunchOp, machine: Machine, sizes: TypicalSizes) -> None:
    function, size_of = launch.callee(), _sizes_within(launch, sizes)
    op, layouts = compute_op(function), layouts_in(function)
    extra: dict[str, Attribute] = {}
    part_bytes = None
    if isinstance(op, ragged.MapOp):
        slices = MapPlanner(op, machine, size_of)
        plans = slices.plans(layouts)
        for planner, plan in zip(slices.planners, plans, strict=True):
            cpu.RaggedOp.give_schedule(planner.op, plan.schedule)
        kind, schedule, cycles = cpu.RaggedOp, cpu.MapSchedule(), slices.cycles(plans)
        parts = parts_for(cycles)
    else:
        planner = Planner(op, machine, size_of)
        schedule, cycles, is_divisible = planner.plan(layouts)
        parts = parts_for(cycles) if is_divisible else 1
        dynamic = [t for t in layouts if min(shape_of(t), default=0) < 0]
        if dynamic and is_divisible:
            size = sum(
                prod(map(size_of, extents_of(t))) * dtype_of(t.type).itemsize for t in dynamic
            )
            part_bytes = part_bytes_for(cycles, size)
        kind = cpu.KERNEL_OPS[type(schedule)]
        if isinstance(schedule, cpu.GemmSchedule):
            product = planner.product(layouts, schedule)
            assert product is not None
            tensors = (op.results[0], product.broadcast.read.tensor)
            stores, reads = (len(layouts[t].factors) > layouts[t].rank for t in tensors)
            extra["kind"] = StringAttr(cpu.GEMM_KINDS[stores + 2 * reads])
    body = function.detach_region(0)
    terminator = body.block.last_op
    assert terminator is not None
    Rewriter.replace_op(terminator, cpu.ReturnOp(*terminator.operands))
    kernel = kind.of(launch.kernel.string_value(), body, schedule, parts, part_bytes, **extra)
    kernel.location = function.location
    Rewriter.replace_op(function, kernel)
    remark(kernel, f"{kernel.name}, predicted to take {cycles:.0f} cycles on one core")


def _sizes_within(launch: memory.LaunchOp, sizes: TypicalSizes) -> Callable[[Extent], int]:
    """The typical values of a kernel's sizes, taken from one of its launches."""
    arguments = launch.callee().regions[0].block.args
    tensors = [*filter(is_tensor, arguments), *compute_op(launch.callee()).results]
    dims = (Dim(t, axis) for t in tensors for axis, size in enumerate(shape_of(t)) if size < 0)
    outside: dict[Extent, Extent] = dict(zip(arguments, launch.inputs, strict=True))
    outside.update(zip(dims, launch.sizes, strict=True))

    def size_of(extent: Extent) -> int:
        if isinstance(extent, int):
            return extent
        return sizes(outside[extent]) if extent in outside else UNKNOWN_EXTENT

    return size_of
