"""What the generalizing patterns share: replacing an op, and writing simple generics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.builder import ImplicitBuilder
from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import DYNAMIC_INDEX, IndexType, IntegerAttr, TensorType, UnknownLoc
from xdsl.dialects.linalg.ops import GenericOp, YieldOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.utils.exceptions import VerifyException

from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import scalar_type
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.dialects.upstream.loops import iterators_for, maps_attr, projection
from layline.transforms.compute.index_builder import FOLDS, Size

Values = Sequence[SSAValue]


@dataclass(frozen=True)
class Expansion(RewritePattern):
    """Replaces an op by whatever ops `expand` creates."""

    matches: Callable[[Any], object]
    expand: Callable[[Any], Values]

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not self.matches(op):
            return
        scratch = Block()
        try:
            with ImplicitBuilder(scratch):
                results = [
                    cast_to(new, old.type)
                    for new, old in zip(self.expand(op), op.results, strict=True)
                ]
        except VerifyException as error:
            raise error_at(op, f"'{op.name}' op {error}") from None
        replace(rewriter, op, [scratch.detach_op(new) for new in list(scratch.ops)], results)


def replace(
    rewriter: PatternRewriter, op: Operation, new_ops: Sequence[Operation], results: Values
) -> None:
    """Also gives `op`'s location to the new ops that have none."""
    for new_op in new_ops:
        for nested in new_op.walk():
            if isinstance(nested.location, UnknownLoc):
                nested.location = op.location
    rewriter.replace(op, new_ops, results)


def named(*names: str) -> Callable[[Operation], bool]:
    return lambda op: op.name in names


def cast_to(value: SSAValue, type: Attribute) -> SSAValue:
    """The value under a type that knows more or less of its shape."""
    if value.type == type:
        return value
    return tensor.CastOp.create(operands=[value], result_types=[type]).dest


def index(size: Size) -> SSAValue:
    if isinstance(size, SSAValue):
        return size
    return arith.ConstantOp(IntegerAttr(size, IndexType())).result


def combine(kind: type[arith.SignlessIntegerBinaryOperation], a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return FOLDS[kind](a, b)
    return kind(index(a), index(b)).result


def sizes_of(value: SSAValue) -> list[Size]:
    return [
        size if size >= 0 else tensor.DimOp(value, index(axis)).result
        for axis, size in enumerate(shape_of(value))
    ]


def dynamic(sizes: Sequence[Size]) -> list[SSAValue]:
    return [size for size in sizes if isinstance(size, SSAValue)]


def static(sizes: Sequence[Size]) -> list[int]:
    return [size if isinstance(size, int) else DYNAMIC_INDEX for size in sizes]


def empty(sizes: Sequence[Size], element: Attribute) -> SSAValue:
    return tensor.EmptyOp(dynamic(sizes), TensorType(element, static(sizes))).tensor


def elementwise(
    inputs: Values,
    outputs: Values,
    compute: Callable[[Values], Values],
    input_maps: Sequence[AffineMap] | None = None,
) -> Values:
    """A generic whose outputs' elements are `compute` of its inputs' elements."""
    rank = len(shape_of(outputs[0]))
    identity = AffineMap.identity(rank)
    if input_maps is None:
        input_maps = [identity if is_tensor(input) else projection(rank, ()) for input in inputs]
    block = Block(arg_types=[scalar_type(operand.type) for operand in (*inputs, *outputs)])
    with ImplicitBuilder(block):
        YieldOp(*compute(block.args[: len(inputs)]))
    maps = maps_attr(*input_maps, *[identity] * len(outputs))
    types = [output.type for output in outputs]
    return GenericOp(inputs, outputs, Region(block), maps, iterators_for(identity).data, types).res


def _copy(op: Operation, values: dict[SSAValue, SSAValue]) -> None:
    """Like `clone`, which would hand nested ops to the implicit builder too."""
    copy = op.clone_without_regions(values)
    for region, target in zip(op.regions, copy.regions, strict=True):
        if len(region.blocks) > 1:
            raise error_at(op, f"'{op.name}' with several blocks is not supported here")
        for block in region.blocks:
            target.add_block(Block(arg_types=block.arg_types))
            with ImplicitBuilder(target.block) as arguments:
                values.update(zip(block.args, arguments, strict=True))
                for nested in block.ops:
                    _copy(nested, values)


def replay(body: Block, arguments: Values) -> Values:
    """Copies a block's ops to the insertion point, and gives what it yields."""
    values: dict[SSAValue, SSAValue] = dict(zip(body.args, arguments, strict=True))
    *ops, terminator = body.ops
    for op in ops:
        _copy(op, values)
    return [values.get(operand, operand) for operand in terminator.operands]
