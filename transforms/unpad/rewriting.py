"""Applies a plan: packed ops replace padded ones, and results get their zeros."""

from dataclasses import replace

from xdsl.builder import Builder
from xdsl.dialects import tensor
from xdsl.dialects.builtin import ArrayAttr, DenseArrayBase, IntegerAttr, TensorType, i64
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from layline.dialects import nn
from layline.dialects.tensor_types import is_tensor, tensor_type
from layline.transforms.compute.dead_code import remove_dead_ops
from layline.transforms.compute.decomposition import LoopSpace
from layline.transforms.compute.expressions import Expr, substituted
from layline.transforms.compute.extents import extents_of, groups_of, materialize, static_shape
from layline.transforms.compute.indexing import Affine
from layline.transforms.compute.kernels import outside_values
from layline.transforms.compute.nests import Output
from layline.transforms.unpad.mask import Axes
from layline.transforms.unpad.plan import Packing, Plan
from layline.transforms.unpad.sequences import pack_attention, pack_pooling
from layline.transforms.unpad.sites import Reshape, Site, index_expressions
from layline.transforms.unpad.tokens import Tokens, renumbering


def apply_plan(plan: Plan) -> list[list[Axes]]:
    """Returns the axes along which each result has zeros for padding."""
    graph, block = plan.graph, plan.graph.flow.block
    ops = list(block.ops)
    first = next((op for op in ops if op in plan.packed), ops[-1])
    _hoist(plan, ops[ops.index(first) :])
    ops = list(block.ops)
    tokens, zeroed = Tokens(plan, first), list[list[Axes]]()
    pooled: list[tuple[SSAValue, SSAValue]] = []
    for op in ops:
        if (packing := plan.packed.get(op)) is not None:
            values = _pack(tokens, graph.sites[op], packing)
            pairs = list(zip(op.results, values, strict=True))
            if packing.tokens:
                tokens.packed.update(pairs)
            else:
                pooled += pairs
        elif isinstance(op, ReturnOp):
            zeroed = [graph.axes(value) if value in graph.data else [] for value in op.operands]
            for number, (value, pairs) in enumerate(zip(op.operands, zeroed, strict=True)):
                op.operands[number] = (
                    tokens.selected(value, list(map(plan.mask.is_real, pairs)), op)
                    if pairs or value in tokens.packed
                    else value
                )
        elif not tokens.packed.keys().isdisjoint(outside_values(op)):
            pooled += _feed(tokens, op)
    for old, new in pooled:
        old.replace_all_uses_with(new)
    replaced = {*plan.packed, *(old.owner for old, _ in pooled)}
    for op in reversed(ops):
        if op in replaced:
            Rewriter.erase_op(op)
    remove_dead_ops(block)
    return zeroed


def _hoist(plan: Plan, ops: list[Operation]) -> None:
    """Moves what the tables need before the first op, along with the checks of sizes."""
    late = set[SSAValue](ops[0].results)
    for op in ops[1:]:
        sources = outside_values(op)
        is_scalar = op.name.startswith(("arith.", "cf.assert")) and not any(map(is_tensor, sources))
        is_free = (is_scalar or isinstance(op, tensor.DimOp)) and late.isdisjoint(sources)
        if is_free or not plan.early.isdisjoint(op.results):
            op.detach()
            Rewriter.insert_op(op, InsertPoint.before(ops[0]))
        else:
            late.update(op.results)


def _feed(tokens: Tokens, op: Operation) -> list[tuple[SSAValue, SSAValue]]:
    """Gives a dense op what it reads of packed tensors. Returns any results that are replaced."""
    site = tokens.graph.sites.get(op)
    packed = [value for value in outside_values(op) if value in tokens.packed]
    reads = [x for x in site.accesses if x.tensor in packed] if site else []
    if site and site.nest and reads and all((op, x) in tokens.plan.picks for x in reads):
        space = LoopSpace(Builder(InsertPoint.before(op)), site.extents, op.location)
        rows: dict[Expr, Expr] = {}
        for access in reads:
            indices = substituted(index_expressions(access), rows)
            rows[access] = tokens.store(tokens.at_position(access, indices), space)
        new = site.nest.with_roots(substituted(site.nest.roots, rows)).build(space.builder)
        return list(zip(op.results, new.results, strict=True))
    padded = {value: tokens.padded(value, op) for value in packed}
    for inner in op.walk():
        inner.set_operands([padded.get(value, value) for value in inner.operands])
    return []


def _pack(tokens: Tokens, site: Site, packing: Packing) -> list[SSAValue]:
    loops, summed, score = packing
    if loops is None:
        assert summed is not None
        return [pack_pooling(tokens, site, summed)]
    if summed is not None and score is not None:
        return [pack_attention(tokens, site, loops, summed, score)]
    if site.nest is not None:
        return _pack_nest(tokens, site, loops)
    op = site.op
    if isinstance(op, Reshape):
        return [_pack_reshape(tokens, site, op, loops)]
    source = tokens.whole(op.operands[0], loops, op)
    features = tokens.graph.features(op.operands[0], loops)
    rows = [place for place, axis in enumerate(features, 1) if axis in site.mixed]
    new = Builder(InsertPoint.before(op)).insert(op.clone({op.operands[0]: source}))
    if isinstance(new, nn.ScanOp):
        new.axis = IntegerAttr(rows[0], i64)
    else:
        new.properties["axes"] = DenseArrayBase.from_list(i64, rows)
    return [Rewriter.replace_value_with_new_type(new.results[0], source.type)]


def _pack_nest(tokens: Tokens, site: Site, loops: Axes) -> list[SSAValue]:
    op, nest, graph = site.op, site.nest, tokens.graph
    assert nest is not None
    space = tokens.space(op, site.extents, loops)
    nest = nest.with_roots(tokens.convert(site, nest.roots, space, loops))
    outputs: list[Output] = []
    for result, (init, indices, value) in zip(op.results, nest.outputs, strict=True):
        (axes,) = graph.axes(result)
        features = (indices[axis] for axis in graph.features(result, axes))
        packed = (Affine.of_loop(loops.sequence), *features)
        outputs.append(Output(tokens.whole(init, axes, op), packed, value))
    places, order = renumbering(space.extents, loops.sequence)
    nest = replace(nest, outputs=tuple(outputs)).reindex(
        places,
        [space.extents[loop] for loop in order],
        frozenset(place for place, loop in enumerate(order) if loop in nest.reductions),
    )
    return list(nest.build(space.builder).results)


def _pack_reshape(tokens: Tokens, site: Site, op: Reshape, axes: Axes) -> SSAValue:
    result: OpResult = op.results[0]
    source_axes = tokens.graph.axes_at(site, site.accesses[0], axes)
    assert source_axes is not None
    source = tokens.whole(op.src, source_axes, op)
    collapses = isinstance(op, tensor.CollapseShapeOp)
    wide = tokens.graph.features(*((op.src, source_axes) if collapses else (result, axes)))
    groups = [[1 + wide.index(axis) for axis in group if axis in wide] for group in groups_of(op)]
    if all(len(group) <= 1 for group in groups):
        return source
    sizes = extents_of(result)
    extents = [tokens.tables.tokens, *(sizes[n] for n in tokens.graph.features(result, axes))]
    type = TensorType(tensor_type(result).element_type, static_shape(extents))
    lists = ArrayAttr(ArrayAttr(IntegerAttr(n, i64) for n in g) for g in [[0], *groups] if g)
    builder = Builder(InsertPoint.before(op))
    if collapses:
        new = tensor.CollapseShapeOp(
            operands=[source], result_types=[type], properties={"reassociation": lists}
        )
    else:
        dynamic = [materialize(builder, n) for n in extents if not isinstance(n, int)]
        new = tensor.ExpandShapeOp(source, dynamic, lists, static_shape(extents), type)
    new.location = op.location
    return builder.insert(new).results[0]
