"""The `pim` target and its pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass
from xdsl.traits import SymbolTable

from layline.targets.pim.costs import PimCosts
from layline.targets.pim.executable import PimExecutable
from layline.targets.pim.machine import load_machine
from layline.targets.pim.passes import CommandsPass, PreparePass, SchedulePass, machine_of
from layline.transforms.assign_layouts import AssignLayoutsPass
from layline.transforms.pipelines import Pipeline, SimplifyPipeline
from layline.transforms.ragged.simplify import SimplifySlicesPass
from layline.transforms.target import Executable, Options, Target
from layline.transforms.target.layout_costs import LayoutCosts


@dataclass(frozen=True)
class PimPipeline(Pipeline):
    """Lowers tensor IR to host ops and PIM commands. `resident` numbers arguments in the banks."""

    name = "layline-to-pim"

    machine: str | None = None
    strategy: str = "optimal"
    shapes: tuple[str, ...] = ()
    dump: str | None = None
    resident: tuple[int, ...] = ()

    def passes(self) -> Sequence[ModulePass]:
        return (
            *SimplifyPipeline().passes(),
            SimplifySlicesPass(),
            PreparePass(self.machine, self.resident),
            AssignLayoutsPass("pim", self.machine, self.strategy, self.shapes, self.dump),
            SchedulePass(self.machine, or_host=self.strategy != "rule"),
            CommandsPass(self.machine),
        )


class PimTarget(Target):
    name = "pim"
    extra_options = frozenset({"timing_only", "trace", "resident"})

    def passes(self, options: Options) -> Sequence[ModulePass]:
        return PimPipeline(
            options.machine, options.layout, options.shapes, options.dump_problem, options.resident
        ).passes()

    def layout_costs(self, options: Options) -> LayoutCosts:
        return PimCosts(load_machine(options.machine))

    def load(self, module: ModuleOp, entry: str, options: Options) -> Executable:
        function = SymbolTable.lookup_symbol(module, entry)
        assert isinstance(function, FuncOp)
        return PimExecutable(function, machine_of(module, options.machine), options)
