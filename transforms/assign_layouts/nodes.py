"""The ops of a function as layout assignment sees them: tensors, wishes and candidates."""

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from xdsl.dialects import func, tensor
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue

from layline.dialects.diagnostics import error_at
from layline.dialects.layout import Layout, LayoutAttr, PinOp, with_halo
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.dialects.upstream.structured import is_structured
from layline.dialects.weights import constant_of
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.compute.extents import groups_of
from layline.transforms.compute.kernels import fingerprint, outside_values, tied_inits
from layline.transforms.target.layout_costs import LayoutCosts, Offer
from layline.transforms.target.layout_links import followed

Domain = tuple[Layout, ...]


class Choice(NamedTuple):
    layouts: tuple[Layout, ...]
    """One for each of a node's values."""
    cost: int = 0
    rank: int = 0


class Link(NamedTuple):
    """A layout of the value at position `source` suggests one for that at `target`."""

    source: int
    target: int
    carry: Callable[[Layout], Layout | None]


@dataclass
class Kind:
    """What equal ops share. It names values by their position in a node."""

    choices: Callable[[Sequence[Domain | None]], list[Choice]]
    """Takes each value's domain, or None for a value that is free."""
    wishes: list[tuple[int, Layout]] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    is_anchor: bool = False
    cost: Callable[[Sequence[Layout]], float | None] = lambda layouts: None
    """Of layouts that no choice lists, if the op can run in them."""


class Node(NamedTuple):
    op: Operation
    values: tuple[SSAValue, ...]
    """The tensors from outside the op, then its tensor results."""
    kind: Kind


def is_free(value: SSAValue) -> bool:
    """A constant or an empty tensor can be had in any layout, at no cost."""
    return isinstance(value.owner, tensor.EmptyOp) or constant_of(value) is not None


def row_major(value: SSAValue) -> Layout:
    return Layout.row_major(len(shape_of(value)))


def unchanged(layout: Layout) -> Layout:
    return layout


class Nodes:
    def __init__(
        self, costs: LayoutCosts, sizes: TypicalSizes, state_results: Container[int]
    ) -> None:
        self._costs = costs
        self._state_results = state_results
        self._sizes = sizes
        self._kinds: dict[Hashable, Kind] = {}

    def of(self, op: Operation) -> Node | None:
        """None for an op that no layout concerns."""
        if isinstance(op, tensor.DimOp) or (op.results and is_free(op.results[0])):
            return None
        outside = outside_values(op)
        if isinstance(op, func.ReturnOp):
            plain = (value for n, value in enumerate(op.operands) if n not in self._state_results)
            outside = list(dict.fromkeys(plain))
        values = tuple(value for value in (*outside, *op.results) if is_tensor(value))
        if not values:
            return None
        if isinstance(op, PinOp):
            return Node(op, values, self._pin(op))
        if isinstance(op, tensor.ExpandShapeOp | tensor.CollapseShapeOp):
            shapes, groups = (shape_of(op.src), shape_of(op.result)), groups_of(op)
            forward = partial(_reshaped, shapes, groups)
            return Node(
                op, values, _view(values, forward, partial(_reshaped, shapes[::-1], groups))
            )
        if (
            isinstance(op, tensor.PadOp)
            and len(values) == 2
            and with_halo(row_major(op.result), op)
        ):
            return Node(op, values, _view(values, _without_halo, partial(self._with_halo, op)))
        if isinstance(op, func.ReturnOp | tensor.CastOp):
            return Node(op, values, _fixed(values))
        traits = tuple((self._sizes.shape(value), is_free(value)) for value in values)
        key = fingerprint([op], outside), traits
        if key not in self._kinds:
            offer = self._costs.offer(op, self._sizes)
            # No pass simplifies a function once its layouts are final.
            if not offer and op.regions and is_structured(op) and not isinstance(op, GenericOp):
                raise error_at(op, f"cannot lay out '{op.name}'; run layline-simplify first")
            self._kinds[key] = _offered(op, values, offer) if offer else _fixed(values)
        return Node(op, values, self._kinds[key])

    def _with_halo(self, op: tensor.PadOp, layout: Layout) -> Layout | None:
        padded = with_halo(layout, op)
        return padded if padded and self._costs.supports(padded) else None

    def _pin(self, op: PinOp) -> Kind:
        layout = op.layout.data
        if not self._costs.supports(layout):
            raise error_at(op, f"this target cannot use the layout {LayoutAttr(layout)}")
        return Kind(
            lambda _: [Choice((layout, layout))], [(0, layout), (1, layout)], is_anchor=True
        )


def _fixed(values: Sequence[SSAValue]) -> Kind:
    return Kind(lambda _: [Choice(tuple(map(row_major, values)))])


def _reshaped(
    shapes: Sequence[tuple[int, ...]], groups: Sequence[Sequence[int]], layout: Layout
) -> Layout | None:
    return layout.reshaped(shapes[0], shapes[1], groups)


def _without_halo(layout: Layout) -> Layout:
    return layout.padded()


def _view(
    values: Sequence[SSAValue],
    forward: Callable[[Layout], Layout | None],
    backward: Callable[[Layout], Layout | None],
) -> Kind:
    """An op that costs nothing, provided that its two layouts describe the same bytes."""
    plain = row_major(values[1])
    always = Choice((backward(plain) or row_major(values[0]), plain))

    def choices(domains: Sequence[Domain | None]) -> list[Choice]:
        sources, results = domains
        pairs = ((backward(layout), layout) for layout in (results or ())[1:])
        return [always] + [
            Choice((source, result))
            for source, result in pairs
            if source is not None and (sources is None or source in sources)
        ]

    return Kind(choices, [(0, always.layouts[0])], [Link(0, 1, forward), Link(1, 0, backward)])


def _offered(op: Operation, values: Sequence[SSAValue], offer: Offer) -> Kind:
    place = {value: position for position, value in enumerate(values)}
    ties = [(place[init], place[result]) for init, result in tied_inits(op) if init in place]
    known: dict[Hashable, list[Choice]] = {}

    def choices(domains: Sequence[Domain | None]) -> list[Choice]:
        if (key := tuple(domains)) not in known:
            given = {v: domain for v, domain in zip(values, domains, strict=True) if domain}
            known[key] = list(tied(given, domains))
        return known[key]

    def tied(given: dict[SSAValue, Domain], domains: Sequence[Domain | None]) -> Iterator[Choice]:
        for layouts, cost, rank in offer.candidates(given):
            chosen = [layouts.get(value) or row_major(value) for value in values]
            for init, result in ties:
                if domains[init] is None:
                    chosen[init] = chosen[result]
            if all(chosen[init] == chosen[result] for init, result in ties):
                yield Choice(tuple(chosen), round(cost), rank)

    links = [
        Link(place[a], place[b], partial(followed, dims=dims, shape=shape_of(b)))
        for a, b, dims in offer.links()
        if a in place and b in place
    ]
    links += [Link(a, b, unchanged) for tie in ties for a, b in (tie, tie[::-1])]
    wishes = [(place[v], layout) for v, layouts in offer.wishes().items() for layout in layouts]

    def cost(layouts: Sequence[Layout]) -> float | None:
        return offer.cost(dict(zip(values, layouts, strict=True)))

    return Kind(choices, wishes, links, offer.is_anchor, cost)
