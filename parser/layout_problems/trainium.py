"""Reads the Trainium compiler's dumps that come with "Tensor Seeks Layout"."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from layline.errors import LaylineError, Location
from layline.solvers.layout import Problem, ProblemBuilder, Row
from layline.solvers.layout.problem import MAX_COST

FORBIDDEN = 10**17
MAX_LAYOUT_PAIRS = 1 << 24
"""Summed over tensors. Each pair is a cell of a matrix, whether or not the file lists it."""

_SECTIONS = {
    "operator_costs": "operator;configuration;cost",
    "tensor_layouts": "operator;configuration;tensor;layout;P or C",
    "tensor_transpose_costs": "tensor;from;to;cost",
}
_IGNORED = ("objective", "edges", "operator_selection")


class _Record(NamedTuple):
    fields: list[str]
    location: Location

    def error(self, message: str, field: int = 0) -> LaylineError:
        column = 1 + sum(len(text) + 1 for text in self.location.source_line.split(";")[:field])
        return LaylineError(message, self.location._replace(column=column))

    def cost(self) -> int:
        text = self.fields[-1]
        if not (text.isdecimal() and len(text) < 20 and int(text) <= MAX_COST):
            message = "a cost must be a whole number from 0 to 2^63 - 1"
            raise self.error(message, len(self.fields) - 1)
        return int(text)


def _sections(text: str, file: str) -> dict[str, list[_Record]]:
    sections: dict[str, list[_Record]] = {}
    name = None
    lines = text.splitlines()
    for number, line in enumerate(lines, 1):
        bare = line.strip().rstrip("; \t")
        record = _Record([f.strip() for f in bare.split(";")], Location(file, number, 1, line))
        if bare.startswith("#"):
            title = bare[1:].strip().lower()
            if title in _SECTIONS or title in _IGNORED:  # Anything else is a comment.
                name = title
                sections.setdefault(name, [])
        elif bare and name in _SECTIONS:
            if len(record.fields) != _SECTIONS[name].count(";") + 1:
                raise record.error(f"expected {_SECTIONS[name]}")
            sections[name].append(record)
    if not sections:
        message = "expected layout-cfn-1 or IOPDDL JSON, or a dump with '# operator_costs'"
        raise LaylineError(message, Location(file, 1, 1, lines[0] if lines else ""))
    for name in _SECTIONS:
        if name not in sections:
            raise LaylineError(f"the section '# {name}' is missing", Location(file, len(lines)))
    return sections


def _unique_costs(records: list[_Record]) -> Iterator[_Record]:
    seen: dict[tuple[str, ...], _Record] = {}
    for record in records:
        first = seen.setdefault(tuple(record.fields[:-1]), record)
        if first is record:
            yield record
        elif first.cost() != record.cost():
            raise record.error(f"line {first.location.line} gives this another cost")


def read_trainium(text: str, file: str) -> Problem:
    """Rows keep the order of the file, and a tensor's layouts that of their first mention."""
    sections = _sections(text, file)
    configurations: dict[str, dict[str, _Record]] = defaultdict(dict)
    for record in _unique_costs(sections["operator_costs"]):
        configurations[record.fields[0]][record.fields[1]] = record

    layouts: dict[str, dict[str, int]] = defaultdict(dict)
    producers: dict[str, str] = {}
    # By operator, then role and tensor, then configuration: the distinct layouts asked for.
    ports: dict[str, dict[tuple[str, str], dict[str, list[int]]]] = defaultdict(dict)
    pairs = 0
    for record in sections["tensor_layouts"]:
        op, configuration, tensor, layout, role = record.fields
        role = role.upper()
        if configuration not in configurations.get(op, ()):
            raise record.error(f"'# operator_costs' has no line for {op};{configuration}")
        if role not in ("P", "C"):
            raise record.error("expected P (producer) or C (consumer)", 4)
        if layout not in layouts[tensor]:
            pairs += 2 * len(layouts[tensor]) + 1
        if pairs > MAX_LAYOUT_PAIRS:
            raise record.error(f"the tensors have over {MAX_LAYOUT_PAIRS:,} pairs of layouts", 3)
        index = layouts[tensor].setdefault(layout, len(layouts[tensor]))
        asked = ports[op].setdefault((role, tensor), {}).setdefault(configuration, [])
        if index not in asked:
            asked.append(index)
        if role == "P" and (producers.setdefault(tensor, op) != op or len(asked) > 1):
            raise record.error(f"{tensor} is already produced by {producers[tensor]}", 2)

    costs = {
        tuple(record.fields[:3]): record.cost()
        for record in _unique_costs(sections["tensor_transpose_costs"])
    }
    builder, tensors = ProblemBuilder(), {}
    for tensor, names in layouts.items():
        matrix = [
            [costs.get((tensor, a, b), 0 if a == b else FORBIDDEN) for b in names] for a in names
        ]
        allowed = [[cost if cost < FORBIDDEN else None for cost in row] for row in matrix]
        tensors[tensor] = builder.tensor(tensor, allowed)

    for op, records in configurations.items():
        rows = [Row([], record.cost()) for record in records.values()]
        operands: dict[str, list[int]] = {"C": [], "P": []}
        columns = []
        for (role, tensor), asked in sorted(ports[op].items(), key=lambda port: port[0][0]):
            for configuration, record in records.items():
                if configuration not in asked:
                    raise record.error(f"this configuration gives {tensor} no layout", 1)
            for use in range(max(map(len, asked.values()))):
                operands[role].append(tensors[tensor])
                columns.append([asked[name][use % len(asked[name])] for name in records])
        rows = [row._replace(layouts=[c[r] for c in columns]) for r, row in enumerate(rows)]
        builder.operator(op, operands["C"], operands["P"], [r for r in rows if r.cost < FORBIDDEN])

    for tensor, names in layouts.items():
        if tensor not in producers:  # An input of the graph arrives in whichever layout suits.
            rows = [Row([layout], 0) for layout in range(len(names))]
            builder.operator(f"input {tensor}", [], [tensors[tensor]], rows)
    return builder.build()
