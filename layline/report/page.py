"""Fills the page's template, which escapes everything but the charts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from layline.errors import Location
from layline.report import charts
from layline.report.dataflow import Node, nodes_by_line
from layline.report.graph import draw_graph
from layline.report.padding import Saving, layout_overhead
from layline.report.strategies import Comparison
from layline.report.times import Times
from layline.report.units import format_bytes, format_time, printable


@dataclass(frozen=True)
class Report:
    file: str
    entry: str
    settings: Mapping[str, str]
    nodes: Sequence[Node]
    strategy: str
    comparison: Comparison
    times: Times | None
    packings: Sequence[charts.Packing]
    savings: Sequence[Saving]
    remarks: Sequence[tuple[Location | None, str]]
    statistics: Mapping[str, float]


def _chart(draw: Any, *data: Any) -> Markup:
    return Markup(charts.inline_svg(partial(draw, *data)))


def _finalized(value: object) -> object:
    return printable(value) if type(value) is str else value


def render_page(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("layline.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_finalized,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "bytes": format_bytes,
        "time": format_time,
        "whole": "{:,.0f}".format,
        "percent": "{:.1%}".format,
    }
    nodes, times = report.nodes, report.times
    by_line = nodes_by_line(nodes)
    places = [place for node in nodes for place in node.lines]
    places += (place for place, _ in report.remarks if place is not None)
    quoted = {place[:2]: place for place in places}
    slowest_first = sorted(
        (node for node in nodes if node.cost or (times and times.actual.get(node.number))),
        key=lambda node: -(times.actual.get(node.number, 0) if times else node.cost),
    )
    return environment.get_template("page.html").render(
        vars(report),
        drawings=draw_graph(nodes),
        source=[(quoted[key], by_line.get(key, [])) for key in sorted(quoted)],
        line_ids={key: number for number, key in enumerate(sorted(quoted))},
        slowest_first=slowest_first,
        overhead=layout_overhead(nodes),
        strategies_chart=_chart(charts.strategies_chart, report.comparison),
        times_chart=times and _chart(charts.times_chart, times, nodes),
        timeline_chart=times and times.tracks and _chart(charts.timeline_chart, times, nodes),
        packing_charts=[_chart(charts.packing_chart, packing) for packing in report.packings],
    )
