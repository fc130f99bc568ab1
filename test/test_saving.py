"""`Model.save`, `layline.load`, and models in other processes."""

import io
import json
import multiprocessing
import pickle
import random
import subprocess
import sys
import zipfile
from concurrent.futures import ProcessPoolExecutor
from operator import call
from pathlib import Path

import numpy as np
import pytest
from support import MODELS, assert_close, evaluate, load_case

import layline
from layline import saving
from layline.cli import main
from layline.targets.cpu.llvm.compiler import Compiler

LOOKUP = """
func.func @main(%at: index, %total: tensor<4xf32>) -> (f32, tensor<4xf32>) {
  %table = arith.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
  %next = arith.addf %total, %table : tensor<4xf32>
  %one = tensor.extract %next[%at] : tensor<4xf32>
  return %one, %next : f32, tensor<4xf32>
}
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.layline"


def edit_manifest(path, change):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name == "manifest.json":
                manifest = json.loads(data)
                change(manifest)
                data = json.dumps(manifest)
            new.writestr(name, data)


def make_stale(manifest):
    manifest["native"] = {"runtime": "older"}


@pytest.mark.parametrize("case", ["mlp_bf16", "bert_dynamic.1", "resnet_stack"])
def test_loading_compiles_nothing_and_a_stale_file_is_recompiled(case, path, monkeypatch):
    inputs, expected = load_case(case)
    model = layline.compile(MODELS / f"{case.split('.')[0]}.mlir")
    model.save(path)
    with monkeypatch.context() as patch:
        patch.setenv("LAYLINE_CACHE_DIR", str(path.parent / "empty"))
        patch.delattr(Compiler, "object_code")
        loaded = layline.load(path)
    assert_close(loaded(*inputs), model(*inputs), tolerance=0)
    assert loaded.statistics() == model.statistics()
    assert saving.to_bytes(loaded) == path.read_bytes()
    assert_close(evaluate(loaded.module, inputs), expected)
    edit_manifest(path, make_stale)
    assert_close(layline.load(path)(*inputs), expected)


@pytest.mark.parametrize("stale", [False, True])
def test_state_and_located_errors_survive(stale, path, tmp_path):
    (tmp_path / "lookup.mlir").write_text(LOOKUP)
    model = layline.compile(tmp_path / "lookup.mlir", state=1, threads=1)
    assert model(2) == 3
    model.save(path)
    if stale:
        edit_manifest(path, make_stale)
    loaded = layline.load(path)
    assert (loaded(2), loaded(2), model(2)) == (6, 9, 6)
    assert list(loaded.state) == [1] and loaded.options.threads == 1
    with pytest.raises(layline.LaylineError, match=r"lookup.mlir:5:\d+: error: .*index"):
        loaded(4)
    with pytest.raises(layline.LaylineError, match=r"lookup.mlir:2:\d+: error: .*expected index"):
        loaded(1.5)


@pytest.mark.parametrize("target", ["reference", "trainium", "pim"])
def test_other_targets(target, path):
    inputs, _ = load_case("mlp")
    model = layline.compile(MODELS / "mlp.mlir", target=target)
    model.save(path)
    assert np.array_equal(layline.load(path)(*inputs), model(*inputs))
    assert np.array_equal(layline.load(path, recompile=True)(*inputs), model(*inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"features": ["future"]}, "lacks future"), ({"triple": "sparc-sun-linux"}, "it is sparc")],
)
def test_another_cpu_is_refused_until_recompiled(change, message, path):
    inputs, expected = load_case("mlp")
    layline.compile(MODELS / "mlp.mlir").save(path)
    edit_manifest(path, lambda manifest: manifest["native"].update(change))
    with pytest.raises(layline.LaylineError, match=f"saved for another CPU: .*{message}"):
        layline.load(path)
    assert_close(layline.load(path, recompile=True)(*inputs), expected)


@pytest.mark.parametrize("recompile", [False, True])
def test_a_ragged_kernel_still_takes_lists(recompile, path):
    kernel = """
    kernel scale(len: i64[B], X: f32[b: B, len[b]]) -> Y: f32[b: B, len[b]] {
      Y[b, i] = 2 * X[b, i]
    }"""
    layline.compile(kernel, weights={0: np.array([2, 1])}).save(path)
    loaded = pickle.loads(pickle.dumps(layline.load(path, recompile=recompile)))
    assert [row.tolist() for row in loaded([[1, 2], [3]])] == [[2, 4], [6]]
    with pytest.raises(layline.LaylineError, match="its lengths call for"):
        loaded([[1], [2, 3]])


def test_files_from_earlier_releases_still_open():
    """Never regenerate these files. Add one when the format or a dialect's syntax changes."""
    paths = sorted((Path(__file__).parent / "saved").glob("*.layline"))
    assert paths
    for path in paths:
        inputs, expected = load_case(path.name.split(".")[0])
        assert_close(layline.load(path, recompile=True)(*inputs), expected)


def test_damage_is_an_error_or_harmless():
    model = layline.compile(LOOKUP, state=1)
    model(0)
    data, rng = saving.to_bytes(model), random.Random(0)
    for size in (0, 3, 50, len(data) // 2, len(data) - 1):
        with pytest.raises(layline.LaylineError, match=r"not a saved|truncated"):
            saving.from_bytes(data[:size])
    directory = data.index(b"PK\x01\x02")
    for place in [*rng.sample(range(directory), 150), *range(directory, len(data), 3)]:
        damaged = bytearray(data)
        damaged[place] ^= 1 << rng.randrange(8)
        try:
            loaded = saving.from_bytes(bytes(damaged))
        except layline.LaylineError as error:
            assert "damaged" in error.message or "not a saved" in error.message
        else:  # Such as a date.
            assert saving.to_bytes(loaded) == data


def test_other_mistakes(path):
    with pytest.raises(layline.LaylineError, match="given by its path, not a NoneType"):
        layline.compile(LOOKUP, target="reference").save(None)
    with pytest.raises(layline.LaylineError, match="cannot read"):
        layline.load(path)
    for other in (MODELS / "mlp.mlir", MODELS / "mlp.npz"):
        with pytest.raises(layline.LaylineError, match="not a saved Layline model"):
            layline.load(other)
    model = layline.compile(LOOKUP)
    with pytest.raises(layline.LaylineError, match="cannot write"):
        model.save(path / "inside")
    for change, message in [
        ({"version": 99}, "upgrade Layline"),
        ({"state": 1}, "damaged"),
        ({"entry": []}, "damaged"),
    ]:
        model.save(path)
        edit_manifest(path, lambda manifest, change=change: manifest.update(change))
        with pytest.raises(layline.LaylineError, match=message):
            layline.load(path)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_take_a_model(method):
    inputs, expected = load_case("bert_layer")
    model = layline.compile(MODELS / "bert_layer.mlir", threads=2)
    model(*inputs)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as workers:
        assert_close(workers.submit(call, model, *inputs).result(60), expected)
        with pytest.raises(layline.LaylineError, match="but got 0"):
            workers.submit(model).result(60)


def test_a_pytorch_model_keeps_its_calling_convention(path):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(8, 20)
            self.register_buffer("calls", torch.ones(1))

        def forward(self, x, extra, scale=1):
            self.calls.add_(1)
            y = self.linear(x + extra["bias"][0]) * scale * self.calls
            return {"y": y, "rest": (None, y.bfloat16(), y.max(1))}

    net, x = Net(), torch.randn(3, 8)
    example = {"x": x, "extra": {"bias": (torch.randn(8), "note")}, "scale": 2}
    model = layline.compile(net, example_inputs=example)
    model.save(path)
    loaded = pickle.loads(pickle.dumps(layline.load(path)))
    assert list(loaded.state) == ["calls"]
    got, wanted = loaded(x[:2], example["extra"], scale=2), model(x[:2], example["extra"], 2)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    assert type(got["rest"][2]) is type(wanted["rest"][2])
    with pytest.raises(layline.LaylineError, match="compiled for scale=2"):
        loaded(x, example["extra"], 3)
    assert torch.equal(loaded(**example)["y"], model(**example)["y"])


def test_processes_share_one_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYLINE_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-m", "layline.cli", "run", MODELS / "mlp.mlir", "--check"]
    runs = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    entries = {path: path.stat().st_ino for path in tmp_path.iterdir()}
    first, second, third, *_ = sorted(entries)
    whole = {path: path.read_bytes() for path in entries}
    first.write_bytes(whole[first][:-1])
    second.write_bytes(whole[third])  # Intact, but made for another key.
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == whole
    assert {path for path in entries if path.stat().st_ino != entries[path]} == {first, second}


def test_the_command_runs_a_saved_model(path, tmp_path, capsys):
    model = layline.compile(LOOKUP, state=1)
    model(0)
    model.save(path)
    np.savez(tmp_path / "io.npz", arg0=2, out0=np.float32(6), out1=np.float32([2, 4, 6, 8]))
    assert main(["run", str(path), "--inputs", str(tmp_path / "io.npz"), "--check"]) == 0
    assert main(["run", str(path), "--check"]) == 0
    assert main(["run", str(path), "--target", "pim"]) == 1
    assert "already compiled, and takes no --target" in capsys.readouterr().err
    assert main(["compile", str(path), "-o", str(tmp_path / "model.o")]) == 1
    assert "this is a ZIP archive" in capsys.readouterr().err
