"""Faults that random programs found, each cut down to a few ops."""

import numpy as np
import pytest
from support import assert_close, evaluate

import layline


def check(text, shapes, target="cpu", **options):
    """On f32 arguments of these shapes."""
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    results = layline.compile(text, target=target, **options)(*inputs)
    assert_close(results, evaluate(text, inputs))


@pytest.mark.parametrize(("length", "taps"), [("4", "?"), ("?", "3"), ("?", "?")])
def test_a_window_at_one_position_need_not_span_its_tensor(length, taps):
    x, w, y = (f"tensor<{size}xf32>" for size in (length, taps, 1))
    text = f"""func.func @main(%x: {x}, %w: {w}, %y: {y}) -> {y} {{
      %r = linalg.conv_1d ins(%x, %w : {x}, {w}) outs(%y : {y}) -> {y}
      return %r : {y}
    }}"""
    check(text, [4, 3, 1])


def test_an_element_of_a_specialised_argument():
    text = """func.func @main(%x: tensor<?xf32>) -> f32 {
      %c2 = arith.constant 2 : index
      %r = tensor.extract %x[%c2] : tensor<?xf32>
      return %r : f32
    }"""
    check(text, [4], "trainium")


def test_an_empty_constant_on_the_host_of_a_pim_machine():
    text = """func.func @main(%y: tensor<f32>) -> tensor<f32> {
      %x = arith.constant dense<> : tensor<0xf32>
      %r = linalg.dot ins(%x, %x : tensor<0xf32>, tensor<0xf32>)
        outs(%y : tensor<f32>) -> tensor<f32>
      return %r : tensor<f32>
    }"""
    check(text, [()], "pim")


@pytest.mark.parametrize("target", ["reference", "cpu", "trainium"])
def test_any_byte_but_zero_is_true(target):
    text = """func.func @main(%x: tensor<3xi1>) -> tensor<3xi32> {
      %r = arith.extui %x : tensor<3xi1> to tensor<3xi32>
      return %r : tensor<3xi32>
    }"""
    assert layline.compile(text, target=target)(np.uint8([0, 2, 255]).view(bool)).tolist() == [
        0,
        1,
        1,
    ]


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize("stride", ["0", "%stride"])
def test_a_stride_of_zero_is_refused_unless_there_is_one_element(target, stride):
    text = f"""func.func @main(%x: tensor<3xf32>, %n: index, %stride: index) -> tensor<?xf32> {{
      %r = tensor.extract_slice %x[1] [%n] [{stride}] : tensor<3xf32> to tensor<?xf32>
      return %r : tensor<?xf32>
    }}"""
    model, x = layline.compile(text, target=target), np.float32([4, 5, 6])
    assert model(x, 1, 0).tolist() == [5]
    with pytest.raises(layline.LaylineError, match="stride"):
        model(x, 2, 0)


def test_trainium_finds_a_size_that_a_cast_hides():
    text = """func.func @main(%x: tensor<4xf32>) -> tensor<?xf32> {
      %y = tensor.cast %x : tensor<4xf32> to tensor<?xf32>
      %r = nn.softmax %y axes [0] : tensor<?xf32> -> tensor<?xf32>
      return %r : tensor<?xf32>
    }"""
    check(text, [4], "trainium")


def test_each_term_of_a_sliding_window_over_their_sum():
    x, sums, y = "tensor<12x16xf32>", "tensor<10x16xf32>", "tensor<10x3x16xf32>"
    window, row, each = (f"affine_map<(p, k, c) -> ({n}, c)>" for n in ("p + k", "p", "p, k"))
    text = f"""func.func @main(%x: {x}, %y: {y}) -> {y} {{
      %start = arith.constant dense<1.0> : {sums}
      %r = nn.fused -> {y} {{
        %sums = linalg.generic {{indexing_maps = [{window}, {each}, {row}],
          iterator_types = ["parallel", "reduction", "parallel"]}}
          ins(%x, %y : {x}, {y}) outs(%start : {sums}) {{
        ^bb0(%a: f32, %unused: f32, %total: f32):
          %term = math.exp %a : f32
          %more = arith.addf %total, %term : f32
          linalg.yield %more : f32
        }} -> {sums}
        %shares = linalg.generic {{indexing_maps = [{window}, {row}, {each}],
          iterator_types = ["parallel", "parallel", "parallel"]}}
          ins(%x, %sums : {x}, {sums}) outs(%y : {y}) {{
        ^bb0(%a: f32, %total: f32, %unused: f32):
          %term = math.exp %a : f32
          %share = arith.divf %term, %total : f32
          linalg.yield %share : f32
        }} -> {y}
        nn.yield %shares : {y}
      }}
      return %r : {y}
    }}"""
    check(text, [(12, 16), (10, 3, 16)])
