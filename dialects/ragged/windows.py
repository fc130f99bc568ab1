"""The ops that read and write one slice of ragged storage."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import IndexType, IntegerAttr, TensorType, i64
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import HasParent, Pure
from xdsl.utils.exceptions import VerifyException

from layline.dialects.layout import Layout, LayoutAttr
from layline.dialects.ragged.ops import MapOp
from layline.dialects.tensor_types import shape_of, tensor_type

_PLACE = "(`room` `(` $room^ `)`)? (`corner` `(` $corner^ `)`)? (`as` $layout^)? attr-dict"


class Place(NamedTuple):
    """Where a slice sits in its storage; see `WindowOp`."""

    start: SSAValue
    room: Sequence[SSAValue] = ()
    corner: Sequence[SSAValue] = ()
    layout: Layout | None = None

    @property
    def attribute(self) -> LayoutAttr | None:
        return None if self.layout is None or self.layout.is_row_major else LayoutAttr(self.layout)


class WindowOp(IRDLOperation):
    """Names the elements of a storage tensor that hold one slice.

    The storage's first dimension is fused from the slice number and the slice's first `fused`
    dimensions. The ranks tell how many that is:

        storage        slice           fused
        tokens x 64    len x 64        1      packed rows
        cells          8 x len x len   3      flat
        batch x 512    len             0      padded to 512

    The fused dimensions begin at `start`, and are row-major unless a layout is given `as` theirs.
    `room` says how large the dynamic ones among them are in storage, if that is not the slice's
    size. `corner` says where the slice begins along each of its dynamic dimensions, if not at 0.
    It is an error for a slice to reach beyond its room or its storage.
    """

    start = operand_def(IndexType)
    room = var_operand_def(IndexType)
    corner = var_operand_def(IndexType)
    layout = opt_prop_def(LayoutAttr)
    irdl_options = (AttrSizedOperandSegments(),)

    @property
    def whole(self) -> SSAValue:
        """The storage."""
        raise NotImplementedError

    @property
    def part(self) -> SSAValue:
        """The slice."""
        raise NotImplementedError

    @property
    def fused(self) -> int:
        return len(shape_of(self.part)) - len(shape_of(self.whole)) + 1

    @property
    def fused_layout(self) -> Layout:
        return self.layout.data if self.layout else Layout.row_major(self.fused)

    @property
    def place(self) -> Place:
        return Place(self.start, self.room, self.corner, self.layout and self.layout.data)

    def verify_(self) -> None:
        shape, stored = shape_of(self.part), shape_of(self.whole)
        if tensor_type(self.part).element_type != tensor_type(self.whole).element_type:
            raise VerifyException("the slice and its storage must have one element type")
        if not stored or self.fused < 0:
            raise VerifyException(f"a {self.whole.type} cannot hold slices of {self.part.type}")
        pairs = zip(shape[self.fused :], stored[1:], strict=True)
        if any(min(pair) >= 0 and pair[0] != pair[1] for pair in pairs):
            raise VerifyException("a static dimension that is not fused must match the storage's")
        if len(self.room) not in (0, sum(size < 0 for size in shape[: self.fused])):
            raise VerifyException("expected room for each dynamic dimension that is fused")
        if len(self.corner) not in (0, sum(size < 0 for size in shape)):
            raise VerifyException("expected a corner for each dynamic dimension")
        layout = self.fused_layout
        if layout.rank != self.fused:
            raise VerifyException(f"the layout must have the {self.fused} fused dimensions")
        if layout.padding or layout.space or any(f.place or f.dim < 0 for f in layout.factors):
            raise VerifyException("the layout of a slice may only order and block its dimensions")
        if self.corner and len(layout.factors) > layout.rank:
            raise VerifyException("a slice with a corner cannot be stored in blocks")


@irdl_op_definition
class SliceOp(WindowOp):
    """One slice of a tensor from outside the map, with the dynamic dimensions `sizes`.

    %q = ragged.slice %packed[%start] sizes(%n) : tensor<?x64xf32> to tensor<?x64xf32>
    %s = ragged.slice %scores[%cell] sizes(%n, %n) as <(d0, d1 ragged 16)>
        : tensor<?xf32> to tensor<?x?xf32>
    """

    name = "ragged.slice"
    source = operand_def(TensorType)
    sizes = var_operand_def(IndexType)
    result = result_def(TensorType)
    traits = traits_def(Pure(), HasParent(MapOp))
    assembly_format = (
        f"$source `[` $start `]` (`sizes` `(` $sizes^ `)`)? {_PLACE}"
        " `:` type($source) `to` type($result)"
    )

    def __init__(
        self, source: SSAValue, place: Place, sizes: Sequence[SSAValue], type: Attribute
    ) -> None:
        super().__init__(
            operands=[source, sizes, place.start, place.room, place.corner],
            result_types=[type],
            properties={"layout": place.attribute},
        )

    @property
    def whole(self) -> SSAValue:
        return self.source

    @property
    def part(self) -> SSAValue:
        return self.result

    def verify_(self) -> None:
        if len(self.sizes) != sum(size < 0 for size in shape_of(self.result)):
            raise VerifyException("expected a size for each dynamic dimension")
        owner = self.source.owner
        if owner.parent is self.parent:
            raise VerifyException("the storage must come from outside the ragged.map")
        super().verify_()


@irdl_op_definition
class StoreOp(WindowOp):
    """Makes a tensor one slice of the map's result with this number.

    ragged.store %o into 0[%start] : tensor<?x64xf32>
    """

    name = "ragged.store"
    value = operand_def(TensorType)
    output = prop_def(IntegerAttr.constr(i64))
    traits = traits_def(HasParent(MapOp))
    assembly_format = f"$value `into` $output `` `[` $start `]` {_PLACE} `:` type($value)"

    def __init__(self, value: SSAValue, output: int, place: Place) -> None:
        super().__init__(
            operands=[value, place.start, place.room, place.corner],
            properties={"output": IntegerAttr(output, i64), "layout": place.attribute},
        )

    @property
    def whole(self) -> SSAValue:
        parent = self.parent_op()
        assert parent is not None
        return parent.results[self.output.value.data]

    @property
    def part(self) -> SSAValue:
        return self.value

    def verify_(self) -> None:
        parent = self.parent_op()
        if not isinstance(parent, MapOp) or not 0 <= self.output.value.data < len(parent.results):
            raise VerifyException(f"no ragged.map around it has a result {self.output.value.data}")
        super().verify_()
