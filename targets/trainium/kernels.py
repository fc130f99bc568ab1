"""Plans whole ops: the one source of both the solver's costs and the lowered instructions."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects import tensor
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Block, Operation, SSAValue

from layline.dialects.element_types import dtype_of, element_type_of
from layline.dialects.layout import ConvertOp, Layout
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.dialects.weights import constant_of
from layline.targets.trainium.estimate import dma_charge, estimate
from layline.targets.trainium.machine import Machine
from layline.targets.trainium.program import SBUF, Buffer, Contents, instructions_in
from layline.targets.trainium.tiler.normalize import formulas_for, normalized
from layline.targets.trainium.tiler.search import Plan, Role, Stored, Tiler, aligned
from layline.targets.trainium.tiler.views import View, new_buffer, view_of
from layline.transforms.compute.expressions import Captured, Constant
from layline.transforms.compute.formulas import Formula, Store
from layline.transforms.compute.indexing import Affine

_HOPELESS = 8
"""A role that is this many times slower than the best, with all in HBM, is not tried again."""
_VIEWS = (tensor.CollapseShapeOp, tensor.ExpandShapeOp, tensor.ReshapeOp, tensor.CastOp)


def shape_or_scalar(value: SSAValue) -> tuple[int, ...]:
    return shape_of(value) if is_tensor(value) else ()


def plain_layout(value: SSAValue) -> Layout:
    return Layout.row_major(len(shape_or_scalar(value)))


def buffer_for(value: SSAValue, layout: Layout) -> Buffer:
    """A constant is always row-major here, and is packed once its tiles are known."""
    if (weight := constant_of(value)) is not None:
        layout = plain_layout(value)
    buffer = new_buffer(layout, shape_or_scalar(value), dtype_of(value.type))
    if weight is not None:
        buffer.contents, buffer.is_input = Contents(value, weight, layout), True
    return buffer


def is_argument(value: SSAValue) -> bool:
    while isinstance(value.owner, _VIEWS):
        value = value.owner.operands[0]
    return isinstance(value.owner, Block)


class Preference(NamedTuple):
    """What a role asks of the tensors."""

    role: Role
    cycles: float
    """With every tensor in HBM."""
    dims: Mapping[Any, int]
    """For each tensor that it could use in place in SBUF, the dimension along the partitions."""


class Kernel:
    """The formulas of one op, which run in order."""

    def __init__(self, formulas: Sequence[Formula], machine: Machine) -> None:
        self.machine = machine
        live = (f for f in formulas if all(f.static_extent(loop) for loop in f.loops))
        self.tilers = [Tiler(formula, machine) for formula in live]
        found = (access.tensor for t in self.tilers for access in t.formula.accesses)
        expressions = (expr for tiler in self.tilers for expr in tiler.formula.expressions)
        scalars = (expr.value for expr in expressions if isinstance(expr, Captured))
        self.values: list[SSAValue] = list(dict.fromkeys((*found, *scalars)))
        """The tensors and scalars that it reads or writes."""

    @staticmethod
    def of(op: Operation, machine: Machine) -> Kernel:
        return Kernel([normalized(f, op) for f in formulas_for(op, machine.sbuf_bytes)], machine)

    def placed(self, layouts: Mapping[SSAValue, Layout]) -> dict[SSAValue, View]:
        """Stand-ins for the buffers of tensors in these layouts."""
        views: dict[SSAValue, View] = {}
        for value in self.values:
            layout = layouts.get(value) or plain_layout(value)
            buffer = buffer_for(value, layout)
            buffer.is_input |= buffer.space != SBUF and is_argument(value)
            views[value] = view_of(buffer, layout, shape_or_scalar(value))
        return views

    @cached_property
    def preferences(self) -> list[Preference]:
        """Of the last formula, which does the work."""
        stored, found = self.placed({}), list[Preference]()
        for tiler in self.tilers[-1:]:
            for role in tiler.roles:
                if plan := tiler.first(role, stored, self.machine.sbuf_bytes):
                    sole = (
                        (v, dim) for v, own in plan.wanted.items() if len(own) == 1 for dim in own
                    )
                    dims = {value: dim for value, dim in sole if dim is not None}
                    found.append(Preference(role, plan.cycles, dims))
        limit = _HOPELESS * min((each.cycles for each in found), default=0)
        return [each for each in found if each.cycles <= limit or not self.tilers[-1].formula.folds]

    def plan(self, stored: Stored) -> list[Plan] | None:
        """None if the op cannot work on these buffers, or has no tiles that fit beside them."""
        kept = {view.buffer: view.buffer.size for view in stored.values() if view.along is not None}
        room = self.machine.sbuf_bytes - sum(aligned(n * b.dtype.itemsize) for b, n in kept.items())
        plans: list[Plan] = []
        for tiler in self.tilers:
            # A role that uses the tensors where they are beats one that must transpose them.
            misses = dict.fromkeys(tiler.roles, 0)
            if tiler is self.tilers[-1]:
                misses = {each.role: _misses(each, stored, tiler) for each in self.preferences}
            roles = [role for role, count in misses.items() if count == min(misses.values())]
            plan = tiler.best(roles, stored, room) or tiler.best(tiler.roles, stored, room)
            if plan is None:
                return None
            plans.append(plan)
            room -= plan.scratch
        return plans


def _misses(preference: Preference, stored: Stored, tiler: Tiler) -> tuple[bool, int]:
    kept = [value for value, view in stored.items() if view.along is not None]
    missed = [value for value in kept if preference.dims.get(value) != stored[value].along]
    return tiler.formula.stores[0].tensor in missed, len(missed)


def price_of(plans: Sequence[Plan], machine: Machine) -> float:
    """An op's cycles, and a share of those in which later ops cannot load ahead."""
    body = [item for plan in plans for item in plan.body]
    cycles, dma = (plans[0].cycles, plans[0].dma) if len(plans) == 1 else estimate(body, machine)
    # The queue runs in order, so nothing overtakes a load that waits for an earlier op's result.
    holds_queue = any(op.engine == "load" and not op.fetches_input for op in instructions_in(body))
    return cycles + dma_charge(cycles if holds_queue else dma, machine)


def _stand_in(shape: Sequence[int], dtype: np.dtype) -> SSAValue:
    return Block(arg_types=[TensorType(element_type_of(dtype), shape)]).args[0]


class Helpers:
    """The kernels that no op of the model asks for: copies, and the filling of halos."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.copy = cache(self._copy)
        self.copy_cycles = cache(self._copy_cycles)
        self.fill = cache(self._fill)

    def _copy(self, shape: tuple[int, ...], dtype: np.dtype) -> Kernel:
        """Its values are the result and the source."""
        plain = Layout.row_major(len(shape))
        source = ConvertOp(_stand_in(shape, dtype), plain).result  # So that it is no argument.
        return Kernel.of(ConvertOp(source, plain), self.machine)

    def _copy_cycles(
        self, shape: tuple[int, ...], dtype: np.dtype, source: Layout, result: Layout
    ) -> float:
        kernel = self.copy(shape, dtype)
        plans = kernel.plan(kernel.placed(dict(zip(kernel.values, (result, source), strict=False))))
        return float("inf") if plans is None else price_of(plans, self.machine)

    def route(
        self, shape: tuple[int, ...], dtype: np.dtype, source: Layout, result: Layout
    ) -> list[Layout]:
        """The layouts that a conversion takes. It leaves the chip if no kernel makes it there."""
        is_on_chip = source.space == result.space == SBUF
        if is_on_chip and self.copy_cycles(shape, dtype, source, result) == float("inf"):
            return [source, Layout.row_major(len(shape)), result]
        return [source, result]

    def _fill(
        self, shape: tuple[int, ...], dtype: np.dtype, is_whole: bool, layout: Layout
    ) -> tuple[Kernel, float]:
        """Fills the margins, or the whole tensor if that is asked for or faster."""
        value = _stand_in(shape, dtype)
        number = layout.fill if dtype.kind not in "biu" else int(layout.fill)
        fill = Constant(number, element_type_of(dtype))
        whole = [(-layout.margins(d)[0], n) for d, n in enumerate(layout.padded_shape(shape))]
        strips = [
            [*((0, n) for n in shape[:dim]), strip, *whole[dim + 1 :]]
            for dim, (low, high) in enumerate(layout.padding)
            for strip in ((-low, low), (shape[dim], high))
        ]

        def filling(box: Sequence[tuple[int, int]]) -> Formula:
            indices = tuple(Affine.of_loop(dim) + start for dim, (start, _) in enumerate(box))
            extents = {dim: (size,) for dim, (_, size) in enumerate(box)}
            return Formula(tuple(extents), extents, (Store(value, indices, fill),))

        kernels = [
            Kernel(list(map(filling, boxes)), self.machine)
            for boxes in ([whole], strips)[: 2 - is_whole]
        ]
        plans = [kernel.plan(kernel.placed({value: layout})) for kernel in kernels]
        costs = [float("inf") if p is None else price_of(p, self.machine) for p in plans]
        return kernels[costs.index(min(costs))], min(costs)

    def halo_cycles(self, shape: tuple[int, ...], dtype: np.dtype, layout: Layout) -> float:
        return self.fill(shape, dtype, False, layout)[1] if layout.padding else 0
