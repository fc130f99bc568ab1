"""Writes the region of a `ragged.map`."""

from collections.abc import Sequence

from xdsl.builder import Builder
from xdsl.dialects.builtin import LocationAttr, TensorType
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.rewriter import InsertPoint

from layline.dialects import ragged
from layline.dialects.tensor_types import tensor_type
from layline.transforms.compute.expressions import Read
from layline.transforms.compute.extents import Extent, extents_of, materialize, static_shape
from layline.transforms.compute.index_builder import IndexBuilder, Size
from layline.transforms.compute.indexing import loop_indices
from layline.transforms.compute.nests import Nest


def new_map(
    builder: Builder,
    count: Extent,
    results: Sequence[tuple[Sequence[Extent], Attribute]],
    location: LocationAttr,
) -> ragged.MapOp:
    """Inserts a map with an empty region. Each result is given by its extents and element type."""
    dynamic = [n for extents, _ in results for n in extents if not isinstance(n, int)]
    op = ragged.MapOp(
        materialize(builder, count),
        [materialize(builder, extent) for extent in dynamic],
        [TensorType(element, static_shape(extents)) for extents, element in results],
    )
    op.location, op.index.name_hint = location, "b"
    return builder.insert(op)


def copy_of(value: SSAValue, builder: Builder, location: LocationAttr) -> Operation:
    extents = extents_of(value)
    element = Read(value, loop_indices(range(len(extents))))
    return Nest.elementwise(builder, extents, element, location).build(builder)


class Slices:
    """Appends to a map's region."""

    def __init__(self, op: ragged.MapOp) -> None:
        self.op = op
        self.builder = Builder(InsertPoint.at_end(op.body.block))
        self.sizes = IndexBuilder(self.add)
        self._entries: dict[SSAValue, SSAValue] = {}

    def add[Op: Operation](self, op: Op) -> Op:
        op.location = self.op.location
        return self.builder.insert(op)

    def entry(self, table: SSAValue) -> SSAValue:
        """This slice's length or offset."""
        if table not in self._entries:
            self._entries[table] = self.add(ragged.LookupOp(table, self.op.index)).result
        return self._entries[table]

    def read(self, storage: SSAValue, place: ragged.Place, shape: Sequence[Size]) -> SSAValue:
        type = TensorType(tensor_type(storage).element_type, static_shape(shape))
        dynamic = [size for size in shape if isinstance(size, SSAValue)]
        return self.add(ragged.SliceOp(storage, place, dynamic, type)).result

    def rows(self, packed: SSAValue, offsets: SSAValue, lengths: SSAValue) -> SSAValue:
        """This slice's rows of a tensor whose first dimension runs over every slice's."""
        outside = Builder(InsertPoint.before(self.op))
        rest = [
            n if isinstance(n, int) else materialize(outside, n) for n in extents_of(packed)[1:]
        ]
        return self.read(packed, ragged.Place(self.entry(offsets)), [self.entry(lengths), *rest])

    def write(self, value: SSAValue, result: int, place: ragged.Place) -> None:
        self.add(ragged.StoreOp(value, result, place))
