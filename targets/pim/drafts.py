"""Enumerates the ways to spread a kernel's data, and prunes them (DCC, arXiv 2511.15503)."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby, islice, product
from math import inf, prod
from operator import itemgetter, le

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
        if pruned and any(map(_is_duplicate, own.sizes, channels, (n - 1 for n in channels))):
            return
        for lanes in (OUTPUTS,) if is_elementwise else (DEPTH, OUTPUTS):
            left = list(map(ceil_div, own.sizes, channels))
            left[lanes] = ceil_div(left[lanes], LANES)
            bursts, count = ceil_div(own.sizes[lanes], LANES), channels[lanes]
            # The host reads AttAcc's outputs packed, so more channels shorten the merge.
            is_packed = kernel.form == ATTENTION or (machine.kind == ATTACC and lanes == OUTPUTS)
            if pruned and not is_packed and _is_duplicate(bursts, count, count - 1):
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


def alone(task: Task, number: int) -> Task:
    """One of attention's products as a kernel of its own."""
    if task.kernel.form != ATTENTION:
        return task
    return task._replace(kernel=Kernel(PRODUCT, (task.kernel.products[number],)))


def _burdens(task: Task, tiling: Tiling) -> tuple[float, ...]:
    """All that a draft's time depends on, besides the work of its busiest core."""
    moving = sum(predict_transfer(task.machine, *each) for each in task.transfers([tiling]))
    merging = merge_cost(task.kernel, [tiling]).cycles
    rows = tiling.row_visits
    if task.kernel.form == ELEMENTWISE:
        return moving, rows
    return moving, merging, rows, *kind_of(task.kernel, [tiling]).burdens(tiling)


def _undominated(
    task: Task, drafts: Sequence[tuple[int, Draft]], most_work: Callable[[], float]
) -> Iterator[Tiling]:
    """Drops a draft that equals another in work and burdens, or that several others beat.

    One that is beaten by only a few may still win, by the controller's order or a refresh. So may
    an equal with other loops on AttAcc, where they decide which transfers overlap with MACs.
    """
    rivals = 1 if task.machine.kind == AIM else 4  # AiM neither reorders nor refreshes.
    kept: dict[tuple[float, ...], set[tuple[int, ...]]] = {}
    for amount, equals in groupby(drafts, itemgetter(0)):
        if amount > most_work():
            return
        tilings = (Tiling(task.machine, task.kernel.products[0], draft) for _, draft in equals)
        burdened = ((_burdens(task, each), each) for each in tilings if fits(task, [each]))
        for burdens, tiling in sorted(burdened, key=itemgetter(0)):
            own = (amount, *burdens)
            better = (other for other in kept if all(map(le, other, own)))
            if own not in kept and len(list(islice(better, rivals))) == rivals:
                continue
            loops = tuple(tiling.shares) if task.machine.kind == ATTACC else ()
            if loops not in kept.setdefault(own, set()):
                kept[own].add(loops)
                yield tiling


def pruned_families(
    task: Task, most_work: Callable[[], float] = lambda: inf
) -> Iterator[list[Iterator[Tiling]]]:
    """What is left of each product's drafts, least work first, until that passes `most_work()`."""
    families = []
    for family in _families(task, pruned=True):
        pairs = zip(task.kernel.products, family, strict=True)
        by_work = [sorted(((work(p, d), d) for d in own), key=itemgetter(0)) for p, own in pairs]
        families.append((sum(own[0][0] for own in by_work), by_work))
    for least, by_work in sorted(families, key=itemgetter(0)):
        if least > most_work():
            return
        yield [
            _undominated(alone(task, n), own, lambda rest=least - own[0][0]: most_work() - rest)
            for n, own in enumerate(by_work)
        ]


def pruned_plans(task: Task) -> Iterator[Sequence[Tiling]]:
    for family in pruned_families(task):
        yield from (tilings for tilings in product(*family) if fits(task, tilings))
