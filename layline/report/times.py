"""Turns a target's timeline into a time for each op, and into bars that can be drawn."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

from layline.report.dataflow import Node, node_number
from layline.transforms.target.timeline import Timeline

_MOST_RUNS, _MOST_SECONDS = 15, 2.0
_FINEST_GAP = 1 / 1500  # Of the whole run: about a pixel.


class Bar(NamedTuple):
    node: int | None
    start: float
    end: float


class Track(NamedTuple):
    name: str
    bars: list[Bar]
    busy: float


class Times(NamedTuple):
    unit: str
    total: float
    actual: dict[int | None, float]
    """By node. None stands for work that no node accounts for."""
    scale: float
    """Converts a cost to the unit. For seconds it is fitted, so that the totals agree."""
    tracks: list[Track]

    @property
    def is_measured(self) -> bool:
        return self.unit == "seconds"


def repeat(run: Callable[[], Timeline | None]) -> list[Timeline]:
    """A simulation is exact, so it runs once. A measurement repeats, after a run to warm up."""
    if (first := run()) is None or first.unit != "seconds":
        return [] if first is None else [first]
    deadline, runs = time.monotonic() + _MOST_SECONDS, list[Timeline]()
    while not runs or (len(runs) < _MOST_RUNS and time.monotonic() < deadline):
        runs.append(run() or first)
    return runs


def read_times(runs: Sequence[Timeline], nodes: Sequence[Node]) -> Times:
    """Each op's median time, with the tracks of the run of median length."""
    each = sorted(map(_read_run, runs), key=lambda times: times.total)
    typical = each[(len(each) - 1) // 2]
    actual = {node: median(run.actual.get(node, 0.0) for run in each) for node in typical.actual}
    scale = sum(actual.values()) / (sum(node.cost for node in nodes) or 1)
    return typical._replace(actual=actual, scale=scale if typical.is_measured else 1.0)


def _read_run(timeline: Timeline) -> Times:
    """Where ops overlap, each is charged from the end of the one before it to its own end."""
    total = max((span.start + span.duration for span in timeline.spans), default=0.0)
    numbers = {op: node_number(op) for op in {span.op for span in timeline.spans}}
    bars: dict[str, list[Bar]] = {span.track: [] for span in timeline.spans}
    busy = dict.fromkeys(bars, 0.0)
    ends: dict[int | tuple[float], float] = {}
    for track, op, start, duration in sorted(timeline.spans, key=lambda span: span.start):
        node, own, end = numbers[op], bars[track], start + duration
        key = (end,) if node is None else node
        ends[key] = max(end, ends.get(key, 0.0))
        busy[track] += duration
        if own and own[-1].node == node and start - own[-1].end <= total * _FINEST_GAP:
            own[-1] = own[-1]._replace(end=max(end, own[-1].end))
        else:
            own.append(Bar(node, start, end))
    actual: dict[int | None, float] = {}
    previous = 0.0
    for key, end in sorted(ends.items(), key=lambda item: item[1]):
        node = key if isinstance(key, int) else None
        actual[node] = actual.get(node, 0.0) + end - previous
        previous = end
    tracks = [Track(name, own, busy[name] / (total or 1)) for name, own in bars.items()]
    return Times(timeline.unit, total, actual, 1.0, tracks)
