"""Rewrites a function on the finest split of its dimensions, reading through views.

One backward sweep finds what is needed. One forward sweep ties loops to the dimensions that they
index, and splits both sides of each reshape until they agree. A second rebuilds each op on the
factors. Splitting never reorders elements, so where two ops disagree, a reshape mends it.
"""

from collections.abc import Sequence, Set
from dataclasses import replace

from xdsl.dialects import arith, tensor
from xdsl.dialects.builtin import DenseArrayBase, IndexType, IntegerType, i64
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Block, Operation, OpResult, SSAValue

from layline.dialects import nn
from layline.dialects.tensor_types import is_tensor, tensor_type
from layline.dialects.weights import constant_of
from layline.transforms.absorb_views.composition import Views, is_uniform
from layline.transforms.absorb_views.dimensions import Dimension, unify
from layline.transforms.absorb_views.loops import Access, Loops, keep_outputs
from layline.transforms.compute.effects import is_pure
from layline.transforms.compute.expressions import Accumulator, Expr, Gather, Position, Read, walk
from layline.transforms.compute.extents import remembering_extents
from layline.transforms.compute.indexing import loop_indices
from layline.transforms.compute.nests import Nest, Output
from layline.transforms.simplify_shapes import slices
from layline.transforms.simplify_shapes.bodies import simplify_body
from layline.transforms.simplify_shapes.emitter import Emitter
from layline.transforms.simplify_shapes.inference import Shapes
from layline.transforms.simplify_shapes.polynomials import Shape, Size
from layline.transforms.simplify_shapes.reshaping import Reshaper, has_encodings, is_reshape
from layline.transforms.simplify_shapes.slices import Slice

_AxisOp = tensor.PadOp | tensor.InsertSliceOp | nn.ScanOp | nn.RowOp
"""Ops that work along some dimensions and pass the others through."""


def refine(block: Block, shapes: Shapes, emitter: Emitter, chosen: Set[Operation]) -> None:
    """Rewrites the chosen ops, and leaves the others as they are."""
    plan = _Plan(block, shapes, {op for op in chosen if not has_encodings(op)})
    rebuilder = _Rebuilder(plan, shapes, emitter)
    for op in plan.ops:
        rebuilder.visit(op)
    rebuilder.erase_replaced()


def gathers_and_indices(block: Block) -> set[Operation]:
    """The generics that gather, and the ops that lead up to their integer operands."""
    found: set[Operation] = set()
    for op in reversed(list(block.ops)):
        gathers = isinstance(op, GenericOp) and any(
            isinstance(inner, tensor.ExtractOp) for inner in op.body.block.ops
        )
        if gathers or op in found:
            found.add(op)
            found.update(
                value.op
                for value in op.operands
                if isinstance(value, OpResult)
                and is_tensor(value)
                and isinstance(tensor_type(value).element_type, IntegerType | IndexType)
            )
    return found


def _ignores_init(nest: Nest, output: int) -> bool:
    return not nest.reductions and nest.covers(output) and not nest.reads_init(output)


def _passed_axes(op: Operation, shapes: Shapes) -> list[bool] | None:
    """For each dimension, whether the op lets it be split. None for other kinds of op."""
    if isinstance(op, tensor.PadOp) and slices.is_simple_pad(op):
        return [amounts == (0, 0) for amounts in zip(*slices.pad_amounts(op), strict=True)]
    if isinstance(op, tensor.InsertSliceOp):
        return [
            (offset, stride) == (0, 1) and shapes.size(size) == whole
            for offset, size, stride, whole in zip(*Slice.of(op), shapes.of(op.dest), strict=True)
        ]
    if isinstance(op, nn.ScanOp):
        return [axis != op.axis.value.data for axis in range(len(shapes.of(op.input)))]
    if isinstance(op, nn.RowOp):
        # Attention is recognised only if its softmax splits the keys as its products do.
        splits_rows = isinstance(op, nn.SoftmaxOp)
        sizes = enumerate(shapes.of(op.input))
        return [axis not in op.row_axes or (splits_rows and size != 1) for axis, size in sizes]
    return None


class _Plan:
    """Which ops are needed, and the factors of their loops or dimensions."""

    def __init__(self, block: Block, shapes: Shapes, chosen: Set[Operation]) -> None:
        self._shapes = shapes
        self.chosen = chosen
        self.ops = list(block.ops)
        self.dead: set[Operation] = set()
        self.loops: dict[Operation, Loops] = {}
        self.results: dict[Operation, list[SSAValue]] = {}
        """The results that each generic keeps."""
        self.dimensions: dict[Operation, list[Dimension]] = {}
        self._of_tensor: dict[SSAValue, list[Dimension]] = {}
        self._shapeless: set[SSAValue] = set()
        """Tensors that are as cheap in any shape, so that their users need not agree on one."""
        self._find_needed()
        for op in self.ops:
            if op in chosen and op not in self.dead:
                self._tie(op)

    @remembering_extents()
    def _find_needed(self) -> None:
        needed: set[SSAValue] = set()
        for op in reversed(self.ops):
            wanted = [result in needed for result in op.results]
            # Other ops stay for now: the emitter may yet compute sizes from their results.
            is_rebuilt = isinstance(op, GenericOp | _AxisOp) or is_reshape(op)
            if is_rebuilt and not any(wanted) and is_pure(op):
                self.dead.add(op)
                continue
            nest = Nest.of(op) if op in self.chosen else None
            sizes = self._shapes.loop_sizes(op) if nest and isinstance(op, GenericOp) else None
            if nest is None or sizes is None:
                needed.update(value for inner in op.walk() for value in inner.operands)
                continue
            nest, kept = keep_outputs(nest, wanted)
            self.results[op] = [op.results[number] for number in kept]
            self.loops[op] = loops = Loops(nest, sizes, self._shapes)
            needed.update(access.tensor for access in loops.inputs())
            needed.update(output.init for output in nest.outputs)

    def _dimensions_of(self, value: SSAValue) -> list[Dimension]:
        """Tensors that are never rebuilt, such as arguments, are split anew for each use."""
        return self._of_tensor.get(value) or list(map(Dimension, self._shapes.of(value)))

    def _tie(self, op: Operation) -> None:
        if op in self.loops:
            self._tie_loops(op, self.loops[op])
        elif isinstance(op, tensor.EmptyOp | arith.ConstantOp):
            self._shapeless.update(op.results)
        elif is_reshape(op):
            source, result = op.operands[0], op.results[0]
            if source in self._shapeless:
                self._shapeless.add(result)
            else:
                self._of_tensor[result] = list(map(Dimension, self._shapes.of(result)))
                unify(self._dimensions_of(source), self._of_tensor[result])
        elif (passed := _passed_axes(op, self._shapes)) is not None:
            own = self.dimensions[op] = list(map(Dimension, self._shapes.of(op.results[0])))
            along = tuple(axis if is_passed else None for axis, is_passed in enumerate(passed))
            for operand in filter(is_tensor, op.operands):
                self._tie_access(Access(operand, along), own)
            self._define(op.results[0], along, own)

    def _tie_loops(self, op: Operation, loops: Loops) -> None:
        own = self.dimensions[op] = list(map(Dimension, loops.sizes))
        tied = [None if loop in loops.whole else dim for loop, dim in enumerate(own)]
        nest = loops.nest
        for access in loops.inputs():
            self._tie_access(access, tied)
        for number, (output, result) in enumerate(zip(nest.outputs, self.results[op], strict=True)):
            access = loops.access(output.init, output.indices)
            if output.init in self._of_tensor and not _ignores_init(nest, number):
                self._tie_access(access, tied)
            if is_uniform(output.value) and not nest.checks and nest.is_elementwise:
                self._shapeless.add(result)
            else:
                self._define(result, access.loops, tied)

    def _tie_access(self, access: Access, own: Sequence[Dimension | None]) -> None:
        for dimension, loop in zip(
            self._of_tensor.get(access.tensor, ()), access.loops, strict=False
        ):
            if loop is not None and (other := own[loop]) is not None:
                unify([dimension], [other])

    def _define(
        self, result: SSAValue, along: Sequence[int | None], own: Sequence[Dimension | None]
    ) -> None:
        self._of_tensor[result] = [
            (loop is not None and own[loop]) or Dimension(size)
            for loop, size in zip(along, self._shapes.of(result), strict=True)
        ]


class _Rebuilder(Reshaper):
    def __init__(self, plan: _Plan, shapes: Shapes, emitter: Emitter) -> None:
        super().__init__(shapes, emitter)
        self._plan = plan
        self._composed = Views(shapes)

    def visit(self, op: Operation) -> None:
        if op in self._plan.dead:
            self.replaced.append(op)
        elif op in self._plan.loops:
            self._generic(op, self._plan.loops[op])
        elif is_reshape(op) and op in self._plan.chosen:
            self.replace(op, op.operands[0])
        elif op in self._plan.dimensions and isinstance(op, _AxisOp):
            self._along_axes(op)
        else:
            self.restore_operands(op)

    def reshape(self, value: SSAValue, shape: Shape, user: Operation) -> SSAValue:
        element = self._composed.element(value)
        if element is not None and is_uniform(element) and constant_of(value) is None:
            return self._materialize(value, element, shape, user)
        return super().reshape(value, shape, user)

    def _materialize(
        self, like: SSAValue, element: Expr, shape: Shape, user: Operation
    ) -> SSAValue:
        output = Output(self.empty(like, shape, user), loop_indices(range(len(shape))), element)
        (value,) = self.build(Nest((), frozenset(), (output,), (), user.location), shape, user)
        self._composed.record(value, element)
        return value

    def _generic(self, op: Operation, loops: Loops) -> None:
        factors = [dimension.factors() for dimension in self._plan.dimensions[op]]
        nest, sizes = loops.split(
            factors, lambda value, shape: self.view(value, shape, op), self.emitter
        )
        nest = self._with_fresh_inits(replace(nest, extents=self.extents(sizes)), sizes, op)
        nest = self._composed.compose(nest, sizes)
        if any(isinstance(expr, Gather | Position) for expr in walk(*nest.roots)):
            nest = simplify_body(nest, sizes, self.shapes)
        element = Views.element_of(nest)
        view = Views.as_transposition(element, len(sizes))
        if view and list(view.axes) == sorted(view.axes):
            results = [view.source]
        else:
            results = self.build(nest, sizes, op)
            if element is not None:
                self._composed.record(results[0], element)
        for old, new in zip(self._plan.results[op], results, strict=True):
            new.name_hint = new.name_hint or old.name_hint
            self.alias(old, new)
        self.replaced.append(op)

    def _with_fresh_inits(self, nest: Nest, sizes: Shape, op: Operation) -> Nest:
        """Makes each wholly overwritten init a `tensor.empty`, and an input if it is read."""
        outputs = [
            output._replace(
                indices=self._composed.tidied(output.init, output.indices, sizes) or output.indices
            )
            for output in nest.outputs
        ]
        nest = replace(nest, outputs=tuple(outputs))
        if nest.reductions:
            return nest
        reads: dict[Expr, Expr] = {}
        for number, output in enumerate(outputs):
            if not isinstance(output.init.owner, tensor.EmptyOp) and nest.covers(number):
                accumulator = Accumulator(number, tensor_type(output.init).element_type)
                reads[accumulator] = Read(output.init, output.indices)
                fresh = self.empty(output.init, self.shapes.of(output.init), op)
                outputs[number] = output._replace(init=fresh)
        return replace(nest, outputs=tuple(outputs)).rewrite(reads.get) if reads else nest

    def _along_axes(self, op: _AxisOp) -> None:
        passed = _passed_axes(op, self.shapes) or []
        factors = [dimension.factors() for dimension in self._plan.dimensions[op]]

        def spread(kept: Sequence[Size], fill: int | None = None) -> Shape:
            """`kept` on the op's own axes. Each factor of the others gets `fill`, or its size."""
            return tuple(
                entry
                for axis, parts in enumerate(factors)
                for entry in (
                    [size if fill is None else fill for size in parts]
                    if passed[axis]
                    else [kept[axis]]
                )
            )

        def operand(value: SSAValue) -> SSAValue:
            return self.view(value, spread(self.shapes.of(value)), op)

        source, shape = operand(op.operands[0]), spread(self.shapes.of(op.result))
        if isinstance(op, tensor.PadOp):
            low, high = (spread(self.sizes(side), 0) for side in slices.pad_amounts(op))
            self.replace(op, self._pad(op, source, low, high, shape))
            return
        if isinstance(op, nn.ScanOp):
            for inner in op.body.block.ops:
                self.restore_operands(inner, op)
            axis = sum(map(len, factors[: op.axis.value.data]))
            new = nn.ScanOp(source, axis, op.body.clone())
        elif isinstance(op, nn.RowOp):
            ranks = [len(parts) if passed[axis] else 1 for axis, parts in enumerate(factors)]
            axes = [sum(ranks[:axis]) + n for axis in op.row_axes for n in range(ranks[axis])]
            properties = op.properties | {"axes": DenseArrayBase.from_list(i64, axes)}
            new = op.create(operands=[source], result_types=[source.type], properties=properties)
        else:
            offsets, sizes, strides = map(self.sizes, Slice.of(op))
            where = map(self.extents, (spread(offsets, 0), spread(sizes), spread(strides, 1)))
            new = slices.insert_slice(source, operand(op.dest), Slice(*where))
        self.replace(op, self.define(new, shape, op))

    def _pad(
        self, op: tensor.PadOp, source: SSAValue, low: Shape, high: Shape, shape: Shape
    ) -> SSAValue:
        """Pads what a transposed source views, so that the readers absorb the transposition."""
        view = self._composed.transposition(source)
        if view is None:
            return self.padded(op, source, low, high)
        low, high = (tuple(side[axis] for axis in view.axes) for side in (low, high))
        element = Read(self.padded(op, view.source, low, high), loop_indices(view.axes))
        return self._materialize(source, element, shape, op)
