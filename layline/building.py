"""The steps from a model's source to a `Model`, which the API and the commands share."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from layline.arguments import BorrowedWeights, check_kind
from layline.dialects.diagnostics import error_at
from layline.errors import LaylineError
from layline.files import PathLike, file_name
from layline.model import Model
from layline.ragged.calls import RaggedCalls
from layline.reading import context, parse, verify
from layline.solvers.layout.strategies import STRATEGIES
from layline.targets.common.signature import Signature
from layline.transforms.arguments.bind_weights import bind_weights
from layline.transforms.arguments.shape_hints import format_shape_hints
from layline.transforms.arguments.stored_arguments import state_results
from layline.transforms.symbols import find_entry, isolate_entry
from layline.transforms.target import Options, Target, find_target
from layline.transforms.unpad import UNPADDED, UnpadPass

Source = PathLike | ModuleOp

PRECISIONS = ("f32", "bf16")


def read_model(source: Source, entry: str | None) -> tuple[ModuleOp, FuncOp]:
    """A module of our own, holding only the entry function and what it needs."""
    if isinstance(source, ModuleOp):
        module = source.clone()
        verify(module)
    elif isinstance(source, str | os.PathLike):
        module = parse(source)
    else:
        kind = type(source).__name__
        raise LaylineError(
            f"a model must be a path, IR text, xDSL module or torch.nn.Module, not a {kind}"
        )
    function = find_entry(module, entry)
    isolate_entry(module, function)
    return module, function


def free_arguments(signature: Signature, bound: Mapping[int, Any]) -> list[int]:
    """The numbers, before binding, of the arguments that the model will take."""
    return [number for number in range(len(signature.parameters)) if number not in bound]


def make_options(
    *,
    machine: PathLike | None,
    layout: str,
    threads: int | None,
    dump_problem: PathLike | None,
    precision: str | None,
    timing_only: bool,
    trace: PathLike | None,
) -> Options:
    """The options that do not refer to arguments; `build` adds the others."""
    check_kind("layout", layout, str, "a strategy's name")
    check_kind("precision", precision, str | None, "a type's name")
    check_kind("timing_only", timing_only, int | np.bool_ | None, "True or False")
    if layout not in STRATEGIES:
        raise LaylineError(f"unknown layout strategy '{layout}'; choose {', '.join(STRATEGIES)}")
    if precision not in (None, *PRECISIONS):
        raise LaylineError(f"unknown precision '{precision}'; choose {', '.join(PRECISIONS)}")
    return Options(
        machine=None if machine is None else file_name(machine, "a machine's file"),
        layout=layout,
        threads=check_threads(threads),
        dump_problem=None if dump_problem is None else file_name(dump_problem, "dump_problem"),
        precision=precision,
        timing_only=bool(timing_only),
        trace=None if trace is None else file_name(trace, "trace"),
    )


def check_threads(threads: int | None) -> int | None:
    if threads is not None and not (isinstance(threads, Integral) and threads >= 1):
        raise LaylineError(f"threads must be a whole number from 1 up, not {threads!r}")
    return None if threads is None else int(threads)


def refuse_foreign_options(target: Target, options: Options) -> None:
    for name in ("precision", "timing_only", "trace", "resident"):
        if getattr(options, name) and name not in target.extra_options:
            raise LaylineError(f"target '{target.name}' does not take --{name.replace('_', '-')}")


def build(
    module: ModuleOp,
    function: FuncOp,
    target: str,
    options: Options,
    weights: Mapping[int, Any],
    shapes: Mapping[int, Sequence[int]],
    resident: Collection[int],
    mask: int | None = None,
    progress: Callable[[str], None] = lambda step: None,
) -> Model:
    """Lowers and loads a module from `read_model`. Arguments are numbered before binding."""
    name, free = function.sym_name.data, free_arguments(Signature.of(function), weights)
    keeps_state = bool(state_results(function))
    calls = RaggedCalls.of(function, Signature.of(function), weights)
    options, borrowed = lower(
        module, function, target, options, weights, shapes, resident, mask, progress
    )
    progress("generating code")
    executable = find_target(target).load(module, name, options)
    if executable.state is not None:
        executable.state.rename(dict(enumerate(free)))
    elif keeps_state:
        raise LaylineError(f"target '{target}' does not take --state")
    borrowed.give_back()
    model = Model(executable, module, name, target, options)
    if calls:
        model.take_ragged_values(calls)
    return model


def lower(
    module: ModuleOp,
    function: FuncOp,
    target: str,
    options: Options,
    weights: Mapping[int, Any],
    shapes: Mapping[int, Sequence[int]],
    resident: Collection[int],
    mask: int | None,
    progress: Callable[[str], None],
) -> tuple[Options, BorrowedWeights]:
    """The first half of `build`: binds the weights, completes the options and runs the passes."""
    back_end, signature = find_target(target), Signature.of(function)
    free = free_arguments(signature, weights)
    if bound := sorted(weights.keys() & set(resident)):
        raise LaylineError(f"arg{bound[0]} cannot be both a weight and resident")
    if mask is not None and mask in weights:
        raise LaylineError(f"arg{mask} cannot be both a weight and the mask")
    typical = {
        position: shapes[number]
        for position, number in enumerate(free)
        if number in shapes and min(signature.parameters[number].shape, default=0) < 0
    }
    on_device = tuple(map(free.index, sorted(resident)))
    options = replace(options, shapes=format_shape_hints(typical), resident=on_device)
    refuse_foreign_options(back_end, options)
    passes = back_end.passes(options)
    if options.dump_problem and not passes:
        raise LaylineError(f"target '{target}' assigns no layouts, so it has no problem to dump")
    borrowed = BorrowedWeights(signature, weights)
    bind_weights(function, borrowed.weights)
    pass_context = context()
    unpad = () if mask is None else (UnpadPass(free.index(mask)),)
    for step in (*unpad, *passes):
        progress(step.name.removeprefix("layline-"))
        step.apply(pass_context, module)
        if step in unpad and UNPADDED not in function.attributes:
            raise error_at(function, "a mask must be given before layouts are assigned")
    return options, borrowed
