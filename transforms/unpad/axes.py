"""Finds the axes of every tensor that run over the mask's positions, by following the data."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from xdsl.dialects import tensor
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from layline.dialects import layout, nn
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.compute.expressions import Read
from layline.transforms.compute.extents import Dim, Extent, extent_of, remembering_extents
from layline.transforms.compute.indexing import loops_in
from layline.transforms.compute.kernels import outside_values, updated_operand
from layline.transforms.unpad.mask import Axes, Mask
from layline.transforms.unpad.sites import Access, Site, affine_indices, producer_in, site_of

_KEEPS_AXES = (tensor.PadOp, tensor.CastOp, tensor.InsertSliceOp, layout.PinOp, layout.ConvertOp)


class TokenGraph:
    """A function's ops as sites, and what each tensor has to do with the mask."""

    @remembering_extents()
    def __init__(self, function: FuncOp, mask: Mask) -> None:
        self.flow = Dataflow(function)
        self.mask = mask
        self.sites = {op: site for op in self.flow.ops() if (site := site_of(self.flow, op))}
        self.data = set[SSAValue](function.args) - {mask.argument}
        """The values that depend on the contents of an argument other than the mask."""
        self.gated: set[SSAValue] = {mask.argument}
        """The tensors that the mask reaches through elementwise ops and softmax alone."""
        self._axes: defaultdict[SSAValue, list[Axes]] = defaultdict(list)
        self._classify()
        seeds = [(mask.argument, mask.axes)]
        if mask.argument.first_use is None:  # No op relates it to the data, so shapes must.
            axes = Axes(None, 1) if mask.axes.batch is None else Axes(0, 1)
            seeds += [(x, axes) for x in function.args if x in self.data and self._fits(x, axes)]
        self._spread(seeds)
        self._adopt()

    def axes(self, value: SSAValue) -> list[Axes]:
        """Attention scores have two pairs, for queries and keys."""
        return self._axes.get(value, [])

    def producer(self, value: SSAValue) -> Site | None:
        return producer_in(self.sites, value)

    def features(self, value: SSAValue, axes: Axes) -> list[int]:
        """The axes that a tensor keeps, after that of the tokens, when it is packed."""
        return [n for n, size in enumerate(shape_of(value)) if size != 1 and n not in axes]

    def is_table(self, value: SSAValue) -> bool:
        """Whether it is no larger than the mask, and depends on nothing else."""
        pairs = self.axes(value)
        return value not in self.data and len(pairs) == 1 and not self.features(value, pairs[0])

    def loops(self, site: Site, access: Access, axes: Axes) -> Axes | None:
        """The loops that run over these axes of an access, each over the whole of one alone."""
        indices = affine_indices(access)
        found: list[int | None] = []
        for axis in axes:
            index = None if axis is None else indices[axis]
            loop = index and index.loop
            if axis is not None:
                others = filter(None, (*indices[:axis], *indices[axis + 1 :]))
                if loop is None or loop in loops_in(others):
                    return None
                if not self._spans(access, site.extents[loop], extent_of(access.tensor, axis)):
                    return None
            found.append(loop)
        batch, sequence = found
        return None if sequence is None else Axes(batch, sequence)

    def axes_at(self, site: Site, access: Access, loops: Axes) -> Axes | None:
        pairs = self.axes(access.tensor)
        return next((axes for axes in pairs if self.loops(site, access, axes) == loops), None)

    def token_loops(self, site: Site) -> list[Axes]:
        """Every pair of loops that runs over the positions of something that the site reads."""
        found = (self.loops(site, x, axes) for x in site.accesses for axes in self.axes(x.tensor))
        return list(dict.fromkeys(filter(None, found)))

    def _spans(self, access: Access, trips: Extent, size: Extent) -> bool:
        if isinstance(access, Read):
            return trips == size or not (isinstance(trips, int) and isinstance(size, int))
        # A gather may read only the start of a dimension. Hugging Face reads its masks that way.
        return trips == size if access.tensor in self.data else _may_equal(trips, size)

    def _classify(self) -> None:
        for op in self.flow.ops():
            sources = [] if isinstance(op, tensor.DimOp) else outside_values(op)
            if not self.data.isdisjoint(sources):
                self.data.update(op.results)
            site = self.sites.get(op)
            passes = site is not None and (site.is_elementwise or isinstance(op, nn.SoftmaxOp))
            if passes and not self.gated.isdisjoint(sources):
                self.gated.update(op.results)

    def _fits(self, value: SSAValue, axes: Axes) -> bool:
        if not is_tensor(value) or len(shape_of(value)) <= axes.sequence:
            return False
        batch = 1 if axes.batch is None else extent_of(value, axes.batch)
        length = extent_of(value, axes.sequence)
        return _may_equal(batch, self.mask.batch) and _may_equal(length, self.mask.length)

    def _spread(self, seeds: Sequence[tuple[SSAValue, Axes]]) -> None:
        """Axes that come from a window or from padding count again once they have the length."""
        seen: set[tuple[SSAValue, Axes, bool]] = set()
        work = [(value, axes, True) for value, axes in seeds]
        for value, axes, aligned in work:
            aligned = aligned or self._fits(value, axes)
            if (value, axes, aligned) in seen:
                continue
            seen.add((value, axes, aligned))
            if aligned and axes not in self.axes(value):
                self._axes[value].append(axes)
            users = list(dict.fromkeys(self.flow.users(value)))
            for op in users:
                work += ((*found, False) for found in self._moved(op, value, axes))
            for op in (*users, value.owner) if aligned else ():
                if isinstance(op, Operation) and (site := self.sites.get(op)) is not None:
                    work += ((*found, True) for found in self._tied(site, value, axes))

    def _adopt(self) -> None:
        """Gives axes to what is computed from positions alone, but once for each sequence."""
        for site in reversed(self.sites.values()):
            pairs = [(w, axes) for w in site.writes for axes in self.axes(w.tensor)]
            loops = self.loops(site, *pairs[0]) if len(pairs) == 1 else None
            for access in site.accesses if loops and loops.batch is not None else ():
                value, axes = access.tensor, _axes_indexed_by(access, loops)
                is_new = value not in self.data and not self.axes(value)
                computed = self.producer(value) and not self.flow.fill_value(value)
                if is_new and computed and axes and self.loops(site, access, axes) == loops:
                    self._axes[value].append(axes)

    def _tied(self, site: Site, value: SSAValue, axes: Axes) -> Iterator[tuple[SSAValue, Axes]]:
        """Masks and tables may serve sequences of another kind, so they only take axes from the
        mask itself."""
        everything = (*site.accesses, *site.writes)
        for loops in (self.loops(site, x, axes) for x in everything if x.tensor is value):
            for other in everything if loops else ():
                if other.tensor in self.data or other in site.writes:
                    found = _axes_indexed_by(other, loops)
                    if found and self.loops(site, other, found) == loops:
                        yield other.tensor, found

    def _moved(self, op: Operation, value: SSAValue, axes: Axes) -> Iterator[tuple[SSAValue, Axes]]:
        if isinstance(op, _KEEPS_AXES) and len(shape_of(op.results[0])) == len(shape_of(value)):
            yield op.results[0], axes
        site = self.sites.get(op)
        yield from ((r, axes) for r in op.results if site and updated_operand(op, r.index) is value)
        for access in site.accesses if site else ():
            indices = affine_indices(access) if access.tensor is value else ()
            if not (site and indices and (index := indices[axes.sequence])):
                continue
            batch = None if axes.batch is None else (i := indices[axes.batch]) and i.loop
            sliding = [n for n in sorted(index.loops) if index.coefficient(n) == 1]
            for write in site.writes if (batch is None) == (axes.batch is None) else ():
                found = (_axes_indexed_by(write, Axes(batch, loop)) for loop in sliding)
                yield from ((write.tensor, pair) for pair in found if pair)


def _axes_indexed_by(access: Access, loops: Axes | None) -> Axes | None:
    plain = [index and index.loop for index in affine_indices(access)]
    if loops is None or any(loop is not None and loop not in plain for loop in loops):
        return None
    return Axes(
        None if loops.batch is None else plain.index(loops.batch), plain.index(loops.sequence)
    )


def _may_equal(first: Extent, second: Extent) -> bool:
    """Sizes of different arguments are taken to agree, which the packed function checks."""
    return first == second or all(
        isinstance(size, Dim) and isinstance(size.tensor, BlockArgument) for size in (first, second)
    )
