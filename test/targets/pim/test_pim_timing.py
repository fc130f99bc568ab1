"""Traces, machine files and `layline simulate`.

The expected cycles are what AttAcc's and AiM's own simulators report for the same commands.
"""

import gzip
import json

import pytest
from pim_support import MACHINES, einsum, machine_file, normal

import layline
from layline.cli import main
from layline.targets.pim.machine import load_machine

EVERY = "0xffffffff"
DOT = [f"AiM WR_GB 64 0 {EVERY}", f"AiM WR_BIAS 0 {EVERY}", f"AiM MAC_ABK 64 {EVERY} 0"]


def at(opcode, bank=0, row=0, column=0, channel=0):
    return f"{opcode} {(((channel * 64 + bank) * 16384 + row) * 32 + column) * 32:#x}"


def macs(count, channel=0):
    return [at("PIM_MAC_AB", column=n, channel=channel) for n in range(count)]


@pytest.fixture
def simulate(tmp_path, capsys):
    def run(content, machine="attacc"):
        path = tmp_path / "commands.trace"
        path.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        status = main(["simulate", str(path), "--machine", machine, "--json"])
        printed = capsys.readouterr()
        return json.loads(printed.out) if status == 0 else printed.err

    return run


@pytest.mark.parametrize(
    ("lines", "cycles"),
    [
        (macs(1), 20),
        (macs(33), 252),
        (macs(2048), 16136),
        ([at("PIM_MAC_AB", row=n) for n in range(32)], 2004),
        ([at("PIM_MAC_AB", row=n % 2, column=n // 2) for n in range(64)], 438),
        ([x for n in range(64) for x in (at("PIM_MAC_AB", row=n % 2), at("PIM_BARRIER"))], 4052),
        ([line for channel in range(4) for line in macs(128, channel)], 2894),
        ([at("PIM_MAC_SB", column=n) for n in range(128)], 902),
        ([at("PIM_WR_GB")] * 64, 253),
        ([at("PIM_WR_GB", bank=4 * (n % 4)) for n in range(64)], 127),
        ([at("LD", column=n) for n in range(256)], 1355),
        ([at("ST", column=n) for n in range(32)], 144),
    ],
)
def test_attacc_cycles(simulate, lines, cycles):
    assert simulate(lines)["cycles"] == cycles


@pytest.mark.parametrize(
    ("lines", "cycles"),
    [
        ([], 2),
        ([f"AiM MAC_ABK 64 {EVERY} {row}" for row in range(8)], 1767),
        ([f"AiM EWMUL 64 {EVERY} {row}" for row in range(8)], 1708),
        ([f"AiM RD_MAC 0 {EVERY}"] * 16, 82),
        ([*DOT, f"AiM RD_MAC 0 {EVERY}"], 414),
        ([*DOT, f"AiM AF {EVERY}", f"AiM RD_AF 0 {EVERY}"], 543),
        (["R MEM 0 0 0"] * 64, 216),
        (["W MEM 0 0 0"] * 64, 164),
    ],
)
def test_aim_cycles(simulate, lines, cycles):
    assert simulate([*lines, "AiM EOC"], "gddr6-aim")["cycles"] == cycles


def test_a_machine_file_changes_the_rules(simulate, tmp_path):
    unlimited = machine_file(tmp_path, "attacc", nCCDAB=4)
    assert simulate(macs(2048), unlimited)["cycles"] == 11730
    assert simulate(macs(2048), machine_file(tmp_path, "attacc", nREFI=0))["cycles"] == 14822


def test_energy_follows_the_commands(simulate):
    report = simulate(macs(32))
    assert report["issued"] == {"ACTAB": 1, "MACAB": 32}
    assert report["energy_nj"] == pytest.approx(64 * 0.901 + 32 * 7.537)


def test_requests_that_fight_over_rows_still_finish(simulate):
    kinds = ("PIM_MAC_PB", "LD", "PIM_MAC_AB", "ST", "PIM_MAC_SB", "PIM_BARRIER", "LD")
    report = simulate([at(kinds[n % 7], bank=n * 5 % 64, row=n % 3) for n in range(700)])
    assert [report["issued"][name] for name in ("MACPB", "MACAB", "MACSB", "WR")] == [100] * 4


def test_traces_as_people_save_them(simulate):
    clean = "\n".join(macs(33))
    messy = "\ufeff# title\r\n\r\n" + clean.lower().replace(" ", ",\t").replace("\n", " # x\r\n")
    assert simulate(messy.encode()) == simulate(gzip.compress(clean.encode())) == simulate(macs(33))


@pytest.mark.parametrize(
    ("machine", "content", "message"),
    [
        ("attacc", ["LD 0", "MAC 0"], ":2:1: error: unknown command 'MAC'"),
        ("attacc", ["LD"], "LD takes address, but has 0 operand(s)"),
        ("attacc", ["LD 0xzz"], ":1:4: error: the address must be a decimal or 0x number"),
        ("attacc", ["LD 0x400000000"], "must be from 0x0 to 0x3ffffffff"),
        ("attacc", ["LD -32"], "must be from 0 to"),
        ("attacc", [""], "the trace holds no commands"),
        ("attacc", ["AiM EOC"], "this machine's commands are LD, ST"),
        ("attacc", ["LD " + "0" * 5000], "4096 characters"),
        ("attacc", b"\xff\xfe", "must be UTF-8 text"),
        ("attacc", gzip.compress(b"LD 0\n" * 99)[:-9], "cannot read"),
        ("gddr6-aim", DOT, "the trace must end with 'AiM EOC'"),
        ("gddr6-aim", ["AiM EOC", "AiM SYNC"], ":2:1: error: a command follows 'AiM EOC'"),
        ("gddr6-aim", ["AiM AF 0"], "the mask must be from 1"),
        ("gddr6-aim", ["R MEM 0 16 0"], "the bank must be from 0 to 15"),
        ("gddr6-aim", ["AiM WR_ABK 0 3 0"], "must select one channel"),
    ],
)
def test_malformed_traces(simulate, machine, content, message):
    assert message in simulate(content, machine)


@pytest.mark.parametrize("machine", MACHINES)
def test_a_written_trace_takes_the_reported_time(simulate, tmp_path, machine):
    path = tmp_path / "kernel.trace.gz"
    options = {"machine": machine, "resident": 0, "trace": path, "timing_only": True}
    model = layline.compile(einsum("bnk,bk->bn", b=19, n=700, k=128), target="pim", **options)
    model(*normal((19, 700, 128), (19, 128)), *normal((19, 700), dtype="f4"))
    assert simulate(path.read_bytes(), machine)["cycles"] == model.statistics()["device_cycles"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": '"upmem"'}, "'kind' must be one of"),
        ({"format": '"f8"'}, "'format' must be one of"),
        ({"bank_groups": 3}, "must be a power of two"),
        ({"nREFI": 400}, "too little time between refreshes"),
        ({"nMODCH": 3}, "unknown setting 'nMODCH'"),
    ],
)
def test_invalid_machines(tmp_path, settings, message):
    with pytest.raises(layline.LaylineError, match=message):
        load_machine(machine_file(tmp_path, "attacc", **settings))
