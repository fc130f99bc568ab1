"""`layline-ragged-fuse-storage`: one map for each op, and ragged storage between them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects import cf, tensor
from xdsl.dialects.builtin import ArrayAttr, ModuleOp
from xdsl.ir import Attribute, Operation, OpResult, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from layline.dialects import ragged
from layline.dialects.diagnostics import error_at
from layline.dialects.layout import Factor, Layout, LayoutAttr
from layline.dialects.tensor_types import is_tensor, shape_of, tensor_type
from layline.transforms.compute.dead_code import remove_dead_ops
from layline.transforms.compute.extents import Extent, extents_of, materialize
from layline.transforms.compute.index_builder import IndexBuilder, Size
from layline.transforms.compute.kernels import outside_values
from layline.transforms.ragged.building import Slices, copy_of, new_map
from layline.transforms.ragged.regions import (
    LAYOUTS,
    compute_ops,
    copy_with_inputs,
    is_flat,
    maps_by_function,
    ops_in,
    varies,
)
from layline.transforms.ragged.simplify import tidy
from layline.transforms.ragged.tables import Tables

_NEED_NO_STORAGE = (
    ragged.WindowOp,
    ragged.LookupOp,
    tensor.EmptyOp,
    tensor.DimOp,
    tensor.ExtractOp,
)


@dataclass(frozen=True)
class FuseStoragePass(ModulePass):
    """Gives each compute op of a `ragged.map` a map of its own, and stores what passes between.

    The slice number is fused with a tensor's dimensions up to its last ragged one, so
    `len x 64` is stored as `tokens x 64`. Each product of lengths gets one table of offsets.
    """

    name = "layline-ragged-fuse-storage"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function, maps in maps_by_function(op):
            tables = Tables(function)
            for each in maps:
                _refuse_unknown_ops(each)
                stores = Counter(s.whole for s in ops_in(each.body.block, ragged.StoreOp))
                divisible = len(compute_ops(each.body.block)) > 1 and 1 in stores.values()
                if divisible or not is_flat(each):
                    _Distribution(each, tables, stores).run()
            remove_dead_ops(function.body.block)


def _refuse_unknown_ops(op: ragged.MapOp) -> None:
    known = set(compute_ops(op.body.block))
    for inner in op.body.ops:
        on_tensors = any(map(is_tensor, (*outside_values(inner), *inner.results)))
        if on_tensors and inner not in known and not isinstance(inner, _NEED_NO_STORAGE):
            advice = "; run layline-ragged-simplify first" * (inner.dialect_name() == "linalg")
            raise error_at(inner, f"'{inner.name}' is not supported inside ragged.map{advice}")


class _Packing(NamedTuple):
    """Slice `b` starts at `table[b] * scale`, or at `b * scale` if none of its extents vary."""

    table: SSAValue | None
    scale: Size
    layout: Layout
    extents: Sequence[Extent]


class _Distribution:
    def __init__(self, op: ragged.MapOp, tables: Tables, stores: Counter[SSAValue]) -> None:
        self.op, self.block, self.tables = op, op.body.block, tables
        self.builder = Builder(InsertPoint.before(op))
        self.sizes = IndexBuilder.before(op)
        self.storage: dict[SSAValue, SSAValue] = {}
        self.homes: dict[SSAValue, ragged.StoreOp | _Packing] = {}
        self.checks = ops_in(self.block, cf.AssertOp)
        self.results: dict[SSAValue, SSAValue] = {}
        computed = {result for each in compute_ops(self.block) for result in each.results}
        self.copied: list[ragged.StoreOp] = []
        """The stores that no compute op can make by itself."""
        for store in ops_in(self.block, ragged.StoreOp):
            if (
                store.value in computed
                and stores[store.whole] == 1
                and store.value not in self.homes
            ):
                self.homes[store.value] = store
            else:
                self.copied.append(store)

    def run(self) -> None:
        for op in compute_ops(self.block):
            self._separate(op)
        rest: list[SSAValue] = [result for result in self.op.results if result not in self.results]
        if rest:
            region = _Region(self, [(extents_of(r), tensor_type(r).element_type) for r in rest])
            self.results.update(zip(rest, region.op.results, strict=True))
            for store in self.copied:
                copy = copy_of(region.value(store.value), region.builder, store.location)
                region.write(copy.results[0], rest.index(store.whole), region.place(store))
            tidy(region.op)
        for old, new in self.results.items():
            new.name_hint = old.name_hint
        Rewriter.replace_op(self.op, [], [self.results[result] for result in self.op.results])

    def _separate(self, op: Operation) -> None:
        layouts = op.attributes.pop(LAYOUTS, None)
        shapes: list[tuple[Sequence[Extent], Attribute]] = []
        for result in op.results:
            if result not in self.homes:
                chosen = layouts.data[result.index] if isinstance(layouts, ArrayAttr) else None
                self.homes[result] = self._pack(result, chosen)
            home = self.homes[result]
            extents = home.extents if isinstance(home, _Packing) else extents_of(home.whole)
            shapes.append((extents, tensor_type(result).element_type))
        region = _Region(self, shapes)
        region.op.location = op.location
        copy = region.copy(op)
        for result, new, storage in zip(op.results, copy.results, region.op.results, strict=True):
            home = self.homes[result]
            region.write(new, result.index, region.place(home))
            self.storage[result], storage.name_hint = storage, result.name_hint
            if isinstance(home, ragged.StoreOp):
                self.results[home.whole] = storage
        tidy(region.op)

    def _pack(self, value: SSAValue, chosen: Attribute | None) -> _Packing:
        extents = extents_of(value)
        layout = chosen.data if isinstance(chosen, LayoutAttr) else Layout.row_major(len(extents))
        factors, fused = list(layout.factors), len(extents)
        while (
            fused
            and factors[-1] == Factor(fused - 1)
            and not varies(extents[fused - 1], self.block)
        ):
            factors, fused = factors[:-1], fused - 1
        lengths: list[tuple[SSAValue, int]] = []
        scale: Size = 1
        for dim, extent in enumerate(extents[:fused]):
            granule = layout.digits(dim)[0].granule
            if varies(extent, self.block):
                lengths.append((self.tables.lengths(self.op, extent), granule))
            else:
                steps = self.sizes.divide_up(self.outer(extent), granule)
                scale = self.sizes.multiply(scale, self.sizes.multiply(steps, granule))
        table, total = None, self.op.count
        if lengths:
            table, total = self.tables.offsets(self.op, lengths).results
        rows = self.sizes.multiply(total, scale)
        return _Packing(table, scale, Layout(tuple(factors)), [rows, *extents[fused:]])

    def outer(self, extent: Extent) -> Size:
        return extent if isinstance(extent, int) else materialize(self.builder, extent)


class _Region(Slices):
    """A new map, into which the old one's values are brought as they are needed."""

    def __init__(
        self, source: _Distribution, results: Sequence[tuple[Sequence[Extent], Attribute]]
    ) -> None:
        super().__init__(new_map(source.builder, source.op.count, results, source.op.location))
        self.op.attributes.update(source.op.attributes)
        self.source = source
        self.copies: dict[SSAValue, SSAValue] = {source.op.index: self.op.index}
        for check in source.checks:
            if self._can_check(check):
                self.copy(check)

    def _can_check(self, check: Operation) -> bool:
        """False until the tensors that it reads have been computed."""
        pending, seen, source = [check], {check}, self.source
        for op in pending:
            for value in outside_values(op):
                if isinstance(value, OpResult) and varies(value, source.block):
                    if value in source.storage or value.op in seen:
                        continue
                    if is_tensor(value) and not isinstance(value.op, _NEED_NO_STORAGE):
                        return False
                    seen.add(value.op)
                    pending.append(value.op)
        return True

    def value(self, old: SSAValue) -> SSAValue:
        copy_with_inputs([old], self.source.block, self.copies, self.builder.insert, self._stored)
        return self.copies.get(old, old)

    def copy(self, op: Operation) -> Operation:
        for value in outside_values(op):
            self.value(value)
        return self.builder.insert(op.clone(self.copies))

    def place(self, home: ragged.StoreOp | _Packing) -> ragged.Place:
        if isinstance(home, ragged.StoreOp):
            start, room, corner, layout = home.place
            return ragged.Place(
                self.value(start), [*map(self.value, room)], [*map(self.value, corner)], layout
            )
        number = self.op.index if home.table is None else self.entry(home.table)
        start = self.sizes.value(self.sizes.multiply(number, home.scale))
        return ragged.Place(start, layout=home.layout)

    def _stored(self, old: SSAValue) -> SSAValue | None:
        if old not in self.source.storage:
            return None
        outside = Builder(InsertPoint.before(self.op))
        shape = [
            static if static >= 0 else self.value(materialize(outside, extent))
            for static, extent in zip(shape_of(old), extents_of(old), strict=True)
        ]
        return self.read(self.source.storage[old], self.place(self.source.homes[old]), shape)
