"""How commands end: on Ctrl-C, a closed pipe or a full disk. And that `--help` stays light."""

import os
import signal
import subprocess
import sys
from importlib.util import find_spec

import pytest

from layline.cli import COMMANDS

SCRIPT = """
import ctypes, os, signal, sys
from layline.commands.process import exit_status
from layline.files import replacing

def in_native_code():
    print("ready", flush=True)
    lock = ctypes.create_string_buffer(128)
    for _ in range(2):  # The second call never returns, and holds the GIL.
        ctypes.PyDLL(None).pthread_mutex_lock(lock)

def writing():
    with replacing("out") as scratch:
        scratch.write_text("half")
        print("ready", flush=True)
        while True:
            pass

def printing():
    sys.stdin.read()
    print("result")

def with_triton():
    import triton

def short_of_memory():
    bytearray(1 << 60)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(exit_status(globals()[sys.argv[1]]))
"""


def start(command, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", SCRIPT, command], text=True, **pipes | options)


@pytest.mark.skipif(not find_spec("triton"), reason="this build of PyTorch has no Triton")
def test_triton_reports_no_leaks():
    with start("with_triton") as process:
        assert process.communicate() == ("", "")


@pytest.mark.parametrize(("command", "status"), [("in_native_code", -2), ("writing", 130)])
def test_ctrl_c_leaves_no_trace(tmp_path, command, status):
    (tmp_path / "out").write_text("old")
    with start(command, cwd=tmp_path) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        try:
            assert process.communicate(timeout=300) == ("", "")
        finally:
            process.kill()
    assert process.returncode == status
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_closed_pipe_is_no_error():
    with start("printing") as process:
        process.stdout.close()
        process.stdin.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_error():
    with open("/dev/full", "w") as full, start("printing", stdout=full) as process:
        assert process.communicate()[1] == "error: [Errno 28] No space left on device\n"
    assert process.returncode == 1


def test_running_out_of_memory_is_one_error():
    with start("short_of_memory") as process:
        assert process.communicate() == ("", "error: not enough memory\n")


def test_help_loads_no_compiler():
    script = f"""
import contextlib, sys, layline.opt
from layline.cli import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
print(*sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.count("usage: layline") == len(COMMANDS)
    assert {"xdsl", "llvmlite", "numba", "networkx"}.isdisjoint(printed.splitlines()[-1].split())
