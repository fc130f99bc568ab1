import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import (
    MODELS,
    apply_passes,
    assert_close,
    assert_same_results,
    load_case,
    seeded_inputs,
)

import layline
from layline.dialects.layout import Layout, LayoutAttr
from layline.reading import to_text

EXAMPLES = Path(__file__).parents[3] / "examples"
ASSIGNED = "layline-simplify,layline-ragged,layline-assign-layouts{machine=avx2}"
UPSTREAM = {"arith", "builtin", "cf", "func", "linalg", "math", "scf", "tensor"}
MLIR_OPT = shutil.which("mlir-opt")


def exported(source, passes, inputs=None):
    """Checks the export against the stage that it starts from, and with upstream if it is here."""
    module = assert_same_results(apply_passes(source, passes), "layline-export", inputs)
    text = to_text(module)
    assert {op.dialect_name() for op in module.walk()} <= UPSTREAM
    assert not any(word in text for word in ("layout.", "ragged.", "nn."))
    if MLIR_OPT:
        done = subprocess.run([MLIR_OPT], input=text, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
    return text


@pytest.mark.parametrize(
    ("model", "passes"),
    [
        ("mlp", []),
        ("jax_attention", "layline-simplify"),
        ("resnet_stack", ASSIGNED),
        ("depthwise_pool", ASSIGNED),
        ("llama_block", ASSIGNED),
        ("bert_layer", "layline-simplify,layline-assign-layouts{target=trainium}"),
        ("mlp", "layline-simplify,layline-assign-layouts{target=pim strategy=rule}"),
        ("bert_dynamic.1", "layline-unpad{mask=1}"),
        ("bert_dynamic.2", "layline-unpad{mask=1}," + ASSIGNED),
    ],
)
def test_models(model, passes):
    exported(MODELS / f"{model.split('.')[0]}.mlir", passes, load_case(model)[0])


@pytest.mark.parametrize("passes", [[], ASSIGNED])
@pytest.mark.parametrize("kernel", ["ragged_softmax", "causal_attention"])
def test_ragged_kernels(kernel, passes):
    assert "scf.for" in exported(EXAMPLES / f"{kernel}.lay", passes)


def test_the_export_compiles_again_and_is_stable():
    inputs, expected = load_case("resnet_stack")
    text = to_text(apply_passes(MODELS / "resnet_stack.mlir", ASSIGNED + ",layline-export"))
    assert_close(layline.compile(text)(*inputs), expected)
    again = layline.parse(text)
    assert to_text(apply_passes(again, "layline-export")) == to_text(again.clone())


def test_state_becomes_an_ordinary_argument():
    text = """
    !kept = tensor<2x3xf32, #layout.tiled<(d1, d0)>>
    func.func @main(%s: !kept {layout.state = 0}) -> !kept attributes {layout.assigned = "cpu"} {
      return %s : !kept
    }"""
    assert "@main(%s: tensor<2x3xf32>) -> tensor<2x3xf32> {" in exported(text, [])


def random_layout(rng):
    layout = Layout.ordered(rng.sample(range(3), 3))
    for dim in rng.sample(range(3), rng.randrange(3)):
        layout = layout.blocked(dim, rng.choice([1, 2, 3, 4]))
    return layout.padded([(rng.randrange(2), 1), (0, 0), (0, 0)]) if rng.random() < 0.2 else layout


@pytest.mark.parametrize("seed", range(24))
def test_random_layouts(seed):
    """A reduction and a reshape between pins, with partial tiles and dynamic sizes."""
    rng = random.Random(seed)
    shape = [rng.choice([1, 4, 5, 6]) for _ in range(3)]
    a, b, c = (str(n) for n in shape)
    a = "?" if seed % 2 else a
    whole, flat = f"tensor<{a}x{b}x{c}xf32>", f"tensor<{a}x{int(b) * int(c)}xf32>"
    pins = [LayoutAttr(random_layout(rng)) for _ in range(3)]
    text = f"""
    func.func @main(%x: {whole}, %y: {whole}, %w: tensor<{c}x{c}xf32>) -> {flat} {{
      %p = layout.pin %x as {pins[0]} : {whole}
      %q = layout.pin %y as {pins[1]} : {whole}
      %sum = linalg.generic {{
          indexing_maps = [affine_map<(i, j, n, k) -> (i, j, k)>,
            affine_map<(i, j, n, k) -> (k, n)>, affine_map<(i, j, n, k) -> (i, j, n)>],
          iterator_types = ["parallel", "parallel", "parallel", "reduction"]}}
          ins(%p, %w : {whole}, tensor<{c}x{c}xf32>) outs(%q : {whole}) {{
      ^bb0(%u: f32, %v: f32, %total: f32):
        %product = arith.mulf %u, %v : f32
        %next = arith.addf %total, %product : f32
        linalg.yield %next : f32
      }} -> {whole}
      %r = layout.pin %sum as {pins[2]} : {whole}
      %flat = tensor.collapse_shape %r [[0], [1, 2]] : {whole} into {flat}
      return %flat : {flat}
    }}"""
    inputs = seeded_inputs(layline.parse(text), {0: shape, 1: shape})
    assert not np.array_equal(inputs[0], inputs[1])
    exported(text, [], inputs)
