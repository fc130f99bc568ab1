"""Layline's passes in other people's pipelines: examples/embedding, and ops that we do not know."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import apply_passes
from xdsl.dialects.builtin import UnregisteredOp

import layline
from layline.plugin import PASSES
from layline.reading import to_text

EXAMPLE = Path(__file__).parent.parent / "examples/embedding"
MODEL = EXAMPLE / "model.mlir"


@pytest.fixture(scope="module")
def tool(tmp_path_factory):
    """Runs one of the commands, with the example installed in a folder of its own."""
    folder = tmp_path_factory.mktemp("embedding")
    project = shutil.copytree(EXAMPLE, folder / "project")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", folder / "site"]
    subprocess.run([*pip, project], check=True)
    paths = filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}

    def run(name, *arguments, text=None):
        command = [Path(sysconfig.get_path("scripts"), name), *arguments]
        done = subprocess.run(command, input=text, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_stock_xdsl_opt_lays_out_and_plans_an_outside_op(tool):
    passes = "layline-simplify,layline-assign-layouts{target=sorter}"
    text = tool("xdsl-opt", MODEL, "-p", f"{passes},layline-bufferize,layline-plan-memory")
    columns = "tensor<64x32xf32, #layout.tiled<(d1, d0)>>"
    assert f"along 0 : {columns} -> {columns}" in text
    assert text.count("memory.buffer ") == 3
    assert "memory.arena alignment 64 : memref<16384xi8>" in text  # Room for two of the three.
    run = tool("layline", "run", "-", "--target", "reference", "--json", text=text)
    assert json.loads(run)["results"]["out0"]["shape"] == [64, 32]


def test_an_outside_target_gets_the_optimum_and_the_right_answer(tool):
    def run(strategy):
        options = "--target", "sorter", "--layout", strategy, "--check", "--json"
        return json.loads(tool("layline", "run", MODEL, *options))

    optimal, local = run("optimal"), run("local")
    assert optimal["check"]["passed"] and local["check"]["passed"]
    assert (optimal["conversions"], local["conversions"]) == (2, 4)


def test_an_outside_op_may_have_dynamic_sizes(tool):
    text = """
    func.func @main(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
      %y = sorter.sort %x along 0 : tensor<?x8xf32> -> tensor<?x8xf32>
      %z = sorter.sort %y along 0 : tensor<?x8xf32> -> tensor<?x8xf32>
      return %z : tensor<?x8xf32>
    }"""
    options = "--target", "sorter", "--shape", "arg0=13x8", "--check", "--json"
    report = json.loads(tool("layline", "run", "-", *options, text=text))
    assert report["check"]["passed"] and report["conversions"] == 2


PROGRAM = """
"other.global"() {note = "kept"} : () -> ()
func.func @main(%x: tensor<8x16xf32>, %mask: tensor<8x16xi1>, %w: tensor<16x16xf32>)
    -> tensor<8x16xf32> {
  %zero = arith.constant 0.0 : f32
  %seed = "other.seed"() {note = "unused, but may have effects"} : () -> i32
  "other.log"(%zero) ({
    "other.inner"() {note = [1, 2]} : () -> ()
  }) : (f32) -> ()
  %empty = tensor.empty() : tensor<8x16xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<8x16xf32>) -> tensor<8x16xf32>
  %a = linalg.matmul ins(%x, %w : tensor<8x16xf32>, tensor<16x16xf32>)
      outs(%zeros : tensor<8x16xf32>) -> tensor<8x16xf32>
  BETWEEN
  %c = linalg.matmul ins(%b, %w : tensor<8x16xf32>, tensor<16x16xf32>)
      outs(%zeros : tensor<8x16xf32>) -> tensor<8x16xf32>
  return %c : tensor<8x16xf32>
}"""
ON_SCALARS = PROGRAM.replace("BETWEEN", "%b = math.tanh %a : tensor<8x16xf32>")
ON_TENSORS = PROGRAM.replace(
    "BETWEEN",
    """%b = "other.shuffle"(%a) <{rounds = 3}> ({
      "other.peek"(%x) : (tensor<8x16xf32>) -> ()
    }) : (tensor<8x16xf32>) -> tensor<8x16xf32>""",
)

SIMPLIFY = "layline-simplify"
BUFFERS = f"{SIMPLIFY},layline-assign-layouts,layline-bufferize"
PIM = f"{SIMPLIFY},layline-pim-prepare,layline-assign-layouts{{target=pim}}"
BEFORE = {
    "layline-assign-layouts": SIMPLIFY,
    "layline-bufferize": SIMPLIFY,
    "layline-plan-memory": BUFFERS,
    "layline-cpu-schedule": BUFFERS,
    "layline-trainium-tile": f"{SIMPLIFY},layline-assign-layouts{{target=trainium}}",
    "layline-pim-schedule": PIM,
    "layline-pim-commands": f"{PIM},layline-pim-schedule",
}
OPTIONS = {"layline-unpad": "{mask=1}", "layline-set-precision": "{precision=bf16}"}

# These end in code for a machine, or in buffers, so they must refuse what they cannot lower.
NEED_KNOWN_OPS = {"layline-trainium-tile", "layline-trainium-synchronize", "layline-to-trainium"}
NEED_KNOWN_TENSOR_OPS = NEED_KNOWN_OPS | {
    "layline-bufferize",
    "layline-plan-memory",
    "layline-cpu-schedule",
    "layline-to-cpu",
}
BEFORE["layline-trainium-synchronize"] = BEFORE["layline-trainium-tile"] + ",layline-trainium-tile"


def unknown_ops(module):
    return [
        (op.attributes, op.properties, op.operand_types, op.result_types, op.location)
        for op in module.walk()
        if isinstance(op, UnregisteredOp)
    ]


@pytest.mark.parametrize("on_tensors", [False, True], ids=["scalars", "tensors"])
@pytest.mark.parametrize("name", PASSES)
def test_unknown_ops_stay_intact_or_are_refused_by_name(name, on_tensors):
    context = layline.context(allow_unregistered=True)
    module = layline.parse(ON_TENSORS if on_tensors else ON_SCALARS, context)
    passes = [BEFORE.get(name, ""), name + OPTIONS.get(name, "")]
    if name in (NEED_KNOWN_TENSOR_OPS if on_tensors else NEED_KNOWN_OPS):
        with pytest.raises(layline.LaylineError, match=r"<input>:\d+:\d+: error: .*other\.\w+"):
            apply_passes(module, passes)
        return
    result = apply_passes(module, passes)
    assert len(unknown_ops(module)) == 4 + 2 * on_tensors
    assert unknown_ops(result) == unknown_ops(module)
    layline.parse(to_text(result), context)
