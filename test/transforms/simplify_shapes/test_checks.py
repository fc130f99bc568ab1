"""After the pass, a wrong size stops at an assertion that names the op, and right sizes run."""

import numpy as np
import pytest
from support import MODELS, apply_passes, assert_same_results, evaluate, load_case

from layline import LaylineError

PASS = "layline-simplify-shapes"
WINDOW = """linalg.generic {indexing_maps = [affine_map<(i, k) -> (2 * i + k)>,
    affine_map<(i, k) -> (k)>, affine_map<(i, k) -> (i)>],
    iterator_types = ["parallel", "reduction"]} ins(%a, %w : !v, tensor<3xf32>) outs(%b : !v) {
  ^bb0(%x: f32, %y: f32, %out: f32):
    linalg.yield %x : f32
  } -> !v"""
ADD = """linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>],
    iterator_types = ["parallel"]} ins(%a : !v) outs(%b : !v) {
  ^bb0(%x: f32, %out: f32):
    %sum = arith.addf %x, %out : f32
    linalg.yield %sum : f32
  } -> !v"""
PAD = """tensor.pad %a low[%less] high[0] {
  ^bb0(%i: index):
    tensor.yield %zero : f32
  } : !v to !v"""

# The op, its result's type, the lengths of %a and %b that are valid, and lengths that are not.
CASES = [
    (ADD, "!v", (3, 3), (3, 4)),
    (WINDOW, "!v", (7, 3), (6, 3)),
    (WINDOW, "!v", (0, 0), (0, 1)),
    (PAD, "!v", (3, 2), (3, 1)),
    ("tensor.splat %zero[%less] : !v", "!v", (1, 2), (1, 1)),
    ("tensor.cast %a : !v to tensor<4xf32>", "tensor<4xf32>", (4, 1), (5, 1)),
    ("tensor.extract %a[%m] : !v", "f32", (4, 3), (4, 4)),
    ("tensor.extract %a[%less] : !v", "f32", (4, 2), (4, 1)),
    ("tensor.insert %zero into %a[%m] : !v", "!v", (4, 3), (4, 4)),
    ("tensor.extract_slice %a[1] [%m] [2] : !v to !v", "!v", (6, 3), (5, 3)),
    ("tensor.extract_slice %a[%m] [3] [-1] : !v to tensor<3xf32>", "tensor<3xf32>", (4, 2), (4, 1)),
    ("tensor.insert_slice %b into %a[2] [%m] [1] : !v into !v", "!v", (5, 3), (4, 3)),
    ("tensor.insert_slice %b into %a[0] [%less] [1] : !v into !v", "!v", None, (4, 3)),
    ("tensor.expand_shape %a [[0, 1]] output_shape [%m, 2] : !v into !p", "!p", (6, 3), (7, 3)),
    ("tensor.reshape %a(%shape) : (!v, tensor<2xindex>) -> !p", "!p", (0, 0), (6, 2)),
    ("tensor.concat dim(0) %a, %b : (!v, !v) -> tensor<5xf32>", "tensor<5xf32>", (2, 3), (2, 2)),
]


def program(op, result):
    return f"""!v = tensor<?xf32>
!p = tensor<?x2xf32>
func.func @main(%a: !v, %b: !v) -> {result} {{
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %zero = arith.constant 0.0 : f32
  %w = arith.constant dense<1.0> : tensor<3xf32>
  %m = tensor.dim %b, %c0 : !v
  %less = arith.subi %m, %c2 : index
  %shape = tensor.from_elements %m, %c2 : tensor<2xindex>
  %r = {op}
  return %r : {result}
}}"""


def vectors(lengths):
    return [np.arange(n, dtype=np.float32) for n in lengths]


@pytest.mark.parametrize(("op", "result", "valid", "invalid"), CASES)
def test_wrong_sizes_stop_at_the_op(op, result, valid, invalid):
    text = program(op, result)
    if valid:
        assert_same_results(text, f"{PASS},layline-absorb-views", vectors(valid))
    with pytest.raises(LaylineError, match=f"wrong shape for {op.split()[0]}") as caught:
        evaluate(apply_passes(text, PASS), vectors(invalid))
    assert caught.value.location.line == 11


def test_a_bad_cast_is_a_located_error():
    module = apply_passes(MODELS / "bad_cast.mlir", f"layline-generalize,{PASS}")
    with pytest.raises(LaylineError, match=r"arg0.shape\[1\] == 1") as caught:
        evaluate(module, [np.ones((2, 3, 6), np.float32)])
    assert "tensor.cast" in caught.value.location.source_line


def test_an_empty_batch_divides_by_nothing():
    module = apply_passes(MODELS / "bert_dynamic.mlir", f"layline-generalize,{PASS}")
    assert not [op for op in module.walk() if op.name in ("arith.divsi", "tensor.reshape")]
    inputs, expected = load_case("bert_dynamic.0")
    results = evaluate(module, [array[:0] for array in inputs])
    assert [array.shape for array in results] == [array[:0].shape for array in expected]
