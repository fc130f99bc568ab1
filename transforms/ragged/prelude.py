"""`layline-ragged-prelude`: builds each table of offsets once, before the kernels that need it."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial, reduce

from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, IndexType, ModuleOp, TensorType, f64, i64
from xdsl.ir import Block, Operation, OpResult, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from layline.dialects import nn, ragged
from layline.dialects.tensor_types import shape_of
from layline.transforms.compute.dead_code import remove_dead_ops
from layline.transforms.compute.expressions import (
    INDEX,
    Accumulator,
    Apply,
    Constant,
    Expr,
    Read,
    apply,
    compare,
)
from layline.transforms.compute.extents import extent_of, materialize
from layline.transforms.compute.index_builder import IndexBuilder
from layline.transforms.compute.indexing import loop_indices
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.scalar_regions import Check, constant_op, write_block
from layline.transforms.functions import open_functions
from layline.transforms.ragged.regions import ops_in
from layline.transforms.ragged.tables import key_of

_number = partial(Constant, type=i64)


@dataclass(frozen=True)
class PreludePass(ModulePass):
    """Lowers `ragged.offsets` to a checked running sum, as early as its lengths allow.

    Equal tables are built once, and unused ones not at all.
    """

    name = "layline-ragged-prelude"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in open_functions(op):
            block = function.body.block
            if not (tables := ops_in(block, ragged.OffsetsOp)):
                continue
            order = {each: place for place, each in enumerate(block.ops)}
            built: dict[Hashable, list[SSAValue]] = {}
            for each in tables:
                if (key := key_of(each.factors)) not in built:
                    makers = [v.op for v in each.lengths if isinstance(v, OpResult)]
                    if all(maker in order for maker in makers):
                        each.detach()
                        last = max(makers, key=order.__getitem__, default=None)
                        where = InsertPoint.after(last) if last else InsertPoint.at_start(block)
                        Rewriter.insert_op(each, where)
                    built[key] = _running_sum(each) if _is_used(each) else []
                    if not built[key]:
                        del built[key]
                        Rewriter.erase_op(each)
                        continue
                Rewriter.replace_op(each, [], built[key])
            remove_dead_ops(block)


def _is_used(op: Operation) -> bool:
    return any(result.first_use is not None for result in op.results)


def _widened(entry: Expr) -> Expr:
    cast = "arith.index_cast" if entry.type == INDEX else "arith.extsi"
    return entry if entry.type == i64 else Apply(cast, (entry,), i64)


def _sizes(op: ragged.OffsetsOp, builder: Builder, count: SSAValue) -> SSAValue:
    """The size of each slice."""
    checks: list[Check] = []
    factors: list[Expr] = []
    for lengths, multiple in op.factors:
        length = _widened(Read(lengths, loop_indices([0])))
        for predicate, bound, message in (
            ("sge", 0, ragged.NEGATIVE_LENGTH),
            ("slt", ragged.MAX_TOTAL, ragged.TOO_LONG),
        ):
            holds = compare("arith.cmpi", predicate, length, _number(bound))
            checks.append(Check(holds, message, op.location))
        if multiple > 1:
            steps = apply("arith.ceildivsi", length, _number(multiple))
            length = apply("arith.muli", steps, _number(multiple))
        factors.append(length)
    # The product is judged in floating point, where it cannot wrap around.
    rough = reduce(
        partial(apply, "arith.mulf"), (Apply("arith.sitofp", (f,), f64) for f in factors)
    )
    fits = compare("arith.cmpf", "olt", rough, Constant(float(ragged.MAX_TOTAL), f64))
    checks.append(Check(fits, ragged.TOO_LONG, op.location))
    size = reduce(partial(apply, "arith.muli"), factors)
    nest = Nest.elementwise(builder, [count], size, op.location)
    return replace(nest, checks=tuple(dict.fromkeys(checks))).build(builder).results[0]


def _running_sum(op: ragged.OffsetsOp) -> list[SSAValue]:
    builder, sizes = Builder(InsertPoint.before(op)), IndexBuilder.before(op)

    def add(new: Operation) -> SSAValue:
        for inner in new.walk():
            inner.location = op.location
        return builder.insert(new).results[0]

    count, *others = (materialize(builder, extent_of(v, 0)) for v in dict.fromkeys(op.lengths))
    for other in others:
        sizes.check("eq", count, other, ragged.UNEQUAL_LISTS)
    each = _sizes(op, builder, count)
    zero = add(constant_op(_number(0)))
    fill = Region(Block([tensor.YieldOp(zero)], arg_types=[IndexType()]))
    (entries,) = shape_of(each)
    padded_type = TensorType(i64, [DYNAMIC_INDEX if entries < 0 else entries + 1])
    shifted = add(tensor.PadOp(each, [], [], fill, [1], [0], result_type=padded_type))
    step = Block(arg_types=[i64, i64])
    total, following = (Accumulator(n, i64) for n in range(2))
    summed = apply("arith.addi", total, following)
    fits = Check(
        compare("arith.cmpi", "slt", summed, _number(ragged.MAX_TOTAL)),
        ragged.TOO_LONG,
        op.location,
    )
    bound = dict[Expr, SSAValue](zip((total, following), step.args, strict=True))
    step.add_op(nn.YieldOp(*write_block(step, bound, [summed], [fits], op.location)))
    table = add(nn.ScanOp(shifted, 0, Region(step)))
    last = add(arith.IndexCastOp(add(tensor.ExtractOp(table, [count], i64)), IndexType()))
    if table.type != op.table.type:
        table = add(tensor.CastOp(table, op.table.type))
    table.name_hint, last.name_hint = op.table.name_hint, op.total.name_hint
    return [table, last]
