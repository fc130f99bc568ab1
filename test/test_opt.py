"""layline-opt as a command."""

import re
import subprocess
import sys
from dataclasses import dataclass

import pytest
from support import MODELS, assert_close, evaluate, load_case
from xdsl.passes import ModulePass

from layline import plugin
from layline.dialects.diagnostics import remark
from layline.opt import main

GOOD = "%c = arith.constant dense<[1, 2, 3]> : tensor<3xi32>\n"
BAD = "%e = tensor.empty() : tensor<?xf32>\n"


@dataclass(frozen=True)
class RemarkingPass(ModulePass):
    name = "remarking"

    def apply(self, ctx, op):
        remark(op.body.block.first_op, "chose 4 tiles")


@pytest.fixture
def opt(tmp_path, capsys, monkeypatch):
    """Runs the command on a text, giving its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(text, *arguments):
        (tmp_path / "in.mlir").write_text(text)
        return main(["in.mlir", *arguments]), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "text",
    [
        BAD.strip() + " // expected-error {{dynamic sizes}}",
        "// expected-error @+2 {{dynamic sizes}}\n\n" + BAD,
        "// expected-error@below {{dynamic sizes}}\n" + BAD,
        BAD + "// expected-error @above {{dynamic sizes}}",
        BAD + "// expected-error-re @-1 {{needs {{[0-9]+}} dynamic}}",
        GOOD + "// -----\n// expected-error @+1 {{expected an operation}}\n)",
    ],
)
def test_expected_errors(opt, text):
    status, _, errors = opt(text, "--verify-diagnostics", "--split-input-file")
    assert (status, errors) == (0, "")


def test_errors_that_differ_from_the_expected(opt):
    status, _, errors = opt("// expected-error {{dynamic}}\n" + BAD, "--verify-diagnostics")
    assert status == 1
    assert "in.mlir:2:1: error: unexpected error: 'tensor.empty' op" in errors
    assert 'in.mlir:1:4: error: expected error "dynamic" was not produced' in errors


def test_without_expectations_errors_are_printed_as_xdsl_opt_does(opt):
    status, output, _ = opt(BAD, "--verify-diagnostics")
    assert status == 0 and "needs 1 dynamic sizes" in output


def test_remarks(opt, monkeypatch):
    monkeypatch.setitem(plugin.PASSES, "remarking", lambda: RemarkingPass)
    assert opt(GOOD, "-p", "remarking")[2] == ""
    assert opt(GOOD, "-p", "remarking", "--remarks")[2] == "in.mlir:1:1: remark: chose 4 tiles\n"
    for count, status in ((4, 0), (5, 1)):
        text = f"// expected-remark @below {{{{{count} tiles}}}}\n{GOOD}"
        assert opt(text, "-p", "remarking", "--verify-diagnostics")[0] == status


def test_a_failure_leaves_the_output_alone(opt, tmp_path):
    (tmp_path / "out.mlir").write_text("precious")
    status, _, errors = opt(f"{GOOD}// -----\n{BAD}", "--split-input-file", "-o", "out.mlir")
    assert status == 1 and errors.startswith("in.mlir:3:1: error: ") and BAD in errors
    assert (tmp_path / "out.mlir").read_text() == "precious"
    assert opt(GOOD, "-o", "out.mlir")[0] == 0
    assert GOOD in (tmp_path / "out.mlir").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-p", "layline-fsue"], "did you mean layline-fuse"),
        (["-p", "layline-generalize{x=1}"], "layline-generalize"),
        (["-p", "cse{"], "pipeline"),
        (["-t", "{"], "error"),
        (["-p", "cse", "--print-after", "dce"], "not in the pipeline"),
        (["-o", "missing/out.mlir"], "cannot write"),
    ],
)
def test_mistaken_options(opt, arguments, message):
    status, output, errors = opt(GOOD, *arguments)
    assert (status, output) == (1, "") and message in errors


def test_printing_and_timing_inside_a_pipeline(opt):
    text = (MODELS / "mlp.mlir").read_text()
    options = ["--print-after", "layline-generalize", "--time-passes", "--elide-constants"]
    status, output, errors = opt(text, "-p", "layline-simplify", *options)
    assert status == 0
    assert errors.count("// IR after") == 1 and "Pass layline-fuse took" in errors
    assert "dense_resource<__elided__>" in output
    blobs = re.findall(r'"0x([0-9A-F]+)"', output)
    assert all(len(blob) // 8 - 1 <= 16 for blob in blobs)  # Words, less the alignment.
    assert opt(output)[0] == 0


def test_list_passes(capsys):
    assert main(["--list-passes"]) == 0
    listed = capsys.readouterr().out
    assert all(name in listed for name in [*plugin.PASSES, "canonicalize"])


@pytest.mark.parametrize("module", ["layline.opt", "xdsl.tools.xdsl_opt"])
def test_folded_weights_survive_a_pipe(module):
    command = [sys.executable, "-m", module, "-p", "layline-generalize,layline-fold-constants"]
    source = (MODELS / "mlp.mlir").read_text()
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=True)
    assert "linalg.transpose" not in done.stdout
    inputs, expected = load_case("mlp")
    assert_close(evaluate(done.stdout, inputs), expected)
