"""A model and its inputs, as the options of a command name them."""

import argparse
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from layline import building
from layline.arguments import (
    parameter_of,
    read_named_arrays,
    read_number,
    read_numbers,
    read_shapes,
    read_weights,
)
from layline.errors import LaylineError, Location
from layline.files import check_output
from layline.model import Model
from layline.seeded_inputs import candidate_inputs
from layline.state import call_with_state, declare_state
from layline.targets.common.stored import logical_signature
from layline.transforms.arguments.stored_arguments import state_results
from layline.transforms.symbols import find_entry

Arrays = Sequence[np.ndarray]


class Run(NamedTuple):
    inputs: Arrays
    results: Arrays
    seconds: float


def _check_outputs(args: argparse.Namespace) -> None:
    def named(*options: str) -> list[str]:
        return [path for option in options if (path := getattr(args, option, None)) is not None]

    for output in named("output", "dump_problem", "trace"):
        check_output(output, named("model", "inputs", "weights", "machine"))


class Job:
    """Reads what a command's options name. `build` and `lower` change `module`."""

    _given: Arrays | None = None
    _candidates: Iterable[Arrays] = ()
    expected: Mapping[int, np.ndarray] = {}
    """The results that the file of inputs holds."""

    def __init__(
        self, args: argparse.Namespace, timing_only: bool = False, trace: str | None = None
    ) -> None:
        self.target: str = args.target or "cpu"
        self.options = building.make_options(
            machine=args.machine,
            layout=args.layout or "optimal",
            threads=args.threads,
            dump_problem=args.dump_problem,
            precision=args.precision,
            timing_only=timing_only,
            trace=trace,
        )
        _check_outputs(args)
        source = "-" if args.model == "-" else Path(args.model)  # Never taken for IR text.
        self.module, self.function = building.read_model(source, args.entry)
        self.signature = signature = logical_signature(self.function)
        self.weights = read_weights(signature, args.weights)
        self.shapes = read_shapes(signature, args.shape)
        declare_state(self.function, args.state, self.weights)
        self.free = building.free_arguments(signature, self.weights)
        self.resident = read_numbers(signature, args.resident)
        self.mask = read_number(signature, args.mask)

    def choose_inputs(self, path: str | None, seed: int) -> None:
        """Reads them, or prepares to make them up. It must come before `build`."""
        if path is None:
            self._candidates = candidate_inputs(self.function, self.shapes, self.free, seed)
            return
        given, self.expected = read_named_arrays(self.signature, path)
        for number in state_results(self.function):
            given.setdefault(number, self._initial_state(number))
        if missing := [f"arg{number}" for number in self.free if number not in given]:
            listed = ", ".join(missing[:8]) + (", ..." if len(missing) > 8 else "")
            raise LaylineError(f"no array for {listed}", Location(path))
        arrays = {n: parameter_of(self.signature, n).convert(given[n]) for n in self.free}
        self._given = list(arrays.values())
        self.shapes = {number: array.shape for number, array in arrays.items()} | self.shapes

    def _initial_state(self, number: int) -> np.ndarray:
        parameter = self.signature.parameters[number]
        return np.zeros(parameter.shape, parameter.dtype)

    def price_made_up_shapes(self) -> None:
        """Has costs use the shapes of made-up inputs, as they do those of given ones."""
        rest = iter(self._candidates)
        if (first := next(rest, None)) is not None:
            self._candidates = chain([first], rest)
            self.shapes = {n: x.shape for n, x in zip(self.free, first, strict=True)} | self.shapes

    def build(self, progress: Callable[[str], None] = lambda step: None) -> Model:
        model = self.module, self.function, self.target, self.options
        return building.build(*model, self.weights, self.shapes, self.resident, self.mask, progress)

    def lower(self, progress: Callable[[str], None]) -> None:
        model = self.module, self.function, self.target, self.options
        building.lower(*model, self.weights, self.shapes, self.resident, self.mask, progress)

    def run(self, model: Model) -> Run:
        """On the inputs that were given, or on the first made-up ones that the model accepts."""
        if self._given is not None:
            return self.run_on(model, self._given)
        errors: list[LaylineError] = []
        for inputs in self._candidates:
            try:
                return self.run_on(model, inputs)
            except LaylineError as error:
                errors.append(error)
        note = "note: the inputs were made up; set their sizes with --shape, or give --inputs"
        raise LaylineError(errors[0].message, errors[0].location, [*errors[0].notes, note])

    def run_on(self, model: Model, inputs: Arrays) -> Run:
        seconds = 0.0

        def call(*arguments: np.ndarray) -> Arrays:
            nonlocal seconds
            started = time.perf_counter()
            returned = model(*arguments)
            seconds = time.perf_counter() - started
            if returned is None:
                return ()
            return returned if isinstance(returned, tuple) else [returned]

        results = call_with_state(call, model.state, dict(zip(self.free, inputs, strict=True)))
        return Run(inputs, list(map(np.asarray, results)), seconds)


class SavedJob(Job):
    """A file from `Model.save`, whose choices have all been made."""

    _SETTLED = (
        *("target", "machine", "layout", "entry", "weights", "precision", "mask", "resident"),
        *("state", "dump_problem", "timing_only", "trace"),
    )

    def __init__(self, args: argparse.Namespace) -> None:
        from layline.saving import load_function

        for name in self._SETTLED:
            if getattr(args, name) not in (None, False):
                message = f"a saved model is already compiled, and takes no --{name}"
                raise LaylineError(message.replace("_", "-"), Location(args.model))
        _check_outputs(args)
        self._model = model = load_function(args.model, args.threads)
        self.target, self.options, self.module = model.target, model.options, model.module
        self.function = find_entry(model.module, model.entry)
        self.signature = logical_signature(self.function)
        self.weights, self.resident, self.mask = {}, [], None
        self.shapes = read_shapes(self.signature, args.shape)
        self.free = building.free_arguments(self.signature, {})

    def _initial_state(self, number: int) -> np.ndarray:
        return self._model.state[number]

    def build(self, progress: Callable[[str], None] = lambda step: None) -> Model:
        return self._model
