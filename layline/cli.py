"""The `layline` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from layline.errors import LaylineError

COMMANDS = {
    "run": "compile a model and run it",
    "compile": "write a model as an object file and a C header",
    "report": "explain the decisions for a model, on one HTML page",
    "solve": "select layouts for a problem file",
    "allocate": "give buffers offsets in a memory",
    "simulate": "time a trace of PIM commands",
}


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="layline", description="A tensor compiler that chooses layouts for whole models."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary.capitalize())
        if argv[:1] == [name]:  # Import only the command that runs.
            command = import_module(f"layline.commands.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    return parser.parse_args(argv)


def _silence_output() -> None:
    """Exiting would flush standard output, and fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    try:  # Importing a command is slow enough for Ctrl-C to arrive during it.
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        status = args.run(args)
        sys.stdout.flush()
        return status
    except LaylineError as error:
        print(error, file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has left.
        _silence_output()
        return 141
    except OSError as error:  # Such as a full disk under standard output.
        print(LaylineError(str(error)), file=sys.stderr)
        _silence_output()
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
