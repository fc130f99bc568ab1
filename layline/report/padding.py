"""Counts the padding that a compilation skips, and the padding that its layouts add."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import ArrayAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument

from layline.dialects import ragged
from layline.report.dataflow import Node
from layline.transforms.unpad.mask import CONVENTIONS, UNPADDED

Table = tuple[tuple[int, int], ...]
"""The arguments whose product is the size of a ragged slice, each with its multiple."""


class Saving(NamedTuple):
    what: str
    padded: int
    real: int

    @property
    def share(self) -> float:
        return 1 - self.real / self.padded if self.padded else 0.0


def ragged_tables(function: FuncOp) -> list[Table]:
    """Those of a function that has not been lowered yet."""
    tables = (op.factors for op in function.walk() if isinstance(op, ragged.OffsetsOp))
    found = (
        tuple((v.index, multiple) for v, multiple in table if isinstance(v, BlockArgument))
        for table in tables
        if all(lengths in function.args for lengths, _ in table)
    )
    return list(dict.fromkeys(found))


def ragged_savings(tables: Sequence[Table], inputs: Mapping[int, np.ndarray]) -> list[Saving]:
    savings = []
    for table in tables:
        lists = [(inputs[number].astype(object), multiple) for number, multiple in table]
        padded = len(lists[0][0]) * prod(max(lengths, default=0) for lengths, _ in lists)
        stored = np.sum(prod(-(-lengths // multiple) * multiple for lengths, multiple in lists))
        names = " x ".join(f"arg{number}" for number, _ in table)
        savings.append(Saving(f"Ragged positions, {names}", int(padded), int(stored)))
    return savings


def mask_savings(function: FuncOp, mask: np.ndarray) -> list[Saving]:
    recorded = function.attributes.get(UNPADDED)
    if not isinstance(recorded, ArrayAttr) or not mask.size:
        return []
    low, high, *_ = CONVENTIONS[int(recorded.data[0].get_values()[0])]
    values = np.atleast_2d(mask.astype(np.float64).squeeze())
    lengths = (~((low <= values) & (values <= high))).sum(axis=-1)
    return [
        Saving("Positions, for ops on packed tokens", values.size, int(lengths.sum())),
        Saving(
            "Pairs of positions, for attention within a sequence",
            values.size * values.shape[-1],
            int((lengths**2).sum()),
        ),
    ]


class Overhead(NamedTuple):
    """What layouts do about padding, in bytes."""

    logical: int
    stored: int
    free_pads: int
    """How many `tensor.pad` ops are views of a halo, and so copy nothing."""
    uncopied: int


def layout_overhead(nodes: Sequence[Node]) -> Overhead:
    made = [each for node in nodes if node.role != "view" for each in node.outputs]
    made += [each for node in nodes for each in node.inputs if each.origin == "constant"]
    pads = [node.outputs[0] for node in nodes if (node.name, node.role) == ("pad", "view")]
    return Overhead(
        sum(each.logical_bytes for each in made),
        sum(each.stored_bytes for each in made),
        len(pads),
        sum(each.stored_bytes for each in pads),
    )
