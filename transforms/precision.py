"""`layline-set-precision`: the number format in which products take their operands."""

from dataclasses import dataclass, replace

from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects import tensor
from xdsl.dialects.builtin import AnyFloat, ModuleOp, TensorType, bf16, f32
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from layline.dialects import nn, ragged
from layline.dialects.element_types import dtype_of
from layline.dialects.tensor_types import tensor_type
from layline.dialects.weights import Weight, constant_of, make_constant
from layline.errors import LaylineError
from layline.transforms.compute.casts import converted, unwidened
from layline.transforms.compute.dead_code import remove_dead_ops
from layline.transforms.compute.expressions import Accumulator, Apply, Constant, Expr, Read, apply
from layline.transforms.compute.extents import extents_of
from layline.transforms.compute.indexing import loop_indices
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.scalar_regions import constant_op, scalar_expr
from layline.transforms.evaluator.numbers import to_float
from layline.transforms.functions import open_functions
from layline.transforms.ragged.regions import compute_ops, ops_in

PRECISIONS = {"f32": f32, "bf16": bf16}
_VIEWS = (tensor.CollapseShapeOp, tensor.ExpandShapeOp, ragged.SliceOp)


@dataclass(frozen=True)
class SetPrecisionPass(ModulePass):
    """Rounds the operands of contractions, convolutions and attention to `precision`.

    Sums stay in their own type, and operands that are no wider already stay as they are. It
    belongs between `layline-recognize` and `layline-fuse`, which moves the casts into producers.
    """

    name = "layline-set-precision"

    precision: str = "bf16"
    store_all: bool = False
    """Also stores a narrow copy of an operand that is needed wide too, or is an argument."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.precision not in PRECISIONS:
            known = " or ".join(PRECISIONS)
            raise LaylineError(f"unknown precision '{self.precision}'; choose {known}")
        for function in open_functions(op):
            _Narrower(function.body.block, PRECISIONS[self.precision]).run(self.store_all)


def _factors(op: Operation) -> tuple[Nest, list[Read]] | None:
    """The two reads of `total += a * b`, under any casts that widen them."""
    nest = Nest.of(op)
    if nest is None or not nest.reductions or len(nest.outputs) != 1:
        return None
    match nest.outputs[0].value:
        case Apply("arith.addf", (Accumulator(), Apply("arith.mulf", pair))) | Apply(
            "arith.addf", (Apply("arith.mulf", pair), Accumulator())
        ):
            reads = [x for x in map(unwidened, pair) if isinstance(x, Read)]
            # With equal indices it is a sum of squares or a row-wise dot product, such as a norm.
            if len(reads) == 2 and reads[0].indices != reads[1].indices:
                return nest, reads
    return None


class _Narrower:
    def __init__(self, block: Block, element: AnyFloat) -> None:
        self._block, self._element = block, element
        self._products = {op: found for op in block.walk() if (found := _factors(op))}
        self._attentions = dict.fromkeys(o for o in block.walk() if isinstance(o, nn.AttentionOp))
        self._only_for_products: set[SSAValue] = set()
        self._narrowed: dict[SSAValue, SSAValue] = {}

    def run(self, store_all: bool) -> None:
        # Decided first, since rewriting changes who uses what.
        stored = {
            read.tensor: self._is_worth_storing(read.tensor) or store_all
            for _, reads in self._products.values()
            for read in reads
        }
        for op in self._attentions:
            for position, operand in enumerate(op.operands[:3]):
                if self._is_wide(tensor_type(operand).element_type):
                    op.operands[position] = self._narrow(operand)
        for op in self._products:
            nest, reads = _factors(op) or self._products[op]  # Its operands may be new.
            if any(self._is_wide(read.type) for read in reads):
                result = self._rewrite(op, nest, reads, stored)
                stored[result] = stored.get(op.results[0], False)
                if op.results[0] in self._narrowed:
                    self._narrowed[result] = self._narrowed[op.results[0]]
                Rewriter.replace_op(op, [], [result])
        for wide in self._narrowed:  # Slices that are left would keep a cast out of its producer.
            if isinstance(wide.owner, ragged.SliceOp) and wide.first_use is None:
                Rewriter.erase_op(wide.owner)
        remove_dead_ops(self._block)

    def _is_wide(self, element: Attribute) -> bool:
        return isinstance(element, AnyFloat) and element.bitwidth > self._element.bitwidth

    def _rewrite(
        self, op: Operation, nest: Nest, reads: list[Read], stored: dict[SSAValue, bool]
    ) -> SSAValue:
        (output,) = nest.outputs
        factors: list[Expr] = []
        for read in reads:
            factor: Expr = read
            if self._is_wide(read.type):
                factor = converted(read, self._element)
                if stored.get(read.tensor):
                    factor = Read(self._narrow(read.tensor), read.indices)
            factors.append(converted(factor, output.value.type))
        total = Accumulator(0, output.value.type)
        value = apply("arith.addf", total, apply("arith.mulf", *factors))
        changed = replace(nest, outputs=(output._replace(value=value),))
        return changed.build(Builder(InsertPoint.before(op))).results[0]

    def _is_worth_storing(self, value: SSAValue) -> bool:
        """A constant, or a result that only products need. Any other is cast as it is read."""
        if constant_of(value) is not None:
            return True
        users = {use.operation for use in value.uses}
        if not all(user in self._products or user in self._attentions for user in users):
            return False
        while (source := _viewed(value)) is not None:
            if not source.has_one_use():
                return False
            value = source
        self._only_for_products.add(value)
        return isinstance(value, OpResult)

    def _narrow(self, value: SSAValue) -> SSAValue:
        """The cast goes above views and pads, next to the op that computes the elements."""
        views: list[SSAValue] = []
        while value not in self._narrowed and (source := _viewed(value)) is not None:
            views.append(value)
            value = source
        if value not in self._narrowed:
            self._narrowed[value] = self._cast(value)
        narrow = self._narrowed[value]
        for view in reversed(views):
            narrow = self._narrowed[view] = self._view(view, narrow)
        return narrow

    def _type(self, value: SSAValue) -> TensorType:
        wide = tensor_type(value)
        return TensorType(self._element, wide.shape.data, wide.encoding)

    def _cast(self, value: SSAValue) -> SSAValue:
        owner = value.owner
        is_op = isinstance(owner, Operation)
        builder = Builder(InsertPoint.after(owner) if is_op else InsertPoint.at_start(owner))
        if (weight := constant_of(value)) is not None:
            dtype = dtype_of(self._element)
            rounded = Weight.lazy(weight.shape, dtype, lambda: to_float(weight.array(), dtype))
            return builder.insert(make_constant(rounded, self._type(value))).result
        if is_op and value in self._only_for_products and _attention_results(owner):
            narrow = builder.insert(owner.clone())
            for result in _attention_results(narrow):
                Rewriter.replace_value_with_new_type(result, self._type(result))
            return narrow.results[0]
        extents = extents_of(value)
        element = converted(Read(value, loop_indices(range(len(extents)))), self._element)
        location = next(iter(value.uses)).operation.location
        return Nest.elementwise(builder, extents, element, location).build(builder).results[0]

    def _view(self, view: SSAValue, source: SSAValue) -> SSAValue:
        assert isinstance(view, OpResult)
        op, builder = view.op, Builder(InsertPoint.after(view.op))
        regions: list[Region] = []
        if (fill := _fill_of(op)) is not None:
            regions.append(op.regions[0].clone())
            terminator = regions[0].block.last_op
            assert terminator is not None
            narrow = builder.insert(constant_op(Constant(fill.value, self._element)))
            terminator.operands[0] = narrow.result
        copy = type(op).create(
            operands=[source, *op.operands[1:]],
            result_types=[self._type(view)],
            properties=dict(op.properties),
            regions=regions,
        )
        copy.location = op.location
        return builder.insert(copy).results[0]


def _attention_results(op: Operation) -> list[OpResult]:
    """What must change type for `op` to be attention that rounds as it stores. It may be a map."""
    if isinstance(op, nn.AttentionOp):
        return [op.result]
    if isinstance(op, ragged.MapOp) and len(op.outputs) == 1:
        match compute_ops(op.body.block), ops_in(op.body.block, ragged.StoreOp):
            case [nn.AttentionOp() as inner], [store] if store.value is inner.result:
                return [inner.result, *op.outputs]
    return []


def _fill_of(op: Operation) -> Constant | None:
    terminator = op.region.block.last_op if isinstance(op, tensor.PadOp) else None
    fill = scalar_expr(terminator.operands[0]) if terminator else None
    return fill if isinstance(fill, Constant) else None


def _viewed(value: SSAValue) -> SSAValue | None:
    """The operand of a reshape or ragged slice, or of a pad with a constant."""
    op = value.owner
    is_view = isinstance(op, _VIEWS) or (isinstance(op, Operation) and _fill_of(op))
    return op.operands[0] if is_view and isinstance(op, Operation) else None
