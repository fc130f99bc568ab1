"""Draws charts with Matplotlib. In SVG, a mark that stands for an op links to it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from io import BytesIO
from typing import TYPE_CHECKING, Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from layline.report.units import byte_unit, format_bytes, printable, time_unit

if TYPE_CHECKING:
    from layline.report.dataflow import Node
    from layline.report.strategies import Comparison
    from layline.report.times import Times

_STYLE: dict[Any, Any] = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "layline",
    "text.parse_math": False,
    "text.usetex": False,
}
_UNDATED = {
    "svg": dict.fromkeys(("Creator", "Date", "Format", "Type")),
    "pdf": {"CreationDate": None},
}
_WIDTH = 10.0
_BLUE, _ORANGE, _GREY = "#3b76af", "#e8891d", "#9aa3ad"
_FILLS = ("#8db4dc", "#9ccf9a", "#c5aedb", "#8fd0cc", "#e3cf86", "#dba9a4", "#b5bdc6")
_MOST_SHAPES = 6000  # More are drawn as one image, which a browser still scrolls smoothly.
_SLOWEST_SHOWN = 16


class Block(NamedTuple):
    name: str
    start: float
    end: float
    bottom: float
    top: float
    node: int | None = None


class Packing(NamedTuple):
    space: str
    blocks: Sequence[Block]
    time_label: str = "time"
    capacity: int | None = None
    reserved: Sequence[tuple[int, int]] = ()

    @property
    def peak(self) -> float:
        return max((block.top for block in self.blocks), default=0)


Chart = Callable[[Figure], None]


def render(chart: Chart, format: str) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure, file = Figure(layout="constrained"), BytesIO()
        chart(figure)
        figure.savefig(file, format=format, dpi=150, metadata=_UNDATED.get(format))
    return file.getvalue()


def inline_svg(chart: Chart) -> str:
    """For a page with several charts, on which links stay within the page."""
    text = render(chart, "svg").decode()
    return re.sub(
        r'(<g) id="[^"]*"|(<a [^>]*) target="_blank"', r"\1\2", text[text.index("<svg") :]
    )


def _link(node: int | None) -> str | None:
    return None if node is None else f"#op-{node}"


def _add_blocks(axes: Axes, blocks: Sequence[Block], fills: Sequence[str]) -> None:
    corners = [
        [(b.start, b.bottom), (b.end, b.bottom), (b.end, b.top), (b.start, b.top)] for b in blocks
    ]
    outline = 0.4 if len(blocks) < 400 else 0
    shapes = PolyCollection(corners, facecolors=fills, edgecolors="#33404d", linewidths=outline)
    if len(blocks) > _MOST_SHAPES:
        shapes.set_rasterized(True)
    elif blocks:
        shapes.set_urls([_link(block.node) for block in blocks])  # pyright: ignore[reportArgumentType]
    axes.add_collection(shapes)


def _label_blocks(axes: Axes, blocks: Sequence[Block], height: float) -> None:
    """Only where a name fits. `height` is that of the axes, in inches."""
    (left, right), (low, high) = axes.get_xlim(), axes.get_ylim()
    for block in blocks:
        across = (block.end - block.start) / (right - left) * _WIDTH
        tall = abs((block.top - block.bottom) / (high - low)) * height
        if block.name and across > 0.075 * (len(block.name) + 1) and tall > 0.15:
            middle = (block.start + block.end) / 2, (block.bottom + block.top) / 2
            axes.text(*middle, printable(block.name), ha="center", va="center", size=7)


def packing_chart(packing: Packing, figure: Figure) -> None:
    """Addresses against time."""
    figure.set_size_inches(_WIDTH, 3.8)
    axes, peak, capacity = figure.add_subplot(), packing.peak, packing.capacity
    near = capacity if capacity is not None and capacity <= 2 * peak else None
    scale, unit = byte_unit(peak)
    blocks = [b._replace(bottom=b.bottom / scale, top=b.top / scale) for b in packing.blocks]
    colours = {name: number for number, name in enumerate(dict.fromkeys(b.name for b in blocks))}
    _add_blocks(axes, blocks, [_FILLS[colours[block.name] % len(_FILLS)] for block in blocks])
    for begin, end in packing.reserved:
        axes.axhspan(begin / scale, end / scale, fill=False, hatch="///", color=_GREY, linewidth=0)
    if near is not None:
        axes.axhline(near / scale, color=_ORANGE, linestyle="--", linewidth=1)
    start, end = min((b.start for b in blocks), default=0), max((b.end for b in blocks), default=0)
    axes.set_xlim(start, max(end, start + max(1, abs(start) * 1e-9)))
    axes.set_ylim(0, max(peak, near or 1) / scale * 1.03)
    axes.set(xlabel=packing.time_label, ylabel=f"address ({unit})")
    limit = "" if capacity is None else f" of {format_bytes(capacity)}"
    axes.set_title(f"{printable(packing.space, 60)}: peak {format_bytes(peak)}{limit}", loc="left")
    _label_blocks(axes, blocks, 3.1)


def timeline_chart(times: Times, nodes: Sequence[Node], figure: Figure) -> None:
    height = min(0.34 * len(times.tracks), 9.0)
    figure.set_size_inches(_WIDTH, height + 0.7)
    axes, (scale, unit) = figure.add_subplot(), time_unit(times.total, times.unit)
    blocks, fills = list[Block](), list[str]()
    for row, track in enumerate(times.tracks):
        for node, start, end in track.bars:
            name = "" if node is None else f"#{node}"
            blocks.append(Block(name, start / scale, end / scale, row - 0.4, row + 0.4, node))
            converts = node is not None and nodes[node].role == "conversion"
            fills.append(_ORANGE if converts else _FILLS[(node or 0) % len(_FILLS)])
    _add_blocks(axes, blocks, fills)
    names = [f"{printable(track.name, 30)} ({track.busy:.0%} busy)" for track in times.tracks]
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(0, times.total / scale or 1), ylim=(len(names) - 0.5, -0.5), xlabel=unit)
    _label_blocks(axes, blocks, height)


def strategies_chart(comparison: Comparison, figure: Figure) -> None:
    solved = [(each, each.solution.cost) for each in comparison.outcomes if each.solution]
    figure.set_size_inches(_WIDTH, 0.26 * len(solved) + 0.8)
    axes, names = figure.add_subplot(), [each.strategy for each, _ in solved]
    ops = [float(each.op_cost) for each, _ in solved]
    conversions = [float(cost - each.op_cost) for each, cost in solved]
    axes.barh(names, ops, color=_BLUE, label="ops")
    axes.barh(names, conversions, left=ops, color=_ORANGE, label="conversions")
    bound = "optimum" if comparison.is_proved else "lower bound"
    axes.axvline(float(comparison.bound), color="black", linewidth=1, linestyle="--", label=bound)
    axes.set(xlabel="predicted cost", xlim=(0, max(1, *(cost for _, cost in solved)) * 1.02))
    axes.invert_yaxis()
    figure.legend(loc="outside right upper")


def times_chart(times: Times, nodes: Sequence[Node], figure: Figure) -> None:
    """The slowest ops as bars, and all of them as points."""
    figure.set_size_inches(_WIDTH, 4.2)
    bars, points = figure.subplots(1, 2, width_ratios=(3, 2))
    timed = [node for node in nodes if times.actual.get(node.number)]
    timed.sort(key=lambda node: -times.actual[node.number])
    scale, unit = time_unit(times.actual[timed[0].number] if timed else 0, times.unit)
    actual = [times.actual[node.number] / scale for node in timed]
    predicted = [node.cost * times.scale / scale for node in timed]
    word, slowest = "measured" if times.is_measured else "simulated", timed[:_SLOWEST_SHOWN]
    for shift, values, colour, label in (
        (-0.2, predicted, _GREY, "predicted"),
        (0.2, actual, _BLUE, word),
    ):
        rows = [row + shift for row in range(len(slowest))]
        drawn = bars.barh(rows, values[: len(rows)], 0.4, color=colour, label=label)
        for bar, node in zip(drawn, slowest, strict=True):
            bar.set_url(_link(node.number))
    bars.set_yticks(range(len(slowest)), [f"#{n.number} {printable(n.name, 24)}" for n in slowest])
    bars.set(xlabel=unit, ylim=(max(len(slowest), 6) - 0.5, -0.6))
    bars.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    priced = [each for each in zip(predicted, actual, timed, strict=True) if each[0] > 0]
    if priced:
        xs, ys, shown = zip(*priced, strict=True)
        colours = [_ORANGE if node.role == "conversion" else _BLUE for node in shown]
        limits = min(*xs, *ys) / 2, max(*xs, *ys) * 2
        points.plot(limits, limits, color=_GREY, linewidth=1)
        points.scatter(xs, ys, 16, colours, alpha=0.7).set_urls([_link(n.number) for n in shown])
        points.set(xscale="log", yscale="log", xlim=limits, ylim=limits)
        for axis in points.xaxis, points.yaxis:
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    points.set(xlabel=f"predicted ({unit})", ylabel=f"{word} ({unit})")
