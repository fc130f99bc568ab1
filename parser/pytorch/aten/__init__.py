"""A lowering for each ATen op that is imported directly. PyTorch decomposes the others."""

from layline.parser.pytorch.aten import (
    attention,
    bags,
    indexing,
    norms,
    pointwise,
    products,
    reductions,
    views,
    windows,
)
from layline.parser.pytorch.aten.table import LOWERINGS

__all__ = [
    "LOWERINGS",
    "attention",
    "bags",
    "indexing",
    "norms",
    "pointwise",
    "products",
    "reductions",
    "views",
    "windows",
]
