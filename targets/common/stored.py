"""Calls a function that has stored arguments as its user sees it: in logical order, less state."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp

from layline.dialects.diagnostics import error_at
from layline.dialects.layout import Layout, layout_of
from layline.targets.common.signature import Signature
from layline.transforms.arguments.state import Key, Slot, State
from layline.transforms.arguments.stored_arguments import (
    state_results,
    stored_types,
    updates_in_place,
    without_layout,
)


def logical_signature(function: FuncOp) -> Signature:
    """Every argument as a user gives it, even where the function takes a packed buffer."""
    signature = Signature.of(function)
    parameters = list(signature.parameters)
    for number, type in stored_types(function).items():
        text = str(without_layout(type))
        parameters[number] = replace(parameters[number], shape=type.get_shape(), type_text=text)
    return replace(signature, parameters=tuple(parameters))


class StoredArguments:
    """Owns a function's state, and packs its other stored arguments at each call. Holds no IR."""

    def __init__(
        self, function: FuncOp, zeros: Callable[[tuple[int, ...], np.dtype], np.ndarray] = np.zeros
    ) -> None:
        signature, results = logical_signature(function), state_results(function)
        self._in_place = updates_in_place(function)
        self._layouts = {
            number: layout_of(type) if self._in_place else Layout.row_major(type.get_num_dims())
            for number, type in stored_types(function).items()
        }
        self._slots: dict[int, Slot] = {}
        for number, result in results.items():
            parameter, layout = signature.parameters[number], self._layouts[number]
            try:
                buffer = zeros(layout.physical_shape(parameter.shape), parameter.dtype)
            except MemoryError, ValueError:
                raise error_at(function.args[number], "not enough memory for this state") from None
            convert = replace(parameter, name="the state's new value").convert
            self._slots[number] = Slot(buffer, layout, parameter.shape, result, convert)
            if layout.padding:
                self._slots[number].clear()
        self.state = State(dict[Key, Slot](self._slots.items()))
        self._free = [n for n in range(len(signature.parameters)) if n not in results]
        given = (signature.parameters[number] for number in self._free)
        renamed = (replace(each, name=f"argument {n}") for n, each in enumerate(given))
        self._signature = replace(signature, parameters=tuple(renamed))
        self._arguments: list[Any] = [None] * len(signature.parameters)
        for number, slot in self._slots.items():
            self._arguments[number] = slot.buffer

    @property
    def are_needed(self) -> bool:
        return bool(self._layouts)

    def call(self, run: Callable[..., Any], *given: Any) -> Any:
        """`run` takes the function's own arguments."""
        arguments = self._arguments.copy()
        for number, array in zip(self._free, self._signature.check(given), strict=True):
            layout = self._layouts.get(number)
            arguments[number] = array if layout is None else layout.pack(array)
        if not self._slots:
            return run(*arguments)
        with self.state.lock:
            returned = run(*arguments)
            if self._in_place:
                return returned
            results = dict(enumerate(returned if isinstance(returned, tuple) else [returned]))
            for slot in self._slots.values():
                slot.write(results.pop(slot.result))
        others = tuple(results.values())
        return others[0] if len(others) == 1 else others
