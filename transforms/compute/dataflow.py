"""A function's body as a graph of nests: who makes a tensor, who uses it, and how to replace it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from xdsl.builder import Builder
from xdsl.dialects import tensor
from xdsl.dialects.builtin import LocationAttr, NoneAttr
from xdsl.dialects.func import FuncOp
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint

from layline.dialects.tensor_types import tensor_type
from layline.dialects.weights import constant_of
from layline.transforms.compute.effects import is_dead
from layline.transforms.compute.expressions import (
    Accumulator,
    Constant,
    Expr,
    Read,
    loops_used,
    reindex,
)
from layline.transforms.compute.extents import Extent, empty, extents_of
from layline.transforms.compute.indexing import Affine, indices_of, loop_indices
from layline.transforms.compute.kernels import outside_values
from layline.transforms.compute.nests import Nest, reduces
from layline.transforms.compute.scalar_regions import Check
from layline.transforms.compute.structure import (
    can_be_sliced,
    is_permutation,
    is_view,
    without_wraps,
)


def _read_nest(op: Operation | Block) -> Nest | None:
    nest = Nest.of(op)
    if nest is None or not isinstance(op, GenericOp):
        return None
    if any(not isinstance(tensor_type(init).encoding, NoneAttr) for init in op.outputs):
        return None
    if all(i.is_linear for attr in op.indexing_maps for i in indices_of(attr.data)):
        return nest
    extents = nest.extents
    return nest.rewrite(
        lambda e: (
            Read(e.tensor, without_wraps(e.tensor, e.indices, extents))
            if isinstance(e, Read)
            else None
        )
    )


class Dataflow:
    """All changes to the function go through here, which keeps the cached nests true."""

    def __init__(self, function: FuncOp) -> None:
        self.block = function.body.block
        self.erasures = 0
        """Grows with every rewrite, so it tells when a pass has nothing left to do."""
        self._nests: dict[Operation | Block, Nest | None] = {}
        self._elementwise: dict[Operation | Block, Nest | None] = {}
        for op in self.ops():
            if isinstance(op, GenericOp):
                self._detach_inits(op)

    def ops(self, backward: bool = False) -> Iterator[Operation]:
        """The ops that are there now, less those that have gone by the time they are reached."""
        ops = list(self.block.ops)
        return (op for op in (reversed(ops) if backward else ops) if op.parent is self.block)

    def nest(self, op: Operation | Block) -> Nest | None:
        if op not in self._nests:
            self._nests[op] = _read_nest(op)
        return self._nests[op]

    def elementwise(self, value: SSAValue) -> Nest | None:
        """The nest that makes `value`, if it is elementwise and so can be inlined."""
        op = value.owner
        if op not in self._elementwise:
            nest = self.nest(op)
            inlinable = nest is not None and nest.is_elementwise and can_be_sliced(nest)
            self._elementwise[op] = nest if inlinable else None
        return self._elementwise[op]

    def fill_value(self, value: SSAValue) -> Constant | None:
        """The constant that every element of a tensor equals."""
        if (nest := self.elementwise(value)) is not None:
            filler = nest.outputs[0].value
            return filler if isinstance(filler, Constant) else None
        weight = constant_of(value)
        if weight is None or weight.splat is None:
            return None
        number = int(weight.splat) if weight.dtype.kind in "biu" else float(weight.splat)
        return Constant(number, tensor_type(value).element_type)

    def users(self, value: SSAValue) -> Iterator[Operation]:
        """For each use, the op of the function's own block that holds it."""
        for use in value.uses:
            op: Operation | None = use.operation
            while op is not None and op.parent is not self.block:
                op = op.parent_op()
            if op is not None:
                yield op

    def used_only_by(self, value: SSAValue, ops: Collection[Operation]) -> bool:
        return all(user in ops for user in self.users(value))

    def is_init(self, value: SSAValue) -> bool:
        return any(
            isinstance(op := use.operation, GenericOp) and value in op.outputs for use in value.uses
        )

    def build(self, nest: Nest, before: Operation) -> GenericOp:
        return nest.build(Builder(InsertPoint.before(before)))

    def store(
        self,
        value: Expr,
        extents: Sequence[Extent],
        before: Operation,
        location: LocationAttr,
        checks: tuple[Check, ...] = (),
    ) -> Read:
        """Computes `value` into a tensor over just the loops that it uses, and reads it back."""
        loops = sorted(loops_used(value, *(check.condition for check in checks)))
        places = {loop: Affine.of_loop(place) for place, loop in enumerate(loops)}
        builder = Builder(InsertPoint.before(before))
        nest = Nest.elementwise(builder, [extents[loop] for loop in loops], value, location)
        nest = replace(nest, checks=checks)
        nest = nest.with_roots(reindex(nest.roots, places))
        return Read(nest.build(builder).results[0], loop_indices(loops))

    def rebuild(self, op: Operation, nest: Nest) -> Operation | None:
        """Replaces `op` by `nest`. Returns the new op, or None where it would only copy."""
        (init, indices, value), *_ = nest.outputs
        if (
            isinstance(value, Read)
            and (value.indices, value.tensor.type) == (indices, init.type)
            and is_view(nest)
            and is_permutation(value, nest.extents)
        ):
            self.replace(op, [value.tensor])
            return None
        new = self.build(nest, op)
        for old_result, result in zip(op.results, new.results, strict=True):
            result.name_hint = old_result.name_hint
        self.replace(op, new.results)
        return new

    def set_operand(self, op: Operation, position: int, value: SSAValue) -> None:
        old = op.operands[position]
        op.operands[position] = value
        self._forget(op)
        if isinstance(old, OpResult) and is_dead(old.op):
            self.erase(old.op)

    def redirect(self, old: SSAValue, new: SSAValue) -> None:
        for user in self.users(old):
            self._forget(user)
        old.replace_all_uses_with(new)

    def replace(self, op: Operation, values: Sequence[SSAValue]) -> None:
        for old, new in zip(op.results, values, strict=True):
            self.redirect(old, new)
        self.erase(op)

    def erase(self, op: Operation) -> None:
        """Erases `op`, checks and all, and then the pure ops that only it needed."""
        doomed = [op]
        while doomed:
            op = doomed.pop()
            if op.parent is not self.block:
                continue
            sources = outside_values(op)
            self._forget(op)
            self.block.erase_op(op)
            self.erasures += 1
            doomed += [v.op for v in sources if isinstance(v, OpResult) and is_dead(v.op)]

    def _forget(self, op: Operation) -> None:
        self._nests.pop(op, None)
        self._elementwise.pop(op, None)

    def _detach_inits(self, op: GenericOp) -> None:
        """An op that overwrites all of its init gets an empty one, so that uses mean reads."""
        if all(isinstance(init.owner, tensor.EmptyOp) for init in op.outputs):
            return
        if reduces(op):
            return
        nest = self.nest(op)
        if nest is None or len(nest.outputs) != 1 or not nest.covers():
            return
        init, indices, value = nest.outputs[0]
        nest = nest.rewrite(lambda e: Read(init, indices) if isinstance(e, Accumulator) else None)
        fresh = empty(Builder(InsertPoint.before(op)), extents_of(init), value.type)
        self.rebuild(op, replace(nest, outputs=(nest.outputs[0]._replace(init=fresh),)))
