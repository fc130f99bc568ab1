"""`cpu.gemm` for matrices whose width changes from one slice or call to the next."""

from dataclasses import replace
from functools import partial

from layline.targets.cpu.dialect import GemmSchedule
from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.gemm import Gemm
from layline.targets.cpu.kernels.microkernel import Microkernel, Source, Steps, Tile
from layline.targets.cpu.kernels.scope import Scope
from layline.targets.cpu.llvm.builder import Index
from layline.targets.cpu.llvm.types import PTR, bytes_of
from layline.targets.cpu.plans.products import Level, Product

_CACHE_SHARE = 8  # A stretch that spans less of L2 is read faster from where it is.


class VaryingGemm(Gemm):
    """The last panel takes only as many vectors as it needs.

    If the schedule says so, each long stretch of a panel is packed on the stack at its first use.
    That needs no pass over the operand beforehand, and no memory to hold it.
    """

    def __init__(
        self, frame: Frame, product: Product, levels: list[Level], schedule: GemmSchedule
    ) -> None:
        super().__init__(frame, product, levels, schedule)
        self.stage = None
        if schedule.staged:
            self.stage = self.b.scratch(self.fold.type, (schedule.depth + 1) * self.width)
            self.staged_from = self.b.scratch(PTR)
            self.b.write(self.staged_from, 0, PTR, PTR(None))

    def _panel(
        self, scope: Scope, column: Index, columns: Index | None, first: Index, last: Index
    ) -> None:
        widest, panel = self.schedule, partial(super()._panel, scope, column, columns, first, last)
        if columns is None or isinstance(columns, int):
            return panel()

        def narrow(vectors: int) -> None:
            self.schedule = widest._replace(vectors=vectors)
            panel()
            self.schedule = widest

        fewer = {vectors: partial(narrow, vectors) for vectors in range(1, widest.vectors)}
        self.b.cases(self.b.ceildiv(columns, self.product.lanes), fewer, panel)

    def multiply(self, kernel: Microkernel, sums: list[Steps], top: Index, start: Index) -> Tile:
        *whole, last = kernel.masks  # A panel has no more vectors than it needs.
        kernel = replace(kernel, masks=[*(None for _ in whole), last])
        if self.stage is None:
            return kernel.run(sums)
        b, (steps,), lanes, element = self.b, sums, kernel.lanes, self.fold.type
        width = len(kernel.masks) * lanes
        span = b.mul(b.mul(steps.trips, steps.vector), bytes_of(element))
        is_large = b.value(b.compare(">", span, b.machine.l2_bytes // _CACHE_SHARE))
        is_new = b.compare("!=", b.read(self.staged_from, 0, PTR), kernel.panel.pointer)
        with b.when(b.and_(is_large, is_new)):
            b.write(self.staged_from, 0, PTR, kernel.panel.pointer)
            with b.loop(0, steps.trips) as trip:
                row = kernel.panel.moved(b, b.mul(trip.index, steps.vector))
                for n, mask in enumerate(kernel.masks):
                    place = b.add(b.mul(trip.index, width), n * lanes)
                    b.write(self.stage, place, element, row.load(b, n * lanes, lanes, mask))
        panel = Source(b.where(is_large, self.stage, kernel.panel.pointer), element)
        stride = b.where(is_large, width, steps.vector)
        return replace(kernel, panel=panel, prefetch=None).run([steps._replace(vector=stride)])
