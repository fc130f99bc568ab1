"""Ops by which the host overwrites part of a tensor in the banks, such as a cache's next token."""

from math import prod
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from layline.dialects.layout import Layout
from layline.dialects.pim import BANK, CHANNEL
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.targets.pim.machine import LANES
from layline.targets.pim.tiling import Footprint, ceil_div
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.compute.formulas import Formula
from layline.transforms.compute.inlining import COMPUTE_OPS, formulas_of
from layline.transforms.compute.kernels import updated_operand
from layline.transforms.compute.scatters import scatter_formula


class Update(NamedTuple):
    old: SSAValue
    formula: Formula

    def box(self, sizes: TypicalSizes) -> list[int]:
        """How many indices of each dimension it writes, at most."""
        formula = self.formula
        return [
            min(size, prod(sizes(n) for loop in formula.loops_of(i) for n in formula.extents[loop]))
            for i, size in zip(formula.stores[0].indices, sizes.shape(self.old), strict=True)
        ]

    def footprint(self, layout: Layout, sizes: TypicalSizes) -> Footprint:
        """The bursts that it touches, if its indices are neighbours."""
        box, counts, stride = self.box(sizes), {CHANNEL: 1, BANK: 1, "": 1}, 1
        digits = zip(layout.factors, layout.physical_shape(shape_of(self.old)), strict=True)
        for factor, size in reversed(list(digits)):
            count = min(size, ceil_div(box[factor.dim], factor.divisor))
            if not factor.place:
                count, stride = min(count, ceil_div(count * stride, LANES)), stride * size
            counts[factor.place] *= count
        return Footprint(*counts.values())


def update_of(op: Operation) -> Update | None:
    """None unless `op` keeps the rest of a static tensor, and does not otherwise use it."""
    if not isinstance(op, COMPUTE_OPS) or len(op.results) != 1:
        return None
    old = updated_operand(op)
    if old is None or not is_tensor(old) or min(shape_of(old), default=0) <= 0:
        return None
    if sum(operand is old for inner in op.walk() for operand in inner.operands) != 1:
        return None
    return Update(old, scatter_formula(op) or formulas_of(op)[-1])
