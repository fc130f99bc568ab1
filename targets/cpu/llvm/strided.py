"""Loads and stores of lanes that lie evenly apart, which gathers and scatters do slowly."""

from layline.targets.cpu.llvm.builder import Builder, Index
from layline.targets.cpu.llvm.types import I32, Element, Value, bytes_of, lanes_of, memory_type

SHUFFLED_STRIDES = (-1, 2, 3, 4)
"""Lanes this close together are loaded as whole vectors, and picked out in registers."""


def read(
    b: Builder, start: Value, stride: Index, element: Element, lanes: int, active: Index | None
) -> Value:
    """Touches nothing beyond the first `active` lanes, or all if that is None."""

    def first(count: int) -> list[Value]:
        if count == lanes and isinstance(stride, int) and stride in SHUFFLED_STRIDES:
            raw = _shuffled(b, start, stride, element, lanes)
        elif b.machine.has_masks:
            return gathered()
        else:
            raw = memory_type(element, lanes)(None)
            for lane in range(count):
                scalar = _load(b, start, b.mul(stride, lane), element, None)
                raw = b.insert_element(raw, scalar, I32(lane))
        return [b.from_memory(raw, element)]

    def gathered() -> list[Value]:
        mask = None if active is None else b.first_lanes(active, lanes)
        return [b.gather(start, b.mul(b.lane_numbers(lanes), stride), element, mask)]

    if active is None or isinstance(active, int):
        return first(lanes if active is None else min(active, lanes))[0]
    return b.choose(b.compare(">=", active, lanes), lambda: first(lanes), gathered)[0]


def write(
    b: Builder, start: Value, stride: Index, element: Element, value: Value, active: Index | None
) -> None:
    lanes = lanes_of(value) or 1

    def first(count: int) -> None:
        if b.machine.has_masks:
            return scattered()
        raw = b.to_memory(value, element)
        for lane in range(count):
            address = b.address(start, b.mul(stride, lane), element)
            b.store(b.extract_element(raw, I32(lane)), address, align=bytes_of(element))

    def scattered() -> None:
        mask = None if active is None else b.first_lanes(active, lanes)
        b.scatter(start, b.mul(b.lane_numbers(lanes), stride), element, value, mask)

    if active is None or isinstance(active, int):
        first(lanes if active is None else min(active, lanes))
    else:
        b.choose(b.compare(">=", active, lanes), lambda: first(lanes), scattered)


def _load(b: Builder, start: Value, offset: Index, element: Element, lanes: int | None) -> Value:
    address = b.address(start, offset, element)
    return b.load(address, typ=memory_type(element, lanes), align=bytes_of(element))


def _shuffled(b: Builder, start: Value, stride: int, element: Element, lanes: int) -> Value:
    """The last vector overlaps the one before, so that it ends at the last lane."""
    places = [lane * stride for lane in range(lanes)]
    last = max(places) + 1 - lanes
    picked = memory_type(element, lanes)(None)
    for origin in (*range(min(places), last, lanes), last):
        picks = [
            lanes + place - origin if origin <= place < origin + lanes else lane
            for lane, place in enumerate(places)
        ]
        picked = b.shuffle(picked, _load(b, start, origin, element, lanes), picks)
    return picked
