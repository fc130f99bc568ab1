"""The names that a kernel can use: constants, sizes and tensors."""

import math
from collections.abc import Sequence
from difflib import get_close_matches

from xdsl.dialects.builtin import IntegerType, i1

from layline.errors import LaylineError
from layline.parser.kernel_language.declarations import (
    OPERATORS,
    Size,
    Tensor,
    parts_of,
    whole_number,
)
from layline.parser.kernel_language.nodes import Node

_LARGEST_INTEGER = 1 << 62


def literal(node: Node) -> float:
    return whole_number(node) if node.text.isdigit() else float(node.text)


class Names:
    def __init__(self, constants: Sequence[Node]) -> None:
        self.constants: dict[str, float] = {"inf": math.inf}
        self.symbols: set[str] = set()
        self.tensors: dict[str, Tensor] = {}
        self.lists: set[str] = set()
        """The parameters that can give lengths."""
        for node in constants:
            self.claim(node)
            self.constants[node.text] = self.constant(node.children[0])

    def __contains__(self, name: str) -> bool:
        return name in self.constants or name in self.symbols or name in self.tensors

    def claim(self, node: Node) -> None:
        if node.text in self:
            raise node.error(f"'{node.text}' is already defined")

    def constant(self, node: Node) -> float:
        if node.kind == "number":
            return literal(node)
        if node.kind == "name" and node.text in self.constants:
            return self.constants[node.text]
        if node.kind == "negate":
            return -self.constant(node.children[0])
        if node.kind != "binary" or node.text not in (*OPERATORS, "/"):
            raise node.error("a constant is made of numbers, earlier constants and + - * / //")
        left, right = map(self.constant, node.children)
        if "/" in node.text and right == 0:
            raise node.error("division by zero")
        value = left / right if node.text == "/" else OPERATORS[node.text](left, right)
        if isinstance(value, int) and abs(value) > _LARGEST_INTEGER:
            raise node.error("this number is too large")
        return value

    def add_parameter(self, tensor: Tensor) -> None:
        self.claim(tensor.node)
        self.tensors[tensor.name] = tensor
        is_integer = isinstance(tensor.element, IntegerType) and tensor.element != i1
        if is_integer and len(tensor.shape) == 1:
            self.lists.add(tensor.name)

    def unknown(self, node: Node) -> LaylineError:
        close = get_close_matches(
            node.text, [*self.tensors, *sorted(self.symbols), *self.constants]
        )
        hint = f"; did you mean '{close[0]}'?" if close else ""
        return node.error(f"'{node.text}' is not defined here{hint}")

    def tensor(self, node: Node) -> Tensor:
        if node.text not in self.tensors:
            raise (
                node.error(f"'{node.text}' is not a tensor")
                if node.text in self
                else self.unknown(node)
            )
        return self.tensors[node.text]

    def check_size(self, size: Size, node: Node) -> None:
        for part in parts_of(size):
            if part.kind == "entry" and part.name not in self.lists:
                raise node.error(
                    f"'{part.name}' must be a parameter that lists integers, like i64[B]"
                )
            if part.kind == "symbol" and part.name not in self.symbols:
                raise node.error(
                    f"nothing gives the size '{part.name}': make it a constant, or a dimension of "
                    "a parameter that comes after any ragged ones"
                )
