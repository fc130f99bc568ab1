"""The `cpu` dialect: kernels, each with the schedule that its machine code follows.

A kernel's body says what it computes, on tensors with layouts. Loops are numbered from the
result's first dimension on. A schedule may change the speed, and never the result.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from xdsl.dialects.builtin import (
    DictionaryAttr,
    IntegerAttr,
    StringAttr,
    SymbolNameConstraint,
    i64,
)
from xdsl.dialects.utils import AbstractYieldOperation, parse_func_op_like
from xdsl.ir import Attribute, Dialect, Operation, Region
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, IsTerminator, SymbolOpInterface
from xdsl.utils.exceptions import VerifyException

MACHINE = "cpu.machine"
"""The module attribute that names the machine for which the kernels were scheduled."""

GEMM_KINDS = ("standard", "initial", "ending", "intermediate")
"""Indexed by whether the result is in panels, plus two if the broadcast operand is."""

MAX_PARTS = 256
MAX_SETTING = 1 << 20

_MAX_TILE_SIDE = 32
_SHARING = ("parts", "part_bytes")
"""The settings that every kernel may have."""


class LoopSchedule(NamedTuple):
    vector_loop: int | None = None
    """Runs across vector lanes. Without one, folds may use the lanes instead."""
    tile_loop: int | None = None
    """Reads that are contiguous along this loop are transposed in registers."""
    parallel_loop: int | None = None


class GemmSchedule(NamedTuple):
    column_loop: int
    rows: int
    vectors: int
    """The register tile is `rows` by `vectors` registers."""
    depth: int
    """How much of the sum is taken at a time."""
    staged: int | None = None
    """1 packs each stretch of the vector operand on the stack before it is used."""


class AttentionSchedule(NamedTuple):
    rows: int
    """With fewer queries than this, the keys go across the lanes instead of the queries."""
    vectors: int
    """Of queries, in one tile."""
    keys: int
    """How many scores of a row exist at a time."""


class MapSchedule(NamedTuple):
    """The ops inside the map have schedules of their own."""


Schedule = LoopSchedule | GemmSchedule | AttentionSchedule


def _settings(numbers: Mapping[str, int | None]) -> DictionaryAttr:
    return DictionaryAttr({key: IntegerAttr(n, i64) for key, n in numbers.items() if n is not None})


def _numbers(settings: DictionaryAttr) -> dict[str, int]:
    items = settings.data.items()
    return {key: attr.value.data for key, attr in items if isinstance(attr, IntegerAttr)}


def _schedule(settings: DictionaryAttr, kind: Any) -> Any:
    return kind(**{key: n for key, n in _numbers(settings).items() if key not in _SHARING})


def _verify_settings(settings: DictionaryAttr, kind: Any) -> None:
    numbers, fields = _numbers(settings), kind._fields
    for key in settings.data:
        if key not in (*fields, *_SHARING):
            listed = f"{', '.join((*fields, _SHARING[0]))} or {_SHARING[1]}"
            raise VerifyException(f"unknown setting '{key}'; expected {listed}")
        lowest = 0 if key.endswith("loop") else 1
        highest = _MAX_TILE_SIDE if key in ("rows", "vectors") else MAX_SETTING
        if not lowest <= numbers.get(key, -1) <= highest:
            raise VerifyException(f"'{key}' must be an integer from {lowest} to {highest}")
    for key in fields:
        if key not in numbers and key not in kind._field_defaults:
            raise VerifyException(f"the setting '{key}' is missing")


@irdl_op_definition
class ReturnOp(AbstractYieldOperation[Attribute]):
    name = "cpu.return"
    traits = traits_def(IsTerminator())


class KernelOp(IRDLOperation):
    """`parts` is the most threads that are worth waking for it. With `part_bytes`, a call may wake
    more: one for every so many bytes in its tensors of dynamic size."""

    SCHEDULE: ClassVar[Any]

    sym_name = prop_def(SymbolNameConstraint())
    settings = prop_def(DictionaryAttr)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), SymbolOpInterface())

    @classmethod
    def of(
        cls,
        name: str,
        body: Region,
        schedule: Schedule | MapSchedule,
        parts: int,
        part_bytes: int | None = None,
        **extra: Attribute,
    ) -> Self:
        settings = _settings({**schedule._asdict(), "parts": parts, "part_bytes": part_bytes})
        properties = {"sym_name": StringAttr(name), "settings": settings, **extra}
        return cls.create(properties=properties, regions=[body])

    def numbers(self) -> dict[str, int]:
        return _numbers(self.settings)

    @property
    def parts(self) -> int:
        return self.numbers().get("parts", 1)

    @property
    def part_bytes(self) -> int | None:
        return self.numbers().get("part_bytes")

    @property
    def max_parts(self) -> int:
        return MAX_PARTS if self.part_bytes else self.parts

    @property
    def schedule(self) -> Any:
        return _schedule(self.settings, self.SCHEDULE)

    def code_settings(self) -> DictionaryAttr:
        """The code depends on whether threads share it; only the host needs to know how many."""
        return _settings({**self.schedule._asdict(), "parts": min(self.max_parts, 2)})

    def verify_(self) -> None:
        _verify_settings(self.settings, self.SCHEDULE)
        if not isinstance(self.body.block.last_op, ReturnOp):
            raise VerifyException("the body must end in cpu.return")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def parse_setting() -> tuple[str, Attribute]:
            key = parser.parse_identifier()
            parser.parse_punctuation("=")
            return key, IntegerAttr(parser.parse_integer(False), i64)

        kind = parser.parse_optional_identifier()
        settings = parser.parse_comma_separated_list(parser.Delimiter.ANGLE, parse_setting)
        name, _, _, body, attributes, *_ = parse_func_op_like(parser, reserved_attr_names=())
        properties = {"sym_name": StringAttr(name), "settings": DictionaryAttr(dict(settings))}
        if kind is not None:
            properties["kind"] = StringAttr(kind)
        extra = attributes.data if attributes else {}
        return cls.create(properties=properties, attributes=extra, regions=[body])

    def print(self, printer: Printer) -> None:
        if isinstance(kind := self.properties.get("kind"), StringAttr):
            printer.print_string(f" {kind.data}")
        settings = ", ".join(f"{key} = {number}" for key, number in self.numbers().items())
        printer.print_string(f" <{settings}> ")
        printer.print_symbol_name(self.sym_name.data)
        with printer.in_parens():
            printer.print_list(self.body.block.args, printer.print_block_argument)
        printer.print_op_attributes(self.attributes, print_keyword=True)
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)


@irdl_op_definition
class LoopsOp(KernelOp):
    """A vectorised loop nest, which can run any compute op.

    cpu.loops <vector_loop = 1, parallel_loop = 0, parts = 8> @relu(%x: tensor<64x64xf32>) {
      %y = linalg.generic ...
      cpu.return %y : tensor<64x64xf32>
    }
    """

    name = "cpu.loops"
    SCHEDULE: ClassVar[Any] = LoopSchedule


@irdl_op_definition
class GemmOp(KernelOp):
    """A contraction or convolution on the microkernel, with its epilogue in the store.

    The kind is LP-GEMM's: `initial` reads a standard layout and stores panels, `intermediate`
    goes from panels to panels, `ending` from panels to a standard layout, and `standard` uses
    none. It names what the layouts already say.

    cpu.gemm initial <column_loop = 1, rows = 6, vectors = 4, depth = 1024> @layer(...) { ... }
    """

    name = "cpu.gemm"
    SCHEDULE: ClassVar[Any] = GemmSchedule
    kind = opt_prop_def(StringAttr)

    def verify_(self) -> None:
        super().verify_()
        if self.kind is not None and self.kind.data not in GEMM_KINDS:
            raise VerifyException(f"the kind must be one of {', '.join(GEMM_KINDS)}")


@irdl_op_definition
class AttentionOp(KernelOp):
    """An `nn.attention` that takes its keys a block at a time, and never stores the scores.

    cpu.attention <rows = 1, vectors = 3, keys = 128> @heads(...) { ... }
    """

    name = "cpu.attention"
    SCHEDULE: ClassVar[Any] = AttentionSchedule


KERNEL_OPS = {op.SCHEDULE: op for op in (LoopsOp, GemmOp, AttentionOp)}
"""The kernel for each kind of schedule."""


@irdl_op_definition
class RaggedOp(KernelOp):
    """A `ragged.map`. Each compute op in it names the kernel that it would be, with its settings.

    cpu.ragged <parts = 8> @products(...) {
      %c = ragged.map ... {
        %slice = nn.fused ... {cpu.gemm = {column_loop = 1, rows = 6, vectors = 4, depth = 1024}}
    """

    name = "cpu.ragged"
    SCHEDULE: ClassVar[Any] = MapSchedule

    @staticmethod
    def give_schedule(op: Operation, schedule: Schedule) -> None:
        for kernel in KERNEL_OPS.values():
            op.attributes.pop(kernel.name, None)
        op.attributes[KERNEL_OPS[type(schedule)].name] = _settings(schedule._asdict())

    @staticmethod
    def schedule_of(op: Operation) -> Schedule | None:
        for kind, kernel in KERNEL_OPS.items():
            if isinstance(settings := op.attributes.get(kernel.name), DictionaryAttr):
                _verify_settings(settings, kind)
                return _schedule(settings, kind)
        return None

    def verify_(self) -> None:
        super().verify_()
        for op in self.walk():
            self.schedule_of(op)


Cpu = Dialect("cpu", [AttentionOp, GemmOp, LoopsOp, RaggedOp, ReturnOp])
