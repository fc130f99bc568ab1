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
