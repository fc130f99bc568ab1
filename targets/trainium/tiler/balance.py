"""Shares out the instructions that either the vector or the scalar engine can run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from layline.targets.trainium.cycles import timing_of
from layline.targets.trainium.machine import Machine
from layline.targets.trainium.program import Instruction, Item, mean, with_trips
from layline.targets.trainium.steps import ACTIVATIONS


def _on_vector(op: Instruction) -> Instruction | None:
    """The vector engine's form of a copy, scale or bias that is on the scalar engine."""
    if op.engine != "scalar" or len(op.results) > 1 or not ACTIVATIONS.isdisjoint(op.steps):
        return None
    return replace(op, engine="vector", opcode="tensor_scalar" if op.steps else op.opcode)


def _busy(op: Instruction, trips: float, machine: Machine) -> float:
    return trips * timing_of(op, machine, mean).busy


def busy_cycles(body: Sequence[Item], machine: Machine) -> Counter[str]:
    """Of each engine."""
    busy = Counter[str]()
    for op, trips in with_trips(body):
        busy[op.engine] += round(_busy(op, trips, machine))
    return busy


def relieve_scalar_engine(body: Sequence[Item], machine: Machine) -> None:
    """Moves instructions to the vector engine while that stays the less busy of the two."""
    busy = busy_cycles(body, machine)
    for op, trips in with_trips(body):
        if moved := _on_vector(op):
            added = round(_busy(moved, trips, machine))
            if busy["vector"] + added < busy["scalar"]:
                busy.update(vector=added, scalar=-round(_busy(op, trips, machine)))
                op.engine, op.opcode = moved.engine, moved.opcode
