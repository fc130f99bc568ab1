"""The `nn` dialect: softmax, norms, attention and scans, and groups of ops that run as one."""

from xdsl.ir import Dialect

from layline.dialects.nn.attention import AttentionLoops, AttentionOp
from layline.dialects.nn.regions import FusedOp, YieldOp
from layline.dialects.nn.rows import LayerNormOp, NormOp, RmsNormOp, RowOp, ScanOp, SoftmaxOp

__all__ = [
    "NN",
    "AttentionLoops",
    "AttentionOp",
    "FusedOp",
    "LayerNormOp",
    "NormOp",
    "RmsNormOp",
    "RowOp",
    "ScanOp",
    "SoftmaxOp",
    "YieldOp",
]

NN = Dialect("nn", [AttentionOp, FusedOp, LayerNormOp, RmsNormOp, ScanOp, SoftmaxOp, YieldOp])
