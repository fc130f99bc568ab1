"""Attention as one op, in any order of dimensions."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import AffineMapAttr, AnyFloat, ArrayAttr, TensorType, UnitAttr
from xdsl.ir import Attribute, Region, SSAValue
from xdsl.ir.affine import AffineDimExpr
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from layline.dialects.nn.regions import verify_region
from layline.dialects.tensor_types import shape_of, tensor_type


class AttentionLoops(NamedTuple):
    """The part that each loop plays. A part may have any number of loops."""

    outer: list[int]
    """Batch, heads and queries: each point is one row of scores."""
    keys: list[int]
    """Along a row of scores."""
    depth: list[int]
    """Summed in the product of queries and keys."""
    columns: list[int]
    """Indexing only the values and the result."""


@irdl_op_definition
class AttentionOp(IRDLOperation):
    """`softmax(region(query . key, extras...)) . value`.

    `maps` has one indexing map for each operand and one for the result. The loops that index the
    query but not the result are summed into scores; the others that the result lacks run over
    the keys. The region scales or masks one score, given an element of each extra operand.
    `zero_masked` is as in `nn.softmax`. Types narrower than f32 are computed in f32.

    %o = nn.attention %q, %k, %v extras(%mask : tensor<16xf32>) maps [
        affine_map<(i, j, d, e) -> (i, d)>, affine_map<(i, j, d, e) -> (j, d)>,
        affine_map<(i, j, d, e) -> (j, e)>, affine_map<(i, j, d, e) -> (j)>,
        affine_map<(i, j, d, e) -> (i, e)>] {
    ^bb0(%score: f32, %bias: f32):
      %masked = arith.addf %score, %bias : f32
      nn.yield %masked : f32
    } : tensor<4x8xf32>, tensor<16x8xf32>, tensor<16x8xf32> -> tensor<4x8xf32>
    """

    name = "nn.attention"
    query = operand_def(TensorType)
    key = operand_def(TensorType)
    value = operand_def(TensorType)
    extras = var_operand_def(TensorType)
    indexing_maps = prop_def(ArrayAttr[AffineMapAttr])
    zero_masked = opt_prop_def(UnitAttr)
    result = result_def(TensorType)
    body = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect())
    assembly_format = (
        "$query `,` $key `,` $value (`extras` `(` $extras^ `:` type($extras) `)`)? "
        "`maps` $indexing_maps (`zero_masked` $zero_masked^)? $body attr-dict "
        "`:` type($query) `,` type($key) `,` type($value) `->` type($result)"
    )

    def __init__(
        self,
        operands: Sequence[SSAValue],
        indexing_maps: Sequence[AffineMapAttr],
        body: Region,
        result_type: Attribute,
        zero_masked: bool = False,
    ) -> None:
        """`operands` are the query, key and value, and then the extras."""
        super().__init__(
            operands=[*operands[:3], operands[3:]],
            result_types=[result_type],
            properties={
                "indexing_maps": ArrayAttr(indexing_maps),
                "zero_masked": UnitAttr() if zero_masked else None,
            },
            regions=[body],
        )

    @property
    def score_type(self) -> Attribute:
        return self.body.block.args[0].type

    def loops(self) -> AttentionLoops:
        query, key, *_, result = (attr.data.used_dims() for attr in self.indexing_maps)
        everything = set(range(self.indexing_maps.data[0].data.num_dims))
        return AttentionLoops(
            outer=sorted(result & (query | key)),
            keys=sorted(everything - result - query),
            depth=sorted(query - result),
            columns=sorted(result - query - key),
        )

    def source_of_loop(self, loop: int) -> tuple[SSAValue, int] | None:
        """An operand's axis that the loop indexes directly, and so gives its extent."""
        for operand, attr in zip(self.operands, self.indexing_maps, strict=False):
            if AffineDimExpr(loop) in attr.data.results:
                return operand, attr.data.results.index(AffineDimExpr(loop))
        return None

    def source_of_result_axis(self, axis: int) -> tuple[SSAValue, int]:
        (loop,) = self.indexing_maps.data[-1].data.results[axis].used_dims()
        source = self.source_of_loop(loop)
        assert source is not None
        return source

    def verify_(self) -> None:
        tensors = [*self.operands, self.result]
        maps = [attr.data for attr in self.indexing_maps]
        if len(maps) != len(tensors):
            raise VerifyException(f"expected {len(tensors)} indexing maps")
        if any(m.num_dims != maps[0].num_dims or m.num_symbols for m in maps):
            raise VerifyException("the indexing maps must share their loops and have no symbols")
        if any(len(m.results) != len(shape_of(t)) for m, t in zip(maps, tensors, strict=True)):
            raise VerifyException("each indexing map must have its tensor's rank")
        if not maps[-1].is_projected_permutation():
            raise VerifyException("the result must be indexed by distinct loops")
        self._verify_extents(tensors)
        loops = self.loops()
        if not maps[2].used_dims().isdisjoint(loops.depth) or any(
            not m.used_dims().isdisjoint(loops.depth + loops.columns) for m in maps[3:-1]
        ):
            raise VerifyException(
                "the value or an extra operand is indexed by a loop it cannot use"
            )
        elements = [tensor_type(tensor).element_type for tensor in tensors]
        score = next(iter(self.body.block.arg_types), elements[0])
        if not all(isinstance(t, AnyFloat) for t in (*elements[:3], elements[-1], score)):
            raise VerifyException("expected floating-point elements")
        verify_region(self.body, [score, *elements[3:-1]], [score])

    def _verify_extents(self, tensors: Sequence[SSAValue]) -> None:
        extents: list[int] = []
        for loop in range(self.indexing_maps.data[0].data.num_dims):
            if (source := self.source_of_loop(loop)) is None:
                raise VerifyException(f"no operand gives the extent of loop d{loop}")
            extents.append(shape_of(source[0])[source[1]])
        for tensor, attr in zip(tensors, self.indexing_maps, strict=True):
            for expr, size in zip(attr.data.results, shape_of(tensor), strict=True):
                if size < 0 or any(extents[loop] <= 0 for loop in expr.used_dims()):
                    continue
                ends = [expr.eval(at, []) for at in ([0] * len(extents), [n - 1 for n in extents])]
                exact = isinstance(expr, AffineDimExpr)
                if min(ends) < 0 or max(ends) >= size or (exact and max(ends) != size - 1):
                    raise VerifyException(f"index {expr} does not fit a dimension of size {size}")
