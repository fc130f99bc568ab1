"""`layline-trainium-tile`: from tensors with layouts to loops of instructions with addresses."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, StringAttr, i64
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from layline.dialects import memory
from layline.dialects.diagnostics import error_at, remark
from layline.targets.trainium.costs import too_large
from layline.targets.trainium.dialect import MACHINE, OBJECTIVE_CYCLES, PREDICTED_CYCLES, SPILLS
from layline.targets.trainium.estimate import predicted_cycles
from layline.targets.trainium.graph import Fill, Graph, Launch, Storage
from layline.targets.trainium.kernels import price_of
from layline.targets.trainium.machine import Machine, load_machine
from layline.targets.trainium.placement import SbufProblem, place_hbm, place_psum
from layline.targets.trainium.program import SBUF, Program, instructions_in
from layline.targets.trainium.tiler.search import Plan, Tiling
from layline.targets.trainium.translation import declare_spaces, write_program
from layline.transforms.functions import ASSIGNED

TARGET = "trainium"


@dataclass(frozen=True)
class TilePass(ModulePass):
    """Tiles every op, and places all buffers. Tensors that do not fit in SBUF are spilled."""

    name = "layline-trainium-tile"

    machine: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        functions = [f for f in op.ops if isinstance(f, FuncOp) and not f.is_declaration]
        if not (functions := [f for f in functions if MACHINE not in f.attributes]):
            return
        machine = load_machine(self.machine)
        for function in functions:
            if memory.BUFFERIZED in function.attributes or len(function.body.blocks) > 1:
                raise error_at(function, "the trainium target needs one block of ops on tensors")
            if function.attributes.get(ASSIGNED) != StringAttr(TARGET):
                needed = f"layline-assign-layouts{{target={TARGET}}}"
                raise error_at(function, f"{self.name} needs the layouts of {needed}")
            _Lowering(function, machine).run()
        declare_spaces(op, machine)


class _Lowering:
    def __init__(self, function: FuncOp, machine: Machine) -> None:
        self.function, self.machine, self.graph = function, machine, Graph(function, machine)
        self._tilings: dict[Hashable, list[Tiling]] = {}

    def run(self) -> None:
        graph, machine, launches = self.graph, self.machine, self.graph.launches
        plans = [self._plan(launch) for launch in launches]
        objective = sum(price_of(own, machine) for own in plans)
        users = defaultdict[Storage, list[int]](list)
        for time, launch in enumerate(launches):
            for each in launch.tensors:
                users[each.storage].append(time)
        for result in graph.results:
            users[result.storage].append(len(launches))
        sbuf, spills = self._place_sbuf(users, plans)
        place_psum(plans, machine)
        own = {s.buffer: range(t[0], t[-1] + 1) for s, t in users.items() if not s.buffer.is_input}
        needed = place_hbm(own) + sum(s.buffer.nbytes for s in users if s.buffer.is_input)
        if needed > machine.hbm_bytes:
            cause = f"needs {needed} bytes of HBM, but the machine has {machine.hbm_bytes}"
            raise error_at(self.function, f"the model {cause}")
        body = []
        for launch, own_plans in zip(launches, plans, strict=True):
            items = [item for plan in own_plans for item in plan.body]
            for instruction in instructions_in(items):
                instruction.origin = launch.op
            body += items
        results = [(each.storage.buffer, each.shape) for each in graph.results]
        write_program(self.function, Program(graph.arguments, results, body))
        self.function.attributes |= {
            MACHINE: StringAttr(machine.name),
            OBJECTIVE_CYCLES: IntegerAttr(round(objective), i64),
            PREDICTED_CYCLES: IntegerAttr(round(predicted_cycles(body, sbuf.stalls, machine)), i64),
            SPILLS: IntegerAttr(spills, i64),
        }

    def _plan(self, launch: Launch) -> list[Plan]:
        kernel = launch.kernel
        if isinstance(kernel, Fill):
            kernel, _ = self.graph.helpers.fill(*kernel, launch.tensors[0].actual_layout)
        views = [each.view for each in launch.tensors]
        stored = dict(zip(kernel.values, views, strict=False))
        traits = [(each.actual_layout, each.storage.buffer.is_input) for each in launch.tensors]
        key = launch.key or kernel, *traits
        if key in self._tilings:
            pairs = zip(kernel.tilers, self._tilings[key], strict=True)
            return [tiler.merged(tiling.chain).plan(tiling, stored) for tiler, tiling in pairs]
        if (plans := kernel.plan(stored)) is None:
            raise too_large(launch.op, self.machine)
        self._tilings[key] = [plan.tiling for plan in plans]
        return plans

    def _place_sbuf(
        self, users: dict[Storage, list[int]], plans: list[list[Plan]]
    ) -> tuple[SbufProblem, int]:
        """Spills until all fits, and also returns how many tensors that took."""
        launches, count = self.graph.launches, 0
        while True:
            kept = {storage.buffer: storage for storage in users if storage.buffer.space == SBUF}
            times = {b: range(users[s][0], users[s][-1] + 1) for b, s in kept.items()}
            traffic = {b: float(s.in_hbm.nbytes * len(users[s])) for b, s in kept.items()}
            problem = SbufProblem(times, plans, self.machine)
            if (spilled := problem.place(traffic)) is None:
                raise error_at(self.function, "found no way to place the tiles in SBUF")
            if not spilled:
                return problem, count
            count += len(spilled)
            for storage in (kept[buffer] for buffer in spilled):
                cause = f"its {storage.buffer.nbytes} bytes a partition do not fit in SBUF"
                remark(launches[users[storage][0]].op, f"a result is spilled to HBM: {cause}")
                storage.spill()
            for time in sorted({time for buffer in spilled for time in users[kept[buffer]]}):
                plans[time] = self._plan(launches[time])
