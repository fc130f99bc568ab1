"""Dynamic sizes: how early they can be computed."""

from collections.abc import Callable, Iterable, Sequence

from xdsl.dialects import memref
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.traits import is_side_effect_free

from layline.dialects.memory.liveness import Liveness
from layline.dialects.shapes import filled
from layline.transforms.compute.index_builder import IndexBuilder, folded

_DIVISIONS = ("div", "rem")


def _computation(
    values: Iterable[SSAValue], follow: Callable[[Operation], bool]
) -> list[Operation]:
    """The ops behind `values` that `follow` accepts, each after those that it uses."""
    order, seen = list[Operation](), set[Operation]()
    pending = [(value.owner, False) for value in values]
    while pending:
        op, finished = pending.pop()
        if not isinstance(op, Operation):
            continue
        if finished:
            order.append(op)
        elif op not in seen and follow(op):
            seen.add(op)
            pending += [(op, True), *((operand.owner, False) for operand in op.operands)]
    return order


def _can_run_early(op: Operation) -> bool:
    if isinstance(op, memref.DimOp):
        return isinstance(folded(op.index), int)
    if op.name != "affine.apply" and op.dialect_name() != "arith":
        return False
    if any(word in op.name for word in _DIVISIONS):
        divisor = folded(op.operands[-1])
        return isinstance(divisor, int) and divisor > 0
    return is_side_effect_free(op)


def forward_sizes(scope: Operation) -> None:
    """Replaces `memref.dim` of an allocation by the size that it was given, known earlier."""
    for op in list(scope.walk()):
        if isinstance(op, memref.DimOp) and isinstance(alloc := op.source.owner, memref.AllocOp):
            shape, axis = (
                filled(alloc.memref.type.get_shape(), alloc.dynamic_sizes),
                folded(op.index),
            )
            if isinstance(axis, int) and 0 <= axis < len(shape):
                Rewriter.replace_op(op, [], [IndexBuilder.before(op).value(shape[axis])])


class Hoisting:
    """Moves the arithmetic behind sizes up to where an arena is allocated."""

    def __init__(self, liveness: Liveness) -> None:
        self._liveness = liveness
        self._ready: dict[Operation, int] = {}
        self._position = dict(liveness.position)
        self.entry = liveness.scope.regions[0].blocks[0]

    def outermost(self, op: Operation) -> Operation:
        """The op of the entry block that holds `op`, or that branches towards it."""
        *_, outer = op, *self._liveness.ancestors(op)
        assert self.entry.last_op is not None
        return outer if outer.parent is self.entry else self.entry.last_op

    def ready_after(self, alloc: Operation) -> int:
        """The position of the last op that must stay before the computation of its sizes."""
        unseen = _computation(
            alloc.operands, lambda op: op not in self._ready and _can_run_early(op)
        )
        for op in unseen:
            self._ready[op] = self._latest(op.operands)
        return self._latest(alloc.operands)

    def _latest(self, values: Sequence[SSAValue]) -> int:
        def ready(value: SSAValue) -> int:
            owner = value.owner
            if isinstance(owner, Operation):
                return self._ready.get(owner, self._position.get(owner, 0))
            return 0 if owner is self.entry else len(self._position)

        return max(map(ready, values), default=0)

    def hoist(self, sizes: Iterable[SSAValue], anchor: Operation) -> None:
        position = self._liveness.position[anchor]
        for op in _computation(sizes, lambda op: self._position.get(op, 0) > position):
            op.detach()
            self.entry.insert_op_before(op, anchor)
            self._position[op] = position
