"""Compiles classifier.mlir once with constant weights, and checks it at several batch sizes."""

from pathlib import Path

import numpy as np

import layline

rng = np.random.default_rng(0)
w1, b1, w2 = (rng.standard_normal(s, np.float32) / 16 for s in ((256, 512), (512,), (512, 10)))

model = layline.compile(
    Path(__file__).with_suffix(".mlir"),
    weights={"arg1": w1, "arg2": b1, "arg3": w2},
    shapes={"arg0": (32, 256)},
)

for rows in (1, 32, 77):
    x = rng.standard_normal((rows, 256), np.float32)
    scores = np.exp(np.maximum(x @ w1 + b1, 0) @ w2)
    expected = scores / scores.sum(axis=1, keepdims=True)
    error = np.abs(model(x) - expected).max()
    print(f"batch {rows}: within {error:.1e} of NumPy")
    assert error < 1e-4
