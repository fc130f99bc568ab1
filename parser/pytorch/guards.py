"""What an exported graph assumes of its inputs' sizes."""

import ast
import operator
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, cast

import sympy
import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import Max, Min

from layline.errors import LaylineError
from layline.parser.pytorch.sizes import Size, expression_of, plain

_SQUEEZES = ("aten.squeeze.", "aten.squeeze_.", "aten.squeeze_copy.")
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
}


def placeholders(program: ExportedProgram) -> list[Node]:
    return program.graph.find_nodes(op="placeholder")


def user_inputs(program: ExportedProgram) -> list[Node]:
    specs = zip(placeholders(program), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in specs if spec.kind == InputKind.USER_INPUT]


def fake_mode_of(program: ExportedProgram) -> FakeTensorMode:
    values = [node.meta.get("val") for node in program.graph.nodes]
    # PyTorch's annotations allow for an opt-in C++ class, and hide the constructor's arguments.
    make: Any = FakeTensorMode
    return cast(FakeTensorMode, detect_fake_mode(values) or make(shape_env=ShapeEnv()))


def updated(mode: FakeTensorMode, guards: Iterable[Size]) -> list[Size]:
    """The guards without the symbols that PyTorch has since found to equal other sizes."""
    env = mode.shape_env
    return [plain(env.replace(sympy.sympify(guard))) if env else guard for guard in guards]


def describe(guard: Size, subjects: Mapping[Size, Size]) -> str:
    """The guard as Python would write it, with each symbol under the name of its subject."""
    if isinstance(guard, sympy.And | sympy.Or):
        word = " and " if isinstance(guard, sympy.And) else " or "
        return word.join(f"({describe(part, subjects)})" for part in guard.args)
    if guard.is_Relational:
        return f"{guard.lhs.xreplace(subjects)} {guard.rel_op} {guard.rhs.xreplace(subjects)}"
    return str(sympy.sympify(guard).xreplace(subjects))


def guards_of(program: ExportedProgram) -> list[Size]:
    """Like PyTorch, takes a lower bound of 2 on a dimension's range to allow 1."""
    mode = fake_mode_of(program)
    recorded = [guard.expr for guard in mode.shape_env.guards] if mode.shape_env else []
    guards = updated(mode, recorded or _saved_guards(program))
    for size, bounds in program.range_constraints.items():
        if isinstance(bounds.lower, sympy.Integer) and bounds.lower > 2:
            guards.append(sympy.Ge(size, bounds.lower))
        if isinstance(bounds.upper, sympy.Integer):
            guards.append(sympy.Le(size, bounds.upper))
    return [guard for guard in dict.fromkeys(map(plain, guards)) if guard is not True]


def unsqueezed_sizes(program: ExportedProgram) -> list[Size]:
    """The dynamic sizes that `squeeze` leaves in the graph, but would remove if they were 1."""
    sizes: list[Size] = []
    for node in program.graph.nodes:
        if str(node.target).startswith(_SQUEEZES):
            shape = node.args[0].meta["val"].shape
            dims = node.args[1] if len(node.args) > 1 else range(len(shape))
            dims = [dims] if isinstance(dims, int) else dims
            sizes += [expression_of(shape[dim]) for dim in dims if shape]
    return [size for size in dict.fromkeys(sizes) if not isinstance(size, int)]


def holds_from(least: int, guard: Size) -> bool:
    """Whether the guard holds wherever every size is at least `least`."""
    if len(extremes := guard.atoms(Min, Max)) == 1:  # It equals one of its arguments.
        (extreme,) = extremes
        if all(holds_from(least, guard.xreplace({extreme: x})) for x in extreme.args):
            return True
    larger = {s: sympy.Dummy(integer=True, nonnegative=True) + least for s in guard.free_symbols}
    if getattr(guard, "rel_op", None) == "!=":
        return bool(sympy.expand((guard.lhs - guard.rhs).xreplace(larger)).is_nonzero)
    return guard.xreplace(larger) is sympy.true


def internal_guards(mode: FakeTensorMode, start: int) -> list[Size]:
    """Those that PyTorch has added itself. What it asks about sizes of 1 concerns strides and
    shortcuts, not values, so is left out."""
    new = mode.shape_env.guards[start:] if mode.shape_env else []
    return [guard.expr for guard in new if not holds_from(2, guard.expr)]


def guard_count(mode: FakeTensorMode) -> int:
    return len(mode.shape_env.guards) if mode.shape_env else 0


def _saved_guards(program: ExportedProgram) -> Iterator[Size]:
    """A program from `torch.export.load` has its guards only as Python text."""
    signature = program.module_call_graph[0].signature
    if not program._guards_code or signature is None:
        return
    args, kwargs = signature.in_spec.unflatten([n.meta["val"] for n in user_inputs(program)])
    inputs = dict(zip(signature.forward_arg_names or (), args, strict=False)) | kwargs
    for text in program._guards_code:
        try:
            yield expression_of(
                _evaluate(ast.parse(text, mode="eval").body, {"args": args} | inputs)
            )
        except LookupError, SyntaxError, TypeError:
            raise LaylineError(f"cannot check the exported program's guard: {text}") from None


def _evaluate(tree: ast.expr, inputs: dict[str, Any]) -> Any:
    def value(part: ast.expr) -> Any:
        return _evaluate(part, inputs)

    match tree:
        case ast.Constant(constant):
            return constant
        case ast.Name("L"):
            return inputs
        case ast.Subscript(container, key):
            return value(container)[value(key)]
        case ast.Call(ast.Attribute(tensor, "size"), []):
            return value(tensor).size()
        case ast.Call(ast.Name("min" | "max" as name), operands):
            return reduce(getattr(torch, f"sym_{name}"), map(value, operands))
        case ast.UnaryOp(kind, operand):
            return _OPERATORS[type(kind)](value(operand))
        case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
            return _OPERATORS[type(kind)](value(left), value(right))
        case ast.BoolOp(kind, operands):
            return reduce(_OPERATORS[type(kind)], map(value, operands))
    raise TypeError(ast.dump(tree))
