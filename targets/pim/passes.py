"""The passes that take simplified tensor IR down to PIM commands."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from math import prod

from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr, f32
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from layline.dialects import nn
from layline.dialects.diagnostics import error_at, remark
from layline.dialects.element_types import dtype_of
from layline.dialects.layout import ConvertOp, layout_of
from layline.dialects.pim import MACHINE, LaunchOp
from layline.dialects.ragged import MapOp
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.dialects.weights import constant_of
from layline.targets.pim.dialects import OPS
from layline.targets.pim.drafts import supports
from layline.targets.pim.estimates import Task
from layline.targets.pim.host_ops import VIEWS
from layline.targets.pim.kinds import Kind, kind_of
from layline.targets.pim.launches import program_fault
from layline.targets.pim.loops import build_program
from layline.targets.pim.machine import Machine, load_machine
from layline.targets.pim.matching import OR_HOST, Match, in_banks, match, split_sum, spread_later
from layline.targets.pim.segments import join_segments
from layline.targets.pim.updates import update_of
from layline.transforms.arguments.stored_arguments import mark_stored, stored_types
from layline.transforms.compute.casts import converted
from layline.transforms.compute.dead_code import remove_dead_ops
from layline.transforms.compute.expressions import (
    Accumulator,
    Expr,
    Read,
    apply,
    loops_used,
    reindex,
    walk,
)
from layline.transforms.compute.indexing import Affine, loop_indices
from layline.transforms.compute.kernels import outside_values
from layline.transforms.compute.nests import Nest
from layline.transforms.functions import ASSIGNED, open_functions

_MOST_STEPS = 50_000
"""A longer program is left out of the IR, and is derived again when its op runs."""


def machine_of(module: ModuleOp, name: str | None) -> Machine:
    """The machine for which the module's layouts were chosen, if it names one."""
    recorded = module.attributes.get(MACHINE)
    if not isinstance(recorded, StringAttr) or name == recorded.data:
        return load_machine(name)
    machine = load_machine(name or recorded.data)
    if name and not recorded.data.endswith(".toml") and machine != load_machine(recorded.data):
        raise error_at(module, f"this module was compiled for '{recorded.data}', not for '{name}'")
    return machine


def _vector_factors(nest: Nest | None) -> tuple[Read, list[Expr]] | None:
    """A product's matrix and other factors, if these span fewer loops and are worth storing."""
    if nest is None or len(nest.outputs) != 1 or nest.checks or not nest.covers():
        return None
    if (parts := split_sum(nest)) is None:
        return None
    _, matrix, factors = parts
    reads_sum = any(isinstance(expr, Accumulator) for expr in walk(*factors))
    if not factors or reads_sum or loops_used(matrix) <= loops_used(*factors):
        return None
    return matrix, factors


def _store_vector(op: Operation) -> None:
    """Undoes fusion into a product's vector, which the host must compute before it is sent."""
    nest = Nest.of(op)
    if nest is None or match(op) or (parts := _vector_factors(nest)) is None:
        return
    (matrix, factors), output = parts, nest.outputs[0]
    element, builder = output.value.type, Builder(InsertPoint.before(op))
    if dtype_of(element).itemsize > dtype_of(f32).itemsize:
        return
    value = reduce(partial(apply, "arith.mulf"), (converted(each, element) for each in factors))
    loops = sorted(loops_used(value))
    (value,) = reindex([value], {loop: Affine.of_loop(n) for n, loop in enumerate(loops)})
    extents = [nest.extents[loop] for loop in loops]
    vector = Nest.elementwise(builder, extents, value, op.location).build(builder).results[0]
    term = apply("arith.mulf", Read(vector, loop_indices(loops)), converted(matrix, element))
    product = nest.with_roots([apply("arith.addf", Accumulator(0, element), term)]).build(builder)
    Rewriter.replace_op(op, [], product.results)


@dataclass(frozen=True)
class PreparePass(ModulePass):
    """Frees what cores could run from the ops fused with it, and marks the resident arguments."""

    name = "layline-pim-prepare"

    machine: str | None = None
    resident: tuple[int, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in open_functions(op):
            machine = load_machine(self.machine)
            op.attributes[MACHINE] = StringAttr(machine.name)
            if missing := [n for n in self.resident if not 0 <= n < len(function.args)]:
                raise error_at(function, f"there is no arg{missing[0]} to be resident")
            mark_stored(function, *self.resident)
            self._check_capacity(function, machine)
            block = function.body.block
            for loop in [each for each in block.ops if isinstance(each, MapOp)]:
                join_segments(loop, function)
            for group in [each for each in block.ops if isinstance(each, nn.FusedOp)]:
                inner = list(group.body.block.ops)[:-1]
                if any(match(each) or _vector_factors(Nest.of(each)) for each in inner):
                    for each in inner:
                        each.detach()
                    Rewriter.replace_op(group, inner, tuple(group.yielded))
            for each in list(block.ops):
                _store_vector(each)
            remove_dead_ops(block)

    def _check_capacity(self, function: FuncOp, machine: Machine) -> None:
        results = (value for op in function.body.block.ops for value in op.results)
        held: list[SSAValue] = [function.args[number] for number in stored_types(function)]
        held += (value for value in results if is_tensor(value) and constant_of(value))
        total = sum(
            prod(max(size, 1) for size in shape_of(value)) * min(dtype_of(value.type).itemsize, 2)
            for value in held
        )
        if total > machine.capacity:
            needed = f"weights and resident arguments need at least {total:,} bytes"
            raise error_at(function, f"{needed}, but the banks hold {machine.capacity:,}")


def match_of(op: Operation, machine: Machine) -> Match:
    """Of an op that uses tensors in the banks."""
    found = match(op)
    if found is None or not supports(machine, found.sized(shape_of, strict=False).kernel):
        raise error_at(op, f"the cores of {machine.name} cannot run this {op.name}")
    if not all(map(in_banks, found.tensors)):
        raise error_at(op, "each matrix of an op that runs in memory must be in the space 'pim'")
    return found


def static_kind(launch: LaunchOp, machine: Machine) -> Kind | None:
    """Checks a launch. None if its program depends on sizes or masks that come at run time."""
    op = launch.computation
    found = match_of(op, machine)
    layouts = [layout_of(tensor.type) for tensor in found.tensors]
    sized, kind = found.sized(shape_of, strict=False), None
    if not all(layout == spread_later(layout.rank) for layout in layouts):
        task = Task(machine, sized.kernel)
        if found.is_dynamic or (plan := sized.plan_of(task, layouts)) is None:
            raise error_at(op, f"no schedule on {machine.name} has these layouts in the banks")
        if min(sized.extents) > 0 and not sized.kernel.has_bias:
            kind = kind_of(sized.kernel, task.tilings(plan))
    if program := launch.program():
        fault = program_fault(kind, program) if kind else "it must be derived at run time"
        if fault:
            raise error_at(launch, f"invalid program: {fault}")
    return kind


def _assigned_functions(module: ModuleOp, name: str) -> Iterator[FuncOp]:
    for function in module.ops:
        if isinstance(function, FuncOp) and function.body.blocks:
            if function.attributes.get(ASSIGNED) != StringAttr("pim"):
                needed = "layline-assign-layouts{target=pim}"
                raise error_at(function, f"{name} needs the layouts of {needed}")
            yield function


@dataclass(frozen=True)
class SchedulePass(ModulePass):
    """Puts each op with tensors in the banks into a `pim.launch`, with the loops they imply."""

    name = "layline-pim-schedule"

    machine: str | None = None
    or_host: bool = True
    """Whether the host takes over an op of dynamic sizes in the calls where it is faster."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        machine = machine_of(op, self.machine)
        op.attributes[MACHINE] = StringAttr(machine.name)
        for function in _assigned_functions(op, self.name):
            for each in list(function.body.block.ops):
                moves_data = isinstance(each, (*VIEWS, ConvertOp, LaunchOp))
                computes = any(map(is_tensor, each.results)) and not moves_data
                banked = list(filter(in_banks, outside_values(each))) if computes else []
                if banked and not ((update := update_of(each)) and banked == [update.old]):
                    self._launch(each, machine)

    def _launch(self, op: Operation, machine: Machine) -> None:
        found = match_of(op, machine)
        follower, uses = op.next_op, list(op.results[0].uses)
        assert follower is not None
        op.detach()
        launch = LaunchOp(op)
        if self.or_host and found.may_change_sides:
            launch.attributes[OR_HOST] = UnitAttr()
        Rewriter.insert_op(launch, InsertPoint.before(follower))
        for use in uses:
            use.operation.operands[use.index] = launch.result
        if (kind := static_kind(launch, machine)) is None:
            remark(launch, "runs in memory, with loops that are derived at run time")
            return
        remark(launch, f"runs in memory on {'; '.join(str(t.draft) for t in kind.tilings)}")
        if 4 * sum(t.items * t.tiles * t.vector_tiles for t in kind.tilings) <= _MOST_STEPS:
            launch.set_program(build_program(kind.kernel, kind.tilings), OPS)


@dataclass(frozen=True)
class CommandsPass(ModulePass):
    """Rewrites programs into the machine's commands, with its barriers and changes of mode."""

    name = "layline-pim-commands"

    machine: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if MACHINE not in op.attributes:
            raise error_at(op, f"{self.name} needs the programs of {SchedulePass.name}")
        machine = machine_of(op, self.machine)
        for function in _assigned_functions(op, self.name):
            for launch in function.body.block.ops:
                if isinstance(launch, LaunchOp) and (kind := static_kind(launch, machine)):
                    program = launch.program()
                    if (lowered := kind.lowered(program)) != program:
                        launch.set_program(lowered, OPS)
