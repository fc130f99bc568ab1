"""Symbol look-up in constant time; xDSL's own scans the module for every use."""

from weakref import WeakKeyDictionary, WeakValueDictionary

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation

_tables: WeakKeyDictionary[Operation, WeakValueDictionary[str, Operation]] = WeakKeyDictionary()


def _name_of(op: Operation) -> str | None:
    name = op.get_attr_or_prop("sym_name")
    return name.data if isinstance(name, StringAttr) else None


def module_around(op: Operation) -> ModuleOp | None:
    module = op.parent_op()
    while module is not None and not isinstance(module, ModuleOp):
        module = module.parent_op()
    return module


def find_symbol(user: Operation, name: str) -> Operation | None:
    """The op called `name` in the module around `user`."""
    if (module := module_around(user)) is None:
        return None
    # Rewrites do not tell us what they change, so a remembered answer is checked before use.
    known = _tables[module].get(name) if module in _tables else None
    if known is not None and known.parent_op() is module and _name_of(known) == name:
        return known
    symbols = {symbol: op for op in module.ops if (symbol := _name_of(op)) is not None}
    _tables[module] = WeakValueDictionary(symbols)
    return symbols.get(name)
