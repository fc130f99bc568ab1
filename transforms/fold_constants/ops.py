"""Replaces whole ops by the constants that they compute."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
from xdsl.dialects import arith, cf, tensor
from xdsl.dialects.builtin import NoneAttr, ShapedType, TensorType
from xdsl.ir import Block, Operation, OpResult, SSAValue

from layline.dialects.diagnostics import remark
from layline.dialects.element_types import dtype_of, has_dtype
from layline.dialects.tensor_types import is_tensor, shape_of, tensor_type
from layline.dialects.weights import Weight, constant_of, make_constant
from layline.errors import LaylineError
from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.compute.effects import PURE_DIALECTS, can_fail, is_pure
from layline.transforms.compute.expressions import Constant
from layline.transforms.compute.identities import constant_from
from layline.transforms.compute.kernels import outside_values
from layline.transforms.compute.scalar_regions import constant_op, scalar_expr
from layline.transforms.compute.structure import is_view, multiplied, only_widens
from layline.transforms.evaluator import can_evaluate, evaluate_op
from layline.transforms.fold_constants.tables import SMALL, is_uniform

_MAX_OPS = 64  # In one fold: the op, and the fills, broadcasts and so on that it reads.
_FREE_WORK = 1 << 22  # Loop iterations that any fold may take.
_WORK_PER_ELEMENT = 256  # Beyond those, for each element of the constants that it reads.
_PRODUCT_SPEED = 8  # How many iterations of a sum of products count as one.
_MAX_COPIES = 2  # A large constant with more users would be multiplied by folding them all.
_MAX_DEFERRED = 8  # Folds that one lazy weight may redo whenever it is asked for.


def _size(value: SSAValue) -> int:
    return prod(shape_of(value)) if is_tensor(value) else 1


def _is_plain(value: SSAValue) -> bool:
    type = value.type
    if isinstance(type, TensorType):
        static = min(type.get_shape(), default=0) >= 0
        return static and isinstance(type.encoding, NoneAttr) and has_dtype(type)
    return has_dtype(type) and not isinstance(type, ShapedType)


class OpFolder:
    """Folds ops, which must be offered in program order."""

    def __init__(self, graph: Dataflow) -> None:
        self.graph = graph
        self.unfolded: dict[Operation, int] = {}
        """Ops on constants that are cheaper as ops, each with its place in the order."""
        self.deferred: dict[Operation, int] = {}
        """For each lazy constant, the folds that computing it takes."""
        self.refused: set[Operation] = set()

    def fold(self, op: Operation) -> bool:
        """Returns whether `op` is gone."""
        if isinstance(op, cf.AssertOp):
            condition = scalar_expr(op.arg)
            if holds := isinstance(condition, Constant) and bool(condition.value):
                self.graph.erase(op)
            return holds
        if not self._is_constant(op):
            return False
        if isinstance(op, tensor.EmptyOp) or self._is_an_init(op) or not self._try_to_fold(op):
            self.unfolded[op] = len(self.unfolded)
            return False
        return True

    def _is_constant(self, op: Operation) -> bool:
        def known(values: Sequence[SSAValue]) -> bool:
            return all(
                isinstance(value.owner, arith.ConstantOp) or value.owner in self.unfolded
                for value in values
            )

        return (
            op.name.startswith(PURE_DIALECTS)
            and not isinstance(op, arith.ConstantOp)
            and known(op.operands)
            and bool(op.results)
            and known(outside_values(op))
            and all(map(_is_plain, op.results))
            and can_evaluate(op)
        )

    def _is_an_init(self, op: Operation) -> bool:
        """A fill, a broadcast or half a concatenation: the op that it starts decides for both."""
        nest = self.graph.nest(op)
        if nest is None or not (is_view(nest) or not nest.covers()):
            return False
        return self.graph.is_init(op.results[0])

    def _try_to_fold(self, op: Operation) -> bool:
        if (cone := self._cone(op)) is None:
            return False
        steps, sources = cone
        weights = {source: constant_of(source) for source in sources if is_tensor(source)}
        stored = {v: w.size for v, w in weights.items() if w is not None and w.splat is None}
        size = sum(map(_size, op.results))
        if not self._is_affordable(steps, stored, size):
            return False
        compute = _detached(steps, sources)
        deferred = 1 + sum(self.deferred.get(s.op, 0) for s in sources if isinstance(s, OpResult))
        # What may fail is computed now, so that the op can be left to fail when it runs.
        if size > SMALL and deferred <= _MAX_DEFERRED and all(map(_cannot_fail, steps)):
            constants = [_lazy_constant(result, compute) for result in op.results]
            self.deferred.update(dict.fromkeys(constants, deferred))
        else:
            try:
                constants = list(map(_constant, op.results, compute(), strict=True))
            except LaylineError as error:
                return self._refuse(op, f"it fails: {error.message}")
        for constant in constants:
            constant.location = op.location
        if size > SMALL:
            remark(op, f"folded into a constant of {size} elements")
        self.graph.block.insert_ops_before(constants, op)
        self.graph.replace(op, [constant.results[0] for constant in constants])
        return True

    def _cone(self, op: Operation) -> tuple[list[Operation], list[SSAValue]] | None:
        """The unfolded ops that lead to `op`, in order, and the constants that they read."""
        steps, sources = [op], dict[SSAValue, None]()
        for step in steps:
            for value in outside_values(step):
                if not isinstance(value, OpResult) or value.op not in self.unfolded:
                    sources[value] = None
                elif value.op not in steps:
                    steps.append(value.op)
            if len(steps) > _MAX_OPS:
                return None
        return [*sorted(steps[1:], key=self.unfolded.__getitem__), op], list(sources)

    def _is_affordable(
        self, steps: Sequence[Operation], stored: dict[SSAValue, int], size: int
    ) -> bool:
        op, total = steps[-1], sum(stored.values())
        nest = self.graph.nest(op)
        if nest is not None and is_view(nest) and size > total:
            return False
        if size > SMALL:
            if nest is not None and only_widens(nest):
                return self._refuse(op, "its readers can widen it as they load it")
            # A bias or scale does not make up for a copy of the matrix that it applies to.
            paid = sum(n for value, n in stored.items() if self._has_few_users(value))
            if size > paid:
                return self._refuse(op, f"storing its {size} elements would take more memory")
        largest = max(_size(result) for step in steps for result in step.results)
        work = sum(map(self._work, steps))
        if largest > max(_FREE_WORK, total) or work > _FREE_WORK + _WORK_PER_ELEMENT * total:
            return self._refuse(op, "that would take too long")
        return True

    def _refuse(self, op: Operation, reason: str) -> bool:
        if op not in self.refused:
            self.refused.add(op)
            remark(op, f"not folded, as {reason}")
        return False

    def _has_few_users(self, value: SSAValue) -> bool:
        users: set[Operation] = set()
        for user in self.graph.users(value):
            users.add(user)
            if len(users) > _MAX_COPIES:
                return False
        return True

    def _work(self, op: Operation) -> int:
        if (nest := self.graph.nest(op)) is not None:
            points = prod(extent for extent in nest.extents if isinstance(extent, int))
            return points // _PRODUCT_SPEED if multiplied(nest) else points
        # A contraction of a and b into c takes sqrt(a * b * c) steps.
        sizes = sorted(map(_size, (*op.operands, *op.results)))
        return max(sizes[-1], int(prod(sizes[-3:]) ** 0.5) if op.regions else 0)


def _cannot_fail(op: Operation) -> bool:
    return is_pure(op) and not can_fail(op)


def _detached(
    steps: Sequence[Operation], sources: Sequence[SSAValue]
) -> Callable[[], list[np.ndarray]]:
    """A function that evaluates copies of the ops, and so outlives them."""
    block = Block(arg_types=[source.type for source in sources])
    copies = dict[SSAValue, SSAValue](zip(sources, block.args, strict=True))
    block.add_ops([step.clone(copies) for step in steps])
    weights = [
        constant_of(source) or Weight.of(evaluate_op(source.op, {})[0])
        for source in sources
        if isinstance(source, OpResult)
    ]

    def compute() -> list[np.ndarray]:
        values = dict[SSAValue, np.ndarray](
            zip(block.args, map(Weight.array, weights), strict=True)
        )
        results: list[np.ndarray] = []
        for step in block.ops:
            results = evaluate_op(step, values)
            values.update(zip(step.results, results, strict=True))
        return results

    return compute


def _lazy_constant(result: OpResult, compute: Callable[[], list[np.ndarray]]) -> Operation:
    index = result.index
    weight = Weight.lazy(shape_of(result), dtype_of(result.type), lambda: compute()[index])
    return make_constant(weight, tensor_type(result))


def _constant(result: OpResult, array: np.ndarray) -> Operation:
    if not is_tensor(result):
        return constant_op(constant_from(array, result.type))
    if array.size <= SMALL:  # A copy, so that a slice does not keep a large weight alive.
        array = np.broadcast_to(array.flat[0], array.shape) if is_uniform(array) else array.copy()
    return make_constant(Weight.of(array), tensor_type(result))
