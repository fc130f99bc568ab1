"""Each folder imports only the folders below it, and `import layline` stays light."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "solvers": set(),
    "dialects": set(),
    "parser": {"dialects", "solvers"},
    "transforms": {"dialects", "solvers"},
    "targets": {"dialects", "parser", "solvers", "transforms"},
}
OPEN_TO_ALL = {"cache", "errors", "files", "interrupts"}
SHARED_BY_PASSES = {"arguments", "compute", "evaluator", "functions", "symbols", "target"}


def imported_names(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def is_allowed(path, name):
    folder = path.parts[0]
    top, *rest = name.split(".")
    if top in MAY_IMPORT:  # Would load the same module a second time, and only in a checkout.
        return False
    if top != "layline":
        return not (folder == "solvers" and top == "xdsl")
    if rest[:1] == ["targets"] and folder == "targets":
        return rest[1:2] in ([], ["common"], [path.parts[1]])
    if rest[:1] == ["transforms"] == [folder] and Path(path.parts[1]).stem in SHARED_BY_PASSES:
        return set(rest[1:2]) <= SHARED_BY_PASSES
    return bool(rest) and rest[0] in {folder, *MAY_IMPORT[folder], *OPEN_TO_ALL}


def forbidden_imports(path, source):
    package = ".".join(["layline", *path.parent.parts])
    return [f"{path}: {n}" for n in imported_names(source, package) if not is_allowed(path, n)]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_folder_keeps_to_its_layer(folder):
    paths = sorted((ROOT / folder).rglob("*.py"))
    assert paths
    found = [forbidden_imports(p.relative_to(ROOT), p.read_text("utf-8")) for p in paths]
    assert [line for lines in found for line in lines] == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("solvers/a.py", "import xdsl.ir"),
        ("dialects/a.py", "from layline import transforms"),
        ("dialects/a.py", "def f():\n  from ..solvers.layout import dp"),
        ("transforms/a.py", "from layline.targets.cpu import target"),
        ("transforms/a.py", "from dialects import nn"),
        ("transforms/compute/a.py", "from layline.transforms.fuse import FusePass"),
        ("parser/a.py", "import layline"),
        ("targets/cpu/a.py", "from layline.targets.reference import target"),
        ("targets/common/a.py", "from layline.targets import cpu"),
    ],
)
def test_a_forbidden_import_is_caught(path, source):
    assert forbidden_imports(Path(path), source)


def test_importing_the_package_loads_no_dependency():
    script = "import sys, layline, layline.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"xdsl", "numpy", "llvmlite", "numba", "rich"}.isdisjoint(loaded)
