"""A slice of the random programs, and proof that the comparison would notice a fault."""

import faulthandler

import fuzz
import numpy as np
import pytest
from fuzzing import guards, trials
from fuzzing.builder import FLOATS
from fuzzing.tolerance import Expectation, Formats

import layline
from layline.transforms.symbols import find_entry


@pytest.mark.parametrize("seed", range(60))
def test_random_program(seed):
    outcome = trials.run(trials.draw(seed, trials.likely_target(seed)))
    assert outcome.status == trials.AGREED, outcome.detail


@pytest.mark.parametrize(("element", "error"), [("f64", 1e-11), ("f32", 1e-3), ("bf16", 1)])
def test_bounds_allow_another_order_of_summing_but_not_a_wrong_element(element, error):
    a, b = f"tensor<33x130x{element}>", f"tensor<33x33x{element}>"
    module = layline.parse(f"""func.func @main(%x: {a}, %y: tensor<130x33x{element}>) -> {b} {{
      %zero = arith.constant dense<0.0> : {b}
      %r = linalg.matmul ins(%x, %y : {a}, tensor<130x33x{element}>) outs(%zero : {b}) -> {b}
      return %r : {b}
    }}""")
    rng, dtype = np.random.default_rng(0), FLOATS[element]
    x, y = (rng.standard_normal(shape) / 130**0.25 for shape in ((33, 130), (130, 33)))
    x, y = x.astype(dtype), y.astype(dtype)
    expectation = Expectation(find_entry(module, None), [x, y])
    wide = np.float64 if element == "f64" else np.float32
    result = sum(np.outer(x[:, k].astype(wide), y[k].astype(wide)) for k in range(130))
    assert expectation.mismatch([result.astype(dtype)]) is None
    result[32, 5] += error / 4
    assert "1 of 1089 positions: at [32, 5]" in expectation.mismatch([result.astype(dtype)])


def test_bounds_allow_the_subnormals_of_a_coarser_format_but_not_zero():
    module = layline.parse("""func.func @main(%x: tensor<1xf32>) -> tensor<1xf32> {
      %r = arith.mulf %x, %x : tensor<1xf32>
      return %r : tensor<1xf32>
    }""")
    x = np.float32([2**-11 * 1.0625])
    expectation = Expectation(find_entry(module, None), [x], Formats(values=np.float16))
    assert expectation.mismatch([np.float32(np.float16(x) ** 2)]) is None
    assert expectation.mismatch([0 * x])


def test_a_read_past_a_buffer_is_reported_with_its_seed(monkeypatch, capsys):
    def overrun(trial):
        faulthandler.disable()
        np.lib.stride_tricks.as_strided(guards.guarded_copy(np.ones(5), at_end=True), [6]).sum()

    monkeypatch.setattr(trials, "run", overrun)
    assert fuzz.main(["7", "--targets", "cpu"]) == 1
    assert "crashed: python test/fuzz.py 7 --targets cpu" in capsys.readouterr().out
