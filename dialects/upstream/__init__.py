"""Upstream ops that xDSL 0.82 lacks or gets wrong. Each can go once xDSL has mended it.

A corrected op subclasses xDSL's class wherever it has the same operands, so `isinstance`
holds. Nothing here alters xDSL: the corrections are seen only by contexts that load them.
"""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name

from xdsl.dialects import get_all_dialects
from xdsl.dialects.builtin import Builtin
from xdsl.ir import Dialect

from layline.dialects.weights import Resources

# The lists of ops and attributes that each dialect gains.
_ADDITIONS = {
    "affine": ["affine:OPS"],
    "arith": ["elementwise:ARITH_OPS"],
    "linalg": ["structured:OPS", "named:OPS", "named:ATTRIBUTES", "composite:LINALG_OPS"],
    "math": ["elementwise:MATH_OPS"],
    "tensor": ["tensor:OPS", "composite:TENSOR_OPS"],
    "tm_tensor": ["composite:TM_TENSOR_OPS"],
}


def _corrected(name: str) -> Dialect:
    stock = get_all_dialects().get(name, lambda: Dialect(name))()
    added = [cls for path in _ADDITIONS[name] for cls in resolve_name(f"{__name__}.{path}")]
    ops = {op.name: op for op in (*stock.operations, *added) if hasattr(op, "operands")}
    attributes = [*stock.attributes, *(cls for cls in added if not hasattr(cls, "operands"))]
    return Dialect(name, list(ops.values()), attributes, stock._interfaces)


def _builtin() -> Dialect:
    return Dialect("builtin", list(Builtin.operations), list(Builtin.attributes), [Resources()])


DIALECTS: dict[str, Callable[[], Dialect]] = {
    "builtin": _builtin,
    **{name: partial(_corrected, name) for name in _ADDITIONS},
}
