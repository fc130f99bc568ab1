"""Calls that are better hidden from `torch.export`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_RECURRENT = {getattr(torch, kind): kind for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


class Shortcuts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Export would copy the input of an idle dropout, and so hide from it any later write.
        if func is torch.nn.functional.dropout and kwargs and kwargs.get("training") is False:
            return args[0]
        # It would run every step of a recurrent layer on fake tensors, only to learn its shapes.
        if func in _RECURRENT and not kwargs and isinstance(args[3], bool):  # Not packed.
            x, starts, *others = args
            starts = [starts] if isinstance(starts, Tensor) else starts
            return tuple(_recurrent(_RECURRENT[func], x, starts, *others))
        return func(*args, **(kwargs or {}))


@torch.library.custom_op("layline::recurrent", mutates_args=())
def _recurrent(
    kind: str,
    x: Tensor,
    starts: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    settings = has_biases, layers, dropout, training, is_bidirectional, batch_first
    return list(
        getattr(torch, kind)(x, starts if kind == "lstm" else starts[0], weights, *settings)
    )


@_recurrent.register_fake
def _recurrent_shapes(kind: str, x: Tensor, starts: Sequence[Tensor], *others: Any) -> list[Tensor]:
    weights, *_, is_bidirectional, batch_first = others
    steps, batch = x.shape[1::-1] if batch_first else x.shape[:2]
    torch._check(x.shape[2] == weights[0].shape[1])
    for start in starts:
        torch._check(start.shape[1] == batch)
    # `int` fixes the length, which is unrolled.
    y = x.new_empty(int(steps), batch, int(starts[0].shape[2]) * (1 + is_bidirectional))
    return [y.transpose(0, 1) if batch_first else y, *(x.new_empty(s.shape) for s in starts)]
