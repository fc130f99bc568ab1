"""`layline.compile`, and the model that it returns."""

import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from xdsl.dialects.builtin import IntegerAttr, ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.traits import SymbolTable

from layline.arguments import (
    Arg,
    ArgList,
    BorrowedWeights,
    ShapeSource,
    WeightSource,
    check_kind,
    read_number,
    read_numbers,
    read_shapes,
    read_weights,
)
from layline.dialects.diagnostics import error_at
from layline.errors import LaylineError
from layline.files import file_name
from layline.printing import save
from layline.progress import Progress
from layline.ragged.calls import RaggedCalls
from layline.reading import context, parse, verify, without_garbage_collection
from layline.solvers.layout.strategies import STRATEGIES
from layline.state import StateSource, declare_state
from layline.targets.common.signature import Signature
from layline.targets.common.stored import logical_signature
from layline.transforms.arguments.bind_weights import bind_weights
from layline.transforms.arguments.shape_hints import format_shape_hints
from layline.transforms.arguments.state import State
from layline.transforms.arguments.stored_arguments import state_results
from layline.transforms.symbols import find_entry, isolate_entry
from layline.transforms.target import Executable, Options, Target, find_target
from layline.transforms.target.timeline import Timeline
from layline.transforms.unpad import UNPADDED, UnpadPass

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module

    from layline.pytorch.export import Dynamic
    from layline.pytorch.model import Convention

PathLike = str | os.PathLike[str]
Source = PathLike | ModuleOp

PRECISIONS = ("f32", "bf16")


class Model:
    """A compiled model. Call it with NumPy arrays; it returns one, or a tuple of several."""

    __slots__ = ("__call__", "__dict__", "__weakref__")

    # A slot rather than a method, so that a call reaches native code without a Python frame.
    __call__: Callable[..., Any]

    def __init__(
        self, executable: Executable, module: ModuleOp, entry: str, target: str, options: Options
    ) -> None:
        self.__call__ = getattr(executable, "fast_call", executable)
        self._executable = executable
        self.module = module
        """The IR that the target loaded."""
        self.entry = entry
        self.target = target
        self.options = options
        self.convention: Convention | None = None
        """How a model made from PyTorch takes and returns tensors."""
        self.ragged_calls: RaggedCalls | None = None
        function = SymbolTable.lookup_symbol(module, entry)
        count = function.attributes.get("layout.conversions") if function else None
        self._conversions = count.value.data if isinstance(count, IntegerAttr) else 0
        self.state = State({}) if executable.state is None else executable.state
        """The arguments that the model keeps between calls."""

    def statistics(self) -> dict[str, float]:
        """`conversions` between layouts, and the latest run's `peak_bytes` and any `cycles`."""
        return {"conversions": self._conversions, **self._executable.statistics()}

    def timeline(self, *arguments: Any) -> Timeline | None:
        """When each op ran in one call on these NumPy arrays, if the target can tell."""
        return self._executable.timeline(*arguments)

    def working_dtypes(self) -> Sequence[np.dtype]:
        """Number formats that the target computes in, beyond the model's own."""
        return self._executable.working_dtypes()

    def save(self, path: PathLike) -> None:
        """Writes the model, with its weights and present state, for `layline.load`."""
        from layline import saving

        saving.save(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        from layline import saving

        return saving.from_bytes, (saving.to_bytes(self),)

    def __repr__(self) -> str:
        return f"<layline.Model @{self.entry} on {self.target}>"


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


def compile(
    model: "Source | Module | ExportedProgram",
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
    dynamic: "Dynamic" = None,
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
    _refuse_foreign_options(find_target(target), options)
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


def _refuse_foreign_options(target: Target, options: Options) -> None:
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
        model.__call__, model.ragged_calls = calls.around(model.__call__), calls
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
    _refuse_foreign_options(back_end, options)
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
