"""What a user asks of the passes that lower one `ragged.map`."""

from typing import NamedTuple

from xdsl.ir import Data, Operation
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from layline.dialects.ragged.ops import MAX_MULTIPLE

SCHEDULE = "ragged.schedule"
"""The attribute of a map, or of one of its lookups, that holds a schedule."""

_SWITCHES = ("fuse_loops", "fuse_horizontally", "balance")


class Schedule(NamedTuple):
    """The numbers apply to a ragged extent, and the switches to a whole map."""

    pad_loops: int = 1
    """Loops over the extent run on to a multiple of this."""
    pad_storage: int = 1
    """Intermediate tensors round the extent up to a multiple of this."""
    split: int = 1
    """Ops run over whole tiles of this size, and then over the rest."""
    fuse_loops: bool = True
    fuse_horizontally: bool = True
    balance: bool = True


@irdl_attr_definition
class ScheduleAttr(Data[Schedule]):
    """Lists what differs from the default.

    #ragged.schedule<pad_loops = 16, fuse_loops = false>
    """

    name = "ragged.schedule"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Schedule:
        def parse_entry() -> tuple[str, int | bool]:
            start = parser.pos
            key = parser.parse_identifier()
            if key not in Schedule._fields:
                parser.raise_error(f"expected one of {', '.join(Schedule._fields)}", start)
            parser.parse_punctuation("=")
            if key in _SWITCHES:
                return key, parser.parse_boolean()
            if not 1 <= (number := parser.parse_integer(False)) <= MAX_MULTIPLE:
                parser.raise_error(f"{key} must be from 1 to {MAX_MULTIPLE}", start)
            return key, number

        entries = dict(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, parse_entry))
        return Schedule()._replace(**entries)

    def print_parameter(self, printer: Printer) -> None:
        defaults = Schedule._field_defaults
        chosen = ((key, v) for key, v in self.data._asdict().items() if v != defaults[key])
        printer.print_string(f"<{', '.join(f'{key} = {str(v).lower()}' for key, v in chosen)}>")


def schedule_of(op: Operation) -> Schedule:
    attribute = op.attributes.get(SCHEDULE)
    return attribute.data if isinstance(attribute, ScheduleAttr) else Schedule()
