"""Finds or builds the lists of lengths and the tables of offsets that storage needs."""

from collections import Counter
from collections.abc import Hashable, Sequence

from xdsl.builder import Builder
from xdsl.dialects.builtin import i64
from xdsl.dialects.func import FuncOp
from xdsl.ir import OpResult, SSAValue
from xdsl.rewriter import InsertPoint

from layline.dialects import ragged
from layline.dialects.diagnostics import error_at
from layline.transforms.compute.expressions import INDEX, Apply, Expr, Gather, Position
from layline.transforms.compute.extents import Extent, extent_of, extent_of_index
from layline.transforms.compute.indexing import Affine
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.scalar_regions import read_op, scalar_expr
from layline.transforms.ragged.regions import varies

Factors = Sequence[tuple[SSAValue, int]]


def key_of(factors: Factors) -> Hashable:
    """Equal for equal products."""
    return frozenset(Counter(factors).items())


def table_behind(value: Extent, op: ragged.MapOp) -> SSAValue | None:
    """The list of which `value` is this slice's entry."""
    if isinstance(value, OpResult) and isinstance(lookup := value.op, ragged.LookupOp):
        return lookup.table if lookup.position is op.index else None
    return None


class Tables:
    """Must be asked about a function's maps in their order."""

    def __init__(self, function: FuncOp) -> None:
        self._ops = iter(list(function.body.ops))
        self._reached: ragged.MapOp | None = None
        self._offsets: dict[Hashable, ragged.OffsetsOp] = {}
        self._lengths: dict[tuple[Extent, Expr], SSAValue] = {}

    def offsets(self, before: ragged.MapOp, factors: Factors) -> ragged.OffsetsOp:
        while self._reached is not before:
            op = next(self._ops)
            if isinstance(op, ragged.OffsetsOp):
                self._offsets.setdefault(key_of(op.factors), op)
            self._reached = op if isinstance(op, ragged.MapOp) else None
        if (key := key_of(factors)) not in self._offsets:
            new = ragged.OffsetsOp(*zip(*factors, strict=True))
            new.location = before.location
            self._offsets[key] = Builder(InsertPoint.before(before)).insert(new)
        return self._offsets[key]

    def lengths(self, op: ragged.MapOp, extent: Extent) -> SSAValue:
        """A list of the extent's value in every slice."""
        count, table = extent_of_index(op.count), table_behind(extent, op)
        if table is not None and extent_of(table, 0) == count:
            return table
        if not isinstance(extent, SSAValue):
            raise error_at(op, "the size of a tensor in this map is not known before it runs")
        key = count, Apply("arith.index_cast", (_as_expression(extent, op),), i64)
        if key not in self._lengths:
            builder = Builder(InsertPoint.before(op))
            nest = Nest.elementwise(builder, [count], key[1], op.location)
            self._lengths[key] = nest.build(builder).results[0]
        return self._lengths[key]


def _as_expression(value: SSAValue, parent: ragged.MapOp) -> Expr:
    """The value as a function of the slice number, which is loop 0."""
    known: dict[SSAValue, Expr] = {parent.index: Position(Affine.of_loop(0))}
    block = parent.body.block
    for op in block.ops:
        if any(varies(v, block) and v not in known for v in op.operands):
            continue
        if isinstance(op, ragged.LookupOp):
            entry = Gather(op.table, (known.get(op.position) or scalar_expr(op.position),))
            is_index = entry.type == INDEX
            known[op.result] = entry if is_index else Apply("arith.index_cast", (entry,), INDEX)
        elif op.name == "arith.constant":
            known[op.results[0]] = scalar_expr(op.results[0])
        elif op.dialect_name() in ("arith", "math"):
            operands = tuple(known.get(v) or scalar_expr(v) for v in op.operands)
            known.update(zip(op.results, read_op(op, operands), strict=True))
    if value not in known:
        raise error_at(value, "a size in a ragged.map must follow from its lists of lengths alone")
    return known[value]
