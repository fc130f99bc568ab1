"""Each op's candidate layouts, priced in cycles by the tiler that will lower them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from math import inf, prod

import numpy as np
from xdsl.dialects import tensor
from xdsl.ir import Operation, SSAValue

from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import dtype_of
from layline.dialects.layout import Layout
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.dialects.weights import constant_of
from layline.errors import LaylineError
from layline.targets.trainium.kernels import (
    Helpers,
    Kernel,
    Preference,
    is_argument,
    plain_layout,
    price_of,
)
from layline.targets.trainium.machine import Machine
from layline.targets.trainium.program import SBUF
from layline.targets.trainium.rules import PARTITIONS
from layline.targets.trainium.tiler.normalize import gather_indices
from layline.targets.trainium.tiler.views import (
    is_supported,
    new_buffer,
    on_partitions,
    partition_factor,
)
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.compute.expressions import Expr, Gather, Read, walk
from layline.transforms.compute.formulas import Formula
from layline.transforms.compute.indexing import Affine
from layline.transforms.compute.inlining import COMPUTE_OPS
from layline.transforms.compute.kernels import tied_inits, updated_operand
from layline.transforms.target.layout_costs import Candidate, Domains, LayoutCosts, Offer

_KEPT_SHARE = 0.3
"""The most of SBUF that one tensor may take and still be offered a place there."""
_ALL_COMBINATIONS = 24
_WRONG_ROLE = 100


def too_large(op: Operation, machine: Machine) -> LaylineError:
    memories = f"{machine.sbuf_bytes} bytes of SBUF on a partition and {machine.psum_banks} banks"
    return error_at(
        op, f"{op.name} is too large to tile: even its smallest tiles exceed {memories}"
    )


class TrainiumCosts(LayoutCosts):
    def __init__(self, machine: Machine) -> None:
        self.machine, self.helpers = machine, Helpers(machine)

    def offer(self, op: Operation, sizes: TypicalSizes) -> Offer | None:
        return _Offer(op, self) if isinstance(op, COMPUTE_OPS) else None

    def supports(self, layout: Layout) -> bool:
        return is_supported(layout)

    def can_hold(self, layout: Layout, shape: Sequence[int], dtype: np.dtype) -> bool:
        if not is_supported(layout) or layout.space != SBUF:
            return is_supported(layout) or 0 in layout.physical_shape(shape)
        spread = partition_factor(layout)
        assert spread is not None
        fits = new_buffer(layout, shape, dtype).nbytes <= _KEPT_SHARE * self.machine.sbuf_bytes
        return fits and prod(shape) > 0 and 1 < (spread.size or shape[spread.dim]) <= PARTITIONS

    def conversion(
        self, shape: tuple[int, ...], dtype: np.dtype, source: Layout, result: Layout
    ) -> float | None:
        if not (self.can_hold(source, shape, dtype) and self.can_hold(result, shape, dtype)):
            return None
        route = self.helpers.route(shape, dtype, source, result)
        cycles = sum(self.helpers.copy_cycles(shape, dtype, *step) for step in pairwise(route))
        cycles += self.helpers.halo_cycles(shape, dtype, result)
        return None if cycles == inf else cycles


class _Offer(Offer):
    def __init__(self, op: Operation, costs: TrainiumCosts) -> None:
        self.op, self.costs = op, costs
        self.kernel = kernel = Kernel.of(op, costs.machine)
        if kernel.tilers and not kernel.preferences:
            raise too_large(op, costs.machine)
        self.tensors = [v for v in kernel.values if is_tensor(v) and constant_of(v) is None]
        self.ties = dict(tied_inits(op))
        self.is_anchor = any(tiler.analysis.outer_products for tiler in kernel.tilers)
        self._cycles: dict[tuple[Layout, ...], float] = {}

    def wishes(self) -> Domains:
        wished = defaultdict[SSAValue, list[Layout]](list)
        for preference in sorted(self.kernel.preferences, key=lambda each: each.cycles):
            for value in self.tensors:
                shape, dim = shape_of(value), preference.dims.get(value)
                if dim is None:
                    continue
                layout = on_partitions(dim, shape, self._batch_dims(value))
                if self.costs.can_hold(layout, shape, dtype_of(value.type)):
                    wished[value].append(layout)
                elif dim == len(shape) - 1 and self.is_anchor:  # Then DMA needs no transposes.
                    wished[value].append(Layout.ordered((dim, *range(dim))).simplified(shape))
        for formula in (tiler.formula for tiler in self.kernel.tilers):
            for access in formula.accesses:
                if isinstance(access, Gather) and access.tensor in self.tensors:
                    wished[access.tensor].append(_table_layout(access, formula))
        return wished

    def _batch_dims(self, value: SSAValue) -> set[int]:
        """Those that a product takes one point at a time, such as heads. Were they innermost, the
        wide strides of its tiles would halve every engine's speed."""
        if not self.is_anchor:
            return set()
        analysis = self.kernel.tilers[-1].analysis
        formula, batch = analysis.formula, set[int]()
        for fold in analysis.outer_products:
            left, right = (analysis.free[factor] for factor in analysis.factors[fold])
            batch |= left & right & set(formula.loops)
        return {
            dim
            for access in formula.accesses
            if access.tensor is value
            for dim, index in enumerate(access.indices)
            if not batch.isdisjoint(formula.loops_of(index))
        }

    def candidates(self, domains: Domains) -> Iterator[Candidate]:
        found: dict[tuple[Layout, ...], int] = {}
        values = [value for value in domains if value not in self.ties]
        rule = self._rule_of_thumb()
        for preference in self.kernel.preferences or [None]:
            options = [self._usable(value, domains[value], preference) for value in values]
            for layouts in _combinations(options):
                chosen = dict(zip(values, layouts, strict=True))
                rank = self._rank(chosen, options) + _WRONG_ROLE * (preference is not rule)
                found[layouts] = min(rank, found.get(layouts, rank))
        for layouts, rank in found.items():
            chosen = dict(zip(values, layouts, strict=True))
            chosen |= {init: chosen[each] for init, each in self.ties.items() if init in domains}
            is_offered = all(layout in domains[value] for value, layout in chosen.items())
            if is_offered and (cycles := self._price(chosen)) < inf:
                yield Candidate(chosen, cycles, rank)

    def _usable(
        self, value: SSAValue, domain: Sequence[Layout], preference: Preference | None
    ) -> list[Layout]:
        """Those in HBM, then those in SBUF that the role can use in place."""
        shape, dtype = shape_of(value), dtype_of(value.type)
        held = [layout for layout in domain if self.costs.can_hold(layout, shape, dtype)]
        dim = preference.dims.get(value) if preference else None
        kept = [each for each in held if (spread := partition_factor(each)) and spread.dim == dim]
        usable = [layout for layout in held if layout.space != SBUF] + kept
        if value not in self.kernel.values:
            return held
        return usable

    def _price(self, layouts: dict[SSAValue, Layout]) -> float:
        key = tuple(layouts.get(value) or plain_layout(value) for value in self.tensors)
        if key not in self._cycles:
            plans = self.kernel.plan(self.kernel.placed(layouts))
            self._cycles[key] = inf if plans is None else price_of(plans, self.costs.machine)
        cycles = self._cycles[key]
        for result in self.op.results:
            updated = updated_operand(self.op, result.index)
            if updated is None or isinstance(updated.owner, tensor.EmptyOp):
                dtype = dtype_of(result.type)
                cycles += self.costs.helpers.halo_cycles(shape_of(result), dtype, layouts[result])
        return cycles

    def _weights(self) -> set[SSAValue]:
        """The factor of a product that comes from outside the model, or else the second one."""
        analysis = self.kernel.tilers[-1].analysis if self.is_anchor else None
        if analysis is None or not analysis.outer_products:
            return set()
        factors = analysis.factors[analysis.outer_products[0]]
        reads = [{e.tensor for e in walk(factor) if isinstance(e, Read)} for factor in factors]
        return next((r for r in reads if all(constant_of(v) for v in r)), reads[1])

    def _rule_of_thumb(self) -> Preference | None:
        """Weights are stationary, so that channels lie along the partitions before and after."""
        weights = self._weights()
        preferences = self.kernel.preferences
        stationary = [
            each for each in preferences if weights and self._stationary_tensors(each) == weights
        ]
        return min(stationary or preferences, key=lambda each: each.cycles, default=None)

    def _stationary_tensors(self, preference: Preference) -> set[SSAValue]:
        analysis = self.kernel.tilers[-1].analysis
        found = analysis.product(analysis.outer_products[0], *preference.role)
        return {e.tensor for e in walk(found.stationary) if isinstance(e, Read)} if found else set()

    def _rank(self, chosen: dict[SSAValue, Layout], options: Sequence[Sequence[Layout]]) -> int:
        """Counts the tensors that are not kept on chip although they could be, weights aside."""
        weights = {value for value in self._weights() if is_argument(value)}
        return sum(
            not layout.is_row_major if value in weights else layout.space != usable[-1].space
            for (value, layout), usable in zip(chosen.items(), options, strict=True)
        )


def _table_layout(gather: Gather, formula: Formula) -> Layout:
    """Ends with the dimensions along which one look-up serves a run of elements."""
    indices = gather_indices(gather, formula)
    looked_up = set[int]().union(*(formula.loops_of(i) for i in indices if isinstance(i, Expr)))
    in_runs = [isinstance(i, Affine) and bool(i.loops - looked_up) for i in indices]
    order = sorted(range(len(indices)), key=in_runs.__getitem__)
    return Layout.ordered(order).simplified(shape_of(gather.tensor))


def _combinations(options: Sequence[Sequence[Layout]]) -> Iterator[tuple[Layout, ...]]:
    """All of them, or else those that differ from either extreme in at most one tensor."""
    if prod(map(len, options)) <= _ALL_COMBINATIONS:
        yield from product(*options)
        return
    kept = [next((x for x in own if x.space == SBUF), own[0]) for own in options]
    for base in ([own[0] for own in options], kept):
        for position, own in enumerate(options):
            yield from ((*base[:position], layout, *base[position + 1 :]) for layout in own)
