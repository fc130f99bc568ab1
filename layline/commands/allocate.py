"""`layline allocate`: buffer allocation, with the flags and files of MiniMalloc's command."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from layline.errors import LaylineError, Location, located_at
from layline.files import check_output, place_of, replacing
from layline.interrupts import raising_on_interrupt
from layline.parser.allocation_problems import ProblemFile, Row, format_csv, read_problem
from layline.report import require_libraries
from layline.solvers.allocation import (
    STRATEGIES,
    Allocation,
    Conflict,
    Interrupted,
    Problem,
    allocate,
    find_violation,
)

_SEARCH_SWITCHES = (
    "canonical_only",
    "section_inference",
    "dynamic_ordering",
    "check_dominance",
    "unallocated_floor",
    "static_preordering",
    "dynamic_decomposition",
    "monotonic_floor",
    "hatless_pruning",
)
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION = re.compile(rf"(\d+\.?\d*|\.\d+)({'|'.join(_SECONDS)}|$)")
_NAMES_SHOWN = 40
_DRAWING_SUFFIXES = (".svg", ".png", ".pdf")


def _duration(text: str) -> float | None:
    if text == "inf":
        return None
    if not text or _DURATION.sub("", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a duration such as 10s, 500ms or 1m30s")
    return sum(float(count) * _SECONDS[unit or "s"] for count, unit in _DURATION.findall(text))


def _whole(text: str) -> int:
    if not re.fullmatch(r"\d{1,30}|0[xX][\da-fA-F]{1,30}", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number")
    return int(text, 16 if "x" in text.lower() else 10)


def _range(text: str) -> tuple[int, int]:
    begin, colon, end = text.partition(":")
    if not colon:
        raise argparse.ArgumentTypeError(f"'{text}' is not BEGIN:END")
    return _whole(begin), _whole(end)


def _add_switch(parser: argparse.ArgumentParser, name: str, help: str, *aliases: str) -> None:
    """A boolean flag in every spelling that Abseil, which MiniMalloc uses, accepts."""
    parser.add_argument(f"--{name}", *aliases, action="store_true", dest=name, help=help)
    for value, bare, words in (
        (True, [f"-{name}"], ("true", "True", "t", "yes", "y", "1")),
        (False, [f"--no{name}", f"-no{name}"], ("false", "False", "f", "no", "n", "0")),
    ):
        spellings = bare + [f"{dashes}{name}={word}" for dashes in ("-", "--") for word in words]
        parser.add_argument(
            *spellings, action="store_const", const=value, dest=name, help=argparse.SUPPRESS
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.allow_abbrev = False
    add("problem", nargs="?", help="MiniMalloc's CSV, or a PyPTO capture")
    add("--input", "-input", metavar="FILE", help="the problem, as MiniMalloc takes it")
    add("--output", "-output", "-o", metavar="FILE", help="default: standard output")
    add(
        "--capacity", "-capacity", type=_whole, metavar="BYTES", help="default: the file's, or none"
    )
    add("--timeout", "-timeout", "--time-limit", type=_duration, metavar="T", help="e.g. 10s, 1m")
    aliases = "--minimize-capacity", "--minimize"
    _add_switch(parser, "minimize_capacity", "search for the lowest peak", *aliases)
    _add_switch(parser, "validate", "check the answer independently")
    _add_switch(parser, "print_solution", "print the answer as a LaTeX picture")
    add("--strategy", choices=STRATEGIES, default="auto", help="default: auto")
    add("--steps", type=_whole, metavar="N", help="limit the search, reproducibly")
    add("--seed", type=int, default=0, metavar="N")
    add("--reserve", type=_range, action="append", default=[], metavar="BEGIN:END")
    add("--bank-size", type=_whole, metavar="BYTES", help="keep each buffer that fits in one bank")
    for flag, what in (("--separate", "address"), ("--separate-banks", "bank")):
        note = f"two buffers that may never share one {what}"
        add(flag, nargs=2, action="append", default=[], metavar="ID", help=note)
    add("--pool", help="the memory to allocate, if a capture has several")
    add("--draw", metavar="FILE", help="draw the packing: .svg, .png or .pdf")
    add("--json", action="store_true", help="print one object, with the offsets")
    # These tune MiniMalloc's search, and have no counterpart in ours.
    for name in _SEARCH_SWITCHES:
        _add_switch(parser, name, argparse.SUPPRESS)
    add("--preordering_heuristics", "-preordering_heuristics", help=argparse.SUPPRESS)


def _pairs(file: ProblemFile, pairs: Sequence[Sequence[str]]) -> list[tuple[int, int]]:
    slots: dict[str, list[int]] = {}
    for row in file.rows if pairs else ():
        slots.setdefault(row.id, []).append(row.slot)
    for first, second in pairs:
        for name in first, second:
            if (count := len(slots.get(name, ()))) != 1:
                raise LaylineError(f"cannot separate '{name}': {count} buffers have that id")
        if slots[first] == slots[second]:
            raise LaylineError(f"cannot separate '{first}' from itself")
    return [(slots[first][0], slots[second][0]) for first, second in pairs]


def _problem(file: ProblemFile, path: str, args: argparse.Namespace) -> Problem:
    for row in file.rows if args.bank_size is None else ():
        if row.buffer.bank is not None:
            message = f"buffer '{row.id}' is pinned to a bank, which needs --bank-size"
            raise LaylineError(message, Location(path, row.line))
    return replace(
        file.problem,
        capacity=file.problem.capacity if args.capacity is None else args.capacity,
        reserved=[*file.problem.reserved, *args.reserve],
        bank_size=args.bank_size,
        separations=[*file.problem.separations, *_pairs(file, args.separate)],
        bank_separations=_pairs(file, args.separate_banks),
    )


def _ids(conflict: Conflict, rows: Sequence[Row]) -> list[str]:
    involved = set(conflict.buffers)
    return [row.id for row in rows if row.slot in involved]


def _explain(conflict: Conflict, rows: Sequence[Row]) -> str:
    ids = _ids(conflict, rows)
    moment = "" if conflict.moment is None else f"at time {conflict.moment}, "
    more = f" and {len(ids) - _NAMES_SHOWN} more" if len(ids) > _NAMES_SHOWN else ""
    return f"{moment}{conflict.reason}; buffers: {', '.join(ids[:_NAMES_SHOWN])}{more}"


def _report(result: Allocation, rows: Sequence[Row]) -> dict[str, object]:
    solved, conflict = result.status == "solved", result.conflict
    return {
        "status": result.status,
        "peak": result.peak if solved else None,
        "lower_bound": result.lower_bound,
        "optimal": solved and result.peak == result.lower_bound,
        "seconds": result.seconds,
        "conflict": conflict and conflict._asdict() | {"buffers": _ids(conflict, rows)},
        "offsets": [result.offsets[row.slot] for row in rows] if solved else None,
    }


def _picture(result: Allocation, rows: Sequence[Row], capacity: int | None) -> str:
    """A LaTeX document with time running across and addresses up."""
    width, height = 16, 9
    start = min((row.buffer.lower for row in rows), default=0)
    across = width / (max((row.buffer.upper for row in rows), default=0) - start or 1)
    up = height / (capacity or result.peak or 1)
    lines = [r"\documentclass[tikz]{standalone}", r"\begin{document}", r"\begin{tikzpicture}"]
    for row in rows:
        offset = result.offsets[row.slot]
        label = re.sub(r"[\\{}$&#^_%~]", lambda match: rf"\symbol{{{ord(match[0])}}}", row.id)
        for lower, upper, bottom, top in row.buffer.pieces():
            one, other = (
                f"({(time - start) * across:.4f},{(offset + byte) * up:.4f})"
                for time, byte in ((lower, bottom), (upper, top))
            )
            lines.append(rf"\draw[fill=black!15] {one} rectangle node {{\tt {label}}} {other};")
    frame = rf"\draw[thick] (0,0) rectangle ({width},{height});"
    return "\n".join([*lines, frame, r"\end{tikzpicture}", r"\end{document}", ""])


def _draw(result: Allocation, rows: Sequence[Row], problem: Problem, name: str, path: Path) -> None:
    from layline.report.charts import Block, Packing, packing_chart, render

    blocks = [
        Block(row.id, lower, upper, result.offsets[row.slot] + low, result.offsets[row.slot] + high)
        for row in rows
        for lower, upper, low, high in row.buffer.pieces()
    ]
    packing = Packing(name, blocks, capacity=problem.capacity, reserved=problem.reserved)
    with replacing(path) as scratch:
        scratch.write_bytes(render(partial(packing_chart, packing), path.suffix.lower()[1:]))


def _failure(result: Allocation, rows: Sequence[Row], args: argparse.Namespace) -> str:
    if result.conflict:
        return f"infeasible: {_explain(result.conflict, rows)}"
    if args.strategy == "greedy":
        cause = "no greedy pass fits; try --strategy auto"
    elif args.steps is not None or (args.timeout is not None and result.seconds >= args.timeout):
        cause = "the search reached its limit"
    else:
        cause = "the problem is too large to search"
    return f"timeout: {cause}. A placement may still exist"


def _allocate(problem: Problem, path: str, args: argparse.Namespace) -> tuple[Allocation, bool]:
    """The result, and whether Ctrl-C cut the search for a lower peak short."""
    limits = {"time_limit": args.timeout, "steps": args.steps}
    minimize = args.minimize_capacity
    try:
        with located_at(place_of(path)), raising_on_interrupt() if minimize else nullcontext():
            result = allocate(problem, args.strategy, minimize=minimize, seed=args.seed, **limits)
    except Interrupted as interrupt:
        return interrupt.best, True
    return result, False


def run(args: argparse.Namespace) -> int:
    if (args.problem is None) == (args.input is None):
        raise LaylineError("name one problem file, as an argument or with --input")
    if args.json and args.print_solution:
        raise LaylineError("--json and --print_solution cannot share standard output")
    if args.draw is not None:
        if Path(args.draw).suffix.lower() not in _DRAWING_SUFFIXES:
            raise LaylineError(f"--draw needs a name ending in {', '.join(_DRAWING_SUFFIXES)}")
        require_libraries("matplotlib")
    path = args.input if args.problem is None else args.problem
    file = read_problem(path, args.pool)
    problem = _problem(file, path, args)
    for output in filter(None, (args.output, args.draw)):
        check_output(output)
    result, interrupted = _allocate(problem, path, args)
    print(f"Elapsed time {result.seconds:.3f}s{' (interrupted)' * interrupted}", file=sys.stderr)
    if result.status == "solved":
        if args.validate:
            if violation := find_violation(problem, result.offsets):
                raise LaylineError(f"Validation FAIL: {_explain(violation, file.rows)}")
            print(f"Validation PASS, height {result.peak}", file=sys.stderr)
        if args.draw is not None:
            _draw(result, file.rows, problem, Path(path).name, Path(args.draw))
        if args.output:
            with replacing(args.output) as scratch:
                scratch.write_text(format_csv(file.rows, result.offsets), encoding="utf-8")
        elif not (args.json or args.print_solution):
            sys.stdout.buffer.write(format_csv(file.rows, result.offsets).encode())
        if args.print_solution:
            sys.stdout.buffer.write(_picture(result, file.rows, problem.capacity).encode())
    if args.json:
        print(json.dumps(_report(result, file.rows) | {"interrupted": interrupted}))
    if result.status != "solved":
        raise LaylineError(_failure(result, file.rows, args), Location(path))
    return 0
