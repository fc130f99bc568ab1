"""Finds out whether a graph's in-place ops can be read as ops that return a new tensor.

Most can, and asking PyTorch to functionalise a graph takes longer than exporting it.
"""

from functools import cache

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves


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
    last_use: dict[int, int] = {}
    owners: dict[int, Node] = {}
    updates: dict[Node, Node] = {}
    for node, place in order.items():
        fakes = [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]
        storages = list(map(storage_of, fakes))
        if is_mutating(node.target):
            target = node.args[0]
            if not isinstance(target, Node) or len(storages) != 1:
                return None
            written = storage_of(target.meta["val"])
            if last_use.get(written, 0) > place or storages != [written]:
                return None
            if (owner := owners.get(written)) is not None:
                if target is not updates.get(owner, owner):
                    return None
                updates[owner] = node
        for storage in storages:
            uses = [order[user] for user in node.users]
            last_use[storage] = max([last_use.get(storage, 0), *uses])
            if node.op == "placeholder":
                owners[storage] = node
    return updates
