"""A model and its inputs, as the options of a command name them."""

import argparse
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from layline import api
from layline.arguments import (
    parameter_of,
    read_named_arrays,
    read_number,
    read_numbers,
    read_shapes,
    read_weights,
)
from layline.errors import LaylineError, Location
from layline.seeded_inputs import candidate_inputs
from layline.state import call_with_state, declare_state
from layline.targets.common.stored import logical_signature
from layline.transforms.arguments.stored_arguments import state_results

Arrays = Sequence[np.ndarray]


class Run(NamedTuple):
    inputs: Arrays
    results: Arrays
    seconds: float


class Job:
    """Reads what the options of `add_model_arguments` name. `build` and `lower` change `module`."""

    def __init__(
        self, args: argparse.Namespace, timing_only: bool = False, trace: str | None = None
    ) -> None:
        self.target: str = args.target
        self.options = api.make_options(
            machine=args.machine,
            layout=args.layout,
            threads=args.threads,
            dump_problem=args.dump_problem,
            precision=args.precision,
            timing_only=timing_only,
            trace=trace,
        )
        source = "-" if args.model == "-" else Path(args.model)  # Never taken for IR text.
        self.module, self.function = api.read_model(source, args.entry)
        for output in filter(None, (args.dump_problem, trace, getattr(args, "output", None))):
            if isinstance(source, Path) and Path(output).exists() and source.samefile(output):
                raise LaylineError("an output would overwrite the model", Location(output))
        self.signature = signature = logical_signature(self.function)
        self.weights = read_weights(signature, args.weights)
        self.shapes = read_shapes(signature, args.shape)
        declare_state(self.function, args.state, self.weights)
        self.free = api.free_arguments(signature, self.weights)
        self.resident = read_numbers(signature, args.resident)
        self.mask = read_number(signature, args.mask)
        self.expected: dict[int, np.ndarray] = {}
        """The results that the file of inputs holds."""
        self._given: Arrays | None = None
        self._candidates: Iterable[Arrays] = ()

    def choose_inputs(self, path: str | None, seed: int) -> None:
        """Reads them, or prepares to make them up. It must come before `build`."""
        if path is None:
            self._candidates = candidate_inputs(self.function, self.shapes, self.free, seed)
            return
        given, self.expected = read_named_arrays(self.signature, path)
        for number in state_results(self.function):
            parameter = self.signature.parameters[number]
            given.setdefault(number, np.zeros(parameter.shape, parameter.dtype))
        if missing := [f"arg{number}" for number in self.free if number not in given]:
            listed = ", ".join(missing[:8]) + (", ..." if len(missing) > 8 else "")
            raise LaylineError(f"no array for {listed}", Location(path))
        arrays = {n: parameter_of(self.signature, n).convert(given[n]) for n in self.free}
        self._given = list(arrays.values())
        self.shapes = {number: array.shape for number, array in arrays.items()} | self.shapes

    def price_made_up_shapes(self) -> None:
        """Has costs use the shapes of made-up inputs, as they do those of given ones."""
        rest = iter(self._candidates)
        if (first := next(rest, None)) is not None:
            self._candidates = chain([first], rest)
            self.shapes = {n: x.shape for n, x in zip(self.free, first, strict=True)} | self.shapes

    def build(self, progress: Callable[[str], None] = lambda step: None) -> api.Model:
        model = self.module, self.function, self.target, self.options
        return api.build(*model, self.weights, self.shapes, self.resident, self.mask, progress)

    def lower(self, progress: Callable[[str], None]) -> None:
        model = self.module, self.function, self.target, self.options
        api.lower(*model, self.weights, self.shapes, self.resident, self.mask, progress)

    def run(self, model: api.Model) -> Run:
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

    def run_on(self, model: api.Model, inputs: Arrays) -> Run:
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
