"""The grouped product of a mixture of experts, as a ragged map over the experts."""

from typing import Any

import sympy
import torch

from layline.dialects import ragged
from layline.parser.pytorch.aten.products import contract
from layline.parser.pytorch.aten.table import lowers
from layline.parser.pytorch.builder import Builder, Tensor, loops, tensor_type
from layline.parser.pytorch.scalars import UnsupportedError, element_type
from layline.parser.pytorch.sizes import is_static


@lowers("_grouped_mm transformers.grouped_mm_fallback")
def _grouped_product(
    b: Builder, x: Tensor, weights: Tensor, ends: Tensor | None, bias: Any = None, *_: Any
) -> Tensor:
    """Multiplies the rows up to each end by the next matrix."""
    if ends is None or bias or (x.rank, weights.rank) != (2, 3) or not is_static(*weights.shape):
        raise UnsupportedError("only groups of rows, times matrices of a fixed size, are supported")
    (total, width), dtype = b.result
    count, depth = weights.shape[:2]
    ends = b.convert(ends, torch.int64)
    covers_all = b.item(b.slice(ends, 0, count - 1, 1)).equals(b.sizes.scalar(total))
    b.require(covers_all.value, "the groups must end at the last row")
    starts = b.pad(ends, [1], [-1], 0)
    lengths = b.compute([count], lambda at: at.read(ends) - at.read(starts))
    offsets = b.add(ragged.OffsetsOp([lengths.value]))
    x, weights = b.stored(x), b.stored(weights)
    sizes = [] if is_static(total) else [b.sizes.index(total)]
    type = tensor_type((total, width), element_type(dtype))
    each = ragged.MapOp(b.sizes.index(count), sizes, [type])

    inner, rows = Builder(each.body.block, b.location, {}), sympy.Dummy(integer=True)
    inner.results = b.results
    start = ragged.Place(inner.add(ragged.LookupOp(offsets.table, each.index)).result)
    inner.sizes.bind(rows, inner.add(ragged.LookupOp(lengths.value, each.index)).result)

    def part(whole: Tensor, place: ragged.Place, *shape: Any) -> Tensor:
        sizes = [inner.sizes.index(size) for size in shape if not is_static(size)]
        type = tensor_type(shape, element_type(whole.dtype))
        return inner.define(ragged.SliceOp(whole.value, place, sizes, type), shape, whole.dtype)

    row, column, step = loops(3)
    left = part(x, start, rows, depth), [row, step]
    right = part(weights, ragged.Place(each.index), depth, width), [step, column]
    product = inner.convert(contract(inner, (rows, width), [depth], left, right), dtype)
    inner.add(ragged.StoreOp(product.value, 0, start))
    return b.define(each, (total, width), dtype)
