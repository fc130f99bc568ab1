import json
import subprocess
import sys

import pytest
from layout_support import random_problem

from layline.cli import main
from layline.parser.layout_problems import write_problem


@pytest.fixture
def contest(tmp_path):
    def write(limit):
        nodes = {"intervals": [[0, 2]] * 2, "costs": [[1, 5], [2, 9]], "usages": [[6, 2]] * 2}
        edges = {"nodes": [[0, 1]], "costs": [[0, 1, 1, 0]]}
        path = tmp_path / "contest.json"
        problem = {"nodes": nodes, "edges": edges, "usage_limit": limit}
        path.write_text(json.dumps({"problem": problem}))
        return str(path)

    return write


@pytest.mark.parametrize(
    ("options", "cost", "assignment"), [([], 8, [1, 0]), (["--no-usage-limit"], 3, [0, 0])]
)
def test_the_usage_limit_holds_unless_dropped(contest, capsys, options, cost, assignment):
    assert main(["solve", contest(8), "--json", *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["cost"], report["lower_bound"], report["optimal"]) == (cost, cost, True)
    assert report["assignment"] == assignment


def test_an_infeasible_file_is_an_error(contest, capsys):
    assert main(["solve", contest(3)]) == 1
    error = capsys.readouterr().err
    assert "contest.json: error: infeasible" in error and "node 0, node 1" in error


def test_a_missing_file_is_an_error(tmp_path, capsys):
    assert main(["solve", str(tmp_path / "none")]) == 1
    assert "cannot read: No such file" in capsys.readouterr().err


def test_a_narrow_problem_loads_no_large_library(tmp_path):
    path = tmp_path / "p.json"
    write_problem(random_problem(0, 1000, 4, 6, 2, window=8, impossible=0.02), path)
    script = (
        "import sys; from layline.cli import main; main(['solve', sys.argv[1]]);"
        "assert not {'numba', 'networkx', 'pysat', 'xdsl'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, check=True)
    assert b"(optimal)" in done.stdout
