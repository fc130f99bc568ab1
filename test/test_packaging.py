"""The wheel holds every source and data file, under the names that an editable install gives."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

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


def test_the_wheel_holds_every_file_and_nothing_else(tmp_path):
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
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    mapped = {f"layline/{name}" for folder in FOLDERS for name in shipped_files(folder)}
    assert packed == shipped_files("layline") | mapped
