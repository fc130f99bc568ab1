"""`layline run`, on the reference target."""

import json

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import MODELS, assert_close, load_case, seeded_inputs

import layline
from layline.cli import main
from layline.comparison import compare
from layline.targets.reference.target import ReferenceTarget
from layline.transforms.target import Executable, Options

MLP = MODELS / "mlp.mlir"
(X,), (Y,) = load_case("mlp")

LOOKUP = """func.func @main(%ids: tensor<50xindex>, %table: tensor<9xf32>) -> tensor<50xf32> {
  %offset = arith.constant OFFSET : index
  %r = tensor.generate {
  ^bb0(%i: index):
    %id = tensor.extract %ids[%i] : tensor<50xindex>
    %row = arith.addi %id, %offset : index
    %value = tensor.extract %table[%row] : tensor<9xf32>
    %root = math.sqrt %value : f32
    tensor.yield %root : f32
  } : tensor<50xf32>
  return %r : tensor<50xf32>
}"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main(["run", "--target", "reference", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("name", ["mlp", "mlp_bf16"])
def test_check_json_and_output(run, name):
    files = MODELS / f"{name}.mlir", "--inputs", MODELS / f"{name}.npz"
    status, out, _ = run(*files, "--check", "--json", "--output", "out.npz")
    report = json.loads(out)
    assert status == 0 and report["check"]["passed"]
    assert report["conversions"] == 0 and report["peak_bytes"] > 0
    saved = np.load("out.npz")["out0"]
    assert saved.dtype == np.float32
    assert_close(saved, load_case(name)[1], report["check"]["tolerance"])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arg0": X, "out0": Y * 1.001}, "check failed: out0 differs at"),
        ({"arg0": X, "out0": Y[1:]}, "out0 has shape"),
        ({"arg0": X * np.nan, "out0": Y * np.nan}, "all NaN"),
        ({"arg0": X, "out1": Y}, "has out1"),
        ({"arg0": X, "out0": np.array("text")}, "has dtype"),
        ({"out0": Y}, "in.npz: error: no array for arg0"),
        ({"x": X}, "in.npz: error: 'x' names no argument"),
        ({"arg0": X.T}, "error: arg0 has shape"),
        ({"arg0": np.array([{}])}, "cannot read as .npz"),
    ],
)
def test_a_failure_is_one_message_and_writes_nothing(run, tmp_path, arrays, message):
    np.savez("in.npz", **arrays)
    status, out, error = run(MLP, "--inputs", "in.npz", "--check", "--output", "out.npz")
    assert (status, out) == (1, "") and message in error
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.parametrize("name", ["in.npz", "in.safetensors"])
@pytest.mark.parametrize(
    "content", [b"", b"not an archive", (MODELS / "mlp.npz").read_bytes()[:900]], ids=len
)
def test_a_damaged_file_is_named(run, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    status, _, error = run(MLP, "--inputs", name)
    assert status == 1 and error.startswith(f"{name}: error: cannot read")


def test_weights_keep_their_numbers(run):
    data = np.load(MODELS / "jax_mlp.npz")
    np.savez("weights.npz", arg1=data["arg1"])
    np.savez("rest.npz", **{name: data[name] for name in data if name != "arg1"})
    arguments = "--weights", "weights.npz", "--inputs", "rest.npz", "--check"
    status, out, _ = run(MODELS / "jax_mlp.mlir", *arguments)
    assert status == 0 and "matches rest.npz" in out


def test_seeded_inputs_follow_shape_and_repeat(run, tmp_path):
    for name in ("a.npz", "b.npz"):
        shapes = "--shape", "arg0=2x7", "--shape", "1=2x7"
        assert run(MODELS / "bert_dynamic.mlir", *shapes, "--check", "--output", name)[0] == 0
    assert (tmp_path / "a.npz").read_bytes() == (tmp_path / "b.npz").read_bytes()
    assert np.load("a.npz")["out0"].shape == (2, 7, 32)


def test_seeded_indices_cover_their_table_and_roots_are_real():
    ids, table = seeded_inputs(layline.parse(LOOKUP.replace("OFFSET", "0")))
    assert set(ids) == set(range(9)) and (table > 0).all()


@pytest.mark.parametrize(("offset", "status"), [(5, 0), (8, 0), (9, 1)])
def test_seeded_indices_shrink_until_the_model_accepts_them(run, tmp_path, offset, status):
    (tmp_path / "m.mlir").write_text(LOOKUP.replace("OFFSET", str(offset)))
    outcome, _, error = run("m.mlir")
    assert outcome == status and ("m.mlir:7:5: error: index" in error) == bool(status)


@pytest.mark.parametrize(
    ("actual", "expected", "matches"),
    [
        ([1.00005, np.nan, -np.inf], [1, np.nan, -np.inf], True),
        ([1.0002], [1], False),
        ([np.nan, 1], [1, 1], False),
        ([np.inf, 1], [-np.inf, 1], False),
        ([np.inf, 2], [np.inf, 1], False),
        ([], [], True),
    ],
)
def test_comparing_floats(actual, expected, matches):
    assert (compare(np.float32(actual), np.float32(expected)).mismatch is None) == matches


def test_integers_must_be_equal():
    assert compare(np.array([2**60]), np.array([2**60 + 1]), tolerance=0.1).mismatch


class Simulator(ReferenceTarget):
    """Takes every option, and returns results as coarse as bf16's."""

    extra_options = frozenset({"precision", "timing_only", "trace", "resident"})

    def load(self, module, entry, options):
        self.options, exact = options, super().load(module, entry, options)

        class Coarse(Executable):
            def __call__(self, *arguments):
                return None if options.timing_only else exact(*arguments) * np.float32(1.004)

            def statistics(self):
                return {"cycles": 1234567, "predicted_cycles": 1200000.5}

            def working_dtypes(self):
                return [np.dtype(bfloat16)]

        return Coarse()


def test_a_simulator_gets_its_options_and_reports_cycles(run, monkeypatch):
    target, model = Simulator(), MODELS / "jax_mlp.mlir"
    monkeypatch.setattr("layline.building.find_target", lambda name: target)
    data = np.load(MODELS / "jax_mlp.npz")
    np.savez("w.npz", arg1=data["arg1"])
    options = "--weights", "w.npz", "--resident", "arg3,2", "--trace", "t", "--precision", "bf16"
    status, out, _ = run(model, *options, "--timing-only")
    assert status == 0 and "simulated: cycles 1234567, predicted cycles 1200000.5" in out
    assert target.options == Options(precision="bf16", timing_only=True, trace="t", resident=(1, 2))
    assert "no results" in run(model, "--timing-only", "--check")[2]
    assert "tolerance 0.03" in run(model, "--inputs", MODELS / "jax_mlp.npz", "--check")[1]


def test_a_dump_neither_overwrites_the_model_nor_goes_missing(tmp_path, capsys):
    model, text = tmp_path / "same.mlir", "func.func @main(%x: f32) -> f32 { return %x : f32 }"
    model.write_text(text)
    assert main(["run", str(model), "--dump-problem", str(model)]) == 1
    assert "this input would be overwritten" in capsys.readouterr().err
    assert model.read_text() == text
    dump = str(tmp_path / "problem.json")
    assert main(["run", str(model), "--target", "reference", "--dump-problem", dump]) == 1
    assert "no problem to dump" in capsys.readouterr().err
