"""The ops of a function once its layouts are chosen, as plain data that outlives lowering."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from xdsl.dialects import func, tensor
from xdsl.dialects.builtin import NameLoc, StringAttr
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from layline.dialects.diagnostics import location_of
from layline.dialects.element_types import dtype_of
from layline.dialects.layout import ConvertOp, Layout, describe, layout_of, pad_is_view
from layline.dialects.tensor_types import is_tensor, shape_of, tensor_type
from layline.errors import Location
from layline.transforms.assign_layouts.observing import Assignment
from layline.transforms.bufferize.outlining import kind_of
from layline.transforms.bufferize.support import is_view
from layline.transforms.compute.kernels import outside_values

_TAG = "layline.report."


class Tensor(NamedTuple):
    type: str
    layout: Layout
    logical_bytes: int
    stored_bytes: int
    origin: int | str
    """The number of the node that makes it; else `argN` or `constant`."""

    @property
    def layout_name(self) -> str:
        if self.layout.is_row_major:
            return "row-major"
        return describe(self.layout) + (f" in {self.layout.space}" if self.layout.space else "")


class Node(NamedTuple):
    number: int
    name: str
    role: str
    """`compute`, `conversion`, `view` or `result`."""
    lines: list[Location]
    """Where its parts came from, in the order of the text."""
    place: Location | None
    inputs: list[Tensor]
    outputs: list[Tensor]
    cost: float


def read_nodes(assignment: Assignment) -> list[Node]:
    """Also marks each op's location, so that `node_number` can trace lowered ops back to it."""
    function, graph, solution, costs, sizes = assignment
    rows = zip(graph.problem.operators, solution.rows, strict=True)
    chosen = {graph.op_of([n]): operator.costs[row] for n, (operator, row) in enumerate(rows)}
    numbers: dict[Operation | Block, int] = {}

    def held(value: SSAValue) -> Tensor:
        shape, layout = sizes.shape(value), layout_of(value.type)
        size = dtype_of(value.type).itemsize
        text = "x".join("?" if n < 0 else str(n) for n in shape_of(value))
        if isinstance(value, BlockArgument):
            origin: int | str = f"arg{value.index}"
        else:
            origin = numbers.get(value.owner, "constant")
        stored = prod(layout.physical_shape(shape)) * size
        type = f"{text} {tensor_type(value).element_type}".strip()
        return Tensor(type, layout, prod(shape) * size, stored, origin)

    nodes: list[Node] = []
    for op in function.body.ops:
        if op not in chosen and not isinstance(op, ConvertOp | func.ReturnOp):
            continue
        cost: float = chosen.get(op, 0)
        if isinstance(op, ConvertOp):
            layouts = layout_of(op.source.type), layout_of(op.result.type)
            cost = costs.conversion(sizes.shape(op.source), dtype_of(op.source.type), *layouts) or 0
        numbers[op] = len(nodes)
        used = filter(is_tensor, outside_values(op))
        read = (value for value in used if not isinstance(value.owner, tensor.EmptyOp))
        inputs, outputs = list(map(held, read)), list(map(held, filter(is_tensor, op.results)))
        where = _lines_of(op), location_of(op)
        nodes.append(Node(len(nodes), kind_of(op), _role(op), *where, inputs, outputs, cost))
        op.location = NameLoc(StringAttr(f"{_TAG}{numbers[op]}"), op.location)
    return nodes


def node_number(op: Operation | None) -> int | None:
    if op is not None and isinstance(op.location, NameLoc):
        before, _, number = op.location.desc.data.partition(_TAG)
        if not before and number.isdecimal():
            return int(number)
    return None


def _role(op: Operation) -> str:
    if isinstance(op, ConvertOp):
        return "conversion"
    if is_view(op) or (isinstance(op, tensor.PadOp) and pad_is_view(op)):
        return "view"
    return "result" if isinstance(op, func.ReturnOp) else "compute"


def _lines_of(op: Operation) -> list[Location]:
    places = filter(None, map(location_of, op.walk()))
    return sorted({place[:2]: place for place in places}.values())


def nodes_by_line(nodes: Sequence[Node]) -> dict[tuple[str, int], list[Node]]:
    found: dict[tuple[str, int], list[Node]] = {}
    for node in nodes:
        for place in node.lines:
            found.setdefault((place.file, place.line), []).append(node)
    return found
