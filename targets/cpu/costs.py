"""The CPU's candidate layouts for each op, priced in cycles by the plans that will run them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product as every_combination
from math import prod

import numpy as np
from xdsl.ir import Operation, SSAValue

from layline.dialects.layout import Layout
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.dialects.weights import constant_of
from layline.targets.cpu.machine import Machine
from layline.targets.cpu.plans import Planner, is_addressable
from layline.targets.cpu.plans.access import Placed
from layline.targets.cpu.plans.attention import attention_orders
from layline.targets.cpu.plans.loops import conversion_cycles, native_lanes
from layline.targets.cpu.plans.products import Product, best_tile, products
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.compute.expressions import Gather, Read
from layline.transforms.compute.formulas import Access
from layline.transforms.compute.inlining import COMPUTE_OPS
from layline.transforms.compute.kernels import outside_values, tied_inits
from layline.transforms.target.layout_costs import Candidate, Domains, LayoutCosts, Offer
from layline.transforms.target.layout_links import Link, followed, links_of

_ALL_COMBINATIONS = 16  # Beyond this many, the tensors that can follow the result mostly do.
_MAX_COMBINATIONS = 128


class CpuCosts(LayoutCosts):
    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def offer(self, op: Operation, sizes: TypicalSizes) -> Offer | None:
        return _CpuOffer(Planner(op, self.machine, sizes)) if isinstance(op, COMPUTE_OPS) else None

    def conversion(
        self, shape: tuple[int, ...], dtype: np.dtype, source: Layout, result: Layout
    ) -> float:
        return conversion_cycles(self.machine, shape, dtype.itemsize, source, result)

    def supports(self, layout: Layout) -> bool:
        return is_addressable(layout)


class _CpuOffer(Offer):
    def __init__(self, planner: Planner) -> None:
        self.planner, op = planner, planner.op
        tensors = [value for value in (*outside_values(op), *op.results) if is_tensor(value)]
        self.plain = {value: Layout.row_major(len(shape_of(value))) for value in tensors}
        self.constants = {value for value in tensors if constant_of(value) is not None}
        self.formula = planner.attention or planner.formulas[-1]
        self.result = self.formula.stores[0].tensor
        self._links = [] if planner.attention else list(links_of(self.formula))
        roles = [] if planner.attention else list(products(self._placed(self.plain)))
        # A constant that is broadcast into a single row, as a depthwise filter is, gains nothing.
        roles = [r for r in roles if r.rows or r.broadcast.read.tensor not in self.constants]
        # A constant costs nothing to pack, so it makes the better vector operand.
        self.roles = [role for role in roles if role.vector.read.tensor in self.constants] or roles
        self.is_anchor = bool(roles or planner.attention)
        self._wishes = defaultdict[SSAValue, list[Layout]](list)
        if planner.attention:
            self._wish_for_attention()
        self._wish_for_products()
        if not self.is_anchor:
            self._wish_for_gathers()

    def wishes(self) -> Domains:
        return self._wishes

    def links(self) -> Iterable[Link]:
        return self._links

    def candidates(self, domains: Domains) -> Iterator[Candidate]:
        for chosen in self._combinations(domains):
            layouts = {**self.plain, **chosen}
            layouts |= self._filters(layouts)
            for value, layout in self._followers(layouts[self.result]).items():
                if value in self.constants:
                    layouts[value] = layout
            options = [layouts | packed for packed in self._packings(layouts)] or [layouts]
            cycles, best = min(
                (self.planner.plan(each).cycles, n) for n, each in enumerate(options)
            )
            missed = sum(
                chosen[v] != wished[0] for v, wished in self._wishes.items() if v in chosen
            )
            yield Candidate(options[best], cycles, missed)

    def cost(self, layouts: Mapping[SSAValue, Layout]) -> float:
        return self.planner.plan(layouts).cycles

    def _placed(self, layouts: Mapping[SSAValue, Layout]) -> Placed:
        return Placed(self.formula, layouts, self.planner.machine, self.planner.size_of)

    def _wish(self, tensor: SSAValue, layout: Layout) -> None:
        self._wishes[tensor].append(layout.simplified(shape_of(tensor)))

    def _wish_for_attention(self) -> None:
        for access, inner in attention_orders(self.formula):
            self._wish(access.tensor, self._ending_in(access, inner))

    def _wish_for_products(self) -> None:
        for role in self.roles:
            store, broadcast = self.formula.stores[0], role.broadcast.read
            last = self._ending_in(store, [role.column])
            self._wish(store.tensor, last)
            width = self._width(role)
            size = role.placed.formula.static_extent(role.column)
            if size and size > width and size % width == 0 and role.rows:
                self._wish(store.tensor, _in_panels(last, width))
            channels = [index.loop for index in broadcast.indices if index.loop in role.depth]
            self._wish(broadcast.tensor, self._ending_in(broadcast, channels))
            self._wish(role.vector.read.tensor, self._packed(role))

    def _wish_for_gathers(self) -> None:
        """Where lanes would be gathered one by one, as in resizing, another axis may go last."""
        placed, store = self._placed(self.plain), self.formula.stores[0]
        gathers = [access for access in self.formula.accesses if isinstance(access, Gather)]
        if not gathers or not self.formula.loops or self.formula.ordered:
            return
        *others, last = placed.by_distance(store, self.formula.loops)
        lanes = native_lanes(placed, self.formula.accesses)
        uneven = [g for g in gathers if any(placed.step(i, last) is None for i in g.indices)]
        for loop in reversed(others) if uneven else ():
            steps = [{placed.step(index, loop) for index in g.indices} for g in uneven]
            if placed.size(loop) >= lanes and all(each == {0, 1} for each in steps):
                for access in (store, *uneven):
                    if not self._wishes[access.tensor]:
                        self._wish(access.tensor, self._ending_in(access, [loop]))
                return

    def _ending_in(self, access: Access, loops: Sequence[int | None]) -> Layout:
        """Row-major, except that the dimensions which these loops index come last, in order."""

        def place(dim: int) -> int:
            used = self.formula.loops_of(access.indices[dim])
            return max((n for n, loop in enumerate(loops) if loop in used), default=-1)

        return Layout.ordered(sorted(range(len(access.indices)), key=place))

    def _width(self, role: Product) -> int:
        tile = best_tile(role, [], packable=True)
        return role.lanes * (tile[2] if tile else 1)

    def _packed(self, role: Product) -> Layout:
        """The vector operand in the order that the microkernel reads it."""
        read = role.vector.read
        depth = role.placed.by_distance(role.broadcast.read, role.depth)
        layout = self._ending_in(read, [*depth, role.column])
        if read.indices[layout.factors[-1].dim].loop != role.column:
            return layout
        summed = sum(not index.loops.isdisjoint(depth) for index in read.indices)
        layout = _in_panels(layout, self._width(role), max(0, layout.rank - summed - 1))
        for loop in role.pairable_loops()[:1]:
            layout = layout.blocked([index.loop for index in read.indices].index(loop), 2)
        return layout

    def _packings(self, layouts: Mapping[SSAValue, Layout]) -> Iterator[dict[SSAValue, Layout]]:
        columns = {role.column for role in self.roles if role.vector.read.tensor in self.constants}
        for role in products(self._placed(layouts)) if columns else ():
            if role.column in columns and (tensor := role.vector.read.tensor) in self.constants:
                yield {tensor: self._packed(role).simplified(shape_of(tensor))}
                if 2 * role.placed.size(role.column) <= role.lanes:  # Dot products may do better.
                    yield {tensor: self._ending_in(role.vector.read, role.depth)}

    def _filters(self, layouts: Mapping[SSAValue, Layout]) -> dict[SSAValue, Layout]:
        """A constant that a fold reads, such as a depthwise filter, ends as the result does."""
        if self.is_anchor or not self.formula.folds:
            return {}
        order = self._placed(layouts).by_distance(self.formula.stores[0], self.formula.loops)
        reads = (access for access in self.formula.accesses if isinstance(access, Read))
        return {r.tensor: self._ending_in(r, order) for r in reads if r.tensor in self.constants}

    def _followers(self, layout: Layout) -> dict[SSAValue, Layout]:
        """The layouts in which other tensors are walked as the result is."""
        links = ((b, dims) for a, b, dims in self._links if a is self.result)
        return {b: followed(layout, dims, shape_of(b)) for b, dims in links}

    def _combinations(self, domains: Domains) -> Iterator[dict[SSAValue, Layout]]:
        if prod(map(len, domains.values())) <= _ALL_COMBINATIONS:
            yield from (
                dict(zip(domains, c, strict=True)) for c in every_combination(*domains.values())
            )
            return
        found = {tuple(domain[0] for domain in domains.values()): None}
        for layout in domains[self.result]:
            led = {
                v: [each]
                for v, each in self._followers(layout).items()
                if each in domains.get(v, ())
            }
            led |= {v: [layout] for v in self._inits if layout in domains.get(v, ())}
            options = {**domains, **led, self.result: [layout]}
            if prod(map(len, options.values())) * len(domains[self.result]) <= _MAX_COMBINATIONS:
                found |= dict.fromkeys(every_combination(*options.values()))
            # Then each tensor in turn departs from its best guess.
            guess = {v: self._guess(v, each) for v, each in options.items()}
            for value, domain in domains.items():
                if value is not self.result:
                    found |= dict.fromkeys(
                        tuple((guess | {value: each}).values()) for each in domain
                    )
        yield from (dict(zip(domains, layouts, strict=True)) for layouts in found)

    def _guess(self, value: SSAValue, options: Sequence[Layout]) -> Layout:
        wished = self._wishes.get(value, ())
        return next((layout for layout in wished if layout in options), options[0])

    @property
    def _inits(self) -> list[SSAValue]:
        return [init for init, result in tied_inits(self.planner.op) if result is self.result]


def _in_panels(layout: Layout, width: int, position: int = 0) -> Layout:
    """Cuts the innermost dimension into panels, whose index goes to `position`."""
    *outer, panel, inner = layout.blocked(layout.factors[-1].dim, width).factors
    return Layout((*outer[:position], panel, *outer[position:], inner))
