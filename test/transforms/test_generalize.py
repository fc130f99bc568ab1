"""layline-generalize keeps the meaning of each op that it rewrites."""

import numpy as np
import pytest
from support import MODELS, apply_passes, assert_close, evaluate, load_case

import layline
from layline.reading import to_text, verify

RNG = np.random.default_rng(0)


def random(*shape):
    return RNG.standard_normal(shape, np.float32)


def generalized(source):
    module = apply_passes(source, "layline-generalize")
    verify(module)
    text = to_text(module)
    assert to_text(apply_passes(module, "layline-generalize")) == text
    return text


def run(arguments, body, result, *inputs):
    """Runs a function that returns %r, and requires the same answer without the pass."""
    text = f"func.func @main({arguments}) -> {result} {{\n{body}\nreturn %r : {result}\n}}"
    (value,) = evaluate(generalized(text), inputs)
    assert_close(evaluate(text, inputs), value)
    return value


@pytest.mark.parametrize("model", ["depthwise_pool", "jax_attention", "llama_block", "unet"])
def test_models(model):
    inputs, expected = load_case(model)
    text = generalized(MODELS / f"{model}.mlir")
    names = {op.name for op in layline.parse(text).walk() if op.name.startswith("linalg.")}
    assert names <= {"linalg.generic", "linalg.yield", "linalg.index"}
    assert_close(evaluate(text, inputs), expected)


def test_arithmetic_on_tensors():
    x = random(5, 3)
    body = """%zero = arith.subf %x, %x : tensor<?x3xf32>
      %positive = arith.cmpf ogt, %x, %zero : tensor<?x3xf32>
      %sin, %cos = math.sincos %x : tensor<?x3xf32>
      %picked = arith.select %positive, %sin, %cos : tensor<?x3xi1>, tensor<?x3xf32>
      %either = arith.select %c, %picked, %x : tensor<?x3xf32>
      %r = arith.extf %either : tensor<?x3xf32> to tensor<?x3xf64>"""
    result = run("%x: tensor<?x3xf32>, %c: i1", body, "tensor<?x3xf64>", x, np.array(True))
    np.testing.assert_allclose(result, np.where(x > 0, np.sin(x), np.cos(x)), atol=1e-6)


def test_generate_splat_and_affine_maps():
    body = """%n = tensor.rank %x : tensor<2x2x2xf32>
      %seven = affine.max affine_map<()[s] -> (s * 2 + 1, 5)>()[%n]
      %g = tensor.generate %seven {
      ^bb0(%i: index):
        %a = affine.apply affine_map<(d) -> ((d - 4) mod 3 + (d - 4) ceildiv 2 * 10)>(%i)
        %b = affine.min affine_map<(d) -> (d, d floordiv 3)>(%a)
        tensor.yield %b : index
      } : tensor<?xindex>
      %s = tensor.splat %n[%seven] : tensor<?xindex>
      %r = arith.addi %g, %s : tensor<?xindex>"""
    d = np.arange(7) - 4
    a = d % 3 - (-d // 2) * 10
    result = run("%x: tensor<2x2x2xf32>", body, "tensor<?xindex>", random(2, 2, 2))
    np.testing.assert_array_equal(result, np.minimum(a, a // 3) + 3)


@pytest.mark.parametrize("rows", ["5", "?"])
def test_pack_and_unpack(rows):
    x, outer = random(5, 6), "3" if rows == "5" else "?"
    packed, plain = f"tensor<2x{outer}x3x2xf32>", f"tensor<{rows}x6xf32>"
    tiling = "outer_dims_perm = [1, 0] inner_dims_pos = [1, 0] inner_tiles = [3, 2]"
    arguments = f"%x: {plain}, %p: {packed}"
    pack = f"""%c = arith.constant 9.0 : f32
      %r = linalg.pack %x padding_value(%c : f32) {tiling} into %p : {plain} -> {packed}"""
    expected = np.pad(x, [(0, 1), (0, 0)], constant_values=9).reshape(3, 2, 2, 3)
    expected = expected.transpose(2, 0, 3, 1)
    np.testing.assert_array_equal(run(arguments, pack, packed, x, 0 * expected), expected)
    unpack = f"%r = linalg.unpack %p {tiling} into %x : {packed} -> {plain}"
    np.testing.assert_array_equal(run(arguments, unpack, plain, 0 * x, expected), x)


@pytest.mark.parametrize(
    ("body", "fill"),
    [
        ("%k = arith.constant 2.0 : f32", lambda i, j: 2.0),
        ("%k = arith.negf %v : f32", lambda i, j: -7.0),
        (
            "%s = arith.subi %i, %j : index\n %t = arith.index_cast %s : index to i32\n"
            "%k = arith.sitofp %t : i32 to f32",
            lambda i, j: i - j,
        ),
    ],
)
def test_padding_with_a_computed_value(body, fill):
    x = random(2, 3)
    pad = f"""%r = tensor.pad %x low[1, %n] high[2, 0] {{
      ^bb0(%i: index, %j: index):
        {body}
        tensor.yield %k : f32
      }} : tensor<2x3xf32> to tensor<5x?xf32>"""
    expected = np.fromfunction(np.vectorize(fill), (5, 5)).astype(np.float32)
    expected[1:3, 2:] = x
    arguments = "%x: tensor<2x3xf32>, %v: f32, %n: index"
    result = run(arguments, pad, "tensor<5x?xf32>", x, np.float32(7), np.int64(2))
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("inclusive", [True, False])
@pytest.mark.parametrize("which", [0, 1])
def test_scan(inclusive, which):
    x, start = random(2, 5), random(2)
    types = ["tensor<2x?xf32>", "tensor<2xf32>"]
    body = f"""{"%r, %other" if which == 0 else "%other, %r"} =
      tm_tensor.scan dimension(1) inclusive({str(inclusive).lower()})
      ins(%x : {types[0]}) outs(%x, %start : {", ".join(types)}) {{
      ^bb0(%a: f32, %b: f32):
        %s = arith.addf %a, %b : f32
        tm_tensor.yield %s : f32
      }} -> {", ".join(types)}"""
    totals = np.cumsum(x if inclusive else np.hstack([start[:, None], x[:, :-1]]), axis=1)
    result = run(f"%x: {types[0]}, %start: {types[1]}", body, types[which], x, start)
    assert_close(result, [totals, totals[:, -1]][which])


@pytest.mark.parametrize("shape", ["4x3", "4x1x3x1"])
def test_gather(shape):
    x, at = random(5, 3, 2), np.array([[4, 1], [0, 0], [2, 1], [4, 0]], np.int32)
    body = f"""%r = tensor.gather %x[%at] gather_dims([0, 2])
      : (tensor<5x3x2xf32>, tensor<4x2xi32>) -> tensor<{shape}xf32>"""
    result = run("%x: tensor<5x3x2xf32>, %at: tensor<4x2xi32>", body, f"tensor<{shape}xf32>", x, at)
    np.testing.assert_array_equal(result.reshape(4, 3), x[at[:, 0], :, at[:, 1]])


def test_softmax():
    x, type = random(3, 4), "tensor<3x4xf32>"
    body = f"%r = linalg.softmax dimension(0) ins(%x : {type}) outs(%x : {type}) -> {type}"
    assert_close(run(f"%x: {type}", body, type, x), np.exp(x) / np.exp(x).sum(0))


@pytest.mark.parametrize(
    ("mode", "steps"),
    [
        ("to_nearest_even", [0, 0, 1, 2, 0, 0, -1]),
        ("to_nearest_away", [0, 1, 1, 2, 0, -1, -1]),
        ("toward_zero", [0, 0, 0, 1, 0, 0, 0]),
        ("downward", [0, 0, 0, 1, -1, -1, -1]),
        ("upward", [1, 1, 1, 2, 0, 0, 0]),
    ],
)
def test_rounding_modes(mode, steps):
    fractions = np.array([0.25, 0.5, 0.75, 1.5, -0.25, -0.5, -0.75], np.float32)
    base = np.sign(fractions) * 1024  # Here f16 values are 1 apart.
    text = f"""func.func @main(%x: tensor<7xf32>) -> tensor<7xf16> {{
      %r = arith.truncf %x {mode} : tensor<7xf32> to tensor<7xf16>
      return %r : tensor<7xf16> }}"""
    (result,) = evaluate(generalized(text), [base + fractions])
    np.testing.assert_array_equal(result, base + steps)


def test_calls_that_double_at_each_level_are_refused():
    levels = [
        f"func.func @f{n}() {{" + f" call @f{n + 1}() : () -> ()" * 2 + " return }"
        for n in range(40)
    ]
    with pytest.raises(layline.LaylineError, match="once inlined"):
        generalized("\n".join([*levels, "func.func @f40() { return }"]))
