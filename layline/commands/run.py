"""`layline run`: compiles a model, runs it once and reports on the results."""

import argparse
import json
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from layline import api
from layline.arguments import parameter_of, read_named_arrays, read_shapes, read_weights
from layline.arrays import write_npz
from layline.comparison import TOLERANCES, Comparison, compare
from layline.dialects.element_types import dtype_of, has_dtype
from layline.errors import LaylineError, Location
from layline.seeded_inputs import candidate_inputs
from layline.solvers.layout.strategies import STRATEGIES
from layline.targets.common.signature import Signature
from layline.transforms.evaluator.interpreter import format_shape

Arrays = Sequence[np.ndarray]


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """The options of `layline.compile`, for any command that takes a model."""
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="an .mlir file, from any stage of compilation; - reads standard input",
    )
    add("--target", default="cpu", help="cpu (the default) or reference")
    add("--machine", metavar="NAME|FILE", help="the machine to compile for (default: this one)")
    add("--layout", choices=STRATEGIES, default="optimal", help="the layout strategy")
    add("--entry", metavar="NAME", help="the function to run (default: main, or the only one)")
    add("--threads", type=int, metavar="N", help="default: every core that may be used")
    add("--weights", metavar="FILE", help="argN arrays to make constant: .npz or .safetensors")
    add(
        "--shape",
        action="append",
        default=[],
        metavar="argN=4x128",
        help="a typical shape of a dynamic argument, for costs and seeded inputs; repeatable",
    )
    add("--dump-problem", metavar="FILE", help="write the layout problem, for `layline solve`")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--inputs", metavar="FILE", help="an .npz of arg0, arg1, ... (default: seeded values)")
    add("--seed", type=int, default=0, metavar="N", help="the seed for made-up inputs")
    add("--output", "-o", metavar="FILE", help="an .npz to receive out0, out1, ...")
    add(
        "--check",
        action="store_true",
        help="compare with the outN arrays among the inputs, or else with the reference target",
    )
    defaults = ", ".join(f"{dtype} {tolerance:g}" for dtype, tolerance in TOLERANCES.items())
    add(
        "--tolerance",
        type=float,
        metavar="SHARE",
        help=f"the error that --check allows, as a share of the largest value ({defaults})",
    )
    add("--json", action="store_true", help="print one JSON object")


def _read_inputs(
    path: str, signature: Signature, free: Sequence[int]
) -> tuple[Arrays, dict[int, np.ndarray]]:
    given, expected = read_named_arrays(signature, path)
    if missing := [f"arg{number}" for number in free if number not in given]:
        listed = ", ".join(missing[:8]) + (", ..." if len(missing) > 8 else "")
        raise LaylineError(f"no array for {listed}", Location(path))
    return [parameter_of(signature, number).convert(given[number]) for number in free], expected


def _results_of(model: api.Model, inputs: Arrays) -> Arrays:
    results = model(*inputs)
    if results is None:
        return []
    return [np.asarray(x) for x in (results if isinstance(results, tuple) else [results])]


def _first_accepted(model: api.Model, candidates: Iterable[Arrays]) -> Arrays:
    errors: list[LaylineError] = []
    for inputs in candidates:
        try:
            model(*inputs)
        except LaylineError as error:
            errors.append(error)
        else:
            return inputs
    note = "note: the inputs were made up; set their sizes with --shape, or give --inputs"
    raise LaylineError(errors[0].message, errors[0].location, [*errors[0].notes, note])


def _default_tolerance(module: ModuleOp) -> float:
    """That of the narrowest float type that the model computes, whatever its results' types."""
    types = {result.type for op in module.walk() for result in op.results}
    return max((TOLERANCES.get(dtype_of(t), 0.0) for t in types if has_dtype(t)), default=0.0)


def _compare_all(
    results: Arrays, expected: Mapping[int, np.ndarray], tolerance: float, source: str
) -> dict[str, Comparison]:
    if sorted(expected) != list(range(len(results))):
        names = ", ".join(f"out{number}" for number in sorted(expected))
        raise LaylineError(f"the model has {len(results)} result(s), but {source} has {names}")
    comparisons: dict[str, Comparison] = {}
    for number, result in enumerate(results):
        wanted = expected[number]
        if wanted.dtype.kind not in "biu" and wanted.dtype.newbyteorder("=") not in TOLERANCES:
            raise LaylineError(f"out{number} of {source} has dtype {wanted.dtype}")
        if wanted.size and np.all(wanted != wanted):
            outcome = Comparison(0.0, tolerance, f"cannot be checked: it is all NaN in {source}")
        else:
            outcome = compare(result, wanted, tolerance)
        comparisons[f"out{number}"] = outcome
    return comparisons


def _print_report(report: Mapping[str, Any], comparisons: Mapping[str, Comparison]) -> None:
    for name, result in report["results"].items():
        line = f"{name}: {format_shape(result['shape'])} {result['dtype']}"
        if (outcome := comparisons.get(name)) is not None and outcome.mismatch is None:
            line += f", matches {report['check']['against']}"
            line += f" (error {outcome.error:.2g}, tolerance {outcome.tolerance:g})"
        print(line)
    print(
        f"{report['target']}: compiled in {report['compile_seconds']:.2f} s, "
        f"ran in {report['run_seconds'] * 1e3:.3g} ms; "
        f"{report['conversions']} layout conversions, peak {report.get('peak_bytes', 0)} bytes"
    )


def run(args: argparse.Namespace) -> int:
    if args.seed < 0 or not (args.tolerance is None or 0 <= args.tolerance < np.inf):
        raise LaylineError("--seed and --tolerance must be finite and not negative")
    options = api.make_options(args.machine, args.layout, args.threads, args.dump_problem)
    source = "-" if args.model == "-" else Path(args.model)  # Never taken for IR text.
    started = time.perf_counter()
    with api.collector_paused():
        module, function = api.read_model(source, args.entry)
        signature = Signature.of(function)
        weights, shapes = read_weights(signature, args.weights), read_shapes(signature, args.shape)
        free = api.free_arguments(signature, weights)
        inputs: Arrays = ()
        expected: dict[int, np.ndarray] = {}
        candidates: Iterable[Arrays] = ()
        if args.inputs is None:
            candidates = candidate_inputs(function, shapes, free, args.seed)
        else:
            inputs, expected = _read_inputs(args.inputs, signature, free)
            shapes = {number: x.shape for number, x in zip(free, inputs, strict=True)} | shapes
        original = module.clone() if args.check else module
        model = api.build(module, function, args.target, options, weights, shapes)
    compile_seconds = time.perf_counter() - started
    if args.inputs is None:
        inputs = _first_accepted(model, candidates)
    started = time.perf_counter()
    results = _results_of(model, inputs)
    report: dict[str, Any] = {
        "target": args.target,
        "entry": model.entry,
        "compile_seconds": compile_seconds,
        "run_seconds": time.perf_counter() - started,
        **model.statistics(),
        "results": {
            f"out{number}": {"shape": list(x.shape), "dtype": str(x.dtype)}
            for number, x in enumerate(results)
        },
    }
    comparisons: dict[str, Comparison] = {}
    if args.check:
        against = str(args.inputs) if expected else "the reference"
        if not expected:
            reference = api.compile(
                original, target="reference", entry=model.entry, weights=weights
            )
            expected = dict(enumerate(_results_of(reference, inputs)))
        tolerance = _default_tolerance(original) if args.tolerance is None else args.tolerance
        comparisons = _compare_all(results, expected, tolerance, against)
        report["check"] = {
            "against": against,
            "passed": all(outcome.mismatch is None for outcome in comparisons.values()),
            "error": min(max((c.error for c in comparisons.values()), default=0.0), 1e308),
            "tolerance": tolerance,
        }
    mismatches = [f"{name} {c.mismatch}" for name, c in comparisons.items() if c.mismatch]
    if args.output is not None and not mismatches:
        write_npz(args.output, dict(zip(report["results"], results, strict=True)))
    if args.json:
        print(json.dumps(report))
    elif not mismatches:
        _print_report(report, comparisons)
    if mismatches:
        raise LaylineError(f"check failed: {mismatches[0]}", Location(args.model), mismatches[1:])
    return 0
