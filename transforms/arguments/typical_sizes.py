"""Representative values of a function's dynamic sizes, by which costs are judged."""

from collections.abc import Iterable
from math import prod

import numpy as np
from xdsl.dialects import memref, tensor
from xdsl.dialects.builtin import IndexType, IntegerType, ModuleOp, ShapedType
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from layline.dialects.element_types import dtype_of
from layline.dialects.tensor_types import is_tensor, shape_of
from layline.errors import LaylineError
from layline.transforms.arguments.shape_hints import parse_shape_hints
from layline.transforms.compute.extents import Dim, Extent, extent_of, extents_of, groups_of
from layline.transforms.evaluator import evaluate_op

UNKNOWN_EXTENT = 128
"""Stands for a dynamic size about which nothing is known."""

_LARGEST = 1 << 40


class TypicalSizes:
    """Call it with an extent or an index value. `hints` are like `arg0=4x128`."""

    def __init__(self, function: FuncOp | ModuleOp, hints: Iterable[str] = ()) -> None:
        arguments = function.body.blocks[0].args
        self._shapes: dict[SSAValue, tuple[int, ...]] = {
            arguments[number]: shape
            for number, shape in parse_shape_hints(hints).items()
            if number < len(arguments)
        }
        self._scalars: dict[SSAValue, np.ndarray] = {}
        for op in function.body.blocks[0].ops:
            if isinstance(op, tensor.PadOp):  # In order, so that a chain of them is followed once.
                self._shapes[op.result] = self.shape(op.source)
            if not op.results or not all(_is_integer(result) for result in op.results):
                continue
            if isinstance(op, tensor.DimOp | memref.DimOp):
                self._scalars[op.result] = np.asarray(self(Dim(op.source, self(op.index))))
            elif op.dialect_name() == "arith" and all(map(_is_integer, op.operands)):
                operands = {v: np.asarray(self._scalar(v), dtype_of(v.type)) for v in op.operands}
                try:
                    self._scalars.update(zip(op.results, evaluate_op(op, operands), strict=True))
                except LaylineError:  # A division by zero, which real sizes need not reach.
                    continue

    def __call__(self, extent: Extent) -> int:
        if isinstance(extent, int):
            return extent
        if isinstance(extent, SSAValue):
            return min(max(int(self._scalar(extent)), 0), _LARGEST)
        value, axis = extent
        declared = value.type.get_shape() if isinstance(value.type, ShapedType) else ()
        if axis >= len(declared):
            return UNKNOWN_EXTENT
        if declared[axis] >= 0:
            return declared[axis]
        if is_tensor(value) and (traced := extent_of(value, axis)) != extent:
            return self(traced)
        match op := value.owner:
            case tensor.CollapseShapeOp():
                return prod(self(extent_of(op.src, part)) for part in groups_of(op)[axis])
            case tensor.PadOp() if value not in self._shapes:
                return self(extent_of(op.source, axis))
        hint = self._shapes.get(value, ())
        return hint[axis] if axis < len(hint) else UNKNOWN_EXTENT

    def shape(self, value: SSAValue) -> tuple[int, ...]:
        static = shape_of(value)
        return static if min(static, default=0) >= 0 else tuple(map(self, extents_of(value)))

    def _scalar(self, value: SSAValue) -> np.ndarray:
        return self._scalars.get(value, np.asarray(UNKNOWN_EXTENT).astype(dtype_of(value.type)))


def _is_integer(value: SSAValue) -> bool:
    """Of a width that NumPy has. Plain memref programs may hold any other."""
    if isinstance(value.type, IntegerType):
        return value.type.bitwidth in (1, 8, 16, 32, 64)
    return isinstance(value.type, IndexType)
