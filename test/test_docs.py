"""Runs the examples of the README and docs/, and checks their links and the generated reference.

A page's fenced blocks run in order, in a folder that holds `examples/`, `test/models/`, `targets/`
and `model.mlir`, a copy of `examples/classifier.mlir`. The words after a fence say how:

    sh          must succeed. Lines that install, build or benchmark are left out.
    console     `$ COMMAND`, then what it prints. `...` stands for anything, and a number with a
                decimal point for any number. `$ cat FILE` creates a file that is not there.
    python      must succeed. The blocks of a page share their names.
    mlir, lay   must parse and verify, or give the `expected-error`s that they name.
    toml        must parse.
    file=NAME   after the language: is saved under that name for later blocks.
    fragment    after the language: is not run.

Blocks in other languages, or in none, are output and are not run.
"""

import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import tomllib
from pathlib import Path

import pytest

import layline
from layline.reading import parse_text

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]

FENCE = re.compile(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)
NOT_RUN = re.compile(r"(\S*pip|make|git|micromamba|apt-get|source|\S*python\S* -m (pip|venv))\b")
MARKERS = {
    "layline report": "pygraphviz",
    "--draw": "matplotlib",
    "import torch": "torch",
    "transformers": "transformers",
}
"""Text by which an example shows that it needs an optional library."""


def is_run(command):
    program = command.split()[0]
    is_absent_tool = program in ("cc", "mlir-opt") and shutil.which(program) is None
    return not (NOT_RUN.match(command) or "benchmarks/" in command or is_absent_tool)


def shell(command):
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def matches(shown, printed):
    pattern = ""
    for piece in re.split(r"( ?\.\.\. ?|\d+\.\d+(?:e[-+]?\d+)?)", " ".join(shown.split())):
        is_decimal = re.fullmatch(r"\d+\.\d+(e[-+]?\d+)?", piece)
        pattern += ".*?" if "..." in piece else r"[-+.e\d]+" if is_decimal else re.escape(piece)
    return re.fullmatch(pattern, " ".join(printed.split())) is not None


def run_sh(text):
    lines = text.replace("\\\n", " ").splitlines()
    status, printed = shell("\n".join(line for line in lines if line.strip() and is_run(line)))
    assert status == 0, printed


def run_console(text):
    for entry in re.split(r"^\$ ", text.replace("\\\n", " "), flags=re.MULTILINE)[1:]:
        command, _, shown = entry.partition("\n")
        if (listed := re.fullmatch(r"cat (\S+)", command)) and not Path(listed[1]).exists():
            Path(listed[1]).write_text(shown)
        elif is_run(command):
            status, printed = shell(command)
            assert status == 0 or "error" in shown, printed
            assert matches(shown, printed), f"$ {command}\n{printed}"


def run_block(language, text, names):
    if language == "sh":
        run_sh(text)
    elif language == "console":
        run_console(text)
    elif language == "python":
        exec(compile(text, "<example>", "exec"), names)
    elif language == "mlir" and "expected-error" in text:
        Path("expectations.mlir").write_text(text)
        run_sh("layline-opt expectations.mlir --split-input-file --verify-diagnostics")
    elif language in ("mlir", "lay"):
        parse_text(text, f"example.{language}", layline.context())
    elif language == "toml":
        tomllib.loads(text)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("examples", "test/models", "targets"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "examples/classifier.mlir", tmp_path / "model.mlir")
    monkeypatch.chdir(tmp_path)
    tools = [sysconfig.get_path("scripts"), str(Path(sys.executable).parent), os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(tools))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.mark.parametrize("page", PAGES)
def test_examples(page, folder):
    text, names = (ROOT / page).read_text(encoding="utf-8"), {"__name__": "example"}
    for block in FENCE.finditer(text):
        (language, *words), body = block[2].split() or [""], textwrap.dedent(block[3])
        for word in words:
            if word.startswith("file="):
                Path(word.removeprefix("file=")).write_text(body, encoding="utf-8")
        if "fragment" in words:
            continue
        for marker, library in MARKERS.items():
            if marker in body and importlib.util.find_spec(library) is None:
                pytest.skip(f"the rest of the page needs {library}")
        try:
            run_block(language, body, names)
        except Exception as error:
            error.add_note(f"in the block at {page}:{text.count(chr(10), 0, block.start()) + 1}")
            raise


def test_output_is_compared():
    assert matches("a ... took 0.25 s\n2 left", "a b\nc took 17 s 2 left\n")
    assert not matches("2 left", "3 left")
    assert not matches("a ... c", "a b")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in (ROOT / name for name in PAGES):
        prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text("utf-8")))
        for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_reference_is_current():
    generated = runpy.run_path(str(ROOT / "docs/generate_reference.py"))["reference"]()
    is_current = generated == (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert is_current, "run `python docs/generate_reference.py`"
