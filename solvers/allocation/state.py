"""Everything that a search reads and writes, as flat arrays of 64-bit integers."""

from typing import NamedTuple

import numpy as np

from layline.solvers.allocation.geometry import Geometry, Ints
from layline.solvers.allocation.problem import LIMIT

PLACED = 2 * LIMIT
"""The `bound` of a buffer that has an offset."""

POINT = 1024
"""Scores are fixed-point numbers, so that interpreted and compiled searches agree."""

TRAIL_ENTRY = 6


class State(NamedTuple):
    """Compiled code sees each field as a pointer. Scalars are arrays of one element."""

    # The problem. Buffers are numbered in order of `left`.
    buffers: memoryview
    sections: memoryview
    capacity: memoryview
    unit: memoryview
    grid: memoryview
    bank_size: memoryview
    reserved: memoryview
    holes: memoryview  # Whether a placed buffer can lie above an unplaced neighbour's `rest`.
    telamalloc: memoryview
    most_edges: memoryview

    # For each buffer.
    size: memoryview
    alignment: memoryview
    highest: memoryview
    first: memoryview
    last: memoryview
    left: memoryview
    right: memoryview
    fussy: memoryview  # Some multiples of the unit are not legal offsets.
    overhangs: memoryview  # A window lets it rest on a buffer that has a higher offset.
    kind: memoryview  # Buffers of one kind can trade places in a stack; -1 for none.
    log_lifetime: memoryview
    log_size: memoryview
    contention: memoryview  # The highest load in its life, in tenths of the highest of all.
    piece_start: memoryview
    edge_start: memoryview

    # For each piece.
    owner: memoryview
    begin: memoryview
    end: memoryview
    bottom: memoryview
    top: memoryview
    bulk: memoryview

    # For each edge: the neighbour's offset minus ours may not lie between -under and over.
    neighbour: memoryview
    under: memoryview
    over: memoryview
    grain: memoryview

    # The pieces in each section.
    member_start: memoryview
    members: memoryview

    # What the propagator knows.
    rest: memoryview  # A buffer's lowest free offset; once it is placed, its offset.
    bound: memoryview  # No offset below this is left. Above `rest` if it is banned from there.
    support: memoryview  # The edge that last justified a banned buffer's bound.
    following: memoryview  # The unplaced buffers are a ring, with `buffers` as its head.
    preceding: memoryview
    remaining: memoryview  # Unplaced bytes in a section.
    height: memoryview  # Nothing in a section is occupied above this.
    witness: memoryview  # The piece that last showed a section to have room.
    dirty: memoryview  # The range of sections to check again.
    conflict: memoryview  # The range of sections that explains a failure.
    failed_section: memoryview
    trail: memoryview
    trail_size: memoryview
    trail_limit: memoryview
    old_heights: memoryview
    old_heights_size: memoryview

    # What the search knows.
    attempts: memoryview  # Set to 0 to start afresh, as a new capacity requires.
    failures_left: memoryview
    random: memoryview
    rule: memoryview  # Which of a chooser's ways to choose is in use.
    score: memoryview
    blame: memoryview  # A decaying share of the score, earned by finding no room.
    blamed: memoryview  # How often that happened in this attempt.
    promoted: memoryview  # The buffer that found no room last, or -1.
    worked: memoryview  # Its offset when its stretch of time was last completed, or -1.
    candidates: memoryview
    coverage: memoryview


def _runs(starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """All of range(starts[i], starts[i] + lengths[i]) for each i, and the i of each item."""
    source = np.repeat(np.arange(len(starts)), lengths)
    return np.arange(len(source)) + (starts - lengths.cumsum() + lengths)[source], source


def _grouped(keys: Ints, count: int) -> tuple[Ints, Ints]:
    """An order that sorts `keys`, and where each key starts in it."""
    narrow = keys.astype(np.min_scalar_type(count))  # NumPy sorts narrow integers by radix.
    starts = np.append(0, np.bincount(keys, minlength=count).cumsum())
    return narrow.argsort(kind="stable"), starts


def _later_overlaps(g: Geometry) -> tuple[Ints, Ints]:
    """The pieces in order of time, and how many of those right after it each one meets."""
    order = g.begin.argsort(kind="stable")
    return order, g.begin[order].searchsorted(g.end[order]) - np.arange(1, len(order) + 1)


def table_size(g: Geometry) -> int:
    """How many edges and section members a search needs."""
    return int(2 * _later_overlaps(g)[1].sum() + (g.end - g.begin).sum())


def _edges(g: Geometry) -> dict[str, Ints]:
    order, meetings = _later_overlaps(g)
    later, earlier = _runs(np.arange(1, len(order) + 1), meetings)
    p, q = order[earlier], order[later]
    a, b, pair_grain = np.array(g.pairs, np.int64).reshape(-1, 3).T
    one, other = np.append(g.owner[p], a), np.append(g.owner[q], b)
    over = np.append(g.top[p] - g.bottom[q], g.size[a])
    under = np.append(g.top[q] - g.bottom[p], g.size[b])
    grain = np.append(np.ones_like(p), pair_grain)
    by_buffer, edge_start = _grouped(np.append(one, other), g.count)
    return {
        "edge_start": edge_start,
        "neighbour": np.append(other, one)[by_buffer],
        "over": np.append(over, under)[by_buffer],
        "under": np.append(under, over)[by_buffer],
        "grain": np.append(grain, grain)[by_buffer],
    }


def _log(values: Ints) -> Ints:
    return (np.log(np.maximum(values, 1)) * POINT).astype(np.int64)


def initial_state(g: Geometry, telamalloc: bool, seed: int) -> State:
    """The state in which nothing is placed. The buffers must be in the order of `g.phases()`."""
    count, sections = g.count, g.sections
    section_of, piece_of = _runs(g.begin, g.end - g.begin)
    by_section, member_start = _grouped(section_of, sections)
    fussy = (g.unit % g.alignment != 0) | bool(g.bank_size or len(g.reserved) > 1)
    kind = np.where(fussy | ~g.alive, -1, g.first * (sections + 1) + g.last)
    kind[[*g.pinned, *g.gapped, *(index for pair in g.pairs for index in pair[:2])]] = -1
    edges = _edges(g)
    trail_limit = TRAIL_ENTRY * 64 * count

    fields: dict[str, object] = {
        name: getattr(g, name) for name in State._fields if hasattr(g, name)
    }
    fields |= edges
    fields |= dict.fromkeys(("score", "blame", "blamed", "candidates"), np.zeros(count))
    fields |= dict.fromkeys(("rest", "bound"), g.bounds[0])
    fields |= dict.fromkeys(
        ("capacity", "trail_size", "old_heights_size", "attempts", "failures_left", "rule"), 0
    )
    fields |= {
        "holes": bool(telamalloc or g.pinned or g.gapped or g.problem.bank_separations),
        "buffers": count,
        "telamalloc": telamalloc,
        "most_edges": np.diff(edges["edge_start"]).max(),
        "highest": g.bounds[1],
        "left": g.reach[0],
        "right": g.reach[1],
        "fussy": fussy,
        "overhangs": np.bincount(g.owner[g.bottom > 0], minlength=count),
        "kind": kind,
        "log_lifetime": _log(g.upper - g.lower),
        "log_size": _log(g.size),
        "contention": g.busiest // (g.load.max() // 10 + 1),
        "member_start": member_start,
        "members": piece_of[by_section],
        "support": edges["edge_start"][:-1],
        "following": np.roll(np.arange(count + 1), -1),
        "preceding": np.roll(np.arange(count + 1), 1),
        "remaining": g.load,
        "height": np.full(sections, g.reserved[:-1].max(initial=0)),
        "witness": np.full(sections, -1),
        "dirty": (0, sections),
        "conflict": (0, 0),
        "failed_section": -1,
        "trail": np.zeros(trail_limit, np.int64),
        "trail_limit": trail_limit,
        "old_heights": np.zeros_like(section_of),
        "random": seed * 2654435761 % ((1 << 31) - 2) + 1,
        "promoted": -1,
        "worked": np.full(count, -1),
        "coverage": np.zeros(sections + 1),
    }
    return State(
        **{name: np.array(value, np.int64, ndmin=1).data for name, value in fields.items()}
    )
