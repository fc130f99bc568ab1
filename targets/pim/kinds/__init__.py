"""Turns a program into each kind of machine's commands, and predicts how long they take."""

from collections.abc import Sequence

from layline.targets.pim.kinds.aim import Aim
from layline.targets.pim.kinds.attacc import AttAcc
from layline.targets.pim.kinds.base import Kind
from layline.targets.pim.kinds.hbm_pim import HbmPim
from layline.targets.pim.machine import AIM, ATTACC, HBM_PIM
from layline.targets.pim.tiling import Kernel, Tiling

__all__ = ["Kind", "kind_of"]

_KINDS: dict[str, type[Kind]] = {ATTACC: AttAcc, AIM: Aim, HBM_PIM: HbmPim}


def kind_of(kernel: Kernel, tilings: Sequence[Tiling], rows: Sequence[int] = ()) -> Kind:
    return _KINDS[tilings[0].machine.kind](kernel, tilings, rows)
