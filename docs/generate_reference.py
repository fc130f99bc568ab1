"""Writes reference.md from the definitions of the registered passes and dialects."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xdsl.ir import Dialect
from xdsl.irdl import OptAttributeDef, OptPropertyDef, Variadicity

from layline.plugin import DIALECTS, PASSES
from layline.transforms.pipelines import Pipeline

_HEAD = """\
# Reference: passes and dialects

`python docs/generate_reference.py` writes this page from the definitions. Give a pass its options
as in `layline-opt -p 'layline-assign-layouts{target=cpu strategy=greedy}'`. In a list of operands
or attributes, `?` marks an optional one and `...` any number."""

_EXAMPLE_START = re.compile(r"\s|[%#^]|\w+\.\w+[ (]")


def _link(name: str) -> str:
    return f"[`{name}`](#{name.replace('.', '')})"


def _documentation(definition: type) -> Iterator[str]:
    """The docstring's paragraphs, with those that are IR or tables set as code."""
    text = definition.__doc__ or ""
    if text.startswith(f"{definition.__name__}("):  # A dataclass's stand-in for a docstring.
        return
    for number, paragraph in enumerate(filter(None, inspect.cleandoc(text).split("\n\n"))):
        is_code = number and _EXAMPLE_START.match(paragraph)
        yield f"```\n{textwrap.dedent(paragraph)}\n```" if is_code else paragraph


def _summary(definition: type) -> str:
    return " ".join(next(_documentation(definition), "").split()).replace("|", r"\|")


def _type_name(annotation: Any) -> str:
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    text = re.sub(r"tuple\[(\w+), \.\.\.\]", r"list of \1", text.replace(" | None", ""))
    return text.replace(" | ", " or ")


def _default(value: object) -> str:
    if value is dataclasses.MISSING:
        return "required"
    if value is None or value == ():
        return ""
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def _pass(name: str, definition: Any) -> Iterator[str]:
    yield f"### `{name}`"
    yield from _documentation(definition)
    fields = [field for field in dataclasses.fields(definition) if field.init]
    if issubclass(definition, Pipeline):
        steps = ", ".join(_link(step.name) for step in definition().passes())
        yield textwrap.fill(f"Runs {steps}.", 100, break_long_words=False, break_on_hyphens=False)
    if fields:
        rows = (f"| `{f.name}` | {_type_name(f.type)} | {_default(f.default)} |" for f in fields)
        yield "\n".join(["| Option | Type | Default |", "|---|---|---|", *rows])


def _member(name: str, definition: object) -> str:
    count = getattr(definition, "variadicity", Variadicity.SINGLE)
    if count is Variadicity.OPTIONAL or isinstance(definition, OptAttributeDef | OptPropertyDef):
        return f"`{name}?`"
    return f"`{name}`" if count is Variadicity.SINGLE else f"`{name}...`"


def _op(op: Any) -> Iterator[str]:
    yield f"#### `{op.name}`"
    yield from _documentation(op)
    definition = op.get_irdl_definition()
    attributes = {**definition.properties, **definition.attributes}
    parts = {
        "Operands": definition.operands,
        "Attributes": [each for each in attributes.items() if "SegmentSizes" not in each[0]],
        "Results": definition.results,
        "Regions": definition.regions,
    }
    lines = [
        f"- {title}: {', '.join(_member(*member) for member in members)}"
        for title, members in parts.items()
        if members
    ]
    if definition.assembly_format:
        lines.append(f"- Syntax: `` {definition.assembly_format.replace('``', '')} ``")
    if lines:
        yield "\n".join(lines)


def _dialect(dialect: Dialect) -> Iterator[str]:
    yield f"### `{dialect.name}`"
    for attribute in dialect.attributes:
        yield f"#### `#{attribute.name}`"
        yield from _documentation(attribute)
    for op in dialect.operations:
        yield from _op(op)


def reference() -> str:
    passes = {name: load() for name, load in PASSES.items()}
    dialects = [DIALECTS[name]() for name in sorted(DIALECTS)]
    summaries = (f"| {_link(name)} | {_summary(each)} |" for name, each in passes.items())
    contents = (
        f"| {_link(dialect.name)} | {', '.join(_link(op.name) for op in dialect.operations)} |"
        for dialect in dialects
    )
    blocks = [_HEAD, "## Passes", "\n".join(["| Pass | What it does |", "|---|---|", *summaries])]
    blocks += (block for name, each in passes.items() for block in _pass(name, each))
    blocks += "## Dialects", "\n".join(["| Dialect | Ops |", "|---|---|", *contents])
    blocks += (block for dialect in dialects for block in _dialect(dialect))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference(), encoding="utf-8")
