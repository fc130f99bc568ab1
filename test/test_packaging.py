"""The wheel holds every source and data file, and works outside the checkout without PyTorch."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = ("dialects", "parser", "solvers", "targets", "transforms")


def shipped_files(folder):
    """The folder's own files: `rglob` does not follow the symlinks in layline/."""
    files = (path for path in (ROOT / folder).rglob("*") if path.is_file())
    return {
        path.relative_to(ROOT).as_posix()
        for path in files
        if not any(part.startswith((".", "__pycache__")) for part in path.relative_to(ROOT).parts)
    }


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("wheel")
    source = tmp_path / "source"
    skipped = shutil.ignore_patterns("__pycache__", "models")
    for folder in ("layline", "test", "benchmarks", *FOLDERS):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=skipped)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    script = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    build = subprocess.run(
        [sys.executable, "-c", script, tmp_path], cwd=source, capture_output=True, text=True
    )
    assert build.returncode == 0, build.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as archive:
        yield archive


def test_the_wheel_holds_every_file_and_nothing_else(wheel):
    packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    mapped = {f"layline/{name}" for folder in FOLDERS for name in shipped_files(folder)}
    assert packed == shipped_files("layline") | mapped


USE = """
import sys
from importlib.metadata import entry_points

sys.modules["torch"] = None  # Importing it now fails.


def command(name, *arguments):
    [script] = entry_points(group="console_scripts", name=name)
    sys.argv = [name, *arguments]
    assert not script.load()()


model = "classifier.mlir"
command("layline", "run", model, "--check")
command("layline", "compile", model, "-o", "model.o", "--machine", "neon")
command("layline-opt", model, "-p", "layline-simplify", "-o", "simple.mlir")
command("xdsl-opt", "sum.mlir", "-p", "layline-to-cpu{machine=avx2}")
paths = [m.__file__ for name, m in sys.modules.items() if name.startswith("layline")]
assert all("unpacked" in path for path in paths), paths
"""

SUM = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.addf %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}
"""


def test_the_wheel_serves_its_commands_and_stock_xdsl_opt(wheel, tmp_path, monkeypatch):
    wheel.extractall(tmp_path / "unpacked")
    shutil.copy(ROOT / "examples" / "classifier.mlir", tmp_path)
    (tmp_path / "sum.mlir").write_text(SUM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "unpacked"))
    use = subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, capture_output=True, text=True)
    assert use.returncode == 0, use.stderr
    assert "matches the reference" in use.stdout and "cpu.loops" in use.stdout
