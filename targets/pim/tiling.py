"""A partition of a matrix over channels and cores, and the tiles and layout that follow from it.

Every kernel is stated as products `result[b, m, n] = sum(k) vector[b, m, k] * matrix[b, n, k]`.
The three roles are the matrix's: batch (b), outputs (n) and depth (k).
"""

from collections.abc import Sequence
from functools import cached_property
from math import lcm, prod
from typing import NamedTuple

import numpy as np

from layline.dialects.layout import Factor, Layout
from layline.dialects.pim import BANK, CHANNEL, SPACE
from layline.targets.pim.machine import AIM, ATTACC, HBM_PIM, LANES, Machine

BATCH, OUTPUTS, DEPTH = ROLES = range(3)

PRODUCT, ATTENTION, ELEMENTWISE = "product", "attention", "elementwise"

Split = tuple[int, int, int]
"""A count for each role."""


class Product(NamedTuple):
    sizes: Split
    """Of the one dimension of each role that is spread."""
    repeats: Split = (1, 1, 1)
    """The product of each role's other dimensions."""
    vectors: int = 1
    is_sum: bool = False
    """Whether the vector is all ones, so that every core can share it."""


class Operation(NamedTuple):
    """`register = name(register, operand or else constant)`, or `relu`, `load` or `load_relu`."""

    name: str
    operand: int | None = None
    constant: float = 0


class Kernel(NamedTuple):
    """All that a schedule depends on. Attention has two products, with keys and with values."""

    form: str
    products: tuple[Product, ...]
    operations: tuple[Operation, ...] = ()
    has_bias: bool = False

    def with_keys(self, count: int, has_bias: bool) -> Kernel:
        """Attention in which each query uses only this many of the keys."""
        keys, values = self.products
        (batch, _, depth), columns = keys.sizes, values.sizes[OUTPUTS]
        count = max(1, count) if keys.repeats[OUTPUTS] == 1 else keys.sizes[OUTPUTS]
        products = (
            keys._replace(sizes=(batch, count, depth)),
            values._replace(sizes=(batch, columns, count)),
        )
        return Kernel(ATTENTION, products, has_bias=has_bias)

    @property
    def inputs(self) -> int:
        """The tensors that an elementwise kernel reads."""
        return len({operation.operand for operation in self.operations} - {None})


class Draft(NamedTuple):
    """How many channels, and cores in each, share each role; and the role along a burst."""

    channels: Split
    cores: Split
    lanes: int

    def __str__(self) -> str:
        channels, cores = ("x".join(map(str, split)) for split in (self.channels, self.cores))
        return f"{channels} channels, {cores} cores, lanes along {'bnk'[self.lanes]}"


Plan = tuple[Draft, ...]
"""A draft for each of a kernel's products."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def share(size: int, draft: Draft, role: int) -> int:
    """The busiest core's part of a dimension: bursts along the lanes, and otherwise elements."""
    width = LANES if role == draft.lanes else 1
    return ceil_div(size, draft.channels[role] * draft.cores[role] * width)


def work(product: Product, draft: Draft) -> int:
    """The MACs of the busiest core."""
    shares = (share(size, draft, role) for role, size in enumerate(product.sizes))
    return prod(shares) * prod(product.repeats) * product.vectors


def can_run(machine: Machine, product: Product, draft: Draft) -> bool:
    if prod(draft.channels) > machine.channels or prod(draft.cores) > machine.cores:
        return False
    if draft.lanes == BATCH or any(count & (count - 1) for count in draft.cores):
        return False
    # AiM's cores have adder trees and one buffer between them.
    shares_vector = product.is_sum or draft.cores[BATCH] == draft.cores[DEPTH] == 1
    return machine.kind != AIM or (draft.lanes == DEPTH and shares_vector)


def _even_tile(total: int, largest: int) -> int:
    return ceil_div(total, ceil_div(total, largest))


class Tiling:
    """A core's loops, from the outermost: batch, vectors, chunks of the sum, tiles of outputs,
    tiles of the vector, and then one tile of `outputs` by `steps` bursts.

    Accumulators are read after each chunk. The matrix is stored in the order of these loops.
    """

    def __init__(self, machine: Machine, product: Product, draft: Draft) -> None:
        self.machine, self.product, self.draft = machine, product, draft
        self.shares = [share(size, draft, role) for role, size in enumerate(product.sizes)]
        self.is_dot = draft.lanes == DEPTH
        self.halves = 2 if machine.kind == ATTACC else 1
        self.has_tree = self.is_dot and machine.kind != HBM_PIM
        """Whether the core adds its lanes up. Otherwise the host does, if that is needed."""
        sums, steps = machine.accumulators // self.halves, machine.vector_registers // self.halves
        if machine.kind == ATTACC and self.is_dot:
            sums *= LANES
        if not self.is_dot:
            steps = machine.scalar_registers or steps * LANES
        self.outputs = _even_tile(self.shares[OUTPUTS], sums)
        self.steps = _even_tile(self.shares[DEPTH], min(steps, machine.longest_sum))
        depth_tiles = ceil_div(self.shares[DEPTH], self.steps)
        self.chunk_tiles = _even_tile(depth_tiles, machine.longest_sum // self.steps)
        self.batch = product.repeats[BATCH] * self.shares[BATCH]
        self.tiles = product.repeats[OUTPUTS] * ceil_div(self.shares[OUTPUTS], self.outputs)
        self.chunks = product.repeats[DEPTH] * ceil_div(depth_tiles, self.chunk_tiles)
        self.vector_tiles = product.repeats[DEPTH] * depth_tiles
        self.tile_bursts = self.outputs * self.steps
        self.bursts = self.batch * self.chunks * self.tiles * self.chunk_tiles * self.tile_bursts
        """What each core stores."""
        self.items = self.batch * product.vectors
        self.vector_sets = 1 if product.is_sum else draft.cores[BATCH] * draft.cores[DEPTH]
        """The different vectors within a channel."""
        in_rank = machine.bank_groups * machine.banks_per_group
        self.summed_cores = min(draft.cores[DEPTH], in_rank) if machine.kind == ATTACC else 1
        """How many neighbouring cores' results are added on their way out."""

    @cached_property
    def work(self) -> int:
        return work(self.product, self.draft)

    @property
    def row_visits(self) -> int:
        """Each vector opens again the rows of a matrix that does not lie within one."""
        row, each = self.machine.row_bursts, self.bursts // self.batch
        rows = ceil_div(self.bursts, row)
        crossings = rows - 1 - (self.bursts - 1) // lcm(row, each)
        # AttAcc's controller starts a lone tile in whichever of its rows is open.
        is_reordered = self.machine.kind == ATTACC and each == self.tile_bursts
        returns = 0 if is_reordered else min(crossings, self.batch)
        return rows + (self.product.vectors - 1) * (crossings + returns)

    def vector_bursts(self, steps: int) -> int:
        return steps if self.is_dot else ceil_div(steps, LANES)

    def padded_share(self, role: int) -> int:
        tile = (1, self.outputs, self.steps * self.chunk_tiles)[role]
        return ceil_div(self.shares[role], tile) * tile

    def positions(self, role: int) -> np.ndarray:
        """The index that `[channel, core, place in the core's loops, lane]` holds, or else -1."""
        channels, cores = self.draft.channels[role], self.draft.cores[role]
        size, width = self.product.sizes[role], LANES if role == self.draft.lanes else 1
        shape = (self.padded_share(role), cores, width, channels)
        own = np.arange(prod(shape)).reshape(shape).transpose(3, 1, 0, 2)[:, :, None]
        repeats = np.arange(self.product.repeats[role])[:, None, None]
        return np.where(own < size, repeats * size + own, -1).reshape(channels, cores, -1, width)

    def layout(self, dims: Sequence[Sequence[int]], rank: int) -> Layout:
        """`dims` lists each role's dimensions, ending with the one that is spread.

        Neighbouring elements go to different channels and cores, so that any prefix of a
        dimension is spread evenly.
        """
        digits: list[dict[str, Factor]] = []
        for role, own in enumerate(dims):
            sizes = {
                CHANNEL: self.draft.channels[role],
                "lane": LANES if role == self.draft.lanes else 1,
                BANK: self.draft.cores[role],
                "inner": (1, self.outputs, self.steps)[role],
                "tile": self.chunk_tiles if role == DEPTH else 1,
                "outer": None,
            }
            digits.append({})
            divisor = 1
            for name, size in sizes.items() if own else ():
                if size != 1:
                    place = name if name in (CHANNEL, BANK) else ""
                    digits[role][name] = Factor(own[-1], divisor, size, place)
                    divisor *= size or 1

        def listed(name: str, *roles: int) -> list[Factor]:
            return [digits[role][name] for role in roles if name in digits[role]]

        factors = [*listed(CHANNEL, *ROLES), *listed(BANK, *ROLES)]
        factors += (Factor(dim) for dim in range(rank) if not any(dim in own for own in dims))
        for role in (BATCH, DEPTH, OUTPUTS):
            factors += [*map(Factor, dims[role][:-1]), *listed("outer", role)]
        factors += [*listed("tile", DEPTH), *listed("inner", *ROLES), *listed("lane", *ROLES)]
        return Layout(tuple(factors), space=SPACE)


def draft_of(layout: Layout, dims: Sequence[Sequence[int]]) -> Draft | None:
    """The only draft that could have this layout."""
    roles = {own[-1]: role for role, own in enumerate(dims) if own}
    if layout.space != SPACE or not layout.factors or layout.factors[-1].dim not in roles:
        return None

    def split(place: str) -> Split:
        sizes = {roles.get(f.dim): f.size or 1 for f in layout.factors if f.place == place}
        return sizes.get(BATCH, 1), sizes.get(OUTPUTS, 1), sizes.get(DEPTH, 1)

    return Draft(split(CHANNEL), split(BANK), roles[layout.factors[-1].dim])


class Footprint(NamedTuple):
    """The room that a tensor takes in the banks."""

    channels: int
    cores: int
    bursts: int

    @staticmethod
    def of(layout: Layout, shape: Sequence[int]) -> Footprint:
        sizes = list(zip(layout.factors, layout.physical_shape(shape), strict=True))
        channels, cores, elements = (
            prod(size for factor, size in sizes if factor.place == place)
            for place in (CHANNEL, BANK, "")
        )
        return Footprint(channels, cores, ceil_div(elements, LANES))

    @staticmethod
    def of_tiling(tiling: Tiling) -> Footprint:
        return Footprint(prod(tiling.draft.channels), prod(tiling.draft.cores), tiling.bursts)

    def rows(self, machine: Machine) -> int:
        return ceil_div(self.bursts, machine.row_bursts)

    def fits(self, machine: Machine) -> bool:
        is_spread = self.channels <= machine.channels and self.cores <= machine.cores
        return is_spread and self.rows(machine) <= machine.data_rows


def tilings_of(machine: Machine, kernel: Kernel, plan: Plan) -> tuple[Tiling, ...]:
    return tuple(Tiling(machine, *pair) for pair in zip(kernel.products, plan, strict=True))
