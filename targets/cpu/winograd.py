"""Decides which convolutions run faster as Winograd's products."""

from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern

from layline.dialects import nn
from layline.dialects.diagnostics import remark
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.dialects.weights import constant_of
from layline.targets.cpu.machine import Machine, load_machine
from layline.targets.cpu.plans.access import bandwidth
from layline.transforms.arguments.typical_sizes import TypicalSizes
from layline.transforms.compute.dead_code import remove_dead_ops
from layline.transforms.compute.inlining import formulas_of
from layline.transforms.compute.kernels import outside_values
from layline.transforms.compute.winograd import POINTS, TAPS, Convolution, rewrite_convolution
from layline.transforms.functions import open_functions

_MARGIN = 0.85  # The gain must be worth the larger filter and the less exact sums.
_TRANSFORM_CYCLES = 5  # For each vector that is transformed.
_TILE_CYCLES = 30


@dataclass(frozen=True)
class WinogradPass(ModulePass):
    """Rewrites f32 3x3 convolutions as F(4x4, 3x3) or F(2x2, 3x3), where that takes fewer cycles.

    It runs after `layline-simplify`, and before layouts are assigned.
    """

    name = "layline-cpu-winograd"

    machine: str | None = None
    shapes: tuple[str, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in open_functions(op):
            pattern = _UseWinograd(load_machine(self.machine), TypicalSizes(function, self.shapes))
            if PatternRewriteWalker(pattern, apply_recursively=False).rewrite_region(function.body):
                remove_dead_ops(function.body.block)


@dataclass
class _UseWinograd(RewritePattern):
    machine: Machine
    sizes: TypicalSizes

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, nn.FusedOp | GenericOp) or isinstance(op.parent_op(), nn.FusedOp):
            return
        tensors = filter(is_tensor, outside_values(op))
        if not any(shape_of(value).count(TAPS) >= 2 and constant_of(value) for value in tensors):
            return
        formulas = formulas_of(op)
        if len(formulas) != 1 or (convolution := Convolution.of(formulas[0])) is None:
            return
        direct = self._cycles(convolution, 1)
        cycles, tile = min((self._cycles(convolution, tile), tile) for tile in POINTS)
        if cycles < _MARGIN * direct:
            remark(
                op, f"uses Winograd tiles of {tile}x{tile}: {cycles:.0f} cycles for {direct:.0f}"
            )
            rewriter.replace(op, [], [rewrite_convolution(op, convolution, tile, rewriter)])

    def _cycles(self, convolution: Convolution, tile: int) -> float:
        """A tile of 1 is the direct convolution. Filters come from memory, as in a whole model."""
        machine, extents = self.machine, convolution.formula.extents
        channels, features, *batch = (
            self.sizes(extents[loop][0])
            for loop in (convolution.channel, convolution.feature, *convolution.batch)
        )
        lanes, points = machine.vector_bytes // 4, (tile + TAPS - 1) ** 2
        rows = prod(batch) * prod(convolution.tiles(tile))
        vectors = [-(-count // lanes) for count in (channels, features)]
        products = points * rows * channels * vectors[1] / machine.fma_units
        streaming = points * channels * features * 4 / machine.memory_bandwidth
        cycles = max(products, streaming) + 0.2 * min(products, streaming)
        if tile == 1:
            return cycles
        transformed = points * rows * sum(vectors)
        traffic = transformed * machine.vector_bytes
        cycles += transformed * _TRANSFORM_CYCLES + 2 * traffic / bandwidth(machine, traffic)
        return cycles + points * -(-rows // 6) * _TILE_CYCLES
