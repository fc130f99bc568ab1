"""Converts between streams of commands and the text that other simulators read."""

import gzip
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from layline.errors import LaylineError, Location
from layline.files import replacing
from layline.parser.pim_traces import read_trace
from layline.targets.pim.machine import AIM, ATTACC, BURST_BYTES, HBM_PIM, Machine
from layline.targets.pim.timing import BANK, COLUMN, COMMAND, ROW, TARGET, command_numbers

Path = str | os.PathLike[str]

_HOST = {"LD": "RD", "ST": "WR", "PIM_BARRIER": "BARRIER"}
_ADDRESSED = {
    ATTACC: _HOST
    | {
        "PIM_MAC_AB": "MACAB",
        "PIM_MAC_SB": "MACSB",
        "PIM_MAC_PB": "MACPB",
        "PIM_WR_GB": "WRGB",
        "PIM_MV_SB": "MVSB",
        "PIM_MV_GB": "MVGB",
        "PIM_SFM": "SFM",
        "PIM_SET_MODEL": "SETM",
        "PIM_SET_HEAD": "SETH",
    },
    HBM_PIM: _HOST
    | {
        "PIM_EXEC": "EXEC",
        "PIM_STORE": "STORE",
        "PIM_WR_ALL": "WRALL",
        "PIM_WR_REG": "WRREG",
        "PIM_RD_REG": "RDREG",
    },
}
"""The command of each opcode, in traces whose lines are an opcode and an address."""

_END = "AiM EOC"
_AIM = {
    "R MEM": ("RD", "channel bank row"),
    "W MEM": ("WR", "channel bank row"),
    "R GPR": ("IDLE", "register"),
    "W GPR": ("IDLE", "register"),
    "W CFR": ("IDLE", "setting value"),
    "AiM RD_SBK": ("RD", "register mask bank row"),
    "AiM WR_SBK": ("WR", "register mask bank row"),
    "AiM WR_ABK": ("WRAB", "register mask row"),
    "AiM WR_GB": ("WRGB", "bursts register mask"),
    "AiM WR_BIAS": ("WRMAC", "register mask"),
    "AiM RD_MAC": ("RDMAC", "register mask"),
    "AiM RD_AF": ("RDAF", "register mask"),
    "AiM COPY_BKGB": ("RDCP", "bursts mask bank row"),
    "AiM COPY_GBBK": ("WRCP", "bursts mask bank row"),
    "AiM MAC_SBK": ("MAC", "bursts mask bank row"),
    "AiM MAC_ABK": ("MACAB", "bursts mask row"),
    "AiM AF": ("AF", "mask"),
    "AiM EWMUL": ("EWMUL", "bursts mask row"),
    "AiM EWADD": ("IDLE", "bursts register register"),
    "AiM SYNC": ("BARRIER", ""),
    _END: ("BARRIER", ""),
}
_ACTIVATION_SETTING = 2
_MOST_BURSTS = 1 << 16


def read_stream(path: Path, machine: Machine) -> np.ndarray:
    return (_read_aim if machine.kind == AIM else _read_addressed)(path, machine)


def _address_digits(machine: Machine) -> tuple[int, ...]:
    return machine.channels, machine.banks, machine.rows, machine.columns, BURST_BYTES


def _read_addressed(path: Path, machine: Machine) -> np.ndarray:
    opcodes, numbers = _ADDRESSED[machine.kind], command_numbers(machine)
    digits, pairs = _address_digits(machine), array("q")
    ranges = {"address": range(int(np.prod(digits)))}
    for opcode, (address,), _ in read_trace(path, dict.fromkeys(opcodes, ("address",)), ranges):
        pairs.extend((numbers[opcodes[opcode]], address))
    if not pairs:
        raise LaylineError("the trace holds no commands", Location(str(path)))
    commands, addresses = np.array(pairs).reshape(-1, 2).T
    places = np.unravel_index(addresses, digits)[:-1]
    return np.column_stack([commands, *places, np.ones_like(commands)])


def _mirrored(mask: int, machine: Machine) -> int:
    """In a trace, bit 0 selects the last channel."""
    return int(f"{mask:0{machine.channels}b}"[::-1], 2)


def _read_aim(path: Path, machine: Machine) -> np.ndarray:
    forms = {opcode: fields.split() for opcode, (_, fields) in _AIM.items()}
    everything = (1 << machine.channels) - 1
    ranges = {
        "channel": range(machine.channels),
        "mask": range(1, everything + 1),
        "bank": range(machine.banks),
        "row": range(machine.rows),
        "bursts": range(1, _MOST_BURSTS + 1),
        "register": range(1 << 32),
        "setting": range(3),
        "value": range(1 << 16),
    }
    numbers, rows, activation, ended = command_numbers(machine), array("q"), 0, False
    for opcode, operands, location in read_trace(path, forms, ranges):
        if ended:
            raise LaylineError(f"a command follows '{_END}', which ends a trace", location)
        command, given = _AIM[opcode][0], dict(zip(forms[opcode], operands, strict=True))
        if "channel" in given:
            mask = 1 << given["channel"]
        else:
            mask = 0 if command == "IDLE" else _mirrored(given.get("mask", everything), machine)
        if command == "WRAB" and mask.bit_count() != 1:
            raise LaylineError(f"the mask of {opcode} must select one channel", location)
        if given.get("setting") == _ACTIVATION_SETTING:
            activation = given["value"]
        # Each activation function's table has a row of its own, beyond those for data.
        row = machine.rows + activation if command == "AF" else given.get("row", 0)
        rows.extend((numbers[command], mask, given.get("bank", 0), row, 0, given.get("bursts", 1)))
        ended = opcode == _END
    if not ended:
        raise LaylineError(f"the trace must end with '{_END}'", Location(str(path)))
    return np.array(rows).reshape(-1, 6)


def write_streams(path: Path, machine: Machine, streams: Sequence[np.ndarray]) -> None:
    """Writes them one after another, gzipped if the name ends in `.gz`."""
    lines = (_aim_lines if machine.kind == AIM else _addressed_lines)(machine, streams)
    opener = gzip.open if str(path).endswith(".gz") else open
    with replacing(path) as scratch, opener(scratch, "wt") as file:
        file.writelines(f"{line}\n" for line in lines)


def _addressed_lines(machine: Machine, streams: Iterable[np.ndarray]) -> Iterator[str]:
    numbers = command_numbers(machine)
    opcodes = {numbers[command]: opcode for opcode, command in _ADDRESSED[machine.kind].items()}
    channel_bytes = int(np.prod(_address_digits(machine)[1:]))
    for number, stream in enumerate(streams):
        for channel in range(machine.channels if number else 0):
            yield f"{opcodes[numbers['BARRIER']]} {channel * channel_bytes:#010x}"
        places = (*stream[:, [TARGET, BANK, ROW, COLUMN]].T, np.zeros(len(stream), np.int64))
        addresses = np.ravel_multi_index(places, _address_digits(machine))
        for command, address in zip(stream[:, COMMAND].tolist(), addresses.tolist(), strict=True):
            yield f"{opcodes[command]} {address:#010x}"


def _aim_lines(machine: Machine, streams: Sequence[np.ndarray]) -> Iterator[str]:
    """Each stream ends in a barrier, and the last of these ends the trace."""
    numbers = command_numbers(machine)
    opcodes = {numbers[command]: opcode for opcode, (command, _) in reversed(_AIM.items())}
    rows = np.concatenate(streams)[:-1].tolist() if streams else ()
    for command, mask, bank, row, _, bursts in rows:
        values = {
            "channel": mask.bit_length() - 1,
            "mask": hex(_mirrored(mask, machine)),
            "bank": bank,
            "row": row,
            "bursts": bursts,
            "register": 0,
        }
        opcode = opcodes[command]
        yield " ".join([opcode, *(str(values[field]) for field in _AIM[opcode][1].split())])
    yield _END
