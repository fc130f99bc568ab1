"""A lowered function as a callable, and a dynamic one that is lowered for each set of shapes."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from xdsl.dialects.builtin import IntegerAttr, StringAttr
from xdsl.dialects.func import FuncOp

from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import dtype_of
from layline.files import replacing
from layline.targets.common.signature import Signature
from layline.targets.trainium.dialect import MACHINE, OBJECTIVE_CYCLES, PREDICTED_CYCLES, SPILLS
from layline.targets.trainium.machine import load_machine
from layline.targets.trainium.program import (
    ENGINES,
    HBM,
    PSUM,
    SBUF,
    extents_of_spaces,
    instructions_in,
)
from layline.targets.trainium.rules import BANK_BYTES
from layline.targets.trainium.simulator.data import Core, pack_constants
from layline.targets.trainium.simulator.timing import simulate
from layline.targets.trainium.translation import read_program
from layline.transforms.assign_layouts import CONVERSIONS
from layline.transforms.precision import PRECISIONS
from layline.transforms.target import Executable, Options
from layline.transforms.target.timeline import Span, Timeline

Shapes = tuple[tuple[int, ...], ...]

_COUNTS = {
    "conversions": CONVERSIONS,
    "objective_cycles": OBJECTIVE_CYCLES,
    "predicted_cycles": PREDICTED_CYCLES,
    "spills": SPILLS,
}
_SPECIALISATIONS = 8


class _Simulated(Executable):
    def __init__(self, function: FuncOp, options: Options) -> None:
        self._signature, self._options = Signature.of(function), options

    def working_dtypes(self) -> Sequence[np.dtype]:
        return [np.dtype(np.float32), dtype_of(PRECISIONS[self._options.precision or "f32"])]


class StaticExecutable(_Simulated):
    """Timing does not depend on the data, so it is simulated once."""

    def __init__(self, function: FuncOp, options: Options) -> None:
        super().__init__(function, options)
        lowered_for = function.attributes[MACHINE]
        named = lowered_for.data if isinstance(lowered_for, StringAttr) else None
        machine = load_machine(options.machine or named)
        self._program = program = read_program(function)
        used = extents_of_spaces(program)
        if used[SBUF] > machine.sbuf_bytes or used[PSUM] > machine.psum_banks * BANK_BYTES:
            raise error_at(function, f"the buffers do not fit on the machine '{machine.name}'")
        for op in instructions_in(program.body):
            if op.opcode == "dma_transpose" and not machine.dma_transpose and op.origin:
                raise error_at(op.origin, f"the machine '{machine.name}' has no transposing DMA")
        self._machine = machine
        timeline = simulate(program, machine)
        self._trace = None if options.trace is None else timeline.trace()
        self._constants = None if options.timing_only else pack_constants(program)
        counts = {name: function.attributes.get(key) for name, key in _COUNTS.items()}
        self._statistics = {
            **timeline.statistics(),
            **{name: n.value.data for name, n in counts.items() if isinstance(n, IntegerAttr)},
            "peak_bytes": used[HBM],
            "sbuf_bytes_per_partition": used[SBUF],
        }

    def __call__(self, *arguments: Any) -> Any:
        results: tuple[np.ndarray, ...] = ()
        if self._constants is not None:
            arrays = self._signature.check(arguments)
            results = tuple(Core(self._program, self._constants, arrays).run())
        elif arguments:  # Timing needs none, but wrong ones would pass for having been timed.
            self._signature.check(arguments)
        if self._options.trace is not None and self._trace is not None:
            with replacing(self._options.trace) as path:
                path.write_text(self._trace, encoding="utf-8")
        if self._options.timing_only:
            return None
        return results[0] if len(results) == 1 else results

    def statistics(self) -> dict[str, float]:
        return dict(self._statistics)

    def timeline(self, *arguments: Any) -> Timeline:
        run = simulate(self._program, self._machine)
        spans = [
            Span(engine, event.op.origin, start, event.timing.busy)
            for engine, events, starts in zip(ENGINES, run.streams, run.starts, strict=True)
            for event, start in zip(events, starts, strict=True)
        ]
        return Timeline("cycles", spans)

    def working_dtypes(self) -> Sequence[np.dtype]:
        products = (op for op in instructions_in(self._program.body) if op.opcode == "matmul")
        return [*super().working_dtypes(), *{op.reads[0].buffer.dtype: None for op in products}]


class DynamicExecutable(_Simulated):
    """Keeps the programs for the latest few sets of shapes."""

    def __init__(
        self, function: FuncOp, options: Options, lower: Callable[[Shapes], FuncOp]
    ) -> None:
        super().__init__(function, options)
        self._latest: Executable | None = None
        self._specialised = lru_cache(_SPECIALISATIONS)(
            lambda shapes: StaticExecutable(lower(shapes), options)
        )

    def prepare(self, shapes: Shapes) -> None:
        self._latest = self._specialised(shapes)

    def __call__(self, *arguments: Any) -> Any:
        if arguments or self._latest is None or not self._options.timing_only:
            self.prepare(tuple(array.shape for array in self._signature.check(arguments)))
        assert self._latest is not None
        return self._latest(*arguments)

    def statistics(self) -> dict[str, float]:
        return self._latest.statistics() if self._latest else {}

    def timeline(self, *arguments: Any) -> Timeline | None:
        shapes = tuple(array.shape for array in self._signature.check(arguments))
        return self._specialised(shapes).timeline()
