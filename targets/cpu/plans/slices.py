"""Plans the ops in a `ragged.map`, each of which sees a slice as an ordinary tensor."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice, product

from xdsl.ir import Operation, SSAValue

from layline.dialects import ragged
from layline.dialects.diagnostics import error_at
from layline.dialects.layout import Factor, Layout, layout_of
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.dialects.weights import constant_of
from layline.targets.cpu.costs import CpuCosts
from layline.targets.cpu.machine import Machine
from layline.targets.cpu.plans import Plan, Planner
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.compute.extents import Extent
from layline.transforms.compute.kernels import outside_values
from layline.transforms.ragged.regions import compute_ops, is_flat, windows_of
from layline.transforms.ragged.sizes import SliceSizes
from layline.transforms.target.layout_costs import Candidate, Domains, Offer

_MAX_CANDIDATES = 32


def window_layout(window: ragged.WindowOp) -> Layout:
    """How the slice lies in memory. A ragged factor may have gaps after it."""
    shape, fused = shape_of(window.part), window.fused

    def marked(factor: Factor) -> Factor:
        is_part = shape[factor.dim] < 0 and (factor.dim >= fused or bool(window.room))
        return factor._replace(ragged=1) if is_part and factor == Factor(factor.dim) else factor

    factors = (*window.fused_layout.factors, *map(Factor, range(fused, len(shape))))
    return Layout(tuple(map(marked, factors)))


def layouts_for(op: Operation, shared: Mapping[SSAValue, Layout]) -> dict[SSAValue, Layout]:
    """Those of a compute op's slices, and of the tensors that it takes whole."""
    windows = windows_of(op)
    tensors = filter(is_tensor, (*outside_values(op), *op.results))
    return {
        value: window_layout(windows[value])
        if value in windows
        else shared.get(value) or layout_of(value.type)
        for value in tensors
    }


def require_flat(op: ragged.MapOp) -> None:
    if not is_flat(op):
        raise error_at(
            op, "the tensors in this ragged.map have no storage: run layline-ragged first"
        )
    for window in op.body.ops:
        if isinstance(window, ragged.WindowOp) and not layout_of(window.whole.type).is_row_major:
            raise error_at(window, "the cpu target needs ragged storage to be row-major")


class MapPlanner:
    def __init__(self, op: ragged.MapOp, machine: Machine, outer: Callable[[Extent], int]) -> None:
        require_flat(op)
        self.sizes = SliceSizes(op, outer)
        self.planners = [Planner(each, machine, self.sizes) for each in compute_ops(op.body.block)]

    def plans(self, shared: Mapping[SSAValue, Layout]) -> list[Plan]:
        """For one slice."""
        return [planner.plan(layouts_for(planner.op, shared)) for planner in self.planners]

    def cycles(self, plans: list[Plan]) -> float:
        return self.sizes.count * sum(plan.cycles for plan in plans)


class RaggedCosts(CpuCosts):
    """Also chooses layouts for the tensors, such as weights, that all slices of a map share."""

    def offer(self, op: Operation, sizes: TypicalSizes) -> Offer | None:
        if isinstance(op, ragged.MapOp):
            return _MapOffer(op, MapPlanner(op, self.machine, sizes), self)
        return super().offer(op, sizes)


class _MapOffer(Offer):
    def __init__(self, op: ragged.MapOp, planner: MapPlanner, costs: CpuCosts) -> None:
        self.planner = planner
        computing = {each.op for each in planner.planners}
        plain = {v for inner in op.body.ops if inner not in computing for v in inner.operands}
        shared = set(outside_values(op)) - plain
        self._wishes: dict[SSAValue, list[Layout]] = {}
        for each in planner.planners:
            offer = costs.offer(each.op, planner.sizes)
            for value, layouts in offer.wishes().items() if offer else ():
                if value in shared:
                    self._wishes.setdefault(value, []).extend(layouts)

    def wishes(self) -> Domains:
        return self._wishes

    def candidates(self, domains: Domains) -> Iterator[Candidate]:
        options = {
            value: dict.fromkeys([Layout.row_major(len(shape_of(value))), *wished])
            for value, wished in self._wishes.items()
            if value in domains or constant_of(value) is not None
        }
        for chosen in islice(product(*options.values()), _MAX_CANDIDATES):
            layouts = dict(zip(options, chosen, strict=True))
            yield Candidate(layouts, self.planner.cycles(self.planner.plans(layouts)))
