"""Chooses every tensor's layout at once ("Tensor Seeks Layout", arXiv 2608.21555).

The cost of a function is that of each op in its layouts, plus one conversion for each distinct
layout in which a tensor is wanted but was not produced.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, StringAttr, i64
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriteWalker

from layline.dialects.diagnostics import error_at, remark
from layline.errors import LaylineError
from layline.solvers.layout import STRATEGIES, InfeasibleError, solve
from layline.solvers.layout.writer import write_problem
from layline.transforms.arguments.stored_arguments import state_results
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.assign_layouts.observing import Assignment, announce
from layline.transforms.assign_layouts.problem import FunctionProblem
from layline.transforms.assign_layouts.rewriting import ApplyLayouts
from layline.transforms.compute.dead_code import remove_dead_ops
from layline.transforms.compute.extents import remembering_extents
from layline.transforms.functions import ASSIGNED, open_functions
from layline.transforms.pin_encodings import pin_encodings
from layline.transforms.target import Options, find_target
from layline.transforms.target.layout_costs import LayoutCosts

CONVERSIONS = "layout.conversions"
"""The function attribute that counts the `layout.convert` ops that were inserted."""


@dataclass(frozen=True)
class AssignLayoutsPass(ModulePass):
    """Gives each tensor a layout, from the target's candidates and costs, and inserts conversions.

    Arguments and results stay row-major, unless they are stored or state. `shapes`, like
    `"arg0=4x128"`, stand for dynamic sizes in costs.
    `dump` names a file that receives the problem, for `layline solve`.
    """

    name = "layline-assign-layouts"

    target: str = "cpu"
    machine: str | None = None
    strategy: str = "optimal"
    shapes: tuple[str, ...] = ()
    dump: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.strategy not in STRATEGIES:
            known = ", ".join(STRATEGIES)
            raise LaylineError(f"unknown layout strategy '{self.strategy}'; choose from {known}")
        costs = find_target(self.target).layout_costs(Options(self.machine))
        functions = open_functions(op)
        if self.dump and len(functions) != 1:
            cause = f"one function whose layouts are still open, but there are {len(functions)}"
            raise error_at(op, f"dumping the layout problem needs {cause}")
        for function in functions:
            self._assign(function, costs)

    def _assign(self, function: FuncOp, costs: LayoutCosts) -> None:
        pin_encodings(function)
        sizes = TypicalSizes(function, self.shapes)
        with remembering_extents():
            graph = FunctionProblem(function, costs, sizes)
        if self.dump:
            write_problem(graph.problem, self.dump)
        try:
            solution = solve(graph.problem, self.strategy)
        except InfeasibleError as error:
            raise error_at(graph.op_of(error.operators), error.message) from None
        if solution.interrupted:
            raise KeyboardInterrupt
        arguments = graph.argument_layouts(solution.rows)
        returned = {result: arguments[n] for n, result in state_results(function).items()}
        pattern = ApplyLayouts(graph.layouts(solution.rows), returned)
        for number, layout in arguments.items():
            pattern.retype(function.args[number], layout)
        PatternRewriteWalker(pattern, apply_recursively=False).rewrite_region(function.body)
        remove_dead_ops(function.body.block)
        if not all(layout.is_row_major for layout in arguments.values()):
            function.update_function_type()
        function.attributes[ASSIGNED] = StringAttr(self.target)
        function.attributes[CONVERSIONS] = IntegerAttr(pattern.conversions, i64)
        announce(Assignment(function, graph, solution, costs, sizes))
        gap = "optimal" if solution.optimal else f"at least {solution.lower_bound} is needed"
        remark(
            function, f"layouts cost {solution.cost} ({gap}); conversions: {pattern.conversions}"
        )
