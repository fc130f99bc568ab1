"""The `layline-opt` command."""

import sys
from collections.abc import Sequence
from importlib import import_module

from layline.commands.process import exit_status


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(lambda: import_module("layline.commands.opt").run(argv))


if __name__ == "__main__":
    sys.exit(main())
