"""The `layline` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from layline.commands.process import exit_status

COMMANDS = {
    "run": "compile a model and run it",
    "compile": "write a model as an object file and a C header",
    "report": "explain the decisions for a model, on one HTML page",
    "solve": "select layouts for a problem file",
    "allocate": "give buffers offsets in a memory",
    "simulate": "time a trace of PIM commands",
}


def _add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    from layline.commands.model_options import MODEL_COMMANDS

    (MODEL_COMMANDS.get(name) or import_module(f"layline.commands.{name}").add_arguments)(parser)


def _run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="layline", description="A tensor compiler that chooses layouts for whole models."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, summary in COMMANDS.items():
        description = summary[0].upper() + summary[1:]
        subparser = subparsers.add_parser(name, help=summary, description=description)
        if name in argv[:1]:  # Import only what this command needs.
            _add_arguments(name, subparser)
    args = parser.parse_args(argv)
    return import_module(f"layline.commands.{args.command}").run(args)


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _run(list(sys.argv[1:] if argv is None else argv)))


if __name__ == "__main__":
    sys.exit(main())
