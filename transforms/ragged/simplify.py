"""`layline-ragged-simplify`: treats each map's region as the dense program that it is."""

from dataclasses import dataclass

from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects import arith, cf, tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from layline.dialects import ragged
from layline.transforms.absorb_views import AbsorbViewsPass
from layline.transforms.compute.dead_code import remove_dead_ops
from layline.transforms.compute.effects import can_fail, is_pure
from layline.transforms.compute.expressions import Expr, Gather, Position, apply
from layline.transforms.compute.extents import Extent, extents_of, materialize
from layline.transforms.compute.index_builder import folded
from layline.transforms.compute.indexing import Affine
from layline.transforms.compute.kernels import outside_values
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.scalar_regions import scalar_expr
from layline.transforms.merge_dims import MergeDimsPass
from layline.transforms.pipelines import SimplifyPipeline
from layline.transforms.ragged.regions import STORED, as_function, maps_by_function, ops_in, varies
from layline.transforms.simplify_shapes.rewriting import simplify_shapes

_RESHAPES = (tensor.CollapseShapeOp, tensor.ExpandShapeOp, tensor.CastOp)
_PLAIN = (tensor.EmptyOp, tensor.DimOp, tensor.ExtractOp)


@dataclass(frozen=True)
class SimplifySlicesPass(ModulePass):
    """Runs `layline-simplify` inside each `ragged.map`, and moves out what all slices share."""

    name = "layline-ragged-simplify"

    precision: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function, maps in maps_by_function(op):
            block = function.body.block
            checks = ops_in(block, cf.AssertOp)
            for each in maps:
                if STORED not in each.attributes:
                    self._simplify(ctx, each)
                    tidy(each)
            if ops_in(block, cf.AssertOp) != checks:  # The new ones may repeat what is known.
                simplify_shapes(block)
            remove_dead_ops(block)

    def _simplify(self, ctx: Context, op: ragged.MapOp) -> None:
        for inner in list(op.body.ops):
            if isinstance(inner, ragged.SliceOp) and isinstance(inner.source.owner, tensor.EmptyOp):
                Rewriter.replace_op(inner, tensor.EmptyOp(inner.sizes, inner.result.type))
        # A slice cannot be reshaped for free, so passes that make reshapes run only to end some.
        has_views = any(
            inner.dialect_name() == "tensor" and not isinstance(inner, _PLAIN)
            for inner in op.body.ops
        )
        skipped = (MergeDimsPass,) if has_views else (MergeDimsPass, AbsorbViewsPass)
        with as_function(op) as (function, _):
            module = function.parent_op()
            assert isinstance(module, ModuleOp)
            for step in SimplifyPipeline(self.precision).passes():
                if not isinstance(step, skipped):
                    step.apply(ctx, module)
        for inner in list(op.body.ops):
            if isinstance(inner, _RESHAPES) and varies(inner.operands[0], op.body.block):
                _copy_instead(inner)


def _copy_instead(op: Operation) -> None:
    """Replaces a reshape by a gather of the elements in order."""
    builder, source, result = Builder(InsertPoint.before(op)), op.operands[0], op.results[0]

    def size(extent: Extent) -> Expr:
        return scalar_expr(materialize(builder, extent))

    extents = [n if isinstance(n, int) else materialize(builder, n) for n in extents_of(result)]
    number = size(0)
    for loop, extent in enumerate(extents):
        scaled = apply("arith.muli", number, size(extent))
        number = apply("arith.addi", scaled, Position(Affine.of_loop(loop)))
    indices: list[Expr] = []
    for extent in reversed(extents_of(source)):
        indices.insert(0, apply("arith.remui", number, size(extent)))
        number = apply("arith.divui", number, size(extent))
    nest = Nest.elementwise(builder, extents, Gather(source, tuple(indices)), op.location)
    Rewriter.replace_op(op, [], nest.build(builder).results)


def tidy(op: ragged.MapOp) -> None:
    """Drops what is unused or repeated, and moves the ops that ignore the slice out of the map."""
    block = op.body.block
    lookups: dict[tuple[SSAValue, ...], Operation] = {}
    for inner in list(block.ops):
        if isinstance(inner, cf.AssertOp) and _always_holds(inner.arg):
            Rewriter.erase_op(inner)
        elif isinstance(inner, ragged.LookupOp):
            first = lookups.setdefault(tuple(inner.operands), inner)
            if first is not inner:
                first.attributes.update(inner.attributes)
                Rewriter.replace_op(inner, [], first.results)
    remove_dead_ops(block)
    for inner in list(block.ops):
        if _can_leave(inner) and not any(varies(v, block) for v in outside_values(inner)):
            inner.detach()
            Rewriter.insert_op(inner, InsertPoint.before(op))


def _can_leave(op: Operation) -> bool:
    """An op that could fail must not run for an empty batch, unless it only checks shapes."""
    if isinstance(op, cf.AssertOp):
        return isinstance(op.arg.owner, arith.CmpiOp)
    stays = op.dialect_name() == "ragged" or isinstance(op, tensor.EmptyOp)
    return is_pure(op) and not stays and not can_fail(op)


def _always_holds(condition: SSAValue) -> bool:
    """Lengths are never negative, which the shape analysis cannot know."""
    op = condition.owner
    if not isinstance(op, arith.CmpiOp):
        return False
    predicate = arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data]
    larger, smaller = (op.lhs, op.rhs) if predicate == "sge" else (op.rhs, op.lhs)
    return (
        predicate in ("sge", "sle")
        and isinstance(larger.owner, ragged.LookupOp)
        and folded(smaller) == 0
    )
