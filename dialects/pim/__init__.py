"""The `pim` dialect: processing in memory, at three levels.

| Level                      | Ops                                                  |
|----------------------------|------------------------------------------------------|
| The system                 | `pim.launch`, on tensors spread by their layouts     |
| The cores of one channel   | `pim.group`: `pim.write`, `pim.read`, `pim.softmax`  |
| Each core, with its banks  | `pim.clear`, `pim.mac`, `pim.apply`, `pim.store`     |
"""

from xdsl.ir import Dialect

from layline.dialects.pim import steps
from layline.dialects.pim.ops import (
    BANK,
    CHANNEL,
    MACHINE,
    SPACE,
    GroupOp,
    LaunchOp,
    StepOp,
    YieldOp,
    step_ops,
)

__all__ = [
    "BANK",
    "CHANNEL",
    "MACHINE",
    "SPACE",
    "STEP_OPS",
    "GroupOp",
    "LaunchOp",
    "Pim",
    "StepOp",
    "step_ops",
]

STEP_OPS = step_ops(
    "pim",
    write=steps.Write,
    read=steps.Read,
    softmax=steps.Softmax,
    clear=steps.Clear,
    mac=steps.Mac,
    apply=steps.Apply,
    store=steps.Store,
)

Pim = Dialect("pim", [LaunchOp, YieldOp, GroupOp, *STEP_OPS])
