"""Computes at compile time what does not depend on a function's arguments."""

from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.compute.effects import is_dead
from layline.transforms.compute.extents import remembering_extents
from layline.transforms.compute.nests import Nest
from layline.transforms.fold_constants.bodies import shrink, simplify_body
from layline.transforms.fold_constants.ops import OpFolder
from layline.transforms.fold_constants.scales import merge_scales
from layline.transforms.functions import open_functions


@dataclass(frozen=True)
class FoldConstantsPass(ModulePass):
    """Evaluates ops on constants, and simplifies the bodies that read constants."""

    name = "layline-fold-constants"

    @remembering_extents()
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in open_functions(op):
            graph = Dataflow(function)
            sweep, erasures = _Sweep(graph), -1
            while erasures != graph.erasures:
                erasures = graph.erasures
                sweep.run()
                merge_scales(graph)


class _Sweep:
    """One visit to each op, in order, so that its inputs are already as simple as they get."""

    def __init__(self, graph: Dataflow) -> None:
        self.graph = graph
        self.folder = OpFolder(graph)
        self.seen: dict[Hashable, Operation] = {}
        self.simplified: dict[Operation, Nest | None] = {}
        """Ops whose bodies need no second look, unless an input is replaced."""

    def run(self) -> None:
        self.seen.clear()
        self.folder.unfolded.clear()
        for op in self.graph.ops():
            if is_dead(op):
                self.graph.erase(op)
                continue
            for part in self.simplify(op):
                if not self.folder.fold(part):
                    self.share(part)

    def simplify(self, op: Operation) -> list[Operation]:
        nest = self.graph.nest(op)
        if nest is self.simplified.get(op):
            return [op]
        self.simplified[op] = nest
        simpler = simplify_body(self.graph, op)
        return [] if simpler is None else shrink(self.graph, simpler)

    def share(self, op: Operation) -> None:
        """Reuses an earlier op that computes the same, such as another layer's mask."""
        nest = self.graph.nest(op)
        if nest is None or not nest.covers():  # A partial write is done in place, so has one user.
            return
        key = _meaning(nest)
        earlier = self.seen.get(key)
        if earlier is not None and earlier.parent is not None:
            self.graph.replace(op, earlier.results)
        else:
            self.seen[key] = op


def _meaning(nest: Nest) -> Hashable:
    inits = tuple(out.init.type if nest.is_elementwise else out.init for out in nest.outputs)
    indices = tuple(output.indices for output in nest.outputs)
    return nest.extents, nest.reductions, nest.roots, indices, inits
