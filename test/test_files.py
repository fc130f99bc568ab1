import gzip
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import layline
from layline.arrays import read_arrays
from layline.errors import LaylineError
from layline.files import check_output, read_text, replacing

MIB = 1 << 20


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_text_is_read_up_to_its_limit(tmp_path, pack):
    path = tmp_path / "input"
    path.write_bytes(pack(b"x" * MIB))
    assert len(read_text(path, MIB, gunzip=True)) == MIB
    path.write_bytes(pack(b"x" * (MIB + 1)))
    with pytest.raises(LaylineError, match="larger than 1 MiB"):
        read_text(path, MIB, gunzip=True)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate((1 << 40) + 1)
    with pytest.raises(LaylineError, match="larger than 1024 GiB"):
        read_text(tmp_path / "sparse", 1 << 40)


def write(path, text):
    with replacing(path) as scratch:
        scratch.write_text(text)


@pytest.mark.parametrize("name", ["out", "x" * 250])
def test_a_replaced_file_keeps_its_permissions(tmp_path, name):
    path = tmp_path / name
    path.touch(0o600)
    write(path, "new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


def test_ctrl_c_leaves_the_old_file_alone(tmp_path):
    write(tmp_path / "out", "old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "out") as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_two_threads_can_write_one_file(tmp_path):
    with replacing(tmp_path / "out") as scratch, ThreadPoolExecutor() as pool:
        scratch.write_text("last")
        pool.submit(write, tmp_path / "out", "first").result()
    assert (tmp_path / "out").read_text() == "last"


def test_a_gzip_bomb_is_refused_early(tmp_path):
    (tmp_path / "bomb").write_bytes(gzip.compress(bytes(MIB)) * 2000)
    with pytest.raises(LaylineError, match="expands more than 256 times"):
        read_text(tmp_path / "bomb", 1 << 40, gunzip=True)


@pytest.mark.parametrize("name", ["a\0b", "x" * 300, "missing/file", "loop", "."])
def test_a_bad_path_is_one_error(tmp_path, name):
    (tmp_path / "loop").symlink_to("loop/inside")
    uses = [layline.load, layline.parse, read_arrays, check_output, partial(write, text="")]
    for use in uses:
        with pytest.raises(LaylineError, match=r"cannot (read|write|hold a null)"):
            use(tmp_path / name)
