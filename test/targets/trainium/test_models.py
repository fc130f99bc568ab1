"""Whole models on the simulated core."""

import json
import re
from functools import cache

import numpy as np
import pytest
from support import MODEL_CASES, MODELS, apply_passes, assert_close, load_case

import layline
from layline.cli import main
from layline.dialects.diagnostics import handling_remarks
from layline.reading import to_text
from layline.targets.trainium.target import TrainiumPipeline

STRATEGIES = ["optimal", "local", "greedy", "rule", "dp", "maxsat"]
SIMILAR = ("bert_dynamic.0", "bert_dynamic.2", "llama_block_sdpa", "mlp_dynamic", "perceiver")
"""Left out for time: other cases have their ops."""
CASES = {
    data.stem: (model, {"machine": ("trn1", "trn2")[n % 2], "layout": STRATEGIES[n % 4]})
    for n, (model, data) in enumerate(MODEL_CASES)
    if model.name.count(".") == 1 and not data.stem.startswith(SIMILAR)
}


def compiled(name, **options):
    return layline.compile(MODELS / f"{name}.mlir", target="trainium", **options)


@cache
def compiled_case(case, **options):
    model, own = CASES[case]
    return compiled(model.stem, **own, **options)


@pytest.mark.parametrize("case", CASES)
def test_model_matches_its_framework(case):
    inputs, expected = load_case(case)
    assert_close(compiled_case(case)(*inputs), expected)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_gives_the_same_answer(strategy):
    inputs, expected = load_case("mlp")
    assert_close(compiled("mlp", layout=strategy)(*inputs), expected)


def test_bf16_precision_stays_near_and_is_faster():
    inputs, expected = load_case("unet")
    narrow = compiled_case("unet", precision="bf16")
    assert_close(narrow(*inputs), expected, 3e-2)
    assert narrow.statistics()["cycles"] < compiled_case("unet").statistics()["cycles"]


def test_a_dynamic_model_is_specialised_to_each_call():
    model, cycles = compiled("mlp_dynamic"), set()
    for case in range(3):
        inputs, expected = load_case(f"mlp_dynamic.{case}")
        assert_close(model(*inputs), expected)
        cycles.add(model.statistics()["dma_bytes"])
    assert len(cycles) == 3


def test_ir_printed_after_any_pass_still_runs():
    inputs, expected = load_case("mlp")
    module = layline.parse(MODELS / "mlp.mlir")
    for step in TrainiumPipeline().passes():
        module = apply_passes(module, step)
        assert_close(layline.compile(to_text(module), target="trainium")(*inputs), expected)
    assert to_text(apply_passes(module, TrainiumPipeline())) == to_text(module)


def test_lowered_ir_of_every_instruction_survives_printing():
    inputs, expected = load_case("depthwise_pool")
    model = compiled_case("depthwise_pool")
    again = layline.compile(to_text(model.module), target="trainium")
    assert_close(again(*inputs), expected)
    assert again.statistics() == model.statistics()


def test_the_objective_is_the_solvers_and_the_prediction_is_near():
    remarks = []
    with handling_remarks(lambda _, message: remarks.append(message)):
        model = compiled("mlp", timing_only=True)
    figures = model.statistics()
    (objective,) = (int(m[1]) for each in remarks if (m := re.match(r"layouts cost (\d+)", each)))
    assert figures["objective_cycles"] == pytest.approx(objective, rel=0.02)
    assert figures["predicted_cycles"] == pytest.approx(figures["cycles"], rel=0.1)


def test_arguments_are_checked_also_when_only_timing():
    model, ((x,), _) = compiled("mlp", timing_only=True), load_case("mlp")
    assert model(x) is None
    with pytest.raises(layline.LaylineError, match="arg0"):
        model(x[1:])


def many_live_tensors(count):
    t = "tensor<128x2048xf32>"
    pin = f'as #layout.tiled<(d0 on partition, d1), space = "sbuf"> : {t}'
    lines = [f"%v0 = layout.pin %x {pin}"]
    for n in range(1, count):
        lines += [f"%t{n} = math.sin %v{n - 1} : {t}", f"%v{n} = layout.pin %t{n} {pin}"]
    lines += [f"%s{count} = math.cos %v{count - 1} : {t}"]
    lines += [f"%s{n} = arith.addf %s{n + 1}, %v{n} : {t}" for n in reversed(range(count))]
    return "\n".join([f"func.func @main(%x: {t}) -> {t} {{", *lines, f"return %s0 : {t}", "}"])


def test_tensors_that_do_not_fit_together_are_spilled(machine_file):
    text, x = many_live_tensors(9), np.random.default_rng(0).random((128, 2048), np.float32)
    roomy = layline.compile(text, target="trainium")
    small = layline.compile(
        text, target="trainium", machine=machine_file(sbuf_kib_per_partition=48)
    )
    assert_close(small(x), layline.compile(text, target="reference")(x))
    assert roomy.statistics()["spills"] == 0 < small.statistics()["spills"]
    assert small.statistics()["dma_bytes"] > roomy.statistics()["dma_bytes"]
    assert small.statistics()["sbuf_bytes_per_partition"] <= 48 << 10


def test_a_mask_is_refused_by_name():
    with pytest.raises(layline.LaylineError, match="does not take --mask"):
        compiled("bert_dynamic", mask=1)


def test_a_token_outside_the_table_is_a_located_error():
    (ids, mask), _ = load_case("bert_dynamic.1")
    with pytest.raises(layline.LaylineError, match=r"bert_dynamic.mlir:\d+:\d+: .*smaller than"):
        compiled_case("bert_dynamic.1")(ids + 10_000, mask)


def test_the_command_reports_and_traces(tmp_path, capsys):
    trace = tmp_path / "trace.json"
    arguments = ["run", str(MODELS / "mlp.mlir"), "--target", "trainium", "--json"]
    assert main([*arguments, "--timing-only", "--trace", str(trace)]) == 0
    report = json.loads(capsys.readouterr().out)
    spans = [e for e in json.loads(trace.read_text())["traceEvents"] if e["ph"] == "X"]
    assert len(spans) == report["instructions"] and report["results"] == {}
    end = max(span["ts"] + span["dur"] for span in spans)
    assert end == pytest.approx(report["simulated_seconds"] * 1e6)
    assert 0 < report["tensor_use"] < 1 and report["dma_bytes"] > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensor_ghz": None}, "missing setting 'tensor_ghz'"),
        ({"dma_gb_per_second": 0}, ":1:1: .*'dma_gb_per_second' must be between"),
        ({"psum_banks": '"eight"'}, "'psum_banks' must be an integer"),
        ({"vector_ghz": "nan"}, "'vector_ghz' must be between"),
        ({"partitions": 64}, "unknown setting 'partitions'"),
    ],
)
def test_a_mistake_in_a_machine_file(machine_file, changes, message):
    with pytest.raises(layline.LaylineError, match=message):
        compiled("mlp_dynamic", machine=machine_file(**changes))
