"""Reads a compute op into formulas."""

from collections.abc import Sequence
from itertools import count
from math import inf, prod
from typing import Any

from xdsl.builder import Builder
from xdsl.dialects import tensor
from xdsl.dialects.builtin import AnyFloat, f32
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint

from layline.dialects import layout, nn
from layline.dialects.diagnostics import error_at
from layline.dialects.tensor_types import shape_of, tensor_type
from layline.dialects.weights import INLINE_ELEMENTS, constant_of
from layline.errors import LaylineError
from layline.transforms.compute.casts import converted
from layline.transforms.compute.decomposition import decompose
from layline.transforms.compute.expressions import (
    INDEX,
    Accumulator,
    Apply,
    Captured,
    Constant,
    Expr,
    Gather,
    Position,
    Read,
    apply,
    compare,
    position_of,
    reindex,
    rewrite,
)
from layline.transforms.compute.extents import Extent, extent_of_index, extents_of, mixed_list
from layline.transforms.compute.formulas import (
    Carried,
    Checked,
    Fold,
    Formula,
    Index,
    Length,
    Store,
    Table,
)
from layline.transforms.compute.indexing import (
    Affine,
    Division,
    Indices,
    loop_indices,
    tells_loops_apart,
    without_wrap,
)
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.scalar_regions import (
    Check,
    OpaqueOpError,
    read_block,
    read_op,
    scalar_expr,
)

_MAX_UNROLLED = 4096

COMPUTE_OPS = (
    GenericOp,
    nn.FusedOp,
    nn.RowOp,
    nn.ScanOp,
    nn.AttentionOp,
    layout.ConvertOp,
    tensor.InsertSliceOp,
    tensor.PadOp,
)


def formulas_of(op: Operation) -> list[Formula]:
    """What one of the `COMPUTE_OPS` stores into its results. Several formulas run in order.

    A result that is only partly stored already holds the op's `updated_operand`.
    """
    inliner = _Inliner(op)
    try:
        return inliner.formulas()
    except OpaqueOpError as error:
        raise error_at(error.op, f"cannot compile {error.op.name} inside {op.name}") from None
    except ValueError as error:
        raise error_at(op, f"cannot compile {op.name}: {error}") from None
    finally:
        inliner.scratch.drop_all_references()


def with_checks(value: Expr, checks: Sequence[Check]) -> Expr:
    for check in reversed(checks):
        value = Checked(check.condition, value, check.message, check.location)
    return value


class _Inliner:
    def __init__(self, op: Operation) -> None:
        self.op = op
        self.scratch = Block()  # Holds the decompositions of nn ops, leaving the IR as it is.
        self.extents: dict[int, tuple[Extent, ...]] = {}
        self.numbers = count()
        self.producers: dict[Operation, list[tuple[Nest, int]]] = {}
        self.elements: dict[tuple[Operation, tuple[Affine, ...]], list[Expr]] = {}

    def formulas(self) -> list[Formula]:
        op, results = self.op, self.op.results
        if isinstance(op, layout.ConvertOp):
            return [self.copy(op.source, op.result)]
        if isinstance(op, tensor.InsertSliceOp):
            return [self.insertion(op)]
        if isinstance(op, tensor.PadOp):
            return self.padding(op)
        if isinstance(op, nn.ScanOp):
            return [self.scan(op)]
        sources = op.yielded if isinstance(op, nn.FusedOp) else results
        by_nest: dict[int, tuple[Nest, list[tuple[int, SSAValue]]]] = {}
        for source, result in zip(sources, results, strict=True):
            assert isinstance(source, OpResult)
            nest, output = self.producer(source)
            by_nest.setdefault(id(nest), (nest, []))[1].append((output, result))
        return [
            formula for nest, outputs in by_nest.values() for formula in self.root(nest, outputs)
        ]

    def new_loops(self, extents: Sequence[Extent]) -> tuple[int, ...]:
        loops = tuple(next(self.numbers) for _ in extents)
        self.extents.update((loop, (extent,)) for loop, extent in zip(loops, extents, strict=True))
        return loops

    def formula(
        self, loops: Sequence[int], stores: Sequence[Store], ordered: Sequence[int] = ()
    ) -> Formula:
        formula = Formula(tuple(loops), dict(self.extents), tuple(stores), frozenset(ordered))
        sizes = [formula.static_extent(loop) for loop in formula.table_loops]
        if sizes and (ordered or prod(size or inf for size in sizes) > _MAX_UNROLLED):
            raise ValueError("a constant inside it is indexed by loops that cannot be unrolled")
        return formula

    def copy(self, source: SSAValue, result: SSAValue) -> Formula:
        loops = self.new_loops(extents_of(source))
        indices = loop_indices(loops)
        return self.formula(loops, [Store(result, indices, self.element(source, indices))])

    def root(self, nest: Nest, outputs: list[tuple[int, SSAValue]]) -> list[Formula]:
        parallel = [loop for loop in range(len(nest.extents)) if loop not in nest.reductions]
        loops = self.new_loops([nest.extents[loop] for loop in parallel])
        point = dict(zip(parallel, loop_indices(loops), strict=True))
        if all(writes_once(nest, output) for output in range(len(nest.outputs))):
            values = self.evaluate(nest, point)
            stores = [
                Store(result, self.placed(nest.outputs[output].indices, point), values[output])
                for output, result in outputs
            ]
            partial = [(output, result) for output, result in outputs if not nest.covers(output)]
            inside = [pair for pair in partial if self.is_inside(nest.outputs[pair[0]].init)]
            return [*self.initial_copies(nest, inside), self.formula(loops, stores)]
        # Points overwrite each other's elements, so they read and write the results in turn.
        if len(outputs) < len(nest.outputs):
            raise ValueError("a result that is updated more than once must be yielded")
        extra = self.new_loops([nest.extents[loop] for loop in sorted(nest.reductions)])
        point |= zip(sorted(nest.reductions), loop_indices(extra), strict=True)
        order = [point[loop].terms[0][0] for loop in range(len(nest.extents))]
        places = {o: Read(r, self.placed(nest.outputs[o].indices, point)) for o, r in outputs}
        values = self.body(nest, point, [places[output] for output in range(len(outputs))])
        stores = [Store(result, places[o].indices, values[o]) for o, result in outputs]
        ordered = [loop for loop in order if isinstance(loop, int)]
        return [*self.initial_copies(nest, outputs), self.formula(ordered, stores, ordered)]

    def initial_copies(self, nest: Nest, outputs: list[tuple[int, SSAValue]]) -> list[Formula]:
        inits = [(nest.outputs[output].init, result) for output, result in outputs]
        return [self.copy(*pair) for pair in inits if not isinstance(pair[0].owner, tensor.EmptyOp)]

    def insertion(self, op: tensor.InsertSliceOp) -> Formula:
        loops = self.new_loops(extents_of(op.source))
        remaining = list(zip(loops, shape_of(op.source), strict=True))
        sizes = mixed_list(op.static_sizes, op.sizes)
        offsets = mixed_list(op.static_offsets, op.offsets)
        strides = mixed_list(op.static_strides, op.strides)
        indices: list[Index] = []
        for size, offset, stride in zip(sizes, offsets, strides, strict=True):
            dropped = size == 1 and (not remaining or remaining[0][1] != 1)
            step = Affine() if dropped else Affine.of_loop(remaining.pop(0)[0])
            start = Constant(offset, INDEX) if isinstance(offset, int) else self.scalar(offset)
            if isinstance(stride, int):
                distance: Expr = Position(step * stride)
            else:
                distance = apply("arith.muli", Position(step), self.scalar(stride))
            indices.append(apply("arith.addi", distance, start))
        value = self.element(op.source, loop_indices(loops))
        return self.formula(loops, [Store(op.result, tuple(indices), value)])

    def padding(self, op: tensor.PadOp) -> list[Formula]:
        if op.low or op.high:
            raise ValueError("its amounts are dynamic; run layline-simplify first")
        everywhere = self.new_loops(extents_of(op.result))
        indices = loop_indices(everywhere)
        (fill,), checks = read_block(op.region.block, [Position(index) for index in indices])
        (fill,) = self.resolved([with_checks(fill, checks)], [])
        interior = self.copy(op.source, op.result)
        (store,) = interior.stores
        lows = op.static_low.get_values()
        shifted = tuple(
            Affine.of_loop(n) + int(low) for n, low in zip(interior.loops, lows, strict=True)
        )
        return [
            self.formula(everywhere, [Store(op.result, indices, fill)]),
            self.formula(interior.loops, [store._replace(indices=shifted)]),
        ]

    def scan(self, op: nn.ScanOp) -> Formula:
        loops, axis = self.new_loops(extents_of(op.input)), op.axis.value.data
        indices = loop_indices(loops)
        before: list[Expr] = [Position(index) for index in indices]
        before[axis] = apply("arith.maxsi", Position(indices[axis] + -1), Constant(0, INDEX))
        first = compare("arith.cmpi", "eq", Position(indices[axis]), Constant(0, INDEX))
        x = self.element(op.input, indices)
        total = apply("arith.select", first, x, Gather(op.result, tuple(before)))
        (combined,), checks = read_block(op.body.block, [total, x])
        checks = [c._replace(condition=apply("arith.ori", first, c.condition)) for c in checks]
        value = apply("arith.select", first, x, with_checks(combined, checks))
        return self.formula(loops, [Store(op.result, indices, value)], [loops[axis]])

    def is_inside(self, value: SSAValue) -> bool:
        return isinstance(value, OpResult) and (
            value.op.parent is self.scratch
            or (value.op is not self.op and self.op.is_ancestor(value.op))
        )

    def producer(self, value: OpResult) -> tuple[Nest, int]:
        op = value.op
        if op not in self.producers:
            if isinstance(op, GenericOp):
                nest = Nest.read(op)
                self.producers[op] = [(nest, output) for output in range(len(op.results))]
            else:
                result = decompose(op, Builder(InsertPoint.at_end(self.scratch)))
                if not isinstance(result, OpResult):
                    raise OpaqueOpError(op)
                self.producers[op] = [self.producer(result)]
        return self.producers[op][value.index]

    def element(self, source: SSAValue, indices: Indices) -> Expr:
        if isinstance(source.owner, tensor.EmptyOp):
            return Constant(0, tensor_type(source).element_type)
        if not isinstance(source, OpResult) or not self.is_inside(source):
            return Read(source, indices)
        if (weight := constant_of(source)) is not None and weight.size <= INLINE_ELEMENTS:
            entries = _nested_tuples(weight.array().tolist())
            return Table(
                entries, tuple(map(position_of, indices)), tensor_type(source).element_type
            )
        nest, output = self.producer(source)
        if not nest.covers(output):
            raise _unfusable(source.op)
        point = nest.at(indices, output)
        key = (source.op, tuple(point.values()))
        if key not in self.elements:
            self.elements[key] = self.evaluate(nest, point)
        return self.elements[key][output]

    def evaluate(self, nest: Nest, point: dict[int, Affine]) -> list[Expr]:
        """The nest's outputs at one point of its parallel loops."""
        reduced = sorted(nest.reductions)
        inits = [
            self.element(output.init, self.placed(output.indices, point))
            if reduced or nest.reads_init(position)
            else output.value
            for position, output in enumerate(nest.outputs)
        ]
        if not reduced:
            return self.body(nest, point, inits)
        loops = self.new_loops([nest.extents[loop] for loop in reduced])
        carried = [Carried(loops, position, init.type) for position, init in enumerate(inits)]
        updates = self.body(
            nest, point | dict(zip(reduced, loop_indices(loops), strict=True)), carried
        )
        return [_widened(Fold(loops, tuple(inits), tuple(updates), n)) for n in range(len(inits))]

    def body(self, nest: Nest, point: dict[int, Affine], current: Sequence[Expr]) -> list[Expr]:
        values = [with_checks(output.value, nest.checks) for output in nest.outputs]
        return self.resolved(reindex(values, point), current)

    def resolved(self, values: Sequence[Expr], current: Sequence[Expr]) -> list[Expr]:
        def resolve(expr: Expr) -> Expr | None:
            match expr:
                case Accumulator(output):
                    return current[output]
                case Read(source, indices):
                    return self.element(source, tuple(map(self.in_range, indices)))
                case Captured(value):
                    return self.scalar(value)
                case Gather(source) if isinstance(source.owner, tensor.EmptyOp):
                    return Constant(0, expr.type)
                case Gather(OpResult(op=producer) as source) if self.is_inside(source):
                    raise _unfusable(producer)
            return None

        return list(rewrite(values, resolve))

    def scalar(self, value: SSAValue) -> Expr:
        known = scalar_expr(value)
        if (
            isinstance(known, Constant)
            or not isinstance(value, OpResult)
            or not self.is_inside(value)
        ):
            return known
        if isinstance(value.op, tensor.DimOp):
            return Length(extent_of_index(value))
        if not value.op.name.startswith(("arith.", "math.")):
            raise OpaqueOpError(value.op)
        return read_op(value.op, tuple(map(self.scalar, value.op.operands)))[value.index]

    def placed(self, indices: Indices, point: dict[int, Affine]) -> Indices:
        return tuple(self.in_range(index.substitute(point)) for index in indices)

    def in_range(self, index: Affine) -> Affine:
        return without_wrap(index, lambda loop: self.extents[loop][0])


def _nested_tuples(entries: Any) -> Any:
    return tuple(map(_nested_tuples, entries)) if isinstance(entries, list) else entries


def writes_once(nest: Nest, output: int) -> bool:
    """Whether each point of the parallel loops has an element of the output to itself."""
    seen: set[int] = set()
    for index in nest.outputs[output].indices:
        match index.terms:
            case ((Division(Affine(loop=int(loop)), divisor, True), 1),) if (
                nest.extents[loop] == divisor
            ):
                seen.add(loop)
            case _ if tells_loops_apart(index, nest.extents):
                seen |= index.loops
            case _:
                return False
    every = {loop for loop, extent in enumerate(nest.extents) if extent != 1}
    return seen.isdisjoint(nest.reductions) and every - nest.reductions <= seen


def _widened(fold: Fold) -> Expr:
    """Sums of bf16 and f16 run in f32, and are rounded once."""
    combiner = fold.combiner()
    narrow = isinstance(fold.type, AnyFloat) and fold.type.bitwidth < 32
    if not narrow or combiner is None or combiner[0] != "arith.addf":
        return fold
    match combiner[1]:
        case Apply("arith.mulf", (left, right)):
            term: Expr = apply("arith.mulf", converted(left, f32), converted(right, f32))
        case other:
            term = converted(other, f32)
    update = apply("arith.addf", Carried(fold.loops, 0, f32), term)
    return converted(Fold(fold.loops, (converted(fold.inits[0], f32),), (update,)), fold.type)


def _unfusable(op: Operation) -> LaylineError:
    return error_at(op, f"this {op.name} must be stored, so it cannot be inside nn.fused")
