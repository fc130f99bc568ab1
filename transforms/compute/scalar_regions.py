"""Translates between blocks of scalar ops and expressions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xdsl.dialects import arith, cf, math, tensor
from xdsl.dialects.builtin import AnyFloat, FloatAttr, IntegerAttr, LocationAttr, i1, i64
from xdsl.dialects.linalg.ops import IndexOp
from xdsl.ir import Attribute, Block, Operation, OpResult, SSAValue
from xdsl.irdl import IRDLOperation

from layline.transforms.compute.expressions import (
    INDEX,
    Apply,
    Captured,
    Constant,
    Expr,
    Gather,
    Position,
    apply,
    walk,
)
from layline.transforms.compute.indexing import Affine

_PREDICATES = {
    "arith.cmpi": arith.CMPI_COMPARISON_OPERATIONS,
    "arith.cmpf": arith.CMPF_COMPARISON_OPERATIONS,
}
# These only license optimisations, so an expression may forget them.
_OPTIONAL_FLAGS = {"fastmath", "overflowFlags", "isExact", "nonNeg"}
_TWO_RESULTS = {
    "arith.addui_extended",
    "arith.mului_extended",
    "arith.mulsi_extended",
    "math.sincos",
}

# Ops that xDSL lacks join this table when they are first read.
_OP_CLASSES: dict[str, type[Operation]] = {
    op.name: op for dialect in (arith.Arith, math.Math) for op in dialect.operations
}


class Check(NamedTuple):
    """A `cf.assert`, which must hold at every point of the loops."""

    condition: Expr
    message: str
    location: LocationAttr


class OpaqueOpError(Exception):
    """The op has no meaning as an expression."""

    def __init__(self, op: Operation) -> None:
        super().__init__(op.name)
        self.op = op


def scalar_expr(value: SSAValue) -> Expr:
    """A value from outside a body: a constant if it is one."""
    if isinstance(value, OpResult) and value.op.name == "arith.constant":
        attr = value.op.properties["value"]
        if isinstance(attr, IntegerAttr | FloatAttr):
            number = attr.value.data
            return Constant(int(number != 0) if value.type == i1 else number, value.type)
    return Captured(value)


def read_block(block: Block, arguments: Sequence[Expr]) -> tuple[list[Expr], list[Check]]:
    """What the block yields, and what it asserts. Raises OpaqueOpError."""
    known: dict[SSAValue, Expr] = dict(zip(block.args, arguments, strict=True))
    checks: list[Check] = []

    def read(values: Sequence[SSAValue]) -> tuple[Expr, ...]:
        return tuple(known.get(value) or scalar_expr(value) for value in values)

    for op in block.ops:
        if op.next_op is None:
            return list(read(op.operands)), checks
        if isinstance(op, cf.AssertOp):
            checks.append(Check(read(op.operands)[0], op.msg.data, op.location))
        elif isinstance(op, IndexOp):
            known[op.result] = Position(Affine.of_loop(op.dim.value.data))
        elif isinstance(op, tensor.ExtractOp) and op.tensor not in known:
            known[op.result] = Gather(op.tensor, read(op.indices), op.location)
        elif op.name == "arith.constant" and isinstance(scalar_expr(op.results[0]), Constant):
            continue
        elif op.name.startswith(("arith.", "math.")) and op.name != "arith.constant":
            known.update(zip(op.results, read_op(op, read(op.operands)), strict=True))
        else:
            raise OpaqueOpError(op)
    return [], checks


def read_op(op: Operation, operands: tuple[Expr, ...]) -> list[Expr]:
    """The results of an arith or math op on scalars."""
    if not isinstance(op, IRDLOperation) or op.properties.keys() - _OPTIONAL_FLAGS - {"predicate"}:
        raise OpaqueOpError(op)
    _OP_CLASSES.setdefault(op.name, type(op))
    predicate = op.properties.get("predicate")
    name = (
        _PREDICATES[op.name][predicate.value.data] if isinstance(predicate, IntegerAttr) else None
    )
    return [Apply(op.name, operands, result.type, name, result.index) for result in op.results]


def write_block(
    block: Block,
    bound: Mapping[Expr, SSAValue],
    results: Sequence[Expr],
    checks: Sequence[Check],
    location: LocationAttr,
) -> list[SSAValue]:
    """Appends ops that compute `results`, after the checks. `bound` gives the leaves' values."""
    values = dict(bound)

    def append(op: Operation, where: LocationAttr = location) -> Operation:
        op.location = where
        block.add_op(op)
        return op

    def write(root: Expr) -> SSAValue:
        for expr in walk(root):
            if expr not in values:
                values[expr] = write_one(expr, [values[child] for child in expr.children])
        return values[root]

    def write_one(expr: Expr, operands: list[SSAValue]) -> SSAValue:
        match expr:
            case Captured(value):
                return value
            case Constant():
                return append(constant_op(expr)).results[0]
            case Position(index) if index.loop is not None:
                return append(IndexOp(index.loop)).results[0]
            case Position(index):
                return write(index_arithmetic(index))
            case Gather(source, _, origin):
                extract = tensor.ExtractOp(source, operands, expr.type)
                return append(extract, origin or location).results[0]
            case Apply():
                return append(_op_of(expr, operands)).results[expr.result]
        raise AssertionError(f"{type(expr).__name__} has no value in this block")

    for check in checks:
        append(cf.AssertOp(write(check.condition), check.message), check.location)
    return [write(result) for result in results]


def constant_op(constant: Constant) -> arith.ConstantOp:
    if isinstance(constant.type, AnyFloat):
        return arith.ConstantOp(FloatAttr(float(constant.value), constant.type))
    return arith.ConstantOp.from_int_and_width(
        int(constant.value),
        constant.type,  # pyright: ignore[reportArgumentType]
        truncate_bits=True,
    )


def index_arithmetic(index: Affine) -> Expr:
    """The index as arith ops on plain loop counters."""
    parts: list[Expr] = []
    for atom, coefficient in index.terms:
        if isinstance(atom, int):
            part: Expr = Position(Affine.of_loop(atom))
        else:
            dividend, divisor = index_arithmetic(atom.dividend), Constant(atom.divisor, INDEX)
            part = apply("arith.floordivsi", dividend, divisor)
            if atom.remainder:
                part = apply("arith.subi", dividend, apply("arith.muli", part, divisor))
        if coefficient != 1:
            part = apply("arith.muli", part, Constant(coefficient, INDEX))
        parts.append(part)
    if index.constant or not parts:
        parts.append(Constant(index.constant, INDEX))
    total = parts[0]
    for part in parts[1:]:
        total = apply("arith.addi", total, part)
    return total


def _op_of(expr: Apply, operands: list[SSAValue]) -> Operation:
    properties: dict[str, Attribute] = {}
    if expr.predicate is not None:
        properties["predicate"] = IntegerAttr(_PREDICATES[expr.name].index(expr.predicate), i64)
    types = [expr.type]
    if expr.name in _TWO_RESULTS:
        first = operands[0].type
        types = [first, i1 if expr.name == "arith.addui_extended" else first]
    return _OP_CLASSES[expr.name].create(
        operands=operands, result_types=types, properties=properties
    )
