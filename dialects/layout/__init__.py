"""The `layout` dialect: one algebra for the order, tiling, padding and placement of tensors."""

from xdsl.ir import Dialect

from layline.dialects.layout.algebra import REPLICA, Factor, Layout
from layline.dialects.layout.encoding import LayoutAttr, describe, layout_of, with_layout
from layline.dialects.layout.ops import ConvertOp, PinOp, verify_encoding
from layline.dialects.layout.padding import pad_is_view, with_halo

__all__ = [
    "REPLICA",
    "ConvertOp",
    "Factor",
    "Layout",
    "LayoutAttr",
    "LayoutDialect",
    "PinOp",
    "describe",
    "layout_of",
    "pad_is_view",
    "verify_encoding",
    "with_halo",
    "with_layout",
]

LayoutDialect = Dialect("layout", [ConvertOp, PinOp], [LayoutAttr])
