"""What a pattern for a row op reports."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from layline.dialects import nn
from layline.transforms.compute.expressions import Expr
from layline.transforms.recognize.terms import Axes, Part


class RowMatch(NamedTuple):
    """The matched expression is `op(input) * factors + summands`, with rows along `axes`."""

    make: Callable[[SSAValue, Sequence[int]], nn.RowOp]
    input: Expr
    axes: Axes
    factors: Sequence[Part] = ()
    summands: Sequence[Part] = ()
