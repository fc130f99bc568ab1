"""What `state=` and `--state` mean."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp

from layline.arguments import Arg, numbered, words_of
from layline.errors import LaylineError
from layline.targets.common.signature import Signature
from layline.transforms.arguments.state import State
from layline.transforms.arguments.stored_arguments import pair_state, state_results

StateSource = Arg | Iterable[Arg] | Mapping[Any, Any]
"""Arguments, each perhaps with its result: `[1, 2]`, `{1: 0}` or `arg1=out0,arg2`."""


def declare_state(function: FuncOp, source: StateSource | None, bound: Collection[int]) -> None:
    """Adds to the state that the IR declares. `bound` are the arguments that become weights."""
    if isinstance(source, Mapping):
        entries = [f"{argument}={result}" for argument, result in source.items()]
    else:
        entries = words_of(source)
    pairs = (entry.partition("=") for entry in entries)
    items = (
        (argument, _result_number(name) if equals else None) for argument, equals, name in pairs
    )
    pair_state(function, numbered(Signature.of(function), items))
    if both := sorted(state_results(function).keys() & set(bound)):
        raise LaylineError(f"arg{both[0]} cannot be both a weight and state")


def _result_number(name: str) -> int:
    if (match := re.fullmatch(r"(?:out)?([0-9]{1,9})", name.strip(), re.IGNORECASE)) is None:
        raise LaylineError(f"'{name}' names no result; write state like arg1=out0")
    return int(match[1])


def call_with_state(
    call: Callable[..., Sequence[np.ndarray]], state: State, inputs: Mapping[int, np.ndarray]
) -> list[np.ndarray]:
    """One call as if there were no state: `inputs` may set it, and the results include it."""
    for number in inputs.keys() & state.keys():
        state[number] = inputs[number]
    results = list(call(*(array for number, array in inputs.items() if number not in state)))
    for key, slot in sorted(state.slots.items(), key=lambda item: item[1].result):
        results.insert(slot.result, state[key])
    return results
