"""Recurrent layers, unrolled. The inputs of all steps are projected in one product."""

from collections.abc import Callable, Sequence
from functools import partial

from layline.parser.pytorch.aten.pointwise import TRAINING, sigmoid
from layline.parser.pytorch.aten.products import contract
from layline.parser.pytorch.aten.table import lowers
from layline.parser.pytorch.aten.views import joined
from layline.parser.pytorch.builder import Builder, Tensor, loops
from layline.parser.pytorch.scalars import Scalar, UnsupportedError, working_dtype


def _linear(b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    *rows, column, depth = loops(x.rank + 1)
    left, right = (x, [*rows, depth]), (weight, [column, depth])
    return contract(b, (*x.shape[:-1], weight.shape[0]), x.shape[-1:], left, right, bias)


def _mapped(b: Builder, function: Callable[..., Scalar], *operands: Tensor) -> Tensor:
    dtype = working_dtype(b.result.dtype)
    return b.compute(operands[0].shape, lambda at: function(*(at.take(x, dtype) for x in operands)))


def _gates(b: Builder, x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[1] // count
    return [b.slice(x, 1, number * width, width) for number in range(count)]


def _tanh(x: Scalar) -> Scalar:
    return x.call("math.tanh")


# A cell takes the projections of the input and of the hidden state, and then the old states.


def _lstm(b: Builder, given: Tensor, fed: Tensor, _: Tensor, cell: Tensor) -> list[Tensor]:
    def remembered(write: Scalar, keep: Scalar, new: Scalar, old: Scalar) -> Scalar:
        return sigmoid(keep) * old + sigmoid(write) * _tanh(new)

    *gates, show = _gates(b, _mapped(b, Scalar.__add__, fed, given), 4)
    cell = _mapped(b, remembered, *gates, cell)
    return [_mapped(b, lambda show, cell: sigmoid(show) * _tanh(cell), show, cell), cell]


def _gru(b: Builder, given: Tensor, fed: Tensor, hidden: Tensor) -> list[Tensor]:
    def updated(old: Scalar, *gates: Scalar) -> Scalar:
        reset, keep = (sigmoid(gates[n] + gates[n + 3]) for n in (0, 1))
        new = _tanh(gates[2] + reset * gates[5])
        return (old - new) * keep + new

    return [_mapped(b, updated, hidden, *_gates(b, given, 3), *_gates(b, fed, 3))]


def _simple(
    activation: Callable[[Scalar], Scalar], b: Builder, given: Tensor, fed: Tensor, _: Tensor
) -> list[Tensor]:
    return [_mapped(b, lambda x, y: activation(x + y), fed, given)]


_CELLS: dict[str, Callable[..., list[Tensor]]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": partial(_simple, _tanh),
    "rnn_relu": partial(_simple, lambda x: x.maximum(0)),
}


def _row(b: Builder, x: Tensor, index: int) -> Tensor:
    return b.reshape(b.slice(x, 0, index, 1), x.shape[1:])


def _stacked(b: Builder, parts: Sequence[Tensor]) -> Tensor:
    shape = parts[0].shape
    return joined(b, [b.reshape(part, (1, *shape)) for part in parts], 0, (len(parts), *shape))


def _direction(
    b: Builder,
    kind: str,
    x: Tensor,
    states: list[Tensor],
    weights: Sequence[Tensor],
    is_reversed: bool,
) -> tuple[Tensor, list[Tensor]]:
    """The hidden state at each step, and the last states."""
    matrices, biases = ([w for w in weights if w.rank == rank] for rank in (2, 1))
    projected, outputs = _linear(b, x, matrices[0], *biases[:1]), []
    order = -1 if is_reversed else 1
    for step in range(x.shape[0])[::order]:
        fed = _linear(b, states[0], matrices[1], *biases[1:])
        states = _CELLS[kind](b, _row(b, projected, step), fed, *states)
        for narrowing in matrices[2:]:
            states[0] = _linear(b, states[0], narrowing)
        outputs.append(states[0])
    return _stacked(b, outputs[::order]), states


@lowers("layline.recurrent")
def _recurrent(
    b: Builder,
    kind: str,
    x: Tensor,
    starts: Sequence[Tensor] | Tensor,
    weights: Sequence[Tensor],
    _has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    if training and dropout:
        raise UnsupportedError(f"dropout is in training mode, but {TRAINING}")
    starts = [starts] if isinstance(starts, Tensor) else starts
    axes, directions = [1, 0, 2] if batch_first else [0, 1, 2], 1 + is_bidirectional
    x, each = x.permuted(axes), len(weights) // (layers * directions)
    if not isinstance(x.shape[0], int):
        raise UnsupportedError("a recurrent layer needs a static length")
    ends: list[list[Tensor]] = []
    for _ in range(layers):
        halves: list[Tensor] = []
        for is_reversed in (False, True)[:directions]:
            own = weights[len(ends) * each :][:each]
            states = [_row(b, start, len(ends)) for start in starts]
            half, states = _direction(b, kind, x, states, own, is_reversed)
            halves.append(half)
            ends.append(states)
        x = joined(b, halves, 2, (*x.shape[:2], directions * halves[0].shape[2]))
    return [x.permuted(axes), *(_stacked(b, states) for states in zip(*ends, strict=True))]


for _kind in _CELLS:
    lowers(f"{_kind}.input")(lambda b, *arguments, kind=_kind: _recurrent(b, kind, *arguments))
