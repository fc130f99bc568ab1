"""The tensor ops that xDSL lacks, and the shape rules that it gets wrong or leaves out."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

from xdsl.dialects import tensor as stock
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseArrayBase,
    IndexType,
    TensorType,
    UnitAttr,
    UnrankedTensorType,
    i64,
)
from xdsl.dialects.utils import parse_dynamic_index_list_without_types
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure, RecursiveMemoryEffect

from layline.dialects.element_types import scalar_type
from layline.dialects.shapes import compatible
from layline.dialects.upstream.definitions import assemble, integers, require, shape_of

_INDEX = IndexType()


def _product(sizes: Sequence[int]) -> int:
    return DYNAMIC_INDEX if DYNAMIC_INDEX in sizes else math.prod(sizes)


def _same_elements(source: SSAValue, result: SSAValue) -> None:
    if (a := scalar_type(source.type)) != (b := scalar_type(result.type)):
        require(False, f"cannot change the element type from {a} to {b}")


def _dynamic_sizes(sizes: Sequence[int], values: Sequence[SSAValue]) -> None:
    count = sizes.count(DYNAMIC_INDEX)
    require(len(values) == count, f"needs {count} dynamic sizes, not {len(values)}")


def _indexed_body(block: Block, result: SSAValue) -> None:
    """Checks a body that computes an element from its indices."""
    rank, last = len(shape_of(result)), block.last_op
    require(block.arg_types == (_INDEX,) * rank, f"body must take {rank} indices")
    element = scalar_type(result.type)
    yields = isinstance(last, stock.YieldOp) and last.operand_types == (element,)
    require(yields, f"body must end with a tensor.yield of one {element}")


def _check_groups(op: Any, collapsed: SSAValue, expanded: SSAValue) -> None:
    _same_elements(op.operands[0], op.result)
    groups = [[index.value.data for index in group] for group in op.reassociation]
    few, many = shape_of(collapsed), shape_of(expanded)
    require(len(groups) == len(few), f"needs {len(few)} groups of dimensions, not {len(groups)}")
    if not groups:
        require(all(size == 1 for size in many), "only dimensions of size 1 match rank 0")
        return
    covered = all(groups) and [i for group in groups for i in group] == list(range(len(many)))
    require(covered, f"groups must list dimensions 0 to {len(many) - 1} in order")
    for size, group in zip(few, groups, strict=True):
        total = _product([many[index] for index in group])
        require(compatible([size], [total]), f"dimensions {group} hold {total} values, not {size}")


def _check_slice(op: Operation, part: SSAValue, whole: SSAValue) -> None:
    _same_elements(part, whole)
    extents = shape_of(whole)
    offsets, sizes, strides = (integers(op, f"static_{x}") for x in ("offsets", "sizes", "strides"))
    ranked = len(offsets) == len(sizes) == len(strides) == len(extents)
    require(ranked, f"needs {len(extents)} offsets, sizes and strides")
    for axis, bounds in enumerate(zip(extents, offsets, sizes, strides, strict=True)):
        extent, offset, size, stride = bounds
        signs = all(value >= 0 or value == DYNAMIC_INDEX for value in (offset, size))
        require(signs, f"has a negative offset or size in dimension {axis}")
        if size and DYNAMIC_INDEX not in bounds:
            last = offset + (size - 1) * stride
            require(
                offset < extent and 0 <= last < extent,
                f"indices {offset} to {last} fall outside dimension {axis}, of size {extent}",
            )
    remaining = list(shape_of(part))  # Sizes of 1 may be dropped.
    for size in sizes:
        if remaining[:1] == [size]:
            remaining.pop(0)
        elif size != 1:
            remaining.append(size)
            break
    if remaining:
        require(False, f"sizes do not match {part.type}")


def _check_cast(op: stock.CastOp) -> None:
    """Ops that move elements may give their result any layout, but a cast moves none."""
    _same_elements(op.source, op.dest)
    source, dest = op.source.type, op.dest.type
    if isinstance(source, TensorType) and isinstance(dest, TensorType):
        require(source.encoding == dest.encoding, "cannot change the encoding")


def _check_from_elements(op: stock.FromElementsOp) -> None:
    shape = shape_of(op.result)
    require(DYNAMIC_INDEX not in shape, "needs a static shape")
    count = math.prod(shape)
    require(len(op.elements) == count, f"needs {count} elements, not {len(op.elements)}")


CHECKS: dict[str, Callable[[Any], None]] = {
    "tensor.cast": _check_cast,
    "tensor.collapse_shape": lambda op: _check_groups(op, op.result, op.src),
    "tensor.concat": lambda op: require(op.dim.value.data >= 0, "needs a dim that is not negative"),
    "tensor.empty": lambda op: _dynamic_sizes(shape_of(op.tensor), op.dynamic_sizes),
    "tensor.extract_slice": lambda op: _check_slice(op, op.result, op.source),
    "tensor.from_elements": _check_from_elements,
    "tensor.insert_slice": lambda op: _check_slice(op, op.source, op.dest),
}
"""Rules to apply after xDSL's own, by op name."""


class ExpandShapeOp(stock.ExpandShapeOp):
    """Checks `output_shape`, which text from before LLVM 19 leaves out."""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name, groups = parser.parse_unresolved_operand(), parser.parse_attribute()
        names, sizes = [], None
        if parser.parse_optional_keyword("output_shape"):
            names, sizes = parse_dynamic_index_list_without_types(parser, DYNAMIC_INDEX)
        entries = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        source = parser.resolve_operand(name, parser.parse_type())
        parser.parse_keyword("into")
        type = parser.parse_type()
        require(isinstance(type, TensorType), "must return a ranked tensor")
        sizes = cast(TensorType, type).get_shape() if sizes is None else sizes
        entries["reassociation"] = groups
        entries["static_output_shape"] = DenseArrayBase.from_list(i64, sizes)
        dynamic = [parser.resolve_operand(size, _INDEX) for size in names]
        return assemble(cls, [source, *dynamic], [type], entries)

    def verify_(self) -> None:
        self.get_irdl_definition().verify(self)
        sizes = self.static_output_shape.get_values()
        require(compatible(sizes, shape_of(self.result)), "output_shape must match the result")
        _dynamic_sizes(sizes, self.dynamic_output_shape)
        _check_groups(self, self.src, self.result)


class PadOp(stock.PadOp):
    """Checks static sizes, and allows a static result from dynamic amounts."""

    def verify_(self) -> None:
        self.get_irdl_definition().verify(self)
        _same_elements(self.source, self.result)
        shape = shape_of(self.source)
        low, high = self.static_low.get_values(), self.static_high.get_values()
        require(len(low) == len(high) == len(shape), f"needs {len(shape)} low and high amounts")
        _dynamic_sizes(low, self.low)
        _dynamic_sizes(high, self.high)
        padded = [
            DYNAMIC_INDEX if DYNAMIC_INDEX in parts else sum(parts)
            for parts in zip(low, shape, high, strict=True)
        ]
        require(compatible(padded, shape_of(self.result)), "result is not the padded shape")
        _indexed_body(self.region.block, self.result)


class EmptyOp(stock.EmptyOp):
    """Keeps attributes."""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        sizes = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: parser.parse_operand(_INDEX)
        )
        entries = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        return assemble(cls, sizes, [parser.parse_type()], entries)

    def print(self, printer: Printer) -> None:
        printer.print_operands(self.operands)
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        printer.print_attribute(self.tensor.type)


@irdl_op_definition
class GenerateOp(IRDLOperation):
    name = "tensor.generate"
    dynamic_extents = var_operand_def(IndexType)
    result = result_def(TensorType[Attribute])
    body = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect())
    assembly_format = "$dynamic_extents $body attr-dict `:` type($result)"

    def verify_(self) -> None:
        _dynamic_sizes(shape_of(self.result), self.dynamic_extents)
        _indexed_body(self.body.block, self.result)


@irdl_op_definition
class BitcastOp(IRDLOperation):
    name = "tensor.bitcast"
    source = operand_def(TensorType)
    dest = result_def(TensorType)
    traits = traits_def(Pure())
    assembly_format = "$source attr-dict `:` type($source) `to` type($dest)"

    def verify_(self) -> None:
        a, b = (getattr(scalar_type(x.type), "bitwidth", None) for x in (self.source, self.dest))
        require(a is not None and a == b, "needs integer or float elements of one width")
        require(compatible(shape_of(self.source), shape_of(self.dest)), "cannot change the shape")


@irdl_op_definition
class RankOp(IRDLOperation):
    name = "tensor.rank"
    tensor = operand_def(TensorType | UnrankedTensorType)
    result = result_def(IndexType)
    traits = traits_def(Pure())
    assembly_format = "$tensor attr-dict `:` type($tensor)"


@irdl_op_definition
class GatherOp(IRDLOperation):
    """The last dimension of `indices` holds a coordinate for each of `gather_dims`."""

    name = "tensor.gather"
    source = operand_def(TensorType)
    indices = operand_def(TensorType)
    result = result_def(TensorType)
    gather_dims = prop_def(DenseArrayBase.constr(i64))
    unique = opt_prop_def(UnitAttr)
    traits = traits_def(Pure())
    assembly_format = (
        "$source `[` $indices `]` `gather_dims` `(` $gather_dims `)` (`unique` $unique^)?"
        " attr-dict `:` functional-type(operands, results)"
    )

    def verify_(self) -> None:
        _same_elements(self.source, self.result)
        dims, shape = self.gather_dims.get_values(), shape_of(self.source)
        ordered = list(dims) == [axis for axis in range(len(shape)) if axis in dims]
        require(dims and ordered, f"gather_dims must increase and stay below {len(shape)}")
        require(shape_of(self.indices)[-1:] == (len(dims),), f"needs {len(dims)} coordinates")
        batch = shape_of(self.indices)[:-1]
        kept = (*batch, *(1 if axis in dims else size for axis, size in enumerate(shape)))
        dropped = (*batch, *(size for axis, size in enumerate(shape) if axis not in dims))
        require(shape_of(self.result) in (kept, dropped), "result is not the gathered shape")


OPS = [ExpandShapeOp, PadOp, EmptyOp, GenerateOp, BitcastOp, RankOp, GatherOp]
