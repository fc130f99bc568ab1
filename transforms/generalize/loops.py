"""Ops that are one loop nest over their result."""

from xdsl.builder import ImplicitBuilder
from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import IndexType, TensorType
from xdsl.dialects.linalg.ops import GenericOp, IndexOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from layline.dialects import nn
from layline.dialects.element_types import scalar_type
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.dialects.upstream import composite
from layline.dialects.upstream import tensor as more_tensor
from layline.dialects.upstream.loops import projection
from layline.dialects.upstream.scalars import convert
from layline.dialects.upstream.structured import is_structured, structure_of
from layline.transforms.generalize.building import (
    Expansion,
    Values,
    combine,
    elementwise,
    empty,
    index,
    named,
    replace,
    replay,
    sizes_of,
)


class GeneralizeNamedOp(RewritePattern):
    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not op.regions or op.name == GenericOp.name or not is_structured(op):
            return
        inputs, outputs, maps, iterators, body = structure_of(op, take_body=True)
        generic = GenericOp(inputs, outputs, body, maps, iterators.data, op.result_types)
        generic.attributes = {k: v for k, v in op.attributes.items() if not k.startswith("linalg.")}
        replace(rewriter, op, [generic], generic.res)


def _is_tensor_arithmetic(op: Operation) -> bool:
    return (
        op.name.startswith(("arith.", "math."))
        and bool(op.operands and op.results)
        and is_tensor(op.results[0])
    )


def _empties_for(op: Operation) -> Values:
    """Outputs for an op whose results have the shape of its last operand."""
    source = op.operands[-1]
    return [
        tensor.EmptyOp(
            [
                tensor.DimOp(source, index(axis)).result
                for axis, size in enumerate(shape_of(result))
                if size < 0
            ],
            result.type,
        ).tensor
        for result in op.results
    ]


def _arithmetic(op: Operation) -> Values:
    def compute(elements: Values) -> Values:
        types = [scalar_type(result) for result in op.result_types]
        kind = arith.BitcastOp if op.name == "tensor.bitcast" else type(op)
        return kind.create(
            operands=elements,
            result_types=types,
            properties=op.properties,
            attributes=op.attributes,
        ).results

    return elementwise(op.operands, _empties_for(op), compute)


def positions(rank: int) -> list[SSAValue]:
    return [IndexOp(loop).result for loop in range(rank)]


def _generate(op: more_tensor.GenerateOp) -> Values:
    output = tensor.EmptyOp(op.dynamic_extents, op.result.type).tensor
    rank = len(shape_of(output))
    return elementwise([], [output], lambda _: replay(op.body.block, positions(rank)))


def _splat(op: tensor.SplatOp) -> Values:
    return elementwise([op.input], [tensor.EmptyOp(op.dynamicSizes, op.result.type).tensor], tuple)


def _gather(op: more_tensor.GatherOp) -> Values:
    dims, batch, source = (
        op.gather_dims.get_values(),
        sizes_of(op.indices)[:-1],
        sizes_of(op.source),
    )
    keeps_rank = len(shape_of(op.result)) == len(batch) + len(source)
    axes = [axis for axis in range(len(source)) if keeps_rank or axis not in dims]
    sizes = [*batch, *(1 if axis in dims else source[axis] for axis in axes)]
    element = scalar_type(op.result.type)

    def compute(_: Values) -> Values:
        here = positions(len(sizes))
        place = dict(zip(axes, here[len(batch) :], strict=True))
        for number, axis in enumerate(dims):
            at = [*here[: len(batch)], index(number)]
            coordinate = tensor.ExtractOp(op.indices, at, scalar_type(op.indices.type)).result
            place[axis] = convert(coordinate, IndexType())
        return tensor.ExtractOp(op.source, [place[n] for n in range(len(source))], element).results

    return elementwise([], [empty(sizes, element)], compute)


def _shifted(op: composite.ScanOp) -> SSAValue:
    """The start value and then all but the last input: what an exclusive scan runs over."""
    input, output, start = op.operands
    axis, rank = op.dimension.value.data, len(shape_of(input))

    def compute(elements: Values) -> Values:
        here = positions(rank)
        is_first = arith.CmpiOp(here[axis], index(0), "eq")
        here[axis] = index(combine(arith.MaxSIOp, combine(arith.SubiOp, here[axis], 1), 0))
        previous = tensor.ExtractOp(input, here, elements[0].type)
        return arith.SelectOp(is_first, elements[0], previous).results

    others = projection(rank, (loop for loop in range(rank) if loop != axis))
    return elementwise([start], [output], compute, [others])[0]


def _scan(op: composite.ScanOp) -> Values:
    input, _, start = op.operands
    axis = op.dimension.value.data
    if shape_of(input)[axis] == 0:
        return op.outputs
    body = Region(Block(arg_types=op.body.block.arg_types))
    with ImplicitBuilder(body.block) as arguments:
        nn.YieldOp(*replay(op.body.block, arguments))
    totals = nn.ScanOp(input if op.inclusive.value.data else _shifted(op), axis, body).result
    if op.results[1].first_use is None:
        return totals, start
    sizes = sizes_of(totals)
    offsets = [combine(arith.SubiOp, n, 1) if a == axis else 0 for a, n in enumerate(sizes)]
    sizes[axis] = 1
    shape = [size for a, size in enumerate(shape_of(totals)) if a != axis]
    type = TensorType(scalar_type(totals.type), shape)
    return totals, tensor.ExtractSliceOp(totals, offsets, sizes, [1] * len(sizes), type).result


PATTERNS = [
    GeneralizeNamedOp(),
    Expansion(_is_tensor_arithmetic, _arithmetic),
    Expansion(named("tensor.bitcast"), _arithmetic),
    Expansion(named("tensor.generate"), _generate),
    Expansion(named("tensor.splat"), _splat),
    Expansion(named("tensor.gather"), _gather),
    Expansion(named("tm_tensor.scan"), _scan),
    Expansion(
        lambda op: isinstance(op, composite.SoftmaxOp) and op.results,
        lambda op: nn.SoftmaxOp(op.input, [op.dimension.value.data]).results,
    ),
]
