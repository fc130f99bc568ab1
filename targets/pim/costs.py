"""Offers the layout solver each op on the host and, laid out by its best plans, in memory."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from math import inf, prod

import numpy as np
from xdsl.ir import Operation

from layline.dialects.layout import Layout
from layline.dialects.pim import BANK, CHANNEL, SPACE
from layline.dialects.weights import constant_of
from layline.targets.pim.drafts import supports
from layline.targets.pim.estimates import Task
from layline.targets.pim.host import host_cost, predict_transfer
from layline.targets.pim.host_ops import HostOps, is_same_place, is_state
from layline.targets.pim.machine import LANES, Machine
from layline.targets.pim.matching import SEGMENTED, SizedMatch, match, spread_later
from layline.targets.pim.tiling import OUTPUTS, Footprint, Plan, ceil_div
from layline.targets.pim.tuner import cycles_of, predict, rank, tune
from layline.targets.pim.updates import Update, update_of
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.compute.kernels import tied_inits
from layline.transforms.target.layout_costs import Candidate, Domains, LayoutCosts, Offer

_HOPELESS = 1.5
"""A plan that is predicted to take this many times as long as the host is not simulated."""
_FEW_VECTORS = 16
"""The `rule` strategy runs in memory whatever it can that uses a matrix no more often than this."""


class _HostOffer(Offer):
    def __init__(self, op: Operation, host: HostOps) -> None:
        self._op, self._host = op, Candidate({}, host.cost(op).cycles, rank=1)

    def candidates(self, domains: Domains) -> Iterable[Candidate]:
        """The host stores a result in any order, and within any halo, at the same cost."""
        yield self._host
        for result in self._op.results:
            others = (layout for layout in domains.get(result, ())[1:] if layout.space != SPACE)
            yield from (self._host._replace(layouts={result: layout}) for layout in others)


class _UpdateOffer(_HostOffer):
    """State can stay in the banks, where the host reads and rewrites the bursts that change."""

    def __init__(
        self, op: Operation, update: Update, machine: Machine, sizes: TypicalSizes
    ) -> None:
        super().__init__(op, host := HostOps(machine, sizes))
        self._tensors = update.old, op.results[0]
        self._computing = host.cost(op, self._tensors).cycles
        self._machine, self._footprint = machine, partial(update.footprint, sizes=sizes)

    def candidates(self, domains: Domains) -> Iterable[Candidate]:
        yield from super().candidates(domains)
        old, new = (domains.get(tensor, ()) for tensor in self._tensors)
        for layout in (each for each in new if each.space == SPACE and each in old):
            footprint = self._footprint(layout)
            moving = (predict_transfer(self._machine, footprint, each) for each in ("RD", "WR"))
            cycles = self._computing + (sum(moving) if all(footprint) else 0)
            yield Candidate(dict.fromkeys(self._tensors, layout), cycles)


class _MemoryOffer(_HostOffer):
    is_anchor = True

    def __init__(self, machine: Machine, sized: SizedMatch, host: HostOps) -> None:
        op, self._tensors = sized.match.op, sized.match.tensors
        super().__init__(op, host)
        kernel = sized.kernel
        if SEGMENTED in op.attributes and sized.match.is_dynamic:
            sequences, tokens = sized.extents[-1], kernel.products[0].sizes[OUTPUTS]
            if tokens <= sequences:  # No typical sizes were given: let each have this many.
                self._host = self._host._replace(cost=self._host.cost * sequences)
                tokens *= sequences
            kernel = kernel.with_keys(tokens // sequences, False)
        self._sized, self._task = sized, Task(machine, kernel)
        self._exchange = host.exchange(op, self._tensors).cycles
        is_reused = sized.kernel.products[0].vectors > _FEW_VECTORS and kernel == sized.kernel
        self._rank = 2 if is_reused else 0
        # The best plan for data that is in place need not be the best for data that must move.
        may_move = not all(map(constant_of, self._tensors)) and not sized.match.is_dynamic
        tasks = [self._task, *[self._task._replace(moved=True)] * may_move]
        if is_reused and sized.match.may_change_sides:  # Only calls with few vectors will use it.
            products = tuple(each._replace(vectors=1) for each in kernel.products)
            tasks[0] = Task(machine, kernel._replace(products=products))
        self._plans = list(dict.fromkeys(filter(None, map(self._best_plan, tasks))))

    def _best_plan(self, task: Task) -> Plan | None:
        if not (finalists := rank(task)):
            return None
        hopeless = finalists[0].cycles > _HOPELESS * self._host.cost
        return (finalists[0] if hopeless or self._sized.match.is_dynamic else tune(task)).plan

    def _layouts(self, plan: Plan) -> Sequence[Layout]:
        if self._sized.match.is_dynamic:
            return [spread_later(len(operand.indices)) for operand in self._sized.match.banked]
        return self._sized.layouts(self._task, plan)

    def _cycles(self, plan: Plan) -> float:
        (predicted,) = predict(self._task, [self._task.tilings(plan)])
        hopeless = predicted > _HOPELESS * self._host.cost
        cycles = self._exchange + (predicted if hopeless else cycles_of(self._task, plan))
        # The host can still take such an op over, so the banks win any tie.
        most = max(self._host.cost - 1, 0) if self._sized.match.may_change_sides else inf
        return min(cycles, most)

    def wishes(self) -> Domains:
        layouts = zip(*map(self._layouts, self._plans), strict=True)
        return dict(zip(self._tensors, layouts, strict=False))

    def _plans_among(self, domains: Domains) -> Iterator[Plan]:
        """Those that suit the layouts which other ops wish for."""
        count = len(self._sized.kernel.products)
        options = [domains.get(tensor, ()) for tensor in self._tensors]
        if count == 1:
            choices = ([layout] * len(options) for own in options for layout in own)
        else:
            choices = product(*options)
        return filter(None, (self._sized.plan_of(self._task, each) for each in choices))

    def candidates(self, domains: Domains) -> Iterable[Candidate]:
        yield from super().candidates(domains)
        inits = {result: init for init, result in tied_inits(self._sized.match.op)}
        if any(inits.get(tensor) in domains for tensor in self._tensors):
            return
        others = () if self._sized.match.is_dynamic else self._plans_among(domains)
        for plan in dict.fromkeys((*self._plans, *others)):
            layouts = dict(zip(self._tensors, self._layouts(plan), strict=True))
            if all(layout in domains.get(v, [layout]) for v, layout in layouts.items()):
                yield Candidate(layouts, self._cycles(plan), self._rank)


class PimCosts(LayoutCosts):
    """In cycles of the memory's clock."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def offer(self, op: Operation, sizes: TypicalSizes) -> Offer:
        host = HostOps(self._machine, sizes)
        if (found := match(op)) is not None:
            sized = found.sized(sizes.shape, strict=False)
            if all(sized.extents) and supports(self._machine, sized.kernel):
                return _MemoryOffer(self._machine, sized, host)
        if any(map(is_state, op.results)) and (update := update_of(op)):
            return _UpdateOffer(op, update, self._machine, sizes)
        return _HostOffer(op, host)

    def conversion(
        self, shape: tuple[int, ...], dtype: np.dtype, source: Layout, result: Layout
    ) -> float | None:
        if is_same_place(source, result, shape):
            return 0
        machine, cycles = self._machine, 0.0
        for layout, command in ((source, "RD"), (result, "WR")):
            if layout.space != SPACE:
                cycles += host_cost(machine, prod(shape) * dtype.itemsize).cycles
                continue
            footprint = Footprint.of(layout, shape)
            if layout == spread_later(len(shape)):
                each = ceil_div(prod(shape), machine.channels * machine.cores * LANES)
                footprint = Footprint(machine.channels, machine.cores, each)
            if not footprint.fits(machine):
                return None
            cycles += predict_transfer(machine, footprint, command) if prod(shape) else 0
        return cycles

    def supports(self, layout: Layout) -> bool:
        if layout.space == SPACE and layout.padding:  # Cores would have to fill the halo.
            return False
        places = {"", CHANNEL, BANK} if layout.space == SPACE else {""}
        return layout.space in ("", SPACE) and {f.place for f in layout.factors} <= places
