"""Handlers for `linalg.pack` and `linalg.unpack`."""

import numpy as np

from layline.dialects.diagnostics import error_at
from layline.dialects.shapes import format_shape
from layline.dialects.upstream.composite import TilingOp
from layline.transforms.evaluator.indexing import grids
from layline.transforms.evaluator.interpreter import Frame, evaluates
from layline.transforms.evaluator.tensors import merge_sizes

Arrays = list[np.ndarray]


@evaluates(TilingOp)
def _pack_or_unpack(op: TilingOp, operands: Arrays, frame: Frame) -> Arrays:
    source, destination, *rest = operands
    padding = rest.pop(0) if op.padding is not None else None
    plain, packed = (source, destination) if op.PACKS else (destination, source)
    sizes = merge_sizes(op.static_inner_tiles.get_values(), rest)
    tiles = dict(zip(op.inner_dims_pos.get_values(), sizes, strict=True))
    if min(sizes, default=1) < 1:
        raise error_at(op, f"tile sizes must be positive, not {sizes}")
    counts = [-(-plain.shape[axis] // tiles.get(axis, 1)) for axis in op.outer_order]
    lacks_padding = op.PACKS and padding is None and plain.size != packed.size
    if packed.shape != (*counts, *sizes) or lacks_padding:
        given, tiled = format_shape(plain.shape), format_shape(packed.shape)
        raise error_at(op, f"a tensor of shape {given} does not pack into {tiled}")
    index = grids([range(size) for size in plain.shape])
    places = (
        *(index[axis] // tiles.get(axis, 1) for axis in op.outer_order),
        *(index[axis] % size for axis, size in tiles.items()),
    )
    if not op.PACKS:
        return [source[places]]
    result = np.full(packed.shape, 0 if padding is None else padding, packed.dtype)
    result[places] = source
    return [result]
