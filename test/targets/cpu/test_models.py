"""Whole models on the cpu target."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from support import MODEL_CASES, MODELS, apply_passes, assert_close, evaluate, load_case

import layline
from layline.cli import main
from layline.reading import to_text
from layline.solvers.layout import STRATEGIES
from layline.targets.cpu.target import CpuPipeline


@cache
def compiled(path):
    return layline.compile(path, threads=2)


@pytest.mark.parametrize(("model", "data"), MODEL_CASES, ids=lambda path: path.name)
def test_model_matches_its_framework(model, data):
    inputs, expected = load_case(data)
    if "bf16" in model.name:  # The command reads the file's f32 as bf16.
        assert main(["run", str(model), "--inputs", str(data), "--check"]) == 0
    else:
        assert_close(compiled(model)(*inputs), expected)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_gives_the_same_answer(strategy):
    inputs, expected = load_case("unet")
    assert_close(layline.compile(MODELS / "unet.mlir", layout=strategy)(*inputs), expected)


@pytest.mark.parametrize("name", ["jax_attention", "mlp_dynamic.2"])
def test_ir_printed_after_any_pass_still_runs(name):
    inputs, expected = load_case(name)
    module = layline.parse(MODELS / f"{name.split('.')[0]}.mlir")
    for step in CpuPipeline().passes():
        module = apply_passes(module, step)
        text = to_text(module)
        for target in ("cpu", "reference"):
            assert_close(layline.compile(text, target=target)(*inputs), expected)


def test_a_dumped_problem_can_be_solved(tmp_path, capsys):
    layline.compile(MODELS / "mlp.mlir", dump_problem=tmp_path / "problem.json")
    assert main(["solve", str(tmp_path / "problem.json"), "--json"]) == 0
    assert '"optimal": true' in capsys.readouterr().out


@pytest.fixture
def bert():
    return compiled(MODELS / "bert_dynamic.mlir")


def test_an_empty_batch(bert):
    hidden, pooled = bert(*[np.zeros((0, 5), np.int64)] * 2)
    assert (hidden.shape, pooled.shape) == ((0, 5, 32), (0, 32))


def test_non_contiguous_inputs(bert):
    inputs, expected = load_case("bert_dynamic.0")
    assert_close(bert(*map(np.asfortranarray, inputs)), expected)


def test_calls_from_several_threads(bert):
    cases = [load_case(f"bert_dynamic.{n % 3}") for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for result, (_, expected) in zip(
            pool.map(lambda c: bert(*c[0]), cases), cases, strict=True
        ):
            assert_close(result, expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_use_after_fork(bert):
    inputs, expected = load_case("bert_dynamic.2")
    bert(*inputs)
    if (child := os.fork()) == 0:
        os._exit(int(not np.allclose(bert(*inputs)[0], expected[0], atol=1e-4)))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("token", "message"), [(101, "smaller than dim size"), (-1, "larger or equal")]
)
def test_a_token_outside_the_table_is_a_located_error(bert, token, message):
    with pytest.raises(layline.LaylineError, match=message) as raised:
        bert(np.full((1, 3), token), np.ones((1, 3), np.int64))
    assert "cf.assert" in raised.value.location.source_line


def test_an_unchecked_gather_is_a_located_error():
    model = layline.compile("""
      func.func @main(%table: tensor<5xf32>, %at: tensor<40xindex>) -> tensor<40xf32> {
        %taken = tensor.generate {
        ^bb0(%i: index):
          %row = tensor.extract %at[%i] : tensor<40xindex>
          %x = tensor.extract %table[%row] : tensor<5xf32>
          tensor.yield %x : f32
        } : tensor<40xf32>
        %y = math.exp %taken : tensor<40xf32>
        return %y : tensor<40xf32>
      }""")
    with pytest.raises(layline.LaylineError, match="out of range") as raised:
        model(np.zeros(5, np.float32), np.arange(40) // 39 * 5)
    assert "%table[%row]" in raised.value.location.source_line


def test_a_bad_cast_stops_with_a_shape_error():
    model = layline.compile(MODELS / "bad_cast.mlir")
    assert model(np.ones((2, 1, 6), np.float32)).shape == (2, 1, 4)
    with pytest.raises(layline.LaylineError) as raised:
        model(np.ones((2, 3, 6), np.float32))
    assert "tensor.cast" in raised.value.location.source_line


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("name", "argument"), [("mlp", 0), ("bert_layer", 1), ("llama_block_sdpa", 3)]
)
def test_nan_and_infinity_spread_as_on_the_reference(name, argument, special):
    inputs, _ = load_case(name)
    inputs[argument].flat[: 12 if argument else 1] = special
    path = MODELS / f"{name}.mlir"
    assert_close(compiled(path)(*inputs), evaluate(path, inputs))
