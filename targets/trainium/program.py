"""Loops of instructions as plain data: what the tiler writes, and the dialect spells."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Operation

from layline.dialects.layout import Layout
from layline.dialects.weights import Weight

HBM, SBUF, PSUM = "hbm", "sbuf", "psum"
ENGINES = ("tensor", "vector", "scalar", "gpsimd", "load", "store")
"""Each runs its own instructions in order. The last two are the DMA queues."""


@dataclass(eq=False, slots=True)
class Variable:
    """A loop's counter, or the size of its current tile."""

    low: int
    high: int
    mean: float


class Linear:
    """A constant plus multiples of variables. Arithmetic gives an `int` when none is left."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: dict[Any, int], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant

    def __add__(self, other: Number) -> Number:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other) if other else self
        terms = dict(self.terms)
        for variable, factor in other.terms.items():
            if total := terms.get(variable, 0) + factor:
                terms[variable] = total
            else:
                del terms[variable]
        return linear(terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Number:
        if factor == 1:
            return self
        scaled = {variable: own * factor for variable, own in self.terms.items() if factor}
        return linear(scaled, self.constant * factor)

    def __sub__(self, other: Number) -> Number:
        return self + other * -1

    def __rsub__(self, other: int) -> Number:
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__

    def __divmod__(self, divisor: int) -> tuple[Number, Number]:
        """The terms that `divisor` divides, divided; and the others."""
        whole = {v: factor // divisor for v, factor in self.terms.items() if factor % divisor == 0}
        rest = {v: factor for v, factor in self.terms.items() if factor % divisor}
        return linear(whole, self.constant // divisor), linear(rest, self.constant % divisor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Linear) and (self.terms, self.constant) == (
            other.terms,
            other.constant,
        )

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))


Number = int | Linear


def linear(terms: dict[Any, int], constant: int = 0) -> Number:
    return Linear(terms, constant) if terms else constant


def highest(number: Number) -> int:
    if isinstance(number, int):
        return number
    terms = number.terms.items()
    return number.constant + sum(n * (v.high if n > 0 else v.low) for v, n in terms)


def mean(number: Number) -> float:
    if isinstance(number, int):
        return number
    return number.constant + sum(factor * v.mean for v, factor in number.terms.items())


def value_of(number: Number, values: Mapping[Any, Any]) -> int:
    if isinstance(number, int):
        return number
    total = number.constant
    for variable, factor in number.terms.items():
        total += factor * values[variable]
    return total


class Contents(NamedTuple):
    """The weight that a constant buffer holds. Equal `key`s have equal weights."""

    key: Hashable
    weight: Weight
    layout: Layout


@dataclass(eq=False, slots=True)
class Buffer:
    """`size` elements of HBM, or that many on each partition of an on-chip memory."""

    space: str
    dtype: np.dtype
    size: int
    address: int | None = None
    """In bytes. Arguments and constants have memory of their own, and no address."""
    contents: Contents | None = None
    is_input: bool = False
    """Whether it is written before the program starts."""

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Rotation:
    """Stands for one of its buffers, and moves on to the next each time that it is run."""

    __slots__ = ("buffers", "dtype", "is_input", "size", "space")

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.buffers, self.is_input = buffers, False
        self.space, self.dtype, self.size = buffers[0].space, buffers[0].dtype, buffers[0].size


def turns_of(target: Buffer | Rotation) -> Sequence[Buffer]:
    return target.buffers if isinstance(target, Rotation) else [target]


class Axis(NamedTuple):
    size: Number
    stride: int


class Pattern(NamedTuple):
    """Elements of a buffer. On chip, the first axis runs over partitions from `partition`."""

    buffer: Any
    """A `Buffer` or `Rotation`; inside an attribute, the position of an operand."""
    offset: Number
    axes: tuple[Axis, ...]
    partition: Number = 0


class Immediate(NamedTuple):
    value: int | float
    dtype: np.dtype


class Wait(NamedTuple):
    """Until all but the last `lag` of the signals that come earlier in the program have fired."""

    semaphore: int
    lag: int = 0


@dataclass(eq=False, slots=True)
class Instruction:
    opcode: str
    engine: str
    results: tuple[Pattern, ...]
    operands: tuple[Pattern | Immediate, ...]
    steps: tuple[str, ...] = ()
    """The scalar functions that it applies, in order."""
    numbers: tuple[Number, ...] = ()
    """Parameters, whose meaning the opcode's documentation gives."""
    message: str = ""
    waits: tuple[Wait, ...] = ()
    signal: int | None = None
    origin: Operation | None = None
    location: Any = None
    """Of the assertion that it checks, where that is not its origin."""

    @property
    def reads(self) -> list[Pattern]:
        return [operand for operand in self.operands if isinstance(operand, Pattern)]

    @property
    def fetches_input(self) -> bool:
        """Whether it is a load that depends on no other instruction."""
        return self.engine == "load" and all(tile.buffer.is_input for tile in self.reads)


@dataclass(eq=False, slots=True)
class Loop:
    """Covers `extent` in tiles of `step`, of which the last may be smaller."""

    extent: Number
    step: int
    counter: Variable
    size: Variable
    body: list[Item] = field(default_factory=list)

    @staticmethod
    def over(extent: Number, step: int) -> Loop:
        most, usual = highest(extent), mean(extent)
        trips = max(1, -(-usual // step))
        counter = Variable(0, max(-(-most // step) - 1, 0), (trips - 1) / 2)
        return Loop(extent, step, counter, Variable(1, min(step, most), usual / trips))

    def twin(self) -> Loop:
        """An empty loop with the same variables."""
        return Loop(self.extent, self.step, self.counter, self.size)

    @property
    def mean_trips(self) -> float:
        return 2 * self.counter.mean + 1


Item = Instruction | Loop | Rotation


def instructions_in(body: Sequence[Item]) -> Iterator[Instruction]:
    """Each instruction of the text, once."""
    for item in body:
        if isinstance(item, Instruction):
            yield item
        elif isinstance(item, Loop):
            yield from instructions_in(item.body)


def with_trips(body: Sequence[Item], trips: float = 1) -> Iterator[tuple[Instruction, float]]:
    """Each instruction of the text, and about how often it runs."""
    for item in body:
        if isinstance(item, Instruction):
            yield item, trips
        elif isinstance(item, Loop):
            yield from with_trips(item.body, trips * item.mean_trips)


def executed_count(body: Sequence[Item]) -> float:
    """About how many instructions run."""
    loops = (item for item in body if isinstance(item, Loop))
    return len(body) + sum(loop.mean_trips * executed_count(loop.body) for loop in loops)


def unrolled(body: Sequence[Item], values: dict[Any, Any]) -> Iterator[Instruction]:
    """Each instruction as often as it runs. `values` follows the variables and rotations."""
    for item in body:
        if isinstance(item, Instruction):
            yield item
        elif isinstance(item, Rotation):
            turn = values[item, "turn"] = values.get((item, "turn"), -1) + 1
            values[item] = item.buffers[turn % len(item.buffers)]
        else:
            extent = value_of(item.extent, values)
            for count, start in enumerate(range(0, extent, item.step)):
                values[item.counter], values[item.size] = count, min(item.step, extent - start)
                yield from unrolled(item.body, values)


@dataclass
class Program:
    """A lowered function. Its arguments and results are row-major buffers in HBM."""

    arguments: list[Buffer]
    results: list[tuple[Buffer, tuple[int, ...]]]
    body: list[Item]


def buffers_of(program: Program) -> list[Buffer]:
    tiles = (tile for op in instructions_in(program.body) for tile in (*op.results, *op.reads))
    found = dict.fromkeys(buffer for buffer, _ in program.results)
    for tile in tiles:
        found.update(dict.fromkeys(turns_of(tile.buffer)))
    return list(found)


def extents_of_spaces(program: Program) -> dict[str, int]:
    """The bytes in use: of HBM for temporaries and results, and of each on-chip partition."""
    ends: dict[str, int] = dict.fromkeys((HBM, SBUF, PSUM), 0)
    for buffer in buffers_of(program):
        if buffer.address is not None:
            ends[buffer.space] = max(ends[buffer.space], buffer.address + buffer.nbytes)
    return ends
