"""`layline simulate`: times a trace of PIM commands."""

import argparse
import json

from layline.targets.pim.machine import load_machine
from layline.targets.pim.timing import simulate
from layline.targets.pim.traces import read_stream


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trace", metavar="TRACE", help="a trace, gzipped or not; - reads standard input")
    add(
        "--machine",
        metavar="NAME|FILE",
        help="attacc (the default), gddr6-aim, hbm-pim, or a TOML file",
    )
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    machine = load_machine(args.machine)
    stream = read_stream(args.trace, machine)
    cycles, energy, issued = simulate(machine, stream)
    nanoseconds = cycles * machine.cycle_ns
    if args.json:
        report = {
            "machine": machine.name,
            "cycles": cycles,
            "nanoseconds": round(nanoseconds, 3),
            "energy_nj": round(energy, 3),
            "commands": len(stream),
            "issued": issued,
        }
        print(json.dumps(report))
    else:
        print(
            f"simulated on {machine.name}: {cycles} cycles, {nanoseconds:.1f} ns, {energy:.1f} nJ"
        )
        print("issued:", ", ".join(f"{name} {n}" for name, n in issued.items()) or "nothing")
    return 0
