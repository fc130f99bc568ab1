"""Ops that stand for more than one loop nest: softmax, pack, unpack and torch-mlir's scan."""

from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    AnyFloat,
    BoolAttr,
    DenseArrayBase,
    IndexType,
    IntegerAttr,
    ShapedType,
    TensorType,
    i64,
)
from xdsl.dialects.utils import (
    AbstractYieldOperation,
    parse_dynamic_index_list_without_types,
    print_dynamic_index_list,
)
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure

from layline.dialects.element_types import scalar_type
from layline.dialects.shapes import compatible
from layline.dialects.upstream import definitions, loops
from layline.dialects.upstream.definitions import integers, require, shape_of


def _parse_dimension(parser: Parser) -> dict[str, Attribute]:
    parser.parse_keyword("dimension")
    with parser.in_parens():
        return {"dimension": IntegerAttr(parser.parse_integer(), i64)}


def _verify_along(dimension: IntegerAttr, input: SSAValue, output: SSAValue) -> None:
    rank = len(shape_of(input))
    require(0 <= dimension.value.data < rank, f"dimension must be below the rank, {rank}")
    require(compatible(shape_of(input), shape_of(output)), "input and output differ in shape")
    require(scalar_type(input.type) == scalar_type(output.type), "cannot change the element type")


@irdl_op_definition
class SoftmaxOp(IRDLOperation):
    name = "linalg.softmax"
    input = operand_def(ShapedType)
    output = operand_def(ShapedType)
    result = var_result_def(TensorType)
    dimension = prop_def(IntegerAttr)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        entries = parser.parse_optional_attr_dict() | _parse_dimension(parser)
        operands = [
            *definitions.parse_group(parser, "ins"),
            *definitions.parse_group(parser, "outs"),
        ]
        return definitions.assemble(cls, operands, definitions.parse_results(parser), entries)

    def print(self, printer: Printer) -> None:
        printer.print_op_attributes(self.attributes)
        printer.print_string(f" dimension({self.dimension.value.data})")
        definitions.print_group(printer, "ins", [self.input])
        definitions.print_group(printer, "outs", [self.output])
        definitions.print_results(printer, self)

    def verify_(self) -> None:
        require(isinstance(scalar_type(self.input.type), AnyFloat), "needs floating-point input")
        _verify_along(self.dimension, self.input, self.output)
        loops.verify_results(self.results, [self.output])


class TilingOp(IRDLOperation):
    """What pack and unpack share. The packed tensor's dimensions are the plain tensor's, counted
    in tiles and ordered by `outer_dims_perm`, and then those of a tile."""

    PACKS: ClassVar[bool]

    source = operand_def(TensorType)
    dest = operand_def(TensorType)
    result = result_def(TensorType)
    outer_dims_perm = opt_prop_def(DenseArrayBase.constr(i64))
    inner_dims_pos = prop_def(DenseArrayBase.constr(i64))
    static_inner_tiles = prop_def(DenseArrayBase.constr(i64))
    traits = traits_def(Pure())

    @property
    def padding(self) -> SSAValue | None:
        return getattr(self, "padding_value", None)

    @property
    def dynamic_tiles(self) -> Sequence[SSAValue]:
        return self.operands[2 if self.padding is None else 3 :]

    @property
    def outer_order(self) -> Sequence[int]:
        plain = self.source if self.PACKS else self.dest
        return integers(self, "outer_dims_perm") or range(len(shape_of(plain)))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        source = parser.parse_unresolved_operand()
        padding = definitions.parse_group(parser, "padding_value") if cls.PACKS else ()
        entries = definitions.parse_optional_integers(parser, "outer_dims_perm")
        entries |= definitions.parse_integers(parser, "inner_dims_pos")
        parser.parse_keyword("inner_tiles")
        parser.parse_punctuation("=")
        names, sizes = parse_dynamic_index_list_without_types(parser, DYNAMIC_INDEX)
        entries["static_inner_tiles"] = DenseArrayBase.from_list(i64, sizes)
        tiles = [parser.resolve_operand(name, IndexType()) for name in names]
        parser.parse_keyword("into")
        dest = parser.parse_unresolved_operand()
        entries |= parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        sources = [parser.resolve_operand(source, parser.parse_type())]
        parser.parse_punctuation("->")
        dests = [parser.resolve_operand(dest, parser.parse_type())]
        if cls.PACKS:
            entries |= definitions.segment_sizes(sources, dests, padding, tiles)
        operands = [*sources, *dests, *padding, *tiles]
        return definitions.assemble(cls, operands, [dests[0].type], entries)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.source)
        definitions.print_group(printer, "padding_value", [self.padding] if self.padding else [])
        if integers(self, "outer_dims_perm"):
            definitions.print_integers(printer, self, "outer_dims_perm")
        definitions.print_integers(printer, self, "inner_dims_pos")
        printer.print_string(" inner_tiles = ")
        sizes = self.static_inner_tiles.get_values()
        print_dynamic_index_list(printer, DYNAMIC_INDEX, self.dynamic_tiles, sizes)
        printer.print_string(" into ")
        printer.print_ssa_value(self.dest)
        printer.print_op_attributes(self.attributes)
        printer.print_string(f" : {self.source.type} -> {self.dest.type}")

    def verify_(self) -> None:
        plain, packed = (self.source, self.dest) if self.PACKS else (self.dest, self.source)
        shape, axes = list(shape_of(plain)), self.inner_dims_pos.get_values()
        tiles, dims = self.static_inner_tiles.get_values(), range(len(shape))
        require(sorted(self.outer_order) == list(dims), "outer_dims_perm is not a permutation")
        distinct = len(set(axes) & set(dims)) == len(axes) == len(tiles)
        require(distinct, "inner_dims_pos must name a different dimension for each tile")
        require(tiles.count(DYNAMIC_INDEX) == len(self.dynamic_tiles), "lacks dynamic tile sizes")
        for axis, tile in zip(axes, tiles, strict=True):
            require(tile > 0 or tile == DYNAMIC_INDEX, "tile sizes must be positive")
            if DYNAMIC_INDEX in (tile, shape[axis]):
                shape[axis] = DYNAMIC_INDEX
                continue
            may_overhang = self.padding is not None or not self.PACKS
            require(may_overhang or shape[axis] % tile == 0, "needs a padding_value")
            shape[axis] = -(-shape[axis] // tile)
        expected = [*(shape[axis] for axis in self.outer_order), *tiles]
        require(compatible(expected, shape_of(packed)), f"{packed.type} is not the packed shape")
        values = [self.source, self.dest, *([self.padding] if self.padding else [])]
        require(len({scalar_type(x.type) for x in values}) == 1, "cannot change the element type")
        loops.verify_results(self.results, [self.dest])


@irdl_op_definition
class PackOp(TilingOp):
    name = "linalg.pack"
    PACKS: ClassVar[bool] = True
    source = operand_def(TensorType)  # Repeated because a subclass's operands come first.
    dest = operand_def(TensorType)
    padding_value = opt_operand_def()
    inner_tiles = var_operand_def(IndexType)
    irdl_options = (AttrSizedOperandSegments(),)


@irdl_op_definition
class UnpackOp(TilingOp):
    name = "linalg.unpack"
    PACKS: ClassVar[bool] = False
    source = operand_def(TensorType)
    dest = operand_def(TensorType)
    inner_tiles = var_operand_def(IndexType)


@irdl_op_definition
class ScanOp(IRDLOperation):
    """A running reduction. The body takes the running value and the next element; the second
    output starts an exclusive scan, and receives the last running value."""

    name = "tm_tensor.scan"
    inputs = var_operand_def(TensorType)
    outputs = var_operand_def(TensorType)
    res = var_result_def(TensorType)
    dimension = prop_def(IntegerAttr)
    inclusive = prop_def(BoolAttr)
    body = region_def("single_block")
    irdl_options = (AttrSizedOperandSegments(),)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        entries = _parse_dimension(parser)
        parser.parse_keyword("inclusive")
        with parser.in_parens():
            entries["inclusive"] = BoolAttr.from_bool(parser.parse_boolean())
        entries |= parser.parse_optional_attr_dict()
        inputs = definitions.parse_group(parser, "ins")
        outputs = definitions.parse_group(parser, "outs")
        entries |= definitions.segment_sizes(inputs, outputs)
        body = parser.parse_region()
        results = definitions.parse_results(parser)
        return definitions.assemble(cls, [*inputs, *outputs], results, entries, [body])

    def print(self, printer: Printer) -> None:
        printer.print_string(f" dimension({self.dimension.value.data}) inclusive({self.inclusive})")
        printer.print_op_attributes(self.attributes)
        definitions.print_group(printer, "ins", self.inputs)
        definitions.print_group(printer, "outs", self.outputs)
        printer.print_string(" ")
        printer.print_region(self.body)
        definitions.print_results(printer, self)

    def verify_(self) -> None:
        require((len(self.inputs), len(self.outputs)) == (1, 2), "takes 1 ins and 2 outs")
        input, output, last = self.operands
        _verify_along(self.dimension, input, output)
        others = list(shape_of(input))
        del others[self.dimension.value.data]
        require(compatible(others, shape_of(last)), "second output must lack only the dimension")
        loops.verify_results(self.results, self.outputs)
        loops.verify_block(self.body.block, [last, input], [output])


@irdl_op_definition
class ScanYieldOp(AbstractYieldOperation[Attribute]):
    name = "tm_tensor.yield"
    traits = traits_def(IsTerminator())


LINALG_OPS = [SoftmaxOp, PackOp, UnpackOp]
TENSOR_OPS = [  # Their names before LLVM 21.
    definitions.define("tensor.pack", PackOp),
    definitions.define("tensor.unpack", UnpackOp),
]
TM_TENSOR_OPS = [ScanOp, ScanYieldOp]
