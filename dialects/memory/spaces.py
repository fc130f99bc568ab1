"""Memory spaces: their declaration in IR, and their description as plain data."""

from dataclasses import dataclass

from xdsl.dialects.builtin import (
    I64,
    DenseArrayBase,
    FlatSymbolRefAttrConstr,
    IntegerAttr,
    ModuleOp,
    NoneAttr,
    StringAttr,
    SymbolNameConstraint,
    SymbolRefAttr,
    i64,
)
from xdsl.ir import Attribute, Operation
from xdsl.irdl import IRDLOperation, irdl_op_definition, opt_prop_def, prop_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent, SymbolOpInterface
from xdsl.utils.exceptions import VerifyException

from layline.dialects.memory.symbols import find_symbol, module_around

DEFAULT_SPACE = "default"
DEFAULT_ALIGNMENT = 64
_NUMBERS = ("capacity", "alignment", "banks")


@dataclass(frozen=True)
class Space:
    """A memory space. One that no op declares is unbounded."""

    name: str
    capacity: int | None = None
    alignment: int = DEFAULT_ALIGNMENT
    banks: int = 1
    reserved: tuple[tuple[int, int], ...] = ()
    spill: str | None = None

    @property
    def has_addresses(self) -> bool:
        """Whether every arena starts at address 0 of the space, rather than wherever it is put."""
        return self.capacity is not None or bool(self.reserved)

    @property
    def bank_bytes(self) -> int | None:
        """The size of a bank, or None when the space is not divided."""
        return self.capacity // self.banks if self.capacity and self.banks > 1 else None


@irdl_op_definition
class SpaceOp(IRDLOperation):
    """Declares a memory space, which types name as in `memref<8xf32, @sram>`.

        memory.space @sram capacity 4096 alignment 16 banks 4 reserved [0, 64) spill @dram

    Every clause is optional and counts bytes. Banks divide the capacity into equal consecutive
    ranges, and a buffer that fits in one lies in one. No buffer touches a reserved range. Those
    that do not fit move to the `spill` space. `@default` is the space of memrefs that name none.
    """

    name = "memory.space"

    sym_name = prop_def(SymbolNameConstraint())
    capacity = opt_prop_def(IntegerAttr[I64])
    alignment = opt_prop_def(IntegerAttr[I64])
    banks = opt_prop_def(IntegerAttr[I64])
    reserved = opt_prop_def(DenseArrayBase.constr(i64))
    spill = opt_prop_def(FlatSymbolRefAttrConstr)

    traits = traits_def(SymbolOpInterface(), HasParent(ModuleOp))

    def __init__(self, name: str, **clauses: Attribute) -> None:
        super().__init__(properties={"sym_name": StringAttr(name), **clauses})

    @property
    def space(self) -> Space:
        bounds = self.reserved.get_values() if self.reserved else ()
        return Space(
            self.sym_name.data,
            None if self.capacity is None else self.capacity.value.data,
            DEFAULT_ALIGNMENT if self.alignment is None else self.alignment.value.data,
            1 if self.banks is None else self.banks.value.data,
            tuple(zip(bounds[::2], bounds[1::2], strict=False)),
            self.spill.root_reference.data if self.spill else None,
        )

    def verify_(self) -> None:
        space = self.space
        if space.capacity is not None and space.capacity < 0:
            raise VerifyException(f"capacity {space.capacity} is negative")
        verify_alignment(space.alignment)
        if space.banks < 1:
            raise VerifyException("a space has at least one bank")
        if space.banks > 1 and (not space.capacity or space.capacity % space.banks):
            raise VerifyException(f"{space.banks} banks need a capacity that they divide equally")
        if self.reserved and len(self.reserved) % 2:
            raise VerifyException("each reserved range needs a start and an end")
        for start, end in space.reserved:
            if not 0 <= start < end <= (end if space.capacity is None else space.capacity):
                raise VerifyException(f"reserved range [{start}, {end}) is not within the space")
        visited = {space.name}
        while space.spill is not None:
            following = find_symbol(self, space.spill)
            if not isinstance(following, SpaceOp):
                raise VerifyException(f"spill space @{space.spill} is not declared")
            if space.spill in visited:
                raise VerifyException(f"spilling leads back to @{space.spill}")
            visited.add(space.spill)
            space = following.space

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name.data)
        space = self.space
        for clause in _NUMBERS:
            if clause in self.properties:
                printer.print_string(f" {clause} {getattr(space, clause)}")
        if space.reserved:
            ranges = ", ".join(f"[{start}, {end})" for start, end in space.reserved)
            printer.print_string(f" reserved {ranges}")
        if self.spill:
            printer.print_string(f" spill {self.spill}")
        printer.print_op_attributes(self.attributes, print_keyword=True)

    @classmethod
    def parse(cls, parser: Parser) -> SpaceOp:
        def number() -> int:
            value = parser.parse_integer(allow_boolean=False)
            if value.bit_length() > 62:
                parser.raise_error(f"{value} is too large for a memory space")
            return value

        def byte_range() -> tuple[int, int]:
            parser.parse_punctuation("[")
            start = number()
            parser.parse_punctuation(",")
            end = number()
            parser.parse_punctuation(")")
            return start, end

        op = cls(parser.parse_symbol_name().data)
        while clause := parser.parse_optional_keyword_in({*_NUMBERS, "reserved", "spill"}):
            if clause in op.properties:
                parser.raise_error(f"'{clause}' is given twice")
            if clause == "spill":
                op.spill = SymbolRefAttr(parser.parse_symbol_name())
            elif clause == "reserved":
                ranges = parser.parse_comma_separated_list(parser.Delimiter.NONE, byte_range)
                op.reserved = DenseArrayBase.from_list(i64, [n for pair in ranges for n in pair])
            else:
                op.properties[clause] = IntegerAttr(number(), i64)
        if attributes := parser.parse_optional_attr_dict_with_keyword():
            op.attributes |= attributes.data
        return op


def verify_alignment(alignment: int) -> None:
    if alignment < 1 or alignment & (alignment - 1):
        raise VerifyException(f"alignment {alignment} is not a power of two")


def space_name(memory_space: Attribute) -> str:
    """The name of a memref's space. Other pipelines write `"sram"` or `1` for `@sram` or `@"1"`."""
    match memory_space:
        case NoneAttr():
            return DEFAULT_SPACE
        case SymbolRefAttr():
            return memory_space.string_value()
        case StringAttr():
            return memory_space.data
        case IntegerAttr():
            return str(memory_space.value.data)
        case _:
            return str(memory_space)


def space_attribute(name: str) -> Attribute:
    """What a memref type holds to name a space."""
    return NoneAttr() if name == DEFAULT_SPACE else SymbolRefAttr(name)


def find_space(user: Operation, name: str) -> Space:
    module = module_around(user)
    for op in module.ops if module else ():
        if isinstance(op, SpaceOp) and op.sym_name.data == name:
            return op.space
    return Space(name)
