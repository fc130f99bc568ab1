"""Attention and pooling on packed tokens: one `ragged.map` over the sequences."""

from dataclasses import replace

from xdsl.dialects.builtin import TensorType, i1
from xdsl.ir import Block, Region, SSAValue

from layline.dialects import nn, ragged
from layline.dialects.tensor_types import tensor_type
from layline.transforms.compute.decomposition import LoopSpace
from layline.transforms.compute.expressions import (
    Accumulator,
    Captured,
    Constant,
    Expr,
    Gather,
    Position,
    Read,
    loops_used,
    reindex,
    rewrite,
    substituted,
    walk,
)
from layline.transforms.compute.extents import extents_of, static_shape
from layline.transforms.compute.identities import simplify
from layline.transforms.compute.indexing import Affine, loop_indices, map_of
from layline.transforms.compute.scalar_regions import index_arithmetic, write_block
from layline.transforms.ragged.building import Slices, new_map
from layline.transforms.unpad.mask import Axes
from layline.transforms.unpad.sites import Site, index_expressions, product_of
from layline.transforms.unpad.tokens import Tokens, renumbering


def pack_attention(tokens: Tokens, site: Site, queries: Axes, keys: Axes, score: Expr) -> SSAValue:
    op, tables, graph = site.op, tokens.tables, tokens.graph
    assert isinstance(op, nn.AttentionOp)
    space = tokens.space(op, site.extents, queries, keys)

    def rows(expr: Expr, loops: Axes) -> Read:
        return tokens.rows(tokens.convert(site, [expr], space, loops)[0], space, loops.sequence)

    score = _with_scalar_indices(tokens, site, score, queries, keys)
    if tables.only_real:
        score = _given_real_tokens(tokens, score, queries, keys)
    parts = _parts(score, product_of(op), queries, keys)
    operands = list(map(rows, site.roots[:3], (queries, keys, keys), strict=True))
    operands += (rows(part, loops) for part, loops in parts.items())

    (axes,) = graph.axes(op.result)
    result = [site.writes[0].indices[axis] for axis in graph.features(op.result, axes)]
    features = [space.extents[index.loop or 0] for index in result]
    element = tensor_type(op.result).element_type
    outer = new_map(
        space.builder, tables.batch, [([tables.tokens, *features], element)], op.location
    )
    slices = Slices(outer)
    tensors = dict.fromkeys(read.tensor for read in operands)
    sliced = {tensor: slices.rows(tensor, tables.offsets, tables.lengths) for tensor in tensors}
    places, order = renumbering(space.extents)
    maps = [*(read.indices for read in operands), (Affine.of_loop(queries.sequence), *result)]

    arguments: dict[Expr, Expr] = {p: Accumulator(n, p.type) for n, p in enumerate(parts, 1)}
    block = Block(arg_types=[op.score_type, *(part.type for part in parts)])
    bound = dict[Expr, SSAValue](
        zip([product_of(op), *arguments.values()], block.args, strict=True)
    )
    values = write_block(block, bound, substituted([score], arguments), (), op.location)
    block.add_op(terminator := nn.YieldOp(*values))
    terminator.location = op.location
    attention = nn.AttentionOp(
        [sliced[read.tensor] for read in operands],
        [map_of(tuple(i.substitute(places) for i in indices), len(order)) for indices in maps],
        Region(block),
        TensorType(element, static_shape([tables.tokens, *features])),
        zero_masked=True,
    )
    slices.write(slices.add(attention).result, 0, ragged.Place(slices.entry(tables.offsets)))
    return outer.outputs[0]


def _with_scalar_indices(
    tokens: Tokens, site: Site, score: Expr, queries: Axes, keys: Axes
) -> Expr:
    """A table over both queries and keys is looked up in the region, by their positions."""

    def rule(expr: Expr) -> Expr | None:
        if not {queries.sequence, keys.sequence} <= loops_used(expr):
            return None
        if isinstance(expr, Position):
            return index_arithmetic(expr.index)
        if isinstance(expr, Read | Gather):
            indices = rewrite(index_expressions(expr), rule)
            place = expr.location if isinstance(expr, Gather) else None
            return Gather(tokens.padded(expr.tensor, site.op), indices, place)
        return None

    return rewrite([score], rule)[0]


def _given_real_tokens(tokens: Tokens, score: Expr, *pairs: Axes) -> Expr:
    """Folds the parts of a score that only ask whether a position is padding."""
    mask, facts = tokens.plan.mask, dict[Expr, Expr]()
    for loops in pairs:
        facts |= {mask.is_real(loops): Constant(1, i1), mask.is_padded(loops): Constant(0, i1)}
        if mask.is_boolean:
            facts[mask.at(loops)] = Constant(int(mask.convention.usual), i1)

    def rule(expr: Expr) -> Expr | None:
        if getattr(expr, "tensor", None) not in tokens.graph.gated:
            return simplify(expr)
        (known,) = rewrite(substituted([tokens.plan.prover.opened(expr)], facts), simplify)
        return known if isinstance(known, Constant) else None

    return rewrite([score], rule)[0]


def _parts(score: Expr, product: Expr, queries: Axes, keys: Axes) -> dict[Expr, Axes]:
    """The largest parts of a score that belong to a query alone, or to a key alone."""
    both = {queries.sequence, keys.sequence}
    joint = {e for e in walk(score) if product in walk(e) or both <= loops_used(e)}
    children = [child for expr in walk(score) if expr in joint for child in expr.children]
    return {
        part: queries if queries.sequence in loops_used(part) else keys
        for part in (*children, score)
        if part not in joint and not isinstance(part, Constant | Captured)
    }


def pack_pooling(tokens: Tokens, site: Site, loops: Axes) -> SSAValue:
    """The reduction's result, in its own shape."""
    op, nest, tables = site.op, site.nest, tokens.tables
    assert nest is not None
    init, indices, value = nest.outputs[0]
    start, space = tokens.graph.flow.fill_value(init), tokens.space(op, site.extents, loops)
    assert start is not None
    (value,) = tokens.convert(site, [value], space, loops)
    leaves = [e for e in walk(value) if isinstance(e, Read | Gather)]
    rows: dict[Expr, Read] = {
        leaf: tokens.rows(leaf, space, loops.sequence)
        for leaf in leaves
        if loops.sequence in loops_used(leaf)
    }
    kept = [i.loop for i in indices if i.loop is not None and space.extents[i.loop] != 1]
    shape = [tables.batch, *(space.extents[loop] for loop in kept)]
    outer = new_map(space.builder, tables.batch, [(shape, value.type)], op.location)
    slices = Slices(outer)
    needed = set(walk(*substituted([value], rows)))
    sliced: dict[Expr, Expr] = {
        leaf: Read(slices.rows(read.tensor, tables.offsets, tables.lengths), read.indices)
        for leaf, read in rows.items()
        if read in needed
    }
    extents = list(space.extents)
    extents[loops.sequence] = slices.entry(tables.lengths)
    inner = replace(space, builder=slices.builder, extents=extents)
    over = [loop for loop in sorted(site.mixed) if extents[loop] != 1]
    (value,) = substituted([value], sliced)
    total = inner.update(inner.store(start, kept).tensor, value, kept, over)
    slices.write(total.tensor, 0, ragged.Place(outer.index))

    batch = Affine() if loops.batch is None else Affine.of_loop(loops.batch)
    axes = range(len(indices))
    pooled = Read(outer.outputs[0], (batch, *loop_indices(kept)))
    (element,) = reindex([pooled], nest.at(loop_indices(axes)))
    return LoopSpace(space.builder, extents_of(init), op.location).store(element, axes).tensor
