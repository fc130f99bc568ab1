"""The `ragged` dialect: tensors whose extents depend on an outer index."""

from xdsl.ir import Dialect

from layline.dialects.ragged.ops import MAX_MULTIPLE, MAX_TOTAL, LookupOp, MapOp, OffsetsOp, WorkOp
from layline.dialects.ragged.schedule import SCHEDULE, Schedule, ScheduleAttr, schedule_of
from layline.dialects.ragged.windows import Place, SliceOp, StoreOp, WindowOp

__all__ = [
    "MAX_MULTIPLE",
    "MAX_TOTAL",
    "SCHEDULE",
    "LookupOp",
    "MapOp",
    "OffsetsOp",
    "Place",
    "Ragged",
    "Schedule",
    "ScheduleAttr",
    "SliceOp",
    "StoreOp",
    "WindowOp",
    "WorkOp",
    "schedule_of",
]

# What every way of running these ops says when the caller's lengths are wrong.
NEGATIVE_LENGTH = "a length or offset is negative"
NO_ENTRY = "the list of lengths or offsets is too short"
OUTSIDE_STORAGE = "a slice does not fit in the tensor that stores it"
TOO_LONG = "the lengths are too large"
UNEQUAL_LISTS = "the lists of lengths must be equally long"

Ragged = Dialect("ragged", [LookupOp, MapOp, OffsetsOp, SliceOp, StoreOp, WorkOp], [ScheduleAttr])
