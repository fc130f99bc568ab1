"""Exports a module with as many dynamic sizes as it allows, and says what the graph assumes."""

import inspect
import logging
import traceback
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import NoneType
from typing import Any, cast

import sympy
import torch
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree
from xdsl.dialects.builtin import ModuleOp

from layline.dialects.diagnostics import error_at
from layline.errors import LaylineError
from layline.parser.pytorch import guards
from layline.parser.pytorch.locations import LineRecorder, Locations
from layline.parser.pytorch.sizes import SYMBOLIC, Size, expression_of
from layline.pytorch.assignments import Assignments
from layline.pytorch.inputs import Inputs
from layline.pytorch.probes import Probe, all_hold
from layline.pytorch.shortcuts import Shortcuts
from layline.pytorch.signatures import signature_of

Dynamic = bool | Mapping[int | str, Sequence[int]] | None
Axes = list[set[int]]
"""Some axes of each input tensor."""

_OUTPUT_TYPES = (torch.Tensor, *SYMBOLIC, int, float, str, NoneType)
_IMAGE_LAYERS = (
    torch.nn.Conv2d,
    torch.nn.Conv3d,
    torch.nn.ConvTranspose2d,
    torch.nn.ConvTranspose3d,
)


@dataclass
class Exported:
    program: ExportedProgram
    output_spec: pytree.TreeSpec
    assumed: list[Size]
    """Conditions on the inputs' sizes, without which the graph may differ from the module."""
    fixed: dict[Size, int]
    """Symbols that are better static."""


@contextmanager
def tracing() -> Iterator[None]:
    """Has PyTorch record its assumptions about sizes of 1, which it otherwise makes silently."""
    logger = logging.getLogger("torch")
    levels = {
        each: each.level for each in (logger, *map(logger.getChild, ("fx", "_export", "export")))
    }
    with (
        cast(Any, shape_config).patch(backed_size_oblivious=True),
        torch.inference_mode(False),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        for each in levels:
            each.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            for each, level in levels.items():
                each.setLevel(level)


def from_program(program: ExportedProgram) -> Exported:
    assumed = [*guards.guards_of(program), *_squeeze_guards(program)]
    assert program.call_spec.out_spec is not None
    return Exported(program, program.call_spec.out_spec, assumed, {})


def from_module(
    module: torch.nn.Module,
    inputs: Inputs,
    dynamic: Dynamic,
    static: Collection[int] = (),
    runnable: bool = True,
) -> Exported:
    """The `static` inputs keep their sizes. A module is not `runnable` if it lacks its weights."""
    flat = _Flat(module, inputs, runnable)
    wanted = _dynamic_axes(module, inputs, dynamic)
    wanted = [set[int]() if n in static else axes for n, axes in enumerate(wanted)]
    examples = inputs.examples
    # PyTorch fixes the sizes that are 1 in the example, so it is shown a larger one. Where the
    # module then fails or takes another path, fewer of them are enlarged.
    ones = [{n for n in axes if x.shape[n] == 1} for x, axes in zip(examples, wanted, strict=True)]
    attempts = [ones, [axes & {0} for axes in ones], [set[int]() for _ in ones]]
    failure: Exception | None = None
    for number, grown in enumerate(attempts):
        if grown in attempts[:number]:
            continue
        axes = [all - (one - more) for all, one, more in zip(wanted, ones, grown, strict=True)]
        try:
            program = _export(flat, examples, axes, grown)
        except Exception as error:
            failure = error
            continue
        if (exported := _checked(flat, program, dynamic is None)) is not None:
            return exported
    if dynamic is None and any(wanted):  # Some modules can only be traced at fixed sizes.
        exported = from_module(module, inputs, dynamic=False)
        reason = _first_line(failure) if failure else "the graph does not fit the example"
        with warnings.catch_warnings(action="default"):
            warnings.warn(f"Layline compiles for the example's sizes only: {reason}", stacklevel=2)
        return exported
    raise _export_error(failure) from failure


class _Flat(torch.nn.Module):
    """The module as a function from a list of tensors to a list of outputs."""

    def __init__(self, module: torch.nn.Module, inputs: Inputs, runnable: bool) -> None:
        super().__init__()
        self.runnable = runnable
        self.module = module
        self.inputs = inputs
        specs: list[pytree.TreeSpec] = []
        # Export restores a module's attributes afterwards, but not what its functions hold.
        self.record_spec, self.output_spec = specs.append, lambda: specs[-1]

    def forward(self, *tensors: torch.Tensor) -> list[Any]:
        args, kwargs = self.inputs.arguments(tensors)
        # A Hugging Face model would otherwise return a cache object, which export cannot.
        parameters = signature_of(self.module.forward).parameters
        has_cache = any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))
        if "use_cache" in list(parameters)[len(args) :] and not has_cache:
            kwargs = {"use_cache": False, **kwargs}
        assignments = Assignments(self.module)
        try:
            with Shortcuts(), LineRecorder(inspect.currentframe()), assignments:
                outputs, spec = pytree.tree_flatten(self.module(*args, **kwargs))
        except GuardOnDataDependentSymNode as error:  # Export would print the whole graph.
            raise _export_error(error) from error
        for kind in map(type, outputs):
            if not issubclass(kind, _OUTPUT_TYPES):
                raise LaylineError(
                    f"the model returns a {kind.__name__}, which PyTorch cannot take apart; return "
                    "tensors, or see torch.export.register_dataclass"
                )
        self.record_spec(spec)
        return assignments.as_writes(outputs)


def _dynamic_axes(module: torch.nn.Module, inputs: Inputs, dynamic: Dynamic) -> Axes:
    if isinstance(dynamic, Mapping):
        axes: Axes = [set() for _ in inputs.examples]
        for key, listed in dynamic.items():
            number = inputs.number_of(key)
            rank = inputs.examples[number].dim()
            for axis in listed if isinstance(listed, Iterable) else [listed]:
                if not isinstance(axis, int) or not -rank <= axis < rank:
                    raise LaylineError(f"{inputs.names[number]} has no axis {axis!r}")
                axes[number].add(axis % rank)
        return axes
    if dynamic not in (None, True, False):
        raise LaylineError("dynamic must be True, False, or a mapping from inputs to their axes")
    takes_images = any(isinstance(part, _IMAGE_LAYERS) for part in module.modules())

    def varies(x: torch.Tensor, axis: int) -> bool:
        if dynamic is False or x.shape[axis] == 0:
            return False
        if axis > 0 and dynamic is None and takes_images and x.dim() >= 4:
            return False
        is_length = axis == 1 and x.dim() == 2 + x.is_floating_point()
        return x.shape[axis] > 1 or axis == 0 or is_length

    return [{axis for axis in range(x.dim()) if varies(x, axis)} for x in inputs.examples]


def _export(
    flat: _Flat, examples: Sequence[torch.Tensor], axes: Axes, grown: Axes
) -> ExportedProgram:
    # Copies, because export takes inputs that share memory to be one, and notes their strides.
    shown = tuple(
        x.detach()
        .expand([2 if axis in more else -1 for axis in range(x.dim())])
        .clone(memory_format=torch.contiguous_format)
        for x, more in zip(examples, grown, strict=True)
    )
    shapes = (tuple(dict.fromkeys(each, Dim.AUTO) for each in axes),) if any(axes) else None
    return torch.export.export(flat, shown, dynamic_shapes=shapes, strict=False)


def _squeeze_guards(program: ExportedProgram) -> list[Size]:
    return [sympy.Ne(size, 1) for size in guards.unsqueezed_sizes(program)]


def _checked(flat: _Flat, program: ExportedProgram, may_fix: bool) -> Exported | None:
    """None if the graph does not hold for the user's own example."""
    inputs, output_spec = flat.inputs, flat.output_spec()
    fakes = [node.meta["val"] for node in guards.user_inputs(program)]
    sizes = [
        (expression_of(size), actual)
        for fake, example in zip(fakes, inputs.examples, strict=True)
        for size, actual in zip(fake.shape, example.shape, strict=True)
    ]
    values = {size: actual for size, actual in sizes if isinstance(size, sympy.Symbol)}
    probe = Probe(flat if flat.runnable else None, program, inputs.examples, values)
    assumed = probe.needed(guards.guards_of(program), _squeeze_guards(program))
    if not all_hold([*assumed, *(sympy.Eq(size, actual) for size, actual in sizes)], values):
        return None
    fixed = {size: values[size] for size in _head_sizes(program) if may_fix and size in values}
    return Exported(program, output_spec, assumed, fixed)


def _head_sizes(program: ExportedProgram) -> list[Size]:
    """Attention's kernels want the width of a head at compile time."""
    return [
        expression_of(operand.meta["val"].shape[-1])
        for node in program.graph.nodes
        if node.target is torch.ops.aten.scaled_dot_product_attention.default
        for operand in node.args[:3]
    ]


def _first_line(error: Exception) -> str:
    if isinstance(error, LaylineError):
        return error.message
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _export_error(error: Exception | None) -> LaylineError:
    if error is None:
        return LaylineError("the example's sizes cannot all be dynamic; pass dynamic=False")
    if isinstance(error, LaylineError):
        return error
    message = f"torch.export cannot trace the model: {_first_line(error)}"
    if isinstance(error, GuardOnDataDependentSymNode):
        message = "the model branches on a tensor's values, which torch.export cannot trace"
    place = ModuleOp([])
    trace = "".join(traceback.format_tb(error.__traceback__))
    place.location = Locations().of_trace(trace) or place.location
    return error_at(place, message)
