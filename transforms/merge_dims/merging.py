"""Rebuilds contractions on merged loops, with reshapes at the edges of their kernels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from xdsl.dialects import tensor
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Block, Operation, SSAValue

from layline.dialects import nn
from layline.dialects.weights import Weight, constant_of, make_constant
from layline.transforms.compute.dead_code import remove_dead_ops
from layline.transforms.compute.expressions import Expr, Gather, Position, Read
from layline.transforms.compute.indexing import Affine, Indices, indices_of, map_of
from layline.transforms.compute.nests import Output
from layline.transforms.merge_dims.groups import Group, Member, is_movable
from layline.transforms.merge_dims.windows import SpatialLoops
from layline.transforms.simplify_shapes import slices
from layline.transforms.simplify_shapes.accesses import legal_indices
from layline.transforms.simplify_shapes.emitter import Emitter
from layline.transforms.simplify_shapes.inference import Shapes
from layline.transforms.simplify_shapes.polynomials import Shape, Size, product
from layline.transforms.simplify_shapes.reshaping import (
    Reshaper,
    insert_before,
    is_reshape,
    matching_groups,
    type_with_shape,
)


def merge_dimensions(block: Block, shapes: Shapes, emitter: Emitter) -> None:
    spatial = cache(partial(SpatialLoops, block, shapes))
    # Planning comes first, so that it sees the whole function unchanged.
    groups = {
        op: group
        for op in block.ops
        if (group := Group.of(op, shapes))
        and group.plan(lambda member, loop: spatial().includes(member, loop))
    }
    merger = _Merger(shapes, emitter)
    for op in list(block.ops):
        if op in groups:
            merger.merge(op, groups[op])
        elif is_reshape(op):
            merger.replace(op, op.operands[0])
        else:
            merger.restore_operands(op)
    merger.erase_replaced()


def _runs(loop_count: int, inner: dict[int, int]) -> list[list[int]]:
    """The old loops that make up each new one, outermost first."""
    runs = [[loop] for loop in range(loop_count) if loop not in inner.values()]
    for run in runs:
        while run[-1] in inner:
            run.append(inner[run[-1]])
    return runs


def _transposed(value: SSAValue, order: Sequence[int], type: TensorType) -> Operation:
    """An op that makes a constant, or attention's result, with its dimensions in another order."""
    if isinstance(op := value.owner, nn.AttentionOp):
        *maps, own = op.indexing_maps.data
        indices = indices_of(own.data)
        maps.append(map_of(tuple(indices[axis] for axis in order), own.data.num_dims))
        return nn.AttentionOp(op.operands, maps, op.body.clone(), type, op.zero_masked is not None)
    weight = constant_of(value)
    assert weight is not None
    moved = Weight.lazy(type.get_shape(), weight.dtype, lambda: weight.array().transpose(order))
    return make_constant(moved, type)


class _Merger(Reshaper):
    def __init__(self, shapes: Shapes, emitter: Emitter) -> None:
        super().__init__(shapes, emitter)
        self._transposed: dict[tuple[SSAValue, tuple[int, ...]], SSAValue] = {}

    def merge(self, op: Operation, group: Group) -> None:
        for member in group.members:
            runs = _runs(len(member.sizes), group.inner[member.op])
            for old, new in zip(member.op.results, self._rebuild(member, runs, op), strict=True):
                new.name_hint = old.name_hint
                self.alias(old, new)
            self.replaced.append(member.op)
        if isinstance(op, nn.FusedOp):
            self._regroup(op, len(group.members))

    def _regroup(self, op: nn.FusedOp, member_count: int) -> None:
        """Moves the rebuilt region to a new op, whose results have the merged shapes."""
        results = [self.origin(value) for value in op.yielded]
        *ops, terminator = op.body.block.ops
        old_members = self.replaced[-member_count:]
        del self.replaced[-member_count:]
        for old in (terminator, *reversed(old_members)):
            op.body.block.erase_op(old)
        new = nn.FusedOp([op.body.block.detach_op(o) for o in ops if o not in old_members], results)
        new.attributes.update(op.attributes)
        remove_dead_ops(new.body.block)
        for old, result, yielded in zip(op.results, new.results, results, strict=True):
            result.name_hint = old.name_hint
            self.shapes.define(result, self.shapes.of(yielded))
        self.replace(op, *insert_before(new, op).results)

    def _rebuild(self, member: Member, runs: list[list[int]], kernel: Operation) -> list[SSAValue]:
        sizes = tuple(product(member.sizes[loop] for loop in run) for run in runs)
        # The innermost counter of a run takes over the whole run; the others are then zero.
        counters = [Affine()] * len(member.sizes)
        for number, run in enumerate(runs):
            counters[run[-1]] = Affine.of_loop(number)

        def viewed(value: SSAValue, shape: Shape) -> SSAValue:
            if isinstance(value.owner, tensor.EmptyOp) and value.owner.parent is member.op.parent:
                return self.view(value, shape, member.op)
            return self.view(value, shape, kernel)

        def accessed(value: SSAValue, indices: Indices) -> tuple[SSAValue, Indices]:
            shape: list[Size] = []
            merged: list[Affine] = []
            carried: Size = 1
            for index, size in zip(indices, self.shapes.of(value), strict=True):
                carried *= size
                if index.loop is None or counters[index.loop].terms:
                    shape.append(carried)
                    merged.append(index.substitute(counters))
                    carried = 1
            legal = legal_indices(self.shapes.algebra, merged, sizes, shape)
            return viewed(value, tuple(shape)), legal or tuple(merged)

        def rule(expr: Expr) -> Expr | None:
            match expr:
                case Read(value, indices):
                    if is_movable(value, indices):
                        value, indices = self._in_run_order(value, indices, runs, kernel)
                    return Read(*accessed(value, indices))
                case Gather(value, indices, location):
                    return Gather(viewed(value, self.shapes.of(value)), indices, location)
                case Position(index):
                    return Position(index.substitute(counters))
            return None

        nest = member.nest.rewrite(rule)
        outputs = tuple(Output(*accessed(init, at), value) for init, at, value in nest.outputs)
        reductions = frozenset(n for n, run in enumerate(runs) if run[0] in nest.reductions)
        return self.build(replace(nest, reductions=reductions, outputs=outputs), sizes, member.op)

    def _in_run_order(
        self, value: SSAValue, indices: Indices, runs: Sequence[list[int]], user: Operation
    ) -> tuple[SSAValue, Indices]:
        """Reorders the dimensions of a movable tensor so that those of each run are adjacent."""
        axes = {index.loop: axis for axis, index in enumerate(indices)}
        present = sorted([axes[loop] for loop in run] for run in runs if run[0] in axes)
        order = tuple(axis for run in present for axis in run)
        if list(order) == sorted(order):
            return value, indices
        if (value, order) not in self._transposed:
            shape = tuple(self.shapes.of(value)[axis] for axis in order)
            op = _transposed(value, order, type_with_shape(value, shape))
            place = value.owner if isinstance(value.owner, nn.AttentionOp) else user
            self._transposed[value, order] = self.define(op, shape, place)
        return self._transposed[value, order], tuple(indices[axis] for axis in order)

    def reshape(self, value: SSAValue, shape: Shape, user: Operation) -> SSAValue:
        """Merges before a pad rather than after it, which keeps the pad beside its reader."""
        pad, have = value.owner, self.shapes.of(value)
        if not (isinstance(pad, tensor.PadOp) and slices.is_simple_pad(pad) and shape):
            return super().reshape(value, shape, user)
        low, high = map(self.sizes, slices.pad_amounts(pad))
        source = self.shapes.of(pad.source)
        entries: list[tuple[Size, Size, Size]] = []
        for old, new in matching_groups(have, shape):
            if len(old) == len(new) == 1:
                entries.append((low[old[0]], source[old[0]], high[old[0]]))
            elif any(low[axis] or high[axis] for axis in old):
                return super().reshape(value, shape, user)
            else:
                entries += [(0, shape[axis], 0) for axis in new]
        low, unpadded, high = zip(*entries, strict=True)
        return self.padded(pad, self.view(pad.source, unpadded, user), low, high, user)
