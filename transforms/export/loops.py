"""Writes ragged maps, and the running sums behind their tables, as `scf.for` loops."""

from collections.abc import Sequence

from xdsl.dialects import arith, cf, scf, tensor
from xdsl.dialects.builtin import IndexType, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from layline.dialects import nn, ragged
from layline.dialects.layout import Layout
from layline.dialects.shapes import filled
from layline.dialects.tensor_types import shape_of, tensor_type
from layline.transforms.compute.extents import empty, static_shape
from layline.transforms.compute.index_builder import Size
from layline.transforms.export.writer import Physical, Writer
from layline.transforms.generalize.building import dynamic


def lower_loops(function: FuncOp) -> None:
    for op in list(function.walk()):
        if isinstance(op, ragged.MapOp):
            _lower_map(op)
        elif isinstance(op, nn.ScanOp) and _needs_loop(op):
            _lower_scan(op)


def _needs_loop(op: nn.ScanOp) -> bool:
    """Decomposition combines elements speculatively, which an assertion would notice."""
    return len(shape_of(op.input)) == 1 and any(isinstance(o, cf.AssertOp) for o in op.body.ops)


def _loop(
    op: Operation, writer: Writer, start: int, stop: Size, inits: Sequence[SSAValue]
) -> tuple[Block, scf.YieldOp]:
    """Inserts a loop that stands for `op`. Returns its body, which yields what it is given."""
    body = Block(arg_types=[IndexType(), *(init.type for init in inits)])
    body.add_op(end := scf.YieldOp(*body.args[1:]))
    low, high, step = map(writer.index.value, (start, stop, 1))
    loop = writer.builder.insert(scf.ForOp(low, high, step, inits, body))
    for old, new in zip(op.results, loop.results, strict=True):
        old.replace_all_uses_with(new)
    return body, end


def _lower_scan(op: nn.ScanOp) -> None:
    outside, element = Writer(op), tensor_type(op.input).element_type
    body, end = _loop(op, outside, 1, outside.sizes(op.input)[0], [op.input])
    (position, totals), writer, step = body.args, Writer(end), op.body.block
    places = writer.index.value(writer.index.add(position, -1)), position
    elements = [writer.add(tensor.ExtractOp(totals, [place], element)) for place in places]
    Rewriter.inline_block(step, InsertPoint.before(end), elements)
    inner = end.prev_op
    assert inner is not None
    end.operands[0] = writer.add(tensor.InsertOp(inner.operands[0], totals, [position]))
    Rewriter.erase_op(inner)
    Rewriter.erase_op(op)


def _lower_map(op: ragged.MapOp) -> None:
    outside = Writer(op)
    sizes = [filled(shape_of(out), op.sizes_of(out.index)) for out in op.outputs]
    inits = [
        empty(outside.builder, own, tensor_type(output).element_type)
        for output, own in zip(op.outputs, sizes, strict=True)
    ]
    body, end = _loop(op, outside, 0, op.count, inits)
    for inner in list(op.body.ops):
        writer = Writer(inner)
        if isinstance(inner, ragged.LookupOp):
            element = tensor_type(inner.table).element_type
            entry = writer.add(tensor.ExtractOp(inner.table, [inner.position], element))
            if element != IndexType():
                entry = writer.add(arith.IndexCastOp(entry, IndexType()))
            Rewriter.replace_op(inner, [], [entry])
        elif isinstance(inner, ragged.SliceOp):
            shape = filled(shape_of(inner.result), inner.sizes)
            window = _Window(inner, writer, shape)
            part = writer.cast(window.read(inner.source), tensor_type(inner.result))
            Rewriter.replace_op(inner, [], [part])
        elif isinstance(inner, ragged.StoreOp):
            number = inner.output.value.data
            window = _Window(inner, writer, writer.sizes(inner.value))
            end.operands[number] = window.write(inner.value, end.operands[number])
            Rewriter.erase_op(inner)
        elif isinstance(inner, ragged.WorkOp):
            Rewriter.erase_op(inner)
    Rewriter.inline_block(op.body.block, InsertPoint.before(end), body.args[:1])
    Rewriter.erase_op(op)


class _Window:
    """The rows of a storage tensor that hold one slice, and the slice's place among them."""

    def __init__(self, op: ragged.WindowOp, writer: Writer, shape: Sequence[Size]) -> None:
        declared, fused = shape_of(op.part), op.fused
        self.writer, self.shape, self.fused = writer, list(shape), fused
        self.room = filled(declared[:fused], op.room) if op.room else self.shape[:fused]
        self.corner: list[Size] = [0] * len(shape)
        if op.corner:
            self.corner = filled([min(size, 0) for size in declared], op.corner)
        self.is_whole = not op.room and not op.corner
        unfused = Layout.row_major(len(shape)).factors[fused:]
        self.layout = Layout(op.fused_layout.factors + unfused)
        self.physical = writer.physical_sizes(self.layout, [*self.room, *shape[fused:]])
        rows = writer.index.product(self.physical[: len(op.fused_layout.factors)])
        self.offsets: list[Size] = [op.start, *self.corner[fused:]]
        self.sizes: list[Size] = [rows, *shape[fused:]]
        self.within: list[Size] = [*self.corner[:fused], *[0] * (len(shape) - fused)]

    def read(self, storage: SSAValue) -> SSAValue:
        room = self._room(storage)
        return room if self.is_whole else self._extract(room, self.within, self.shape)

    def write(self, value: SSAValue, storage: SSAValue) -> SSAValue:
        if self.fused:
            if not self.is_whole:
                value = self._insert(value, self._room(storage), self.within, self.shape)
            packed = self.writer.pack(value, self.layout, {})
            value = self.writer.reshape(packed, self.sizes, len(self.sizes) - 1)
        return self._insert(value, storage, self.offsets, self.sizes)

    def _room(self, storage: SSAValue) -> SSAValue:
        if not self.fused:
            return self._extract(storage, self.offsets, self.sizes, dropped=1)
        rows = self._extract(storage, self.offsets, self.sizes)
        physical = Physical(
            self.writer.reshape(rows, self.physical, len(self.sizes) - 1), self.layout
        )
        return self.writer.unpack(physical, [*self.room, *self.shape[self.fused :]])

    def _extract(
        self, whole: SSAValue, offsets: Sequence[Size], sizes: Sequence[Size], dropped: int = 0
    ) -> SSAValue:
        type = TensorType(tensor_type(whole).element_type, static_shape(sizes[dropped:]))
        return self.writer.add(tensor.ExtractSliceOp(whole, offsets, sizes, [1] * len(sizes), type))

    def _insert(
        self, part: SSAValue, whole: SSAValue, offsets: Sequence[Size], sizes: Sequence[Size]
    ) -> SSAValue:
        shape = static_shape(sizes)
        kept = shape[len(shape) - len(shape_of(part)) :]
        part = self.writer.cast(part, TensorType(tensor_type(part).element_type, kept))
        return self.writer.add(
            tensor.InsertSliceOp.get(
                part,
                whole,
                shape,
                static_shape(offsets),
                offsets=dynamic(offsets),
                sizes=dynamic(sizes),
            )
        )
