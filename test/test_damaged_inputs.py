"""A slice of `damaged_inputs`, and files that claim more than any limit allows."""

import json
import zipfile

import pytest
from damaged_inputs import CAPTURE, FORMATS, ROOT, is_accepted

import layline
from layline.arrays import read_arrays
from layline.cli import main
from layline.errors import LaylineError
from layline.parser import allocation_problems, layout_problems, pim_traces


@pytest.mark.parametrize("name", FORMATS)
def test_damage_gives_a_result_or_a_located_error(name, tmp_path):
    seeds = range(30 if name.endswith((".lay", ".layline")) else 80)
    assert {is_accepted(name, seed, tmp_path) for seed in seeds} == {True, False}


def test_a_zip_bomb_is_refused_unread(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("arg0.npy", b"")
        archive.getinfo("arg0.npy").file_size = 5 << 30
    with pytest.raises(LaylineError, match="expands by over 4 GiB"):
        read_arrays(tmp_path / "bomb.npz")


def test_weights_of_a_type_that_numpy_lacks(tmp_path):
    header = b'{"arg0": {"dtype": "F8_E4M3", "shape": [1], "data_offsets": [0, 1]}}'
    (tmp_path / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"x")
    with pytest.raises(LaylineError, match="arg0 has the type F8_E4M3"):
        read_arrays(tmp_path / "w.safetensors")


def wide_dump(layouts):
    costs = "".join(f"a;{n};1\n" for n in range(layouts))
    ports = "".join(f"a;{n};x;{n};P\n" for n in range(layouts))
    return f"# operator_costs\n{costs}# tensor_layouts\n{ports}# tensor_transpose_costs\n"


def exclusive_capture(count):
    document = json.loads(CAPTURE)
    problem = document["problem"]
    problem["buffers"] = [problem["buffers"][2] | {"id": n} for n in range(count)]
    pin = problem["constraints"]["pinned_allocations"][0]
    problem["constraints"] = {"pinned_allocations": [pin | {"buffer": n} for n in range(count)]}
    return json.dumps(document)


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (layout_problems.read_problem, json.dumps({"domains": [1 << 16] * 513}), "may add up to"),
        (layout_problems.read_problem, wide_dump(4097), "pairs of layouts"),
        (allocation_problems.read_problem, exclusive_capture(2049), "pairs to separate"),
        (layline.parse, f"kernel k(A: f32[{1 << 40}, {1 << 40}]) -> B: f32[] {{ B = 1 }}", "2.56"),
    ],
    ids=["domains", "dump", "pins", "kernel"],
)
def test_a_small_file_cannot_stand_for_a_vast_problem(read, text, message, tmp_path):
    (tmp_path / "file").write_text(text)
    with pytest.raises(LaylineError, match=message):
        read(tmp_path / "file")


def test_lines_are_counted_before_a_trace_is_read(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pim_traces, "MOST_LINES", 2)
    (tmp_path / "trace").write_text("wrong\n" * 3)
    assert main(["simulate", str(tmp_path / "trace")]) == 1
    assert "may hold 2 lines" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "message"),
    [("--mask=0", "has no padding"), ("--shape=arg0=1000000000", "too many to make up")],
)
def test_options_that_a_ragged_kernel_cannot_follow(option, message, capsys):
    kernel = ROOT / "examples/ragged_softmax.lay"
    assert main(["run", str(kernel), "--target=reference", option]) == 1
    assert message in capsys.readouterr().err
