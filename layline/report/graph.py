"""Places the dataflow graph with Graphviz. The page's template draws it."""

from collections.abc import Sequence
from textwrap import wrap
from typing import Any, NamedTuple, cast

import pygraphviz

from layline.report.dataflow import Node

_POINTS_PER_INCH = 72
_LETTER_WIDTH, _LINE_HEIGHT, _MARGIN = 6.7, 14, 6  # Of the template's monospaced labels.
_LONGEST_LINE = 52
_MOST_ARGUMENTS = 12  # Beyond this they are weights, which would bury the graph.
_LONGEST_EDGE = 24  # In nodes. Long edges are hard to follow, and very slow to lay out.
_NODES_PER_PART = 100  # Graphviz's time grows faster than the graph does.


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    lines: Sequence[str]
    role: str
    node: int | None


class Drawing(NamedTuple):
    width: float
    height: float
    boxes: list[Box]
    edges: list[str]
    """The data of SVG paths."""


def draw_graph(nodes: Sequence[Node]) -> list[Drawing]:
    """A long function is drawn in parts. A small box stands in for a node that is far away."""
    origins = {each.origin for node in nodes for each in node.inputs}
    arguments = {each for each in origins if isinstance(each, str) and each != "constant"}
    shown = arguments if len(arguments) <= _MOST_ARGUMENTS else set()
    starts = range(0, len(nodes), _NODES_PER_PART)
    return [_draw_part(nodes[start : start + _NODES_PER_PART], shown) for start in starts]


def _label(node: Node) -> list[str]:
    title = f"#{node.number} {node.name}"
    if node.role == "conversion" and isinstance(origin := node.inputs[0].origin, str):
        title += f" {origin}"
    if node.place is not None and node.place.line:
        title += f", line {node.place.line}"
    texts = (text for each in node.outputs for text in (each.type, each.layout_name))
    return [title, *(line for text in texts for line in wrap(text, _LONGEST_LINE))]


def _draw_part(nodes: Sequence[Node], arguments: set[str]) -> Drawing:
    graph = cast(
        Any, pygraphviz.AGraph(directed=True, nodesep=0.2, ranksep=0.3, nslimit=4)
    )  # Untyped.
    boxes: list[Box] = []
    latest: dict[int | str, tuple[int, int]] = {}
    """For each origin, the box that stands for it and the node beside which that was added."""

    def add(origin: int | str, lines: Sequence[str], role: str, beside: Node) -> None:
        width = max(map(len, lines)) * _LETTER_WIDTH + 2 * _MARGIN
        height = len(lines) * _LINE_HEIGHT + _MARGIN
        size = {"width": width / _POINTS_PER_INCH, "height": height / _POINTS_PER_INCH}
        graph.add_node(len(boxes), label="", shape="box", fixedsize=True, **size)
        latest[origin] = len(boxes), beside.number
        number = origin if isinstance(origin, int) else None
        boxes.append(Box(0, 0, width, height, lines, role, number))

    for node in nodes:
        add(node.number, _label(node), node.role, node)
        for each in node.inputs:
            if (origin := each.origin) in arguments or isinstance(origin, int):
                if origin not in latest or node.number - latest[origin][1] > _LONGEST_EDGE:
                    name = origin if isinstance(origin, str) else f"from #{origin}"
                    add(origin, [name, each.type], "input", node)
                graph.add_edge(latest[origin][0], latest[node.number][0], arrowhead="none")
    graph.layout("dot")
    _, _, width, height = map(float, graph.graph_attr["bb"].split(","))

    def point(text: str) -> tuple[float, float]:
        x, y = map(float, text.split(","))
        return round(x, 1), round(height - y, 1)

    placed = []
    for key, box in enumerate(boxes):
        x, y = point(graph.get_node(key).attr["pos"])
        placed.append(box._replace(x=x - box.width / 2, y=y - box.height / 2))
    edges = []
    for edge in graph.edges():
        first, *curves = ("{},{}".format(*point(each)) for each in edge.attr["pos"].split())
        edges.append(f"M{first}C{' '.join(curves)}")
    return Drawing(width, height, placed, edges)
