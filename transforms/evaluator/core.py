"""Handlers for constants, arithmetic, assertions and calls."""

import numpy as np
from xdsl.dialects import affine, arith, cf, func
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, ShapedType
from xdsl.ir import Operation

from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import dtype_of
from layline.dialects.memory.symbols import find_symbol
from layline.dialects.shapes import format_shape
from layline.dialects.upstream.elementwise import rounding_mode
from layline.dialects.weights import constant_of
from layline.transforms.evaluator.indexing import evaluate_affine
from layline.transforms.evaluator.interpreter import Frame, evaluates
from layline.transforms.evaluator.numbers import round_directed, to_float, wrap
from layline.transforms.evaluator.scalars import SCALAR_OPS, scalar_function

Arrays = list[np.ndarray]

_MAX_CALL_DEPTH = 100


@evaluates("arith.constant")
def evaluate_constant(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    result = op.results[0]
    if (weight := constant_of(result)) is not None:
        return [weight.array()]
    value = op.value if isinstance(op, arith.ConstantOp) else None
    if isinstance(value, FloatAttr):
        return [to_float(np.array(value.value.data), dtype_of(result.type))]
    if isinstance(value, IntegerAttr):
        return [wrap(np.array(value.value.data % 2**64, np.uint64), dtype_of(result.type))]
    raise error_at(op, f"unsupported constant of type {result.type}")


@evaluates(*SCALAR_OPS)
def _arithmetic(op: Operation, operands: Arrays, frame: Frame) -> Arrays:
    function = scalar_function(op.name)
    assert function is not None
    shapes = [
        array.shape
        for array, operand in zip(operands, op.operands, strict=True)
        if isinstance(operand.type, ShapedType)
    ]
    if len(set(shapes)) > 1:
        listed = " and ".join(map(format_shape, shapes))
        raise error_at(op, f"the operands of '{op.name}' have different shapes: {listed}")
    if (mode := rounding_mode(op)) != "to_nearest_even":
        return [round_directed(operands[0], dtype_of(op.results[0].type), mode)]
    predicate = op.properties.get("predicate")
    result = function(
        *operands,
        dtype=dtype_of(op.results[0].type),
        predicate=predicate.value.data if isinstance(predicate, IntegerAttr) else None,
    )
    return list(result) if isinstance(result, tuple) else [result]


@evaluates("affine.apply", "affine.min", "affine.max")
def _affine(op: affine.ApplyOp, operands: Arrays, frame: Frame) -> Arrays:
    affine_map = op.map.data
    dims, symbols = operands[: affine_map.num_dims], operands[affine_map.num_dims :]
    results = np.broadcast_arrays(*(evaluate_affine(e, dims, symbols) for e in affine_map.results))
    return [(np.min if op.name == "affine.min" else np.max)(results, axis=0)]


@evaluates("cf.assert")
def _assert(op: cf.AssertOp, operands: Arrays, frame: Frame) -> Arrays:
    if not operands[0].all():
        raise error_at(op, f"assertion failed: {op.msg.data}")
    return []


@evaluates("func.call")
def _call(op: func.CallOp, operands: Arrays, frame: Frame) -> Arrays:
    callee = find_symbol(op, op.callee.string_value())
    if callee is None or not callee.regions[0].blocks:
        raise error_at(op, f"cannot call {op.callee}, which has no body")
    if frame.depth >= _MAX_CALL_DEPTH:
        raise error_at(op, f"calls nest more than {_MAX_CALL_DEPTH} deep")
    return frame.call(callee, operands)
