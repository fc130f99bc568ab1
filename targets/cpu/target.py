"""The `cpu` target and its pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.passes import ModulePass

from layline.targets.cpu.dialect import MACHINE
from layline.targets.cpu.machine import load_machine
from layline.targets.cpu.plans.slices import RaggedCosts
from layline.targets.cpu.runtime.executable import CpuExecutable
from layline.targets.cpu.schedule import SchedulePass
from layline.targets.cpu.winograd import WinogradPass
from layline.transforms.assign_layouts import AssignLayoutsPass
from layline.transforms.bufferize import BufferizePass
from layline.transforms.pipelines import Pipeline, SimplifyPipeline
from layline.transforms.plan_memory import PlanMemoryPass
from layline.transforms.ragged.pipeline import RaggedPipeline
from layline.transforms.target import Executable, Options, Target
from layline.transforms.target.layout_costs import LayoutCosts


@dataclass(frozen=True)
class CpuPipeline(Pipeline):
    """Lowers IR at any stage to scheduled kernels on planned buffers, ready for `-t llvm|asm`."""

    name = "layline-to-cpu"

    machine: str | None = None
    strategy: str = "optimal"
    shapes: tuple[str, ...] = ()
    dump: str | None = None
    precision: str | None = None

    def passes(self) -> Sequence[ModulePass]:
        return (
            *SimplifyPipeline(self.precision).passes(),
            RaggedPipeline("cpu", self.machine, self.strategy, self.shapes, self.precision),
            WinogradPass(self.machine, self.shapes),
            AssignLayoutsPass("cpu", self.machine, self.strategy, self.shapes, self.dump),
            BufferizePass(),
            PlanMemoryPass(shapes=self.shapes),
            SchedulePass(self.machine, self.shapes),
        )


class CpuTarget(Target):
    name = "cpu"
    extra_options = frozenset({"precision"})

    def passes(self, options: Options) -> Sequence[ModulePass]:
        pipeline = CpuPipeline(
            options.machine, options.layout, options.shapes, options.dump_problem, options.precision
        )
        return pipeline.passes()

    def layout_costs(self, options: Options) -> LayoutCosts:
        return RaggedCosts(load_machine(options.machine))

    def load(self, module: ModuleOp, entry: str, options: Options) -> Executable:
        scheduled = module.attributes.get(MACHINE)
        machine = scheduled.data if isinstance(scheduled, StringAttr) else options.machine
        return CpuExecutable(module, entry, load_machine(machine), options.threads)
