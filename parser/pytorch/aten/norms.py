"""Softmax and normalisation."""

from collections.abc import Sequence
from typing import Any

import torch

from layline.dialects import nn
from layline.parser.pytorch.aten.pointwise import TRAINING, arithmetic
from layline.parser.pytorch.aten.table import lowers
from layline.parser.pytorch.builder import Builder, Tensor
from layline.parser.pytorch.scalars import UnsupportedError, working_dtype
from layline.parser.pytorch.sizes import Size


@lowers("softmax _softmax")
def _softmax(b: Builder, x: Tensor, dim: int, _: Any, zero_masked: bool = False) -> Tensor:
    x = b.stored(b.reshape(b.convert(x, b.result.dtype), x.shape or (1,)))
    op = nn.SoftmaxOp(x.value, [x.axis(dim)], zero_masked)
    return b.reshape(b.define(op, x.shape, x.dtype), b.result.shape)


@lowers("_safe_softmax")
def _safe_softmax(b: Builder, x: Tensor, dim: int, dtype: Any) -> Tensor:
    return _softmax(b, x, dim, dtype, zero_masked=True)


def _normalised(
    b: Builder, kind: type[nn.NormOp], x: Tensor, axis_count: int, epsilon: float
) -> Tensor:
    # Later passes drop unit axes from generics, and fuse them only with an op that agrees.
    shape = [size for size in x.shape[:-axis_count] if size != 1] + list(x.shape[-axis_count:])
    rows = b.stored(b.reshape(b.convert(x, working_dtype(x.dtype)), shape))
    op = kind(rows.value, range(rows.rank)[-axis_count:], epsilon)
    return b.reshape(b.define(op, shape, rows.dtype), x.shape)


def _affine(b: Builder, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    if scale and shift:
        return arithmetic(b, lambda x, scale, shift: x * scale + shift, x, scale, shift)
    if scale or shift:
        return arithmetic(b, lambda x, y: x * y if scale else x + y, x, scale or shift)
    return b.convert(x, b.result.dtype)


@lowers("layer_norm")
def _layer_norm(
    b: Builder,
    x: Tensor,
    row: Sequence[Size],
    scale: Tensor | None,
    shift: Tensor | None,
    epsilon: float,
    *_: Any,
) -> Tensor:
    return _affine(b, _normalised(b, nn.LayerNormOp, x, len(row), epsilon), scale, shift)


@lowers("rms_norm")
def _rms_norm(
    b: Builder, x: Tensor, row: Sequence[Size], scale: Tensor | None, epsilon: float | None
) -> Tensor:
    epsilon = torch.finfo(working_dtype(x.dtype)).eps if epsilon is None else epsilon
    return _affine(b, _normalised(b, nn.RmsNormOp, x, len(row), epsilon), scale, None)


def _per_channel(x: Tensor, *vectors: Tensor | None) -> list[Tensor | None]:
    return [vector and vector.along(1, x.shape) for vector in vectors]


@lowers("group_norm")
def _group_norm(
    b: Builder,
    x: Tensor,
    groups: int,
    scale: Tensor | None,
    shift: Tensor | None,
    epsilon: float,
    *_: Any,
) -> Tensor:
    batch, channels, *others = x.shape
    grouped = b.reshape(x, [batch, groups, channels // groups, *others])
    normal = _normalised(b, nn.LayerNormOp, grouped, x.rank - 1, epsilon)
    return _affine(b, b.reshape(normal, x.shape), *_per_channel(x, scale, shift))


@lowers("batch_norm")
def _batch_norm(
    b: Builder,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    _momentum: float,
    epsilon: float,
    *_: Any,
) -> Tensor:
    if mean is None or variance is None:  # Without running statistics, the batch's own are used.
        swap = [1, 0, *range(2, x.rank)]
        normal = _normalised(b, nn.LayerNormOp, x.permuted(swap), x.rank - 1, epsilon)
        return _affine(b, normal.permuted(swap), *_per_channel(x, scale, shift))
    if training:
        raise UnsupportedError(f"batch normalisation is in training mode, but {TRAINING}")
    dtype = working_dtype(x.dtype)
    factor = b.compute(
        mean.shape,
        lambda at: (
            at.take(scale or 1, dtype) / (at.take(variance, dtype) + epsilon).call("math.sqrt")
        ),
    )
    offset = b.compute(
        mean.shape, lambda at: at.take(shift or 0, dtype) - at.take(mean, dtype) * at.read(factor)
    )
    return _affine(b, x, *_per_channel(x, factor, offset))


@lowers("instance_norm")
def _instance_norm(b: Builder, x: Tensor, *arguments: Any) -> Tensor:
    scale, shift, mean, _, own_statistics, _, epsilon, _ = arguments
    if mean is not None or not own_statistics:
        return _batch_norm(b, x, *arguments)
    normal = _normalised(b, nn.LayerNormOp, x, x.rank - 2, epsilon)
    return _affine(b, normal, *_per_channel(x, scale, shift))


@lowers("native_layer_norm")
def _native_layer_norm(b: Builder, *arguments: Any) -> list[Tensor | None]:
    return [_layer_norm(b, *arguments), None, None]


@lowers("native_group_norm")
def _native_group_norm(b: Builder, x: Tensor, *arguments: Any) -> list[Tensor | None]:
    scale, shift, *_, groups, epsilon = arguments
    return [_group_norm(b, x, groups, scale, shift, epsilon), None, None]


@lowers("native_batch_norm")
def _native_batch_norm(b: Builder, *arguments: Any) -> list[Tensor | None]:
    return [_batch_norm(b, *arguments), None, None]


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm_without_training(b: Builder, *arguments: Any) -> list[Tensor | None]:
    *tensors, momentum, epsilon = arguments
    x, scale, shift, mean, variance = tensors
    return [_batch_norm(b, x, scale, shift, mean, variance, False, momentum, epsilon), None, None]
