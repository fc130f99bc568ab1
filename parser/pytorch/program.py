"""Imports an `ExportedProgram` as a module with one function, `main`."""

import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.functions import Min
from xdsl.dialects import func, tensor
from xdsl.dialects.builtin import ModuleOp, UnknownLoc
from xdsl.ir import Block, Region

from layline.dialects.diagnostics import error_at
from layline.dialects.weights import Weight, make_constant
from layline.parser.pytorch import guards
from layline.parser.pytorch.aten.complex_numbers import Complex
from layline.parser.pytorch.builder import Builder, Tensor, tensor_type
from layline.parser.pytorch.calls import Calls, MissingOpError
from layline.parser.pytorch.locations import Locations
from layline.parser.pytorch.mutation import direct_updates, functionalised
from layline.parser.pytorch.scalars import INDEX, UnsupportedError, element_type
from layline.parser.pytorch.sizes import SYMBOLIC, Size, dtype_of_number, expression_of, plain

_IGNORED = {
    "aten._assert_tensor_metadata.default",
    "aten.sym_constrain_range.default",
    "aten.sym_constrain_range_for_size.default",
}
_ALWAYS_CONTIGUOUS = re.compile(r"aten\.(linear|matmul|bmm|mm|addmm|baddbmm|embedding)\.")
_ITEMS = {"aten.item.default", "aten._local_scalar_dense.default"}

WeightReader = Callable[[str, torch.Tensor], Weight]
"""Makes the weight for a parameter, buffer or constant, given its name."""


@dataclass
class Imported:
    """The function takes the inputs that are not constants, then the buffers that the model
    writes to. It returns the outputs that are not constants, then the updated arguments."""

    module: ModuleOp
    outputs: list[Any] = field(default_factory=list)
    """For each output: a tensor's dtype, the Python type of a computed number, or a constant."""
    buffers: dict[int, tuple[str, torch.Tensor]] = field(default_factory=dict)
    """The buffers among the arguments."""
    updates: dict[int, int] = field(default_factory=dict)
    """For each argument that is written to, the result that is its new value."""


def import_program(
    program: ExportedProgram,
    read_weight: WeightReader,
    assumed: Iterable[Size],
    names: Sequence[str],
    fixed: Mapping[Any, int],
) -> Imported:
    """`assumed` are conditions on sizes, which the function checks. `names` are what its messages
    call the inputs. `fixed` gives values to symbols that are to be static after all."""
    mode, assumed = guards.fake_mode_of(program), list(assumed)
    _refuse_reading_input_layouts(program)
    if direct_updates(program.graph_module) is None:
        count = guards.guard_count(mode)
        program = functionalised(program)
        assumed += guards.internal_guards(mode, count)
    return _Importer(program, read_weight, fixed).run(guards.updated(mode, assumed), names)


def _refuse_reading_input_layouts(program: ExportedProgram) -> None:
    """`as_strided` shows how a tensor is stored, and most ops store results like their operands.
    An input's strides are not the compiled model's to know."""
    like_inputs = set(guards.user_inputs(program))
    for node in program.graph.nodes:
        is_tensor = not isinstance(node.meta.get("val"), SYMBOLIC)
        if is_tensor and not _ALWAYS_CONTIGUOUS.match(name := str(node.target)):
            if like_inputs.isdisjoint(node.all_input_nodes):
                continue
            if name.startswith("aten.as_strided"):
                place = ModuleOp([])
                place.location = Locations().of(node) or place.location
                raise error_at(place, f"'{name}' would depend on an input's strides; use unfold")
            like_inputs.add(node)


class _Importer:
    def __init__(
        self, program: ExportedProgram, read_weight: WeightReader, fixed: Mapping[Any, int]
    ) -> None:
        self._program = program
        self._read_weight = read_weight
        self._mode = guards.fake_mode_of(program)
        self._locations = Locations()
        self._builder = Builder(Block(), UnknownLoc(), fixed)
        self._calls = Calls(self._builder, self._mode, lambda x: self._constant("", x))
        self._values: dict[Node, Any] = {}
        self._held: dict[Node, tuple[str, torch.Tensor]] = {}
        """Parameters, buffers and constants, which become ops where they are first used."""
        self._subjects: dict[Size, sympy.Symbol] = {}
        """What messages call each symbol."""

    def run(self, assumed: list[Size], names: Sequence[str]) -> Imported:
        try:
            return self._run(assumed, names)
        except UnsupportedError as error:
            raise error_at(self._builder.add(func.ReturnOp()), str(error)) from None

    def _run(self, assumed: list[Size], names: Sequence[str]) -> Imported:
        program, b = self._program, self._builder
        imported = Imported(ModuleOp([]))
        nodes, specs = guards.placeholders(program), program.graph_signature.input_specs
        stored = {**program.state_dict, **program.constants}
        first_names: dict[int, str] = {}
        for node, spec in zip(nodes, specs, strict=True):
            if spec.kind != InputKind.USER_INPUT:
                if not isinstance(value := stored.get(spec.target or ""), torch.Tensor):
                    raise UnsupportedError(f"'{spec.target or node.name}' is not a tensor")
                # Export lifts a second reference to a buffer as a constant with a made-up name.
                name = first_names.setdefault(id(value), spec.target or node.name)
                self._held[node] = name, value
        outputs, updates = self._outputs_and_updates()
        named = dict(zip(guards.user_inputs(program), names, strict=True))
        for node in named:
            self._values[node] = node.meta["val"]
        named = {n: name for n, name in named.items() if is_variable(n.meta["val"])}
        for node in updates:
            if node in self._held:
                imported.buffers[len(named)] = buffer = self._held.pop(node)
                named[node] = buffer[0]
        self._define_arguments(named)
        self._assume(assumed)
        self._import_nodes(program.graph_module)

        results: list[Tensor] = []
        for output in outputs:
            value = self._value(output) if isinstance(output, Node) else output
            if isinstance(value, Complex):
                raise UnsupportedError("a result is complex; return its torch.view_as_real")
            if isinstance(value, Tensor):
                results.append(value)
                value = value.dtype
            elif isinstance(value, sympy.Basic):
                results.append(b.full((), value, dtype_of_number(value)))
                value = {torch.bool: bool, torch.int64: int}.get(results[-1].dtype, float)
            imported.outputs.append(value)
        for number, node in enumerate(named):
            if node in updates:
                imported.updates[number] = len(results)
                results.append(self._value(updates[node]))
        returned = b.add(func.ReturnOp(*[b.stored(result).value for result in results]))
        signature = b.block.arg_types, returned.operand_types
        imported.module.body.block.add_op(func.FuncOp("main", signature, Region(b.block)))
        return imported

    def _outputs_and_updates(self) -> tuple[list[Any], dict[Node, Node]]:
        program = self._program
        updates = direct_updates(program.graph_module)
        assert updates is not None
        targets = {node.name: node for node in guards.placeholders(program)}
        specs = zip(guards.placeholders(program), program.graph_signature.input_specs, strict=True)
        targets |= {spec.target: node for node, spec in specs if spec.target}
        outputs: list[Any] = []
        returned: Any = program.graph.output_node().args[0]
        for value, spec in zip(returned, program.graph_signature.output_specs, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(value)
            elif spec.kind.name.endswith("_MUTATION"):
                updates[targets[spec.target or ""]] = value
            else:
                raise UnsupportedError(f"an output of kind {spec.kind.name} is not supported")
        return outputs, updates

    def _define_arguments(self, named: Mapping[Node, str]) -> None:
        """Finds each symbol's value in the arguments, and checks every other dynamic size."""
        b = self._builder
        given: list[tuple[Size, Any, str]] = []
        for node, name in named.items():
            fake = node.meta["val"]
            if isinstance(fake, torch.Tensor):
                shape = tuple(map(b.sizes.of, fake.shape))
                type, dtype = tensor_type(shape, element_type(fake.dtype)), fake.dtype
            else:
                shape, dtype = (), dtype_of_number(b.sizes.of(fake))
                type = tensor_type((), element_type(dtype))
            argument = b.block.insert_arg(type, len(b.block.args))
            self._values[node] = Tensor.whole(argument, shape, dtype)
            if not isinstance(fake, torch.Tensor):
                given.append((b.sizes.of(fake), b.item(self._values[node]).to_index(), name))
                self._values[node] = b.sizes.of(fake)
            for axis, size in enumerate(shape):
                if not isinstance(size, int):
                    value = b.add(tensor.DimOp(argument, b.constant(axis, INDEX))).result
                    given.append((size, value, f"{name}.shape[{axis}]"))
                    if axis > 0:  # Only a batch may be empty.
                        is_filled = b.compare("sge", value, b.constant(1, INDEX))
                        b.require(is_filled, f"the model needs {name}.shape[{axis}] >= 1")
        for size, value, subject in sorted(given, key=lambda entry: not _is_symbol(entry[0])):
            actual = sympy.Symbol(subject, integer=True, nonnegative=True)
            b.sizes.bind(actual, value)
            unknown = [s for s in sympy.sympify(size).free_symbols if not b.sizes.is_bound(s)]
            if len(unknown) == 1:
                (solution,) = (
                    [actual] if _is_symbol(size) else sympy.solve(size - actual, unknown[0])
                )
                b.sizes.bind(unknown[0], b.sizes.index(solution))
                self._subjects[unknown[0]] = solution
            if not (unknown and _is_symbol(size)):
                self._require(sympy.Eq(actual, size, evaluate=False))

    def _assume(self, conditions: Iterable[Size]) -> None:
        sizes = self._builder.sizes
        conditions = [sizes.of(condition) for condition in conditions]
        # Slicing a table of positions leaves `min(512, n) == n`. Knowing it simplifies sizes.
        for condition in conditions:
            sides = condition.args if isinstance(condition, sympy.Eq) else ()
            for least, other in (sides, sides[::-1]) if sides else ():
                if isinstance(least, Min) and other in least.args:
                    for bound in least.args:
                        self._require(sympy.Le(other, bound))
                    sizes.known[least] = other
        for condition in map(sizes.of, conditions):
            if all(map(sizes.is_bound, sympy.sympify(condition).free_symbols)):
                self._require(condition)

    def _require(self, condition: Size) -> None:
        if plain(condition) is not True:
            message = f"the model needs {guards.describe(condition, self._subjects)}"
            self._builder.sizes.require(condition, message)

    def _constant(self, name: str, value: torch.Tensor) -> Tensor | Complex:
        if not value.dtype.is_complex:
            return self._real_constant(name, value)
        with _disable_current_modes():
            parts = self._builder.shared(id(value), lambda: (value, value.real, value.imag))[1:]
        return Complex(*(self._real_constant(name, part) for part in parts))

    def _real_constant(self, name: str, value: torch.Tensor) -> Tensor:
        def make() -> Tensor:
            type = tensor_type(value.shape, element_type(value.dtype))
            op = make_constant(self._read_weight(name, value), type)
            return self._builder.define(op, value.shape, value.dtype)

        if value.layout != torch.strided:
            raise UnsupportedError(f"'{name}' is a sparse tensor, which is not supported")
        # Tied weights are one constant. The key holds the storage, so its address stays unique.
        place = value.untyped_storage(), value.storage_offset(), value.stride()
        return self._builder.shared((*place, value.shape, value.dtype), make)

    def _value(self, node: Node) -> Any:
        return self._constant(*self._held[node]) if node in self._held else self._values[node]

    def _import_nodes(self, module: GraphModule) -> None:
        for node in module.graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(str(node.target))(module)
                is_tensor = isinstance(held, torch.Tensor)
                self._values[node] = self._constant(node.name, held) if is_tensor else held
            elif node.op not in ("placeholder", "output") and str(node.target) not in _IGNORED:
                self._builder.location = self._locations.of(node) or self._builder.location
                self._values[node] = self._call(node)

    def _call(self, node: Node) -> Any:
        b, op, fake = self._builder, node.target, node.meta.get("val")
        name = str(op)
        if isinstance(fake, (*SYMBOLIC, int, float)) and name not in _ITEMS:
            return b.sizes.of(fake)
        args: Any = map_arg(node.args, self._value)
        if op is operator.getitem:
            return args[0][args[1]]
        if name in _ITEMS:
            if _is_symbol(symbol := b.sizes.of(fake)) and not b.sizes.is_bound(symbol):
                b.sizes.bind(symbol, b.item(args[0]))
            return symbol
        if name == "aten._assert_scalar.default":
            return self._require(b.sizes.of(args[0]))
        if name == "wrap_with_set_grad_enabled":
            return self._inline(args[1], args[2:])
        if name == "wrap_with_autocast":
            if args[2] and args[0] == "cpu":
                raise UnsupportedError("autocast is not supported; use precision='bf16'")
            return self._inline(args[4], args[5:])
        if not isinstance(op, OpOverload):
            raise MissingOpError(getattr(op, "__name__", op))
        return self._call_op(node, op, (args, map_arg(node.kwargs, self._value)))

    def _call_op(self, node: Node, op: OpOverload, arguments: Any) -> Any:
        def fakes() -> Any:
            return map_arg((node.args, node.kwargs), lambda source: source.meta["val"])

        guard_count = guards.guard_count(self._mode)
        picks: list[Any] = [
            u.args[1] for u in node.users if u.target is operator.getitem and u.users
        ]
        try:
            result = self._calls.lower(op, arguments, fakes, node.meta.get("val"), picks)
        except MissingOpError as error:
            if error.op is op:
                raise
            raise UnsupportedError(f"unsupported op '{op}', which needs '{error.op}'") from None
        except UnsupportedError as error:
            raise UnsupportedError(f"cannot compile '{op}': {error}") from None
        except RuntimeError as error:
            reason = str(error).strip().partition("\n")[0]
            raise UnsupportedError(f"unsupported op '{op}': {reason}") from error
        self._assume(guards.internal_guards(self._mode, guard_count))
        return result

    def _inline(self, module: GraphModule, operands: Sequence[Any]) -> Any:
        self._values.update(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        self._import_nodes(module)
        return map_arg(module.graph.output_node().args[0], self._value)


def is_variable(fake: Any) -> bool:
    return isinstance(fake, torch.Tensor) or isinstance(expression_of(fake), sympy.Basic)


def _is_symbol(size: Size) -> bool:
    return isinstance(size, sympy.Symbol)
