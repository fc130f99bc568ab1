"""`layline.compile`."""

from __future__ import annotations  # So that `inspect` needs no PyTorch.

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from layline.arguments import (
    Arg,
    ArgList,
    ShapeSource,
    WeightSource,
    check_kind,
    read_number,
    read_numbers,
    read_shapes,
    read_weights,
)
from layline.building import (
    Source,
    build,
    free_arguments,
    make_options,
    read_model,
    refuse_foreign_options,
)
from layline.errors import LaylineError
from layline.files import PathLike
from layline.model import Model
from layline.printing import save
from layline.progress import Progress
from layline.ragged.calls import RaggedCalls
from layline.reading import without_garbage_collection
from layline.state import StateSource, declare_state
from layline.targets.common.signature import Signature
from layline.targets.common.stored import logical_signature
from layline.transforms.arguments.stored_arguments import state_results
from layline.transforms.symbols import find_entry
from layline.transforms.target import find_target

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module

    from layline.pytorch.export import Dynamic


def compile(
    model: Source | Module | ExportedProgram,
    *,
    target: str = "cpu",
    machine: PathLike | None = None,
    layout: str = "optimal",
    entry: str | None = None,
    threads: int | None = None,
    weights: WeightSource | None = None,
    shapes: ShapeSource | None = None,
    example_inputs: Any = None,
    dump_problem: PathLike | None = None,
    precision: str | None = None,
    timing_only: bool = False,
    trace: PathLike | None = None,
    resident: ArgList = (),
    state: StateSource = (),
    mask: Arg | None = None,
    dynamic: Dynamic = None,
    save_mlir: PathLike | None = None,
) -> Model:
    """Compiles a path, IR or kernel text, xDSL module or PyTorch model, which is left as it was.

    A `torch.nn.Module` needs `example_inputs`, and the result takes and returns tensors as the
    module does. Options then name an argument by its name in `forward` or by its index among the
    input tensors, and `weights` maps parameter names to values that replace the module's own.

    Args:
        target: `cpu`, `reference`, or a name from the entry-point group `layline.targets`.
        machine: A machine's name or TOML file; by default the target's own.
        layout: The layout strategy.
        entry: The function to run; by default `main`, or the only public one.
        threads: By default, every core that the process may use.
        weights: Arguments to make constant: a mapping, or an `.npz` or `.safetensors` file. Keys
            are indices or `argN`. The model takes the other arguments, in order, and later
            changes to the arrays do not affect it.
        shapes: Typical shapes of dynamic arguments, such as `{"arg0": (4, 128)}`. They guide
            costs; the model still accepts any size.
        example_inputs: Arguments for one call, which supply the shapes that `shapes` does not.
        dump_problem: A file to receive the layout problem.
        precision: `f32` or `bf16` for the operands of products; by default the model's own types.
        timing_only: A simulator counts cycles and computes nothing, so a call returns None.
        trace: A file to receive a simulator's trace.
        resident: Arguments that already sit in the device's memory.
        state: Arguments that the model keeps, and that results update: see `Model.state`. A call
            neither takes those arguments nor returns those results.
        mask: The argument that is a padding mask. Only real positions are computed, wherever
            that is provably safe, and results hold zeros at padded ones.
        dynamic: Which sizes of a module's inputs may differ from the example's: all, none, or
            the axes listed for each input. By default, all but those within an image.
        save_mlir: A file to receive the model as it was read, before any pass.

    Raises:
        LaylineError: If the model or an option is at fault.
    """
    options = make_options(
        machine=machine,
        layout=layout,
        threads=threads,
        dump_problem=dump_problem,
        precision=precision,
        timing_only=timing_only,
        trace=trace,
    )
    check_kind("target", target, str, "a name")
    check_kind("entry", entry, str | None, "a function's name")
    refuse_foreign_options(find_target(target), options)
    with without_garbage_collection(), Progress() as progress:
        imported = None
        if _is_pytorch(model):
            from layline.pytorch.model import TorchModel

            imported = TorchModel(model, example_inputs, dynamic, weights, state, progress)
            module, function = imported.module, find_entry(imported.module, entry)
            weights, state, example_inputs = None, (), None
            resident = imported.numbers(resident)
            mask = None if mask is None else imported.inputs.number_of(mask)
        elif dynamic is not None:
            raise LaylineError("dynamic applies only to a torch.nn.Module")
        else:
            progress("reading")
            module, function = read_model(cast(Source, model), entry)
        signature = logical_signature(function)
        values = read_weights(signature, weights)
        declare_state(function, state, values)
        typical = read_shapes(signature, imported.shapes(shapes) if imported else shapes)
        if example_inputs is not None:
            kept = values | state_results(function)
            if calls := RaggedCalls.of(function, signature, values):
                example_inputs = calls.arrays(example_inputs)
            typical = _example_shapes(signature, kept, example_inputs) | typical
        on_device = read_numbers(signature, resident)
        if save_mlir is not None:
            save(module, save_mlir)
        padding = read_number(signature, mask)
        built = build(
            module, function, target, options, values, typical, on_device, padding, progress
        )
        if imported:
            imported.adapt(built)
        return built


def _is_pytorch(model: object) -> bool:
    """Without importing torch: whoever has such a model has done that."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)


def _example_shapes(
    signature: Signature, bound: Mapping[int, Any], examples: Any
) -> dict[int, tuple[int, ...]]:
    free = free_arguments(signature, bound)
    remaining = replace(signature, parameters=tuple(signature.parameters[n] for n in free))
    arrays = remaining.check(examples if isinstance(examples, tuple | list) else [examples])
    return {number: array.shape for number, array in zip(free, arrays, strict=True)}
