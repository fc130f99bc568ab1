"""Writes a problem as `layout-cfn-1`."""

import gzip
import json
import os
from typing import Any

from layline.files import replacing
from layline.solvers.layout import Operator, Problem


def _table(op: Operator) -> dict[str, Any]:
    rows = list(zip(*op.columns, op.costs, strict=True))
    table: dict[str, Any] = {"name": op.name, "scope": list(op.variables), "rows": rows}
    if any(op.ranks):
        table["ranks"] = op.ranks
    if op.anchor:
        table["anchor"] = True
    if any(op.usages):
        table |= {"usages": op.usages, "interval": op.interval}
    return table


def format_problem(problem: Problem) -> str:
    """JSON with one table, matrix or conversion to a line."""
    lists = {
        "tables": [_table(op) for op in problem.operators],
        "matrices": problem.matrices,
        "conversions": [tensor._asdict() for tensor in problem.tensors],
    }
    fields = ['"format": "layout-cfn-1"', f'"domains": {json.dumps(problem.domains)}']
    if problem.usage_limit is not None:
        fields.append(f'"usage_limit": {problem.usage_limit}')
    for key, items in lists.items():
        fields.append(f'"{key}": [' + ",".join(f"\n  {json.dumps(x)}" for x in items) + "\n ]")
    return "{\n " + ",\n ".join(fields) + "\n}\n"


def write_problem(problem: Problem, path: str | os.PathLike[str]) -> None:
    """Compresses the file if its name ends in `.gz`."""
    data = format_problem(problem).encode()
    with replacing(path) as scratch:
        scratch.write_bytes(gzip.compress(data, mtime=0) if str(path).endswith(".gz") else data)
