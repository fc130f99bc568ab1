"""The command-level dialects. An op is a run of one command, with the step that it carries out."""

from xdsl.ir import Dialect

from layline.dialects.pim import STEP_OPS, step_ops
from layline.dialects.pim.steps import Apply, Clear, Control, Mac, Read, Softmax, Store, Write

_ATTACC = step_ops(
    "attacc", wr_gb=Write, mv_gb=Write, mac_ab=Mac, mv_sb=Read, sfm=Softmax, barrier=Control
)
_AIM = step_ops("aim", wr_gb=Write, wr_bias=Clear, mac_abk=Mac, rd_mac=Read, host_softmax=Softmax)
_HBM_PIM = step_ops(
    "hbm_pim",
    all_bank_mode=Control,
    single_bank_mode=Control,
    load_program=Control,
    broadcast=Write,
    write_each=Write,
    zero=Clear,
    mac=Mac,
    read_each=Read,
    execute=Apply,
    store=Store,
    host_softmax=Softmax,
)

AttAcc = Dialect("attacc", list(_ATTACC))
Aim = Dialect("aim", list(_AIM))
HbmPim = Dialect("hbm_pim", list(_HBM_PIM))

OPS = {op.name: op for op in (*STEP_OPS, *_ATTACC, *_AIM, *_HBM_PIM)}
