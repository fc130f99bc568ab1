"""Scaled dot-product attention, as one `nn.attention`."""

import math
from typing import Any

import sympy
import torch
from xdsl.ir import Block, Region

from layline.dialects import nn
from layline.dialects.tensor_types import is_tensor
from layline.parser.pytorch.aten.pointwise import TRAINING
from layline.parser.pytorch.aten.table import lowers
from layline.parser.pytorch.builder import Builder, Tensor, loops, map_attr, tensor_type
from layline.parser.pytorch.scalars import (
    Scalar,
    UnsupportedError,
    Writer,
    element_type,
    working_dtype,
)
from layline.parser.pytorch.sizes import Size, is_static


@lowers("scaled_dot_product_attention")
def _attention(
    b: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: Size | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout != 0:
        raise UnsupportedError(f"attention has dropout, but {TRAINING}")
    shape, dtype = b.result
    depth, key_count = query.shape[-1], key.shape[-2]
    if scale is None:
        scale = 1 / math.sqrt(depth) if isinstance(depth, int) else sympy.Pow(depth, -0.5)
    masks = [mask] if mask else []
    if is_causal:
        masks.append(_causal_mask(b, shape[-2], key_count))
    own_key, own_value = _unrepeated(b, key), _unrepeated(b, value)
    same_heads = len({x.shape[-3:-2] for x in (query, key, value)}) == 1
    if same_heads and own_key and own_value and own_key.shape[-3] == own_value.shape[-3]:
        key, value, enable_gqa = own_key, own_value, True
    operands = [query, key, value, *masks]
    if enable_gqa and query.shape[-3] != key.shape[-3]:
        heads, groups = query.shape[-3], key.shape[-3]
        if not is_static(heads, groups) or value.shape[-3] != groups:
            return NotImplemented
        operands = [_grouped(b, x, heads, groups) for x in operands]
        shape = (*shape[:-3], groups, heads // groups, *shape[-2:])

    *batch, rows, columns = shape
    *outer, row, column, each_key, each_depth = loops(len(shape) + 2)
    matrices = [
        ((rows, depth), (row, each_depth)),
        ((key_count, depth), (each_key, each_depth)),
        ((key_count, columns), (each_key, column)),
        *[((rows, key_count), (row, each_key))] * len(masks),
    ]
    views, maps = [], []
    for number, (x, (sizes, indices)) in enumerate(zip(operands, matrices, strict=True)):
        view = x.broadcast((*batch, *sizes))
        # The op takes the loops' extents from its operands, and their roles from the query.
        needed = {0: range(view.rank), 1: range(view.rank)[-2:], 2: range(view.rank)[-2:]}
        if not is_tensor(view.value) or not set(needed.get(number, ())) <= set(view.axes):
            view = b.stored(view)
        views.append(view)
        maps.append(view.stored_indices([*outer, *indices]))
    maps.append((*outer, row, column))
    op = nn.AttentionOp(
        [view.value for view in views],
        [map_attr(len(shape) + 2, indices) for indices in maps],
        _score_region(b, working_dtype(dtype), scale, masks),
        tensor_type(shape, element_type(dtype)),
        zero_masked=mask is not None,
    )
    return b.reshape(b.define(op, shape, dtype), b.result.shape)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(b: Builder, *arguments: Any, **options: Any) -> list[Tensor | None]:
    query, key, value, dropout, is_causal = arguments
    mask, scale = options.get("attn_mask"), options.get("scale")
    result = _attention(
        b, query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=True
    )
    return NotImplemented if result is NotImplemented else [result, None]


def _causal_mask(b: Builder, rows: Size, keys: Size) -> Tensor:
    return b.shared(
        ("causal", rows, keys),
        lambda: b.compute((rows, keys), lambda at: at.position(1) <= at.position(0)),
    )


def _unrepeated(b: Builder, x: Tensor) -> Tensor | None:
    """The heads that `x` repeats, as models do for grouped queries. That would copy a cache."""
    source, axis = b.reshaped.get(x), x.rank - 2
    if source is None or x.rank < 3 or source.rank != x.rank + 1 or axis in source.axes:
        return None
    *batch, groups, repeats, keys, size = source.shape
    if not is_static(groups, repeats) or x.shape != (*batch, groups * repeats, keys, size):
        return None
    return source.moved(
        (*batch, groups, keys, size), {n: n - (n > axis) for n in range(source.rank)}
    )


def _grouped(b: Builder, x: Tensor, heads: int, groups: int) -> Tensor:
    """Splits the axis of heads into the groups that share keys, and the heads in a group."""
    if x.rank < 3:
        return x
    count = x.shape[-3]
    split = (groups, heads // groups) if count == heads else (count, 1)
    return b.reshape(x, (*x.shape[:-3], *split, *x.shape[-2:]))


def _score_region(b: Builder, dtype: torch.dtype, scale: Size, masks: list[Tensor]) -> Region:
    dtypes = [dtype, *(mask.dtype for mask in masks)]
    body = Writer(Block(arg_types=map(element_type, dtypes)), b.location, b)
    score, *extras = map(Scalar, [body] * len(dtypes), body.block.args, dtypes, strict=True)
    if scale != 1:
        score = score * b.scalar(scale, dtype)
    for extra in extras:
        score = score + extra.to(dtype) if extra.is_float else extra.where(score, -math.inf)
    body.add(nn.YieldOp(score.value))
    return Region(body.block)
