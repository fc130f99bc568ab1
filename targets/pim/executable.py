"""Runs a lowered function: host ops in NumPy on an analytic clock, launches on the simulator."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xdsl.dialects import tensor
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, OpResult, SSAValue

from layline.dialects import nn
from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import dtype_of
from layline.dialects.layout import ConvertOp, Layout, layout_of
from layline.dialects.pim import LaunchOp
from layline.dialects.ragged import LookupOp, MapOp
from layline.dialects.shapes import format_shape
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.dialects.weights import constant_of
from layline.targets.common.stored import StoredArguments
from layline.targets.common.weights import copy_stored_weights
from layline.targets.pim.banks import Banks, Extent
from layline.targets.pim.estimates import Task, merge_cost
from layline.targets.pim.host import (
    Cost,
    host_cost,
    predict_transfer,
    time_transfer,
    transfer_stream,
)
from layline.targets.pim.host_ops import CallSizes, HostOps, is_state, is_view, viewed
from layline.targets.pim.kinds import kind_of
from layline.targets.pim.launches import Launch
from layline.targets.pim.loops import build_program
from layline.targets.pim.machine import AIM, BURST_BYTES, Machine
from layline.targets.pim.matching import OR_HOST, SizedMatch, in_banks, spread_later
from layline.targets.pim.passes import match_of, static_kind
from layline.targets.pim.tiling import Footprint, Plan
from layline.targets.pim.traces import write_streams
from layline.targets.pim.tuner import predict, predict_masked, predicted_best
from layline.targets.pim.updates import Update, update_of
from layline.transforms.arguments.stored_arguments import state_results
from layline.transforms.compute.kernels import outside_values
from layline.transforms.evaluator import Frame
from layline.transforms.evaluator.interpreter import require_support
from layline.transforms.target import Executable, Options
from layline.transforms.target.timeline import Placement, Span, Timeline

_DEVICE, _TRANSFER, _HOST = "device", "transfer", "host"
_LOG = logging.getLogger(__name__)


def _is_resident(value: SSAValue) -> bool:
    return not isinstance(value, OpResult) or constant_of(value) is not None


def _place_residents(function: FuncOp, machine: Machine) -> Banks:
    banks, block = Banks(machine), function.body.block
    for value in (*block.args, *(result for op in block.ops for result in op.results)):
        if in_banks(value) and _is_resident(value) and min(shape_of(value), default=1) > 0:
            layout = layout_of(value.type)
            if layout != spread_later(layout.rank):
                banks.place(value, Footprint.of(layout, shape_of(value)))
    return banks


def _needed_for_timing(function: FuncOp) -> set[Operation]:
    """The ops that compute scalars, or the masks and tables from which lengths come."""
    needed, wanted = set[Operation](), set[SSAValue]()
    for op in reversed(function.body.block.ops):
        if op is function.body.block.last_op:
            continue
        if not any(map(is_tensor, op.results)) or not wanted.isdisjoint(op.results):
            needed.add(op)
            wanted.update(() if isinstance(op, tensor.DimOp) else outside_values(op))
        elif isinstance(op, MapOp):
            wanted.update(each.table for each in op.body.ops if isinstance(each, LookupOp))
        elif isinstance(op, LaunchOp) and isinstance(op.computation, nn.AttentionOp):
            wanted.update(set(outside_values(op)).difference(op.computation.operands[:3]))
    return needed


class _Call:
    """One call. Its parts follow one another, and each starts with the banks closed."""

    def __init__(self, function: FuncOp, machine: Machine, arguments: Sequence[np.ndarray]) -> None:
        self._function, self._machine = function, machine
        values = dict[SSAValue, np.ndarray](zip(function.args, arguments, strict=True))
        self._frame, self._sizes = Frame(values), CallSizes(function, values)
        self._host = HostOps(machine, self._sizes)
        self._banks = _place_residents(function, machine)
        self._chosen: dict[SSAValue, Layout] = {}
        """The distributions that were left until run time."""
        self.streams: list[Callable[[], np.ndarray]] = []
        self.spans: list[Span] = []
        self._held: dict[tuple[SSAValue, Extent], tuple[float, float]] = {}
        self._figures = Counter[str]()

    def statistics(self) -> dict[str, float]:
        figures = self._figures
        parts = {f"{part}_cycles": round(figures[part]) for part in (_DEVICE, _TRANSFER, _HOST)}
        cycles = sum(parts.values())
        return {
            "peak_bytes": self._banks.peak_bytes,
            "cycles": cycles,
            "predicted_cycles": round(figures["predicted"]),
            **parts,
            "nanoseconds": round(cycles * self._machine.cycle_ns, 3),
            "energy_nj": round(figures["energy"], 3),
            "pim_ops": figures["launches"],
        }

    def placements(self) -> list[Placement]:
        size, found = self._machine.columns * BURST_BYTES, list[Placement]()
        for (value, (row, rows, _)), times in self._held.items():
            op = next((use.operation for use in value.uses), None)
            if isinstance(value, OpResult) and not _is_resident(value):
                op = value.op
            found.append(Placement("each bank", op, row * size, rows * size, *times))
        return found

    def _spend(self, part: str, op: Operation, cost: Cost, predicted: float | None = None) -> None:
        if cost.cycles:
            start = sum(self._figures[each] for each in (_DEVICE, _TRANSFER, _HOST))
            self.spans.append(Span(part, op, start, cost.cycles))
            for held in self._banks.extents.items():
                self._held[held] = self._held.get(held, (start,))[0], start + cost.cycles
        predicted = cost.cycles if predicted is None else predicted
        self._figures.update({part: cost.cycles, "energy": cost.energy_nj, "predicted": predicted})

    def run(self, computed: set[Operation] | None) -> list[np.ndarray]:
        """Ops outside `computed`, if that is given, are only timed."""
        values, (*ops, terminator) = self._frame.values, self._function.body.block.ops
        uses = {op: [*outside_values(op), *op.results] for op in (*ops, terminator)}
        last_user = {each: op for op, own in uses.items() for v in own for each in (v, viewed(v))}
        for op in ops:
            computes = computed is None or op in computed
            is_launched = isinstance(op, LaunchOp) and self._launch(op, computes)
            if isinstance(op, ConvertOp):
                self._convert(op)
            elif any(map(in_banks, op.results)) and (update := update_of(op)):
                self._update(op, update, is_last=last_user[viewed(update.old)] is op)
            elif not isinstance(op, LaunchOp):
                self._spend(_HOST, op, self._host.cost(op))
            if computes and not is_launched:
                self._frame.run_op(op)
            for result in op.results:
                if result not in values:
                    shape, dtype = self._sizes.shape(result), dtype_of(result.type)
                    values[result] = self._frame.undefined(shape, dtype)
            for value in (each for v in uses[op] for each in (v, viewed(v))):
                if last_user[value] is op and not _is_resident(value):
                    self._banks.extents.pop(value, None)
            for value in uses[op]:
                if last_user[value] is op and is_tensor(value):
                    del values[value]
        return [values[value] for value in terminator.operands]

    def _transfer(
        self, op: Operation, tensor: SSAValue, command: str, part: Footprint | None = None
    ) -> None:
        machine, (row, _, whole) = self._machine, self._banks.extents[tensor]
        footprint = part or whole
        cost = Cost().plus(time_transfer(machine, footprint, command))
        self._spend(_TRANSFER, op, cost, predict_transfer(machine, footprint, command))
        if machine.kind == AIM:  # An HBM trace cannot make PIM commands wait for loads or stores.
            self.streams.append(lambda: transfer_stream(machine, footprint, command, row))

    def _convert(self, op: ConvertOp) -> None:
        """A tensor whose distribution is still open is written when its user has chosen one."""
        if is_view(op):
            return
        source, shape = viewed(op.source), self._frame.values[op.source].shape
        reads, writes = [op.source], [op.result]
        if source in self._banks.extents:
            reads.clear()
            self._transfer(op, source, "RD")
        if in_banks(op.result):
            layout = layout_of(writes.pop().type)
            if layout != spread_later(layout.rank) and all(shape):
                self._banks.place(op.result, Footprint.of(layout, shape))
                self._transfer(op, op.result, "WR")
        self._spend(_TRANSFER, op, host_cost(self._machine, self._host.traffic(reads, writes)))

    def _update(self, op: Operation, update: Update, is_last: bool) -> None:
        """Takes over the old tensor's rows, or copies them if it is needed again."""
        old, new, extents = viewed(update.old), op.results[0], self._banks.extents
        layout = layout_of(new.type)
        if old in extents and is_last and (is_state(old) or not _is_resident(old)):
            extents[new] = extents.pop(old)
        else:
            self._banks.place(new, Footprint.of(layout, shape_of(new)))
            if old in extents:
                self._transfer(op, old, "RD")
                self._transfer(op, new, "WR")
        self._spend(_HOST, op, self._host.cost(op, (update.old, new)))
        if all(part := update.footprint(layout, self._sizes)):
            self._transfer(op, new, "RD", part)
            self._transfer(op, new, "WR", part)

    def _plan(self, sized: SizedMatch, task: Task, windows: np.ndarray | None) -> Plan:
        """That of the layouts, if they are known; or else the one that is predicted to be best."""
        tensors = sized.match.tensors
        layouts = [self._chosen.get(v, layout_of(v.type)) for v in tensors]
        if len(sized.kernel.products) == 1:
            layouts = [next((self._chosen[v] for v in tensors if v in self._chosen), layouts[0])]
        if plan := sized.plan_of(task, layouts):
            return plan
        moved = any(isinstance(viewed(v).owner, ConvertOp) for v in tensors)
        if (plan := predicted_best(task._replace(moved=moved), windows)) is None:
            shapes = ", ".join(format_shape(self._sizes.shape(v)) for v in tensors)
            cause = f"no distribution of {shapes} fits {self._machine.name}"
            raise error_at(sized.match.op, f"the data exceeds the banks: {cause}")
        return plan

    def _row_of(self, op: LaunchOp, value: SSAValue, layout: Layout, footprint: Footprint) -> int:
        """Puts a tensor into the banks in this layout, unless it is there already."""
        is_result = value.owner is op.computation
        value = op.result if is_result else value
        source, extents = viewed(value), self._banks.extents
        if source not in extents or self._chosen.get(value, layout_of(value.type)) != layout:
            if was_placed := source in extents:
                self._transfer(op, source, "RD")
            self._banks.place(source, footprint)
            self._chosen[value] = layout
            if was_placed or not (is_result or _is_resident(source)):
                self._transfer(op, source, "WR")
        return extents[source].row

    def _launch(self, op: LaunchOp, computes: bool) -> bool:
        """False if there is nothing for the cores to do, or the host does it sooner."""
        found, values = match_of(op.computation, self._machine), self._frame.values
        sized = found.sized(lambda value: values[value].shape)
        on_host = self._host.cost(op)
        if not all(sized.extents):
            self._spend(_HOST, op, on_host)
            return False
        task, launch = Task(self._machine, sized.kernel), Launch(sized, self._frame)
        windows = launch.windows() if sized.kernel.has_bias else None
        typical = task
        if windows is not None:
            task = task._replace(kernel=sized.kernel._replace(has_bias=launch.needs_bias()))
            mean = int(np.diff(windows).mean())
            typical = task._replace(kernel=task.kernel.with_keys(mean, task.kernel.has_bias))
        plan = self._plan(sized, task, windows)
        tilings, layouts = task.tilings(plan), sized.layouts(task, plan)
        if windows is None:
            (predicted,) = predict(task, [tilings])
        else:
            predicted = predict_masked(task, plan, windows)
        exchange = self._host.exchange(found.op, found.tensors)
        is_kept = all(_is_resident(v) or is_state(v) for v in map(viewed, found.tensors))
        if OR_HOST in op.attributes and is_kept and on_host.cycles < predicted + exchange.cycles:
            self._spend(_HOST, op, on_host)
            return False
        footprints = (Footprint.of_tiling(tilings[n % len(plan)]) for n in range(len(layouts)))
        placed = zip(found.tensors, layouts, footprints, strict=True)
        kind = kind_of(sized.kernel, tilings, [self._row_of(op, *each) for each in placed])
        program = kind.lowered(op.program() or build_program(sized.kernel, tilings, windows))
        merge = merge_cost(typical.kernel, typical.tilings(plan))
        if program:
            self._spend(_DEVICE, op, Cost().plus(kind.time(program)), predicted - merge.cycles)
            self.streams.append(lambda: kind.stream(program))
        self._spend(_HOST, op, merge.plus(exchange))
        self._figures["launches"] += 1
        if computes:
            values[op.result] = launch.compute(kind, program, layouts)
        return True


class PimExecutable(Executable):
    def __init__(self, function: FuncOp, machine: Machine, options: Options) -> None:
        self._function, self._machine, self._options = function, machine, options
        self._launches = [op for op in function.body.block.ops if isinstance(op, LaunchOp)]
        for launch in self._launches:
            static_kind(launch, machine)
        require_support(function)
        for op in _needed_for_timing(function) if options.timing_only else [function]:
            copy_stored_weights(op)
        _place_residents(function, machine)
        self._stored, self._statistics = StoredArguments(function), dict[str, float]()
        self.state = self._stored.state

    def _call(self, given: Sequence[Any], timing_only: bool) -> tuple[_Call, Any]:
        """A call that is only timed leaves the state as it is."""
        function, calls = self._function, list[_Call]()

        def run(*arguments: np.ndarray) -> Any:
            calls.append(call := _Call(function, self._machine, arguments))
            with np.errstate(all="ignore"):
                values = call.run(_needed_for_timing(function) if timing_only else None)
            if not timing_only:
                values = [np.array(value, order="C") for value in values]
            for number, result in state_results(function).items() if timing_only else ():
                values[result] = arguments[number]
            return values[0] if len(values) == 1 else tuple(values)

        results = self._stored.call(run, *given)
        return calls[0], None if timing_only else results

    def __call__(self, *arguments: Any) -> Any:
        call, results = self._call(arguments, self._options.timing_only)
        self._statistics = call.statistics()
        if (path := self._options.trace) is not None:
            write_streams(path, self._machine, [each() for each in call.streams])
            if not call.streams:
                _LOG.warning("warning: %s holds no commands, as every op ran on the host", path)
        return results

    def statistics(self) -> dict[str, float]:
        return self._statistics

    def timeline(self, *arguments: Any) -> Timeline:
        call, _ = self._call(arguments, timing_only=True)
        return Timeline("cycles", call.spans, call.placements())

    def working_dtypes(self) -> Sequence[np.dtype]:
        return [self._machine.dtype] if self._launches else []
