"""The types of a kernel's tensors, whose sizes are expressions."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from xdsl.dialects.builtin import AnyFloat, IntegerType, bf16, f16, f32, f64, i1, i8, i16, i32, i64

from layline.parser.kernel_language.nodes import Node

DECLARED = "ragged.declared"
"""The attribute in which each argument and result of a kernel keeps its declaration."""

Element = AnyFloat | IntegerType
ELEMENTS: dict[str, Element] = {
    **{str(element): element for element in (f32, f64, bf16, f16, i8, i16, i32, i64)},
    "bool": i1,
}

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
}
MAX_RANK = 16
_MAX_SIZE = 1 << 40


class Formula(NamedTuple):
    """A size that is known only when the kernel runs.

    Its kind is `symbol`, `slice` (the slice's number), `entry` (in a list of lengths) or an
    operator.
    """

    kind: str
    name: str = ""
    operands: tuple[Size, ...] = ()


Size = int | Formula


def parts_of(size: Size) -> Iterator[Formula]:
    if isinstance(size, Formula):
        yield size
        for operand in size.operands:
            yield from parts_of(operand)


def is_ragged(size: Size) -> bool:
    return any(part.kind in ("slice", "entry") for part in parts_of(size))


def show(size: Size, label: str = "b") -> str:
    if isinstance(size, int):
        return str(size)
    if size.operands:
        shown = (
            f"({show(each, label)})"
            if isinstance(each, Formula) and each.operands
            else show(each, label)
            for each in size.operands
        )
        return f" {size.kind} ".join(shown)
    return {"symbol": size.name, "slice": label, "entry": f"{size.name}[{label}]"}[size.kind]


def whole_number(node: Node) -> int:
    if not node.text.isdigit() or len(node.text) > 18:
        raise node.error(f"expected a whole number of up to 18 digits, not {node.text[:40]}")
    return int(node.text)


def size_of(node: Node, constants: Mapping[str, float], label: str | None) -> Size:
    """`label` is the name of the slice's number."""
    match node.kind, node.children:
        case "number", _:
            return whole_number(node)
        case "name", _ if node.text == label:
            return Formula("slice")
        case "name", _ if node.text not in constants:
            return Formula("symbol", node.text)
        case "name", _ if isinstance(number := constants[node.text], int):
            return number
        case "read", (Node(kind="name", text=index),) if index == label:
            return Formula("entry", node.text)
        case "read", _:
            example = f"f32[b: B, {node.text}[b]]"
            raise node.error(f"a length must be indexed by the first dimension, as in {example}")
        case "binary", _ if node.text in OPERATORS:
            left, right = (size_of(child, constants, label) for child in node.children)
            if node.text == "//" and not (isinstance(right, int) and right > 0):
                raise node.error("a size can be divided only by a positive constant")
            if not (isinstance(left, int) and isinstance(right, int)):
                return Formula(node.text, operands=(left, right))
            if abs(folded := OPERATORS[node.text](left, right)) <= _MAX_SIZE:
                return folded
            raise node.error("this size is too large")
    raise node.error("a size is made of whole numbers, names, lengths and + - * //")


@dataclass(frozen=True, eq=False)
class Tensor:
    """A scalar parameter has no `dims`."""

    name: str
    element: Element
    dims: tuple[Size, ...] | None
    node: Node
    label: str = "b"

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.dims or ()

    @property
    def fused(self) -> int:
        """How many of a slice's dimensions its storage fuses: all up to the last ragged one."""
        return max((dim for dim, size in enumerate(self.shape) if is_ragged(size)), default=0)

    def __str__(self) -> str:
        element = next(name for name, each in ELEMENTS.items() if each == self.element)
        sizes = ", ".join(show(size, self.label) for size in self.shape)
        shape = f"[{self.label}: {sizes}]" if self.fused else f"[{sizes}]"
        return f"{self.name}: {element}{'' if self.dims is None else shape}"


def stored_dims(tensor: Tensor) -> list[tuple[int, Size]]:
    """The axes of the tensor's storage that show one of its sizes, with those sizes."""
    axes = list(enumerate(tensor.shape[tensor.fused :]))
    return axes[1:] if tensor.fused else axes


def declared(node: Node, constants: Mapping[str, float]) -> Tensor:
    element, *shape = node.children
    if element.text not in ELEMENTS:
        raise element.error(f"unknown type '{element.text}'; the types are {', '.join(ELEMENTS)}")
    if not shape:
        return Tensor(node.text, ELEMENTS[element.text], None, node)
    written, label = list(shape[0].children), None
    if len(written) > MAX_RANK:
        raise node.error(f"a tensor may have {MAX_RANK} dimensions at most")
    dims: list[Size] = []
    for dim, each in enumerate(written):
        if each.kind == "labelled" and dim:
            raise each.error("only the first dimension can have a name for lengths to depend on")
        size = size_of(each.children[0] if each.kind == "labelled" else each, constants, label)
        if isinstance(size, int) and not 0 <= size <= _MAX_SIZE:
            raise each.error(f"a size cannot be {size}")
        dims.append(size)
        label = each.text if each.kind == "labelled" else label
    return Tensor(node.text, ELEMENTS[element.text], tuple(dims), node, label or "b")
