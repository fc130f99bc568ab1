"""The generator for `cpu.ragged`: a loop over slices around the ordinary generators.

The slices' work is laid end to end and cut into equal shares. A slice that straddles two shares
is divided between their threads, tile by tile.
"""

from collections.abc import Callable, Sequence
from functools import reduce

from llvmlite import ir
from xdsl.dialects import arith, cf, tensor
from xdsl.dialects.builtin import f64
from xdsl.ir import Operation, SSAValue

from layline.dialects import ragged
from layline.dialects.diagnostics import error_at
from layline.dialects.shapes import filled
from layline.dialects.tensor_types import shape_of
from layline.targets.cpu.kernels.frame import Buffer, Frame
from layline.targets.cpu.llvm import arithmetic
from layline.targets.cpu.llvm.builder import Index
from layline.targets.cpu.llvm.types import I64, Value, constant, register_type
from layline.targets.cpu.plans.slices import require_flat, window_layout
from layline.transforms.compute.expressions import Apply, Captured, Constant
from layline.transforms.compute.extents import extent_of_index, extents_of
from layline.transforms.compute.scalar_regions import OpaqueOpError, read_op, scalar_expr
from layline.transforms.ragged.regions import compute_ops, ops_in

_STEPS = 1024  # A slice is divided between threads in so many steps.
_F64 = register_type(f64)


def emit_map(frame: Frame, op: ragged.MapOp, emit_op: Callable[[Frame, Operation], None]) -> None:
    require_flat(op)
    b, slices = frame.b, _Slices(frame, op)
    for outer in frame.kernel.body.ops:
        if isinstance(outer, arith.ConstantOp):
            slices.emit(outer)
    count, zero = frame.scalars[op.count], constant(0.0, f64)
    is_shared = not isinstance(frame.parts, int)
    bounds: list[Value] = []
    if is_shared:
        with b.loop(0, count, 1, [zero]) as trip:
            trip.carried = [b.fadd(trip.carried[0], slices.enter(trip.index))]
        share = b.fdiv(trip.carried[0], b.sitofp(frame.parts, _F64))
        bounds = [b.fmul(share, b.sitofp(b.add(frame.part, n), _F64)) for n in (0, 1)]
        is_last = b.compare("==", b.add(frame.part, 1), frame.parts)
        bounds[1] = b.where(is_last, constant(float("inf"), f64), bounds[1])
    with b.loop(0, count, 1, [zero]) as trip:
        (before,), work = trip.carried, slices.enter(trip.index)

        def step_at(bound: Value) -> Value:
            steps = b.fmul(b.fdiv(b.fsub(bound, before), work), float(_STEPS))
            return b.fptosi(b.min(b.max(steps, zero), float(_STEPS)), I64)

        first, last = map(step_at, bounds) if is_shared else (0, _STEPS)
        with b.when(b.compare("<", first, last)):
            for inner in compute_ops(op.body.block):
                own = _SliceFrame.of(frame, first, last)
                emit_op(own, inner)
                own.finish()
        trip.carried = [b.fadd(before, work)]


class _SliceFrame(Frame):
    """One op's view of one slice, of which this thread runs the steps from `first` to `last`."""

    first: Index
    last: Index
    after: ir.Block

    @classmethod
    def of(cls, frame: Frame, first: Index, last: Index) -> _SliceFrame:
        b, own = frame.b, cls.__new__(cls)
        vars(own).update(vars(frame), first=first, last=last, part=first)
        own.parts = b.where(b.compare("==", b.sub(last, first), _STEPS), 1, frame.parts)
        own.after = ir.Block(b.function, "next")
        return own

    def share(self, count: Index) -> tuple[Index, Index]:
        b = self.b
        if isinstance(self.parts, int):
            return 0, count
        return b.udiv(b.mul(count, self.first), _STEPS), b.udiv(b.mul(count, self.last), _STEPS)

    def leave(self) -> None:
        self.b.branch(self.after)

    def finish(self) -> None:
        self.leave()
        self.b.function.blocks.append(self.after)
        self.b.position_at_end(self.after)


class _Slices:
    """Emits all of the region but its compute ops, and binds the frame's buffers to one slice."""

    def __init__(self, frame: Frame, op: ragged.MapOp) -> None:
        self.frame, self.b, self.op = frame, frame.b, op
        self.block = op.body.block

    def enter(self, number: Index) -> Value:
        """Returns the slice's work, which is positive."""
        b, scalars, computing = self.b, self.frame.scalars, set(compute_ops(self.block))
        scalars[self.op.index] = b.value(number)
        for op in self.block.ops:
            if op not in computing:
                self.emit(op)
        amounts = (scalars[op.amount] for op in ops_in(self.block, ragged.WorkOp))
        return b.sitofp(b.value(b.max(reduce(b.add, amounts, 0), 1)), _F64)

    def emit(self, op: Operation) -> None:
        scalars = self.frame.scalars
        match op:
            case ragged.WindowOp():
                self.frame.buffers[op.part] = self._window(op)
            case ragged.LookupOp():
                entry = self.b.resize(self._element(op, op.table, ragged.NO_ENTRY), I64)
                self._require(self.b.compare(">=", entry, 0), op, ragged.NEGATIVE_LENGTH)
                scalars[op.result] = entry
            case tensor.ExtractOp():
                message = "tensor.extract index is out of range"
                scalars[op.result] = self._element(op, op.tensor, message)
            case tensor.DimOp():
                scalars[op.result] = self.b.value(self.frame.extent(extent_of_index(op.result)))
            case cf.AssertOp():
                self._require(scalars[op.arg], op, op.msg.data)
            case arith.ConstantOp() if isinstance(number := scalar_expr(op.result), Constant):
                scalars[op.result] = constant(number.value, number.type)
            case tensor.EmptyOp() | ragged.WorkOp():
                pass
            case _ if arithmetic.supports(op.name) and all(v in scalars for v in op.operands):
                self._compute(op)
            case _:
                raise error_at(op, f"the cpu target cannot compile '{op.name}' in a ragged.map")

    def _compute(self, op: Operation) -> None:
        b, scalars = self.b, self.frame.scalars
        operands = [scalars[value] for value in op.operands]
        if op.name in arithmetic.DIVISIONS:
            self._require(b.compare("!=", operands[1], 0), op, "integer division by zero")
        try:
            exprs = read_op(op, tuple(map(Captured, op.operands)))
        except OpaqueOpError:
            raise error_at(op, f"cannot compile this {op.name} in a ragged.map") from None
        for result, expr in zip(op.results, exprs, strict=True):
            assert isinstance(expr, Apply)
            scalars[result] = arithmetic.apply(
                b, op.name, operands, op.operand_types, result.type, expr.predicate, result.index
            )

    def _require(self, holds: Index, op: Operation, message: str) -> None:
        if holds is not True:
            self.frame.fail_if(self.b.not_(self.b.value(holds)), lambda each: each is op, message)

    def _buffer(self, value: SSAValue, user: Operation) -> Buffer:
        if value not in self.frame.buffers:
            raise error_at(user, f"'{user.name}' reads a tensor whose elements are undefined")
        return self.frame.buffers[value]

    def _element(self, op: Operation, source: SSAValue, message: str) -> Value:
        b, buffer = self.b, self._buffer(source, op)
        indices = [self.frame.scalars[value] for value in op.operands[1:]]
        for index, size in zip(indices, buffer.shape, strict=True):
            self._require(b.compare("<", index, size, unsigned=True), op, message)
        return b.read(buffer.pointer, buffer.offset(indices), buffer.element)

    def _filled(self, declared: Sequence[int], sizes: Sequence[SSAValue]) -> list[Index]:
        return filled(declared, (self.frame.scalars[size] for size in sizes))

    def _window(self, op: ragged.WindowOp) -> Buffer:
        b, frame, fused, declared = self.b, self.frame, op.fused, shape_of(op.part)
        storage, start = self._buffer(op.whole, op), frame.scalars[op.start]
        shape = [frame.extent(extent) for extent in extents_of(op.part)]
        room = self._filled(declared[:fused], op.room) if op.room else shape[:fused]
        corner: list[Index] = [0] * len(shape)
        if op.corner:
            corner = self._filled([min(size, 0) for size in declared], op.corner)
        limits = [*room, *storage.shape[1:]]

        def within(first: Index, size: Index, limit: Index) -> list[Index]:
            return [
                b.compare("<=", first, limit, unsigned=True),
                b.compare("<=", size, b.sub(limit, first), unsigned=True),
            ]

        fits = [b.compare("<", size, ragged.MAX_TOTAL, unsigned=True) for size in room]
        for first, size, limit, static in zip(corner, shape, limits, declared, strict=True):
            fits += within(first, size, limit) if static < 0 else [b.compare("==", size, limit)]
        buffer = Buffer(b, op.part, storage.pointer, shape, window_layout(op), limits)
        rows: Index = 1
        for size in buffer.physical_shape[: len(op.fused_layout.factors)]:
            product = b.umul_with_overflow(b.value(rows), b.value(size))
            rows = b.where(b.extract_value(product, 1), -1, b.extract_value(product, 0))
        fits += within(start, rows, storage.shape[0])
        self._require(reduce(b.and_, map(b.value, fits)), op, ragged.OUTSIDE_STORAGE)
        offset = b.add(
            storage.offset([start, *[0] * (len(storage.shape) - 1)]), buffer.offset(corner)
        )
        buffer.pointer = b.address(storage.pointer, offset, buffer.element)
        return buffer
