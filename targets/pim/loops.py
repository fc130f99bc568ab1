"""Derives each core's loops from the partition of the data, as a program in the `pim` dialect."""

from collections.abc import Iterator, Sequence
from itertools import groupby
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


def score_bursts(keys: Tiling, tokens: int | None = None) -> int:
    """The scores that one item leaves in a channel."""
    own = ceil_div(tokens or keys.product.sizes[OUTPUTS], keys.draft.channels[OUTPUTS])
    return keys.draft.cores[BATCH] * ceil_div(own * keys.product.repeats[OUTPUTS], LANES)


def items_per_pass(keys: Tiling, tokens: int | None = None) -> int:
    """How many items have their scores computed before any of their results. May be 0."""
    machine = keys.machine
    room = machine.host.on_chip_bytes // prod(keys.draft.channels)
    return (machine.softmax_bytes or room) // (score_bursts(keys, tokens) * BURST_BYTES)


def _tiles(tiling: Tiling, role: int, window: range | None) -> list[tuple[int, int, int]]:
    """Each tile that meets the window: its number, and the offset and length of what it holds."""
    size, padded = tiling.outputs if role == OUTPUTS else tiling.steps, tiling.padded_share(role)
    first, last = 0, tiling.shares[role]
    if window is not None:
        first = share(window.start + 1, tiling.draft, role) - 1
        last = share(window.stop, tiling.draft, role)
    tiles = []
    for repeat in range(tiling.product.repeats[role]):
        for start in range(first - first % size, last, size):
            low, high = max(start, first), min(start + size, last)
            tiles.append(((repeat * padded + start) // size, low - start, high - low))
    return tiles


class _Loops:
    """Remembers what the buffers hold, so that no tile of a vector is sent twice in a row."""

    def __init__(self, tilings: Sequence[Tiling]) -> None:
        self._tilings = tilings
        self._halves = tilings[0].halves
        self._held: list[tuple[int, ...] | None] = [None] * self._halves
        self._buffer = self._accumulator = self._halves - 1

    def product(
        self, matrix: int, item: int, outputs: range | None = None, depth: range | None = None
    ) -> Iterator[Step]:
        """One item, within any windows on the dimensions that are spread."""
        t = self._tilings[matrix]
        first_chunk, output_tiles = (
            item // t.product.vectors * t.chunks,
            _tiles(t, OUTPUTS, outputs),
        )
        for chunk, group in groupby(_tiles(t, DEPTH, depth), lambda each: each[0] // t.chunk_tiles):
            vector_tiles = list(group)
            for tile, skipped, count in output_tiles:
                sums = self._accumulator = (self._accumulator + 1) % self._halves
                first_tile = ((first_chunk + chunk) * t.tiles + tile) * t.chunk_tiles
                yield Clear(matrix, count, sums)
                for vector_tile, offset, steps in vector_tiles:
                    yield from self._supply(matrix, item, vector_tile * t.steps + offset, steps)
                    address = (first_tile + vector_tile % t.chunk_tiles) * t.tile_bursts
                    address += skipped * t.steps + offset
                    yield Mac(matrix, address, count, steps, self._buffer, sums)
                yield Read(matrix, item, tile * t.outputs + skipped, count, sums)

    def _supply(self, matrix: int, item: int, start: int, steps: int) -> Iterator[Step]:
        tiling = self._tilings[matrix]
        if tiling.product.is_sum:
            item, start, steps = 0, 0, tiling.steps
        if (matrix, item, start) not in self._held:
            spare = (self._buffer + 1) % self._halves
            self._held[spare] = matrix, item, start
            yield Write(matrix, item, start, steps, spare)
        self._buffer = self._held.index((matrix, item, start))


def _elementwise(kernel: Kernel, tiling: Tiling) -> Iterator[Step]:
    block = registers(tiling.machine)
    for address in range(0, tiling.bursts, block):
        bursts = min(block, tiling.bursts - address)
        yield from (Apply(number, address, bursts) for number in range(len(kernel.operations)))
        yield Store(address, bursts)


def _steps(kernel: Kernel, tilings: Sequence[Tiling], windows: Sequence[range]) -> Iterator[Step]:
    """`windows` has, for each item, the outputs of the first product that count."""
    first, loops = tilings[0], _Loops(tilings)
    if kernel.form == ELEMENTWISE:
        yield from _elementwise(kernel, first)
        return
    live = [item for item, window in enumerate(windows) if window]
    if kernel.form != ATTENTION:
        yield from (step for item in live for step in loops.product(0, item))
        return
    size = max(1, items_per_pass(first, max(map(len, windows))))
    for items in (live[start : start + size] for start in range(0, len(live), size)):
        for item in items:
            yield from loops.product(0, item, outputs=windows[item])
            if first.machine.kind == ATTACC:
                yield Softmax(item, 1)
        if first.machine.kind != ATTACC:  # The host's turn drains the channel, so is rare.
            yield Softmax(items[0], items[-1] + 1 - items[0])
        for item in items:
            yield from loops.product(1, item, depth=windows[item])


def build_program(
    kernel: Kernel, tilings: Sequence[Tiling], windows: np.ndarray | None = None
) -> Program:
    """`windows[member of the batch, vector]` is where attention's unmasked keys start and stop.

    Channels with equal work form a group. The busiest group comes first.
    """
    first = tilings[0]
    members, size = first.positions(BATCH)[..., 0], first.product.sizes[OUTPUTS]
    if windows is None or first.product.repeats[OUTPUTS] > 1:
        windows = np.tile([0, size], (members.max() + 1, first.product.vectors, 1))
    own = windows[members]
    is_idle = (members < 0)[..., None] | (own[..., 0] >= own[..., 1])
    # One decoder feeds all of AiM's channels, so groups would take turns.
    together = (0, 1) if first.machine.kind == AIM else (1,)
    starts = np.where(is_idle, size, own[..., 0]).min(together, keepdims=True)
    stops = np.where(is_idle, 0, own[..., 1]).max(together, keepdims=True)
    width = prod(first.draft.channels) // len(starts)
    groups: dict[tuple[range, ...], list[int]] = {}
    for number, bounds in enumerate(zip(starts, stops, strict=True)):
        key = tuple(map(range, *(each.ravel().tolist() for each in bounds), strict=True))
        groups.setdefault(key, []).extend(range(number * width, (number + 1) * width))
    return tuple(
        Group(tuple(groups[key]), tuple(map(_named, _steps(kernel, tilings, key))))
        for key in sorted(groups, key=lambda key: sum(map(len, key)), reverse=True)
        if any(key)
    )


_NAMES: dict[type, str] = {
    step: f"pim.{step.__name__.lower()}"
    for step in (Write, Read, Softmax, Clear, Mac, Apply, Store)
}


def _named(step: Step) -> Instruction:
    return Instruction(_NAMES[type(step)], step)
