"""Tensor, nn and other whole-tensor ops."""

import numpy as np
import pytest
from support import assert_close, assert_same_results, evaluate

import layline
from layline.transforms.evaluator import can_evaluate, evaluate_op

X = np.arange(12, dtype=np.float32).reshape(3, 4)
T = "tensor<?x?xf32>"


def function(body, result):
    return f"func.func @main(%x: {T}, %n: index) -> {result} {{\n{body}\nreturn %r : {result}\n}}"


def pad(low, fill):
    return f"""%r = tensor.pad %x low[{low}, 0] high[0, 1] {{
    ^bb0(%i: index, %j: index):
      {fill}
      tensor.yield %v : f32
    }} : {T} to {T}"""


ZERO = "%v = arith.constant 0.0 : f32"
SLICE = f"%r = tensor.extract_slice %x[%n, 3] [1, 2] [1, -2] : {T} to tensor<2xf32>"
EXTRACT = f"%r = tensor.extract %x[%n, %n] : {T}"
EXPAND = f"""%r = tensor.expand_shape %x [[0], [1, 2]] output_shape [3, %n, 2]
    : {T} into tensor<3x?x2xf32>"""
RESHAPE = f"""%s = tensor.from_elements %n, %n : tensor<2xindex>
    %r = tensor.reshape %x(%s) : ({T}, tensor<2xindex>) -> {T}"""
GATHER = f"""%i = tensor.from_elements %n : tensor<1x1xindex>
    %r = tensor.gather %x[%i] gather_dims([1]) : ({T}, tensor<1x1xindex>) -> tensor<1x?x1xf32>"""
PACK = f"""{ZERO}
    %e = tensor.empty(%n) : tensor<?x3x3xf32>
    %p = linalg.pack %x padding_value(%v : f32) outer_dims_perm = [1, 0] inner_dims_pos = [1]
        inner_tiles = [3] into %e : {T} -> tensor<?x3x3xf32>"""
UNPACK = f"""{PACK}
    %r = linalg.unpack %p outer_dims_perm = [1, 0] inner_dims_pos = [1] inner_tiles = [3]
        into %x : tensor<?x3x3xf32> -> {T}"""
PACKED = np.pad(X, [(0, 0), (0, 2)]).reshape(3, 2, 3).transpose(1, 0, 2)


@pytest.mark.parametrize(
    ("body", "result", "n", "expected"),
    [
        (SLICE, "tensor<2xf32>", 1, [7, 5]),
        (EXTRACT, "f32", 2, 10),
        (EXPAND, "tensor<3x?x2xf32>", 2, X.reshape(3, 2, 2)),
        (GATHER, "tensor<1x?x1xf32>", 2, X[None, :, 2:3]),
        (pad("%n", ZERO), T, 2, np.pad(X, [(2, 0), (0, 1)])),
        (pad(0, f"%v = tensor.extract %x[%i, %n] : {T}"), T, 1, X[:, [0, 1, 2, 3, 1]]),
        (PACK.replace("%p", "%r"), "tensor<?x3x3xf32>", 2, PACKED),
        (UNPACK, T, 2, X),
        (f"%r = tensor.concat dim(1) %x, %x : ({T}, {T}) -> {T}", T, 0, np.hstack([X, X])),
        (f"%r = tensor.empty(%n, %n) : {T}", T, 0, np.zeros((0, 0))),
        ("%r = affine.apply affine_map<(i) -> (i mod 4 + i ceildiv 4)>(%n)", "index", -5, 2),
        (
            f"""%s = arith.constant dense<-1.0> : tensor<2xf32>
            %r = tensor.insert_slice %s into %x[0, %n] [2, 1] [2, 1] : tensor<2xf32> into {T}""",
            T,
            1,
            np.where((X == 1) | (X == 9), -1, X),
        ),
        (
            """%r = tensor.generate %n {
            ^bb0(%i: index):
              %square = arith.muli %i, %i : index
              tensor.yield %square : index
            } : tensor<?xindex>""",
            "tensor<?xindex>",
            3,
            [0, 1, 4],
        ),
    ],
)
def test_tensor_ops(body, result, n, expected):
    x = X.copy()
    assert_close(evaluate(function(body, result), [x, n]), np.asarray(expected))
    assert np.array_equal(x, X)


@pytest.mark.parametrize(
    ("body", "result", "n", "message"),
    [
        (SLICE, "tensor<2xf32>", 3, "out of range for dimension 0"),
        (EXTRACT, "f32", -1, "index -1 is out of range"),
        (EXTRACT, "f32", 3, "index 3 is out of range"),
        (GATHER, "tensor<1x?x1xf32>", 4, "index 4 is out of range for dimension 1"),
        (EXPAND, "tensor<3x?x2xf32>", 3, "cannot expand 3x4 to 3x3x2"),
        (RESHAPE, T, 3, "cannot reshape 3x4 to 3x3"),
        (UNPACK, T, 3, "does not pack into"),
        (pad("%n", ZERO), T, -1, "padding cannot be negative"),
        (f"%r = tensor.empty(%n, %n) : {T}", T, -2, "cannot make a tensor"),
        (f"%r = tensor.empty(%n, %n) : {T}", T, 2**40, "cannot make a tensor"),
        (f"%r = tensor.dim %x, %n : {T}", "index", 2, "has no dimension 2"),
        (f"%r = tensor.cast %x : {T} to tensor<4x?xf32>", "tensor<4x?xf32>", 0, "cannot cast"),
        (
            f"%e = tensor.empty(%n, %n) : {T}\n%r = arith.addf %x, %e : {T}",
            T,
            1,
            "different shapes",
        ),
        ('%r = arith.cmpi ne, %n, %n : index\ncf.assert %r, "no"', "i1", 0, "assertion failed: no"),
        (f"%r = func.call @main(%x, %n) : ({T}, index) -> f32", "f32", 0, "calls nest"),
        ("%r = arith.constant 1 : i4", "i4", 0, "i4 is not supported"),
        ('%r = "test.op"() : () -> f32', "f32", 0, "unsupported op 'test.op'"),
    ],
)
def test_faults_are_located(body, result, n, message):
    with pytest.raises(layline.LaylineError, match=message) as raised:
        evaluate(function(body, result), [X, n])
    assert raised.value.location.line >= 2


def test_one_op_runs_without_changing_the_values_given():
    main = layline.parse(function(pad(1, ZERO), T)).body.block.first_op
    op, values = main.body.block.first_op, {main.args[0]: X}
    assert can_evaluate(op)
    assert_close(evaluate_op(op, values), np.pad(X, [(1, 0), (0, 1)]))
    assert len(values) == 1


@pytest.mark.parametrize(("inclusive", "expected"), [("true", [1, 3, 7]), ("false", [10, 11, 13])])
def test_torch_scan(inclusive, expected):
    text = f"""func.func @main(%x: tensor<3xi32>, %start: tensor<i32>) -> tensor<3xi32> {{
      %r:2 = tm_tensor.scan dimension(0) inclusive({inclusive}) ins(%x : tensor<3xi32>)
          outs(%x, %start : tensor<3xi32>, tensor<i32>) {{
      ^bb0(%a: i32, %b: i32):
        %sum = arith.addi %a, %b : i32
        tm_tensor.yield %sum : i32
      }} -> tensor<3xi32>, tensor<i32>
      return %r#0 : tensor<3xi32>
    }}"""
    assert evaluate(text, [[1, 2, 4], 10])[0].tolist() == expected


ATTENTION_MAPS = ", ".join(
    f"affine_map<(i, j, d, e) -> ({indices})>"
    for indices in ("i, d", "j, d", "j, e", "j, 0", "e, i")
)


@pytest.mark.parametrize("shape", [(3, 4), (1, 1), (0, 4)])
@pytest.mark.parametrize(
    "op",
    [
        f"nn.softmax %x axes [1] : {T}",
        f"nn.softmax %x axes [0, 1] zero_masked : {T}",
        f"nn.layer_norm %x axes [0] epsilon 1.0e-02 : {T}",
        f"nn.rms_norm %x axes [1] epsilon 1.0e-02 : {T}",
        f"""nn.scan %x axis 1 {{
        ^bb0(%a: f32, %b: f32):
          %c = arith.subf %a, %b : f32
          nn.yield %c : f32
        }} : {T}""",
        f"""nn.attention %x, %x, %x extras(%x : {T}) maps [{ATTENTION_MAPS}] {{
        ^bb0(%a: f32, %b: f32):
          %c = arith.subf %a, %b : f32
          nn.yield %c : f32
        }} : {T}, {T}, {T}""",
    ],
)
def test_nn_ops_agree_with_their_decompositions(op, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert_same_results(function(f"%r = {op} -> {T}", T), "layline-decompose", [x, 0])
