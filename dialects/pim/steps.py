"""What a program tells a channel to do, as plain values. Each has an op with the same fields.

A kernel has one or two matrices in the banks, numbered by `matrix`. Their layouts say which cores
take part. An `item` is one vector times one matrix of a core's share of the batch. Addresses
count bursts from the start of a core's share.
"""

from typing import NamedTuple


class Write(NamedTuple):
    """Sends each core `steps` of its vector from `start`, by broadcast where cores share it."""

    matrix: int
    item: int
    start: int
    steps: int
    buffer: int


class Read(NamedTuple):
    """Adds each core's sums to `outputs` of its results, from `start`."""

    matrix: int
    item: int
    start: int
    outputs: int
    accumulator: int


class Softmax(NamedTuple):
    """Turns `items` rows of results of matrix 0 into vectors for matrix 1."""

    item: int
    items: int


class Clear(NamedTuple):
    """Zeroes accumulators."""

    matrix: int
    outputs: int
    accumulator: int


class Mac(NamedTuple):
    """Adds `steps` products, of a burst in the bank and the vector, to each of `outputs` sums."""

    matrix: int
    address: int
    outputs: int
    steps: int
    buffer: int
    accumulator: int


class Apply(NamedTuple):
    """Runs one instruction of an elementwise kernel on the first `bursts` registers."""

    instruction: int
    address: int
    bursts: int


class Store(NamedTuple):
    """Writes the first `bursts` registers to the result's place in the bank."""

    address: int
    bursts: int


class Control(NamedTuple):
    """A command that changes no data, such as a barrier."""


Step = Write | Read | Softmax | Clear | Mac | Apply | Store | Control


class Instruction(NamedTuple):
    """A step under the name of its op, such as `pim.mac` or `attacc.mac_ab`."""

    name: str
    step: Step = Control()


class Group(NamedTuple):
    """Channels that run the same instructions, each on its own data."""

    channels: tuple[int, ...]
    instructions: tuple[Instruction, ...]


Program = tuple[Group, ...]
