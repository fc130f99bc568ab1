"""Every target keeps the weights that it was given, whatever becomes of the user's arrays."""

import gc
from importlib.metadata import entry_points

import numpy as np
import pytest
from pim_support import einsum, normal
from support import assert_close

import layline
from layline import arguments


@pytest.mark.parametrize("target", sorted(entry_points(group="layline.targets").names))
def test_large_weights_are_a_snapshot(target, monkeypatch):
    monkeypatch.setattr(arguments, "KEPT_WEIGHT_BYTES", 0)
    weight, x = normal((32, 64), (64,))
    zeros, expected = np.zeros(32, np.float32), weight.astype(np.float32) @ x
    model = layline.compile(einsum("nk,k->n", n=32, k=64), target=target, weights={0: weight})
    weight[...] = 0
    assert_close(model(x, zeros), expected, 5e-3)
    del weight
    gc.collect()
    assert_close(model(x, zeros), expected, 5e-3)
