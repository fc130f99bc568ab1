"""Replaces calls by the bodies of the functions that they call."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import SymbolOpInterface

from layline.dialects.diagnostics import error_at
from layline.transforms.functions import open_functions
from layline.transforms.symbols import reachable_symbols

MAX_OPS = 2_000_000
"""The most ops that inlining may leave in a function."""


def _callee(call: CallOp) -> str:
    return call.callee.string_value()


def _calls(root: Operation, functions: Mapping[str, FuncOp]) -> list[CallOp]:
    return [op for op in root.walk() if isinstance(op, CallOp) and _callee(op) in functions]


def _check_finite(functions: Mapping[str, FuncOp], callees: Mapping[str, list[str]]) -> None:
    try:
        order = list(TopologicalSorter(callees).static_order())
    except CycleError as cycle:
        name = cycle.args[1][0]
        raise error_at(functions[name], f"@{name} is recursive, which is not supported") from None
    sizes: dict[str, int] = {}
    for name in order:
        sizes[name] = sum(1 for _ in functions[name].walk()) + sum(
            map(sizes.__getitem__, callees[name])
        )
        if callees[name] and sizes[name] > MAX_OPS:
            raise error_at(functions[name], f"@{name} would exceed {MAX_OPS} ops once inlined")


def _inline_into(caller: FuncOp, functions: Mapping[str, FuncOp]) -> None:
    pending = _calls(caller, functions)
    while pending:
        call = pending.pop()
        body = functions[_callee(call)].body.block
        values: dict[SSAValue, SSAValue] = dict(zip(body.args, call.arguments, strict=True))
        *ops, terminator = body.ops
        for op in ops:
            copy = op.clone(values)
            Rewriter.insert_op(copy, InsertPoint.before(call))
            pending += _calls(copy, functions)
        Rewriter.replace_op(call, [], [values[result] for result in terminator.operands])


def inline_calls(module: ModuleOp) -> None:
    """Also erases the private functions that this leaves unused."""
    functions = {function.sym_name.data: function for function in open_functions(module)}
    callees = {name: list(map(_callee, _calls(f, functions))) for name, f in functions.items()}
    called = {functions[name] for names in callees.values() for name in names}
    if not called:
        return
    _check_finite(functions, callees)
    helpers = {function for function in called if function.sym_visibility == StringAttr("private")}
    for function in functions.values():
        if function not in helpers:
            _inline_into(function, functions)
    roots = [op for op in module.ops if op not in helpers and op.has_trait(SymbolOpInterface)]
    needed = {symbol for root in roots for symbol in reachable_symbols(module, root)}
    for helper in helpers:
        if helper in needed:
            _inline_into(helper, functions)
    for helper in helpers - needed:
        Rewriter.erase_op(helper)
