"""The mask argument, what its values mean, and the record of which results are padded."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import numpy as np
from xdsl.builder import Builder
from xdsl.dialects import arith, cf, tensor
from xdsl.dialects.builtin import AnyFloat, ArrayAttr, DenseArrayBase, IntegerType, i1, i64
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, BlockArgument, SSAValue
from xdsl.rewriter import InsertPoint

from layline.dialects.diagnostics import error_at
from layline.dialects.tensor_types import is_tensor, shape_of, tensor_type
from layline.transforms.compute.expressions import Constant, Expr, Read, compare
from layline.transforms.compute.extents import Dim, Extent, extent_of, extents_of, materialize
from layline.transforms.compute.indexing import Affine

UNPADDED = "ragged.unpadded"
"""Marks a function that has been unpadded: see `record`."""

_LOW = -9984.0  # What bf16 makes of -10000, the highest bias in common use.
_MISMATCH = "the mask must have the batch size and the length of the sequences that it masks"


class Axes(NamedTuple):
    """The axes of a tensor, or the loops of an op, that run over the mask's positions."""

    batch: int | None
    """None when the mask holds a single sequence."""
    sequence: int


class Convention(NamedTuple):
    """A position is padding if the mask's value there is from `low` to `high`."""

    low: float
    high: float
    usual: float
    """The value that real positions normally have."""
    description: str


CONVENTIONS = (
    Convention(0, 0, 1, "0"),
    Convention(1, 1, 0, "1"),
    Convention(-inf, _LOW, 0, f"{_LOW:g} or less"),
)


class Mask(NamedTuple):
    argument: BlockArgument
    axes: Axes
    convention: Convention = CONVENTIONS[0]

    @staticmethod
    def of(function: FuncOp, number: int) -> Mask:
        if not 0 <= number < len(function.args):
            raise error_at(function, f"the mask cannot be arg{number}: there is no such argument")
        argument = function.args[number]
        shape = shape_of(argument) if is_tensor(argument) else ()
        long = [axis for axis, size in enumerate(shape) if size != 1]
        if not shape or len(long) > 2 or not isinstance(_element(argument), IntegerType | AnyFloat):
            raise error_at(
                argument, f"a mask must be a tensor of batch x sequence, not {argument.type}"
            )
        last = len(shape) - 1
        if long in ([], [0]):  # One sequence, or sequences of one position.
            return Mask(argument, Axes(0 if long and last else None, last))
        return Mask(argument, Axes(long[0] if len(long) == 2 else None, long[-1]))

    def readings(self) -> list[Mask]:
        """The mask under each convention that its type allows, the default first."""
        count = 3 if isinstance(_element(self.argument), AnyFloat) else 2
        return [self._replace(convention=convention) for convention in CONVENTIONS[:count]]

    @property
    def batch(self) -> Extent:
        return 1 if self.axes.batch is None else extent_of(self.argument, self.axes.batch)

    @property
    def length(self) -> Extent:
        return extent_of(self.argument, self.axes.sequence)

    def require_equal(self, builder: Builder, *sizes: Extent) -> None:
        first, second = (materialize(builder, size) for size in sizes)
        equal = builder.insert(arith.CmpiOp(first, second, "eq"))
        check = builder.insert(cf.AssertOp(equal, _MISMATCH))
        equal.location = check.location = self.argument.location

    def skip_reshapes(self) -> bool:
        """Replaces reshapes to another argument's sizes, as in `mask.view(batch, -1)`, by checks.

        Returns whether there were any.
        """
        found = False
        for flat in [use.operation for use in self.argument.uses]:
            uses = flat.results[0].uses if isinstance(flat, tensor.CollapseShapeOp) else ()
            for op in [use.operation for use in uses]:
                if isinstance(op, tensor.ExpandShapeOp) and self._is_shaped_like(op.result):
                    for sizes in zip(extents_of(op.result), extents_of(self.argument), strict=True):
                        self.require_equal(Builder(InsertPoint.before(op)), *sizes)
                    op.result.replace_all_uses_with(self.argument)
                    found = True
        return found

    def _is_shaped_like(self, value: SSAValue) -> bool:
        return value.type == self.argument.type and all(
            isinstance(size, int)
            or (isinstance(size, Dim) and isinstance(size.tensor, BlockArgument) and size.axis == n)
            for n, size in enumerate(extents_of(value))
        )

    def at(self, loops: Axes) -> Read:
        return read_at(self.argument, self.axes, loops)

    def is_real(self, loops: Axes) -> Expr:
        low, high, *_ = self.convention
        return self._compared("ne" if low == high else "gt", high, loops)

    def is_padded(self, loops: Axes) -> Expr:
        low, high, *_ = self.convention
        return self._compared("eq" if low == high else "le", high, loops)

    def is_unusual(self, loops: Axes) -> Expr:
        return self._compared("ne", self.convention.usual, loops)

    def _compared(self, relation: str, number: float, loops: Axes) -> Expr:
        value = self.at(loops)
        if not isinstance(value.type, AnyFloat):
            return compare("arith.cmpi", relation, value, Constant(int(number), value.type))
        predicate = ("u" if relation in ("ne", "gt") else "o") + relation  # NaN is not padding.
        return compare("arith.cmpf", predicate, value, Constant(float(number), value.type))

    @property
    def is_boolean(self) -> bool:
        return _element(self.argument) == i1


def _element(value: SSAValue) -> Attribute:
    return tensor_type(value).element_type


def read_at(tensor: SSAValue, axes: Axes, loops: Axes) -> Read:
    """The element of a tensor whose other axes have size 1."""
    places = {a: Affine.of_loop(n) for a, n in zip(axes, loops, strict=True) if n is not None}
    return Read(tensor, tuple(places.get(axis, Affine()) for axis in range(len(shape_of(tensor)))))


def record(function: FuncOp, mask: Mask, results: Sequence[Sequence[Axes]]) -> None:
    """Lists the convention's number, then each result's number with its batch and sequence axes."""
    rows = [[CONVENTIONS.index(mask.convention)]]
    for number, pairs in enumerate(results):
        rows += ([number, -1 if batch is None else batch, sequence] for batch, sequence in pairs)
    function.attributes[UNPADDED] = ArrayAttr(DenseArrayBase.from_list(i64, row) for row in rows)


def zero_padding(function: FuncOp, mask: np.ndarray, number: int, result: np.ndarray) -> np.ndarray:
    """What an unpadded function returns as result `number`, given what the original did."""
    recorded = function.attributes.get(UNPADDED)
    if not isinstance(recorded, ArrayAttr):
        return result
    (convention,), *rows = (map(int, row.get_values()) for row in recorded.data)
    low, high, *_ = CONVENTIONS[convention]
    values = mask.astype(np.float64)
    padded = (low <= values) & (values <= high)
    for owner, batch, sequence in rows:
        axes = [axis for axis in (batch, sequence) if axis >= 0]
        if owner != number or max(axes) >= result.ndim:
            continue
        result = result.copy()
        view = np.moveaxis(result, axes, range(len(axes)))
        if np.prod(view.shape[: len(axes)]) == padded.size:
            view[padded.reshape(view.shape[: len(axes)])] = 0
    return result
