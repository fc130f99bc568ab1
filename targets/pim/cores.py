"""Executes a program's commands on the contents of the banks, in the machine's number format.

Every channel and core of a group acts at once. The arrays here start with six axes: the channels
that share the batch, the outputs and the depth, and then the cores that do. Each MAC rounds once.
"""

from collections.abc import Callable, Iterator, Sequence
from math import prod

import numpy as np

from layline.dialects.element_types import smallest_normal
from layline.dialects.pim.steps import (
    Apply,
    Clear,
    Group,
    Mac,
    Program,
    Read,
    Softmax,
    Store,
    Write,
)
from layline.targets.pim.loops import registers
from layline.targets.pim.machine import ATTACC, LANES
from layline.targets.pim.tiling import BATCH, DEPTH, OUTPUTS, Kernel, Tiling

ScoreFunction = Callable[[np.ndarray, int, np.ndarray], np.ndarray]
"""Scales and masks rows of scores, given their members of the batch and their vector."""

_CHANNEL_DEPTH, _CORE_DEPTH = 2, 5
_ELEMENTWISE = {
    "load": lambda _, operand: operand,
    "load_relu": lambda _, operand: np.maximum(operand, 0),
    "relu": lambda register, _: np.maximum(register, 0),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
}


def largest_finite(array: np.ndarray, axis: int | tuple[int, ...] | None = None) -> np.ndarray:
    magnitudes = np.abs(array.astype(np.float32, copy=False))
    return magnitudes.max(axis, where=np.isfinite(magnitudes), initial=0, keepdims=axis is not None)


def _unit_scale(largest: np.ndarray) -> np.ndarray:
    """The power of two that takes a magnitude to between a half and 1."""
    return np.ldexp(1.0, -np.frexp(largest)[1].clip(-120, 120))


def levelled(matrix: np.ndarray, output_axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Scales every column up to the largest, exactly, and gives the factors for the vector.

    The vector's largest element then makes the largest product, so one scale suits the whole sum.
    """
    largest = largest_finite(matrix, output_axes)
    exponents = np.frexp(largest)[1]
    shifts = np.where(largest > 0, np.frexp(largest.max())[1] - exponents, 0)
    factors = np.ldexp(1.0, -shifts) * matrix.any(output_axes, keepdims=True)
    return np.ldexp(matrix.astype(np.float32), shifts).astype(matrix.dtype), factors


class Matrix:
    """A matrix as it lies in the banks.

    One of another type is scaled on its way in, and so is each vector, by powers of two that keep
    the sums within the format's range. The host undoes both.
    """

    def __init__(self, tiling: Tiling, array: np.ndarray, pack: Callable) -> None:
        self.tiling, dtype = tiling, tiling.machine.dtype
        largest = largest_finite(array)
        self.scale = 1.0 if array.dtype == dtype else float(_unit_scale(largest))
        if array.dtype != dtype:
            array = (array.astype(np.float32) * np.float32(self.scale)).astype(dtype)
        self.vector_size = float(_unit_scale(largest * self.scale).clip(2**-8, 2**8))
        draft = tiling.draft
        self.banks = pack(array).reshape(*draft.channels, *draft.cores, tiling.bursts, LANES)
        self.members, self.outputs, self.depth = map(tiling.positions, (BATCH, OUTPUTS, DEPTH))


class _Cores:
    """The registers of one group of channels, and what the host exchanges with them."""

    def __init__(self, matrix: Matrix, group: Group) -> None:
        self.matrix, self.tiling = matrix, matrix.tiling
        tiling, draft = self.tiling, self.tiling.draft
        self._own = sorted({channel // prod(draft.channels[1:]) for channel in group.channels})
        self._shape = (len(self._own), *draft.channels[1:], *draft.cores)
        sums = (*self._shape, tiling.outputs, 1 if tiling.has_tree else LANES)
        self._sums = np.zeros((tiling.halves, *sums), np.float32)
        self._buffers = [np.zeros((tiling.steps, 1), np.float32)] * tiling.halves
        self.vectors: dict[int, np.ndarray] = {}
        self.results: dict[int, np.ndarray] = {}

    def rounded(self, array: np.ndarray) -> np.ndarray:
        return array.astype(self.tiling.machine.dtype).astype(np.float32)

    def members(self, item: int) -> np.ndarray:
        """The member of the batch at each channel and core."""
        return self.matrix.members[self._own, :, item // self.tiling.product.vectors, 0]

    def spread(self, rows: np.ndarray, fill: float = 0) -> np.ndarray:
        """Deals a vector for each member out to the cores."""
        dealt = np.pad(rows, ((0, 0), (0, 0), (0, 1)), constant_values=fill)[..., self.matrix.depth]
        return np.expand_dims(dealt.swapaxes(1, 2), (1, 4))

    def gather(self, item: int, weights: np.ndarray | None = None) -> np.ndarray:
        """Merges the channels' partial results into a row for each member."""
        product, partial = self.tiling.product, self.results.pop(item, None)
        size = product.sizes[OUTPUTS] * product.repeats[OUTPUTS]
        rows = np.zeros((len(self._own), self.tiling.draft.cores[BATCH], size + 1))
        if partial is not None:
            weighted = partial if weights is None else partial * weights
            merged = weighted.sum(_CHANNEL_DEPTH)[:, :, :, :, 0]
            rows[..., self.matrix.outputs] = merged.swapaxes(1, 2)
        return rows[..., :size] / self.matrix.scale

    def execute(self, step: Write | Clear | Mac | Read) -> None:
        tiling = self.tiling
        match step:
            case Write(_, item, start, steps, buffer):
                sent = np.ones((steps, 1), np.float32) * self.matrix.vector_size
                if not tiling.product.is_sum:
                    sent = self.vectors.get(item, sent * np.nan)[..., start : start + steps, :]
                unsent = [(0, 0)] * (sent.ndim - 2) + [(0, tiling.steps - sent.shape[-2]), (0, 0)]
                self._buffers[buffer] = np.pad(sent, unsent)
            case Clear(_, outputs, accumulator):
                self._sums[accumulator, ..., :outputs, :] = 0
            case Mac():
                self._mac(step)
            case Read():
                self._read(step)

    def _mac(self, step: Mac) -> None:
        starts = step.address + self.tiling.steps * np.arange(step.outputs)
        block = self.matrix.banks.take(starts[:, None] + np.arange(step.steps), axis=-2)[self._own]
        products = block.astype(np.float32) * self._buffers[step.buffer][..., None, : step.steps, :]
        if self.tiling.has_tree:
            products = products @ np.ones((LANES, 1), np.float32)
        sums = self._sums[step.accumulator, ..., : step.outputs, :]
        for term in np.moveaxis(products, -2, 0):
            sums[...] = self.rounded(sums + term)

    def _read(self, step: Read) -> None:
        tiling, sums = self.tiling, self._sums[step.accumulator, ..., : step.outputs, :]
        neighbours = sums.reshape(*self._shape[:-1], -1, tiling.summed_cores, *sums.shape[-2:])
        received = self.rounded(neighbours.sum(_CORE_DEPTH + 1))
        partial = received.sum((_CORE_DEPTH, -1) if tiling.is_dot else _CORE_DEPTH, keepdims=True)
        if step.item not in self.results:
            shape = (*self._shape[:-1], 1, *self.matrix.outputs.shape[2:])
            self.results[step.item] = np.zeros(shape, np.float32)
        self.results[step.item][..., step.start : step.start + step.outputs, :] += partial
        if tiling.machine.kind == ATTACC:
            sums[...] = 0


class _Group:
    """Runs a product, or attention's two, on one group of channels."""

    def __init__(
        self, matrices: Sequence[Matrix], group: Group, vectors: np.ndarray | None
    ) -> None:
        self._cores = [_Cores(matrix, group) for matrix in matrices]
        self._vectors = vectors
        self._count = matrices[0].tiling.product.vectors
        self._scales: dict[int, np.ndarray] = {}
        self._merge_weights: dict[int, np.ndarray] = {}

    def execute(self, step: Write | Clear | Mac | Read) -> None:
        first = self._cores[0]
        is_new = isinstance(step, Write) and step.matrix == 0 and step.item not in self._scales
        if isinstance(step, Write) and is_new and self._vectors is not None:
            rows = self._vectors[first.members(step.item), step.item % self._count]
            scale = _unit_scale(largest_finite(rows, -1)) * first.matrix.vector_size
            self._scales[step.item] = scale
            first.vectors[step.item] = first.rounded(first.spread(rows * scale))
        self._cores[step.matrix].execute(step)

    def _first_results(self, item: int) -> np.ndarray:
        first = self._cores[0]
        first.vectors.pop(item, None)
        return first.gather(item) / self._scales.get(item, first.matrix.vector_size)

    def softmax(self, item: int, score: ScoreFunction) -> None:
        """Each channel takes its own largest score, so needs nothing from the others."""
        keys, values = self._cores
        if item not in keys.results:
            return
        rows = score(keys.members(item), item % self._count, self._first_results(item))
        scores, within_channel = values.spread(rows, -np.inf), (_CORE_DEPTH, -2, -1)
        largest = scores.max(within_channel, keepdims=True)
        shifted = scores - np.where(largest == -np.inf, 0, largest)
        values.vectors[item] = weights = values.rounded(np.exp(shifted) * values.matrix.vector_size)
        shares = np.exp(largest - largest.max(_CHANNEL_DEPTH, keepdims=True))
        totals = shares * weights.sum(within_channel, keepdims=True)
        self._merge_weights[item] = shares / totals.sum(_CHANNEL_DEPTH, keepdims=True)

    def deliver(self, results: np.ndarray) -> None:
        last = self._cores[-1]
        for item in list(last.results):
            if len(self._cores) == 1:
                rows = self._first_results(item)
            else:
                rows = last.gather(item, self._merge_weights.get(item))
            members = last.members(item)
            results[members[members >= 0], item % self._count] = rows[members >= 0]


def run_products(
    program: Program,
    matrices: Sequence[Matrix],
    vectors: np.ndarray | None,
    score: ScoreFunction | None = None,
) -> np.ndarray:
    """Vectors and results are indexed by the batch, the vector, and the depth or the output."""
    product = matrices[-1].tiling.product
    batch, outputs, _ = map(int.__mul__, product.sizes, product.repeats, strict=True)
    results = np.zeros((batch, product.vectors, outputs))
    for group in program:
        state = _Group(matrices, group, vectors)
        for _, step in group.instructions:
            if isinstance(step, Write | Clear | Mac | Read):
                state.execute(step)
            elif isinstance(step, Softmax) and score is not None:
                for item in range(step.item, step.item + step.items):
                    state.softmax(item, score)
        state.deliver(results)
    return results


def run_elementwise(
    program: Program, kernel: Kernel, tiling: Tiling, inputs: Sequence[np.ndarray]
) -> np.ndarray:
    """Takes and returns the contents of the banks."""
    dtype = tiling.machine.dtype
    banks = [array.reshape(-1, tiling.bursts, LANES) for array in inputs]
    result = np.zeros_like(banks[0])
    held = np.zeros((len(result), registers(tiling.machine), LANES), dtype)
    for _, step in (instruction for group in program for instruction in group.instructions):
        match step:
            case Apply(instruction, address, bursts):
                name, tensor, constant = kernel.operations[instruction]
                operand = np.array(constant, dtype)
                if tensor is not None:
                    operand = banks[tensor][:, address : address + bursts]
                held[:, :bursts] = _ELEMENTWISE[name](held[:, :bursts], operand)
            case Store(address, bursts):
                result[:, address : address + bursts] = held[:, :bursts]
    return result


def chain_values(kernel: Kernel, inputs: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """Each operand and intermediate result of an elementwise kernel, in a wider format."""
    held = np.zeros((), np.float32)
    for name, tensor, constant in kernel.operations:
        operand = np.asarray(constant if tensor is None else inputs[tensor], np.float32)
        held = _ELEMENTWISE[name](held, operand)
        yield from (operand, held)


def is_in_range(array: np.ndarray, dtype: np.dtype) -> bool:
    """Whether the format holds the largest value at its full precision."""
    largest = largest_finite(array)
    is_held = largest >= smallest_normal(dtype) and np.isfinite(largest.astype(dtype))
    return bool(is_held or largest == 0)
