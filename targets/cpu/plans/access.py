"""How a formula's loops move through memory, given its tensors' layouts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import pairwise
from math import prod

from xdsl.ir import SSAValue

from layline.dialects.element_types import dtype_of
from layline.dialects.layout import Factor, Layout
from layline.dialects.tensor_types import shape_of
from layline.targets.cpu.machine import Machine
from layline.transforms.compute.expressions import (
    INDEX,
    Apply,
    Constant,
    Expr,
    Gather,
    Position,
    walk,
)
from layline.transforms.compute.extents import Extent, extents_of
from layline.transforms.compute.formulas import Access, Carried, Formula, Index
from layline.transforms.compute.indexing import Affine


@dataclass(frozen=True)
class Placed:
    """A formula with everything that planning it depends on."""

    formula: Formula
    layouts: Mapping[SSAValue, Layout]
    machine: Machine
    size_of: Callable[[Extent], int]
    """Representative sizes. They may steer a choice, but nothing may rest on them."""

    @cached_property
    def _typical_shape(self) -> Callable[[SSAValue], tuple[int, ...]]:
        """Planning asks for each tensor's many times, and a dynamic size is slow to trace."""
        size_of = self.size_of
        return cache(lambda tensor: tuple(map(size_of, extents_of(tensor))))

    def size(self, loop: int) -> int:
        return prod(map(self.size_of, self.formula.extents[loop]))

    def trips(self, loops: Iterable[int]) -> int:
        return prod(map(self.size, loops))

    def bytes_of(self, tensor: SSAValue) -> int:
        return prod(self._typical_shape(tensor)) * dtype_of(tensor.type).itemsize

    def bandwidth(self, footprint: float) -> float:
        return bandwidth(self.machine, footprint)

    def step(self, index: Index, loop: int) -> int | None:
        """How much the index grows at each trip of `loop`, if that is a constant."""
        if isinstance(index, Expr) and any(isinstance(part, Carried) for part in walk(index)):
            return None
        if loop not in self.formula.loops_of(index):
            return 0
        match index:
            case Position(affine) | (Affine() as affine):
                hidden = any(
                    not isinstance(atom, int) and loop in atom.dividend.loops
                    for atom, _ in affine.terms
                )
                return None if hidden else affine.coefficient(loop)
            case Apply("arith.index_cast", (operand,)) if _is_wide(index) and _is_wide(operand):
                return self.step(operand, loop)
            case Apply("arith.addi" | "arith.subi" as name, (left, right)):
                first, second = self.step(left, loop), self.step(right, loop)
                if first is not None and second is not None:
                    return first + second if name == "arith.addi" else first - second
            case Apply("arith.muli", (Constant(factor), other) | (other, Constant(factor))):
                step = self.step(other, loop)
                return step and step * int(factor)
        return None

    def is_contiguous(self, access: Access, loop: int, lanes: int, stride: int = 1) -> bool:
        """Whether `lanes` trips of `loop`, from any multiple of `lanes`, are `stride` apart."""
        steps = [self.step(index, loop) for index in access.indices]
        if steps.count(0) != len(steps) - 1 or 1 not in steps:
            return False
        dim, layout = steps.index(1), self.layouts[access.tensor]
        digit = layout.digits(dim)[-1]
        if static_stride(layout, shape_of(access.tensor), digit) != stride:
            return False
        index = access.indices[dim]
        return digit.size is None or (
            isinstance(index, Affine)
            and digit.size % lanes == 0
            and (index.constant + layout.margins(dim)[0]) % lanes == 0
            and all(atom == loop or step % lanes == 0 for atom, step in index.terms)
        )

    def even_steps(self, access: Access, loop: int) -> dict[int, int] | None:
        """The step of each dimension that moves with `loop`, if its trips lie evenly apart."""
        steps: dict[int, int] = {}
        for dim, index in enumerate(access.indices):
            if (step := self.step(index, loop)) != 0:
                if step is None or len(self.layouts[access.tensor].digits(dim)) > 1:
                    return None
                steps[dim] = step
        return steps or None

    def stride(self, access: Access, loop: int) -> int | None:
        """How many elements apart the trips of `loop` lie, if that is a constant."""
        layout, total = self.layouts[access.tensor], 0
        for dim, step in (self.even_steps(access, loop) or {}).items():
            if not (unit := static_stride(layout, shape_of(access.tensor), *layout.digits(dim))):
                return None
            total += step * unit
        return total or None

    def distance(self, access: Access, loop: int, trips: int = 1) -> float:
        """Roughly how many elements the access moves in so many trips of `loop`."""
        layout = self.layouts[access.tensor]
        shape = self._typical_shape(access.tensor)
        total = 0
        for dim, index in enumerate(access.indices):
            if (step := self.step(index, loop)) != 0:
                moved = abs(step or 1) * trips
                digit = next(digit for digit in layout.digits(dim) if digit.divisor <= moved)
                total += moved // digit.divisor * (static_stride(layout, shape, digit) or 1)
        return total

    def by_distance(self, access: Access, loops: Iterable[int]) -> list[int]:
        """The loops in the order that walks the access through memory, outermost first."""
        return sorted(loops, key=lambda loop: -(self.distance(access, loop) or float("inf")))

    def merged(self, groups: Iterable[Sequence[int]] | None = None) -> Placed:
        """Joins loops that walk every tensor as one, so that short ones still fill vectors."""
        formula, placed = self.formula, self
        if formula.ordered:
            return self
        if groups is None:
            reorderable = (fold.loops for fold in formula.folds if fold.combiner())
            groups = [formula.loops, *reorderable]
        for loops in groups:
            for outer, inner in self._neighbours(loops):
                placed = replace(placed, formula=placed.formula.merged(outer, inner))
        return placed

    def _neighbours(self, loops: Sequence[int]) -> list[tuple[int, int]]:
        formula = self.formula
        if len(loops) < 2:
            return []
        following: dict[int, set[int | None]] = {loop: set() for loop in loops}
        preceding: dict[int, set[int | None]] = {loop: set() for loop in loops}
        barred = {n for e in formula.expressions if isinstance(e, Position) for n in e.index.loops}
        order: list[int] = []
        for access in formula.accesses:
            layout, shape = self.layouts[access.tensor], shape_of(access.tensor)
            chain: list[int | None] = []
            for factor in layout.factors:
                index = access.indices[factor.dim]
                loop = index.loop if isinstance(index, Affine) else None
                if (
                    loop in following
                    and not isinstance(access, Gather)
                    and factor == Factor(factor.dim)
                    and layout.margins(factor.dim) == (0, 0)
                    and formula.static_extent(loop) in (None, shape[factor.dim])
                ):
                    chain.append(loop)
                    order.append(loop)
                else:
                    chain.append(None)
                    if not isinstance(access, Gather):
                        barred |= formula.loops_of(index)
            for outer, inner in pairwise([None, *chain, None]):
                if outer is not None:
                    following[outer].add(inner)
                if inner is not None:
                    preceding[inner].add(outer)
        pairs: list[tuple[int, int]] = []
        for outer in dict.fromkeys(order):
            (inner, *others) = following[outer]
            if inner is not None and not others and preceding[inner] == {outer}:
                pairs += [(outer, inner)] if barred.isdisjoint((outer, inner)) else []
        return pairs


def _is_wide(expr: Index) -> bool:
    return isinstance(expr, Affine) or expr.type == INDEX or dtype_of(expr.type).itemsize == 8


@lru_cache(maxsize=4096)
def static_stride(layout: Layout, shape: tuple[int, ...], factor: Factor) -> int | None:
    inner = layout.physical_shape(shape)[layout.factors.index(factor) + 1 :]
    return None if any(size < 0 for size in inner) else prod(inner)


def bandwidth(machine: Machine, footprint: float) -> float:
    """Bytes per cycle from the cache that holds this much."""
    if footprint <= machine.l1_bytes:
        return machine.l1_bandwidth
    if footprint <= machine.l2_bytes:
        return machine.l2_bandwidth
    return machine.l3_bandwidth if footprint <= machine.l3_bytes / 2 else machine.memory_bandwidth
