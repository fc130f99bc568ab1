"""What a kernel knows while it runs: its buffers, scalars and sizes, and its share of the work."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from xdsl.dialects.builtin import ShapedType
from xdsl.ir import Operation, SSAValue

from layline.dialects.diagnostics import error_at
from layline.dialects.layout import Factor, Layout, layout_of
from layline.dialects.tensor_types import is_tensor, shape_of, tensor_type
from layline.targets.cpu.dialect import KernelOp
from layline.targets.cpu.llvm.builder import Builder, Index
from layline.targets.cpu.llvm.types import I32, I64, PTR, Value, register_type
from layline.targets.cpu.runtime.program import Failure
from layline.transforms.compute.extents import Dim, Extent
from layline.transforms.compute.formulas import Formula


class Buffer:
    """A tensor in memory. Offsets count elements.

    A slice has a `layout` that its type does not show, and lies in a tensor of the shape `room`.
    """

    def __init__(
        self,
        b: Builder,
        tensor: SSAValue,
        pointer: Value,
        shape: Sequence[Index],
        layout: Layout | None = None,
        room: Sequence[Index] | None = None,
    ) -> None:
        self.b = b
        self.pointer = pointer
        self.shape = shape
        self.element = tensor_type(tensor).element_type
        self.layout: Layout = layout or layout_of(tensor.type)
        self.physical_shape: list[Index] = []
        self.strides: dict[Factor, Index] = {}
        stride: Index = 1
        for factor in reversed(self.layout.factors):
            self.strides[factor] = stride
            padded = b.add((room or shape)[factor.dim], sum(self.layout.margins(factor.dim)))
            size = factor.size or b.mul(b.ceildiv(padded, factor.granule), factor.ragged or 1)
            self.physical_shape.insert(0, size)
            stride = b.mul(stride, size)

    def offset(self, indices: Sequence[Index]) -> Index:
        """Of the element at scalar indices, or of one element for each lane of vectors."""
        b, total = self.b, 0
        for factor, stride in self.strides.items():
            index = b.add(indices[factor.dim], self.layout.margins(factor.dim)[0])
            digit = b.udiv(index, factor.divisor)
            total = b.add(
                total, b.mul(b.urem(digit, factor.size) if factor.size else digit, stride)
            )
        return total

    def step(self, dim: int, distance: int) -> Index:
        """How far the offset moves when an index does, without carrying into another factor."""
        digits = self.layout.digits(dim)
        factor = next((f for f in digits if f.divisor <= abs(distance)), digits[-1])
        return self.b.mul(self.strides[factor], distance // factor.divisor)


class Frame:
    """Reads a launch's operands from the slots."""

    def __init__(self, b: Builder, kernel: KernelOp) -> None:
        self.b = b
        self.kernel = kernel
        self.failures: list[Failure] = []
        slots, part, parts = b.function.args
        self.part, self.parts = (part, parts) if kernel.max_parts > 1 else (0, 1)
        block = kernel.body.block
        assert block.last_op is not None
        values = [*block.args, *block.last_op.operands]
        sizes = iter(range(len(values), 1 << 30))
        self.buffers: dict[SSAValue, Buffer] = {}
        self.scalars: dict[SSAValue, Value] = {}
        for slot, value in enumerate(values):
            if is_tensor(value):
                shape = [n if n >= 0 else b.read(slots, next(sizes), I64) for n in shape_of(value)]
                self.buffers[value] = Buffer(b, value, b.read(slots, slot, PTR), shape)
            elif not isinstance(value.type, ShapedType):
                address = b.address(slots, slot, I64)
                self.scalars[value] = b.read(address, 0, register_type(value.type))

    def extent(self, extent: Extent) -> Index:
        if isinstance(extent, int):
            return extent
        if isinstance(extent, Dim) and extent.tensor in self.buffers:
            return self.buffers[extent.tensor].shape[extent.axis]
        if isinstance(extent, SSAValue) and extent in self.scalars:
            return self.scalars[extent]
        raise error_at(self.kernel, "a size that is computed inside a kernel is not supported")

    def size(self, formula: Formula, *loops: int) -> Index:
        """The number of points of these loops."""
        return self.product(self.extent(n) for loop in loops for n in formula.extents[loop])

    def product(self, factors: Iterable[Index]) -> Index:
        return reduce(self.b.mul, factors, 1)

    def share(self, count: Index) -> tuple[Index, Index]:
        """This part's range of `count` items."""
        b = self.b
        start = b.udiv(b.mul(count, self.part), self.parts)
        return start, b.udiv(b.mul(count, b.add(self.part, 1)), self.parts)

    def point(self, formula: Formula, loops: Sequence[int], number: Index) -> dict[int, Index]:
        """The counters of nested loops at their `number`-th point."""
        counters: dict[int, Index] = {}
        for loop in reversed(loops[1:]):
            size = self.size(formula, loop)
            counters[loop], number = self.b.urem(number, size), self.b.udiv(number, size)
        return counters | dict.fromkeys(loops[:1], number)

    def return_if_empty(self, formula: Formula) -> bool:
        """Ends a call that stores nothing. True if every call is one."""
        points = self.size(formula, *formula.loops)
        if not isinstance(points, int):
            with self.b.when(self.b.compare("==", points, 0), likely=False):
                self.leave()
        return isinstance(points, int) and points == 0

    def go_alone(self) -> None:
        """Leaves all the work to the first part, for steps that must not overlap."""
        if not isinstance(self.parts, int):
            with self.b.when(self.b.compare("!=", self.part, 0)):
                self.leave()
            self.part, self.parts = 0, 1

    def leave(self) -> None:
        """Skips the rest of the compute op."""
        self.b.ret(I32(0))

    def fail_if(self, wrong: Value, culprit: Callable[[Operation], bool], message: str) -> None:
        """Stops the kernel, blaming the first of its ops that `culprit` accepts."""
        failure = Failure(next(filter(culprit, self.kernel.walk()), self.kernel), message)
        if failure not in self.failures:
            self.failures.append(failure)
        with self.b.when(self.b.any_lane(self.b.value(wrong)), likely=False):
            self.b.ret(I32(self.failures.index(failure) + 1))
