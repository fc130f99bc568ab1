"""Reads a function on tensors as a list of kernels, and the storage that each one touches."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from xdsl.dialects import arith, cf, func, tensor
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Block, Operation, SSAValue

from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import dtype_of
from layline.dialects.layout import (
    ConvertOp,
    Layout,
    LayoutAttr,
    layout_of,
    pad_is_view,
)
from layline.dialects.memory.liveness import name_of
from layline.dialects.shapes import fits
from layline.dialects.tensor_types import is_tensor
from layline.dialects.weights import Weight, constant_of
from layline.targets.trainium.kernels import (
    Helpers,
    Kernel,
    buffer_for,
    plain_layout,
    shape_or_scalar,
)
from layline.targets.trainium.machine import Machine
from layline.targets.trainium.program import SBUF, Buffer, Contents
from layline.targets.trainium.tiler.normalize import normalized
from layline.targets.trainium.tiler.views import (
    View,
    is_supported,
    new_buffer,
    view_of,
)
from layline.transforms.bufferize.support import is_shape_list, is_view
from layline.transforms.bufferize.views import keeps_bytes
from layline.transforms.compute.expressions import Constant, Expr, Gather
from layline.transforms.compute.formulas import Checked, Formula, Store
from layline.transforms.compute.inlining import COMPUTE_OPS
from layline.transforms.compute.kernels import fingerprint, outside_values, updated_operand
from layline.transforms.compute.scalar_regions import OpaqueOpError, read_op, scalar_expr


@dataclass(eq=False)
class Storage:
    """The bytes that a tensor and its views share."""

    buffer: Buffer
    in_hbm: Buffer
    """What takes its place if it is spilled."""
    last_read: int = -1
    """The position of the last op that needs what it now holds."""
    missing: int = 0
    """How many elements partial updates have yet to write."""

    def spill(self) -> None:
        self.buffer = self.in_hbm


class Tensor(NamedTuple):
    storage: Storage
    layout: Layout
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def actual_layout(self) -> Layout:
        """A spilled tensor is row-major, the one order on which all its views agree."""
        if self.layout.space != SBUF or self.storage.buffer.space == SBUF:
            return self.layout
        return _in_hbm(self.layout)

    @property
    def view(self) -> View:
        return view_of(self.storage.buffer, self.actual_layout, self.shape)


def _in_hbm(layout: Layout) -> Layout:
    return Layout.row_major(layout.rank).padded(layout.padding, layout.fill)


class Fill(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    is_whole: bool = False
    """Else only the halo."""


@dataclass(eq=False)
class Launch:
    op: Operation
    kernel: Kernel | Fill
    tensors: Sequence[Tensor]
    """One for each of the kernel's values."""
    key: Hashable = None
    """Equal for different kernels that have equal plans in equal layouts."""


class Graph:
    def __init__(self, function: func.FuncOp, machine: Machine) -> None:
        self.machine, self.helpers = machine, Helpers(machine)
        self.launches: list[Launch] = []
        self._tensors: dict[SSAValue, Tensor] = {}
        block = function.body.block
        ops = list(block.ops)
        self._last_reads: dict[SSAValue, int] = {}
        for position, op in reversed(list(enumerate(ops))):
            for value in outside_values(op):
                self._last_reads.setdefault(value, position)
            if _is_view(op):
                reads = (self._last_reads.get(v, -1) for v in (op.operands[0], op.results[0]))
                self._last_reads[op.operands[0]] = max(reads)
        self.arguments = [self._new(argument).storage.buffer for argument in block.args]
        for argument in self.arguments:
            argument.is_input = True
        for self._now, op in enumerate(ops[:-1]):
            self._visit(op)
        self.results = [self._tensor(value) for value in ops[-1].operands]
        if not all(each.layout.is_row_major for each in self.results):
            raise error_at(ops[-1], "results must be row-major")

    def _allocate(self, layout: Layout, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        buffer, in_hbm = (new_buffer(each, shape, dtype) for each in (layout, _in_hbm(layout)))
        return Tensor(Storage(buffer, in_hbm), layout, shape, dtype)

    def _new(self, value: SSAValue) -> Tensor:
        shape = shape_or_scalar(value)
        if min(shape, default=0) < 0:
            raise error_at(value, "the trainium target needs static shapes; give it `shapes`")
        return self._bind(value, self._allocate(_layout(value), shape, dtype_of(value.type)))

    def _bind(self, value: SSAValue, bound: Tensor) -> Tensor:
        if not is_supported(bound.layout) and bound.storage.buffer.size:
            raise error_at(value, f"this target cannot use the layout {LayoutAttr(bound.layout)}")
        bound.storage.last_read = max(bound.storage.last_read, self._last_reads.get(value, -1))
        self._tensors[value] = bound
        return bound

    def _tensor(self, value: SSAValue) -> Tensor:
        """Constants and empty tensors get their storage when something first needs it."""
        if value not in self._tensors:
            if isinstance(value.owner, tensor.EmptyOp):
                self._new(value).storage.missing = prod(shape_or_scalar(value))
                return self._tensors[value]
            buffer, plain = buffer_for(value, plain_layout(value)), plain_layout(value)
            if isinstance(scalar := scalar_expr(value), Constant):
                weight = Weight.of(np.array(scalar.value).astype(buffer.dtype))
                buffer.contents, buffer.is_input = Contents(value, weight, plain), True
            if buffer.contents is None:
                raise error_at(value, "the trainium target cannot hold this value")
            shape = shape_or_scalar(value)
            self._tensors[value] = Tensor(Storage(buffer, buffer), plain, shape, buffer.dtype)
        return self._tensors[value]

    def _visit(self, op: Operation) -> None:
        if isinstance(op, arith.ConstantOp | tensor.EmptyOp) or is_shape_list(op):
            return
        if isinstance(op, ConvertOp):
            self._bind(op.result, self._copy(op, self._tensor(op.source), _layout(op.result)))
        elif _is_view(op):
            self._view(op)
        elif isinstance(op, COMPUTE_OPS) and op.results:
            self._compute(op)
        else:
            self._scalar(op)

    def _view(self, op: Operation) -> None:
        (operand, *_), (result,) = op.operands, op.results
        source = self._tensor(operand)
        if source.layout != _layout(operand):  # A constant that was given a layout.
            source = self._copy(op, source, _layout(operand))
        shape = shape_or_scalar(result)
        if isinstance(op, tensor.CastOp) and fits(source.shape, shape):
            shape = source.shape
        if min(shape, default=0) < 0:
            raise error_at(op, "the trainium target needs sizes that the arguments' shapes fix")
        if not isinstance(op, tensor.PadOp):
            if prod(shape) != prod(source.shape):
                raise error_at(op, f"the sizes that '{op.name}' gives do not match its operand's")
            if not keeps_bytes(op):
                raise error_at(op, f"the layouts of '{op.name}' must describe the same bytes")
        self._bind(result, source._replace(layout=_layout(result), shape=shape))

    def _copy(self, op: Operation, source: Tensor, layout: Layout) -> Tensor:
        shape, dtype = source.shape, source.dtype
        for between in self.helpers.route(shape, dtype, source.layout, layout)[1:-1]:
            source = self._copy(op, source, between)
        result = self._allocate(layout, shape, dtype)
        self._fill_halo(op, result)
        kernel = self.helpers.copy(shape, dtype)
        self._define(op, source)
        self.launches.append(Launch(op, kernel, [result, source][: len(kernel.values)]))
        return result

    def _fill_halo(self, op: Operation, result: Tensor) -> None:
        if result.layout.padding:
            self.launches.append(Launch(op, Fill(result.shape, result.dtype), [result]))

    def _define(self, op: Operation, read: Tensor) -> None:
        """A tensor may be read with parts undefined, but memory must first be written."""
        if read.storage.missing > 0:
            read.storage.missing = 0
            using = (n for n, each in enumerate(self.launches) if _uses(each, read.storage))
            launch = Launch(op, Fill(read.shape, read.dtype, is_whole=True), [read])
            self.launches.insert(next(using, len(self.launches)), launch)

    def _compute(self, op: Operation) -> None:
        kernel, outside = Kernel.of(op, self.machine), outside_values(op)
        for result in op.results:
            updated = updated_operand(op, result.index)
            if updated is None or updated not in outside or _is_empty(updated):
                self._fill_halo(op, fresh := self._new(result))
                fresh.storage.missing = prod(fresh.shape)
                continue
            kept = self._tensor(updated)
            readers = [v for v in kernel.values if v in outside and v is not updated]
            is_shared = updated in kernel.values or any(
                self._tensor(value).storage is kept.storage for value in readers
            )
            is_needed = kept.storage.buffer.is_input or kept.storage.last_read > self._now
            if is_shared or is_needed or kept.layout != _layout(result):
                kept = self._copy(op, kept, _layout(result))
            self._bind(result, kept)
        for value in kernel.values:
            if value in outside:
                self._define(op, self._tensor(value))
        for formula in (tiler.formula for tiler in kernel.tilers):
            points = prod(formula.static_extent(loop) or 0 for loop in formula.loops)
            for store in formula.stores:
                self._tensor(store.tensor).storage.missing -= points
        constants = tuple(constant_of(value) is not None for value in kernel.values)
        key = fingerprint([op], outside), constants
        self.launches.append(Launch(op, kernel, list(map(self._tensor, kernel.values)), key))

    def _scalar(self, op: Operation) -> None:
        """A scalar is a tensor of one element."""
        operands = tuple(map(scalar_expr, op.operands))
        results: Sequence[SSAValue] = op.results
        values: Sequence[Expr]
        if isinstance(op, cf.AssertOp):
            results = Block(arg_types=op.operand_types).args
            values = [Checked(operands[0], operands[0], op.msg.data, op.location)]
        elif isinstance(op, tensor.ExtractOp):
            values = [Gather(op.tensor, operands[1:])]
        else:
            try:
                on_tensors = any(isinstance(t, TensorType) for t in op.result_types)
                if on_tensors or not op.name.startswith(("arith.", "math.")):
                    raise OpaqueOpError(op)
                values = read_op(op, operands)
            except OpaqueOpError:
                cause = f"the trainium target cannot compile {name_of(op)}"
                raise error_at(op, cause) from None
        for result in results:
            self._new(result)
        stores = tuple(Store(r, (), value) for r, value in zip(results, values, strict=True))
        kernel = Kernel([normalized(Formula((), {}, stores), op)], self.machine)
        self.launches.append(Launch(op, kernel, list(map(self._tensor, kernel.values))))


def _uses(launch: Launch, storage: Storage) -> bool:
    return any(each.storage is storage for each in launch.tensors)


def _layout(value: SSAValue) -> Layout:
    return layout_of(value.type) if is_tensor(value) else plain_layout(value)


def _is_empty(value: SSAValue) -> bool:
    return isinstance(value.owner, tensor.EmptyOp)


def _is_view(op: Operation) -> bool:
    return is_view(op) or (isinstance(op, tensor.PadOp) and pad_is_view(op))
