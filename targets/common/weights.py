"""For a target that keeps the IR after loading."""

from xdsl.dialects.builtin import DenseResourceAttr
from xdsl.ir import Operation

from layline.dialects.weights import StoredHandle, Weight, weight_attr


def copy_stored_weights(symbol: Operation) -> None:
    """Stored weights may refer to the user's arrays, which may change after loading."""
    for op in symbol.walk():
        for name, attribute in op.properties.items():
            if isinstance(attribute, DenseResourceAttr):
                handle = attribute.resource_handle.data
                if isinstance(handle, StoredHandle):
                    copy = Weight.of(handle.weight.array().copy())
                    op.properties[name] = weight_attr(copy, attribute.type)
