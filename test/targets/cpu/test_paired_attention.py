"""Attention on bf16 operands, which runs on dot products where the machine has them."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_close

import layline

ATTENTION = """
func.func @main(%q: tensor<?x2x64xbf16>, %k: tensor<?x2x64xbf16>, %v: tensor<?x2x48xbf16>,
                %bias: tensor<?xf32>) -> tensor<?x2x48xf32> {
  %y = nn.attention %q, %k, %v extras(%bias : tensor<?xf32>) maps [
      affine_map<(h, i, j, d, e) -> (i, h, d)>, affine_map<(h, i, j, d, e) -> (j, h, d)>,
      affine_map<(h, i, j, d, e) -> (j, h, e)>, affine_map<(h, i, j, d, e) -> (j)>,
      affine_map<(h, i, j, d, e) -> (i, h, e)>] zero_masked {
  ^bb0(%score: f32, %extra: f32):
    %masked = arith.addf %score, %extra : f32
    nn.yield %masked : f32
  } : tensor<?x2x64xbf16>, tensor<?x2x64xbf16>, tensor<?x2x48xbf16> -> tensor<?x2x48xf32>
  return %y : tensor<?x2x48xf32>
}
"""


@pytest.fixture(scope="module")
def models():
    return [layline.compile(ATTENTION, target=target) for target in ("cpu", "reference")]


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (17, 3), (50, 128), (97, 259), (20, 0)])
@pytest.mark.parametrize("hidden", [0, 0.5, 1])
def test_against_the_reference(models, queries, keys, hidden):
    rng = np.random.default_rng(0)
    shapes = (queries, 2, 64), (keys, 2, 64), (keys, 2, 48)
    operands = [rng.normal(0, 0.5, shape).astype(ml_dtypes.bfloat16) for shape in shapes]
    bias = np.where(rng.random(keys) < hidden, -np.inf, 0).astype(np.float32)
    assert_close(*(model(*operands, bias) for model in models), 5e-3)
