"""The `trainium` target and its pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from layline.dialects.diagnostics import error_at
from layline.targets.common.signature import Signature
from layline.targets.common.weights import copy_stored_weights
from layline.targets.trainium.costs import TrainiumCosts
from layline.targets.trainium.dialect import MACHINE
from layline.targets.trainium.executable import DynamicExecutable, Shapes, StaticExecutable
from layline.targets.trainium.lowering import TARGET, TilePass
from layline.targets.trainium.machine import load_machine
from layline.targets.trainium.synchronize import SynchronizePass, has_semaphores
from layline.transforms.arguments.shape_hints import format_shape_hints, parse_shape_hints
from layline.transforms.assign_layouts import AssignLayoutsPass
from layline.transforms.functions import is_public
from layline.transforms.pipelines import Pipeline, SimplifyPipeline
from layline.transforms.precision import SetPrecisionPass
from layline.transforms.specialize import SpecializePass, dynamic_arguments
from layline.transforms.symbols import find_entry
from layline.transforms.target import Executable, Options, Target
from layline.transforms.target.layout_costs import LayoutCosts
from layline.transforms.unpad.mask import UNPADDED


@dataclass(frozen=True)
class TrainiumPipeline(Pipeline):
    """Lowers IR to synchronised loops of instructions. Dynamic arguments need `shapes`."""

    name = "layline-to-trainium"

    machine: str | None = None
    strategy: str = "optimal"
    shapes: tuple[str, ...] = ()
    precision: str | None = None
    dump: str | None = None

    def passes(self) -> Sequence[ModulePass]:
        # DMA and transposes convert for free, so a cast is stored only where that saves bytes.
        simplify = [
            replace(step, store_all=False) if isinstance(step, SetPrecisionPass) else step
            for step in SimplifyPipeline(self.precision).passes()
        ]
        return (
            SpecializePass(self.shapes),
            *simplify,
            AssignLayoutsPass(TARGET, self.machine, self.strategy, (), self.dump),
            TilePass(self.machine),
            SynchronizePass(),
        )


def _pipeline(options: Options) -> TrainiumPipeline:
    return TrainiumPipeline(
        options.machine, options.layout, options.shapes, options.precision, options.dump_problem
    )


@dataclass(frozen=True)
class _LowerStatic(ModulePass):
    """A dynamic model waits for its inputs. A lowered one keeps its semaphores, if it has any."""

    name = TrainiumPipeline.name

    pipeline: TrainiumPipeline

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        public = [each for each in op.ops if isinstance(each, FuncOp) and is_public(each)]
        for function in public:
            if UNPADDED in function.attributes:
                message = f"target '{TARGET}' does not take --mask"
                raise error_at(function, f"{message}: its sizes cannot depend on the data")
        if not any(dynamic_arguments(f) or MACHINE in f.attributes for f in public):
            self.pipeline.apply(ctx, op)
        elif all(MACHINE in f.attributes and not has_semaphores(f) for f in public):
            SynchronizePass().apply(ctx, op)


class TrainiumTarget(Target):
    name = TARGET
    extra_options = frozenset({"precision", "timing_only", "trace"})

    def passes(self, options: Options) -> Sequence[ModulePass]:
        load_machine(options.machine)  # A mistake in it should not wait for the first call.
        return (_LowerStatic(_pipeline(options)),)

    def layout_costs(self, options: Options) -> LayoutCosts:
        return TrainiumCosts(load_machine(options.machine))

    def load(self, module: ModuleOp, entry: str, options: Options) -> Executable:
        function = find_entry(module, entry)
        if MACHINE in function.attributes:
            return StaticExecutable(function, options)
        dynamic = dynamic_arguments(function)
        copy_stored_weights(module)

        def lower(shapes: Shapes) -> FuncOp:
            hints = format_shape_hints({n: shapes[n] for n in dynamic})
            copy = module.clone()
            replace(_pipeline(options), shapes=hints).apply(Context(), copy)
            return find_entry(copy, entry)

        executable = DynamicExecutable(function, options, lower)
        if (given := parse_shape_hints(options.shapes)).keys() >= set(dynamic):
            parameters = Signature.of(function).parameters
            executable.prepare(tuple(given.get(n, p.shape) for n, p in enumerate(parameters)))
        return executable
