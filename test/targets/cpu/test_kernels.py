"""Generated kernels against the reference."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from fuzzing.programs import generate
from support import apply_passes, assert_close, assert_same_results, evaluate

import layline
from layline.reading import to_text
from layline.targets.cpu import machine as machines

HOST = machines.host_machine()


@pytest.mark.parametrize("seed", range(12))
def test_decomposition(seed):
    programs = (generate(n, "kernel") for n in itertools.count(100 * seed))
    program = next(each for each in programs if "nn." in each.text)
    module = assert_same_results(program.text, "layline-decompose", program.inputs)
    assert "nn." not in to_text(module)


def matmul(depth, columns, element="f32"):
    x, w, y = (
        f"tensor<?x{depth}x{element}>",
        f"tensor<{depth}x{columns}x{element}>",
        f"tensor<?x{columns}xf32>",
    )
    return f"""func.func @main(%x: {x}, %w: {w}, %y: {y}) -> {y} {{
      %r = linalg.matmul ins(%x, %w : {x}, {w}) outs(%y : {y}) -> {y}
      return %r : {y}
    }}"""


@pytest.mark.parametrize(
    ("depth", "columns", "dtype"),
    [(2501, 150, np.float32), (2500, 150, ml_dtypes.bfloat16), (33, 7, ml_dtypes.bfloat16)],
)
def test_one_product_serves_every_row_count(depth, columns, dtype):
    rng = np.random.default_rng(0)
    w = rng.standard_normal((depth, columns)).astype(dtype)
    element = "f32" if dtype is np.float32 else "bf16"
    model = layline.compile(matmul(depth, columns, element), weights={1: w}, threads=2)
    for rows in (*range(20), 259, 600):
        x = rng.standard_normal((rows, depth)).astype(dtype)
        y = rng.standard_normal((rows, columns), np.float32)
        assert_close(model(x, y), x.astype(np.float32) @ w.astype(np.float32) + y)


@pytest.mark.parametrize(
    ("depth", "columns", "cast"), [(4502, 20, "signed"), (38, 5, "unsigned"), (7, 16, "signed")]
)
def test_products_of_bytes_are_exact(depth, columns, cast):
    text = matmul(depth, columns, "i8").replace("f32", "i32")
    text = text.replace("matmul", f"matmul {{cast = #linalg.type_fn<cast_{cast}>}}")
    rng, dtype = np.random.default_rng(0), np.int8 if cast == "signed" else np.uint8
    w = rng.integers(-128, 128, (depth, columns), np.int8)
    model = layline.compile(text, weights={1: w})
    for rows in (1, 5, 20):
        x = rng.integers(-128, 128, (rows, depth), np.int8)
        y = rng.integers(-99, 99, (rows, columns), np.int32)
        assert np.array_equal(model(x, y), x.view(dtype) @ w.view(dtype).astype(np.int32) + y)


def test_kernels_that_differ_only_in_their_slices_share_code(monkeypatch):
    def step(source, target):
        return f"""func.func @main(%x: tensor<?x4x?xf32>, %y: tensor<5x?x?xf32>)
            -> tensor<5x?x?xf32> {{
          %r = linalg.generic {{iterator_types = ["parallel", "parallel"], indexing_maps = [
              affine_map<(i, j) -> (i, {source}, j)>, affine_map<(i, j) -> ({target}, i, j)>]}}
            ins(%x : tensor<?x4x?xf32>) outs(%y : tensor<5x?x?xf32>) {{
          ^bb0(%a: f32, %b: f32):
            %c = arith.addf %a, %b : f32
            linalg.yield %c : f32
          }} -> tensor<5x?x?xf32>
          return %r : tensor<5x?x?xf32>
        }}"""

    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal(shape, np.float32) for shape in ((3, 4, 11), (5, 3, 11)))
    for source, target in ((1, 2), (3, 4), (0, 0)):
        expected = y.copy()
        expected[target] += x[:, source]
        assert_close(layline.compile(step(source, target))(x, y), expected)
        monkeypatch.setattr("layline.targets.cpu.runtime.program.generate_kernel", None)


def test_bf16_precision_rounds_operands_and_sums_in_f32():
    rng = np.random.default_rng(0)
    x, w, y = (rng.standard_normal(s, np.float32) for s in ((9, 64), (64, 80), (9, 80)))
    model = layline.compile(matmul(64, 80), weights={1: w}, precision="bf16")
    narrow_x, narrow_w = (a.astype(ml_dtypes.bfloat16).astype(np.float32) for a in (x, w))
    assert_close(model(x, y), narrow_x @ narrow_w + y, 1e-6)
    assert ("mod 2)" in to_text(model.module)) == HOST.has("avx512bf16")


@pytest.mark.parametrize(("height", "width", "batch"), [(16, 16, "2"), (14, 9, "?"), (4, 6, "?")])
def test_winograd(height, width, batch):
    x, y = (
        f"tensor<{batch}x96x{height + 2}x{width + 2}xf32>",
        f"tensor<{batch}x80x{height}x{width}xf32>",
    )
    text = f"""func.func @main(%x: {x}, %w: tensor<80x96x3x3xf32>, %y: {y}) -> {y} {{
      %r = linalg.conv_2d_nchw_fchw ins(%x, %w : {x}, tensor<80x96x3x3xf32>) outs(%y : {y}) -> {y}
      %a = math.absf %r : {y}
      return %a : {y}
    }}"""
    rng = np.random.default_rng(0)
    shapes = ((2, 96, height + 2, width + 2), (80, 96, 3, 3), (2, 80, height, width))
    image, w, init = (rng.standard_normal(shape, np.float32) for shape in shapes)
    expected = evaluate(text, [image, w, init])
    model = layline.compile(text, weights={1: w})
    assert "96x80xf32" in to_text(model.module)  # The transformed filter.
    assert_close(model(image, init), expected, 1e-5)
    assert_close(
        layline.compile(to_text(model.module), target="reference")(image, init), expected, 1e-5
    )


def test_a_schedule_that_does_not_suit_is_refused():
    lowered = to_text(apply_passes(matmul(8, 32), "layline-to-cpu{machine=sse2}"))
    with pytest.raises(layline.LaylineError, match="does not suit its body"):
        layline.compile(lowered.replace("column_loop = 1", "column_loop = 5"))


@pytest.mark.parametrize("axes", [(0,), (0, 1)])
def test_a_long_sum_stays_accurate(axes):
    result = "tensor<3xf32>" if axes == (0,) else "tensor<f32>"
    model = layline.compile(f"""func.func @main(%x: tensor<?x3xf32>) -> {result} {{
      %zero = arith.constant dense<0.0> : {result}
      %r = linalg.reduce {{ arith.addf }} ins(%x : tensor<?x3xf32>) outs(%zero : {result})
        dimensions = {list(axes)}
      return %r : {result}
    }}""")
    for rows in (0, 5, 1025, 1_000_003):
        x = np.full((rows, 3), 0.1, np.float32)
        np.testing.assert_allclose(model(x), x.sum(axes, np.float64), rtol=3e-5)


def test_a_stride_cannot_wrap_round_into_range():
    model = layline.compile("""
    func.func @main(%x: tensor<?xf32>, %part: tensor<?xf32>, %stride: index) -> tensor<?xf32> {
      %c0 = arith.constant 0 : index
      %n = tensor.dim %part, %c0 : tensor<?xf32>
      %r = tensor.insert_slice %part into %x[1] [%n] [%stride] : tensor<?xf32> into tensor<?xf32>
      return %r : tensor<?xf32>
    }""")
    x, part = np.zeros(3, np.float32), np.ones(9, np.float32)
    for stride in (1 << 61, -(1 << 61)):
        assert model(x, part[:1], stride).tolist() == [0, 1, 0]
        with pytest.raises(layline.LaylineError, match="must lie within"):
            model(x, part, stride)


def test_branches_are_refused():
    with pytest.raises(layline.LaylineError, match="a body of one block"):
        layline.compile("func.func @main(%x: f32) -> f32 {\n cf.br ^a\n^a:\n return %x : f32\n}")


@pytest.mark.parametrize("order", list(itertools.permutations(["d0 mod 2", "d0 floordiv 2", "d1"])))
def test_a_halo_is_filled_in_any_order_of_digits(order):
    text = f"""func.func @main(%x: tensor<8x4xf32>) -> tensor<9x6xf32> {{
      %one = arith.constant 1.0 : f32
      %y = arith.addf %x, %x : tensor<8x4xf32>
      %padded = tensor.pad %y low[1, 0] high[0, 2] {{
      ^bb0(%i: index, %j: index):
        tensor.yield %one : f32
      }} : tensor<8x4xf32> to tensor<9x6xf32>
      %pinned = layout.pin %padded as #layout.tiled<({", ".join(order)})> : tensor<9x6xf32>
      return %pinned : tensor<9x6xf32>
    }}"""
    x = np.arange(32, dtype=np.float32).reshape(8, 4)
    assert_close(layline.compile(text)(x), evaluate(text, [x]))
