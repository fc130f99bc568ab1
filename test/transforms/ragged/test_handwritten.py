"""Maps that the kernel language never writes, natively and on the reference."""

import numpy as np
import pytest
from support import assert_close, evaluate

import layline
from layline import LaylineError
from layline.reading import to_text

ROWS = "tensor<?x4xf32>"


def program(body, lengths="?"):
    """`body` turns the slice %x, of %n rows from %start, into stores."""
    return f"""
func.func @main(%len: tensor<{lengths}xi32>, %all: {ROWS}, %w: tensor<4x4xf32>) -> {ROWS} {{
  %c0 = arith.constant 0 : index
  %batch = tensor.dim %len, %c0 : tensor<{lengths}xi32>
  %rows, %tokens = ragged.offsets %len : tensor<{lengths}xi32> -> tensor<?xi64>
  %y = ragged.map %batch sizes(%tokens) -> {ROWS} {{
  ^bb0(%b: index):
    %start = ragged.lookup %rows[%b] : tensor<?xi64>
    %n = ragged.lookup %len[%b] : tensor<{lengths}xi32>
    %x = ragged.slice %all[%start] sizes(%n) : {ROWS} to {ROWS}
    {body}
  }}
  return %y : {ROWS}
}}"""


STORE = f"\nragged.store %r into 0[%start] : {ROWS}"
BODIES = {
    "copy": f"ragged.store %x into 0[%start] : {ROWS}",
    "shared weights": f"""
      %p = nn.softmax %x axes [0] : {ROWS} -> {ROWS}
      %r = linalg.matmul ins(%p, %w : {ROWS}, tensor<4x4xf32>) outs(%x : {ROWS}) -> {ROWS}
      {STORE}""",
    "reshapes": f"""
      %flat = tensor.collapse_shape %x [[0, 1]] : {ROWS} into tensor<?xf32>
      %p = nn.softmax %flat axes [0] : tensor<?xf32> -> tensor<?xf32>
      %r = tensor.expand_shape %p [[0, 1]] output_shape [%n, 4] : tensor<?xf32> into {ROWS}
      {STORE}""",
    "update": f"""
      %left = tensor.extract_slice %x[0, 0] [%n, 2] [1, 1] : {ROWS} to tensor<?x2xf32>
      %e = math.exp %left : tensor<?x2xf32>
      %r = tensor.insert_slice %e into %x[0, 1] [%n, 2] [1, 1] : tensor<?x2xf32> into {ROWS}
      {STORE}""",
    "two stores": f"""
      %c2 = arith.constant 2 : index
      %half = arith.divui %n, %c2 : index
      %rest = arith.subi %n, %half : index
      %top = ragged.slice %all[%start] sizes(%half) : {ROWS} to {ROWS}
      %end = ragged.slice %all[%start] sizes(%rest) room(%n) corner(%half) : {ROWS} to {ROWS}
      %p = nn.softmax %top axes [0] : {ROWS} -> {ROWS}
      ragged.store %end into 0[%start] : {ROWS}
      ragged.store %p into 0[%start] room(%n) corner(%rest) : {ROWS}""",
}

RNG = np.random.default_rng(0)
LENGTHS = np.array([5, 0, 33, 1], np.int32)
INPUTS = [LENGTHS, *(RNG.standard_normal((n, 4), np.float32) for n in (LENGTHS.sum(), 4))]


@pytest.mark.parametrize("name", BODIES)
def test_native_code_matches_the_reference(name):
    text = program(BODIES[name], "4" if name == "shared weights" else "?")
    (expected,) = evaluate(text, INPUTS)
    assert np.isfinite(expected).all()
    model = layline.compile(text, threads=3, weights={2: INPUTS[2]})
    assert_close(model(*INPUTS[:2]), expected)
    assert_close(evaluate(to_text(model.module), INPUTS[:2]), [expected])


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_a_slice_beyond_its_storage_is_refused(target):
    model = layline.compile(program(BODIES["copy"]), target=target)
    with pytest.raises(LaylineError, match=r"error: a slice does not fit"):
        model(LENGTHS + 1, *INPUTS[1:])
