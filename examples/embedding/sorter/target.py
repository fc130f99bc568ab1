"""The `sorter` target: what its ops cost in each layout, and which passes it runs."""

from collections.abc import Iterable, Sequence
from math import prod

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from layline.dialects.layout import Layout
from layline.targets.reference.target import ReferenceTarget
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.assign_layouts import AssignLayoutsPass
from layline.transforms.bufferize import BufferizePass
from layline.transforms.compute.indexing import loop_indices
from layline.transforms.compute.nests import Nest
from layline.transforms.pipelines import SimplifyPipeline
from layline.transforms.plan_memory import PlanMemoryPass
from layline.transforms.target import Executable, Options, Target
from layline.transforms.target.layout_costs import Candidate, Domains, LayoutCosts, Offer
from sorter.dialect import SortOp

SCRATCHPAD_BYTES = 64 << 10

# Cycles for each element.
STREAM, TRANSPOSE, CONTIGUOUS_SORT, STRIDED_SORT = 1, 4, 6, 12


class StreamOffer(Offer):
    """An op that runs in any layout, provided that all of its tensors have the same one."""

    def __init__(self, tensors: Sequence[SSAValue], shape: tuple[int, ...]) -> None:
        self.tensors, self.shape = tensors, shape

    def links(self) -> Iterable[tuple[SSAValue, SSAValue, Sequence[int]]]:
        same = range(len(self.shape))
        return [(a, b, same) for a in self.tensors for b in self.tensors if a is not b]

    def candidates(self, domains: Domains) -> Iterable[Candidate]:
        for layout in domains[self.tensors[-1]]:
            if all(layout in domain for domain in domains.values()):
                cost = prod(self.shape) * self.cycles_per_element(layout)
                yield Candidate(dict.fromkeys(self.tensors, layout), cost)

    def cycles_per_element(self, layout: Layout) -> int:
        return STREAM


class SortOffer(StreamOffer):
    """Sorting is faster along the axis that is innermost in memory."""

    def __init__(self, op: SortOp, shape: tuple[int, ...]) -> None:
        super().__init__([op.input, op.result], shape)
        self.axis = op.axis.value.data

    def wishes(self) -> Domains:
        others = (axis for axis in range(len(self.shape)) if axis != self.axis)
        return {tensor: [Layout.ordered([*others, self.axis])] for tensor in self.tensors}

    def cycles_per_element(self, layout: Layout) -> int:
        return CONTIGUOUS_SORT if layout.factors[-1].dim == self.axis else STRIDED_SORT


class SorterCosts(LayoutCosts):
    def offer(self, op: Operation, sizes: TypicalSizes) -> Offer | None:
        if isinstance(op, SortOp):
            return SortOffer(op, sizes.shape(op.result))
        nest = Nest.of(op)
        if nest is not None and nest.is_elementwise and not nest.gathers():
            accesses = [*nest.reads(), *nest.outputs]
            if all(each.indices == loop_indices(range(len(nest.extents))) for each in accesses):
                tensors = [read.tensor for read in nest.reads()]
                return StreamOffer([*tensors, op.results[0]], sizes.shape(op.results[0]))
        return None  # Any other op stays row-major.

    def conversion(
        self, shape: tuple[int, ...], dtype: np.dtype, source: Layout, result: Layout
    ) -> float:
        return prod(shape) * TRANSPOSE


class SorterTarget(Target):
    name = "sorter"

    def layout_costs(self, options: Options) -> LayoutCosts:
        return SorterCosts()

    def passes(self, options: Options) -> Sequence[ModulePass]:
        return (
            SimplifyPipeline(),
            AssignLayoutsPass(
                self.name, options.machine, options.layout, options.shapes, options.dump_problem
            ),
            BufferizePass(),
            PlanMemoryPass(capacity=SCRATCHPAD_BYTES, shapes=options.shapes),
        )

    def load(self, module: ModuleOp, entry: str, options: Options) -> Executable:
        """A real target generates code here. The reference runs at the planned addresses."""
        return ReferenceTarget().load(module, entry, options)
