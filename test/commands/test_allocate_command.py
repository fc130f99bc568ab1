import json
from pathlib import Path

import pytest
from allocation_support import perfect_packing

from layline.cli import main
from layline.solvers.allocation.search import Search

PROBLEM = "id,lower,upper,size\na_1,0,3,4\nb,3,9,4\nc,0,9,8\n"


@pytest.fixture
def allocate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def allocate(flags, text=PROBLEM):
        Path("in.csv").write_text(text)
        return main(["allocate", *flags.split()]), *capsys.readouterr()

    return allocate


@pytest.mark.parametrize(
    "flags",
    [
        "--capacity=12 --input=in.csv --output=out.csv --validate --timeout=1m30s",
        "-capacity 12 -input=in.csv -output out.csv -validate=true --timeout inf",
        "--validate in.csv -o out.csv --minimize_capacity --nocanonical_only --check_dominance=0",
        "in.csv -o out.csv --validate=1 --preordering_heuristics=WAT,TAW --time-limit 2.5",
    ],
)
def test_takes_minimallocs_flags(allocate, flags):
    status, out, err = allocate(flags)
    assert (status, out) == (0, "")
    assert "Elapsed time" in err
    assert "Validation PASS, height 12" in err
    written = "id,lower,upper,size,offset\na_1,0,3,4,8\nb,3,9,4,8\nc,0,9,8,0\n"
    assert Path("out.csv").read_text() == written
    assert allocate("in.csv --capacity 12", written)[1] == written


def test_constraints_from_flags(allocate):
    flags = "in.csv --json --minimize --reserve 0:0x10 --separate a_1 b"
    assert json.loads(allocate(flags)[1])["peak"] == 32
    report = json.loads(allocate("in.csv --json --minimize --bank-size 16 --separate-banks b c")[1])
    assert (report["peak"], report["optimal"], report["offsets"][1]) == (20, True, 16)


def test_infeasible_says_when_and_which_and_writes_nothing(allocate):
    status, out, err = allocate("in.csv --capacity 11 --json -o out.csv")
    report = json.loads(out)
    assert (status, report["status"], report["peak"]) == (1, "infeasible", None)
    assert (report["conflict"]["moment"], report["conflict"]["buffers"]) == (0, ["a_1", "c"])
    assert "in.csv: error: infeasible: at time 0, 12 bytes are alive at once" in err
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("limit", ["--steps 5", "--timeout 0", "--strategy greedy"])
def test_a_timeout_is_not_called_infeasible(allocate, limit):
    rows = [f"x,{b.lower},{b.upper},{b.size}\n" for b in perfect_packing(0, 150).buffers]
    text = "id,lower,upper,size\n" + "".join(rows)
    status, out, err = allocate(f"in.csv --capacity 1024 --json {limit}", text)
    assert (status, json.loads(out)["status"]) == (1, "timeout")
    assert "may still exist" in err


def test_picture_escapes_ids(allocate):
    out = allocate("in.csv --print_solution")[1]
    assert out.count("rectangle node") == 3
    assert r"a\symbol{95}1" in out


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ("--capacity 4", PROBLEM, "name one problem file"),
        ("missing.csv", PROBLEM, "missing.csv: error: cannot read"),
        ("in.csv --separate b z", PROBLEM, "0 buffers have that id"),
        (
            "in.csv",
            "id,lower,upper,size,bank\na,0,1,1,0\n",
            "in.csv:2: error: buffer 'a' is pinned",
        ),
    ],
)
def test_mistakes_are_one_message(allocate, flags, text, message):
    status, _, err = allocate(flags, text)
    assert status == 1
    assert message in err


def test_ctrl_c_keeps_the_lowest_peak_so_far(allocate, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Search, "run", interrupted)
    buffers = perfect_packing(1, 300).buffers
    text = "id,lower,upper,size\n"
    text += "".join(f"{n},{b.lower},{b.upper},{b.size}\n" for n, b in enumerate(buffers))
    assert allocate("in.csv -o out.csv --capacity 1024", text) == (130, "", "")
    assert not Path("out.csv").exists()
    status, out, err = allocate("in.csv -o out.csv --minimize --validate --json", text)
    report = json.loads(out)
    assert status == 0 and report["interrupted"] and not report["optimal"]
    assert f"Validation PASS, height {report['peak']}" in err and Path("out.csv").exists()
