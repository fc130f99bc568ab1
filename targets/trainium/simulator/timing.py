"""Times a program on concurrent engines, and checks that its semaphores suffice."""

import json
from collections import defaultdict
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from layline.dialects.diagnostics import error_at, location_of
from layline.errors import LaylineError
from layline.targets.trainium.cycles import Timing, timing_of
from layline.targets.trainium.hazards import ENGINE_NUMBERS, Clock, Hazards, executed
from layline.targets.trainium.machine import Machine
from layline.targets.trainium.program import ENGINES, HBM, Instruction, Linear, Program, value_of
from layline.targets.trainium.simulator.footprints import first_clash, verify_bounds


class Event(NamedTuple):
    """One run of an instruction."""

    op: Instruction
    timing: Timing
    awaited: list[tuple[int, int]]
    """Engines, and positions in their streams."""


def fault(op: Instruction, message: str) -> LaylineError:
    assert op.origin is not None
    return error_at(op.origin, message)


def _streams(program: Program, machine: Machine) -> list[list[Event]]:
    """What each engine runs."""
    hazards, values = Hazards(program), dict[Any, Any]()
    streams: list[list[Event]] = [[] for _ in ENGINES]
    clocks: list[list[Clock]] = [[[0] * len(ENGINES)] for _ in ENGINES]
    signals = defaultdict[int, list[tuple[int, int]]](list)
    sizes: dict[Instruction, list[Linear]] = {}
    timings: dict[tuple[Any, ...], Timing] = {}
    suspects: dict[tuple[int, int], tuple[Clock, Clock]] = {}
    for op in executed(program, values):
        engine, (needed, own) = ENGINE_NUMBERS[op.engine], hazards.visit(op, values)
        if hazards.unwritten is not None:
            raise fault(op, f"this reads a buffer in {hazards.unwritten.space} that is unwritten")
        awaited = [signals[s][-1 - lag] for s, lag in op.waits if len(signals[s]) > lag]
        clock, position = list(clocks[engine][-1]), len(streams[engine])
        for other, at in awaited:
            clock = list(map(max, clock, clocks[other][at + 1], strict=True))
        clock[engine] = position + 1
        clocks[engine].append(clock)
        if any(map(int.__gt__, needed, clock, strict=True)):
            suspects[engine, position] = clock, needed
        if op.signal is not None:
            if signals[op.signal] and signals[op.signal][-1][0] != engine:
                raise fault(op, f"semaphore {op.signal} is signalled by two engines")
            signals[op.signal].append((engine, position))
        if op not in sizes:
            axes = (axis for tile in (*op.results, *op.reads) for axis in tile.axes)
            sizes[op] = list({axis.size: None for axis in axes if isinstance(axis.size, Linear)})
        if (key := (op, *(value_of(size, values) for size in sizes[op]))) not in timings:
            timings[key] = timing_of(op, machine, lambda number: value_of(number, values))
        if own and op.engine != "tensor":
            awaited.append((engine, own - 1))
        streams[engine].append(Event(op, timings[key], awaited))
    if clash := first_clash(program, suspects):
        later, earlier = clash
        place = location_of(earlier.origin) if earlier.origin else None
        other = f"trainium.{earlier.opcode} on {earlier.engine}"
        other += f" at line {place.line}" if place else ""
        raise fault(later, f"missing synchronisation: this may overtake {other}")
    return streams


@dataclass
class Timeline:
    machine: Machine
    streams: list[list[Event]]
    starts: list[list[float]]
    cycles: float

    def statistics(self) -> dict[str, float]:
        events = [event for stream in self.streams for event in stream]
        busy: dict[str, float] = dict.fromkeys(("tensor", "vector", "scalar", "gpsimd", "dma"), 0.0)
        for event in events:
            busy["dma" if event.timing.port == HBM else event.op.engine] += event.timing.busy
        return {
            "cycles": round(self.cycles),
            "simulated_seconds": self.cycles / self.machine.tensor_ghz / 1e9,
            **{f"{name}_use": round(time / (self.cycles or 1), 4) for name, time in busy.items()},
            "dma_bytes": round(sum(event.timing.dma_bytes for event in events)),
            "transposes": sum(event.op.opcode.endswith("transpose") for event in events),
            "instructions": len(events),
        }

    def trace(self) -> str:
        """In the JSON trace format that Perfetto opens, with a track for each engine."""
        scale = 1 / (self.machine.tensor_ghz * 1e3)
        title = {"name": f"{self.machine.name} (simulated)"}
        events: list[dict[str, Any]] = [
            {"ph": "M", "pid": 0, "name": "process_name", "args": title}
        ]
        details: dict[Instruction, dict[str, str]] = {}
        for engine, name in enumerate(ENGINES):
            track = {"pid": 0, "tid": engine + 1}
            events.append({"ph": "M", **track, "name": "thread_name", "args": {"name": name}})
            for (op, timing, _), start in zip(
                self.streams[engine], self.starts[engine], strict=True
            ):
                if op not in details:
                    place = location_of(op.origin) if op.origin else None
                    details[op] = {"steps": ", ".join(op.steps), "source": str(place or "")}
                times = {"ts": start * scale, "dur": timing.busy * scale}
                events.append({"ph": "X", **track, "name": op.opcode, **times, "args": details[op]})
        return json.dumps({"displayTimeUnit": "ns", "traceEvents": events})


def simulate(program: Program, machine: Machine) -> Timeline:
    """Of the instructions that are next on their engines, the one that can start first goes."""
    verify_bounds(program)
    streams = _streams(program, machine)
    starts: list[list[float]] = [[] for _ in ENGINES]
    ends: list[list[float]] = [[] for _ in ENGINES]
    free, issued = [0.0] * len(ENGINES), [0.0] * len(ENGINES)
    ports = defaultdict[str | None, float](float)
    ready: list[float | None] = [None] * len(ENGINES)
    running = [engine for engine, stream in enumerate(streams) if stream]
    while running:
        chosen, earliest, since = -1, inf, inf
        for engine in running:
            _, timing, awaited = streams[engine][len(starts[engine])]
            if (time := ready[engine]) is None:
                if any(at >= len(ends[other]) for other, at in awaited):
                    continue
                issued[engine] = max((issued[engine], *(ends[other][at] for other, at in awaited)))
                time = ready[engine] = max(issued[engine] + timing.before, free[engine])
            start = max(time, ports[timing.port])
            if (start, time) < (earliest, since):  # A shared port serves the longest waiting.
                chosen, earliest, since = engine, start, time
        timing = streams[chosen][len(starts[chosen])].timing
        starts[chosen].append(earliest)
        free[chosen], ready[chosen] = earliest + timing.busy, None
        ends[chosen].append(free[chosen] + timing.after)
        if timing.port:
            ports[timing.port] = free[chosen]
        if len(starts[chosen]) == len(streams[chosen]):
            running.remove(chosen)
    return Timeline(machine, streams, starts, max((own[-1] for own in ends if own), default=0.0))
