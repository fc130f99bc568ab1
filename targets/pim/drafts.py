"""Enumerates the ways to spread a kernel's data, and prunes them (DCC, arXiv 2511.15503)."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from heapq import heappop, heappush
from itertools import count, groupby, product
from math import inf, prod
from operator import add, itemgetter

import numpy as np

from layline.targets.pim.estimates import Task, merge_cost
from layline.targets.pim.host import predict_transfer
from layline.targets.pim.kinds import kind_of
from layline.targets.pim.loops import items_per_pass
from layline.targets.pim.machine import AIM, ATTACC, HBM_PIM, LANES, Machine
from layline.targets.pim.tiling import (
    ATTENTION,
    BATCH,
    DEPTH,
    ELEMENTWISE,
    OUTPUTS,
    PRODUCT,
    Draft,
    Footprint,
    Kernel,
    Plan,
    Split,
    Tiling,
    can_run,
    ceil_div,
    work,
)

Family = Sequence[Sequence[Draft]]
"""Drafts for each product, any choice of which makes a plan."""
Tilings = Sequence[Tiling]
Worked = tuple[int, Tilings]
"""A plan, after the MACs of its busiest core."""
ByWork = list[tuple[int, Draft]]
Limit = Callable[[], float]


@cache
def _splits(most: int, powers_of_two: bool) -> list[Split]:
    counts = [n for n in range(1, most + 1) if not (powers_of_two and n & (n - 1))]
    pairs = ((b, n) for b in counts for n in counts if b * n <= most)
    splits = ((b, n, k) for b, n in pairs for k in counts[: most // (b * n)])
    return sorted((split for split in splits if prod(split) <= most), key=prod)


def supports(machine: Machine, kernel: Kernel) -> bool:
    """Only HBM-PIM can combine tensors element by element. Each instruction needs a jump."""
    has_room = 2 * (len(kernel.operations) + 2) <= machine.instructions
    return kernel.form != ELEMENTWISE or (machine.kind == HBM_PIM and has_room)


def is_valid(task: Task, plan: Plan) -> bool:
    machine, kernel, first, last = task.machine, task.kernel, plan[0], plan[-1]
    if not all(can_run(machine, *pair) for pair in zip(kernel.products, plan, strict=True)):
        return False
    if kernel.form == ATTENTION:  # A channel keeps the keys and the values of the same tokens.
        batch, tokens, _ = first.channels
        if (first.channels, last.channels) != ((batch, tokens, 1), (batch, 1, tokens)):
            return False
        if first.cores[BATCH] != last.cores[BATCH]:
            return False
    return fits(task, task.tilings(plan))


def fits(task: Task, tilings: Sequence[Tiling]) -> bool:
    rows = sum(Footprint.of_tiling(tiling).rows(task.machine) for tiling in tilings)
    if rows * (task.kernel.inputs + 1) > task.machine.data_rows:
        return False
    return task.kernel.form != ATTENTION or items_per_pass(tilings[0]) > 0


def _is_duplicate(size: int, parts: int, fewer: int) -> bool:
    """Whether fewer parts give the busiest one no more."""
    return fewer > 0 and ceil_div(size, fewer) == ceil_div(size, parts)


def _families(task: Task, pruned: bool) -> Iterator[Family]:
    """Pruning drops duplicates, and splits along the lanes that would leave bursts part empty."""
    machine, kernel = task.machine, task.kernel
    is_elementwise = kernel.form == ELEMENTWISE

    def splits(most: int, powers_of_two: bool) -> list[Split]:
        every = _splits(most, powers_of_two)
        return [split for split in every if not is_elementwise or split[OUTPUTS] == prod(split)]

    core_splits = splits(machine.cores, True)

    def drafts(number: int, channels: Split, cores: Iterable[Split]) -> Iterator[Draft]:
        own = kernel.products[number]
        if pruned and any(
            map(_is_duplicate, own.sizes, channels, (n - 1 for n in channels), strict=True)
        ):
            return
        # A single output may have no dimension, and then no layout could put lanes along it.
        roles = (DEPTH, OUTPUTS) if own.sizes[OUTPUTS] > 1 else (DEPTH,)
        for lanes in (OUTPUTS,) if is_elementwise else roles:
            left = list(map(ceil_div, own.sizes, channels, strict=True))
            left[lanes] = ceil_div(left[lanes], LANES)
            bursts, parts = ceil_div(own.sizes[lanes], LANES), channels[lanes]
            # The host reads AttAcc's outputs packed, so more channels shorten the merge.
            is_packed = kernel.form == ATTENTION or (machine.kind == ATTACC and lanes == OUTPUTS)
            if pruned and not is_packed and _is_duplicate(bursts, parts, parts - 1):
                continue
            for split in cores:
                b, n, k = split
                is_needed = b // 2 < left[0] and n // 2 < left[1] and k // 2 < left[2]
                if (is_needed or not pruned) and can_run(
                    machine, own, Draft(channels, split, lanes)
                ):
                    yield Draft(channels, split, lanes)

    if kernel.form != ATTENTION:
        every = splits(machine.channels, False)
        yield [[draft for channels in every for draft in drafts(0, channels, core_splits)]]
        return
    for batch, tokens, depth in splits(machine.channels, False):
        for _, group in groupby(sorted(core_splits) if depth == 1 else (), itemgetter(BATCH)):
            cores = sorted(group, key=prod)
            keys = list(drafts(0, (batch, tokens, 1), cores))
            if keys and (values := list(drafts(1, (batch, 1, tokens), cores))):
                yield keys, values


def all_plans(task: Task) -> Iterator[Plan]:
    """The whole space, but for the check that a plan fits."""
    for family in _families(task, pruned=False):
        yield from product(*family)


def _alone(task: Task, number: int) -> Task:
    """One of attention's products as a kernel of its own."""
    return task._replace(kernel=Kernel(PRODUCT, (task.kernel.products[number],)))


def _burdens(task: Task, tilings: Tilings) -> tuple[float, ...]:
    """All that a plan's time depends on, besides the work of its busiest core."""
    moving = sum(predict_transfer(task.machine, *each) for each in task.transfers(tilings))
    merging = merge_cost(task.kernel, tilings).cycles
    if task.kernel.form == ELEMENTWISE:
        return moving, tilings[0].row_visits
    if task.kernel.form != ATTENTION:
        return moving, merging, *_traffic(tilings[0])
    # More channels always leave the host more to merge, so that counts only net of MACs saved.
    in_turn = moving + merging + sum(t.work for t in tilings) * task.machine.mac_cycles
    return in_turn, *map(add, *map(_traffic, tilings), strict=True)


@lru_cache(maxsize=4096)
def _traffic(tiling: Tiling) -> tuple[float, ...]:
    kind = kind_of(Kernel(PRODUCT, (tiling.product,)), [tiling])
    return tiling.row_visits, *kind.burdens(tiling)


def _undominated(task: Task, plans: Iterable[Worked], most_work: Limit) -> Iterator[Worked]:
    """Drops a plan that equals another in work and burdens, or that several others beat.

    One that is beaten by only a few may still win, by the controller's order or a refresh. So may
    an equal with other loops on AttAcc, where they decide which transfers overlap with MACs.
    """
    rivals = 1 if task.machine.kind == AIM else 4  # AiM neither reorders nor refreshes.
    kept: dict[tuple[float, ...], set[tuple[int, ...]]] = {}
    table = np.empty(0)  # The keys of `kept`, as rows.
    for amount, equals in groupby(plans, itemgetter(0)):
        if amount > most_work():
            return
        burdened = ((_burdens(task, each), each) for _, each in equals if fits(task, each))
        for burdens, tilings in sorted(burdened, key=itemgetter(0)):
            own = (amount, *burdens)
            if own not in kept:
                if len(kept) >= rivals and np.count_nonzero((table <= own).all(1)) >= rivals:
                    continue
                table = np.append(table, own).reshape(-1, len(own))
            loops = tuple(n for t in tilings for n in t.shares if task.machine.kind == ATTACC)
            if loops not in kept.setdefault(own, set()):
                kept[own].add(loops)
                yield amount, tilings


def _singles(task: Task, drafts: ByWork, most_work: Limit) -> Iterator[Worked]:
    plans = ((amount, task.tilings((draft,))) for amount, draft in drafts)
    return _undominated(task, plans, most_work)


def _pairs(task: Task, families: Sequence[list[ByWork]], most_work: Limit) -> Iterator[Worked]:
    """Attention's plans, least work first, from drafts that hold their own within their family."""
    waiting: list[tuple[int, int, Worked]] = []
    numbers = count()
    for family in sorted(families, key=_least_work):
        least = _least_work(family)
        while waiting and waiting[0][0] < least:
            yield heappop(waiting)[-1]
        if least > most_work():
            break
        keys, values = (
            _singles(_alone(task, n), own, lambda rest=least - own[0][0]: most_work() - rest)
            for n, own in enumerate(family)
        )
        for (first, key), (second, value) in product(keys, values):
            plan = first + second, (*key, *value)
            heappush(waiting, (plan[0], next(numbers), plan))
    yield from (each[-1] for each in sorted(waiting))


def _least_work(family: Sequence[ByWork]) -> int:
    return sum(own[0][0] for own in family)


def pruned_plans(task: Task, most_work: Limit = lambda: inf) -> Iterator[Tilings]:
    """What pruning leaves, least work first, until that passes `most_work()`."""
    families = [
        [
            sorted(((work(own, draft), draft) for draft in drafts), key=itemgetter(0))
            for own, drafts in zip(task.kernel.products, family, strict=True)
        ]
        for family in _families(task, pruned=True)
    ]
    if task.kernel.form == ATTENTION:
        kept = _undominated(task, _pairs(task, families, most_work), most_work)
    else:
        kept = _singles(task, families[0][0], most_work)
    return (tilings for _, tilings in kept)
