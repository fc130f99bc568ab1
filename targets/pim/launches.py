"""Runs one `pim.launch`: arranges its operands by role, and has the cores execute its program."""

from collections.abc import Sequence
from functools import cached_property
from math import prod

import numpy as np
from xdsl.dialects.linalg.ops import GenericOp

from layline.dialects import nn
from layline.dialects.diagnostics import error_at
from layline.dialects.element_types import dtype_of
from layline.dialects.layout import Layout
from layline.dialects.pim.steps import Apply, Clear, Mac, Program, Read, Softmax, Step, Store, Write
from layline.targets.pim.cores import (
    Matrix,
    chain_values,
    is_in_range,
    levelled,
    run_elementwise,
    run_products,
)
from layline.targets.pim.kinds import Kind
from layline.targets.pim.loops import registers
from layline.targets.pim.matching import SizedMatch
from layline.targets.pim.tiling import ATTENTION, BATCH, DEPTH, ELEMENTWISE, OUTPUTS
from layline.transforms.compute.indexing import map_of
from layline.transforms.evaluator import Frame
from layline.transforms.evaluator.indexing import Access
from layline.transforms.evaluator.numbers import to_float

_MASKED = -1e30
"""A score below this has a weight of exactly 0, beside one that is not masked."""


class Launch:
    def __init__(self, sized: SizedMatch, frame: Frame) -> None:
        self._sized, self._match, self._op = sized, sized.match, sized.match.op
        self._frame = frame
        self._box = [range(extent) for extent in sized.extents]

    def _arranged(self, array: np.ndarray, access: Access, last: Sequence[int]) -> np.ndarray:
        """An operand, indexed by the batch, the vector, and then the `last` loops."""
        access.check_bounds(self._op, 0, array.shape, self._box)
        groups = (self._sized.roles[0][BATCH], self._match.vector_loops, last)
        order = [loop for group in groups for loop in group]
        others = [loop for loop in range(len(self._box)) if loop not in order]
        read = access.read(array, self._box).transpose(order + others)
        read = read[(..., *[slice(1)] * len(others))]
        shape = [len(self._box[loop]) for loop in order] + [1] * len(others)
        return np.broadcast_to(read, shape).reshape([self._sized.count(each) for each in groups])

    @cached_property
    def _extras(self) -> list[np.ndarray]:
        pairs = zip(self._op.operands[3:], self._op.indexing_maps.data[3:], strict=False)
        keys = self._sized.roles[0][OUTPUTS]
        return [self._arranged(self._frame.values[v], Access(m.data), keys) for v, m in pairs]

    def _scored(self, raw: np.ndarray, extras: Sequence[np.ndarray]) -> np.ndarray:
        assert isinstance(self._op, nn.AttentionOp)
        arguments = [to_float(raw, dtype_of(self._op.score_type)), *extras]
        (scores,) = self._frame.run_block(self._op.body.block, arguments)
        return np.broadcast_arrays(scores.astype(np.float32), *arguments)[0]

    @cached_property
    def _probes(self) -> tuple[np.ndarray, np.ndarray]:
        """The function of the score is affine, so what it makes of two scores tells all."""
        low, high = (self._scored(np.full((1, 1, 1), probe), self._extras) for probe in (-1.0, 1.0))
        return low, high

    @cached_property
    def _counts(self) -> np.ndarray:
        """Whether each key can have any weight. A finite mask hides nothing if it covers all."""
        highest = np.maximum(*self._probes)
        is_masked = highest < _MASKED
        return np.where(is_masked.all(-1, keepdims=True), highest > -np.inf, ~is_masked)

    def windows(self) -> np.ndarray:
        """For each member of the batch and vector: where the keys that count start and stop."""
        counts = self._counts
        stops = np.where(counts.any(-1), counts.shape[-1] - counts[..., ::-1].argmax(-1), 0)
        return np.stack([counts.argmax(-1), stops], axis=-1)

    def needs_bias(self) -> bool:
        """Whether the extra operands do more than bound a window, so must be sent."""
        has_holes = np.diff(self.windows())[..., 0] != self._counts.sum(-1)
        counted = (probe[self._counts] for probe in self._probes)
        return bool(has_holes.any()) or any((scores != scores[:1]).any() for scores in counted)

    def compute(self, kind: Kind, program: Program, layouts: Sequence[Layout]) -> np.ndarray:
        arrays = [self._frame.values[v] for v in self._match.tensors if v.owner is not self._op]
        if self._match.form == ELEMENTWISE:
            return self._elementwise(kind, program, arrays, layouts[0])
        vectors = None
        if (vector := self._match.vector) is not None:
            access = Access(map_of(vector.indices, len(self._box)).data)
            depth = self._sized.roles[0][DEPTH]
            vectors = self._arranged(self._frame.values[vector.value], access, depth)
            arrays[0], factors = self._levelled(arrays[0])
            vectors = vectors.astype(np.float64) * factors
        matrices = list(
            map(Matrix, kind.tilings, arrays, (layout.pack for layout in layouts), strict=True)
        )
        if isinstance(self._op, GenericOp):
            init = self._frame.values[self._op.outputs[0]]
            sums = self._placed(run_products(program, matrices, vectors), init.shape)
            return to_float(init.astype(np.float64) + sums, init.dtype)
        rows = run_products(program, matrices, vectors, self._score_rows)
        masked = np.broadcast_to(~self._counts.any(-1), rows.shape[:2])
        rows[masked] = np.nan if self._op.zero_masked is None else 0
        loops = Access(self._op.indexing_maps.data[-1].data).permutation() or ()
        result = self._placed(rows, [len(self._box[loop]) for loop in loops])
        return to_float(result, dtype_of(self._op.result.type))

    def _levelled(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices, (_, outputs, depth) = self._match.banked[0].indices, self._sized.roles[0]
        axes = tuple(axis for axis, index in enumerate(indices) if index.loop in outputs)
        scaled, factors = levelled(matrix, axes)
        access = Access(map_of(indices, len(self._box)).data)
        return scaled, self._arranged(np.broadcast_to(factors, matrix.shape), access, depth)

    def _score_rows(self, members: np.ndarray, vector: int, raw: np.ndarray) -> np.ndarray:
        return self._scored(raw, [extra[members, vector] for extra in self._extras])

    def _placed(self, rows: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """The inverse of `_arranged`, for the result."""
        batch, outputs, _ = self._sized.roles[-1]
        order = [*batch, *self._match.vector_loops, *outputs]
        others = [loop for loop in range(len(self._box)) if loop not in order]
        by_loop = rows.reshape([len(self._box[loop]) for loop in order] + [1] * len(others))
        result, access = np.zeros(shape), Access(self._op.indexing_maps.data[-1].data)
        access.write(result, self._box, by_loop.transpose(np.argsort(order + others)))
        return result

    def _elementwise(
        self, kind: Kind, program: Program, arrays: Sequence[np.ndarray], layout: Layout
    ) -> np.ndarray:
        dtype, wanted = kind.machine.dtype, dtype_of(self._op.results[0].type)
        packed = [layout.pack(array.astype(dtype)) for array in arrays]
        banks = run_elementwise(program, kind.kernel, kind.tilings[0], packed)
        result = layout.unpack(banks, arrays[0].shape)
        is_native = all(each == dtype for each in (wanted, *(array.dtype for array in arrays)))
        if not is_native and not (
            all(is_in_range(array, dtype) for array in chain_values(kind.kernel, arrays))
            and (np.isfinite(result) | ~np.all([np.isfinite(x) for x in arrays], axis=0)).all()
        ):
            raise error_at(self._op, f"a value is outside the range of the cores' {dtype} numbers")
        return result.astype(wanted)


def _limits(kind: Kind, step: Step) -> dict[str, int]:
    """The largest value of each of a step's fields. None is allowed in the wrong form of kernel."""
    form, tilings = kind.kernel.form, kind.tilings
    if isinstance(step, Apply | Store):
        return {
            "bursts": registers(kind.machine) if form == ELEMENTWISE else -1,
            "address": tilings[0].bursts - step.bursts,
            "instruction": len(kind.kernel.operations) - 1,
        }
    if isinstance(step, Softmax):
        return {"items": tilings[0].items - step.item if form == ATTENTION else -1}
    if not isinstance(step, Write | Clear | Mac | Read):
        return {}
    if form == ELEMENTWISE or step.matrix >= len(tilings):
        return {"matrix": len(tilings) - 1 - (form == ELEMENTWISE)}
    t, role = tilings[step.matrix], OUTPUTS if isinstance(step, Read) else DEPTH
    outputs, steps = getattr(step, "outputs", 0), getattr(step, "steps", 0)
    return {
        "item": t.items - 1,
        "start": t.product.repeats[role] * t.padded_share(role) - (outputs or steps),
        "outputs": t.outputs,
        "steps": t.steps,
        "address": t.bursts - (outputs - 1) * t.steps - steps,
        **dict.fromkeys(("buffer", "accumulator"), t.halves - 1),
    }


def program_fault(kind: Kind, program: Program) -> str | None:
    """Why a program that was read from IR does not suit its op's layouts, if it does not."""
    channels = kind.tilings[0].draft.channels
    width = prod(channels[OUTPUTS:])
    for group in program:
        starts = {channel - channel % width for channel in group.channels}
        if len(group.channels) != width * len(starts) or max(group.channels) >= prod(channels):
            return f"a group must consist of whole sets of {width} of {prod(channels)} channels"
        if not group.instructions:
            return "a group has no steps"
        for name, step in group.instructions:
            if name.partition(".")[0] not in ("pim", kind.dialect):
                return f"a machine of kind {kind.machine.kind} has no {name}"
            limits = _limits(kind, step)
            for field, value in zip(step._fields, step, strict=True):
                least = int(field in ("outputs", "steps", "bursts", "items"))
                if not least <= value <= limits.get(field, value):
                    return f"'{field} {value}' of {name} is out of range for these layouts"
    return None
