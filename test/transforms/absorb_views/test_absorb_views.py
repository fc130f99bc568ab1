"""Shapes, views and merged loops against the reference, on random programs and on models."""

from collections import Counter

import numpy as np
import pytest
from fuzzing.programs import generate
from support import MODELS, apply_passes, assert_close, evaluate, load_case
from xdsl.ir import BlockArgument

from layline.dialects.tensor_types import shape_of

ABSORB = "layline-generalize,layline-absorb-views"
LOWERED = {"tensor.concat", "tensor.extract_slice", "tensor.reshape", "tensor.from_elements"}
RESHAPES = {"tensor.collapse_shape", "tensor.expand_shape"}


def census(module):
    return Counter(op.name for op in module.walk())


@pytest.mark.parametrize("seed", range(40))
def test_no_views_remain_in_random_programs(seed):
    module = apply_passes(generate(seed, "views").text, f"{ABSORB},layline-merge-dims")
    assert LOWERED.isdisjoint(census(module))
    dims = [op for op in module.walk() if op.name == "tensor.dim"]
    assert all(isinstance(op.source, BlockArgument) for op in dims)


@pytest.mark.parametrize(
    ("model", "case"),
    [
        ("bert_dynamic", "bert_dynamic.1"),
        ("llama_block_sdpa", "llama_block_sdpa"),
        ("jax_attention", "jax_attention"),
    ],
)
def test_transformers_keep_no_reshape_between_ops(model, case):
    module = apply_passes(MODELS / f"{model}.mlir", ABSORB)
    inputs, expected = load_case(case)
    assert_close(evaluate(module, inputs), expected)
    assert all(isinstance(op.src, BlockArgument) for op in module.walk() if op.name in RESHAPES)
    generics = [op for op in module.walk() if op.name == "linalg.generic"]
    assert not [op for op in generics if 1 in shape_of(op.results[0])]
    assert census(apply_passes(module, "layline-absorb-views")) == census(module)


def test_scalars_and_irregular_pads_become_generics():
    text = """
    func.func @main(%x: tensor<5xf32>, %a: f32, %b: f32) -> (tensor<2x2xf32>, tensor<6xf32>) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %listed = tensor.from_elements %a, %b, %b, %a : tensor<2x2xf32>
      %changed = tensor.insert %a into %listed[%c0, %c1] : tensor<2x2xf32>
      %padded = tensor.pad %x low[-1] high[2] {
      ^bb0(%i: index):
        %n = arith.index_cast %i : index to i32
        %f = arith.sitofp %n : i32 to f32
        tensor.yield %f : f32
      } : tensor<5xf32> to tensor<6xf32>
      return %changed, %padded : tensor<2x2xf32>, tensor<6xf32>
    }"""
    module = apply_passes(text, "layline-absorb-views")
    assert {"tensor.from_elements", "tensor.insert", "tensor.pad"}.isdisjoint(census(module))
    x = np.array([10, 11, 12, 13, 14], np.float32)
    changed, padded = evaluate(module, [x, np.float32(1), np.float32(2)])
    assert changed.tolist() == [[1, 1], [2, 1]]
    assert padded.tolist() == [11, 12, 13, 14, 4, 5]
