"""What a target tells layout assignment: each op's candidate layouts, and what they cost."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from xdsl.ir import Operation, SSAValue

from layline.dialects.layout import Layout
from layline.transforms.arguments.typical_sizes import TypicalSizes

Domains = Mapping[SSAValue, Sequence[Layout]]
"""The layouts under consideration for each tensor, row-major first."""


class Candidate(NamedTuple):
    """One way to run an op."""

    layouts: Mapping[SSAValue, Layout]
    """For each tensor in the domains. A constant may be given any layout, at no cost."""
    cost: float
    rank: int = 0
    """The target's rule of thumb, lowest first. Only the `rule` strategy reads it."""


class Offer(ABC):
    """A target's ways to run one op. It also serves every op that is equal to that one."""

    is_anchor = False
    """Whether the `rule` strategy starts from this op's preference."""

    def wishes(self) -> Domains:
        """Layouts that suit the op. They join its tensors' domains and spread from there."""
        return {}

    def links(self) -> Iterable[tuple[SSAValue, SSAValue, Sequence[int | None]]]:
        """`(a, b, dims)`: a layout of `a` suggests one of `b`, whose `dims[d]` is `a`'s `d`."""
        return ()

    @abstractmethod
    def candidates(self, domains: Domains) -> Iterable[Candidate]:
        """Must include one in which every tensor in the domains is row-major, if the op can run
        that way. The domains hold the op's tensors other than constants."""

    def cost(self, layouts: Mapping[SSAValue, Layout]) -> float | None:
        """That of a candidate with a constant in another op's layout, so that they share it."""
        return None


class LayoutCosts(ABC):
    """Costs are in any one unit, and are rounded to whole numbers."""

    @abstractmethod
    def offer(self, op: Operation, sizes: TypicalSizes) -> Offer | None:
        """None keeps the op's tensors row-major. Views, pins and returns are never asked about."""

    @abstractmethod
    def conversion(
        self, shape: tuple[int, ...], dtype: np.dtype, source: Layout, result: Layout
    ) -> float | None:
        """The cost of a `layout.convert` between two different layouts, or None if impossible."""

    def supports(self, layout: Layout) -> bool:
        return True
