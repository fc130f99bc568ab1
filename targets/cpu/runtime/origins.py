"""Moves constant indices out of a kernel, and into the pointers that it is given.

The steps of an unrolled loop read and write different slices of one tensor, as `x[3, i, j]` and
`x[4, i, j]`. Once each is handed its own slice's address, they are the same code.
"""

from xdsl.dialects.builtin import AffineMapAttr, ArrayAttr
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import BlockArgument, Operation, Use
from xdsl.ir.affine import AffineConstantExpr, AffineMap

from layline.dialects.layout import Layout, layout_of
from layline.dialects.tensor_types import is_tensor
from layline.targets.cpu.dialect import GemmOp, LoopsOp, ReturnOp
from layline.transforms.compute.inlining import writes_once
from layline.transforms.compute.nests import Nest

type Origins = dict[int, dict[int, int]]
"""For some operands of a launch, the index of the element to point at: by dimension, outermost
in memory first."""


def take_origins(kernel: Operation) -> Origins:
    """Sets to 0 each index that is one constant wherever the kernel uses an argument."""
    if not isinstance(kernel, LoopsOp | GemmOp):
        return {}
    origins: Origins = {}
    arguments = kernel.body.block.args
    for argument in filter(is_tensor, arguments):
        if not (constants := _constant_indices(argument)):
            continue
        layout, uses = layout_of(argument.type), list(argument.uses)
        order = [factor.dim for factor in layout.factors]
        updates = [use for use in uses if _is_output(use)]
        is_permuted = len(order) == layout.rank and layout == Layout.ordered(order)
        if not is_permuted or not all(_stores_in_place(use.operation) for use in updates):
            continue
        origins[argument.index] = {dim: constants.get(dim, 0) for dim in order}
        if updates:
            origins[len(arguments)] = origins[argument.index]
        for use in uses:
            _clear(use, constants)
    return origins


def _constant_indices(argument: BlockArgument) -> dict[int, int]:
    """By dimension, the indices other than 0 on which all uses agree."""
    shared: set[tuple[int, int]] | None = None
    for use in argument.uses:
        if not isinstance(use.operation, GenericOp):
            return {}
        indices = enumerate(use.operation.indexing_maps.data[use.index].data.results)
        own = {(dim, i.value) for dim, i in indices if isinstance(i, AffineConstantExpr)}
        shared = own if shared is None else shared & own
    return {dim: index for dim, index in shared or () if index}


def _is_output(use: Use) -> bool:
    return use.index >= len(use.operation.operands) - len(use.operation.results)


def _stores_in_place(op: Operation) -> bool:
    """Whether `op` makes the kernel's only result, without first copying all of its init."""
    is_last = isinstance(op.next_op, ReturnOp) and len(op.results) == 1
    nest = Nest.of(op) if is_last else None
    return nest is not None and not nest.reductions and writes_once(nest, 0)


def _clear(use: Use, constants: dict[int, int]) -> None:
    assert isinstance(use.operation, GenericOp)
    maps = list(use.operation.indexing_maps.data)
    old = maps[use.index].data
    indices = (AffineConstantExpr(0) if n in constants else i for n, i in enumerate(old.results))
    maps[use.index] = AffineMapAttr(AffineMap(old.num_dims, old.num_symbols, tuple(indices)))
    use.operation.indexing_maps = ArrayAttr(maps)
