"""A lowering for each ATen op that is imported directly. PyTorch decomposes the others."""

from layline.parser.pytorch.aten import (
    attention,
    bags,
    complex_numbers,
    experts,
    fourier,
    indexing,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    sorting,
    strides,
    views,
    windows,
)
from layline.parser.pytorch.aten.table import COMPLEX_LOWERINGS, LOWERINGS

__all__ = [
    "COMPLEX_LOWERINGS",
    "LOWERINGS",
    "attention",
    "bags",
    "complex_numbers",
    "experts",
    "fourier",
    "indexing",
    "norms",
    "pointwise",
    "products",
    "recurrent",
    "reductions",
    "sorting",
    "strides",
    "views",
    "windows",
]
