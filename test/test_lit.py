"""Runs each lit test as a pytest case."""

import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
LIT_TESTS = sorted(
    str(path.relative_to(FOLDER)) for path in FOLDER.rglob("*.mlir") if b"RUN:" in path.read_bytes()
)


@pytest.mark.parametrize("name", LIT_TESTS)
def test_lit(name, tmp_path):
    lit = [sys.executable, "-c", "from lit.main import main; main()"]
    command = [*lit, "-v", "-j1", f"-Doutput={tmp_path}", str(FOLDER / name)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)
