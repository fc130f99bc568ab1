"""The addresses of a space that planned code occupies, which its callers must keep clear of."""

from collections.abc import Iterable

from xdsl.dialects import func
from xdsl.ir import Operation

from layline.dialects.memory import Space
from layline.dialects.memory.arenas import arenas_of
from layline.dialects.memory.buffers import static_bytes
from layline.dialects.memory.symbols import find_symbol

Ranges = list[tuple[int, int]]

_UNBOUNDED = 1 << 48


def _merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: Ranges = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _everything(space: Space) -> Ranges:
    limit = _UNBOUNDED if space.capacity is None else space.capacity
    bounds = [0, *(bound for span in _merged(space.reserved) for bound in span), limit]
    return [span for span in zip(bounds[::2], bounds[1::2], strict=True) if span[0] < span[1]]


class Footprints:
    """Functions are recorded once they are planned, callees first."""

    def __init__(self) -> None:
        self._known: dict[tuple[Operation, str], Ranges] = {}

    def record(self, function: Operation, spaces: Iterable[Space]) -> None:
        ops = list(function.walk())
        calls = [op for op in ops if isinstance(op, func.CallOp)]
        for space in spaces:
            called = [span for call in calls for span in self.of_call(call, space)]
            self._known[function, space.name] = _merged(self.of_arenas(ops, space) + called)

    def of_call(self, call: func.CallOp, space: Space) -> Ranges:
        """A callee that is not recorded yet is recursive, and may use any address."""
        callee = find_symbol(call, call.callee.string_value())
        if not isinstance(callee, func.FuncOp) or callee.is_declaration:
            return []
        return self._known.get((callee, space.name), _everything(space))

    @staticmethod
    def of_arenas(ops: Iterable[Operation], space: Space) -> Ranges:
        ranges: Ranges = []
        for op in arenas_of(ops, space):
            placed = op.placed()
            ranges += [buffer[:2] for buffer in placed]
            if len(placed) < op.arena.uses.get_length():
                size = static_bytes(op.arena.type)
                size = _UNBOUNDED if size is None else size
                ranges += [(a, min(b, size)) for a, b in _everything(space) if a < size]
        return _merged(ranges)
