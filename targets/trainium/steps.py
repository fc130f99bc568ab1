"""The scalar functions that instructions apply.

A step is the name of an arith or math op without its dialect, then a comparison's predicate, then
`reversed` if the running value is its second operand: `mulf`, `cmpf.olt`, `subf.reversed`.
"""

from collections.abc import Callable, Sequence
from functools import cache
from math import inf
from typing import Any

import numpy as np
from xdsl.dialects.arith import CMPF_COMPARISON_OPERATIONS, CMPI_COMPARISON_OPERATIONS

from layline.transforms.evaluator.scalars import SCALAR_OPS, scalar_function

_COMPOSITES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "square": lambda x: x * x,
}

ACTIVATIONS = frozenset(
    (
        *("absf", "acos", "acosh", "asin", "asinh", "atan", "atanh", "cbrt", "ceil", "cos", "cosh"),
        *("erf", "erfc", "exp", "exp2", "expm1", "floor", "log", "log10", "log1p", "log2", "negf"),
        *("relu", "round", "roundeven", "rsqrt", "sigmoid", "sin", "sinh", "sqrt", "square", "tan"),
        *("tanh", "trunc"),
    )
)
"""What the scalar engine looks up in its tables."""

_OTHER_UNARY = frozenset(
    (
        *("absi", "bitcast", "convertf", "ctlz", "ctpop", "cttz", "extf", "extsi", "extui"),
        *("fptosi", "fptoui", "index_cast", "index_castui", "isfinite", "isinf", "isnan"),
        *("isnormal", "reciprocal", "sitofp", "truncf", "trunci", "uitofp"),
    )
)
_TERNARY = frozenset(("clampf", "fma", "select"))
_TWO_RESULTS = frozenset(("addui_extended", "mulsi_extended", "mului_extended", "sincos"))
_PREDICATES = {"cmpf": CMPF_COMPARISON_OPERATIONS, "cmpi": CMPI_COMPARISON_OPERATIONS}
_OP_NAMES = {name.split(".")[1]: name for name in SCALAR_OPS}

REDUCERS: dict[str, np.ufunc] = {
    "addf": np.add,
    "addi": np.add,
    "andi": np.bitwise_and,
    "maximumf": np.maximum,
    "maxnumf": np.fmax,
    "maxsi": np.maximum,
    "minimumf": np.minimum,
    "minnumf": np.fmin,
    "minsi": np.minimum,
    "mulf": np.multiply,
    "muli": np.multiply,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
}
"""The steps that are associative and commutative, so can reduce or scan."""


def identity_of(reducer: str, dtype: np.dtype) -> int | float | None:
    """What a reduction starts from. None if the step cannot reduce this type."""
    if dtype.kind == "b":
        return {"andi": 1, "ori": 0, "xori": 0}.get(reducer)
    if reducer in ("maxsi", "minsi"):
        return np.iinfo(dtype).min if reducer == "maxsi" else np.iinfo(dtype).max
    starts = {"add": 0, "and": -1, "max": -inf, "min": inf, "mul": 1, "ori": 0, "xor": 0}
    return starts[reducer[:3]] if reducer in REDUCERS else None


@cache
def arity_of(step: str) -> int | None:
    """How many values a step takes, the running one included. None if there is no such step."""
    name, *options = step.removesuffix(".reversed").split(".")
    if name in _TWO_RESULTS or (name not in _OP_NAMES and name not in _COMPOSITES):
        return None
    if options not in ([[each] for each in _PREDICATES[name]] if name in _PREDICATES else [[]]):
        return None
    return 1 if name in ACTIVATIONS or name in _OTHER_UNARY else 3 if name in _TERNARY else 2


@cache
def function_of(step: str) -> Callable[[Sequence[np.ndarray], np.dtype], Any]:
    """Takes the values, the running one first, and the type that a cast would give."""
    name, _, predicate = step.removesuffix(".reversed").partition(".")
    if name in _COMPOSITES:
        return lambda values, _: _COMPOSITES[name](values[0])
    function, order = scalar_function(_OP_NAMES[name]), -1 if step.endswith(".reversed") else 1
    assert function is not None
    return lambda values, dtype: function(*values[::order], dtype=dtype, predicate=predicate)
