"""Finds a module's entry function and the symbols that it needs."""

from collections.abc import Iterator

from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr, SymbolRefAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from layline.dialects.diagnostics import error_at


def _symbols(module: ModuleOp) -> dict[str, Operation]:
    named = ((op.get_attr_or_prop("sym_name"), op) for op in module.ops)
    return {name.data: op for name, op in named if isinstance(name, StringAttr)}


def _references(symbol: Operation) -> Iterator[str]:
    for op in symbol.walk():
        for attribute in (*op.properties.values(), *op.attributes.values()):
            for part in attribute.data if isinstance(attribute, ArrayAttr) else (attribute,):
                if isinstance(part, SymbolRefAttr):
                    yield part.root_reference.data


def reachable_symbols(module: ModuleOp, entry: Operation) -> list[Operation]:
    """`entry` and every symbol that it refers to, directly or not."""
    unseen = {name: op for name, op in _symbols(module).items() if op is not entry}
    reached = [entry]
    for symbol in reached:
        if unseen:
            reached.extend(unseen.pop(name) for name in _references(symbol) if name in unseen)
    return reached


def find_entry(module: ModuleOp, name: str | None = None) -> FuncOp:
    """The function called `name`; by default `main`, or else the only one that could be meant."""
    functions = {
        op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp) and op.body.blocks
    }
    if not functions:
        raise error_at(module, "the module has no function to run")
    listed = ", ".join(f"@{known}" for known in list(functions)[:20])
    if name is not None or "main" in functions:
        wanted = "main" if name is None else name.removeprefix("@")
        if wanted not in functions:
            raise error_at(module, f"there is no function @{wanted}; the module has {listed}")
        return functions[wanted]
    private = StringAttr("private")
    candidates = [f for f in functions.values() if f.sym_visibility != private]
    candidates = candidates or list(functions.values())
    if len(candidates) > 1:
        called = {reference for f in functions.values() for reference in _references(f)}
        candidates = [f for f in candidates if f.sym_name.data not in called]
    if len(candidates) != 1:
        raise error_at(module, f"choose the entry function with --entry: one of {listed}")
    return candidates[0]


def isolate_entry(module: ModuleOp, entry: FuncOp) -> None:
    """Makes `entry` the only public function, and erases the symbols that it does not need."""
    needed = set(reachable_symbols(module, entry))
    for symbol in _symbols(module).values():
        if symbol not in needed:
            symbol.detach()
            symbol.erase()
        elif isinstance(symbol, FuncOp):
            symbol.sym_visibility = None if symbol is entry else StringAttr("private")
