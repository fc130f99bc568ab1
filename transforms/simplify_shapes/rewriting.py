"""Rewrites a function in terms of the sizes that inference found."""

from xdsl.dialects import arith, cf, tensor
from xdsl.dialects.linalg.ops import GenericOp, IndexOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from layline.dialects.diagnostics import error_at
from layline.dialects.shapes import compatible
from layline.dialects.tensor_types import is_tensor, shape_of, tensor_type
from layline.dialects.weights import constant_of
from layline.transforms.compute.expressions import INDEX, Constant
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.scalar_regions import constant_op
from layline.transforms.simplify_shapes import slices
from layline.transforms.simplify_shapes.bodies import simplify_body
from layline.transforms.simplify_shapes.emitter import Emitter
from layline.transforms.simplify_shapes.inference import Shapes
from layline.transforms.simplify_shapes.reshaping import (
    Reshaper,
    has_encodings,
    insert_before,
    is_reshape,
    type_with_shape,
)
from layline.transforms.simplify_shapes.scalars import as_size, as_truth, is_size_type
from layline.transforms.simplify_shapes.slices import Mixed, Slice

_ON_SCALARS = ("arith.", "math.", "linalg.yield")


def simplify_shapes(block: Block) -> tuple[Shapes, Emitter]:
    """Simplifies a function's body, leaving dead ops in it.

    The results stay valid for further rewriting, until those ops are removed.
    """
    for op in list(block.ops):
        if isinstance(op, tensor.ReshapeOp):
            _list_target_sizes(op)
        elif isinstance(op, tensor.CastOp) and not is_tensor(op.source):
            _skip_unranked_cast(op)
    shapes = Shapes(block)
    ops = list(block.ops)
    emitter = Emitter(shapes, block)
    for truth, message, op in shapes.requirements.listed:
        emitter.check(truth, message, op.location)
    rewriter = _Rewriter(shapes, emitter)
    for op in ops:
        rewriter.visit(op)
    rewriter.erase_replaced()
    return shapes, emitter


def _skip_unranked_cast(op: tensor.CastOp) -> None:
    earlier = op.source.owner
    if not isinstance(earlier, tensor.CastOp) or not is_tensor(earlier.source):
        return
    if is_tensor(op.dest) and not compatible(shape_of(earlier.source), shape_of(op.dest)):
        raise error_at(op, f"cannot cast what was a {earlier.source.type} to a {op.dest.type}")
    op.operands[0] = earlier.source


def _list_target_sizes(op: tensor.ReshapeOp) -> None:
    """Gives a reshape its sizes as a `tensor.from_elements` of 64-bit values."""
    source, rank = op.shape.owner, len(shape_of(op.result))
    element = tensor_type(op.shape).element_type
    if isinstance(source, tensor.FromElementsOp) and is_size_type(element):
        return

    def index(number: int) -> SSAValue:
        return insert_before(constant_op(Constant(number, INDEX)), op).result

    if (weight := constant_of(op.shape)) is not None:
        sizes = [index(int(size)) for size in weight.array()]
    elif isinstance(source, tensor.FromElementsOp):
        sizes = list(source.elements)
    else:
        extracts = [tensor.ExtractOp(op.shape, index(axis), element) for axis in range(rank)]
        sizes = [insert_before(extract, op).result for extract in extracts]
    sizes = [
        size if size.type == INDEX else insert_before(arith.IndexCastOp(size, INDEX), op).result
        for size in sizes
    ]
    if sizes:
        op.operands[1] = insert_before(tensor.FromElementsOp(*sizes), op).result


class _Rewriter(Reshaper):
    def __init__(self, shapes: Shapes, emitter: Emitter) -> None:
        super().__init__(shapes, emitter)
        self._asserted: set[SSAValue] = set()

    def visit(self, op: Operation) -> None:
        if isinstance(op, cf.AssertOp):
            if op in self.shapes.understood or op.arg in self._asserted:
                self.replaced.append(op)
            self._asserted.add(op.arg)
        elif isinstance(op, GenericOp) and op.results:
            self._generic(op)
        elif len(op.results) == 1 and not is_tensor(op.results[0]):
            self._scalar(op)
        elif isinstance(op, tensor.CastOp | tensor.ReshapeOp) and is_reshape(op):
            self.replace(op, self.view(op.operands[0], self.shapes.of(op.results[0]), op))
        elif not self._is_affected(op) or not self._rebuild(op):
            self.restore_operands(op)

    def _tensor(self, value: SSAValue, user: Operation) -> SSAValue:
        if self.origin(value) is value and not self.shapes.algebra.has_atoms:
            return value
        return self.view(value, self.shapes.of(value), user)

    def _scalar(self, op: Operation) -> None:
        (result,) = op.results
        meaning = self.shapes.meaning(result)
        if (truth := as_truth(meaning)) is not None:
            new = self.emitter.truth(truth)
        elif (size := as_size(meaning)) is not None and op in self.shapes.understood:
            new = self.emitter.value(size, result.type)
        elif (
            size is None
            and isinstance(op, arith.SelectOp)
            and isinstance(chosen := self.shapes.meaning(op.cond), bool)
        ):
            new = op.operands[1 if chosen else 2]
        elif isinstance(op, tensor.ExtractOp):
            op.operands[0] = self._tensor(op.tensor, op)
            return
        else:
            self.restore_operands(op)
            return
        new.name_hint = new.name_hint or result.name_hint
        result.replace_all_uses_with(new)
        self.replaced.append(op)

    def _is_affected(self, op: Operation) -> bool:
        """Whether the op has a dynamic size, or an operand that changed."""
        return any(
            self.origin(value) is not value
            or (min(shape_of(value), default=0) < 0 if is_tensor(value) else value.type == INDEX)
            for value in (*op.operands, *op.results)
        )

    def _folded(self, entries: Mixed) -> Mixed:
        return self.extents(self.sizes(entries))

    def _rebuild(self, op: Operation) -> bool:
        """Restates a tensor op with every size that turned out to be constant in its type."""
        if len(op.results) != 1 or has_encodings(op):
            return False
        (result,) = op.results
        shape = self.shapes.of(result)
        type = type_with_shape(result, shape)
        match op:
            case tensor.CollapseShapeOp() | tensor.ExpandShapeOp():
                self.replace(op, self.view(op.src, shape, op))
                return True
            case tensor.EmptyOp():
                new = tensor.EmptyOp(self.dynamic_sizes(shape), type)
            case tensor.SplatOp():
                new = tensor.SplatOp(op.input, self.dynamic_sizes(shape), type)
            case tensor.ExtractSliceOp():
                offsets, sizes, strides = map(self._folded, Slice.of(op))
                source = self._tensor(op.source, op)
                new = tensor.ExtractSliceOp(source, offsets, sizes, strides, type)
            case tensor.InsertSliceOp():
                source, dest = self._tensor(op.source, op), self._tensor(op.dest, op)
                new = slices.insert_slice(source, dest, Slice(*map(self._folded, Slice.of(op))))
            case tensor.InsertOp():
                new = tensor.InsertOp(op.scalar, self._tensor(op.dest, op), op.indices)
            case tensor.ConcatOp():
                new = tensor.ConcatOp([self._tensor(part, op) for part in op.inputs], op.dim, type)
            case tensor.PadOp():
                for inner in op.region.block.ops:
                    self.restore_operands(inner, op)
                low, high = map(self.sizes, slices.pad_amounts(op))
                self.replace(op, self.padded(op, self._tensor(op.source, op), low, high))
                return True
            case _:
                return False
        new.attributes.update(op.attributes)
        value = self.define(new, shape, op)
        value.name_hint = result.name_hint
        self.replace(op, value)
        return True

    def _generic(self, op: GenericOp) -> None:
        uses_indices = False
        for inner in [o for o in op.body.block.ops if not o.name.startswith(_ON_SCALARS)]:
            if (
                isinstance(inner, tensor.DimOp)
                and (size := self.shapes.dimension(inner)) is not None
            ):
                Rewriter.replace_op(inner, [], [self.emitter.value(size)])
                continue
            uses_indices |= isinstance(inner, tensor.ExtractOp | IndexOp | cf.AssertOp)
            if isinstance(inner, tensor.ExtractOp):
                inner.operands[0] = self._tensor(inner.tensor, op)
            else:
                self.restore_operands(inner, op)
        changed = False
        for position, operand in enumerate(op.operands):
            if is_tensor(operand) and (view := self._tensor(operand, op)) is not operand:
                op.operands[position], changed = view, True
        if changed and tuple(op.result_types) != tuple(init.type for init in op.outputs):
            op = self._retyped(op)
        if uses_indices:
            self._simplify_body(op)

    def _retyped(self, op: GenericOp) -> GenericOp:
        new = type(op).create(
            operands=op.operands,
            result_types=[init.type for init in op.outputs],
            properties=op.properties,
            attributes=op.attributes,
            regions=[op.detach_region(op.body)],
        )
        insert_before(new, op)
        for result, init in zip(new.results, new.outputs, strict=True):
            self.shapes.define(result, self.shapes.of(init))
        self.replace(op, *new.results)
        return new

    def _simplify_body(self, op: GenericOp) -> None:
        nest, loops = Nest.of(op), self.shapes.loop_sizes(op)
        if nest is None or loops is None:
            return
        simplified = simplify_body(nest, loops, self.shapes)
        if simplified != nest:
            self.replace(op, *self.build(simplified, loops, op))
