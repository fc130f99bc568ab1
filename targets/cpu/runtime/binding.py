"""A CPython builtin, written in LLVM IR, that calls any model's host function.

A table describes the model. The builtin reads shapes straight from NumPy's array struct, and leaves
Python only what is unusual: converting arguments that do not match, and raising errors. Each call
takes a workspace from the model's free list, which the GIL guards.
"""

from collections.abc import Sequence
from enum import IntEnum

from llvmlite import ir

from layline.targets.cpu.llvm.builder import Builder, Index
from layline.targets.cpu.llvm.types import I8, I32, I64, PTR, VOID, Value
from layline.targets.cpu.machine import Machine
from layline.targets.cpu.runtime.memory import Block, disown

CALL = "layline_call"
"""A METH_FASTCALL function, whose `self` is a tuple laid out as `Bound`."""
FREE_WORKSPACES = "layline_free_workspaces"
"""`void (ptr table)`."""

NUMPY_FUNCTIONS = {"PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}
"""Positions in NumPy's C API table."""


class Bound(IntEnum):
    TABLE = 0
    """An ndarray of words, laid out as `Table`."""
    PREPARE = 1
    """Takes any arguments, and returns a tuple of arrays that match the table exactly."""
    FAIL = 2
    """Raises the error for a status."""


class Table(IntEnum):
    """Word offsets. A workspace is a link to the next, then arguments, results and blocks."""

    MAIN = 0
    SETTINGS = 1
    FREE_WORKSPACES = 2
    RELEASES_GIL = 3
    ARRAY_TYPE = 4
    ARGUMENTS = 5
    RESULTS = 6
    RESULTS_OFFSET = 7
    BLOCKS_OFFSET = 8
    WORKSPACE_WORDS = 9
    PORTS = 10
    """From here on, a `Port` for each argument and then each result."""


class Port(IntEnum):
    DTYPE = 0
    RANK = 1
    SHAPE = 2
    """Points to the extents, of which the dynamic ones are negative."""
    SIZE = 3


class _Array(IntEnum):
    """Word offsets in `PyArrayObject_fields`, counted from the end of the object header."""

    TYPE = -1
    DATA = 0
    RANK = 1
    SHAPE = 2
    DTYPE = 5
    FLAGS = 6


_HEADER_WORDS = object.__basicsize__ // 8
_CONTIGUOUS_AND_ALIGNED = 0x0101
_WRITEABLE = 0x0400
_NULL = PTR(None)


def emit_binding(module: ir.Module, machine: Machine) -> None:
    def define(name: str, result: ir.Type, arguments: Sequence[ir.Type]) -> Builder:
        b = Builder.define(module, name, result, arguments, machine)
        b.function.linkage = "" if name in (CALL, FREE_WORKSPACES) else "internal"
        return b

    b = define("free_result", VOID, [PTR])
    b.call_named(
        "free", VOID, [b.call_named("PyCapsule_GetPointer", PTR, [*b.function.args, _NULL])]
    )
    b.ret_void()
    for name, result, arguments, emit in (
        ("wrap_result", PTR, [PTR, PTR, PTR], _emit_wrap_result),
        ("wrap_results", PTR, [PTR, PTR], _emit_wrap_results),
        ("run", PTR, [PTR, PTR, PTR], _emit_run),
        (CALL, PTR, [PTR, PTR, I64], _emit_call),
        (FREE_WORKSPACES, VOID, [PTR], _emit_free_workspaces),
    ):
        b = define(name, result, arguments)
        emit(b, *b.function.args)


def _emit_call(b: Builder, bound: Value, arguments: Value, count: Value) -> None:
    table = _field(b, _item(b, bound, Bound.TABLE), _Array.DATA, PTR)
    with b.repeat() as mismatch:

        def require(relation: str, left: Index, right: Index) -> None:
            with b.when(b.not_(b.compare(relation, left, right)), likely=False):
                b.branch(mismatch)

        require("==", count, b.read(table, Table.ARGUMENTS, I64))
        with b.loop(0, count) as each:
            array, port = b.read(arguments, each.index, PTR), _port(b, table, each.index)
            rank = b.read(port, Port.RANK, I64)
            require("==", _field(b, array, _Array.TYPE, PTR), b.read(table, Table.ARRAY_TYPE, PTR))
            require("==", _field(b, array, _Array.DTYPE, PTR), b.read(port, Port.DTYPE, PTR))
            require("==", b.sext(_field(b, array, _Array.RANK, I32), I64), rank)
            flags = b.and_(_field(b, array, _Array.FLAGS, I32), _CONTIGUOUS_AND_ALIGNED)
            require("==", flags, _CONTIGUOUS_AND_ALIGNED)
            with b.loop(0, rank) as axis:
                wanted = b.read(b.read(port, Port.SHAPE, PTR), axis.index, I64)
                given = b.read(_field(b, array, _Array.SHAPE, PTR), axis.index, I64)
                require("==", given, b.where(b.compare("<", wanted, 0), given, wanted))
        b.ret(b.call_named("run", PTR, [bound, table, arguments]))

    prepare = _item(b, bound, Bound.PREPARE)
    prepared = b.call_named("PyObject_Vectorcall", PTR, [prepare, arguments, count, _NULL])
    _return_null_unless(b, prepared)
    items = b.address(prepared, tuple.__basicsize__, I8)
    result = b.call_named("run", PTR, [bound, table, items])
    _release(b, prepared)
    b.ret(result)


def _emit_run(b: Builder, bound: Value, table: Value, arrays: Value) -> None:
    workspace = _take_workspace(b, table)
    arguments = b.address(workspace, 1, I64)
    results, blocks = (
        b.address(workspace, b.read(table, offset, I64), I64)
        for offset in (Table.RESULTS_OFFSET, Table.BLOCKS_OFFSET)
    )
    with b.loop(0, b.read(table, Table.ARGUMENTS, I64)) as each:
        array = b.read(arrays, each.index, PTR)
        for slot, field in enumerate((_Array.DATA, _Array.SHAPE)):
            b.write(arguments, b.add(b.mul(each.index, 2), slot), PTR, _field(b, array, field, PTR))

    releases = b.compare("!=", b.read(table, Table.RELEASES_GIL, I64), 0)
    [thread] = b.choose(
        releases, lambda: [b.call_named("PyEval_SaveThread", PTR, [])], lambda: [_NULL]
    )
    main, settings = b.read(table, Table.MAIN, PTR), b.read(table, Table.SETTINGS, PTR)
    status = b.call_pointer(main, I32, [settings, blocks, arguments, results])
    with b.when(releases):
        b.call_named("PyEval_RestoreThread", VOID, [thread])

    def fail() -> list[Value]:
        number = b.call_named("PyLong_FromSsize_t", PTR, [b.zext(status, I64)])
        raised = b.call_named("PyObject_CallOneArg", PTR, [_item(b, bound, Bound.FAIL), number])
        _release(b, number)
        return [raised]

    [result] = b.choose(
        b.compare("==", status, 0),
        lambda: [b.call_named("wrap_results", PTR, [table, results])],
        fail,
    )
    b.write(workspace, 0, PTR, b.read(table, Table.FREE_WORKSPACES, PTR))
    b.write(table, Table.FREE_WORKSPACES, PTR, workspace)
    b.ret(result)


def _take_workspace(b: Builder, table: Value) -> Value:
    first = b.read(table, Table.FREE_WORKSPACES, PTR)

    def reuse() -> list[Value]:
        b.write(table, Table.FREE_WORKSPACES, PTR, b.read(first, 0, PTR))
        return [first]

    def create() -> list[Value]:
        fresh = b.call_named("calloc", PTR, [b.read(table, Table.WORKSPACE_WORDS, I64), 8])
        with b.when(b.compare("==", fresh, _NULL), likely=False):
            b.ret(b.call_named("PyErr_NoMemory", PTR, []))
        return [fresh]

    return b.choose(b.compare("!=", first, _NULL), reuse, create)[0]


def _emit_free_workspaces(b: Builder, table: Value) -> None:
    start, stop = (b.read(table, f, I64) for f in (Table.BLOCKS_OFFSET, Table.WORKSPACE_WORDS))
    with b.repeat() as done:
        workspace = b.read(table, Table.FREE_WORKSPACES, PTR)
        with b.when(b.compare("==", workspace, _NULL)):
            b.branch(done)
        b.write(table, Table.FREE_WORKSPACES, PTR, b.read(workspace, 0, PTR))
        with b.loop(start, stop, Block.SIZE) as block:
            b.call_named("free", VOID, [b.read(workspace, b.add(block.index, Block.OWNED), PTR)])
        b.call_named("free", VOID, [workspace])
    b.ret_void()


def _emit_wrap_results(b: Builder, table: Value, results: Value) -> None:
    first, count = b.read(table, Table.ARGUMENTS, I64), b.read(table, Table.RESULTS, I64)
    with b.when(b.compare("==", count, 1)):
        b.ret(b.call_named("wrap_result", PTR, [table, _port(b, table, first), results]))
    several = b.call_named("PyTuple_New", PTR, [count])
    _return_null_unless(b, several)
    with b.loop(0, count, carried=[results]) as each:
        port, [record] = _port(b, table, b.add(first, each.index)), each.carried
        array = b.call_named("wrap_result", PTR, [table, port, record])
        _return_null_unless(b, array, releasing=several)
        b.call_named("PyTuple_SetItem", I32, [several, each.index, array])
        each.carried = [b.address(record, b.add(b.read(port, Port.RANK, I64), 1), I64)]
    b.ret(several)


def _emit_wrap_result(b: Builder, table: Value, port: Value, record: Value) -> None:
    """Moves a block's memory into a new array."""
    block, dtype = b.read(record, 0, PTR), b.read(port, Port.DTYPE, PTR)
    destructor = b.function_pointer("free_result")
    owner = b.call_named("PyCapsule_New", PTR, [b.read(block, Block.OWNED, PTR), _NULL, destructor])
    _return_null_unless(b, owner)
    disown(b, block)
    b.call_named("Py_IncRef", VOID, [dtype])  # NumPy takes over this reference, and the owner's.
    rank, shape = b.trunc(b.read(port, Port.RANK, I64), I32), b.address(record, 1, I64)
    operands = [b.read(table, Table.ARRAY_TYPE, PTR), dtype, rank, shape, _NULL]
    operands += [b.read(block, Block.DATA, PTR), I32(_WRITEABLE), _NULL]
    array = b.call_named("PyArray_NewFromDescr", PTR, operands)
    _return_null_unless(b, array, releasing=owner)
    b.call_named("PyArray_SetBaseObject", I32, [array, owner])
    b.ret(array)


def _port(b: Builder, table: Value, number: Index) -> Value:
    return b.address(table, b.add(b.mul(number, Port.SIZE), Table.PORTS), I64)


def _field(b: Builder, array: Value, field: _Array, type: ir.Type) -> Value:
    return b.read(b.address(array, _HEADER_WORDS + field, I64), 0, type)


def _item(b: Builder, bound: Value, item: Bound) -> Value:
    return b.read(b.address(bound, tuple.__basicsize__, I8), item, PTR)


def _release(b: Builder, value: Value) -> None:
    b.call_named("Py_DecRef", VOID, [value])


def _return_null_unless(b: Builder, value: Value, releasing: Value | None = None) -> None:
    """Passes on the exception of a C API call that returned null."""
    with b.when(b.compare("==", value, _NULL), likely=False):
        if releasing is not None:
            _release(b, releasing)
        b.ret(_NULL)
