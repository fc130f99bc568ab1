"""The command-level dialects. An op is a run of one command, with the step that it carries out."""

from xdsl.ir import Dialect

from layline.dialects.pim import STEP_OPS, step_ops
from layline.dialects.pim.steps import Apply, Clear, Mac, Read, Softmax, Store, Write

_ATTACC = step_ops(
    "attacc",
    wr_gb=Write,
    mv_gb=Write,
    mac_ab=Mac,
    mv_sb=Read,
    sfm=Softmax,
    barrier="Holds back later commands until earlier ones are issued.",
)
_AIM = step_ops("aim", wr_gb=Write, wr_bias=Clear, mac_abk=Mac, rd_mac=Read, host_softmax=Softmax)
_HBM_PIM = step_ops(
    "hbm_pim",
    all_bank_mode="Makes each column command reach every core.",
    single_bank_mode="Makes each column command reach one bank, or its core's registers.",
    load_program="Broadcasts the instructions that column commands then step through.",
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
