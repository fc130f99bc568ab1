"""A function's body as a graph of nests: who makes a tensor, who uses it, and how to replace it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from xdsl.builder import Builder
from xdsl.dialects import tensor
from xdsl.dialects.builtin import LocationAttr, MemRefType, NoneAttr
from xdsl.dialects.func import FuncOp
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint

from layline.dialects.tensor_types import shape_of, tensor_type
from layline.dialects.weights import constant_of
from layline.transforms.compute.expressions import (
    Accumulator,
    Apply,
    Captured,
    Constant,
    Expr,
    Read,
    loops_used,
    reindex,
    walk,
)
from layline.transforms.compute.extents import Extent, empty, extents_of, groups_of
from layline.transforms.compute.indexing import Affine, Division, Indices, indices_of, loop_indices
from layline.transforms.compute.kernels import outside_values
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.scalar_regions import Check

PURE_DIALECTS = ("arith.", "math.", "tensor.", "linalg.", "nn.", "ragged.")
WIDENINGS = ("arith.extf", "arith.extsi", "arith.extui", "arith.sitofp", "arith.uitofp")
FLOAT_CASTS = ("arith.extf", "arith.truncf")


def is_pure(op: Operation) -> bool:
    """Whether `op` only computes its results: it asserts nothing, and we know every op in it."""
    return (
        bool(op.results)
        and all(inner.name.startswith(PURE_DIALECTS) for inner in op.walk())
        and not any(isinstance(operand.type, MemRefType) for operand in op.operands)
    )


def is_view(nest: Nest) -> bool:
    """A fill, broadcast or copy: it computes nothing."""
    return (
        nest.is_elementwise
        and not nest.checks
        and isinstance(nest.outputs[0].value, Read | Constant | Captured)
    )


def only_widens(nest: Nest) -> bool:
    """An elementwise cast to a wider type, which a contraction can do as it loads."""
    value = nest.outputs[0].value
    while isinstance(value, Apply) and value.name in WIDENINGS:
        value = value.operands[0]
    cast = value is not nest.outputs[0].value
    return cast and isinstance(value, Read) and nest.is_elementwise and not nest.checks


def spans(extent: Extent, size: int) -> bool:
    """Whether a loop that indexes a dimension reaches its end. Only static ones can stop short."""
    return extent == size or size < 0 or not isinstance(extent, int)


def can_be_sliced(nest: Nest) -> bool:
    """Part of a static loop over a dynamic dimension could not be told from the whole."""
    return not any(
        size < 0 and index.loop is not None and isinstance(nest.extents[index.loop], int)
        for read in nest.reads()
        for index, size in zip(read.indices, shape_of(read.tensor), strict=True)
    )


def whole_loops(read: Read, extents: Sequence[Extent]) -> frozenset[int] | None:
    """The loops that index `read`, if each runs over one whole dimension and none is left out."""
    loops: set[int] = set()
    for index, size in zip(read.indices, shape_of(read.tensor), strict=True):
        if size == 1:
            continue
        loop = index.loop
        if loop is None or loop in loops or not spans(extents[loop], size):
            return None
        loops.add(loop)
    return frozenset(loops)


def long_loops(extents: Sequence[Extent]) -> frozenset[int]:
    return frozenset(loop for loop, extent in enumerate(extents) if extent != 1)


def is_permutation(read: Read, extents: Sequence[Extent]) -> bool:
    """Whether the loops read every element exactly once."""
    return whole_loops(read, extents) == long_loops(extents)


def never_empty(extents: Sequence[Extent], loops: Collection[int]) -> bool:
    return all(isinstance(size := extents[loop], int) and size > 0 for loop in loops)


def accumulated(nest: Nest, combiner: str, output: int = 0) -> Expr | None:
    """`term`, if the output is updated by `combiner(output, term)` over the reduction loops."""
    value = nest.outputs[output].value
    if not (nest.reductions and isinstance(value, Apply) and nest.covers(output)):
        return None
    total, operands = Accumulator(output, value.type), value.operands
    if value.name == combiner and total in operands:
        term = operands[1] if operands[0] is total else operands[0]
    elif (value.name, combiner) == ("math.fma", "arith.addf") and operands[2] is total:
        term = Apply("arith.mulf", operands[:2], value.type)
    else:
        return None
    return None if any(isinstance(expr, Accumulator) for expr in walk(term)) else term


def multiplied(nest: Nest) -> tuple[Expr, Expr] | None:
    """The two factors, if the nest sums their product."""
    if len(nest.outputs) != 1:
        return None
    term = accumulated(nest, "arith.addf") or accumulated(nest, "arith.addi")
    while isinstance(term, Apply) and term.name in (*FLOAT_CASTS, "arith.extsi", "arith.extui"):
        term = term.operands[0]
    match term:
        case Apply("arith.mulf" | "arith.muli", (left, right)):
            return left, right
    return None


def inlined(nest: Nest, indices: Indices) -> tuple[Expr, tuple[Check, ...]]:
    """An elementwise nest's result at `indices`, and the checks made in computing it."""
    loops = nest.at(indices)
    if any(index.loop != loop for loop, index in loops.items()):
        nest = nest.with_roots(reindex(nest.roots, loops))
    return nest.outputs[0].value, nest.checks


def without_unit_dimensions(read: Read) -> Read:
    """The same element before an `expand_shape` that only adds dimensions of size 1."""
    op, shape = read.tensor.owner, shape_of(read.tensor)
    if not isinstance(op, tensor.ExpandShapeOp):
        return read
    groups = [[axis for axis in group if shape[axis] != 1] for group in groups_of(op)]
    if any(len(group) > 1 for group in groups):
        return read
    return Read(op.src, tuple(read.indices[group[0]] if group else Affine() for group in groups))


def substituted(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """Replaces subexpressions. Where one lies inside another, the outer one wins."""
    new: dict[Expr, Expr] = {}
    for old in walk(*roots):
        children = tuple(new[child] for child in old.children)
        new[old] = replacements.get(old) or old.with_children(children)
    return [new[root] for root in roots]


def without_wraps(tensor: SSAValue, indices: Indices, extents: Sequence[Extent]) -> Indices:
    """Undoes the `d mod extent` by which a generic indexes the start of a longer dimension."""

    def plain(index: Affine, size: int) -> Affine:
        match index.terms:
            case ((Division(dividend, divisor, True), 1),) if dividend.loop is not None:
                extent = extents[dividend.loop]
                if isinstance(extent, int) and extent <= divisor and size >= 0:
                    return dividend + index.constant
        return index

    return tuple(map(plain, indices, shape_of(tensor)))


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
        if isinstance(old, OpResult) and self.is_dead(old.op):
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
            doomed += [v.op for v in sources if isinstance(v, OpResult) and self.is_dead(v.op)]

    def is_dead(self, op: Operation) -> bool:
        return all(result.first_use is None for result in op.results) and is_pure(op)

    def _forget(self, op: Operation) -> None:
        self._nests.pop(op, None)
        self._elementwise.pop(op, None)

    def _detach_inits(self, op: GenericOp) -> None:
        """An op that overwrites all of its init gets an empty one, so that uses mean reads."""
        if all(isinstance(init.owner, tensor.EmptyOp) for init in op.outputs):
            return
        if any(kind.data.value != "parallel" for kind in op.iterator_types):
            return
        nest = self.nest(op)
        if nest is None or len(nest.outputs) != 1 or not nest.covers():
            return
        init, indices, value = nest.outputs[0]
        nest = nest.rewrite(lambda e: Read(init, indices) if isinstance(e, Accumulator) else None)
        fresh = empty(Builder(InsertPoint.before(op)), extents_of(init), value.type)
        self.rebuild(op, replace(nest, outputs=(nest.outputs[0]._replace(init=fresh),)))
