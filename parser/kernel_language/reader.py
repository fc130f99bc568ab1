"""Reads a `.lay` file into a module."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from layline.dialects.diagnostics import error_at
from layline.parser.kernel_language.emission import emit_kernel
from layline.parser.kernel_language.kernels import check_kernel
from layline.parser.kernel_language.syntax import parse_kernels
from layline.parser.mlir_limits import type_fault


def read_kernels(text: str, name: str, first_line: int = 1) -> ModuleOp:
    """A function for each kernel. The text starts at `first_line` of the file called `name`."""
    constants, kernels = parse_kernels(text, name, first_line)
    seen: set[str] = set()
    for kernel in kernels:
        if kernel.text in seen:
            raise kernel.error(f"there is already a kernel called '{kernel.text}'")
        seen.add(kernel.text)
    module = ModuleOp([emit_kernel(check_kernel(kernel, constants)) for kernel in kernels])
    module.location = kernels[0].location
    blocks = [block for op in module.walk() for region in op.regions for block in region.blocks]
    values: list[SSAValue] = [value for block in blocks for value in block.args]
    values += [value for op in module.walk() for value in op.results]
    for value in values:
        if fault := type_fault(value.type):
            raise error_at(value, fault)
    return module
