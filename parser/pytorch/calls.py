"""Lowers one ATen call, through PyTorch's decompositions where it has no lowering of its own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from layline.parser.pytorch.aten import COMPLEX_LOWERINGS, LOWERINGS
from layline.parser.pytorch.aten.complex_numbers import Complex
from layline.parser.pytorch.builder import Builder, Meta, Tensor
from layline.parser.pytorch.mutation import functional_form, is_mutating, storage_of
from layline.parser.pytorch.scalars import UnsupportedError
from layline.parser.pytorch.sizes import SYMBOLIC, is_static

_MAX_DEPTH = 16


class MissingOpError(UnsupportedError):
    """An op has neither a lowering nor a decomposition."""

    def __init__(self, op: object) -> None:
        super().__init__(f"unsupported op '{op}'")
        self.op = op


class _WriteThroughViewError(UnsupportedError):
    pass


@cache
def _lowering_of(op: OpOverload, is_complex: bool) -> Callable[..., Any] | None:
    namespace, name, overload = str(op).split(".")
    name = name if namespace == "aten" else f"{namespace}.{name}"
    table = COMPLEX_LOWERINGS if is_complex else LOWERINGS
    return table.get(f"{name}.{overload}") or table.get(name)


def _has_complex(values: Iterable[Any]) -> bool:
    return any(
        _has_complex(x) if isinstance(x, list | tuple) else isinstance(x, Complex) for x in values
    )


def _in_schema_order(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Passes by position, with its default, every argument that can be."""
    args, kwargs = list(args), dict(kwargs)
    for argument in op._schema.arguments[len(args) :]:
        if not argument.kwarg_only:
            args.append(kwargs.pop(argument.name, argument.default_value))
    return args, kwargs


class Calls:
    def __init__(
        self, builder: Builder, mode: FakeTensorMode, constant: Callable[[torch.Tensor], Any]
    ) -> None:
        self.builder = builder
        self.constant = constant
        self._mode = mode
        self._depth = 0

    def meta(self, fake: torch.Tensor) -> Meta:
        shape = tuple(map(self.builder.sizes.of, fake.shape))
        for size in shape:
            if not is_static(size):
                self.builder.sizes.index(size)  # Refuses a size that only the data gives.
        return Meta(shape, fake.dtype.to_real())

    def lower(
        self,
        op: OpOverload,
        arguments: tuple[Sequence[Any], Mapping[str, Any]],
        fakes: Callable[[], Any],
        result: Any,
        used: Sequence[int] | None = None,
    ) -> Any:
        """`fakes` gives PyTorch's view of the arguments, and `result` is its view of the result.
        `used` lists the results that are needed, if not all are."""
        op = functional_form(op) or op
        listed = result if isinstance(result, tuple | list) else [result]
        tensors = [x for x in listed if isinstance(x, torch.Tensor)]
        gives_complex = any(x.dtype.is_complex for x in tensors)
        args, kwargs = _in_schema_order(op, *arguments)
        lowering = _lowering_of(op, gives_complex or _has_complex(args))
        if lowering is not None and not is_mutating(op):
            b = self.builder
            b.results, b.gives_complex, b.fakes = (
                list(map(self.meta, tensors)),
                gives_complex,
                fakes,
            )
            lowered = lowering(b, *args, **kwargs)
            if isinstance(lowered, list):
                needed = range(len(lowered)) if used is None else used
                if all(lowered[n] is not None for n in needed):
                    return lowered
            elif lowered is not NotImplemented:
                return lowered
        return self._decompose(op, arguments, fakes())

    def _decompose(self, op: OpOverload, arguments: Any, fakes: Any) -> Any:
        function = op.decompose if op._can_decompose() else decomposition_table.get(op)
        if function is None or self._depth == _MAX_DEPTH or is_mutating(op):
            raise MissingOpError(op)
        if torch.Tag.nondeterministic_seeded in op.tags and not op._can_decompose():
            raise UnsupportedError(f"'{op}' draws random numbers, which is not supported")
        try:
            return self._trace(op, function, arguments, fakes)
        except _WriteThroughViewError:
            return self._trace(op, torch.func.functionalize(function), arguments, fakes)

    def _trace(
        self, op: OpOverload, function: Callable[..., Any], arguments: Any, fakes: Any
    ) -> Any:
        tracer = _Tracer(self)
        for fake, value in zip(tree_leaves(fakes), tree_leaves(arguments), strict=False):
            if isinstance(fake, torch.Tensor):
                tracer.remember(fake, value)
        self._depth += 1
        uses_onednn = torch._C._get_mkldnn_enabled()
        try:
            # With oneDNN on, some ops decompose into calls of that library.
            torch._C._set_mkldnn_enabled(False)
            with self._mode, enable_python_dispatcher(), tracer:
                result = function(*fakes[0], **fakes[1])
        finally:
            self._depth -= 1
            torch._C._set_mkldnn_enabled(uses_onednn)
        if result is NotImplemented:
            raise MissingOpError(op)
        return tracer.translate(result)


class _Tracer(TorchDispatchMode):
    """Lowers each op that a decomposition runs on fake tensors."""

    def __init__(self, calls: Calls) -> None:
        super().__init__()
        self._calls = calls
        # Holding the fake tensors keeps their ids unique.
        self._values: dict[int, tuple[torch.Tensor, Tensor | None]] = {}

    def remember(self, fake: torch.Tensor, value: Tensor | None) -> None:
        self._values[id(fake)] = fake, value

    def translate(self, structure: Any) -> Any:
        def leaf(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return self._calls.builder.sizes.of(x) if isinstance(x, SYMBOLIC) else x
            if not isinstance(x, FakeTensor):
                return self._calls.constant(x)
            if (value := self._values.get(id(x), (x, None))[1]) is None:
                raise _WriteThroughViewError("its decomposition writes through a view")
            return value

        return map_aggregate(structure, leaf)

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        fakes = args, kwargs or {}
        result = func(*fakes[0], **fakes[1])
        results = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if not results:
            return result
        arguments = self.translate(fakes)
        with _disable_current_modes():
            lowered = self._calls.lower(func, arguments, lambda: fakes, result)
        if is_mutating(func):
            for fake, _ in list(self._values.values()):
                if storage_of(fake) == storage_of(args[0]):
                    self.remember(fake, None)
        for fake, value in zip(tree_leaves(result), tree_leaves(lowered), strict=True):
            if isinstance(fake, torch.Tensor):
                self.remember(fake, value)
        return result
