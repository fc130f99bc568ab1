"""Places the dataflow graph with Graphviz. The page's template draws it."""

from collections.abc import Sequence
from textwrap import wrap
from typing import NamedTuple

import pygraphviz

from layline.report.dataflow import Node

_POINTS_PER_INCH = 72
_LETTER_WIDTH, _LINE_HEIGHT, _MARGIN = 6.7, 14, 6  # Of the template's monospaced labels.
_LONGEST_LINE = 52
_MOST_ARGUMENTS = 12  # Beyond this they are weights, which would bury the graph.
_NODES_PER_PART = 300  # Graphviz's time grows faster than the graph does.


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
    """A long function is drawn in parts, each repeating the earlier nodes that it reads."""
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
    graph = pygraphviz.AGraph(directed=True, nodesep=0.2, ranksep=0.3, nslimit=20)
    boxes: dict[int | str, Box] = {}

    def add(key: int | str, lines: Sequence[str], role: str) -> None:
        width = max(map(len, lines)) * _LETTER_WIDTH + 2 * _MARGIN
        height = len(lines) * _LINE_HEIGHT + _MARGIN
        boxes[key] = Box(0, 0, width, height, lines, role, key if isinstance(key, int) else None)
        size = {"width": width / _POINTS_PER_INCH, "height": height / _POINTS_PER_INCH}
        graph.add_node(key, label="", shape="box", fixedsize=True, **size)

    for node in nodes:
        add(node.number, _label(node), node.role)
        for each in node.inputs:
            if (origin := each.origin) in arguments or isinstance(origin, int):
                if origin not in boxes:
                    name = origin if isinstance(origin, str) else f"from #{origin}"
                    add(origin, [name, each.type], "input")
                graph.add_edge(origin, node.number, arrowhead="none")
    graph.layout("dot")
    _, _, width, height = map(float, graph.graph_attr["bb"].split(","))

    def point(text: str) -> tuple[float, float]:
        x, y = map(float, text.split(","))
        return round(x, 1), round(height - y, 1)

    placed = []
    for key, box in boxes.items():
        x, y = point(graph.get_node(key).attr["pos"])
        placed.append(box._replace(x=x - box.width / 2, y=y - box.height / 2))
    edges = []
    for edge in graph.edges():
        first, *curves = ("{},{}".format(*point(each)) for each in edge.attr["pos"].split())
        edges.append(f"M{first}C{' '.join(curves)}")
    return Drawing(width, height, placed, edges)
