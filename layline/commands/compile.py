"""`layline compile`: writes a model as an object file and a C header."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from xdsl.dialects.builtin import StringAttr

from layline.commands.job import Job
from layline.errors import LaylineError, Location
from layline.files import check_output, replacing
from layline.progress import Progress
from layline.reading import without_garbage_collection
from layline.targets.cpu.dialect import MACHINE
from layline.targets.cpu.machine import load_machine
from layline.targets.cpu.shipping.interface import check_prefix, prefix_from
from layline.targets.cpu.shipping.objects import Shipment, ship
from layline.transforms.symbols import find_entry

_NOT_OBJECTS = (".h", ".weights", ".so", ".dylib", ".a", ".c", ".cc", ".cpp", ".layline")


def run(args: argparse.Namespace) -> int:
    if args.target not in (None, "cpu"):
        raise LaylineError(f"only the cpu target makes object files, not '{args.target}'")
    paths = _output_paths(args)
    prefix = prefix_from(paths[0].stem) if args.name is None else args.name
    check_prefix(prefix)
    with without_garbage_collection(), Progress() as progress:
        shipment = _compile(args, prefix, progress)
    contents = [shipment.object_file, [shipment.header.encode()], [shipment.weights or b""]]
    with ExitStack() as files:
        for path, pieces in zip(paths, contents, strict=False):
            with files.enter_context(replacing(path)).open("wb") as file:
                file.writelines(pieces)
    return 0


def _output_paths(args: argparse.Namespace) -> list[Path]:
    """Of the object, the header and any weights."""
    output = Path(args.output)
    if output.is_dir() or output.name in ("", "-") or output.suffix.lower() in _NOT_OBJECTS:
        raise LaylineError("-o must name an object file, such as model.o", Location(args.output))
    suffixes = [".h", *[".weights"] * args.external_weights]
    paths = [output, *map(output.with_suffix, suffixes)]
    for path in paths:
        check_output(path, filter(None, (args.model, args.weights, args.machine)))
    return paths


def _compile(args: argparse.Namespace, prefix: str, progress: Progress) -> Shipment:
    progress("reading")
    job = Job(args)
    job.lower(progress)
    progress("generating code")
    scheduled = job.module.attributes[MACHINE]
    assert isinstance(scheduled, StringAttr)
    function = find_entry(job.module, job.signature.function_name)
    machine, threads = load_machine(scheduled.data), job.options.threads
    return ship(function, machine, prefix, job.free, threads, args.external_weights)
