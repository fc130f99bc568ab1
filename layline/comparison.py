"""Compares results with expected ones, at a stated tolerance for each number format."""

from dataclasses import dataclass

import numpy as np

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}
"""The largest error allowed, as a share of the largest finite expected magnitude."""


@dataclass(frozen=True)
class Comparison:
    error: float
    """The largest error among finite values, as a share of the largest expected magnitude."""
    tolerance: float
    mismatch: str | None = None


def compare(actual: np.ndarray, expected: np.ndarray, tolerance: float | None = None) -> Comparison:
    """Integers must be equal. So must NaNs and infinities, in place and sign."""
    is_float = actual.dtype.name in TOLERANCES
    if tolerance is None or not is_float:
        tolerance = TOLERANCES.get(actual.dtype.name, 0.0)
    if actual.shape != expected.shape:
        return Comparison(0.0, tolerance, f"has shape {actual.shape}, expected {expected.shape}")
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(wanted)
    scale = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0)) or 1.0
    with np.errstate(all="ignore"):
        errors = np.where(finite, np.abs(got - wanted) / scale, 0)
    same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    wrong = np.where(finite, errors > tolerance, ~same) if is_float else actual != expected
    error = float(errors.max(initial=0))
    if not wrong.any():
        return Comparison(error, tolerance)
    worst = np.unravel_index(np.where(wrong, errors + 1, 0).argmax(), actual.shape)
    return Comparison(
        error,
        tolerance,
        f"differs at {np.count_nonzero(wrong)} of {actual.size} positions: at "
        f"{[int(i) for i in worst]} it is {actual[worst]!s}, expected {expected[worst]!s} "
        f"(error {error:.2g} of the largest value, tolerance {tolerance:g})",
    )
