"""`layline run`: compiles a model, runs it once and reports on the results."""

import argparse
import json
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from layline import api
from layline.archive import is_archive
from layline.arrays import write_npz
from layline.commands.job import Arrays, Job, SavedJob
from layline.comparison import TOLERANCES, Comparison, compare
from layline.dialects.element_types import dtype_of, has_dtype
from layline.dialects.shapes import format_shape
from layline.errors import LaylineError, Location
from layline.reading import without_garbage_collection
from layline.transforms.symbols import find_entry
from layline.transforms.unpad import zero_padding


def _default_tolerance(module: ModuleOp, model: api.Model) -> float:
    """That of the narrowest float type that is computed in, whatever the results' types."""
    types = {result.type for op in module.walk() for result in op.results}
    dtypes = [*map(dtype_of, filter(has_dtype, types)), *map(np.dtype, model.working_dtypes())]
    return max((TOLERANCES.get(dtype.name, 0.0) for dtype in dtypes), default=0.0)


def _compare_all(
    results: Arrays, expected: Mapping[int, np.ndarray], tolerance: float, source: str
) -> dict[str, Comparison]:
    if sorted(expected) != list(range(len(results))):
        names = ", ".join(f"out{number}" for number in sorted(expected))
        raise LaylineError(f"the model has {len(results)} result(s), but {source} has {names}")
    comparisons: dict[str, Comparison] = {}
    for number, result in enumerate(results):
        wanted = expected[number]
        if wanted.dtype.kind not in "biu" and wanted.dtype.name not in TOLERANCES:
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


def _print_simulation(statistics: Mapping[str, float]) -> None:
    if "cycles" in statistics:
        figures = (
            f"{name.replace('_', ' ')} {value:.10g}"
            for name, value in statistics.items()
            if name not in ("conversions", "peak_bytes")
        )
        print(f"simulated: {', '.join(figures)}")


def run(args: argparse.Namespace) -> int:
    if args.seed < 0 or not (args.tolerance is None or 0 <= args.tolerance < np.inf):
        raise LaylineError("--seed and --tolerance must be finite and not negative")
    if args.timing_only and (args.check or args.output is not None):
        raise LaylineError("--timing-only computes no results for --check or --output")
    started = time.perf_counter()
    with without_garbage_collection():
        job = SavedJob(args) if is_archive(args.model) else Job(args, args.timing_only, args.trace)
        job.choose_inputs(args.inputs, args.seed)
        original = job.module.clone() if args.check else job.module
        model = job.build()
    compile_seconds = time.perf_counter() - started
    inputs, results, run_seconds = job.run(model)
    statistics = model.statistics()
    report: dict[str, Any] = {
        "target": job.target,
        "entry": model.entry,
        "compile_seconds": compile_seconds,
        "run_seconds": run_seconds,
        **statistics,
        "results": {
            f"out{number}": {"shape": list(x.shape), "dtype": str(x.dtype)}
            for number, x in enumerate(results)
        },
    }
    comparisons: dict[str, Comparison] = {}
    if args.check:
        expected = job.expected
        against = str(args.inputs) if expected else "the reference"
        if not expected:
            reference = api.compile(
                original, target="reference", entry=model.entry, weights=job.weights
            )
            expected = dict(enumerate(job.run_on(reference, inputs).results))
        if job.mask is not None:
            lowered, given = find_entry(model.module, model.entry), inputs[job.free.index(job.mask)]
            expected = {n: zero_padding(lowered, given, n, x) for n, x in expected.items()}
        tolerance = (
            _default_tolerance(original, model) if args.tolerance is None else args.tolerance
        )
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
        _print_simulation(statistics)
    if mismatches:
        raise LaylineError(f"check failed: {mismatches[0]}", Location(args.model), mismatches[1:])
    return 0
