"""`layline-ragged-choose-storage`: ragged or padded, and in which order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects import tensor
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, UnitAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from layline.dialects import ragged
from layline.dialects.diagnostics import remark
from layline.dialects.layout import Factor, Layout, LayoutAttr, describe
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.solvers.layout import solve
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.assign_layouts.problem import FunctionProblem
from layline.transforms.compute.extents import extents_of
from layline.transforms.compute.kernels import outside_values
from layline.transforms.ragged.building import copy_of
from layline.transforms.ragged.loop_fusion import token_axis
from layline.transforms.ragged.padding import padded_axes
from layline.transforms.ragged.regions import (
    LAYOUTS,
    STORED,
    as_function,
    compute_ops,
    maps_by_function,
    replace_inside,
    varies,
)
from layline.transforms.ragged.sizes import SliceSizes, schedule_along
from layline.transforms.target import Options, find_target
from layline.transforms.target.layout_costs import LayoutCosts, Offer

Wanted = Mapping[Operation, Mapping[SSAValue, Layout]]


@dataclass(frozen=True)
class ChooseStoragePass(ModulePass):
    """Has the layout solver choose how each tensor inside a `ragged.map` is stored.

    A tensor may stay ragged and row-major, or be reordered or padded into blocks, slice by slice.
    Copies are inserted where an op wants another layout than its operand has. A schedule's
    padding and splitting come first. The options are those of `layline-assign-layouts`.
    """

    name = "layline-ragged-choose-storage"

    target: str = "cpu"
    machine: str | None = None
    strategy: str = "optimal"
    shapes: tuple[str, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function, maps in maps_by_function(op):
            costs = find_target(self.target).layout_costs(Options(self.machine))
            sizes = TypicalSizes(function, self.shapes)
            for each in maps:
                if STORED not in each.attributes:
                    _apply(each, self._solve(each, costs, sizes))
                    each.attributes[STORED] = UnitAttr()

    def _solve(self, op: ragged.MapOp, costs: LayoutCosts, outer: TypicalSizes) -> Wanted:
        ops = compute_ops(op.body.block)
        undecided = {each for each in ops if not _is_settled(each, op)}
        if not undecided:
            return {}
        sizes = SliceSizes(op, outer, estimate=bool(self.shapes))
        with as_function(op) as (function, outside):
            sizes.rename(dict(zip(function.args, outside, strict=True)))
            graph = FunctionProblem(function, _Among(costs, undecided, max(1, sizes.count)), sizes)
            return graph.layouts(solve(graph.problem, self.strategy).rows)


def _is_settled(op: Operation, parent: ragged.MapOp) -> bool:
    """Whether the op will become a dense one, or its schedule says how its tensors are stored."""
    extents = (extent for value in _tensors(op, parent.body.block) for extent in extents_of(value))
    return _becomes_dense(op, parent) or any(
        schedule_along(extent)[:3] != (1, 1, 1) for extent in extents
    )


def _becomes_dense(op: Operation, parent: ragged.MapOp) -> bool:
    return ragged.schedule_of(parent).fuse_loops and token_axis(op, parent.body.block) is not None


def _tensors(op: Operation, block: Block) -> list[SSAValue]:
    """The op's operands and results that are stored slice by slice."""
    return [
        value
        for value in (*outside_values(op), *op.results)
        if is_tensor(value) and varies(value, block) and not isinstance(value.owner, tensor.EmptyOp)
    ]


@dataclass
class _Among(LayoutCosts):
    """Keeps the tensors of all other ops row-major."""

    costs: LayoutCosts
    ops: set[Operation]
    count: int
    """Of slices."""

    def offer(self, op: Operation, sizes: TypicalSizes) -> Offer | None:
        return self.costs.offer(op, sizes) if op in self.ops else None

    def conversion(
        self, shape: tuple[int, ...], dtype: np.dtype, source: Layout, result: Layout
    ) -> float | None:
        """All slices are copied before any is used, so they pass through memory together."""
        together = (*(self.count * size for size in shape[:1]), *shape[1:])
        cost = self.costs.conversion(together, dtype, source, result)
        return cost and cost / self.count


def _scheduled(op: Operation, value: SSAValue) -> Layout | None:
    """The padded storage that a schedule needs for one of the op's tensors."""
    schedules = [schedule_along(extent) for extent in extents_of(value)]
    runs_on = any(axis.position_in(value) for axis in padded_axes(op))
    is_ours = not isinstance(value.owner, ragged.SliceOp) and not all(
        isinstance(use.operation, ragged.StoreOp) for use in value.uses
    )
    multiples = [max(s.pad_storage, s.pad_loops) for s in schedules]
    if (runs_on or is_ours) and max(multiples, default=1) > 1:
        return Layout(tuple(Factor(d, ragged=n if n > 1 else 0) for d, n in enumerate(multiples)))
    return None


def _apply(parent: ragged.MapOp, solved: Wanted) -> None:
    block = parent.body.block
    held: dict[SSAValue, Layout] = {}
    copies: dict[tuple[SSAValue, Layout], SSAValue] = {}

    def plain(value: SSAValue) -> Layout:
        return Layout.row_major(len(shape_of(value)))

    def record(op: Operation, layouts: Sequence[Layout]) -> None:
        held.update(zip(op.results, layouts, strict=True))
        if not all(layout.is_row_major for layout in layouts):
            op.attributes[LAYOUTS] = ArrayAttr(map(LayoutAttr, layouts))
            remark(op, f"stores each slice as {', '.join(map(describe, layouts))}")

    def in_layout(value: SSAValue, layout: Layout, user: Operation) -> SSAValue:
        if held.get(value, plain(value)) == layout:
            return value
        if (value, layout) not in copies:
            copy = copy_of(value, Builder(InsertPoint.before(user)), user.location)
            record(copy, [layout])
            copies[value, layout] = copy.results[0]
        return copies[value, layout]

    computing = set(compute_ops(block))
    for op in list(block.ops):
        if isinstance(op, ragged.StoreOp):
            op.operands[0] = in_layout(op.value, plain(op.value), op)
        elif op in computing:
            dense, chosen = _becomes_dense(op, parent), solved.get(op, {})
            wanted = {
                value: (None if dense else _scheduled(op, value))
                or chosen.get(value)
                or plain(value)
                for value in _tensors(op, block)
            }
            record(op, [wanted.pop(result) for result in op.results])
            replacements = {value: in_layout(value, layout, op) for value, layout in wanted.items()}
            replace_inside(op, replacements)
