"""Writes scalar ops and generics into a block."""

from collections.abc import Callable, Sequence

from xdsl.dialects import arith, math, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AffineMapAttr,
    AnyFloat,
    FloatAttr,
    IndexType,
    IntegerAttr,
    LocationAttr,
    TensorType,
    i1,
    i64,
)
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.dialects.linalg.ops import GenericOp, IndexOp, YieldOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap

from layline.dialects.tensor_types import tensor_type
from layline.parser.kernel_language.declarations import Element

INDEX = IndexType()

Extent = int | SSAValue

_OPS = {op.name: op for dialect in (arith.Arith, math.Math) for op in dialect.operations}


def type_of(shape: Sequence[Extent], element: Attribute) -> TensorType[Attribute]:
    return TensorType(element, [n if isinstance(n, int) else DYNAMIC_INDEX for n in shape])


def dynamic(shape: Sequence[Extent]) -> list[SSAValue]:
    return [size for size in shape if isinstance(size, SSAValue)]


class Writer:
    def __init__(self, block: Block, location: LocationAttr) -> None:
        self.block, self.location = block, location

    def add[Op: Operation](self, op: Op) -> Op:
        op.location = self.location
        self.block.add_op(op)
        return op

    def op(self, name: str, type: Attribute, *operands: SSAValue) -> SSAValue:
        return self.add(_OPS[name].create(operands=operands, result_types=[type])).results[0]

    def constant(self, number: float, type: Element | IndexType) -> SSAValue:
        if isinstance(type, AnyFloat):
            return self.add(arith.ConstantOp(FloatAttr(float(number), type))).result
        return self.add(arith.ConstantOp(IntegerAttr(int(number), type))).result

    def index(self, extent: Extent) -> SSAValue:
        return self.constant(extent, INDEX) if isinstance(extent, int) else extent

    def cast(self, value: SSAValue, type: Attribute) -> SSAValue:
        """Between `index` and an integer."""
        return self.op("arith.index_cast", type, value)

    def product(self, extents: Sequence[Extent]) -> SSAValue:
        first, *rest = [self.index(extent) for extent in extents if extent != 1] or [self.index(1)]
        for factor in rest:
            first = self.op("arith.muli", INDEX, first, factor)
        return first

    def empty(self, shape: Sequence[Extent], element: Attribute) -> SSAValue:
        return self.add(tensor.EmptyOp(dynamic(shape), type_of(shape, element))).tensor

    def generic(
        self, init: SSAValue, summed: Sequence[Extent], compute: Callable[[Body], SSAValue]
    ) -> SSAValue:
        """Its loops are the dimensions of `init`, and then reductions over `summed`."""
        rank = tensor_type(init).get_num_dims()
        body = Body(tensor_type(init).element_type, self.location)
        result = compute(body)
        body.location = self.location
        body.add(YieldOp(result))
        indexed = {loop for _, loops in body.reads for loop in loops}
        # linalg takes each loop's extent from an operand.
        if missing := [n for n in range(len(summed)) if rank + n not in indexed]:
            body.read(self.empty([summed[n] for n in missing], i1), [rank + n for n in missing])
        count = rank + len(summed)
        maps = [
            AffineMapAttr(AffineMap(count, 0, tuple(map(AffineDimExpr, loops))))
            for loops in (*(loops for _, loops in body.reads), range(rank))
        ]
        kinds = [IteratorTypeAttr.parallel()] * rank + [IteratorTypeAttr.reduction()] * len(summed)
        inputs = [source for source, _ in body.reads]
        op = GenericOp(inputs, [init], Region(body.block), maps, kinds, [init.type])
        return self.add(op).results[0]


class Body(Writer):
    """The region of a generic, whose inputs are added as they are read."""

    def __init__(self, element: Attribute, location: LocationAttr) -> None:
        super().__init__(Block(arg_types=[element]), location)
        self.total = self.block.args[0]
        self.reads: dict[tuple[SSAValue, tuple[int, ...]], SSAValue] = {}

    def read(self, source: SSAValue, loops: Sequence[int]) -> SSAValue:
        if (key := (source, tuple(loops))) not in self.reads:
            element = tensor_type(source).element_type
            self.reads[key] = self.block.insert_arg(element, len(self.reads))
        return self.reads[key]

    def position(self, loop: int) -> SSAValue:
        return self.cast(self.add(IndexOp(loop)).result, i64)
