"""Machine files and their errors."""

from dataclasses import replace
from pathlib import Path

import pytest

from layline.errors import LaylineError
from layline.targets.cpu import machine
from layline.targets.cpu.machine import load_machine

AVX2 = (Path(machine.__file__).parent / "machines" / "avx2.toml").read_text()


def test_built_in_machines():
    assert [load_machine(name).vector_bytes for name in ("sse2", "AVX2", "avx512")] == [16, 32, 64]
    assert load_machine() == load_machine("host")
    load_machine().check_runnable()


def test_a_file_saved_on_windows(tmp_path):
    path = tmp_path / "avx2.TOML"
    path.write_bytes(AVX2.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_machine(path) == load_machine("avx2")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("vector_bytes = 32", "vector_bytes = 48", "power of two"),
        ("vector_bytes = 32", "vector_bytes = 64", "32 at most, with the features listed"),
        ("vector_registers = 16", "vector_registers = 32", "16 at most"),
        ("vector_registers = 16", "vector_registers = 8", "between 16 and"),
        ('triple = "x86_64', 'triple = "i386', "must be for one of x86_64"),
        ("fma_units = 2", "fma_units = 0", "between 1 and"),
        ("fma_units = 2", "fma_units = true", "must be an integer"),
        ("fma_units = 2", "fma_units = = 2", "invalid TOML"),
        ("fma_units = 2", "colour = 1\nfma_units = 2", "unknown setting 'colour'"),
        ("vector_registers", "vector_register", "is 'vector_register' meant"),
        ("l1_bandwidth = 64", "l1_bandwidth = nan", "between"),
        ("l2_bytes = 524_288", "l2_bytes = 16384", "at least 'l1_bytes'"),
        ('features = ["avx2"', 'features = ["avx2,sse"', "not a name"),
    ],
)
def test_a_mistake_is_reported_at_its_line(tmp_path, old, new, message):
    path = tmp_path / "mine.toml"
    path.write_text(AVX2.replace(old, new))
    with pytest.raises(LaylineError, match=message) as caught:
        load_machine(path)
    assert caught.value.location.source_line.startswith(new.split("\n")[0])


def test_missing_things(tmp_path):
    with pytest.raises(LaylineError, match="one of avx2, avx512, host"):
        load_machine("avx")
    with pytest.raises(LaylineError, match="cannot read"):
        load_machine(tmp_path / "mine.toml")
    (tmp_path / "mine.toml").write_text(AVX2.replace("fma_units = 2", ""))
    with pytest.raises(LaylineError, match="missing setting 'fma_units'"):
        load_machine(tmp_path / "mine.toml")


def test_a_machine_beyond_the_host_cannot_run():
    with pytest.raises(LaylineError, match="this host lacks future"):
        replace(load_machine(), features=("future",)).check_runnable()
    with pytest.raises(LaylineError, match="it is sparc"):
        replace(load_machine(), triple="sparc-unknown-linux").check_runnable()
