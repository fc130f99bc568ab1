"""Arguments that stay with the model between calls, in a layout that the solver picks.

    func.func @main(%table: tensor<8x4xf32> {layout.stored},
                    %cache: tensor<8x4xf32> {layout.state = 1}) -> (tensor<4xf32>, tensor<8x4xf32>)

`layout.stored` frees an argument from row-major order. `layout.state` does too, and names the
result that becomes the argument's value in the next call.

Layout assignment writes its choice into the argument's type. Bufferization makes the argument a
buffer of physical shape, and keeps the tensor type as the value of `layout.stored`. It writes state
in place, so the result goes and `layout.state` loses its value.
"""

from collections.abc import Mapping

from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    IntegerAttr,
    TensorType,
    UnitAttr,
    i64,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute

from layline.dialects.diagnostics import error_at
from layline.dialects.layout import Layout, with_layout

STORED = "layout.stored"
STATE = "layout.state"


def argument_attributes(function: FuncOp, number: int) -> Mapping[str, Attribute]:
    every = function.arg_attrs.data if function.arg_attrs else ()
    return every[number].data if number < len(every) else {}


def set_argument_attributes(function: FuncOp, new: Mapping[int, Mapping[str, Attribute]]) -> None:
    if new:
        function.arg_attrs = ArrayAttr(
            DictionaryAttr({**argument_attributes(function, number), **new.get(number, {})})
            for number in range(len(function.function_type.inputs))
        )


def mark_stored(function: FuncOp, *numbers: int) -> None:
    unmarked = (n for n in numbers if STORED not in argument_attributes(function, n))
    set_argument_attributes(function, {number: {STORED: UnitAttr()} for number in unmarked})


def mark_state(function: FuncOp, results: Mapping[int, int]) -> None:
    """`results` gives the result that updates each argument."""
    marks = {number: {STATE: IntegerAttr(result, i64)} for number, result in results.items()}
    set_argument_attributes(function, marks)


def stored_types(function: FuncOp) -> dict[int, TensorType[Attribute]]:
    """The tensor type, with its layout so far, of each stored argument, state included."""
    types: dict[int, TensorType[Attribute]] = {}
    for number, declared in enumerate(function.function_type.inputs):
        attributes = argument_attributes(function, number)
        if STORED in attributes or STATE in attributes:
            kept = attributes.get(STORED)
            type = kept if isinstance(kept, TensorType) else declared
            if not isinstance(type, TensorType) or min(type.get_shape(), default=0) < 0:
                what = "state" if STATE in attributes else "stored"
                cause = f"arg{number} must be a tensor of static shape to be {what}, not {type}"
                raise error_at(function, cause)
            types[number] = type
    return types


def state_results(function: FuncOp) -> dict[int, int | None]:
    """The result that updates each state argument; None once the function writes it in place."""
    results: dict[int, int | None] = {}
    outputs, taken = function.function_type.outputs.data, set[int]()
    for number, type in stored_types(function).items():
        if (mark := argument_attributes(function, number).get(STATE)) is None:
            continue
        if not isinstance(function.function_type.inputs.data[number], TensorType):
            results[number] = None
            continue
        result = mark.value.data if isinstance(mark, IntegerAttr) else -1
        if not 0 <= result < len(outputs) or result in taken:
            raise error_at(function, f"'{STATE}' of arg{number} must name a result of its own")
        if _without_layout(outputs[result]) != _without_layout(type):
            cause = f"result {result} is {outputs[result]}, but arg{number} is {type}"
            raise error_at(function, f"state must keep its type: {cause}")
        taken.add(result)
        results[number] = result
    return results


def _without_layout(type: Attribute) -> Attribute:
    if not isinstance(type, TensorType):
        return type
    return with_layout(type, Layout.row_major(type.get_num_dims()))
