"""What an op costs on the host. Results stay on chip if they fit, until they are returned."""

from collections.abc import Container, Iterable, Iterator, Sequence
from math import prod
from typing import TypeGuard

import numpy as np
from xdsl.dialects import arith, func, tensor
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, OpResult, SSAValue

from layline.dialects import nn
from layline.dialects.element_types import dtype_of
from layline.dialects.layout import ConvertOp, Layout, PinOp, layout_of
from layline.dialects.pim import SPACE, LaunchOp
from layline.dialects.ragged import MapOp
from layline.dialects.shapes import format_shape
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.dialects.weights import constant_of
from layline.targets.pim.estimates import SOFTMAX_FLOPS
from layline.targets.pim.host import Cost, host_cost
from layline.targets.pim.machine import Machine
from layline.transforms.arguments.stored_arguments import STATE, argument_attributes
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.compute.extents import Dim, Extent
from layline.transforms.compute.kernels import outside_values, updated_operand
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.scatters import scatter_of
from layline.transforms.evaluator import evaluate_op

VIEWS = (tensor.ExpandShapeOp, tensor.CollapseShapeOp, tensor.ReshapeOp, tensor.CastOp, PinOp)
_FREE = (*VIEWS, tensor.EmptyOp, tensor.DimOp, arith.ConstantOp)


def is_same_place(first: Layout, second: Layout, shape: Sequence[int]) -> bool:
    """Whether two layouts in the banks differ only in spelling, as they may across a reshape."""
    is_known = first.space == SPACE and min(shape, default=0) > 0
    return is_known and first.simplified(shape) == second.simplified(shape)


def is_view(op: object) -> TypeGuard[Operation]:
    if isinstance(op, ConvertOp):
        before, after = layout_of(op.source.type), layout_of(op.result.type)
        return is_same_place(before, after, shape_of(op.source))
    return isinstance(op, VIEWS)


def viewed(value: SSAValue) -> SSAValue:
    while is_view(value.owner):
        value = value.owner.operands[0]
    return value


def is_state(value: SSAValue) -> bool:
    """Whether it is a state argument, or what views and partial updates have made of one."""
    function = value.owner.parent_op()
    if not isinstance(function, func.FuncOp) or not function.arg_attrs:
        return False
    while isinstance(value := viewed(value), OpResult):
        if (older := updated_operand(value.op, value.index)) is None:
            return False
        value = older
    return STATE in argument_attributes(function, function.args.index(value))


def _is_returned(value: SSAValue) -> bool:
    pending = [value]
    while pending:
        for use in pending.pop().uses:
            if isinstance(use.operation, func.ReturnOp):
                return True
            pending += use.operation.results if isinstance(use.operation, VIEWS) else ()
    return False


class CallSizes(TypicalSizes):
    """The sizes in one call, some of which depend on the `values` computed so far."""

    def __init__(self, function: func.FuncOp, values: dict[SSAValue, np.ndarray]) -> None:
        self.values = values
        shapes = ((value.index, values[value].shape) for value in function.args)
        super().__init__(
            function, (f"arg{n}={format_shape(shape)}" for n, shape in shapes if shape)
        )

    def __call__(self, extent: Extent) -> int:
        if isinstance(extent, Dim) and isinstance(launch := extent.tensor.owner, LaunchOp):
            return self(Dim(launch.computation.results[0], extent.axis))
        return super().__call__(extent)

    def _scalar(self, value: SSAValue) -> np.ndarray:
        return self.values[value] if value in self.values else super()._scalar(value)

    def slices(self, op: MapOp) -> Iterator[None]:
        """Takes on the sizes of each slice in turn."""
        for number in range(self(op.count)):
            self.values[op.index] = np.asarray(number)
            for inner in op.body.ops:
                is_scalar = inner.results and not any(map(is_tensor, inner.results))
                if is_scalar and all(value in self.values for value in inner.operands):
                    results = evaluate_op(inner, self.values)
                    self.values.update(zip(inner.results, results, strict=True))
            yield


class HostOps:
    def __init__(self, machine: Machine, sizes: TypicalSizes) -> None:
        self._machine, self._sizes = machine, sizes

    def _bytes(self, value: SSAValue, most: float = float("inf")) -> float:
        return min(prod(self._sizes.shape(value)), most) * dtype_of(value.type).itemsize

    def _spills(self, value: SSAValue) -> bool:
        return 2 * self._bytes(value) > self._machine.host.on_chip_bytes

    def _is_in_memory(self, value: SSAValue) -> bool:
        owner = viewed(value).owner
        if isinstance(owner, arith.ConstantOp):
            data = owner.value
            return not (
                isinstance(data, DenseIntOrFPElementsAttr) and (not len(data) or data.is_splat())
            )
        if isinstance(owner, tensor.EmptyOp):
            return False
        source = viewed(value)
        is_given = not isinstance(source, OpResult) or bool(constant_of(source))
        return is_given or self._spills(value) or is_state(source)

    def traffic(
        self, reads: Iterable[SSAValue], writes: Iterable[SSAValue], most: float = float("inf")
    ) -> float:
        """The bytes on the bus, if no more than `most` elements of any tensor are touched."""
        moved = [value for value in reads if is_tensor(value) and self._is_in_memory(value)]
        moved += (v for v in writes if is_tensor(v) and (_is_returned(v) or self._spills(v)))
        return sum(self._bytes(value, most) for value in moved)

    def _work(self, op: Operation) -> tuple[float, float]:
        """The points of an op's loops, and its arithmetic."""
        if (nest := Nest.of(op)) is not None and isinstance(op, GenericOp):
            targets = scatter.targets if (scatter := scatter_of(nest)) else ()
            points = prod(
                self._sizes(n) for loop, n in enumerate(nest.extents) if loop not in targets
            )
            return points, points * (len(op.body.block.ops) - 1)
        if isinstance(op, nn.FusedOp):
            parts = [self._work(inner) for inner in op.body.block.ops]
            return max(points for points, _ in parts), sum(flops for _, flops in parts)
        if isinstance(op, nn.AttentionOp):
            outer, keys, depth, columns = (
                prod(self._sizes.shape(v)[axis] for v, axis in filter(None, sources))
                for sources in (map(op.source_of_loop, loops) for loops in op.loops())
            )
            flops = outer * keys * (2 * (depth + columns) + SOFTMAX_FLOPS)
            return flops, flops
        if isinstance(op, LaunchOp):
            return self._work(op.computation)
        if isinstance(op, MapOp):
            known = isinstance(sizes := self._sizes, CallSizes)
            slices = sizes.slices(op) if isinstance(sizes, CallSizes) else [None]
            flops = sum(self._work(inner)[1] for _ in slices for inner in op.body.ops)
            return float("inf"), flops * (1 if known else sizes(op.count))
        touched = op.operands[:1] if isinstance(op, tensor.InsertSliceOp) else op.results
        points = sum(prod(self._sizes.shape(v)) if is_tensor(v) else 1 for v in touched)
        return points, points * (SOFTMAX_FLOPS if isinstance(op, nn.RowOp) else 0)

    def cost(self, op: Operation, banked: Container[SSAValue] = ()) -> Cost:
        """Leaves out the traffic of the `banked` tensors."""
        if isinstance(op, _FREE) or (op.results and constant_of(op.results[0])):
            return Cost()
        points, flops = self._work(op)
        reads, writes = (
            [v for v in own if v not in banked] for own in (outside_values(op), op.results)
        )
        return host_cost(self._machine, self.traffic(reads, writes, points), flops)

    def exchange(self, op: Operation, banked: Iterable[SSAValue]) -> Cost:
        """Fetching the vectors of an op that the cores run, and storing its result."""
        kept, launch = set(banked), op.parent_op()
        results = launch.results if isinstance(launch, LaunchOp) else op.results
        reads = (value for value in outside_values(op) if value not in kept)
        writes = () if kept.issuperset(op.results) else results
        return host_cost(self._machine, self.traffic(reads, writes))
