"""linalg.generic and the ops that spell out their dimensions: transpose, broadcast, reduce, map."""

from collections.abc import Hashable, Sequence
from itertools import islice
from typing import NamedTuple, Self, cast

from xdsl.dialects.builtin import (
    AffineMapAttr,
    ArrayAttr,
    DenseArrayBase,
    IntegerAttr,
    ShapedType,
    StringAttr,
    TensorType,
    i64,
)
from xdsl.dialects.linalg import ops as stock
from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation
from xdsl.dialects.linalg.attrs import IteratorType, IteratorTypeAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.irdl import (
    IRDLOperation,
    SameVariadicOperandSize,
    irdl_op_definition,
    operand_def,
    prop_def,
    region_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer

from layline.dialects.element_types import scalar_type
from layline.dialects.upstream import definitions, loops, named
from layline.dialects.upstream.definitions import integers, require, shape_of, tensor_types

_ITERATORS = {str(kind): IteratorTypeAttr(kind) for kind in IteratorType}


class GenericOp(stock.GenericOp):
    """Reads several results, and keeps extra attributes."""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        entries = parser.parse_optional_attr_dict()
        if not entries:  # An alias may stand for the dictionary.
            entries = dict(getattr(parser.parse_optional_attribute(), "data", {}))
        iterators = entries.get("iterator_types")
        if not isinstance(iterators, ArrayAttr):
            parser.raise_error("expected an array of iterator_types")
        entries["iterator_types"] = ArrayAttr(
            _ITERATORS.get(kind.data, kind) if isinstance(kind, StringAttr) else kind
            for kind in cast(ArrayAttr[Attribute], iterators)
        )
        inputs = definitions.parse_group(parser, "ins")
        outputs = definitions.parse_group(parser, "outs")
        if parser.parse_optional_keyword("attrs"):
            parser.parse_punctuation("=")
            entries |= parser.parse_optional_attr_dict()
        entries |= definitions.segment_sizes(inputs, outputs)
        body = parser.parse_region()
        results = definitions.parse_results(parser)
        return definitions.assemble(cls, [*inputs, *outputs], results, entries, [body])

    def verify_(self) -> None:
        self.get_irdl_definition().verify(self)
        loops.verify_structured(self)


def _operand_maps(op: Operation) -> list[AffineMap]:
    """The indexing maps of a transpose, broadcast, reduce or map."""
    rank = len(shape_of(op.operands[0 if op.name == "linalg.reduce" else -1]))
    identity = AffineMap.identity(rank)
    if op.name == "linalg.map":
        return [identity] * len(op.operands)
    if op.name == "linalg.transpose":
        order = integers(op, "permutation")
        require(sorted(order) == list(range(rank)), f"{list(order)} does not permute {rank} dims")
        return [loops.projection(rank, map(order.index, range(rank))), identity]
    listed = integers(op, "dimensions")
    others = [loop for loop in range(rank) if loop not in listed]
    require(len(others) + len(listed) == rank, f"dimensions must be distinct and below {rank}")
    if op.name == "linalg.broadcast":
        return [loops.projection(rank, others), identity]
    count = len(op.operands) // 2
    return [identity] * count + [loops.projection(rank, others)] * count


def _verify_listed(op: Operation, output_count: int = 1) -> None:
    operands, maps = tuple(op.operands), _operand_maps(op)
    outputs, block = operands[-output_count:], op.regions[0].block
    loops.verify_loops(operands, maps, maps[0].num_dims)
    loops.verify_results(op.results, outputs)
    # The body of a map took no element of the output before LLVM 22.
    skips_output = op.name == "linalg.map" and len(block.args) < len(operands)
    loops.verify_block(block, operands[:-1] if skips_output else operands, outputs)


def _element_block(operands: Sequence[SSAValue]) -> Block:
    return Block(arg_types=[scalar_type(operand.type) for operand in operands])


def _parse_movement(cls: type[definitions.OpT], parser: Parser, keyword: str) -> definitions.OpT:
    entries = parser.parse_optional_attr_dict()
    inputs = definitions.parse_group(parser, "ins")
    outputs = definitions.parse_group(parser, "outs")
    require(len(inputs) == len(outputs) == 1, "takes one ins and one outs")
    entries |= definitions.parse_integers(parser, keyword) | parser.parse_optional_attr_dict()
    block = _element_block([*inputs, *outputs])
    block.add_op(stock.YieldOp(block.args[0]))
    operands = [*inputs, *outputs]
    return definitions.assemble(cls, operands, tensor_types(outputs), entries, [Region(block)])


def _print_operands(printer: Printer, op: Operation, output_count: int, keyword: str) -> None:
    definitions.print_group(printer, "ins", op.operands[:-output_count])
    definitions.print_group(printer, "outs", op.operands[-output_count:])
    if keyword:
        definitions.print_integers(printer, op, keyword)
    printer.print_op_attributes(op.attributes)


class TransposeOp(stock.TransposeOp):
    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return _parse_movement(cls, parser, "permutation")

    def print(self, printer: Printer) -> None:
        _print_operands(printer, self, 1, "permutation")

    def verify_(self) -> None:
        self.get_irdl_definition().verify(self)
        require(len(self.operands) == 2, "takes one ins and one outs")
        _verify_listed(self)


class BroadcastOp(stock.BroadcastOp):
    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return _parse_movement(cls, parser, "dimensions")

    def print(self, printer: Printer) -> None:
        _print_operands(printer, self, 1, "dimensions")

    def verify_(self) -> None:
        self.get_irdl_definition().verify(self)
        _verify_listed(self)


def _parse_with_body(cls: type[definitions.OpT], parser: Parser, reduces: bool) -> definitions.OpT:
    """Parses a reduce or map, whose body is a region or, in short, `{ arith.addf }`."""
    payload, payload_entries = None, {}
    if parser.parse_optional_punctuation("{"):
        payload = parser._get_op_by_name(parser.parse_identifier())
        payload_entries = parser.parse_optional_attr_dict()
        parser.parse_punctuation("}")
    inputs = definitions.parse_group(parser, "ins")
    outputs = definitions.parse_group(parser, "outs")
    require(outputs, "needs outs")
    entries = definitions.parse_integers(parser, "dimensions") if reduces else {}
    entries |= parser.parse_optional_attr_dict()
    if payload is None:
        arguments = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: _parse_located_argument(parser)
        )
        body = parser.parse_region(arguments)
    else:
        block = _element_block([*inputs, *outputs] if reduces else inputs)
        elements = [block.args[-1], *block.args[:-1]] if reduces else block.args
        result_type = scalar_type(outputs[-1].type)
        step = definitions.assemble(payload, elements, [result_type], payload_entries)
        block.add_ops([step, stock.YieldOp(step)])
        body = Region(block)
    return definitions.assemble(cls, [*inputs, *outputs], tensor_types(outputs), entries, [body])


def _parse_located_argument(parser: Parser) -> Parser.Argument:
    argument = parser.parse_argument()
    argument.location = parser.parse_optional_location()
    return argument


def _print_body(printer: Printer, body: Region) -> None:
    printer.print_string(" ")
    with printer.in_parens():
        printer.print_list(body.block.args, printer.print_block_argument)
    printer.print_string(" ")
    printer.print_region(body, print_entry_block_args=False)


@irdl_op_definition
class ReduceOp(LinalgStructuredOperation):
    """Reduces any number of inputs together. xDSL's class takes only one."""

    name = "linalg.reduce"
    dimensions = prop_def(DenseArrayBase.constr(i64))
    irdl_options = (SameVariadicOperandSize(),)

    def get_indexing_maps(self) -> ArrayAttr[AffineMapAttr]:
        return loops.maps_attr(*_operand_maps(self))

    def get_iterator_types(self) -> ArrayAttr[IteratorTypeAttr]:
        return loops.iterators_for(_operand_maps(self)[-1])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return _parse_with_body(cls, parser, reduces=True)

    def print(self, printer: Printer) -> None:
        _print_operands(printer, self, len(self.outputs), "dimensions")
        _print_body(printer, self.body)

    def verify_(self) -> None:
        require(self.outputs, "needs outs")
        _verify_listed(self, len(self.outputs))


@irdl_op_definition
class MapOp(IRDLOperation):
    name = "linalg.map"
    inputs = var_operand_def(ShapedType)
    init = operand_def(ShapedType)
    result = var_result_def(TensorType)
    body = region_def("single_block")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return _parse_with_body(cls, parser, reduces=False)

    def print(self, printer: Printer) -> None:
        _print_operands(printer, self, 1, "")
        _print_body(printer, self.body)

    def verify_(self) -> None:
        _verify_listed(self)


class IndexOp(stock.IndexOp):
    """May stand in the body of any structured op, and must name one of its loops."""

    def verify_(self) -> None:
        require(not self.operands and len(self.results) == 1, "must only return an index")
        require(self.result.type.name == "index", "must return an index")
        require(isinstance(self.properties.get("dim"), IntegerAttr), "needs an integer dim")
        parent = self.parent_op()
        require(isinstance(parent, LinalgStructuredOperation | MapOp), "must be in a linalg op")
        count = structure_maps(cast(Operation, parent)).data[0].data.num_dims
        require(0 <= self.dim.value.data < count, f"names no loop: its parent has {count}")


_LISTED = ("linalg.transpose", "linalg.broadcast", "linalg.reduce", "linalg.map")


def is_structured(op: Operation) -> bool:
    return op.name in _LISTED or isinstance(op, LinalgStructuredOperation)


def structure_maps(op: Operation) -> ArrayAttr[AffineMapAttr]:
    if op.name in _LISTED:
        return loops.maps_attr(*_operand_maps(op))
    return cast(LinalgStructuredOperation, op).get_indexing_maps()


class Structure(NamedTuple):
    """A structured op in the terms of linalg.generic."""

    inputs: Sequence[SSAValue]
    outputs: Sequence[SSAValue]
    maps: ArrayAttr[AffineMapAttr]
    iterators: ArrayAttr[IteratorTypeAttr]
    body: Region
    """A new region, which takes an element of every operand."""


def structure_of(op: Operation, take_body: bool = False) -> Structure:
    """The meaning of a structured op, whether its class is one of ours or xDSL's. For an op
    about to be erased, `take_body` saves a copy."""
    operands, maps = tuple(op.operands), structure_maps(op)
    if op.name in named.BY_NAME and not isinstance(op, named.NamedOp):  # Its body may be wrong.
        body = named.BY_NAME[op.name].implied_body(operands, op.attributes | op.properties)
    else:
        body = op.detach_region(0) if take_body else op.regions[0].clone()
    if isinstance(op, stock.GenericOp):
        return Structure(op.inputs, op.outputs, maps, op.iterator_types, body)
    if len(body.block.args) < len(operands):
        body.block.insert_arg(scalar_type(operands[-1].type), len(body.block.args))
    split = len(operands) // 2 if op.name == "linalg.reduce" else len(operands) - 1
    iterators = loops.iterators_for(maps.data[-1].data)
    return Structure(operands[:split], operands[split:], maps, iterators, body)


def _formula(block: Block) -> Hashable:
    """What a body computes, whatever its flags and the order of commutative operands."""
    terms: dict[SSAValue, Hashable] = {argument: argument.index for argument in block.args}
    term: Hashable = None
    for op in islice(block.ops, 20):  # No named op has a longer body.
        operands = tuple(terms.get(operand) for operand in op.operands)
        commutes = op.name.startswith(("arith.add", "arith.mul", "arith.max", "arith.min"))
        key = frozenset(operands) if commutes else operands
        term = op.name, key, op.result_types, op.properties.get("value")
        terms.update(dict.fromkeys(op.results, term))
    return term


def reconcile_body(op: named.NamedOp) -> Operation:
    """Generic form spells out a named op's body, which custom form would drop. So an op whose
    body says something other than its name becomes a linalg.generic."""
    op.verify_()
    implied = op.implied_body(op.operands, op.properties)
    if _formula(op.body.block) == _formula(implied.block):
        return op
    written = op.detach_region(0)
    maps, iterators = op.get_indexing_maps(), op.get_iterator_types().data
    generic = GenericOp(op.inputs, op.outputs, written, maps, iterators, op.result_types)
    generic.location, generic.attributes = op.location, op.attributes
    op.erase()
    return generic


OPS = [GenericOp, TransposeOp, BroadcastOp, ReduceOp, MapOp, IndexOp]
