"""`layline report`: compiles and runs a model, and explains the decisions on one HTML page."""

import argparse
from collections.abc import Mapping
from math import inf

import numpy as np

from layline.commands.job import Job
from layline.dialects.diagnostics import error_at, handling_remarks
from layline.dialects.shapes import format_shape
from layline.errors import LaylineError, Location
from layline.files import place_of, replacing
from layline.progress import Progress
from layline.reading import without_garbage_collection
from layline.report import padding, require_libraries
from layline.report.dataflow import Node, read_nodes
from layline.report.strategies import compare_strategies
from layline.report.times import read_times, repeat
from layline.transforms.assign_layouts.observing import Assignment, observing
from layline.transforms.specialize import dynamic_arguments
from layline.transforms.symbols import find_entry
from layline.transforms.target import find_target


def run(args: argparse.Namespace) -> int:
    require_libraries("jinja2", "matplotlib", "pygraphviz")
    if args.time_limit is not None and not 0 < args.time_limit < inf:
        raise LaylineError("--time-limit must be a positive number of seconds")
    with Progress() as progress:
        page = _page(args, progress)
    with replacing(args.output) as scratch:
        scratch.write_text(page, encoding="utf-8")
    return 0


def _page(args: argparse.Namespace, progress: Progress) -> str:
    from layline.report.memory import read_packings
    from layline.report.page import Report, render_page

    remarks: list[tuple[Location | None, str]] = []
    choices: list[tuple[Assignment, list[Node]]] = []
    inputs: Mapping[int, np.ndarray] = {}
    runs, statistics = [], {}

    def observe(assignment: Assignment) -> None:
        if assignment.function.sym_name.data == entry:
            choices.append((assignment, read_nodes(assignment)))

    progress("reading")
    with observing(observe), handling_remarks(lambda *remark: remarks.append(remark)):
        with without_garbage_collection():
            is_simulated = "timing_only" in find_target(args.target or "cpu").extra_options
            job = Job(args, timing_only=is_simulated)
            # A simulated target may lower a dynamic model only as it loads it for some shapes.
            needs_shapes = is_simulated and bool(dynamic_arguments(job.function))
            entry, tables = job.function.sym_name.data, padding.ragged_tables(job.function)
            if args.inputs is not None or needs_shapes or not args.no_run:
                job.choose_inputs(args.inputs, seed=0)
                job.price_made_up_shapes()
            model = job.lower(progress) if args.no_run and not needs_shapes else job.build(progress)
        if model is not None and not args.no_run:
            progress("running")
            inputs = dict(zip(job.free, job.run(model).inputs, strict=True))
            arguments = [array for number, array in inputs.items() if number not in model.state]
            runs = repeat(lambda: model.timeline(*arguments))
            statistics = model.statistics()
    if not choices:
        cause = "the model has them already, or the target chooses none"
        cause += " before it runs" if args.no_run else ""
        raise error_at(job.function, f"there is no choice of layouts to report: {cause}")
    assignment, nodes = choices[-1]
    # A target that specialises on shapes lowers a copy of the function.
    lowered = assignment.function if assignment.function.parent else find_entry(job.module, entry)
    savings = padding.ragged_savings(tables, {**job.weights, **inputs}) if inputs else []
    if job.mask is not None and inputs:
        savings += padding.mask_savings(lowered, inputs[job.mask])
    shapes = {number: array.shape for number, array in inputs.items()} or job.shapes
    hints = [
        f"arg{position}={format_shape(shapes[number])}"
        for position, number in enumerate(job.free)
        if shapes.get(number)
    ]
    progress("comparing strategies")
    problem = assignment.graph.problem
    comparison = compare_strategies(
        problem, job.options.layout, assignment.solution, args.time_limit
    )
    progress("drawing")
    names = ("machine", "threads", "precision")
    settings = {"target": job.target}
    settings |= {name: str(value) for name in names if (value := getattr(args, name)) is not None}
    for number, shape in shapes.items():
        if min(job.signature.parameters[number].shape, default=0) < 0:
            settings[f"arg{number}"] = format_shape(shape)
    report = Report(
        place_of(args.model).file,
        entry,
        settings,
        nodes,
        job.options.layout,
        comparison,
        read_times(runs, nodes) if runs else None,
        read_packings(lowered, hints, runs[0] if runs else None),
        savings,
        list(dict.fromkeys(remarks)),
        statistics,
    )
    return render_page(report)
