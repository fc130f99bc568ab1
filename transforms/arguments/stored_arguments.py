"""Arguments that stay with the model between calls, in a layout that the solver picks.

    func.func @main(%table: tensor<8x4xf32> {layout.stored},
                    %cache: tensor<8x4xf32> {layout.state = 1}) -> (tensor<4xf32>, tensor<8x4xf32>)

`layout.stored` frees an argument from row-major order. `layout.state` does too, and names the
result that becomes the argument's value in the next call.

Layout assignment writes its choice into the argument's type. Bufferization makes the argument a
buffer of physical shape, and keeps the tensor type as the value of `layout.stored`. It writes state
in place, and drops those results; `layout.state` still counts them.
"""

from collections.abc import Iterator, Mapping

from xdsl.dialects import tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    ArrayAttr,
    DictionaryAttr,
    IntegerAttr,
    MemRefType,
    TensorType,
    UnitAttr,
    i64,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, OpResult, SSAValue

from layline.dialects.diagnostics import error_at
from layline.dialects.layout import Layout, PinOp, with_layout
from layline.transforms.compute.kernels import updated_operand

STORED = "layout.stored"
STATE = "layout.state"

RESHAPES = (tensor.CollapseShapeOp, tensor.ExpandShapeOp, tensor.ReshapeOp, tensor.CastOp, PinOp)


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


def stored_types(function: FuncOp, static: bool = False) -> dict[int, TensorType[Attribute]]:
    """The tensor type, with its layout so far, of each stored argument, state included.

    State has a static shape. Others need one only in a buffer, which loses their logical sizes.
    """
    types: dict[int, TensorType[Attribute]] = {}
    for number, declared in enumerate(function.function_type.inputs):
        attributes = argument_attributes(function, number)
        if STORED in attributes or STATE in attributes:
            kept = attributes.get(STORED)
            type = kept if isinstance(kept, TensorType) else declared
            needs_static = static or STATE in attributes
            if not isinstance(type, TensorType) or (
                needs_static and DYNAMIC_INDEX in type.get_shape()
            ):
                what = "state" if STATE in attributes else "stored"
                cause = f"arg{number} must be a tensor of static shape to be {what}, not {type}"
                raise error_at(function, cause)
            types[number] = type
    return types


def state_results(function: FuncOp) -> dict[int, int]:
    """The number of the result that updates each state argument."""
    types = stored_types(function)
    marks = {number: argument_attributes(function, number).get(STATE) for number in types}
    marks = {number: mark for number, mark in marks.items() if mark is not None}
    outputs, in_place = function.function_type.outputs.data, updates_in_place(function)
    unused = set(range(len(outputs) + len(marks) * in_place))
    results: dict[int, int] = {}
    for number, mark in marks.items():
        if not isinstance(mark, IntegerAttr) or (result := mark.value.data) not in unused:
            raise error_at(function, f"'{STATE}' of arg{number} must name a result of its own")
        if not in_place and without_layout(outputs[result]) != without_layout(types[number]):
            cause = f"result {result} is {outputs[result]}, but arg{number} is {types[number]}"
            raise error_at(function, f"state must keep its type: {cause}")
        unused.remove(result)
        results[number] = result
    return results


def updates_in_place(function: FuncOp) -> bool:
    return not any(isinstance(type, TensorType) for type in function.function_type.inputs)


def pair_state(function: FuncOp, wanted: Mapping[int, int | None]) -> None:
    """Marks arguments as state. One with no result given takes that which partly overwrites it.

    Those that remain share out the last results of their type, in order.
    """
    results = state_results(function)
    wanted = {
        n: r for n, r in sorted(wanted.items()) if n not in results or r not in (None, results[n])
    }
    if not wanted:
        return
    if isinstance(function.function_type.inputs.data[min(wanted)], MemRefType):
        raise error_at(function, f"arg{min(wanted)} cannot become state after bufferization")
    results |= {number: result for number, result in wanted.items() if result is not None}
    mark_state(function, results)
    terminator = function.body.blocks[-1].last_op
    assert terminator is not None
    arguments = function.body.blocks[0].args
    unused = {n: value for n, value in enumerate(terminator.operands) if n not in results.values()}
    pending: dict[SSAValue, int] = {
        arguments[number]: number for number in wanted if number not in results
    }
    for result, value in reversed(list(unused.items())):
        *_, first = versions_of(value)
        if first is not value and first in pending:
            results[pending.pop(first)] = result
            del unused[result]
    for argument, number in reversed(pending.items()):
        type = without_layout(argument.type)
        fitting = [n for n, value in unused.items() if without_layout(value.type) == type]
        if not fitting:
            raise error_at(
                argument, f"arg{number} cannot be state: no result of {type} is left to update it"
            )
        results[number] = fitting[-1]
        del unused[fitting[-1]]
    mark_state(function, results)
    state_results(function)


def versions_of(value: SSAValue | None) -> Iterator[SSAValue]:
    """`value`, and then each earlier tensor that it reshapes or partly overwrites."""
    while value is not None:
        yield value
        if not isinstance(value, OpResult):
            return
        op = value.op
        value = op.operands[0] if isinstance(op, RESHAPES) else updated_operand(op, value.index)


def without_layout(type: Attribute) -> Attribute:
    if not isinstance(type, TensorType):
        return type
    return with_layout(type, Layout.row_major(type.get_num_dims()))
