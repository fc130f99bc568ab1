"""Each kind of machine's DRAM commands, and the least delay between two of them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from layline.targets.pim.machine import AIM, ATTACC, HBM_PIM, Machine

CHANNEL, PSEUDO_CHANNEL, RANK, GROUP, BANK = range(5)
LEVELS = 5

ONE_BANK, ALL_BANKS, SAME_BANK, BANK_PAIR, NO_BANK = range(5)
"""Where a command needs its row open: the third is one bank of every group, and the fourth is
one bank of every pseudo-channel."""

# The controller's own commands. Reach `r` is opened by command `2r` and closed by `2r + 1`.
_ROW_COMMANDS = "ACT PRE ACTAB PREA ACTSB PRESB ACTPB PREPB REF"
ACT, PRE, PREA, REF, MODE, RD, WR, BARRIER, IDLE = 0, 1, 3, 8, 9, 10, 11, 12, 13


class Command(NamedTuple):
    reach: int = NO_BANK
    latency: int = 0
    """From its issue until its data has arrived."""
    on_bus: bool = False
    banks_read: float = 0
    banks_written: float = 0
    macs: float = 0
    """As a share of an all-bank MAC."""
    registers: bool = False
    """AiM: whether it needs the channel in register mode."""
    blocks: bool = False
    """AiM: whether the next instruction waits for its result."""


class Rule(NamedTuple):
    """Within one unit of `level`, none of `later` comes within `delay` of one of `earlier`."""

    level: int
    earlier: str
    later: str
    delay: int


def commands_of(machine: Machine) -> dict[str, Command]:
    """In the order of their numbers."""
    t = machine.timing
    read, write = t["nCL"] + t["nBL"], t["nCWL"] + t["nBL"]
    shared = dict.fromkeys([*_ROW_COMMANDS.split(), "MODE"], Command()) | {
        "RD": Command(ONE_BANK, read, on_bus=True, banks_read=1),
        "WR": Command(ONE_BANK, write * (machine.kind != ATTACC), on_bus=True, banks_written=1),
        "BARRIER": Command(blocks=True),
        "IDLE": Command(),
    }
    if machine.kind == ATTACC:
        return shared | {
            "MACAB": Command(ALL_BANKS, macs=1),
            "MACSB": Command(SAME_BANK, macs=1 / machine.banks_per_group),
            "MACPB": Command(BANK_PAIR, macs=machine.pseudo_channels / machine.banks),
            **dict.fromkeys(("WRGB", "MVSB", "MVGB"), Command(on_bus=True)),
            **dict.fromkeys(("SFM", "SETM", "SETH"), Command()),
        }
    if machine.kind == HBM_PIM:
        return shared | {
            "EXEC": Command(ALL_BANKS, macs=1),
            "STORE": Command(ALL_BANKS, write, banks_written=machine.cores),
            "WRALL": Command(ALL_BANKS, write, on_bus=True),
            "WRREG": Command(ALL_BANKS, write, on_bus=True),
            "RDREG": Command(ALL_BANKS, read, on_bus=True),
        }
    to_register = Command(NO_BANK, t["nCWLREG"] + t["nBL"], on_bus=True, registers=True)
    from_register = to_register._replace(latency=t["nCLREG"] + t["nBL"], blocks=True)
    return shared | {
        "MACAB": Command(ALL_BANKS, 1, macs=1),
        "MAC": Command(ONE_BANK, 1, macs=1 / machine.banks),
        "AF": Command(ALL_BANKS, 1, banks_read=machine.banks),
        "EWMUL": Command(ALL_BANKS, 1, macs=1 / 2, banks_written=machine.bank_groups),
        "RDCP": Command(ONE_BANK, 1, banks_read=1),
        "WRCP": Command(ONE_BANK, 1, banks_written=1),
        "WRAB": Command(ALL_BANKS, write + t["nRP"], on_bus=True, banks_written=machine.banks),
        "WRGB": to_register,
        "WRMAC": to_register,
        "RDMAC": from_register,
        "RDAF": from_register,
    }


def rules_of(machine: Machine) -> list[Rule]:
    own = {ATTACC: _attacc_rules, HBM_PIM: _hbm_pim_rules, AIM: _aim_rules}[machine.kind]
    return [*_dram_rules(machine.timing), *own(machine.timing)]


def _write_recovery(t: Mapping[str, int]) -> int:
    return t["nCWL"] + t["nBL"] + t["nWR"]


def _row_cycle(t: Mapping[str, int], level: int, act: str, pre: str, read: str) -> Iterator[Rule]:
    yield Rule(level, act, act, t["nRC"])
    yield Rule(level, act, pre, t["nRAS"])
    yield Rule(level, act, read, t["nRCDRD"])
    yield Rule(level, read, pre, t["nRTP"])
    yield Rule(level, pre, act, t["nRP"])


def _dram_rules(t: Mapping[str, int]) -> Iterator[Rule]:
    yield from _row_cycle(t, BANK, "ACT", "PRE", "RD")
    yield Rule(BANK, "ACT", "WR", t["nRCDWR"])
    yield Rule(BANK, "WR", "PRE", _write_recovery(t))
    yield Rule(PSEUDO_CHANNEL, "PREA", "ACT", t["nRP"])
    for level, suffix in ((RANK, "S"), (GROUP, "L")):
        yield Rule(level, "ACT", "ACT", t[f"nRRD{suffix}"])
        yield Rule(level, "WR", "RD", t["nCWL"] + t["nBL"] + t[f"nWTR{suffix}"])


def _hbm_rules(t: Mapping[str, int], bus: str, mac: str) -> Iterator[Rule]:
    activates = "ACT ACTAB ACTSB ACTPB"
    yield Rule(CHANNEL, activates, _ROW_COMMANDS, 2)  # An activate takes two cycles to send.
    yield Rule(PSEUDO_CHANNEL, "REF", activates, t["nRFC"])
    yield from _row_cycle(t, CHANNEL, "ACTAB", "PREA", mac)
    yield Rule(PSEUDO_CHANNEL, bus, bus, t["nBL"])
    yield Rule(RANK, bus, bus, t["nCCDS"])
    yield Rule(GROUP, bus, bus, t["nCCDL"])


def read_to_write(t: Mapping[str, int]) -> int:
    """HBM's bus rests for a cycle, and then carries the write's preamble for another."""
    return t["nCL"] + t["nBL"] + 2 - t["nCWL"]


def _attacc_rules(t: Mapping[str, int]) -> Iterator[Rule]:
    yield from _hbm_rules(t, "RD WR WRGB MVSB MVGB", "MACAB")
    yield Rule(RANK, "RD", "WR", read_to_write(t))
    # The softmax unit sits beyond the bus, so its command waits for no transfer.
    for level, name in ((PSEUDO_CHANNEL, "nBL"), (RANK, "nCCDS"), (GROUP, "nCCDL")):
        yield Rule(level, "SFM", "RD WR WRGB MVSB MVGB", t[name])
    yield Rule(CHANNEL, "MACAB", "MACAB", t["nCCDAB"])
    yield Rule(CHANNEL, "MACSB", "MACSB", t["nCCDSB"])
    yield from _row_cycle(t, BANK, "ACTSB", "PRESB", "MACSB")
    yield from _row_cycle(t, BANK, "ACTPB", "PREPB", "MACPB")
    for level, name in ((CHANNEL, "nBL"), (RANK, "nCCDS"), (GROUP, "nCCDL")):
        yield Rule(level, "MACPB", "MACPB", t[name])


def _hbm_pim_rules(t: Mapping[str, int]) -> Iterator[Rule]:
    """Cores are stepped by ordinary reads and writes, which reach every bank group at once."""
    reads, writes, wide = "RD RDREG EXEC", "WR WRREG WRALL STORE", "EXEC STORE WRALL"
    yield from _hbm_rules(t, f"{reads} {writes}", reads)
    yield Rule(CHANNEL, wide, f"{reads} {writes}", t["nCCDL"])
    yield Rule(CHANNEL, f"{reads} {writes}", wide, t["nCCDL"])
    yield Rule(CHANNEL, "ACTAB", writes, t["nRCDWR"])
    yield Rule(CHANNEL, reads, writes, read_to_write(t))
    yield Rule(CHANNEL, "WRREG WRALL STORE", reads, t["nCWL"] + t["nBL"] + t["nWTRL"])
    yield Rule(CHANNEL, writes, "PREA", _write_recovery(t))
    yield Rule(CHANNEL, "ACT", "PREA", t["nRAS"])
    yield Rule(CHANNEL, "PRE PREA", "ACTAB REF", t["nRP"])


def _aim_rules(t: Mapping[str, int]) -> Iterator[Rule]:
    def channel(earlier: str, later: str, delay: int) -> Rule:
        return Rule(CHANNEL, earlier, later, delay)

    def both_ways(first: str, second: str, delay: int) -> tuple[Rule, Rule]:
        return channel(first, second, delay), channel(second, first, delay)

    results, burst = "RDMAC RDAF", t["nBL"]
    reads, writes = f"RD MAC RDCP MACAB {results}", "WR WRCP WRAB WRGB WRMAC"
    yield channel(f"RD {results}", f"RD {results}", burst)
    yield channel("WR WRAB WRGB WRMAC", "WR WRAB WRGB WRMAC", burst)
    yield channel(reads, reads, t["nCCDS"])
    yield channel(writes, writes, t["nCCDS"])
    yield from both_ways(f"{reads} EWMUL", f"{results} MACAB EWMUL", t["nCCDL"])
    yield from both_ways("WR WRCP WRAB WRMAC EWMUL", "WRAB WRMAC EWMUL", t["nCCDL"])
    yield Rule(GROUP, "RD MAC RDCP", "RD MAC RDCP", t["nCCDL"])
    yield Rule(GROUP, "WR WRCP", "WR WRCP", t["nCCDL"])

    # The bus turns round between the end of one transfer's data and the start of the next's.
    for read, read_latency in (("RD", t["nCL"]), (results, t["nCLREG"])):
        for write, write_latency in (("WR WRAB", t["nCWL"]), ("WRGB WRMAC", t["nCWLREG"])):
            yield channel(read, write, read_latency + burst + t["nRTW"] - write_latency)
    yield channel("WR", results, t["nCWL"] + burst + t["nWTRL"])
    yield channel("WRAB", f"RD {results}", t["nCWL"] + burst + t["nWTRL"])
    yield channel("WRGB", f"RD {results}", t["nCWLREG"] + burst + t["nWTRS"])
    yield channel("WRMAC", f"RD {results}", t["nCWLREG"] + burst + t["nWTRL"])

    for command, name, level in (
        ("RD", "nRCDRD", BANK),
        ("WR", "nRCDWR", BANK),
        ("MAC", "nRCDRDMAC", BANK),
        ("RDCP", "nRCDRDCP", BANK),
        ("WRCP", "nRCDWRCP", BANK),
        ("MACAB", "nRCDRDMAC", CHANNEL),
        ("AF", "nRCDRDAF", CHANNEL),
        ("EWMUL", "nRCDEWMUL", CHANNEL),
        ("WRAB", "nRCDWR", CHANNEL),
    ):
        yield Rule(level, "ACT", command, t[name])
        yield channel("ACTAB", command, t[name])
    for level, close in ((BANK, "PRE"), (CHANNEL, "PREA")):
        yield Rule(level, "RD RDCP MAC", close, t["nRTP"])
        yield Rule(level, "WR WRCP", close, _write_recovery(t))
    yield channel("MACAB AF EWMUL", "PRE PREA", t["nRTP"])
    yield channel("EWMUL", "PRE PREA", t["nCWL"] + t["nWR"])
    yield from both_ways("ACT ACTAB", "ACTAB", t["nRC"])
    yield channel("ACT", "PREA", t["nRAS"])
    yield channel("ACTAB", "PRE PREA", t["nRAS"])
    yield channel("PRE PREA", "ACTAB PREA", t["nRP"])
    yield channel("PREA", "PRE", t["nRP"])
    yield channel("WRAB", "ACT ACTAB", _write_recovery(t) + t["nRP"])
    yield channel("MODE", f"ACT PRE ACTAB PREA {reads} {writes} AF EWMUL", t["nMODCH"])
