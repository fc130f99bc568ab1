"""Generates the functions that header.py declares, around a model's host function."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from math import prod

import numpy as np
from llvmlite import ir
from xdsl.utils.test_value import create_ssa_value

from layline.dialects.diagnostics import error_at
from layline.dialects.layout import Layout, layout_of
from layline.targets.cpu.kernels.frame import Buffer
from layline.targets.cpu.llvm.builder import Builder, Index
from layline.targets.cpu.llvm.types import F32, F64, I8, I32, I64, PTR, VOID, Type, Value
from layline.targets.cpu.machine import Machine
from layline.targets.cpu.runtime.host import HostFunction, Setting
from layline.targets.cpu.runtime.memory import ALIGNMENT, HUGE_FROM, RESERVE, Block
from layline.targets.cpu.runtime.pool import FORGET_WORKERS, MAX_THREADS
from layline.targets.cpu.shipping import system
from layline.targets.cpu.shipping.interface import Interface, Port
from layline.targets.cpu.shipping.weights import STAMP_BYTES, WeightImage

HOST = "layline.host"

_NULL = PTR(None)
_WEIGHTS, _SETTINGS = range(2)
"""Word offsets in an instance. After the settings come blocks: the host function's, one for each
result that the caller holds, and one for each stored argument."""


class EntryPoints:
    def __init__(
        self,
        interface: Interface,
        host: HostFunction,
        weights: WeightImage,
        machine: Machine,
        threads: int | None,
    ) -> None:
        self.module = ir.Module(interface.prefix)
        self.names: list[str] = []
        self._interface, self._weights, self._machine = interface, weights, machine
        self._messages = ["success", *(str(error_at(*failure)) for failure in host.failures)]
        self._stored = [port for port in interface.arguments if port.stored_as]
        self._first_block = _SETTINGS + Setting.CONSTANTS + len(weights.offsets)
        self._first_result = host.blocks
        self._first_stored = host.blocks + len(interface.results)
        self._blocks = self._first_stored + len(self._stored)
        self._emit_destroy()
        if interface.state:
            self._emit_state()
        self._emit_create(threads)
        self._emit_run()
        self._emit_error()

    def _define(self, name: str, result: Type, arguments: Sequence[Type]) -> Builder:
        self.names.append(self._name(name))
        b = Builder.define(self.module, self.names[-1], result, arguments, self._machine)
        if result == I32:  # RISC-V's callers rely on it.
            b.function.return_value.add_attribute("signext")
        return b

    def _name(self, name: str) -> str:
        return f"{self._interface.prefix}_{name}"

    def _block(self, b: Builder, model: Value, number: Index) -> Value:
        return b.address(model, b.add(b.mul(number, Block.SIZE), self._first_block), I64)

    def _stored_block(self, b: Builder, model: Value, port: Port) -> Value:
        return self._block(b, model, self._first_stored + self._stored.index(port))

    def _stored_data(self, b: Builder, model: Value, port: Port) -> Value:
        return b.read(self._stored_block(b, model, port), Block.DATA, PTR)

    def _require(
        self, b: Builder, condition: Index, message: str, destroying: Value | None = None
    ) -> None:
        self._messages.append(f"error: {message}")
        with b.when(b.not_(b.value(condition)), likely=False):
            if destroying is not None:
                b.call_named(self._name("destroy"), VOID, [destroying])
            b.ret(I32(len(self._messages) - 1))

    def _emit_destroy(self) -> None:
        b = self._define("destroy", VOID, [PTR])
        [model] = b.function.args
        with b.when(_is_set(b, model)):
            with b.loop(0, self._blocks) as each:
                owned = b.read(self._block(b, model, each.index), Block.OWNED, PTR)
                b.call_named("free", VOID, [owned])
            if self._interface.external_weights:
                mapped = b.read(model, _WEIGHTS, PTR)
                with b.when(_is_set(b, mapped)):
                    b.call_named("munmap", I32, [mapped, self._weights.data.size])
            b.call_named("free", VOID, [model])
        b.ret_void()

    def _emit_create(self, default_threads: int | None) -> None:
        b = self._define("create", I32, [PTR, I32, *[PTR] * self._interface.external_weights])
        created, threads, *path = b.function.args
        self._require(b, _is_set(b, created), "the place for the model is null")
        b.write(created, 0, PTR, _NULL)
        in_range = b.compare("<=", threads, MAX_THREADS, unsigned=True)
        self._require(b, in_range, f"threads must be between 0 and {MAX_THREADS}")
        if self._machine.architecture == "riscv64" and self._machine.has("v"):
            # Narrower registers would give wrong numbers, not an illegal instruction.
            wide = b.compare(">=", system.vector_bytes(b), self._machine.vector_bytes)
            self._require(b, wide, f"the model needs VLEN >= {8 * self._machine.vector_bytes}")
        words = self._first_block + self._blocks * Block.SIZE
        model = b.call_named("calloc", PTR, [words, 8])
        self._require(b, _is_set(b, model), "not enough memory for the model")

        def require(condition: Index, message: str) -> None:
            self._require(b, condition, message, destroying=model)

        settings, cores = b.address(model, _SETTINGS, I64), system.available_cores(b)
        default = b.min(cores, MAX_THREADS) if default_threads is None else default_threads
        threads = b.where(b.compare("==", threads, 0), default, b.zext(threads, I64))
        b.write(settings, Setting.THREADS, I64, threads)
        b.write(settings, Setting.CORES, I64, cores)
        image = self._map_weights(b, model, path[0], require) if path else self._placeholder()
        offsets = self._table("offsets", self._weights.offsets)
        with b.loop(0, len(self._weights.offsets)) as each:
            constant = b.address(image, b.read(offsets, each.index, I64), I8)
            b.write(settings, b.add(each.index, Setting.CONSTANTS), PTR, constant)
        for port in self._stored:
            size = _stored_elements(port) * port.dtype.itemsize
            operands = [self._stored_block(b, model, port), size, ALIGNMENT, HUGE_FROM]
            data = b.call_named(RESERVE, PTR, operands)
            require(_is_set(b, data), f"not enough memory for {port.name}")
            _clear(b, port, data)
        system.call_in_forked_children(b, FORGET_WORKERS)
        b.write(created, 0, PTR, model)
        b.ret(I32(0))

    def _map_weights(
        self, b: Builder, model: Value, path: Value, require: Callable[[Index, str], None]
    ) -> Value:
        require(_is_set(b, path), "the path of the weights file is null")
        size = self._weights.data.size
        found, image = system.map_file(b, path, size)
        require(b.compare(">=", found, 0), "cannot read the weights file")
        require(b.compare("==", found, size), f"the weights file must have {size} bytes")
        require(_is_set(b, image), "cannot map the weights file into memory")
        b.write(model, _WEIGHTS, PTR, image)
        stamp = self._bytes("stamp", self._weights.stamp)
        difference = b.call_named("memcmp", I32, [image, stamp, STAMP_BYTES])
        require(b.compare("==", difference, 0), "the weights file belongs to another object file")
        return image

    def _placeholder(self) -> Value:
        """The stamp and zeros. The weights are written over it, never passing through text."""
        stamp = ir.Constant(ir.ArrayType(I8, STAMP_BYTES), bytearray(self._weights.stamp))
        zeros = ir.ArrayType(I8, self._weights.data.size - STAMP_BYTES)(None)
        return self._constant("weights", ir.Constant.literal_struct([stamp, zeros]))

    def _emit_state(self) -> None:
        b = self._define("reset", VOID, [PTR])
        for port in self._interface.state:
            _clear(b, port, self._stored_data(b, b.function.args[0], port))
        b.ret_void()
        for port in self._interface.state:
            for verb in ("set", "get"):
                b = self._define(f"{verb}_{port.name}", VOID, [PTR, PTR])
                model, value = b.function.args
                _copy(b, port, value, self._stored_data(b, model, port), inwards=verb == "set")
                b.ret_void()

    def _emit_run(self) -> None:
        interface, types = self._interface, [PTR]
        for port in interface.given:
            types += [_scalar_type(port) if port.is_scalar else PTR, *[PTR] * port.is_dynamic]
        types += [PTR] * sum(1 + port.is_dynamic for port in interface.results)
        b = self._define("run", I32, types)
        parameters = iter(b.function.args)
        model = next(parameters)
        self._require(b, _is_set(b, model), "the model is null")
        arguments = b.scratch(PTR, 2 * len(interface.arguments))
        for number, port in enumerate(interface.arguments):
            for word, value in enumerate(self._argument(b, model, port, parameters)):
                b.write(arguments, 2 * number + word, PTR, value)
        places = [[next(parameters) for _ in range(1 + p.is_dynamic)] for p in interface.results]
        for port, pointers in zip(interface.results, places, strict=True):
            for pointer, suffix in zip(pointers, ("", "_shape"), strict=False):
                self._require(b, _is_set(b, pointer), f"{port.name}{suffix} is null")

        *starts, words = accumulate((1 + len(port.shape) for port in interface.results), initial=0)
        results, settings = b.scratch(I64, words), b.address(model, _SETTINGS, I64)
        status = b.call_named(HOST, I32, [settings, self._block(b, model, 0), arguments, results])
        with b.when(b.compare("!=", status, 0), likely=False):
            b.ret(status)
        for number, (start, (data, *shape)) in enumerate(zip(starts, places, strict=True)):
            # The result changes places with the one before, so the next run leaves it alone.
            fresh = b.read(results, start, PTR)
            held = self._block(b, model, self._first_result + number)
            contents = [b.read(block, 0, I64, int(Block.SIZE)) for block in (fresh, held)]
            for block, other in zip((held, fresh), contents, strict=True):
                b.write(block, 0, I64, other)
            b.write(data, 0, PTR, b.read(held, Block.DATA, PTR))
            for axis in range(len(interface.results[number].shape) if shape else 0):
                b.write(shape[0], axis, I64, b.read(results, start + 1 + axis, I64))
        b.ret(I32(0))

    def _argument(
        self, b: Builder, model: Value, port: Port, parameters: Iterator[Value]
    ) -> list[Value]:
        """Checks an argument, and returns the addresses of its data and of any dynamic shape."""
        if port.is_state:
            return [self._stored_data(b, model, port)]
        data = next(parameters)
        if port.is_scalar:
            place = b.scratch(data.type)
            b.write(place, 0, data.type, data)
            return [place]
        shape = [next(parameters)] if port.is_dynamic else []
        is_empty: Index = 0 in port.shape
        if shape:
            self._require(b, _is_set(b, shape[0]), f"{port.name}_shape is null")
            fits: Index = b.value(True)
            for axis, wanted in enumerate(port.shape):
                size = b.read(shape[0], axis, I64)
                fits = b.and_(fits, b.compare(">=" if wanted < 0 else "==", size, max(wanted, 0)))
                is_empty = b.or_(b.compare("==", size, 0), b.value(is_empty))
            self._require(b, fits, f"{port.name}_shape does not fit {port.description}")
        self._require(b, b.or_(_is_set(b, data), b.value(is_empty)), f"{port.name} is null")
        if port.stored_as:
            given, data = data, self._stored_data(b, model, port)
            _copy(b, port, given, data, inwards=True)
        return [data, *shape]

    def _emit_error(self) -> None:
        texts = [text.encode(errors="replace") + b"\0" for text in self._messages]
        texts.append(b"error: not a status of this model\0")
        distinct = list(dict.fromkeys(texts))
        starts = dict(zip(distinct, accumulate(map(len, distinct), initial=0), strict=False))
        b = self._define("error", PTR, [I32])
        status = b.min(b.zext(b.function.args[0], I64), len(texts) - 1)
        start = b.read(self._table("starts", [starts[text] for text in texts]), status, I64)
        b.ret(b.address(self._bytes("messages", b"".join(distinct)), start, I8))

    def _table(self, name: str, numbers: Sequence[int]) -> Value:
        return self._bytes(name, np.array(numbers, "<i8").tobytes())

    def _bytes(self, name: str, data: bytes) -> Value:
        return self._constant(name, ir.Constant(ir.ArrayType(I8, len(data)), bytearray(data)))

    def _constant(self, name: str, value: Value) -> Value:
        variable = system.define_variable(self.module, f"layline.{name}", value, ALIGNMENT)
        variable.global_constant = True
        return variable


def _is_set(b: Builder, pointer: Value) -> Value:
    return b.compare("!=", pointer, _NULL)


def _bits(port: Port) -> Type:
    return ir.IntType(8 * port.dtype.itemsize)


def _scalar_type(port: Port) -> Type:
    return {"float32": F32, "float64": F64}.get(port.dtype.name, _bits(port))


def _layout(port: Port) -> Layout:
    assert port.stored_as is not None
    return layout_of(port.stored_as)


def _stored_elements(port: Port) -> int:
    return prod(_layout(port).physical_shape(port.shape))


@contextmanager
def _each_element(b: Builder, port: Port, stored: Value) -> Iterator[tuple[Index, Index]]:
    """Loops over a stored argument, giving offsets in row-major order and in its layout."""
    assert port.stored_as is not None
    buffer = Buffer(b, create_ssa_value(port.stored_as), stored, port.shape)
    with ExitStack() as loops:
        indices = [loops.enter_context(b.loop(0, size)).index for size in port.shape]
        plain: Index = 0
        for index, size in zip(indices, port.shape, strict=True):
            plain = b.add(b.mul(plain, size), index)
        yield plain, buffer.offset(indices)


def _copy(b: Builder, port: Port, plain: Value, stored: Value, inwards: bool) -> None:
    with _each_element(b, port, stored) as offsets:
        ends = list(zip((plain, stored), offsets, strict=True))
        source, destination = ends if inwards else reversed(ends)
        b.write(*destination, _bits(port), b.read(*source, _bits(port)))


def _clear(b: Builder, port: Port, stored: Value) -> None:
    """Writes zeros, inside the layout's own fill."""
    fill = int.from_bytes(np.array(_layout(port).fill).astype(port.dtype).tobytes(), "little")
    if not fill:
        b.call_named("memset", PTR, [stored, I32(0), _stored_elements(port) * port.dtype.itemsize])
        return
    with b.loop(0, _stored_elements(port)) as each:
        b.write(stored, each.index, _bits(port), fill)
    with _each_element(b, port, stored) as (_, offset):
        b.write(stored, offset, _bits(port), 0)
