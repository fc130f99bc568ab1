"""`layline-plan-memory`: gives the temporary buffers of each function offsets in an arena."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func, memref
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i64
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import SymbolTable
from xdsl.utils.exceptions import VerifyException

from layline.dialects.diagnostics import error_at
from layline.dialects.memory import KERNEL, SpaceOp
from layline.dialects.memory.liveness import callees_first
from layline.dialects.memory.spaces import DEFAULT_SPACE
from layline.dialects.tensor_types import is_tensor
from layline.errors import LaylineError
from layline.solvers.allocation import STRATEGIES
from layline.transforms.arguments.shape_hints import parse_shape_hints
from layline.transforms.plan_memory.footprints import Footprints
from layline.transforms.plan_memory.planner import Planner


@dataclass(frozen=True)
class PlanMemoryPass(ModulePass):
    """Places each `memref.alloc` that stays within its function in an arena of its memory space."""

    name = "layline-plan-memory"

    strategy: str = "auto"
    capacity: int | None = None
    """Bytes of the default memory space."""
    alignment: int | None = None
    """Bytes to which buffers of the default memory space are aligned."""
    shapes: tuple[str, ...] = ()
    """Representative shapes of dynamic arguments, each like `arg0=4x128`."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.strategy not in STRATEGIES:
            known = ", ".join(STRATEGIES)
            raise LaylineError(f"unknown strategy '{self.strategy}'; the strategies are {known}")
        parse_shape_hints(self.shapes)  # Refuses a malformed one, even if no size is dynamic.
        _require_buffers(op)
        self._declare_default_space(op)
        self._plan(op)

    def _plan(self, module: ModuleOp) -> None:
        spaces = [op.space for op in module.ops if isinstance(op, SpaceOp)]
        footprints = Footprints()
        for function in callees_first(_host_functions(module)):
            if _allocates(function):
                Planner(function, self.shapes, footprints, self.strategy).run()
            footprints.record(function, [space for space in spaces if space.has_addresses])
        others = (op for op in module.ops if not isinstance(op, func.FuncOp | ModuleOp))
        if any(map(_allocates, others)):
            Planner(module, (), footprints, self.strategy).run()
        for nested in module.ops:
            if isinstance(nested, ModuleOp):
                self._plan(nested)

    def _declare_default_space(self, module: ModuleOp) -> None:
        """Writes the options into the IR, where the verifier and later passes see them."""
        options = {"capacity": self.capacity, "alignment": self.alignment}
        given = {name: value for name, value in options.items() if value is not None}
        if not given:
            return
        if any(value.bit_length() > 62 for value in given.values()):
            raise LaylineError(f"{self.name}: {max(given.values(), key=abs)} is too large")
        space = SymbolTable.lookup_symbol(module, DEFAULT_SPACE)
        if space is None:
            space = SpaceOp(DEFAULT_SPACE)
            Rewriter.insert_op(space, InsertPoint.at_start(module.body.block))
        if not isinstance(space, SpaceOp):
            raise error_at(space, f"the name @{DEFAULT_SPACE} is needed for a memory space")
        space.properties.update((name, IntegerAttr(value, i64)) for name, value in given.items())
        try:
            space.verify_()
        except VerifyException as mistake:
            raise LaylineError(f"{self.name}: {mistake}") from None


def _host_functions(module: ModuleOp) -> list[func.FuncOp]:
    functions = (op for op in module.ops if isinstance(op, func.FuncOp))
    return [op for op in functions if not op.is_declaration and KERNEL not in op.attributes]


def _allocates(scope: Operation) -> bool:
    return any(isinstance(op, memref.AllocOp) for op in scope.walk())


def _require_buffers(module: ModuleOp) -> None:
    """Refuses a module with nothing to plan only because it is still on tensors."""
    if any(op.dialect_name() in ("memref", "memory") for op in module.walk()):
        return
    for function in _host_functions(module):
        if any(is_tensor(value) for op in function.walk() for value in op.operands):
            name = function.sym_name.data
            raise error_at(function, f"@{name} works on tensors; run layline-bufferize first")
