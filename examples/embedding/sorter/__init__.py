"""A made-up accelerator that sorts. xDSL's tools and Layline's find its dialect through this."""

from xdsl.ir import Dialect
from xdsl.universe import Universe


def _dialect() -> Dialect:
    from sorter.dialect import Sorter

    return Sorter


UNIVERSE = Universe(all_dialects={"sorter": _dialect})
