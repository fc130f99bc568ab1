"""`cpu.gemm` for a triangular product: each tile of rows sums over an extent of its own.

The terms that all of a tile's rows keep go through the microkernel. The few along the diagonal
follow, row by row, so nothing on the far side of it can reach a result.
"""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects.builtin import f64

from layline.targets.cpu.dialect import GemmSchedule
from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.gemm import Gemm
from layline.targets.cpu.kernels.microkernel import Microkernel, Steps, Tile
from layline.targets.cpu.llvm.builder import Index
from layline.targets.cpu.llvm.types import I64, register_type
from layline.targets.cpu.plans.products import Product, batch_loops
from layline.targets.cpu.plans.triangles import Triangle


class TriangularGemm(Gemm):
    def __init__(
        self, frame: Frame, product: Product, schedule: GemmSchedule, triangle: Triangle
    ) -> None:
        super().__init__(frame, product, product.levels() or [], schedule)
        self.triangle = triangle

    def share(self, items: Index) -> Sequence[Index]:
        """A panel of block `n` is `2n + 1` units of work, so `n` blocks take `n * n` a panel."""
        b, even = self.b, super().share(items)
        if isinstance(self.frame.parts, int) or batch_loops(self.product):
            return even

        panels = b.max(b.ceildiv(self.columns, self.width), 1)

        def items_within(share: Index) -> Index:
            work = b.mul(share, b.udiv(items, panels))
            square = b.sitofp(b.value(b.udiv(work, panels)), register_type(f64))
            blocks = b.fptosi(b.intrinsic("sqrt", [square]), I64)
            whole = b.mul(blocks, panels)
            rest = b.udiv(b.sub(work, b.mul(whole, blocks)), b.add(b.mul(blocks, 2), 1))
            return b.add(whole, rest)

        if self.triangle.is_lower:
            return [items_within(bound) for bound in even]
        return [b.sub(items, items_within(b.sub(items, bound))) for bound in even]

    def multiply(self, kernel: Microkernel, sums: list[Steps], top: Index, start: Index) -> Tile:
        b, (steps,), is_lower = self.b, sums, self.triangle.is_lower
        edge = b.sub(b.add(top, self.triangle.shift), start)  # The top row's, in this stretch.
        near, far = (
            b.min(b.max(b.add(edge, row), 0), steps.trips) for row in (0, len(kernel.rows) - 1)
        )
        first, count = (0, near) if is_lower else (far, b.sub(steps.trips, far))
        rows = [row.moved(b, b.mul(first, steps.broadcast)) for row in kernel.rows]
        common = replace(kernel, rows=rows, panel=kernel.panel.moved(b, b.mul(first, steps.vector)))
        tile = common.run([steps._replace(trips=count)])
        width = len(kernel.masks)
        with b.loop(near, far, 1, [vector for row in tile for vector in row]) as trip:
            panel = kernel.panel.moved(b, b.mul(trip.index, steps.vector))
            vectors = [
                panel.load(b, n * kernel.lanes, kernel.lanes, mask)
                for n, mask in enumerate(kernel.masks)
            ]
            for number, row in enumerate(kernel.rows):
                kept = b.compare("<" if is_lower else ">=", trip.index, b.add(edge, number))
                factor = row.load(b, b.mul(trip.index, steps.broadcast), None)
                mask = b.splat(kept, kernel.lanes)
                for place, vector in enumerate(vectors, number * width):
                    total = trip.carried[place]
                    trip.carried[place] = b.where(mask, b.fmuladd(factor, vector, total), total)
        return [trip.carried[n : n + width] for n in range(0, len(trip.carried), width)]
