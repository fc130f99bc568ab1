"""Enumerates the ways to spread a kernel's data, and prunes them (DCC, arXiv 2511.15503)."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby, product
from math import inf, prod
from operator import itemgetter, le

from layline.targets.pim.estimates import Task, merge_cost
from layline.targets.pim.host import predict_transfer
from layline.targets.pim.kinds import kind_of
from layline.targets.pim.loops import items_per_pass
from layline.targets.pim.machine import HBM_PIM, LANES, Machine
from layline.targets.pim.tiling import (
    ATTENTION,
    BATCH,
    DEPTH,
    ELEMENTWISE,
    OUTPUTS,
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


@cache
def _splits(most: int, powers_of_two: bool) -> list[Split]:
    counts = [n for n in range(1, most + 1) if not (powers_of_two and n & (n - 1))]
    pairs = ((b, n) for b in counts for n in counts if b * n <= most)
    splits = ((b, n, k) for b, n in pairs for k in counts[: most // (b * n)])
    return sorted((split for split in splits if prod(split) <= most), key=prod)


def supports(machine: Machine, kernel: Kernel) -> bool:
    """Only HBM-PIM can combine tensors element by element. Each instruction needs a jump."""
    fits = 2 * (len(kernel.operations) + 2) <= machine.instructions
    return kernel.form != ELEMENTWISE or (machine.kind == HBM_PIM and fits)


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
    return _fits(task, task.tilings(plan))


def _fits(task: Task, tilings: Sequence[Tiling]) -> bool:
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
        if pruned and any(map(_is_duplicate, own.sizes, channels, (n - 1 for n in channels))):
            return
        for lanes in (OUTPUTS,) if is_elementwise else (DEPTH, OUTPUTS):
            left = list(map(ceil_div, own.sizes, channels))
            left[lanes] = ceil_div(left[lanes], LANES)
            bursts, count = ceil_div(own.sizes[lanes], LANES), channels[lanes]
            if pruned and kernel.form != ATTENTION and _is_duplicate(bursts, count, count - 1):
                continue
            for split in cores:
                b, n, k = split
                if not pruned or (b // 2 < left[0] and n // 2 < left[1] and k // 2 < left[2]):
                    if can_run(machine, own, draft := Draft(channels, split, lanes)):
                        yield draft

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


def _burdens(task: Task, tilings: Sequence[Tiling]) -> tuple[float, ...]:
    """All that can tell apart two plans whose busiest cores have equal work."""
    kind = kind_of(task.kernel, tilings)
    moving = sum(predict_transfer(task.machine, *each) for each in task.transfers(tilings))
    burdens = [moving, round(merge_cost(task.kernel, tilings).cycles)]
    for tiling in tilings:
        burdens.append(Footprint.of_tiling(tiling).rows(task.machine))
        if task.kernel.form != ELEMENTWISE:
            burdens += kind.burdens(tiling)
    return tuple(burdens)


def _undominated(task: Task, plans: Iterable[Plan], tile: Callable) -> Iterator[Sequence[Tiling]]:
    options = (tuple(map(tile, range(len(plan)), plan)) for plan in plans)
    burdened = ((_burdens(task, tilings), tilings) for tilings in options if _fits(task, tilings))
    kept: list[tuple[float, ...]] = []
    for burdens, tilings in sorted(burdened, key=itemgetter(0)):
        if not any(all(map(le, other, burdens)) for other in kept):
            kept.append(burdens)
            yield tilings


def pruned_plans(
    task: Task, most_work: Callable[[], float] = lambda: inf
) -> Iterator[Sequence[Tiling]]:
    """Of plans with equal work for the busiest core, only those that no other beats throughout.

    They come in order of that work, and stop once it passes `most_work()`.
    """
    products = task.kernel.products
    classes: dict[int, list[Family]] = {}
    for family in _families(task, pruned=True):
        by_work: list[dict[int, list[Draft]]] = [{} for _ in family]
        for own, drafts, found in zip(products, family, by_work, strict=True):
            for draft in drafts:
                found.setdefault(work(own, draft), []).append(draft)
        for choice in product(*(found.items() for found in by_work)):
            works, members = zip(*choice, strict=True)
            classes.setdefault(sum(works), []).append(members)
    tile = cache(lambda number, draft: Tiling(task.machine, products[number], draft))
    for total in sorted(classes):
        if total > most_work():
            return
        plans = (plan for members in classes[total] for plan in product(*members))
        yield from _undominated(task, plans, tile)
