"""Whole models, called from C on each architecture."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
from c_programs import HOST, NEON, RVV, SSE2, output_of
from support import MODELS, apply_passes, assert_close, evaluate, load_case

import layline
from layline.cli import main
from layline.dialects.element_types import dtype_of
from layline.targets.cpu import machine
from layline.targets.cpu.listing import AssemblyListing
from layline.transforms.symbols import find_entry

CASES = {
    "mlp": "mlp",
    "mlp_bf16": "mlp_bf16",
    "bert_dynamic": "bert_dynamic.1",
    "llama_block_sdpa": "llama_block_sdpa",
    "resnet_stack": "resnet_stack",
}
VECTOR_FMA = {NEON: r"\bfmla\s+v\d+\.4s", RVV: r"\bvfm(acc|add)\.v[vf]"}


def check(system, name, folder, *options):
    path = MODELS / f"{name}.mlir"
    system.compile(folder, "model", path, *options)
    inputs, expected = load_case(CASES[name])
    type = find_entry(layline.parse(path), None).function_type
    # The files hold bf16 as f32.
    inputs = [x.astype(dtype_of(t)) for x, t in zip(inputs, type.inputs, strict=True)]
    expected = [x.astype(dtype_of(t)) for x, t in zip(expected, type.outputs, strict=True)]
    assert_close(system.results(folder, type, inputs, expected), expected)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("system", [HOST, NEON, RVV], ids=lambda system: system.machine)
def test_a_c_program_gets_the_frameworks_results(system, name, tmp_path):
    check(system, name, tmp_path)
    if system in VECTOR_FMA:
        listing = output_of(f"{system.tools}objdump", "-d", "model.o", folder=tmp_path)
        assert re.search(VECTOR_FMA[system], listing)


PRODUCT = """
func.func @main(%a: tensor<96x256xf32>, %b: tensor<256x?xf32>, %c: tensor<96x?xf32>)
    -> tensor<96x?xf32> {
  %d = linalg.matmul ins(%a, %b : tensor<96x256xf32>, tensor<256x?xf32>)
    outs(%c : tensor<96x?xf32>) -> tensor<96x?xf32>
  return %d : tensor<96x?xf32>
}
"""


@pytest.mark.parametrize("system", VECTOR_FMA, ids=lambda system: system.machine)
def test_the_microkernel_is_one_block_without_spills(system):
    listing, name = io.StringIO(), system.machine
    module = apply_passes(PRODUCT, f"layline-to-cpu{{machine={name}}}")
    AssemblyListing().emit(layline.context(), module, listing)
    blocks = re.findall(
        r"^(\.LBB\w+):(.*?)(?=^\.LBB|^// %bb|^# %bb)", listing.getvalue(), re.M | re.S
    )
    loops = [body.partition(label)[0] for label, body in blocks if label in body]
    loop = max(loops, key=lambda body: len(re.findall(VECTOR_FMA[system], body)))
    instructions = re.findall(r"^\t[a-z]", loop, re.M)
    assert len(re.findall(VECTOR_FMA[system], loop)) > len(instructions) / 2
    assert not re.search(r"\bsp\b|Spill|Reload", loop)


@pytest.mark.parametrize("system", [SSE2, NEON, RVV], ids=lambda system: system.machine)
def test_other_number_formats_and_functions(system, tmp_path):
    text = """
    func.func @main(%h: tensor<?xf16>, %d: tensor<37xf64>, %x: tensor<37xf32>, %n: tensor<37xi8>)
        -> (tensor<?xf16>, tensor<37xf64>, tensor<37xf32>, tensor<37xi8>, tensor<37xi1>) {
      %0 = math.tanh %h : tensor<?xf16>
      %1 = math.atan %d : tensor<37xf64>
      %2 = math.erf %x : tensor<37xf32>
      %3 = math.sin %2 : tensor<37xf32>
      %4 = math.roundeven %x : tensor<37xf32>
      %5 = arith.maximumf %3, %4 : tensor<37xf32>
      %6 = arith.muli %n, %n : tensor<37xi8>
      %7 = arith.cmpi slt, %6, %n : tensor<37xi8>
      return %0, %1, %5, %6, %7
        : tensor<?xf16>, tensor<37xf64>, tensor<37xf32>, tensor<37xi8>, tensor<37xi1>
    }"""
    x = np.random.default_rng(0).standard_normal(37) * 3
    inputs = [x.astype(np.float16), x, x.astype(np.float32), (x * 9).astype(np.int8)]
    inputs[2][5] = np.nan
    system.compile(tmp_path, "model", text)
    expected, type = evaluate(text, inputs), find_entry(layline.parse(text), None).function_type
    assert_close(system.results(tmp_path, type, inputs, expected), expected)


def test_risc_v_refuses_narrower_vectors_and_takes_wider_ones(tmp_path):
    def with_vlen(bits):
        return RVV._replace(emulator=tuple(x.replace("256", str(bits)) for x in RVV.emulator))

    check(with_vlen(512), "mlp", tmp_path)
    printed = with_vlen(128).run(
        tmp_path, "model_model *m;", "puts(model_error(model_create(&m, 1)));"
    )
    assert printed == "error: the model needs VLEN >= 256\n"


def test_an_object_for_macos_calls_nothing_of_linuxs_own(tmp_path, capsys):
    text = (Path(machine.__file__).parent / "machines" / "neon.toml").read_text()
    path, output = tmp_path / "other.toml", tmp_path / "model.o"
    command = ["compile", str(MODELS / "mlp.mlir"), "-o", str(output), "--machine", str(path)]
    path.write_text(text.replace("unknown-linux-gnu", "apple-macosx11.0"))
    assert main(command) == 0
    code = output.read_bytes()
    assert code.startswith(b"\xcf\xfa\xed\xfe") and b"_model_run\0" in code
    assert not re.search(rb"affinity|sched_getcpu|madvise", code)
    path.write_text(text.replace("unknown-linux-gnu", "pc-windows-msvc"))
    assert main(command) == 1
    assert "needs Linux or macOS" in capsys.readouterr().err


@pytest.mark.parametrize("system", [SSE2, RVV], ids=lambda system: system.machine)
def test_f16_without_instructions_for_it_is_exact(system, tmp_path):
    text = """
    func.func @main(%h: tensor<?xf16>, %x: tensor<?xf32>) -> (tensor<?xf32>, tensor<?xf16>) {
      %0 = arith.extf %h : tensor<?xf16> to tensor<?xf32>
      %1 = arith.truncf %x : tensor<?xf32> to tensor<?xf16>
      return %0, %1 : tensor<?xf32>, tensor<?xf16>
    }"""
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    ties = np.arange(0, 1 << 32, 1 << 12).astype(np.uint32)
    near = np.concatenate([ties, ties[1::2] + 1, ties[1::2] - 1]).view(np.float32)
    with np.errstate(all="ignore"):
        expected = [every.astype(np.float32), near.astype(np.float16)]
    system.compile(tmp_path, "model", text)
    type = find_entry(layline.parse(text), None).function_type
    results = system.results(tmp_path, type, [every, near], expected)
    for result, wanted in zip(results, expected, strict=True):
        assert np.array_equal(result, wanted, equal_nan=True)
        assert np.array_equal(np.signbit(result), np.signbit(wanted))
