"""Finds out whether a graph's in-place ops can be read as ops that return a new tensor.

Most can, and asking PyTorch to functionalise a graph takes longer than exporting it.
"""

import re
from functools import cache

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from layline.errors import LaylineError
from layline.parser.pytorch.sizes import SYMBOLIC

_ALWAYS_NEW = re.compile(
    r"linear|matmul|conv|\w+_norm|\w+_pool|scaled_dot|softmax|where|zeros|ones"
)
"""Composite ops whose results models often write to."""


def is_mutating(op: object) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


@cache
def functional_form(op: OpOverload) -> OpOverload | None:
    """`add.Tensor` for `add_.Tensor`, and so on."""
    namespace, name, _ = str(op).split(".")
    if not is_mutating(op) or not name.endswith("_"):
        return None
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name[:-1]
    packet = getattr(getattr(torch.ops, namespace), name, None)

    def parameters(op: OpOverload) -> list[str]:
        return [f"{argument.name}: {argument.type}" for argument in op._schema.arguments]

    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((other for other in overloads if parameters(other) == parameters(op)), None)


def storage_of(fake: torch.Tensor) -> int:
    return fake.untyped_storage()._cdata


def direct_updates(module: GraphModule) -> dict[Node, Node] | None:
    """The last op that writes to each placeholder. None if a write would be seen through another
    view of its tensor."""
    writers = [
        node
        for part in module.modules()
        if isinstance(part, GraphModule)
        for node in part.graph.nodes
        if is_mutating(node.target)
    ]
    if not writers:
        return {}
    if any(node.graph is not module.graph or not functional_form(node.target) for node in writers):
        return None
    order = {node: place for place, node in enumerate(module.graph.nodes)}
    memories: dict[Node, set[Node]] = {}  # Whose memory each node's results may lie in.
    last_use: dict[Node, int] = {}
    owners: dict[int, Node] = {}
    versions: dict[Node, Node] = {}  # The placeholder that a node is the whole of.
    updates: dict[Node, Node] = {}
    for node, place in order.items():
        fake, sources = node.meta.get("val"), _aliased_inputs(node)
        if node.op == "placeholder" and isinstance(fake, torch.Tensor):
            memories[node], versions[node] = {owners.setdefault(storage_of(fake), node)}, node
        else:
            memories[node] = set[Node]().union(*(memories[source] for source in sources)) or {node}
        is_same = is_mutating(node.target) or _is_idle_conversion(node)
        if is_same and sources and sources[0] in versions:
            versions[node] = versions[sources[0]]
        if is_mutating(node.target):
            if len(sources) != 1 or any(last_use[memory] > place for memory in memories[node]):
                return None
            if any(memory.op == "placeholder" for memory in memories[node]):
                if node not in versions or torch.Tag.inplace_view in node.target.tags:
                    return None
                updates[versions[node]] = node
        for memory in memories[node]:
            last_use[memory] = max([last_use.get(memory, 0), *(order[user] for user in node.users)])
    return updates


def functionalised(program: ExportedProgram) -> ExportedProgram:
    """Has PyTorch remove the in-place ops. It would miss a view that a composite op returns, so
    the ops on either side of a write that may return one are decomposed."""
    nodes = list(program.graph.nodes)
    related = {node for node in nodes if is_mutating(node.target)}
    for node in reversed(nodes):
        related.update(_aliased_inputs(node) if node in related else ())
    for node in nodes:
        if not related.isdisjoint(_aliased_inputs(node)):
            related.add(node)
    ops = {node.target for node in related if _aliased_inputs(node)}
    table = torch.export.default_decompositions()
    hiding = [op for op in ops if isinstance(op, OpOverload) and not _declares_alias(op)]
    try:
        return program.run_decompositions({op: table[op] for op in hiding if op in table})
    except Exception as error:
        raise LaylineError(
            "PyTorch cannot remove this model's in-place writes; a tensor that the model keeps "
            "and writes to must be one registered buffer"
        ) from error


def _declares_alias(op: OpOverload) -> bool:
    return any(result.alias_info for result in op._schema.returns)


def _is_idle_conversion(node: Node) -> bool:
    """A `to` that returns its input."""
    if not str(node.target).startswith("aten.to.") or "memory_format" in node.kwargs:
        return False
    is_copy = any(value is True for value in (*node.args, *node.kwargs.values()))
    return not is_copy and node.meta["val"].dtype == node.all_input_nodes[0].meta["val"].dtype


def _aliased_inputs(node: Node) -> list[Node]:
    """The fake tensors of a graph do not show this, and schemas omit it for composite ops."""
    op = node.target
    if isinstance(node.meta.get("val"), SYMBOLIC):
        return []
    if not isinstance(op, OpOverload):
        return node.all_input_nodes
    if _declares_alias(op):
        return [node.args[0]] if isinstance(node.args[0], Node) else node.all_input_nodes
    may_alias = op._can_decompose() and not _ALWAYS_NEW.match(op.__name__)
    return node.all_input_nodes if may_alias or "unsafe" in op.__name__ else []
