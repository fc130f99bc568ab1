"""Fills the padding that a result's layout promises around it."""

from collections.abc import Iterator

from xdsl.ir import SSAValue

from layline.dialects.layout import layout_of
from layline.dialects.tensor_types import tensor_type
from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.llvm.builder import Index
from layline.targets.cpu.llvm.types import constant


def emit_halo(frame: Frame, result: SSAValue) -> None:
    """The first part does it all: a halo is small, and no other store touches it."""
    layout = layout_of(result.type)
    if not layout.padding:
        return
    b, buffer = frame.b, frame.buffers[result]
    lanes = b.machine.vector_bytes // 4
    fill = constant(layout.fill, tensor_type(result).element_type, lanes)
    innermost = layout.factors[-1]
    contiguous = innermost.divisor == 1 and (
        innermost.size is None
        or (innermost.size % lanes == 0 and layout.margins(innermost.dim) == (0, 0))
    )
    order = sorted(range(layout.rank), key=lambda dim: layout.factors.index(layout.digits(dim)[-1]))

    def fill_box(box: list[tuple[Index, Index]], point: dict[int, Index]) -> None:
        dim = order[len(point)]
        last = len(point) + 1 == layout.rank
        with b.loop(*box[dim], lanes if last else 1) as trip:
            if not last:
                fill_box(box, point | {dim: trip.index})
                return
            mask = b.first_lanes(b.sub(box[dim][1], trip.index), lanes)
            index = trip.index if contiguous else b.add(b.lane_numbers(lanes), trip.index)
            offset = buffer.offset([(point | {dim: index})[d] for d in range(layout.rank)])
            (b.write if contiguous else b.scatter)(
                buffer.pointer, offset, buffer.element, fill, mask
            )

    with b.when(b.compare("==", frame.part, 0)):
        for box in _slabs(frame, result):
            fill_box(box, {})


def _slabs(frame: Frame, result: SSAValue) -> Iterator[list[tuple[Index, Index]]]:
    """Disjoint boxes of logical indices that make up the halo."""
    buffer = frame.buffers[result]
    margins = buffer.layout.padding
    box = [
        (-low, frame.b.add(n, high)) for n, (low, high) in zip(buffer.shape, margins, strict=True)
    ]
    for dim, (size, (low, high)) in enumerate(zip(buffer.shape, margins, strict=True)):
        for amount, span in ((low, (-low, 0)), (high, (size, box[dim][1]))):
            if amount:
                yield [*box[:dim], span, *box[dim + 1 :]]
        box[dim] = (0, size)
