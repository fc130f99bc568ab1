"""Times every command, pass and Python entry point on an input and on one ten times its size.

python benchmarks/growth.py [CASE ...] [--scale X] [--target NAME] [--all-steps] [--list]

Times are CPU seconds in one process, after a small run that does the imports. An exponent of 1
means ten times as long, and 2 a hundred times. The exit status is 1 if one misses the goal.
"""

import argparse
import gc
import io
import math
import os
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from growth_models import FAMILIES, WIDTH, Family, transformer
from layout_instances import entangled

import layline
from layline import cli, opt
from layline.parser.layout_problems import read_problem, write_problem

GOAL = 1.25
"""Above 1, since a large graph fits the caches less well."""

NOISE_SECONDS = 0.25
"""A step that stays below this is too quick to be judged."""


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = Counter()

    @contextmanager
    def timing(self, step: str) -> Iterator[None]:
        gc.collect()
        start = time.process_time()
        yield
        self.seconds[step] += time.process_time() - start

    def command(self, step: str, line: str, main: Callable[[list[str]], int] = cli.main) -> str:
        """Returns what it wrote to standard error."""
        log = io.StringIO()
        with redirect_stdout(io.StringIO()), redirect_stderr(log), self.timing(step):
            status = main(line.split())
        if status:
            sys.exit(f"{line}: {log.getvalue()}")
        return log.getvalue()


def lower_and_run(family: Family, target: str, watch: Stopwatch, size: int) -> None:
    Path("model.mlir").write_text(family.text(size))
    passes = "" if family.mask is None else f"layline-unpad{{mask={family.mask}}},"
    line = f"model.mlir -p {passes}layline-to-{target} --time-passes --disable-verify -o low.mlir"
    log = watch.command("parse and print", line, opt.main)
    for name, seconds in re.findall(r"Pass layline-(\S+) took (\S+)", log):
        watch.seconds[name] += float(seconds)
        watch.seconds["parse and print"] -= float(seconds)
    watch.command("load and run", f"run low.mlir --target {target} --threads 1")


def model_commands(watch: Stopwatch, layers: int) -> None:
    Path("model.mlir").write_text(transformer(layers))
    watch.command("run --check", "run model.mlir --check --threads 1")
    watch.command("compile", "compile model.mlir -o model.o")
    watch.command("report", "report model.mlir -o model.html --threads 1")
    watch.command("layline-opt", "model.mlir -p layline-to-cpu -t asm -o model.s", opt.main)


def python_interface(watch: Stopwatch, layers: int) -> None:
    text, x = transformer(layers, None, None), np.ones((2, 8, WIDTH), np.float32)
    with watch.timing("parse"):
        module = layline.parse(text)
    with watch.timing("compile"):
        model = layline.compile(module, threads=1)
    with watch.timing("1000 calls"):
        for _ in range(1000):
            model(x)
    with watch.timing("save"):
        model.save("model.layline")
    with watch.timing("load"):
        layline.load("model.layline")


def pytorch(watch: Stopwatch, layers: int) -> None:
    import torch

    layer = partial(torch.nn.TransformerEncoderLayer, WIDTH, 2, 32, batch_first=True)
    module = torch.nn.Sequential(*(layer() for _ in range(layers))).eval()
    x = torch.ones(2, 8, WIDTH)
    with watch.timing("compile"):
        model = layline.compile(module, example_inputs=(x,), threads=1)
    with watch.timing("1000 calls"):
        for _ in range(1000):
            model(x)


def solve(watch: Stopwatch, copies: int) -> None:
    layline.compile(transformer(4), dump_problem="layers.json")
    write_problem(entangled(read_problem("layers.json").problem, copies, seed=1), "problem.json")
    for strategy in ("optimal", "greedy", "rule", "local"):
        watch.command(strategy, f"solve problem.json --strategy {strategy}")


def allocate(watch: Stopwatch, buffers: int) -> None:
    rng = random.Random(1)
    for step, longest in (("short lives", 50), ("long lives", buffers)):
        lives = ((n, n + rng.randint(1, longest), 64 * rng.randint(1, 99)) for n in range(buffers))
        rows = (f"{start},{start},{end},{size}" for start, end, size in lives)
        Path("buffers.csv").write_text("\n".join(["id,lower,upper,size", *rows]))
        watch.command(step, "allocate buffers.csv --validate -o offsets.csv")


def simulate(watch: Stopwatch, commands: int) -> None:
    rng = random.Random(1)
    lines = (f"PIM_MAC_AB {32 * rng.randrange(1 << 24):#x}" for _ in range(commands))
    Path("commands.trace").write_text("\n".join(lines))
    watch.command("simulate", "simulate commands.trace --machine attacc")


class Case(NamedTuple):
    run: Callable[[Stopwatch, int], None]
    size: int


def cases(target: str) -> dict[str, Case]:
    return {
        **{name: Case(partial(lower_and_run, f, target), f.size) for name, f in FAMILIES.items()},
        "commands": Case(model_commands, 4),
        "python": Case(python_interface, 4),
        "pytorch": Case(pytorch, 2),
        "solve": Case(solve, 50),
        "allocate": Case(allocate, 2000),
        "simulate": Case(simulate, 30_000),
    }


def exponent(before: float, after: float) -> float:
    return math.log10(max(after, 1e-3) / max(before, 1e-3))


def measure(name: str, case: Case, scale: float, all_steps: bool) -> bool:
    """Prints the total and the step that grows fastest. Returns whether that meets the goal."""
    size = max(2, round(case.size * scale))
    _, small, large = watches = Stopwatch(), Stopwatch(), Stopwatch()
    for watch, each in zip(watches, (2, size, 10 * size), strict=True):
        case.run(watch, each)
    steps = {step: (small.seconds[step], after) for step, after in large.seconds.items()}
    judged = {step: exponent(*pair) for step, pair in steps.items() if pair[1] >= NOISE_SECONDS}
    worst = sorted(judged, key=judged.__getitem__)[-1:]
    rows = {f"{name}, {size}": (sum(small.seconds.values()), sum(large.seconds.values()))}
    rows |= {f"  {step}": steps[step] for step in (steps if all_steps else worst)}
    for label, (before, after) in rows.items():
        missed = " MISSED" * (judged.get(label.strip(), 0) > GOAL)
        print(f"{label:32}{before:8.2f}{after:8.2f}{exponent(before, after):10.2f}{missed}")
    return all(value <= GOAL for value in judged.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="by default, all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies both sizes")
    parser.add_argument("--target", default="cpu", help="for the cases that time each pass")
    parser.add_argument("--all-steps", action="store_true", help="not only the fastest-growing")
    parser.add_argument("--list", action="store_true", help="name the cases")
    args = parser.parse_args()
    known = cases(args.target)
    if args.list or not known.keys() >= set(args.cases):
        print(*known, sep="\n")
        return int(not args.list)
    print(f"{'case, n':32}{'n':>8}{'10 n':>8}{'exponent':>10}")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["LAYLINE_CACHE_DIR"] = folder
        met = [measure(n, known[n], args.scale, args.all_steps) for n in args.cases or known]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
