"""`layline-ragged-fuse-loops`: work on each token by itself becomes a dense op on all tokens."""

from dataclasses import dataclass

from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects import cf, tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from layline.dialects import ragged
from layline.dialects.diagnostics import remark
from layline.dialects.tensor_types import is_tensor
from layline.transforms.compute.dead_code import remove_dead_ops
from layline.transforms.compute.extents import Dim, extent_of, extents_of, materialize
from layline.transforms.compute.kernels import outside_values
from layline.transforms.ragged.axes import Axis, axes_of, resized
from layline.transforms.ragged.regions import (
    compute_ops,
    is_flat,
    maps_by_function,
    ops_in,
    varies,
    windows_of,
)
from layline.transforms.ragged.tables import table_behind
from layline.transforms.simplify_shapes.inference import Shapes


@dataclass(frozen=True)
class FuseLoopsPass(ModulePass):
    """Fuses the loop over slices with an op's loop over each slice's rows.

    That needs an op whose rows are independent of each other and of their slice, on tensors that
    hold exactly all the rows, end to end. The map is then replaced by the op itself.
    """

    name = "layline-ragged-fuse-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function, maps in maps_by_function(op):
            candidates = [(each, *found) for each in maps if (found := _row_wise_op(each))]
            if not candidates:
                continue
            shapes = Shapes(function.body.block)
            for each, inner, axis in [c for c in candidates if _covers_storage(*c, shapes)]:
                _fuse(each, inner, axis)
            remove_dead_ops(function.body.block)


def token_axis(op: Operation, block: Block) -> Axis | None:
    """The op's only ragged axis, if it leads every slice and the op is the same all along it."""
    match [axis for axis in axes_of(op) if varies(axis.extent, block)]:
        case [axis] if axis.is_free and not axis.is_positional:
            pass
        case _:
            return None
    scalars = (v for o in op.walk() if not isinstance(o, tensor.EmptyOp) for v in o.operands)
    if any(not is_tensor(value) and varies(value, block) for value in scalars):
        return None
    tensors = (value for value in (*outside_values(op), *op.results) if is_tensor(value))
    leads = all(
        axis.position_in(value) == ([0] if varies(value, block) else [])
        for value in tensors
        if not isinstance(value.owner, tensor.EmptyOp)
    )
    return axis if leads else None


def _row_wise_op(op: ragged.MapOp) -> tuple[Operation, Axis] | None:
    block = op.body.block
    ops = compute_ops(block)
    if len(ops) != 1 or not is_flat(op) or not ragged.schedule_of(op).fuse_loops:
        return None
    stored = {store.whole for store in ops_in(block, ragged.StoreOp)}
    if ops_in(block, cf.AssertOp) or not len(stored) == len(ops[0].results) == len(op.results):
        return None
    axis = token_axis(ops[0], block)
    return (ops[0], axis) if axis else None


def _covers_storage(op: ragged.MapOp, inner: Operation, axis: Axis, shapes: Shapes) -> bool:
    lengths = table_behind(axis.extent, op)
    if lengths is None or shapes.of(lengths)[0] != shapes.size(op.count):
        return False
    for value, window in windows_of(inner).items():
        table = table_behind(window.start, op)
        offsets = table and table.owner
        if not isinstance(offsets, ragged.OffsetsOp) or offsets.factors != [(lengths, 1)]:
            return False
        if window.room or window.corner or window.layout or value.type != window.whole.type:
            return False
        others = (
            shapes.of(n.tensor)[n.axis] if isinstance(n, Dim) else shapes.size(n)
            for n in extents_of(value)[1:]
        )
        if tuple(shapes.of(window.whole)) != (shapes.size(offsets.total), *others):
            return False
    return True


def _fuse(op: ragged.MapOp, inner: Operation, axis: Axis) -> None:
    builder, windows = Builder(InsertPoint.before(op)), windows_of(inner)
    inputs = {value: w.whole for value, w in windows.items() if isinstance(w, ragged.SliceOp)}
    rows = materialize(builder, extent_of(op.results[0], 0))
    dense = resized(inner, axis, rows, inputs, builder.insert)
    remark(dense, "runs as one dense loop over the rows of all slices")
    results: dict[SSAValue, SSAValue] = {}
    for old, new in zip(inner.results, dense.results, strict=True):
        results[windows[old].whole] = new
    Rewriter.replace_op(op, [], [results[result] for result in op.results])
