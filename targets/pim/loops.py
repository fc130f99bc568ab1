"""Derives each core's loops from the partition of the data, as a program in the `pim` dialect."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from layline.dialects.pim.steps import (
    Apply,
    Clear,
    Group,
    Instruction,
    Mac,
    Program,
    Read,
    Softmax,
    Step,
    Store,
    Write,
)
from layline.targets.pim.machine import AIM, ATTACC, BURST_BYTES, LANES, Machine
from layline.targets.pim.tiling import (
    ATTENTION,
    BATCH,
    DEPTH,
    ELEMENTWISE,
    OUTPUTS,
    Kernel,
    Tiling,
    ceil_div,
    share,
)


def registers(machine: Machine) -> int:
    """An elementwise kernel may use both of a core's register files."""
    return machine.vector_registers + machine.accumulators


def score_bursts(keys: Tiling) -> int:
    """The scores that one item leaves in a channel."""
    tokens = ceil_div(keys.product.sizes[OUTPUTS], keys.draft.channels[OUTPUTS])
    return keys.draft.cores[BATCH] * ceil_div(tokens * keys.product.repeats[OUTPUTS], LANES)


def items_per_pass(keys: Tiling) -> int:
    """How many items have their scores computed before any of their results. May be 0."""
    machine = keys.machine
    room = machine.host.on_chip_bytes // prod(keys.draft.channels)
    return (machine.softmax_bytes or room) // (score_bursts(keys) * BURST_BYTES)


class _Loops:
    """Remembers what the buffers hold, so that no tile of a vector is sent twice in a row."""

    def __init__(self, tilings: Sequence[Tiling]) -> None:
        self._tilings = tilings
        self._halves = tilings[0].halves
        self._held: list[tuple[int, ...] | None] = [None] * self._halves
        self._buffer = self._accumulator = self._halves - 1

    def product(self, matrix: int, item: int, outputs: int, depth: int) -> Iterator[Step]:
        """One item, as far as these sizes of the dimensions that are spread."""
        t = self._tilings[matrix]
        all_outputs, all_steps = share(outputs, t.draft, OUTPUTS), share(depth, t.draft, DEPTH)
        first_chunk = item // t.product.vectors * t.chunks
        for chunk in range(t.chunks):
            starts = range(chunk * t.chunk_tiles, (chunk + 1) * t.chunk_tiles)
            lengths = [all_steps - tile * t.steps % t.padded_share(DEPTH) for tile in starts]
            for tile in range(t.tiles if lengths[0] > 0 else 0):
                count = min(t.outputs, all_outputs - tile * t.outputs % t.padded_share(OUTPUTS))
                if count <= 0:
                    continue
                sums = self._accumulator = (self._accumulator + 1) % self._halves
                address = ((first_chunk + chunk) * t.tiles + tile) * t.chunk_tiles * t.tile_bursts
                yield Clear(matrix, count, sums)
                for vector_tile, length in zip(starts, lengths, strict=True):
                    if (steps := min(length, t.steps)) > 0:
                        yield from self._supply(matrix, item, vector_tile, steps)
                        yield Mac(matrix, address, count, steps, self._buffer, sums)
                    address += t.tile_bursts
                yield Read(matrix, item, chunk, tile, count, sums)

    def _supply(self, matrix: int, item: int, tile: int, steps: int) -> Iterator[Step]:
        tiling = self._tilings[matrix]
        if tiling.product.is_sum:
            item, tile, steps = 0, 0, tiling.steps
        if (matrix, item, tile) not in self._held:
            spare = (self._buffer + 1) % self._halves
            self._held[spare] = matrix, item, tile
            yield Write(matrix, item, tile, steps, spare)
        self._buffer = self._held.index((matrix, item, tile))


def _elementwise(kernel: Kernel, tiling: Tiling) -> Iterator[Step]:
    block = registers(tiling.machine)
    for address in range(0, tiling.bursts, block):
        bursts = min(block, tiling.bursts - address)
        yield from (Apply(number, address, bursts) for number in range(len(kernel.operations)))
        yield Store(address, bursts)


def _steps(kernel: Kernel, tilings: Sequence[Tiling], lengths: Sequence[int]) -> Iterator[Step]:
    """`lengths` has the outputs of the first product, for each of a core's share of the batch."""
    first, loops = tilings[0], _Loops(tilings)
    if kernel.form == ELEMENTWISE:
        yield from _elementwise(kernel, first)
        return
    length_of = np.repeat(lengths, first.product.vectors).tolist()
    pass_size = items_per_pass(first) if kernel.form == ATTENTION else first.items
    for start in range(0, first.items, pass_size):
        items = [i for i in range(start, min(start + pass_size, first.items)) if length_of[i]]
        for item in items:
            yield from loops.product(0, item, length_of[item], first.product.sizes[DEPTH])
            if kernel.form == ATTENTION and first.machine.kind == ATTACC:
                yield Softmax(item, 1)
        if kernel.form == ATTENTION and items:
            if first.machine.kind != ATTACC:  # The host's turn drains the channel, so is rare.
                yield Softmax(items[0], items[-1] + 1 - items[0])
            for item in items:
                yield from loops.product(
                    1, item, kernel.products[1].sizes[OUTPUTS], length_of[item]
                )


def build_program(
    kernel: Kernel, tilings: Sequence[Tiling], lengths: Sequence[int] | None = None
) -> Program:
    """`lengths` gives attention the number of keys that count, for each member of the batch.

    Channels with equal work form a group. The busiest group comes first.
    """
    first = tilings[0]
    members = first.positions(BATCH)[..., 0]
    size = first.product.sizes[OUTPUTS]
    if lengths is None or first.product.repeats[OUTPUTS] > 1:
        own = np.where(members < 0, 0, size).max(axis=1)
    else:
        own = np.append(lengths, 0)[members].max(axis=1)
    if first.machine.kind == AIM:  # One decoder feeds every channel, so groups would take turns.
        own[:] = own.max(axis=0)
    width = prod(first.draft.channels[OUTPUTS:])
    groups: dict[tuple[int, ...], list[int]] = {}
    for number, row in enumerate(own.tolist()):
        groups.setdefault(tuple(row), []).extend(range(number * width, (number + 1) * width))
    return tuple(
        Group(tuple(groups[row]), tuple(map(_named, _steps(kernel, tilings, row))))
        for row in sorted(groups, key=sum, reverse=True)
        if any(row)
    )


_NAMES = {
    step: f"pim.{step.__name__.lower()}"
    for step in (Write, Read, Softmax, Clear, Mac, Apply, Store)
}


def _named(step: Step) -> Instruction:
    return Instruction(_NAMES[type(step)], step)
