"""Interleaves the code of independent iterations, so that one runs while another waits."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from layline.targets.trainium.program import Item, Loop, Rotation


def _units(body: Sequence[Item]) -> list[list[Item]]:
    """Lanes share the banks in which transposes land, so each stays with the copy after it."""
    units: list[list[Item]] = [[]]
    for item in body:
        units[-1].append(item)
        if not isinstance(item, Rotation) and getattr(item, "opcode", "") != "transpose":
            units.append([])
    return units


def interleaved(lanes: Sequence[Sequence[Item]]) -> Iterator[Item]:
    """Where every lane has the same loop, they share one, and are interleaved inside it too."""
    for units in zip_longest(*map(_units, lanes), fillvalue=()):
        loops = [item for unit in units for item in unit[-1:] if isinstance(item, Loop)]
        if len(loops) == len(lanes) and all(each.counter is loops[0].counter for each in loops):
            yield from (item for unit in units for item in unit[:-1])
            joined = loops[0].twin()
            joined.body += interleaved([each.body for each in loops])
            yield joined
        else:
            yield from (item for unit in units for item in unit)
