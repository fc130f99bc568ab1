"""Stores, as JSON, how a model made from PyTorch takes and returns tensors."""

from collections.abc import Mapping
from enum import Enum
from pkgutil import resolve_name
from typing import Any

import torch
from torch.utils import _pytree as pytree

from layline.errors import LaylineError
from layline.pytorch.inputs import Inputs
from layline.pytorch.model import Convention


def describe(convention: Convention) -> dict[str, Any]:
    inputs = convention.inputs
    tensor = object()
    _, named = inputs.arguments([tensor] * len(inputs.names))
    leaves, spec = pytree.tree_flatten(named)
    fields = {
        "parameters": list(inputs.parameters),
        "input_tree": spec,
        "is_tensor": [leaf is tensor for leaf in leaves],
        "input_values": [None if leaf is tensor else leaf for leaf in leaves],
        "ports": [[name, dtype, list(shape)] for name, dtype, shape in convention.ports],
        "output_tree": convention.output_spec,
        "outputs": list(convention.outputs),
    }
    return {name: _encode(value) for name, value in fields.items()}


def restore(described: Mapping[str, Any]) -> Convention:
    fields = {name: _decode(value) for name, value in described.items()}
    varying = fields["is_tensor"]
    pairs = zip(varying, fields["input_values"], strict=True)
    named = fields["input_tree"].unflatten([torch.empty(0) if is_it else x for is_it, x in pairs])
    inputs = Inputs(fields["parameters"], (), named, varying)
    return Convention(inputs, fields["ports"], fields["outputs"], fields["output_tree"])


def _encode(value: Any) -> Any:
    """Plain values and lists stand for themselves. Anything else is tagged with its kind."""
    match value:
        case Enum():
            return {"member": [_encode(type(value)), value.name]}
        case None | bool() | int() | float() | str():
            return value
        case list():
            return list(map(_encode, value))
        case tuple():
            return {"tuple": _encode(list(value))}
        case dict():
            return {"dict": _encode(list(map(list, value.items())))}
        case torch.dtype():
            return {"name": str(value).replace(".", ":")}
        case pytree.TreeSpec():
            node = [value.type, value.context, value.children()]
            return {"tree": None if value.is_leaf() else _encode(node)}
        case type() if "<locals>" not in value.__qualname__:
            module = value.__module__.replace("__mp_main__", "__main__")  # A spawned worker's.
            return {"name": f"{module}:{value.__qualname__}"}
    raise LaylineError(
        f"cannot save a model that takes or returns {value!r}; "
        "only plain values, and containers whose classes can be imported"
    )


def _decode(value: Any) -> Any:
    match value:
        case list():
            return list(map(_decode, value))
        case {"member": [kind, name]}:
            return _decode(kind)[name]
        case {"tuple": items}:
            return tuple(_decode(items))
        case {"dict": items}:
            return dict(_decode(items))
        case {"tree": None}:
            return pytree.tree_structure(0)
        case {"tree": node}:
            return pytree.TreeSpec(*_decode(node))
        case {"name": name}:
            try:
                return resolve_name(name)
            except (ImportError, AttributeError) as error:
                raise LaylineError(f"the saved model takes or returns a {name}: {error}") from None
    return value
