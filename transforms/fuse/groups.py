"""Wraps each reduction or row op, with the elementwise work around it, in an `nn.fused`."""

from xdsl.builder import Builder
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint

from layline.dialects import nn
from layline.dialects.diagnostics import remark
from layline.transforms.compute.dataflow import Dataflow
from layline.transforms.compute.expressions import Read
from layline.transforms.compute.extents import extents_of
from layline.transforms.compute.nests import Nest
from layline.transforms.compute.scatters import scatter_of
from layline.transforms.compute.structure import is_permutation, is_view
from layline.transforms.fuse.producers import accesses


def _is_reduction(graph: Dataflow, op: Operation) -> bool:
    nest = graph.nest(op)
    return (
        nest is not None
        and bool(nest.reductions)
        and all(map(nest.covers, range(len(nest.outputs))))
        and not scatter_of(nest)
    )


def possible_anchors(graph: Dataflow, op: Operation) -> list[Operation]:
    """The reductions and row ops that could compute `op` as they store their results."""
    nest = graph.nest(op)
    if nest is None or nest.reductions or len(nest.outputs) != 1 or nest.reads_init():
        return []
    return [
        tensor.op
        for tensor, (use, *others) in accesses(nest).items()
        if isinstance(tensor, OpResult)
        and len(tensor.op.results) == 1
        and (isinstance(tensor.op, nn.RowOp) or _is_reduction(graph, tensor.op))
        and isinstance(use, Read)
        and not others
        and tensor is not nest.outputs[0].init
        and is_permutation(use, nest.extents)
        and graph.used_only_by(tensor, (op,))
    ]


def find_epilogues(graph: Dataflow) -> dict[Operation, Operation]:
    """The epilogue of each anchor that has one. Of several anchors, the last takes it."""
    order = {op: place for place, op in enumerate(graph.ops())}
    return {
        max(anchors, key=order.__getitem__): op
        for op in order
        if (anchors := possible_anchors(graph, op))
    }


def form_groups(graph: Dataflow) -> None:
    epilogues = find_epilogues(graph)
    taken = set(epilogues.values())
    # Everything is decided before anything moves, while the nests are still cached.
    plans: list[tuple[list[Operation], Operation]] = []
    for op in graph.ops():
        if isinstance(op, nn.RowOp):
            plans.append((_prologue(graph, op, taken), op))
        elif isinstance(op, GenericOp) and _is_reduction(graph, op):
            plans.append((_own_inits(graph, op), op))
    for before, anchor in plans:
        after = [epilogues[anchor]] if anchor in epilogues else []
        if before or after:
            _explain(graph, anchor, bool(before), bool(after))
            _group(graph, [*before, anchor, *after], anchor)


def _prologue(graph: Dataflow, op: nn.RowOp, taken: set[Operation]) -> list[Operation]:
    source = op.input
    if not isinstance(source, OpResult) or source.op in taken or not graph.elementwise(source):
        return []
    return [source.op] if graph.used_only_by(source, (op,)) else []


def _own_inits(graph: Dataflow, op: GenericOp) -> list[Operation]:
    """Gives `op` a copy of each init that is a fill or broadcast, and returns the copies."""
    copies: list[Operation] = []
    for position, init in enumerate(op.outputs, len(op.inputs)):
        if (copy := _copy_of_init(graph, init, op)) is not None:
            copies.append(copy)
            graph.set_operand(op, position, copy.results[0])
    return copies


def _copy_of_init(graph: Dataflow, init: SSAValue, user: Operation) -> Operation | None:
    builder = Builder(InsertPoint.before(user))
    if (nest := graph.elementwise(init)) is not None:
        if not is_view(nest) or not isinstance(init, OpResult):
            return None
        # A copy of a kernel's result is that kernel's epilogue.
        return None if possible_anchors(graph, init.op) else builder.insert(init.op.clone())
    if (filler := graph.fill_value(init)) is not None:
        return Nest.elementwise(builder, extents_of(init), filler, user.location).build(builder)
    return None


def _explain(graph: Dataflow, anchor: Operation, has_lead_in: bool, has_epilogue: bool) -> None:
    parts = ["prologue" if isinstance(anchor, nn.RowOp) else "init"] * has_lead_in
    message = f"grouped with its {' and '.join(parts + ['epilogue'] * has_epilogue)}"
    if not has_epilogue and len(set(graph.users(anchor.results[0]))) > 1:
        message += "; no epilogue, as several ops use the result"
    remark(anchor, message)


def _group(graph: Dataflow, members: list[Operation], anchor: Operation) -> None:
    """The group goes where its last member was, and so after all of its inputs."""
    last = members[-1]
    following = last.next_op
    assert following is not None
    for member in members:
        member.detach()
    group = nn.FusedOp(members, last.results)
    terminator = group.body.block.last_op
    assert terminator is not None
    group.location = terminator.location = anchor.location
    graph.block.insert_op_before(group, following)
    for inner, outer in zip(last.results, group.results, strict=True):
        outer.name_hint = inner.name_hint
        graph.redirect(inner, outer)
    terminator.set_operands(last.results)
