"""Runs blocks of ops through a registry of handlers."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ShapedType, TensorType, UnregisteredOp
from xdsl.ir import Block, Operation, SSAValue

from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import dtype_of
from layline.dialects.shapes import fits, format_shape
from layline.errors import LaylineError

Handler = Callable[[Any, list[np.ndarray], "Frame"], Sequence[np.ndarray]]
"""Takes an op, its operands' values and the frame. Returns its results' values."""

_HANDLERS: dict[str | type[Operation], Handler] = {}


def evaluates[H: Handler](*ops: str | type[Operation]) -> Callable[[H], H]:
    """Registers a handler for ops of these names, or else of these classes."""

    def register(handler: H) -> H:
        _HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


def _handler_of(op: Operation) -> Handler | None:
    return _HANDLERS.get(op.name) or next(filter(None, map(_HANDLERS.get, type(op).__mro__)), None)


def _first_unsupported(ops: Iterable[Operation]) -> Operation | None:
    for op in ops:
        if _handler_of(op) is None and not op.name.endswith((".yield", ".return")):
            return op
    return None


def can_evaluate(op: Operation) -> bool:
    """Whether `op` and everything nested in it has a handler."""
    return _first_unsupported(op.walk()) is None


def require_support(function: Operation) -> None:
    """Refuses a function that holds an op without a handler."""
    ops = (op for region in function.regions for op in region.walk())
    if (op := _first_unsupported(ops)) is not None:
        raise _unsupported(op)


def _unsupported(op: Operation) -> Exception:
    name = op.op_name.data if isinstance(op, UnregisteredOp) else op.name
    return error_at(op, f"unsupported op '{name}'")


@dataclass
class Frame:
    """The values of one function call.

    Inside a scalar region, every scalar is an array over the points that are being computed.
    """

    values: MutableMapping[SSAValue, np.ndarray] = field(default_factory=dict)
    poison: bool = False
    """Fill uninitialised floats with NaN rather than zero, so that reading them shows."""
    loop_indices: Sequence[np.ndarray] = ()
    """What `linalg.index` gives for each loop of the enclosing op."""
    depth: int = 0
    """The number of calls that are under way."""
    peak_bytes: int = 0
    """The most that the tensors computed by this frame's latest call held at one time."""

    def run_op(self, op: Operation) -> list[np.ndarray]:
        """Evaluates `op`, and records and returns its results."""
        handler = _handler_of(op)
        if handler is None:
            raise _unsupported(op)
        if self.loop_indices and any(isinstance(t, ShapedType) for t in op.result_types):
            raise error_at(op, f"'{op.name}' is not supported in the body of a linalg op")
        try:
            results = handler(op, [self.values[operand] for operand in op.operands], self)
        except LaylineError as error:
            if error.location is not None:
                raise
            raise error_at(op, error.message) from None
        except ZeroDivisionError:
            raise error_at(op, "integer division by zero") from None
        except MemoryError:
            raise error_at(op, f"'{op.name}' needs more memory than there is") from None
        results = [np.asarray(result) for result in results]
        for value, result in zip(op.results, results, strict=True):
            declared = value.type
            if isinstance(declared, TensorType) and not fits(result.shape, declared.get_shape()):
                shape = format_shape(result.shape)
                raise error_at(op, f"'{op.name}' gives shape {shape}, which is not {declared}")
            self.values[value] = result
        return results

    def run_block(self, block: Block, arguments: Iterable[np.ndarray]) -> list[np.ndarray]:
        """Evaluates a block that may use this frame's values, and returns what it yields."""
        self.values.update(zip(block.args, arguments, strict=False))
        *ops, terminator = block.ops
        for op in ops:
            self.run_op(op)
        return [self.values[value] for value in terminator.operands]

    def call(self, function: Operation, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Evaluates a function-like op in a new frame, dropping each value after its last use."""
        if len(function.regions[0].blocks) != 1:
            raise error_at(function, "a function needs a body of exactly one block to run")
        block = function.regions[0].block
        values = dict[SSAValue, np.ndarray](zip(block.args, arguments, strict=True))
        frame = Frame(values, self.poison, depth=self.depth + 1)
        *ops, terminator = block.ops
        expiring = _last_uses(block)
        sizes: dict[SSAValue, int] = {}
        live = self.peak_bytes = 0
        for op in ops:
            for value, result in zip(op.results, frame.run_op(op), strict=True):
                if op.name not in ("arith.constant", "tensor.empty"):
                    live += sizes.setdefault(value, result.nbytes)
            self.peak_bytes = max(self.peak_bytes, live)
            for value in expiring.get(op, ()):
                values.pop(value, None)
                live -= sizes.pop(value, 0)
        return [values[value] for value in terminator.operands]

    def undefined(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """A read-only stand-in for uninitialised memory."""
        fill = np.nan if self.poison and dtype.kind not in "biu" else 0
        return np.broadcast_to(np.array(fill, dtype), shape)


def _last_uses(block: Block) -> dict[Operation, list[SSAValue]]:
    last_user: dict[SSAValue, Operation] = {}
    for op in block.ops:
        for nested in op.walk():
            last_user.update(dict.fromkeys((*nested.operands, *nested.results), op))
            for region in nested.regions:
                last_user.update((arg, op) for inner in region.blocks for arg in inner.args)
    expiring: dict[Operation, list[SSAValue]] = {}
    for value, op in last_user.items():
        expiring.setdefault(op, []).append(value)
    return expiring


def evaluate_function(
    function: Operation, arrays: Sequence[Any], *, poison: bool = False
) -> list[np.ndarray]:
    """The results of a function-like op. The arguments must already fit its signature."""
    arguments = [np.asarray(array) for array in arrays]
    if block := function.regions[0].first_block:
        arguments = [
            array.astype(dtype_of(argument.type), copy=False)
            for array, argument in zip(arguments, block.args, strict=True)
        ]
    with np.errstate(all="ignore"):
        return Frame(poison=poison).call(function, arguments)


def evaluate_op(op: Operation, values: Mapping[SSAValue, np.ndarray]) -> list[np.ndarray]:
    """The results of `op`, given its operands and the values that its regions capture."""
    outer: Any = values  # ChainMap writes only to its first mapping.
    with np.errstate(all="ignore"):
        return Frame(ChainMap({}, outer)).run_op(op)
