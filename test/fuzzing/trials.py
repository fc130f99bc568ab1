"""One program, compiled for one target with settings drawn from its seed, against the reference."""

import random
import tempfile
import traceback
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

import layline
from fuzzing import guards
from fuzzing.programs import family_of, generate
from fuzzing.tolerance import Expectation, Formats
from layline import targets
from layline.arguments import BorrowedWeights
from layline.dialects.layout import Factor, Layout, LayoutAttr
from layline.reading import to_text, without_garbage_collection
from layline.solvers.layout.strategies import STRATEGIES
from layline.targets.common.signature import Signature
from layline.targets.cpu import plans
from layline.targets.cpu.machine import host_machine, load_machine
from layline.targets.trainium.target import TrainiumPipeline
from layline.transforms.arguments.bind_weights import bind_weights
from layline.transforms.evaluator import evaluate_function
from layline.transforms.pipelines import Pipeline
from layline.transforms.ragged.pipeline import RaggedPipeline
from layline.transforms.symbols import find_entry
from layline.transforms.target import Options, find_target

_RUNNABLE = [
    name for name in ("avx512", "sse2") if all(map(host_machine().has, load_machine(name).features))
]
MACHINES = {
    "cpu": ("host", "host", *_RUNNABLE, *(f"{name}-small" for name in _RUNNABLE[:1])),
    "trainium": ("trn1", "trn2", "trn1", "trn2", "trn1-small"),
    "pim": tuple(
        name + variant
        for name in ("attacc", "hbm-pim", "gddr6-aim")
        for variant in ("", "-small", "-small")
    ),
}
_SMALL = {"l1_bytes": 4096, "l2_bytes": 16384, "sbuf_kib_per_partition": 16, "host_tflops": 1e-6}
"""On a `-small` machine, modest tensors are taken in stretches, spilled or sent to the banks."""
_CONTEXT = layline.context()
_target = cache(find_target)

AGREED, REFUSED, MISMATCHED, CRASHED = "agreed", "refused", "mismatched", "crashed"


class Trial(NamedTuple):
    seed: int
    target: str
    machine: str
    strategy: str
    reparses: int = 1
    """After how many of the passes the IR is printed and parsed again."""


class Outcome(NamedTuple):
    status: str
    detail: str = ""
    in_memory: bool = False
    """Whether an op ran on the PIM device."""


def targets_of(seed):
    return [name for name in MACHINES if name != "trainium" or family_of(seed) != "ragged"]


def likely_target(seed):
    """The target for a program that runs on only one."""
    names = {"memory": ["pim"], "ragged": ["cpu"] * 5 + ["pim"]}
    usual = ["cpu"] * 11 + ["trainium"] * 8 + ["pim"]
    return random.Random(f"target {seed}").choice(names.get(family_of(seed), usual))


def draw(seed, target, machines=None, strategies=STRATEGIES):
    rng = random.Random(f"{target} {seed}")
    machine, strategy = rng.choice(machines or MACHINES[target]), rng.choice(strategies)
    # Beside a fast host, only this rule moves small matrices to the banks.
    if target == "pim" and "rule" in strategies and "small" not in machine and rng.random() < 0.7:
        strategy = "rule"
    return Trial(seed, target, machine, strategy)


def _any_layout(x, rng):
    layout = Layout.ordered(rng.sample(range(x.rank), x.rank))
    if rng.random() < 0.5:
        layout = layout.blocked(rng.randrange(x.rank), rng.choice([3, 16, 64]))
    if rng.random() < 0.2:
        layout = layout.padded([divmod(rng.randrange(6), 2) for _ in x.shape], 1)
    return LayoutAttr(layout)


def _trainium_layout(x, rng):
    first, *others = rng.sample(range(x.rank), x.rank)
    if any(x.dynamic) or x.shape[first] < 2 or not 0 < x.size < 64 * min(12, x.shape[first]):
        return LayoutAttr(Layout.ordered([first, *others]))
    width = rng.choice([128, 64, 12])
    own = Factor(first, 1, width, "partition"), Factor(first, width)
    return LayoutAttr(Layout((*own, *map(Factor, others)), space="sbuf"))


def _machine_file(trial, folder):
    base = trial.machine.removesuffix("-small")
    if base == trial.machine:
        return base
    source = Path(targets.__file__).parent / trial.target / "machines" / f"{base}.toml"
    lines = [
        f"{key} = {_SMALL[key]}" if (key := line.split(" ")[0]) in _SMALL else line
        for line in source.read_text().splitlines()
    ]
    path = Path(folder) / f"{trial.machine}.toml"
    path.write_text("\n".join(lines))
    return str(path)


def _flattened(passes):
    for step in passes:
        is_plain = isinstance(step, Pipeline) and not isinstance(step, RaggedPipeline)
        yield from _flattened(step.passes()) if is_plain else [step]


class Case:
    """What a trial compiles, and with which options."""

    def __init__(self, trial, folder):
        self.trial, target = trial, trial.target
        layout = _trainium_layout if target == "trainium" else _any_layout
        self.program = program = generate(trial.seed, layout=layout)
        self.original = layline.parse(program.plain, _CONTEXT)
        self.random = rng = random.Random(f"options {trial.seed}")
        in_memory, is_ragged = program.family == "memory", program.family == "ragged"
        types = [str(argument.type) for argument in find_entry(self.original, None).args]
        static = [n for n, type in enumerate(types) if n and "?" not in type]
        share = 0.8 if program.family == "image" else 0.4
        self.weights = {n: program.inputs[n] for n in static if rng.random() < share}
        free = [n for n in range(len(types)) if n not in self.weights]
        self.inputs = [program.inputs[n] for n in free]
        shapes = tuple(
            f"arg{position}={'x'.join(map(str, program.inputs[n].shape))}"
            for position, n in enumerate(free)
            if "?" in types[n]
        )
        resident = [n for n in range(len(free)) if rng.random() < (0.8 if in_memory else 0.3)]
        self.options = Options(
            machine=_machine_file(trial, folder),
            layout=trial.strategy,
            threads=rng.choice([1, 2, 3]),
            shapes=shapes if rng.random() < 0.5 or target == "trainium" else (),
            precision="bf16" if rng.random() < 0.05 and target != "pim" else None,
            resident=tuple(resident) if target == "pim" and not is_ragged else (),
        )

    def stages(self, reparses):
        """Each pass, with the module after it."""
        options, target = self.options, self.trial.target
        module = self.original.clone()
        if self.program.text != self.program.plain:
            module = layline.parse(self.program.text, _CONTEXT)
        function = find_entry(module, None)
        bind_weights(function, BorrowedWeights(Signature.of(function), self.weights).weights)
        passes = _target(target).passes(options)
        if target == "trainium":  # Its one pass would put off a dynamic model until the call.
            passes = [
                TrainiumPipeline(options.machine, options.layout, options.shapes, options.precision)
            ]
        passes = list(_flattened(passes))
        stops = random.Random(self.trial.seed).sample(
            range(len(passes)), min(reparses, len(passes))
        )
        for number, step in enumerate(passes):
            step.apply(_CONTEXT, module)
            if number in stops:
                module = layline.parse(to_text(module), _CONTEXT)
            yield step, module

    def runs(self, module):
        """The executable, and its results from each way of running it."""
        target, threads = _target(self.trial.target), self.options.threads
        executable = target.load(module, "main", self.options)
        if self.trial.target != "cpu":
            results = executable(*self.inputs)
            return executable, [list(results) if isinstance(results, tuple) else [results]]

        def against_both_ends(executable):
            return [
                guards.run_guarded(executable, module, threads, self.inputs, at_end)
                for at_end in (True, False)
            ]

        results = against_both_ends(executable)
        if guards.separate_buffers(module):
            results += against_both_ends(target.load(module, "main", self.options))
        return executable, results

    def expectation(self, executable):
        formats = Formats(values=np.float32 if self.trial.target == "trainium" else np.float64)
        if self.trial.target == "pim" and executable.statistics()["pim_ops"]:
            (dtype,) = executable.working_dtypes()
            formats = Formats(values=dtype.type)
        if self.options.precision:
            formats = formats._replace(factors=ml_dtypes.bfloat16)
        return Expectation(find_entry(self.original, None), self.program.inputs, formats)

    def first_wrong_pass(self, expectation):
        try:
            for step, module in self.stages(self.trial.reparses):
                if expectation.mismatch(
                    evaluate_function(find_entry(module, "main"), self.inputs, poison=True)
                ):
                    return f"the IR is wrong after {step.name}"
        except layline.LaylineError:
            return f"the IR is right before {step.name}, which the reference cannot run"
        return "the IR is right after every pass"

    def describe(self):
        """The program, with the options that differ from trial to trial."""
        options = replace(self.options, machine=self.trial.machine)
        return f"{self.program.text}\n// weights: {list(self.weights)}\n// {options}"


def run(trial):
    with without_garbage_collection(), ExitStack() as stack:
        case = Case(trial, stack.enter_context(tempfile.TemporaryDirectory()))
        # Otherwise no kernel of this size would be shared among threads.
        stack.enter_context(mock.patch.object(plans, "_CYCLES_PER_PART", 50))
        try:
            *_, (_, module) = case.stages(trial.reparses)
            executable, runs = case.runs(module)
        except layline.LaylineError as error:
            return Outcome(REFUSED, str(error))
        except Exception:
            return Outcome(CRASHED, traceback.format_exc())
        expectation = case.expectation(executable)
        in_memory = bool(executable.statistics().get("pim_ops"))
        if mismatch := next(filter(None, map(expectation.mismatch, runs)), None):
            return Outcome(
                MISMATCHED, f"{mismatch}; {case.first_wrong_pass(expectation)}", in_memory
            )
        return Outcome(AGREED, in_memory=in_memory)
