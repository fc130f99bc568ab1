"""`layline.compile`, and the model that it returns."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any

from xdsl.dialects.builtin import IntegerAttr, ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.traits import SymbolTable

from layline.arguments import (
    BorrowedWeights,
    ShapeSource,
    WeightSource,
    read_shapes,
    read_weights,
)
from layline.errors import LaylineError
from layline.reading import context, parse, verify
from layline.solvers.layout.strategies import STRATEGIES
from layline.targets.common.signature import Signature
from layline.transforms.bind_weights import bind_weights
from layline.transforms.symbols import find_entry, isolate_entry
from layline.transforms.target import Executable, Options, find_target

Source = str | os.PathLike[str] | ModuleOp


class Model:
    """A compiled model. Call it with NumPy arrays; it returns one, or a tuple of several."""

    __slots__ = ("__call__", "__weakref__", "_executable", "entry", "module", "target")

    # A slot rather than a method, so that a call reaches native code without a Python frame.
    __call__: Callable[..., Any]

    def __init__(self, executable: Executable, module: ModuleOp, entry: str, target: str) -> None:
        self.__call__ = getattr(executable, "fast_call", executable)
        self._executable = executable
        self.module = module
        """The IR that the target loaded."""
        self.entry = entry
        self.target = target

    def statistics(self) -> dict[str, int]:
        """`conversions` between layouts in each run, and `peak_bytes` in the latest one."""
        function = SymbolTable.lookup_symbol(self.module, self.entry)
        count = function.attributes.get("layout.conversions") if function else None
        conversions = count.value.data if isinstance(count, IntegerAttr) else 0
        return {"conversions": conversions, **self._executable.statistics()}

    def __repr__(self) -> str:
        return f"<layline.Model @{self.entry} on {self.target}>"


@contextmanager
def collector_paused() -> Iterator[None]:
    """Building IR allocates so many objects that Python's collector would take much of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_model(source: Source, entry: str | None) -> tuple[ModuleOp, FuncOp]:
    """A module of our own, holding only the entry function and what it needs."""
    if isinstance(source, ModuleOp):
        module = source.clone()
        verify(module)
    elif isinstance(source, str | os.PathLike):
        module = parse(source)
    else:
        kind = type(source).__name__
        raise LaylineError(f"a model must be a path, IR text or xDSL module, not a {kind}")
    function = find_entry(module, entry)
    isolate_entry(module, function)
    return module, function


def compile(
    model: Source,
    *,
    target: str = "cpu",
    machine: str | os.PathLike[str] | None = None,
    layout: str = "optimal",
    entry: str | None = None,
    threads: int | None = None,
    weights: WeightSource | None = None,
    shapes: ShapeSource | None = None,
    example_inputs: Any = None,
    dump_problem: str | os.PathLike[str] | None = None,
) -> Model:
    """Compiles a path, IR text or xDSL module, which is left as it was.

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

    Raises:
        LaylineError: If the model or an option is at fault.
    """
    with collector_paused():
        module, function = read_model(model, entry)
        signature = Signature.of(function)
        values = read_weights(signature, weights)
        typical = read_shapes(signature, shapes)
        if example_inputs is not None:
            typical = _example_shapes(signature, values, example_inputs) | typical
        options = make_options(machine, layout, threads, dump_problem)
        return build(module, function, target, options, values, typical)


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
    machine: str | os.PathLike[str] | None,
    layout: str,
    threads: int | None,
    dump_problem: str | os.PathLike[str] | None,
) -> Options:
    if layout not in STRATEGIES:
        raise LaylineError(f"unknown layout strategy '{layout}'; choose {', '.join(STRATEGIES)}")
    if threads is not None and not (isinstance(threads, Integral) and threads >= 1):
        raise LaylineError(f"threads must be a whole number from 1 up, not {threads!r}")
    return Options(
        machine=None if machine is None else str(machine),
        layout=layout,
        threads=None if threads is None else int(threads),
        dump_problem=None if dump_problem is None else str(dump_problem),
    )


def build(
    module: ModuleOp,
    function: FuncOp,
    target: str,
    options: Options,
    weights: Mapping[int, Any],
    shapes: Mapping[int, Sequence[int]],
) -> Model:
    """Lowers and loads a module from `read_model`. Arguments are numbered before binding."""
    back_end, name, signature = find_target(target), function.sym_name.data, Signature.of(function)
    typical = tuple(
        f"arg{position}={'x'.join(map(str, shapes[number]))}"
        for position, number in enumerate(free_arguments(signature, weights))
        if number in shapes and min(signature.parameters[number].shape, default=0) < 0
    )
    options = replace(options, shapes=typical)
    borrowed = BorrowedWeights(signature, weights)
    bind_weights(function, borrowed.weights)
    pass_context = context()
    for step in back_end.passes(options):
        step.apply(pass_context, module)
    executable = back_end.load(module, name, options)
    borrowed.give_back()
    return Model(executable, module, name, target)
