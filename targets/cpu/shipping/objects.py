"""Turns a lowered function into one object file that needs no Python, and its header."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from llvmlite import ir
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from layline.errors import LaylineError
from layline.targets.cpu.llvm.compiler import Compiler
from layline.targets.cpu.machine import Machine
from layline.targets.cpu.runtime import memory, pool
from layline.targets.cpu.runtime.host import build_host
from layline.targets.cpu.runtime.program import Kernel, generate_kernel, launch_counts, max_parts
from layline.targets.cpu.shipping.entry_points import HOST, EntryPoints
from layline.targets.cpu.shipping.header import header_text
from layline.targets.cpu.shipping.interface import Interface
from layline.targets.cpu.shipping.system import system_of
from layline.targets.cpu.shipping.weights import WeightImage

MAX_INCLUDED_BYTES = 1 << 30
"""All of a program's code and constants must lie within 2 GiB."""


class Shipment(NamedTuple):
    object_file: Sequence[memoryview]
    """In pieces, so that the weights are not copied."""
    header: str
    weights: memoryview | None
    """Unless the object includes them."""


def ship(
    function: FuncOp,
    machine: Machine,
    prefix: str,
    numbers: list[int],
    threads: int | None = None,
    external_weights: bool = False,
) -> Shipment:
    """`numbers` are those that the function's arguments had before any was bound."""
    system_of(machine)
    if threads is not None and threads > pool.MAX_THREADS:
        raise LaylineError(f"threads must be between 1 and {pool.MAX_THREADS}, not {threads}")
    modules = [ir.Module("runtime")]
    pool.emit_pool(modules[0], machine)
    memory.emit_reserve(modules[0], machine)
    kernels: dict[Operation, Kernel] = {}
    for op, launches in launch_counts(function).items():
        symbol = f"{prefix}.kernel{len(kernels)}"  # As profilers show it.
        module, failures = generate_kernel(op, symbol, machine)
        kernels[op] = Kernel(symbol, max_parts(op), failures, launches)
        modules.append(module)
    host = build_host(function, kernels, machine, HOST)
    interface = Interface.of(function, prefix, numbers, external_weights)
    weights = WeightImage(host.constants)
    if not external_weights and weights.data.size > MAX_INCLUDED_BYTES:
        limit = f"an object file may include at most {MAX_INCLUDED_BYTES >> 20} MiB of weights"
        raise LaylineError(f"{limit}; use --external-weights")
    entries = EntryPoints(interface, host, weights, machine, threads)
    modules.append(host.module)
    if taken := [name for name in entries.names if any(name in m.globals for m in modules)]:
        raise LaylineError(f"the name {taken[0]} is taken; choose another --name")

    # The models in a program share one pool of threads, if they agree on how it works.
    pool_version = hashlib.sha256(Path(pool.__file__).read_bytes()).hexdigest()[:8]
    code = Compiler(machine, for_host=False).linked_object(
        [entries.module, *modules], entries.names, {"pool": f"layline_pool_{pool_version}"}
    )
    header, image = header_text(interface, machine, threads), weights.data.data
    if external_weights:
        return Shipment([memoryview(code)], header, image)
    if not host.constants:
        return Shipment([memoryview(code)], header, None)
    start, whole = code.index(weights.stamp), memoryview(code)
    return Shipment([whole[:start], image, whole[start + len(image) :]], header, None)
