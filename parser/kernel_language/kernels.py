"""Checks a kernel's signature, statements and schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from layline.dialects.ragged import MAX_MULTIPLE, Schedule
from layline.parser.kernel_language.declarations import (
    Formula,
    Size,
    Tensor,
    declared,
    parts_of,
    show,
    stored_dims,
    whole_number,
)
from layline.parser.kernel_language.names import Names
from layline.parser.kernel_language.nodes import Node
from layline.parser.kernel_language.steps import Statement, Step
from layline.parser.kernel_language.terms import Index

_SWITCHES = {"loops": "fuse_loops", "ops": "fuse_horizontally"}


@dataclass
class Kernel:
    node: Node
    parameters: list[Tensor]
    results: list[Tensor]
    steps: list[Step] = field(default_factory=list)
    schedule: Schedule = field(default_factory=Schedule)
    along: dict[Size, Schedule] = field(default_factory=dict)
    """The schedule of each ragged size that has one."""


def check_kernel(node: Node, constants: Sequence[Node]) -> Kernel:
    names = Names(constants)
    parameters, results, body, schedule = node.children
    taken, given = (
        [declared(n, names.constants) for n in p.children] for p in (parameters, results)
    )
    kernel = Kernel(node, taken, given)
    for tensor in kernel.parameters:
        names.add_parameter(tensor)
    for tensor in kernel.parameters:
        for _, size in stored_dims(tensor):
            if isinstance(size, Formula) and size.kind == "symbol":
                if size.name in names.tensors:
                    raise tensor.node.error(f"'{size.name}' is a parameter, so it cannot be a size")
                names.symbols.add(size.name)
    for tensor in (*kernel.parameters, *kernel.results):
        _check_sizes(tensor, names)
    waiting: dict[str, Tensor] = {}
    for tensor in kernel.results:
        if tensor.name in waiting or tensor.name in names:
            raise tensor.node.error(f"'{tensor.name}' is already defined")
        waiting[tensor.name] = tensor
    indices: list[Index] = []
    for each in body.children:
        names.claim(each)
        statement = Statement(each, waiting.pop(each.text, None), names, kernel.steps)
        names.tensors[each.text] = statement.result
        indices += statement.indices.bound.values()
    for tensor in waiting.values():
        raise tensor.node.error(f"the result '{tensor.name}' is never assigned")
    _Directives(kernel, indices).apply(schedule.children)
    return kernel


def _check_sizes(tensor: Tensor, names: Names) -> None:
    if tensor.fused and tensor.label in names:
        raise tensor.node.error(f"the name '{tensor.label}' is taken, so it cannot number slices")
    for size in tensor.shape:
        names.check_size(size, tensor.node)
        for part in parts_of(size):
            if part.kind == "entry" and names.tensors[part.name].shape != tensor.shape[:1]:
                lengths, count = names.tensors[part.name], show(tensor.shape[0])
                raise tensor.node.error(
                    f"'{tensor.name}' has {count} slices, but lengths '{lengths}'"
                )


class _Directives:
    def __init__(self, kernel: Kernel, indices: Sequence[Index]) -> None:
        self.kernel, self.indices = kernel, indices
        self.given: set[tuple[Size | None, str]] = set()

    def apply(self, directives: Sequence[Node]) -> None:
        for node in directives:
            if node.kind == "parallel":
                self._parallel(node)
            elif node.kind == "fuse":
                (state,) = node.children
                if node.text not in _SWITCHES or state.text not in ("on", "off"):
                    raise node.error("expected 'fuse loops' or 'fuse ops', then 'on' or 'off'")
                self._set(node, None, _SWITCHES[node.text], state.text == "on")
            else:
                self._multiple(node)

    def _named(self, node: Node) -> list[Index]:
        found = [index for index in self.indices if index.name == node.text]
        if not found:
            known = ", ".join(sorted({index.name for index in self.indices}))
            raise node.error(f"the kernel has no index '{node.text}'; its indices are {known}")
        return found

    def _parallel(self, node: Node) -> None:
        first, *_ = (self._named(name) for name in node.children[0].children)
        if {step.batch for step in self.kernel.steps}.isdisjoint(first):
            message = (
                "threads share ragged slices, so the first index must be one that chooses them"
            )
            raise node.children[0].children[0].error(message)
        if node.text not in ("work", "index"):
            raise node.error("expected 'work' or 'index'")
        self._set(node, None, "balance", node.text == "work")

    def _multiple(self, node: Node) -> None:
        sizes = dict.fromkeys(index.size for index in self._named(node) if index.batch)
        if not sizes:
            raise node.error(f"'{node.text}' is not ragged; dense loops need no schedule")
        if not 1 <= (multiple := whole_number(node.children[0])) <= MAX_MULTIPLE:
            raise node.children[0].error(f"expected a number from 1 to {MAX_MULTIPLE}")
        for size in sizes:
            schedule = self._set(node, size, node.kind, multiple)
            if (size, "pad_storage") in self.given and schedule.pad_storage % schedule.pad_loops:
                raise node.error(
                    f"a loop padded to {schedule.pad_loops} would run beyond storage padded to "
                    f"{schedule.pad_storage}; the storage needs a multiple of {schedule.pad_loops}"
                )

    def _set(self, node: Node, size: Size | None, setting: str, value: int) -> Schedule:
        kernel = self.kernel
        schedule = kernel.schedule if size is None else kernel.along.get(size, Schedule())
        if (size, setting) in self.given and getattr(schedule, setting) != value:
            subject = "" if size is None else f" for {show(size)}"
            raise node.error(f"this contradicts an earlier line of the schedule{subject}")
        self.given.add((size, setting))
        schedule = schedule._replace(**{setting: value})
        if size is None:
            kernel.schedule = schedule
        else:
            kernel.along[size] = schedule
        return schedule
