"""`layline-trainium-synchronize`: orders the engines with semaphores."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from layline.dialects.diagnostics import error_at
from layline.targets.trainium.dialect import MACHINE, InstructionOp
from layline.targets.trainium.hazards import ENGINE_NUMBERS, Clock, Hazards, executed
from layline.targets.trainium.program import ENGINES, Instruction, Program, Wait, instructions_in
from layline.targets.trainium.syntax import ClausesAttr
from layline.targets.trainium.translation import read_program


@dataclass(frozen=True)
class SynchronizePass(ModulePass):
    """Makes each instruction wait for those of other engines that touch the same addresses.

    It follows the loops as they will run, and keeps for each pair of instructions the smallest
    lag that any iteration needs. Semaphores that were there already are replaced.
    """

    name = "layline-trainium-synchronize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in op.ops:
            if isinstance(function, FuncOp) and not function.is_declaration:
                if MACHINE not in function.attributes:
                    raise error_at(function, f"{self.name} needs layline-trainium-tile first")
                _synchronize(read_program(function))


def has_semaphores(function: FuncOp) -> bool:
    instructions = (op.clauses.data for op in function.walk() if isinstance(op, InstructionOp))
    return any(each.waits or each.signal is not None for each in instructions)


def _lags(program: Program) -> dict[Instruction, dict[Instruction, int]]:
    hazards, runs = Hazards(program), Counter[Instruction]()
    lags = defaultdict[Instruction, dict[Instruction, int]](dict)
    # For each instruction that ran: its place in the program, which run it was, and what it knew.
    streams: list[list[tuple[int, Instruction, int, Clock]]] = [[] for _ in ENGINES]
    clocks: list[Clock] = [[0] * len(ENGINES) for _ in ENGINES]
    values: dict[Any, Any] = {}
    for place, op in enumerate(executed(program, values)):
        engine = ENGINE_NUMBERS[op.engine]
        needed, clock = hazards.visit(op, values)[0], list(clocks[engine])
        awaited = [(streams[e][n - 1], e, n) for e, n in enumerate(needed) if n > clock[e]]
        # The latest comes first, since it may have waited for the others.
        for (_, producer, run, known), other, count in sorted(awaited, key=lambda a: -a[0][0]):
            if count > clock[other]:
                lag = runs[producer] - run
                lags[op][producer] = min(lag, lags[op].get(producer, lag))
                clock = list(map(max, clock, known, strict=True))
        runs[op] += 1
        clock[engine], clocks[engine] = hazards.counts[engine], clock
        streams[engine].append((place, op, runs[op], clock))
    return lags


def _synchronize(program: Program) -> None:
    lags = _lags(program)
    awaited = {producer for own in lags.values() for producer in own}
    signalling = (op for op in instructions_in(program.body) if op in awaited)
    semaphores = {op: number for number, op in enumerate(signalling)}
    for op in instructions_in(program.body):
        assert isinstance(op.origin, InstructionOp)
        waits = sorted(Wait(semaphores[other], lag) for other, lag in lags.get(op, {}).items())
        clauses = replace(op.origin.clauses.data, waits=tuple(waits), signal=semaphores.get(op))
        op.origin.clauses = ClausesAttr(clauses)
