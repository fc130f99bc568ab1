"""Reads `layout-cfn-1`."""

from itertools import chain

from layline.parser.layout_problems.document import Document, Path, are_numbers
from layline.solvers.layout import Operator, Problem, Tensor
from layline.solvers.layout.problem import MAX_COST, Matrix

MAX_LAYOUTS = 1 << 16
MAX_LAYOUTS_IN_ALL = 1 << 25


def _operator(document: Document, index: int, domains: list[int]) -> Operator:
    path = ("tables", index)
    scope = document.numbers((*path, "scope"), below=len(domains))
    rows, width = document.items((*path, "rows")), len(scope) + 1
    if not (
        set(map(type, rows)) == {list}
        and set(map(len, rows)) == {width}
        and are_numbers(list(chain.from_iterable(rows)))
    ):
        rows = [document.numbers((*path, "rows", r), width) for r in range(len(rows))]
    *columns, costs = zip(*rows, strict=True) if rows else [()] * width
    for position, (variable, column) in enumerate(zip(scope, columns, strict=True)):
        if column and max(column) >= domains[variable]:
            document.number((*path, "rows", column.index(max(column)), position), domains[variable])
    table = document.get(path)
    op = Operator(f"table {index}", scope, columns, costs)
    if len(table) == 2:
        return op
    op = op._replace(
        name=document.get((*path, "name"), str, op.name),
        anchor=document.get((*path, "anchor"), bool, False),
    )
    if "ranks" in table:
        op = op._replace(ranks=document.numbers((*path, "ranks"), len(rows), least=-MAX_COST))
    if "usages" in table:
        start, end = document.numbers((*path, "interval"), 2)
        if end < start:
            raise document.error((*path, "interval"), "ends before it starts")
        usages = document.numbers((*path, "usages"), len(rows))
        op = op._replace(usages=usages, interval=(start, end))
    elif "interval" in table:
        raise document.error(path, 'has an "interval", but lacks "usages"')
    return op


def _matrix(document: Document, path: Path) -> Matrix:
    rows = document.items(path)
    width = len(document.items((*path, 0))) if rows else 0
    return [
        [
            None if cost is None else document.number((*path, i, j))
            for j, cost in enumerate(document.items((*path, i), width))
        ]
        for i in range(len(rows))
    ]


def _tensor(document: Document, index: int, domains: list[int], matrices: list[Matrix]) -> Tensor:
    path = ("conversions", index)
    tensor = Tensor(
        document.get((*path, "name"), str, f"conversion {index}"),
        document.number((*path, "source"), len(domains)),
        document.numbers((*path, "uses"), below=len(domains)),
        document.number((*path, "matrix"), len(matrices)),
    )
    matrix = matrices[tensor.matrix]
    height, width = domains[tensor.source], max([domains[v] for v in tensor.uses], default=0)
    if len(matrix) < height or len(matrix[0]) < width:
        raise document.error((*path, "matrix"), f"must name a matrix of {height} x {width} costs")
    return tensor


def read_cfn(document: Document) -> Problem:
    if document.get(("format",), str, "layout-cfn-1") != "layout-cfn-1":
        raise document.error(("format",), 'must be "layout-cfn-1"')
    domains = document.numbers(("domains",), below=MAX_LAYOUTS + 1, least=1)
    if sum(domains) > MAX_LAYOUTS_IN_ALL:
        raise document.error(("domains",), f"may add up to {MAX_LAYOUTS_IN_ALL:,} at most")
    operators = [_operator(document, i, domains) for i in range(len(document.items(("tables",))))]
    owners: dict[int, Operator] = {}
    for index, op in enumerate(operators):
        for position, variable in enumerate(op.variables):
            if variable in owners:
                message = f"is already a variable of {owners[variable].name}"
                raise document.error(("tables", index, "scope", position), message)
            owners[variable] = op
    if len(owners) < len(domains):
        orphan = next(v for v in range(len(domains)) if v not in owners)
        raise document.error(("domains", orphan), "is a variable that no table's scope lists")
    count = len(document.items(("matrices",)))
    matrices = [_matrix(document, ("matrices", i)) for i in range(count)]
    count = len(document.items(("conversions",)))
    tensors = [_tensor(document, i, domains, matrices) for i in range(count)]
    document.refuse_misspelt((), "usage_limit")
    limited = document.get(("usage_limit",), default=None) is not None
    limit = document.number(("usage_limit",)) if limited else None
    return Problem(domains, operators, tensors, matrices, limit)
