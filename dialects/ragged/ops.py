"""The loop over slices, and the tables that say where each slice is."""

from collections.abc import Sequence

from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseArrayBase,
    IndexType,
    IntegerType,
    TensorType,
    i64,
)
from xdsl.ir import Attribute, Block, BlockArgument, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import HasParent, NoMemoryEffect, NoTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from layline.dialects.tensor_types import shape_of, tensor_type

MAX_MULTIPLE = 1 << 12
MAX_TOTAL = 1 << 52


def _verify_table(table: SSAValue) -> None:
    element = tensor_type(table).element_type
    is_integer = isinstance(element, IntegerType) and element.width.data in (8, 16, 32, 64)
    if len(shape_of(table)) != 1 or not (is_integer or isinstance(element, IndexType)):
        raise VerifyException(f"expected a list of integers, not {table.type}")


@irdl_op_definition
class OffsetsOp(IRDLOperation):
    """Where each slice starts when slices are stored end to end, and where the last one ends.

    Slice `b` takes the product of the `lengths[b]`, each rounded up to its multiple. `table` has
    one entry more than there are slices: it starts at 0 and ends at `total`. A negative length is
    an error, and so is a total of 2^52 or more.

    %rows, %tokens = ragged.offsets %len : tensor<?xi64> -> tensor<?xi64>
    %cells, %scores = ragged.offsets %len, %len multiples [1, 16]
        : tensor<?xi64>, tensor<?xi64> -> tensor<?xi64>
    """

    name = "ragged.offsets"
    lengths = var_operand_def(TensorType)
    multiples = opt_prop_def(DenseArrayBase.constr(i64))
    table = result_def(TensorType)
    total = result_def(IndexType)
    traits = traits_def(NoMemoryEffect())
    assembly_format = (
        "$lengths (`multiples` $multiples^)? attr-dict `:` type($lengths) `->` type($table)"
    )

    def __init__(self, lengths: Sequence[SSAValue], multiples: Sequence[int] = ()) -> None:
        rounds = any(multiple != 1 for multiple in multiples)
        super().__init__(
            operands=[lengths],
            result_types=[TensorType(i64, [DYNAMIC_INDEX]), IndexType()],
            properties={"multiples": DenseArrayBase.from_list(i64, multiples) if rounds else None},
        )

    @property
    def factors(self) -> list[tuple[SSAValue, int]]:
        """Each list of lengths, with its multiple."""
        multiples = self.multiples.get_values() if self.multiples else [1] * len(self.lengths)
        return list(zip(self.lengths, map(int, multiples), strict=True))

    def verify_(self) -> None:
        if not self.lengths:
            raise VerifyException("expected at least one list of lengths")
        for lengths in self.lengths:
            _verify_table(lengths)
        if self.multiples is not None and len(self.multiples) != len(self.lengths):
            raise VerifyException("expected one multiple for each list of lengths")
        if not all(1 <= multiple <= MAX_MULTIPLE for _, multiple in self.factors):
            raise VerifyException(f"a multiple must be from 1 to {MAX_MULTIPLE}")
        if self.table.type != TensorType(i64, [DYNAMIC_INDEX]):
            raise VerifyException("the table must be a tensor<?xi64>")


@irdl_op_definition
class MapOp(IRDLOperation):
    """Runs its region for each slice `0 <= b < count`, in any order.

    The region is a program on ordinary tensors, whose dynamic extents may depend on `b`. It may
    use values from outside. `ragged.slice` reads part of one, and `ragged.store` writes part of a
    result. `sizes` gives the results' dynamic dimensions. Elements that no slice stores, or that
    several do, are undefined.

    %y = ragged.map %batch sizes(%tokens) -> tensor<?x8xf32> {
    ^bb0(%b: index):
      %start = ragged.lookup %rows[%b] : tensor<?xi64>
      %n = ragged.lookup %len[%b] : tensor<?xi64>
      %part = ragged.slice %x[%start] sizes(%n) : tensor<?x8xf32> to tensor<?x8xf32>
      %p = nn.softmax %part axes [0] : tensor<?x8xf32> -> tensor<?x8xf32>
      ragged.store %p into 0[%start] : tensor<?x8xf32>
    }
    """

    name = "ragged.map"
    count = operand_def(IndexType)
    sizes = var_operand_def(IndexType)
    outputs = var_result_def(TensorType)
    body = region_def("single_block")
    traits = traits_def(NoMemoryEffect(), NoTerminator())
    assembly_format = "$count (`sizes` `(` $sizes^ `)`)? `->` type($outputs) $body attr-dict"

    def __init__(
        self, count: SSAValue, sizes: Sequence[SSAValue], result_types: Sequence[Attribute]
    ) -> None:
        """The region starts empty."""
        super().__init__(
            operands=[count, sizes],
            result_types=[result_types],
            regions=[Region(Block(arg_types=[IndexType()]))],
        )

    @property
    def index(self) -> BlockArgument:
        return self.body.block.args[0]

    def sizes_of(self, result: int) -> Sequence[SSAValue]:
        """The dynamic dimensions of one result."""
        counts = [shape_of(output).count(DYNAMIC_INDEX) for output in self.outputs[: result + 1]]
        return self.sizes[sum(counts[:-1]) : sum(counts)]

    def verify_(self) -> None:
        if self.body.block.arg_types != (IndexType(),):
            raise VerifyException("the region must take the number of the slice, as an index")
        needed = sum(shape_of(output).count(DYNAMIC_INDEX) for output in self.outputs)
        if len(self.sizes) != needed:
            raise VerifyException(f"expected {needed} sizes, one for each dynamic dimension")
        if any(isinstance(inner, MapOp) for inner in self.body.walk()):
            raise VerifyException("one ragged.map cannot be inside another")


@irdl_op_definition
class LookupOp(IRDLOperation):
    """An entry of a list of lengths or offsets. A negative entry is an error.

    %n = ragged.lookup %len[%b] : tensor<?xi32>
    """

    name = "ragged.lookup"
    table = operand_def(TensorType)
    position = operand_def(IndexType)
    result = result_def(IndexType)
    traits = traits_def(Pure(), HasParent(MapOp))
    assembly_format = "$table `[` $position `]` attr-dict `:` type($table)"

    def __init__(self, table: SSAValue, position: SSAValue) -> None:
        super().__init__(operands=[table, position], result_types=[IndexType()])

    def verify_(self) -> None:
        _verify_table(self.table)


@irdl_op_definition
class WorkOp(IRDLOperation):
    """How long this slice takes compared with the others. It only guides threads.

    ragged.work %cycles
    """

    name = "ragged.work"
    amount = operand_def(IndexType)
    traits = traits_def(HasParent(MapOp))
    assembly_format = "$amount attr-dict"

    def __init__(self, amount: SSAValue) -> None:
        super().__init__(operands=[amount])
