"""Chooses how a compute op runs in given layouts, and predicts its cycles.

Layout assignment prices its candidates here, and scheduling takes the same plan.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from math import ceil
from typing import NamedTuple

from xdsl.dialects import arith, tensor
from xdsl.ir import Operation, SSAValue

from layline.dialects import nn, ragged
from layline.dialects.diagnostics import error_at
from layline.dialects.layout import REPLICA, Layout, LayoutAttr, layout_of
from layline.dialects.tensor_types import is_tensor
from layline.dialects.weights import constant_of
from layline.targets.cpu.dialect import MAX_PARTS, MAX_SETTING, GemmSchedule, Schedule
from layline.targets.cpu.machine import Machine
from layline.targets.cpu.plans.access import Placed
from layline.targets.cpu.plans.attention import attention_formula, plan_attention
from layline.targets.cpu.plans.loops import plan_loops
from layline.targets.cpu.plans.products import Product, plan_product, product_for
from layline.targets.cpu.plans.staging import can_stage, staged_if_faster
from layline.targets.cpu.plans.triangles import Triangle
from layline.transforms.compute.extents import Extent
from layline.transforms.compute.formulas import Formula
from layline.transforms.compute.inlining import COMPUTE_OPS, formulas_of
from layline.transforms.compute.scatters import scatter_formula

_CYCLES_PER_PART = 12_000  # Below this, waking a thread and moving its data cost too much.
_LEAST_PART_BYTES = 4096  # The cycles of a tiny example are mostly overhead.


class Plan(NamedTuple):
    schedule: Schedule
    cycles: float
    """On one core."""
    is_divisible: bool = True
    """Whether threads can share it."""


class Planner:
    def __init__(self, op: Operation, machine: Machine, size_of: Callable[[Extent], int]) -> None:
        self.op = op
        self.machine = machine
        self.size_of = size_of

    @cached_property
    def exact(self) -> list[Formula]:
        scatter = scatter_formula(self.op)
        return [scatter] if scatter else formulas_of(self.op)

    @cached_property
    def triangle(self) -> Triangle | None:
        return Triangle.of(self.exact[0]) if len(self.exact) == 1 else None

    @cached_property
    def formulas(self) -> list[Formula]:
        """What layouts should suit. A triangular product appears with all of its terms."""
        return [self.triangle.whole] if self.triangle else self.exact

    @cached_property
    def attention(self) -> Formula | None:
        return attention_formula(self.op) if isinstance(self.op, nn.AttentionOp) else None

    def place(self, formula: Formula, layouts: Mapping[SSAValue, Layout]) -> Placed:
        placed = Placed(formula, layouts, self.machine, self.size_of)
        return placed if self.triangle and formula is self.triangle.whole else placed.merged()

    def product(self, layouts: Mapping[SSAValue, Layout], schedule: GemmSchedule) -> Product | None:
        """The product that a schedule describes, if it can run that way."""
        placed = self.place(self.formulas[-1], layouts)
        if self.triangle:
            return None if schedule.staged else self.triangle.product_for(placed, schedule)
        product = product_for(placed, schedule)
        return None if product and schedule.staged and not can_stage(product, schedule) else product

    def plan(self, layouts: Mapping[SSAValue, Layout]) -> Plan:
        if self.attention and (found := plan_attention(self.place(self.attention, layouts))):
            return Plan(*found)
        if self.triangle and (found := self.triangle.plan(self.place(self.formulas[0], layouts))):
            return Plan(*found)
        *earlier, last = (self.place(formula, layouts) for formula in self.exact)
        product = None if earlier else plan_product(last)
        if product:
            product = staged_if_faster(last, *product)
        if product and product[1] < 2 * _ideal_cycles(last):
            return Plan(*product)
        schedule, cycles = plan_loops(last)
        if product and product[1] <= cycles:
            return Plan(*product)
        if earlier or schedule.parallel_loop is None:
            return Plan(schedule, cycles + sum(plan_loops(placed)[1] for placed in earlier), False)
        return Plan(schedule, cycles)


def _ideal_cycles(placed: Placed) -> float:
    """A product's multiply-adds at the peak rate, which plain loops come nowhere near."""
    machine = placed.machine
    work = placed.trips((*placed.formula.loops, *placed.formula.folds[0].loops))
    return work / (machine.vector_bytes // 4 * machine.fma_units)


def parts_for(cycles: float) -> int:
    return max(1, min(MAX_PARTS, int(cycles // _CYCLES_PER_PART)))


def part_bytes_for(cycles: float, size: int) -> int:
    """How many bytes are worth a thread, if `size` of them take `cycles`."""
    return max(_LEAST_PART_BYTES, min(MAX_SETTING, ceil(size * _CYCLES_PER_PART / max(cycles, 1))))


def compute_op(kernel: Operation) -> Operation:
    """The one op whose results a kernel returns."""
    terminator = kernel.regions[0].block.last_op
    op = terminator and terminator.prev_op
    simple = (arith.ConstantOp, tensor.EmptyOp)
    if (
        terminator
        and op
        and isinstance(op, (*COMPUTE_OPS, ragged.MapOp))
        and list(op.results) == list(terminator.operands)
    ):
        others = (other for other in kernel.regions[0].block.ops if other not in (op, terminator))
        if all(isinstance(other, simple) and not constant_of(other.results[0]) for other in others):
            return op
    raise error_at(kernel, "a kernel must hold one compute op, and return its results")


def layouts_in(kernel: Operation) -> dict[SSAValue, Layout]:
    values: list[SSAValue] = [*kernel.regions[0].block.args, *compute_op(kernel).results]
    layouts = {value: layout_of(value.type) for value in values if is_tensor(value)}
    for layout in layouts.values():
        if not is_addressable(layout):
            raise error_at(kernel, f"the cpu target cannot use the layout {LayoutAttr(layout)}")
    return layouts


def is_addressable(layout: Layout) -> bool:
    """A CPU has one memory, with no partitions or banks to spread or replicate data over."""
    return not layout.space and not any(f.place or f.dim == REPLICA for f in layout.factors)
