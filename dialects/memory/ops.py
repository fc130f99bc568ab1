"""Constants, views and kernel launches: the ops that bufferization leaves in a function."""

from collections.abc import Sequence
from math import prod
from typing import cast

import numpy as np
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseIntOrFPElementsAttr,
    DenseResourceAttr,
    FlatSymbolRefAttrConstr,
    IndexType,
    MemRefType,
    SymbolRefAttr,
    TensorType,
)
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect, Pure
from xdsl.utils.exceptions import VerifyException

from layline.dialects.layout import layout_of, verify_encoding
from layline.dialects.memory.buffers import static_bytes, verify_contiguous
from layline.dialects.memory.spaces import space_name
from layline.dialects.memory.symbols import find_symbol
from layline.dialects.weights import Weight, WeightAttr, weight_of

KERNEL = "memory.kernel"
"""Marks a function on tensors that bufferization outlined."""
BUFFERIZED = "memory.bufferized"
"""Marks a function whose tensors have become buffers."""


def physical_shape(tensor: TensorType) -> tuple[int, ...]:
    return layout_of(tensor).physical_shape(tensor.get_shape())


@irdl_op_definition
class ConstantOp(IRDLOperation):
    """A read-only buffer that holds a tensor in the layout of the tensor's type.

        %w = memory.constant dense<[[1.0, 2.0]]> : tensor<1x2xf32> to memref<1x2xf32>

    The attribute keeps the values in logical order; they are packed when a target loads them.
    """

    name = "memory.constant"

    value = prop_def(DenseIntOrFPElementsAttr | DenseResourceAttr)
    result = result_def(MemRefType)

    traits = traits_def(Pure())
    assembly_format = "$value `to` type($result) attr-dict"

    def __init__(self, value: WeightAttr, result_type: MemRefType) -> None:
        super().__init__(properties={"value": value}, result_types=[result_type])

    @property
    def tensor_type(self) -> TensorType:
        return cast(TensorType, self.value.type)

    @property
    def weight(self) -> Weight:
        weight = weight_of(self.value, self)
        assert weight is not None
        return weight

    def pack(self, out: np.ndarray | None = None) -> np.ndarray:
        """The buffer's contents, written into `out` if it is given."""
        return layout_of(self.tensor_type).pack(self.weight.array(), out=out)

    def verify_(self) -> None:
        if not isinstance(self.value.type, TensorType) or weight_of(self.value) is None:
            raise VerifyException(f"a constant cannot hold a {self.value.type}")
        _verify_holds(self.result.type, self.tensor_type, "the result")
        if self.result.type.get_shape() != (shape := physical_shape(self.tensor_type)):
            raise VerifyException(
                f"the result must have the layout's physical shape, {list(shape)}"
            )


@irdl_op_definition
class ViewOp(IRDLOperation):
    """The leading elements of a contiguous buffer, under another shape. Nothing is copied.

    %v = memory.view %b sizes(%rows) : memref<?xf32> to memref<?x4xf32>
    """

    name = "memory.view"

    source = operand_def(MemRefType)
    sizes = var_operand_def(IndexType)
    result = result_def(MemRefType)

    traits = traits_def(Pure())
    assembly_format = (
        "$source (`sizes` `(` $sizes^ `)`)? attr-dict `:` type($source) `to` type($result)"
    )

    def __init__(
        self, source: SSAValue, sizes: Sequence[SSAValue], result_type: MemRefType
    ) -> None:
        super().__init__(operands=[source, sizes], result_types=[result_type])

    def verify_(self) -> None:
        source, result = cast(MemRefType, self.source.type), self.result.type
        verify_contiguous(source)
        verify_contiguous(result, self.sizes)
        if source.element_type != result.element_type:
            raise VerifyException("a view keeps the element type")
        if space_name(source.memory_space) != space_name(result.memory_space):
            raise VerifyException("a view keeps the memory space")
        available = static_bytes(source)
        if available is not None and (static_bytes(result) or 0) > available:
            raise VerifyException(f"{result} is larger than {source}")


def viewed(buffer: SSAValue) -> SSAValue:
    """The buffer behind any number of views."""
    while isinstance(buffer.owner, ViewOp):
        buffer = buffer.owner.source
    return buffer


@irdl_op_definition
class LaunchOp(IRDLOperation):
    """Runs a function on tensors, with each tensor held in a buffer in its type's layout.

        memory.launch @scale(%x, %factor : memref<?x8xf32>, f32)
            outs(%y : memref<?x8xf32>) sizes(%rows, %rows)

    There is an input for each argument and an output for each result. `sizes` gives the dynamic
    logical dimensions of the tensor arguments, then those of the results.
    """

    name = "memory.launch"

    kernel = prop_def(FlatSymbolRefAttrConstr)
    inputs = var_operand_def()
    outputs = var_operand_def(MemRefType)
    sizes = var_operand_def(IndexType)

    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())
    irdl_options = (AttrSizedOperandSegments(),)
    assembly_format = (
        "$kernel `(` ($inputs^ `:` type($inputs))? `)`"
        " (`outs` `(` $outputs^ `:` type($outputs) `)`)? (`sizes` `(` $sizes^ `)`)? attr-dict"
    )

    def __init__(
        self,
        kernel: str,
        inputs: Sequence[SSAValue],
        outputs: Sequence[SSAValue],
        sizes: Sequence[SSAValue] = (),
    ) -> None:
        super().__init__(
            operands=[inputs, outputs, sizes], properties={"kernel": SymbolRefAttr(kernel)}
        )

    def callee(self) -> Operation:
        """The kernel: any symbol whose single region is one block, ending with its results."""
        callee = find_symbol(self, self.kernel.string_value())
        if callee is None:
            raise VerifyException(f"kernel {self.kernel} is not defined")
        if len(callee.regions) != 1 or len(callee.regions[0].blocks) != 1:
            raise VerifyException(f"kernel {self.kernel} must have a body of one block")
        return callee

    def signature(self) -> tuple[Sequence[Attribute], Sequence[Attribute]]:
        """The types of the kernel's arguments and results."""
        body: Block = self.callee().regions[0].block
        return body.arg_types, body.last_op.operand_types if body.last_op else ()

    def verify_(self) -> None:
        arguments, results = self.signature()
        for role, types, values in (
            ("input", arguments, self.inputs),
            ("output", results, self.outputs),
        ):
            if len(types) != len(values):
                raise VerifyException(
                    f"kernel {self.kernel} needs {len(types)} {role}s, but has {len(values)}"
                )
            for index, (expected, value) in enumerate(zip(types, values, strict=True)):
                if isinstance(expected, TensorType):
                    _verify_holds(value.type, expected, f"{role} {index}")
                elif value.type != expected:
                    raise VerifyException(f"{role} {index} must be {expected}, not {value.type}")
        tensors = [type for type in (*arguments, *results) if isinstance(type, TensorType)]
        needed = sum(tensor.get_shape().count(DYNAMIC_INDEX) for tensor in tensors)
        if len(self.sizes) != needed:
            raise VerifyException(
                f"kernel {self.kernel} needs {needed} sizes, but has {len(self.sizes)}"
            )


def _verify_holds(buffer: Attribute, tensor: TensorType, role: str) -> None:
    if not isinstance(buffer, MemRefType) or buffer.element_type != tensor.element_type:
        raise VerifyException(f"{role} must be a memref of {tensor.element_type}, not {buffer}")
    verify_contiguous(buffer)
    verify_encoding(tensor)
    available, needed = buffer.get_shape(), physical_shape(tensor)
    if DYNAMIC_INDEX not in available + needed and prod(available) < prod(needed):
        raise VerifyException(f"{role}, {buffer}, is too small for {tensor}")
