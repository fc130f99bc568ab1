"""Decides, from the results backwards, which ops need only the positions that are kept."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from xdsl.dialects import tensor
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Operation, SSAValue

from layline.dialects import nn
from layline.dialects.diagnostics import location_of, remark
from layline.transforms.compute.effects import INTEGER_DIVISIONS
from layline.transforms.compute.expressions import (
    Apply,
    Captured,
    Expr,
    Gather,
    Read,
    loops_used,
    reindex,
    walk,
)
from layline.transforms.compute.indexing import Affine
from layline.transforms.compute.kernels import outside_values
from layline.transforms.unpad.mask import Axes
from layline.transforms.unpad.proofs import Prover
from layline.transforms.unpad.sites import (
    Access,
    Site,
    accesses_in,
    affine_indices,
    index_expressions,
    opened,
)

_DIVISIONS = ("divf", "remf", *INTEGER_DIVISIONS)
_PARTIAL = ("sqrt", "log", "log2", "log10", "log1p", "powf", "powi", "acosh")


class Need(IntEnum):
    """What a tensor must hold at the positions that are dropped."""

    NOTHING = 0
    BOUNDS = 1
    """Values within the bounds that a proof relied on."""
    EXACT = 2


class Packing(NamedTuple):
    """The loops that an op runs over kept positions only."""

    tokens: Axes | None
    """Those of its results. Pooling has none."""
    summed: Axes | None = None
    """Those of attention's keys, or of what is pooled."""
    score: Expr | None = None
    """Attention's score, without any tensor that has both queries and keys."""


class Plan:
    def __init__(self, prover: Prover) -> None:
        self.prover, self.graph, self.mask = prover, prover.graph, prover.mask
        self.packed: dict[Operation, Packing] = {}
        self.picked: dict[Expr, None] = {}
        """Positions that are read by number, so are kept even if padded. Loop 0 is the batch."""
        self.picks: dict[tuple[Operation, Access], None] = {}
        """The accesses that read them."""
        self.early: set[SSAValue] = set()
        """What those numbers are computed from, before anything can be packed."""
        self.whole = prover.for_softmaxes
        self._needs: dict[tuple[SSAValue, Axes], tuple[Need, Operation]] = {}
        for op in self.graph.flow.ops(backward=True):
            self._visit(op)

    def _visit(self, op: Operation) -> None:
        if isinstance(op, ReturnOp | tensor.DimOp):
            return
        site, sources = self.graph.sites.get(op), outside_values(op)
        if not self.early.isdisjoint(op.results):
            self.early.update(sources)
            self._need_all(op, sources, "it decides which positions are read")
        elif site is None:
            self._need_all(op, sources, f"nothing is known of how {op.name} treats positions")
        elif not any(map(self.graph.is_table, op.results)):
            self._visit_site(site)
            for region in op.regions if isinstance(op, nn.ScanOp) else ():
                captured = [value for inner in region.ops for value in outside_values(inner)]
                self._need_all(op, captured, "its region reads other positions")
        else:
            self._need_all(op, sources, None)

    def _need_all(self, op: Operation, sources: list[SSAValue], reason: str | None) -> None:
        pairs = [(source, axes) for source in sources for axes in self.graph.axes(source)]
        for source, axes in pairs:
            self._raise(source, axes, Need.EXACT, op)
        if reason and any(source in self.graph.data for source, _ in pairs):
            remark(op, f"kept dense: {reason}")

    def _raise(self, value: SSAValue, axes: Axes, need: Need, cause: Operation) -> None:
        if need > self._need(value, axes)[0]:
            self._needs[value, axes] = need, cause

    def _need(self, value: SSAValue, axes: Axes) -> tuple[Need, Operation | None]:
        return self._needs.get((value, axes), (Need.NOTHING, None))

    def _of_results(self, site: Site, loops: Axes) -> tuple[Need, Operation | None]:
        """What the results need along these loops, and the op that first asked for it."""
        needs: list[tuple[Need, Operation | None]] = []
        for write in site.writes:
            axes = self.graph.axes_at(site, write, loops)
            needs.append(self._need(write.tensor, axes) if axes else (Need.EXACT, None))
        return max(needs, key=lambda need: need[0])

    def _visit_site(self, site: Site) -> None:
        op, graph = site.op, self.graph
        packing = self._packing(site)
        accesses = site.accesses
        if isinstance(packing, Packing):
            self.packed[op] = packing
            if packing.score is not None:
                accesses = accesses_in(*site.roots[:3], packing.score)
        elif packing is not None and not graph.data.isdisjoint(op.results):
            remark(op, f"kept dense: {packing}")
        own = packing[:2] if isinstance(packing, Packing) else ()
        for access in accesses:
            for axes in graph.axes(access.tensor):
                if (loops := graph.loops(site, access, axes)) is None:
                    if not self._pick(site, access, axes):
                        self._raise(access.tensor, axes, Need.EXACT, op)
                elif not own:
                    self._raise(access.tensor, axes, *self._of_dense(site, access, loops))
                elif loops not in own:
                    self._raise(access.tensor, axes, Need.EXACT, op)

    def _packing(self, site: Site) -> Packing | str | None:
        """How to pack the op, or why not. None if it has no loop over positions."""
        graph, op = self.graph, site.op
        pairs = [(write, axes) for write in site.writes for axes in graph.axes(write.tensor)]
        written = {graph.loops(site, write, axes) for write, axes in pairs}
        if not pairs:
            return self._pooling(site)
        if len(written) > 1 or len(pairs) != len(site.writes):
            return "its result has several positions for each element"
        (loops,) = written
        if loops is None or not site.mixed.isdisjoint(loops):
            return "it combines positions"
        need, cause = self._of_results(site, loops)
        # Zeros are within the bounds of an activation, but not of whatever a proof looked into.
        is_activation = all(v in graph.data and v not in graph.gated for v in op.results)
        if need is Need.EXACT or (need is Need.BOUNDS and not is_activation):
            return f"padded positions are read by {_describe(cause)}"
        if isinstance(op, nn.AttentionOp):
            return self._attention(site, op, loops)
        if site.nest is None and all(site.extents[loop] == 1 for loop in site.mixed):
            return "its rows have one element" if site.mixed else Packing(loops)
        for access in site.accesses:
            used = loops_used(access)
            is_summed = used & site.mixed and not used.isdisjoint(loops)
            if is_summed and not graph.axes_at(site, access, loops):
                return "it combines positions, or has an operand of its own for each"
        return Packing(loops)

    def _attention(self, site: Site, op: nn.AttentionOp, queries: Axes) -> Packing | str:
        query, key, value, score = site.roots
        summed = [loop for loop in op.loops().keys if site.extents[loop] != 1] or op.loops().keys
        keys = Axes(queries.batch, summed[0]) if len(summed) == 1 else None
        if keys not in self.prover.summed(site) or keys is None:
            return "its keys are not the positions of the same sequence"
        if queries.sequence in loops_used(key, value) or queries.sequence not in loops_used(query):
            return "its keys or values differ from query to query"
        if (whole := self.prover.hides_keys(site, keys, queries)) is None:
            return "the mask does not provably give padded keys a weight of 0"
        self.whole |= whole
        both = {queries.sequence, keys.sequence}

        def producer(access: Access) -> Site | None:
            found = self.graph.producer(access.tensor) if both <= loops_used(access) else None
            return None if found and found.nest and found.nest.checks else found

        return Packing(queries, keys, opened(score, producer))

    def _pooling(self, site: Site) -> Packing | str | None:
        graph, nest = self.graph, site.nest
        sources = [x.tensor for x in site.accesses if graph.axes(x.tensor)]
        if all(map(graph.is_table, sources)) or not (summed := self.prover.summed(site)):
            is_attention = isinstance(site.op, nn.AttentionOp)
            return "its queries and keys are not positions of the mask" if is_attention else None
        if nest is None:
            return "its queries are not positions of the mask"
        loops, (init, indices, _) = summed[0], nest.outputs[0]
        if not self.prover.skips_padding(site, loops):
            return "it reduces over the sequence, and padded positions count"
        is_simple = len(summed) == len(nest.outputs) == 1 and nest.covers() and not nest.checks
        has_batch = loops.batch is None or Affine.of_loop(loops.batch) in indices
        if not (is_simple and has_batch and graph.flow.fill_value(init) is not None):
            return "it is not one reduction for each sequence"
        for access in site.accesses:
            if not (loops_used(access).isdisjoint(loops) or isinstance(access, Read)):
                return "it gathers as it reduces"
        return Packing(None, loops)

    def _of_dense(self, site: Site, access: Access, loops: Axes) -> tuple[Need, Operation]:
        op, prover = site.op, self.prover
        if access in _fragile(site):
            return Need.EXACT, op
        need, cause = Need.EXACT, None
        if site.mixed.isdisjoint(loops):
            need, cause = self._of_results(site, loops)
        elif loops in prover.summed(site) and (whole := prover.hides_keys(site, loops)) is not None:
            self.whole |= whole
            need = Need.BOUNDS
        if need is Need.EXACT and site.nest and access not in prover.live_at_padding(site, loops):
            need, cause = Need.BOUNDS, None
        elif need is Need.EXACT and loops.sequence in site.mixed:
            need = Need.BOUNDS if prover.skips_padding(site, loops) else need
        return need, cause or op

    def _pick(self, site: Site, access: Access, axes: Axes) -> bool:
        """Notes an access to one position of each sequence, if that is what it is."""
        if site.nest and any(output.init is access.tensor for output in site.nest.outputs):
            return False  # Every other position passes through to the result.
        position = index_expressions(access)[axes.sequence]
        batch = None if axes.batch is None else (i := affine_indices(access)[axes.batch]) and i.loop
        if not loops_used(position) <= {batch} or len(self.graph.axes(access.tensor)) > 1:
            return False
        if batch is not None and loops_used(position):
            if self.graph.loops(site, access, Axes(None, axes.batch or 0)) is None:
                return False
            (position,) = reindex([position], {batch: Affine.of_loop(0)})
        self.picked[position] = self.picks[site.op, access] = None
        self.early.update(_values_in(position))
        return True


def _values_in(root: Expr) -> Iterator[SSAValue]:
    for expr in walk(root):
        if isinstance(expr, Read | Gather | Captured):
            yield expr.value if isinstance(expr, Captured) else expr.tensor


def _fragile(site: Site) -> list[Access]:
    """The accesses at which a made-up value could give NaN, or stop the program."""
    operands = [check.condition for check in site.nest.checks] if site.nest else []
    for expr in walk(*site.roots):
        if isinstance(expr, Gather) or (isinstance(expr, Apply) and expr.name.endswith(_PARTIAL)):
            operands += expr.children
        elif isinstance(expr, Apply) and expr.name.endswith(_DIVISIONS):
            operands.append(expr.operands[1])
    return accesses_in(*operands)


def _describe(op: Operation | None) -> str:
    if op is None:
        return "a later op"
    place = location_of(op)
    return op.name if place is None else f"{op.name} at {place}"
