"""`Model.save` and `layline.load`. docs/shipping.md defines the format."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version
from typing import IO, Any, NamedTuple, cast

import numpy as np
from xdsl.dialects.builtin import (
    DenseResourceAttr,
    FileLineColLoc,
    IntAttr,
    ModuleOp,
    StringAttr,
    UnknownLoc,
)
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, BlockArgument, Operation

from layline.archive import Archive, Member, write_archive
from layline.building import check_threads
from layline.dialects import memory
from layline.dialects.diagnostics import location_of, written_location
from layline.dialects.element_types import dtype_of
from layline.dialects.layout import layout_of
from layline.dialects.weights import ParsedHandle, Weight, weight_attr
from layline.errors import LaylineError, Location, located_at
from layline.files import PathLike, decode_text, reading_file, replacing
from layline.model import Model
from layline.printing import Style, to_text
from layline.ragged.calls import RaggedCalls
from layline.reading import context, parse_text, without_garbage_collection
from layline.targets.common.signature import Signature
from layline.targets.cpu.machine import host_machine
from layline.targets.cpu.runtime.executable import CpuExecutable
from layline.targets.cpu.runtime.memory import aligned_parts
from layline.targets.cpu.shipping import saved
from layline.transforms.symbols import find_entry
from layline.transforms.target import Options, find_target

_MODULE = "module.mlir"
_SIGNATURE = "native/signature.mlir"
_PACKED = "layline.packed."
"""With N added, names the resource whose data, already in its layout, is the member `weights/N`."""
_OPTIONS = ("machine", "layout", "threads", "shapes", "precision", "timing_only", "resident")


class _Program(NamedTuple):
    """What never changes in a model."""

    native: Mapping[str, Any] | None
    files: Mapping[str, bytes]
    weights: Sequence[np.ndarray]


class _LoadedModel(Model):
    """Runs saved code, and parses its IR only if somebody asks for it."""

    def __init__(
        self, program: _Program, signature: ModuleOp, entry: str, target: str, options: Options
    ) -> None:
        assert program.native is not None
        parts = saved.restore(program.native, program.files), program.weights
        executable = CpuExecutable(signature, entry, host_machine(), options.threads, parts)
        super().__init__(executable, signature, entry, target, options)
        del self.module
        self.program = program

    @cached_property
    def module(self) -> ModuleOp:  # pyright: ignore[reportIncompatibleVariableOverride]
        return _with_weights(_parse(self.program.files[_MODULE], _MODULE), self.program.weights)


def save(model: Model, path: PathLike) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        _write(model, file)


def load(path: PathLike, *, threads: int | None = None, recompile: bool = False) -> Model:
    """Reads a file from `Model.save`. It holds machine code, so load only files that you trust.

    Args:
        threads: By default, what the model was compiled with.
        recompile: Generates code for this computer, where the saved code would be used or refused.

    Raises:
        LaylineError: If the file is damaged, or its code is for another CPU.
    """
    with _opened(path) as archive:
        return _read(archive, check_threads(threads), recompile)


def load_function(path: PathLike, threads: int | None) -> Model:
    """A saved model as its IR declares it: it takes plain arrays, and numbers its state.

    Its code is generated again, so nothing in the file is executed.
    """
    with _opened(path) as archive:
        return _read_function(archive, check_threads(threads), recompile=True)[0]


@contextmanager
def _opened(path: PathLike) -> Iterator[Archive]:
    with reading_file(path), open(path, "rb") as file, located_at(Location(str(path))):
        yield Archive(file, str(path))


def to_bytes(model: Model) -> bytes:
    file = io.BytesIO()
    _write(model, file)
    return file.getvalue()


def from_bytes(data: bytes) -> Model:
    return _read(Archive(io.BytesIO(data), "<saved model>"), None, recompile=False)


@without_garbage_collection()
def _write(model: Model, file: IO[bytes]) -> None:
    program = model.program if isinstance(model, _LoadedModel) else _program_of(model)
    members: dict[str, Member] = dict(program.files)
    members |= {f"weights/{number}": weight for number, weight in enumerate(program.weights)}
    state = []
    with model.state.lock:
        for number, (key, slot) in enumerate(model.state.slots.items()):
            is_zero = not slot.layout.padding and not slot.buffer.reshape(-1).view(np.uint8).any()
            state.append({"key": key, "data": None if is_zero else f"state/{number}"})
            if not is_zero:
                members[f"state/{number}"] = slot.read()
    manifest = {
        "layline": version("layline"),
        "target": model.target,
        "entry": model.entry,
        "options": {name: getattr(model.options, name) for name in _OPTIONS},
        "weights": len(program.weights),
        "state": state,
        "native": program.native,
    }
    if model.convention is not None:
        from layline.pytorch.saving import describe

        manifest["torch"] = describe(model.convention)
    if model.ragged_calls is not None:
        manifest["ragged"] = model.ragged_calls.bound_sizes()
    write_archive(file, manifest, members)


def _program_of(model: Model) -> _Program:
    module, executable = model.module.clone(), model._executable
    for subject in _located(module):
        place = location_of(subject)
        subject.location = (
            FileLineColLoc(StringAttr(place.file), IntAttr(place.line), IntAttr(place.column))
            if place
            else UnknownLoc()
        )
    if not isinstance(executable, CpuExecutable):
        return _Program(None, {_MODULE: _print(module)}, ())
    function = find_entry(module, model.entry)
    constants = [op for op in function.body.ops if isinstance(op, memory.ConstantOp)]
    # The executable numbers its weights in the same way: by first use.
    numbers = {value: n for n, value in enumerate(dict.fromkeys(op.value for op in constants))}
    assert len(numbers) == len(executable.weights)
    for op in constants:
        handle = ParsedHandle(f"{_PACKED}{numbers[op.value]}")
        op.value = DenseResourceAttr(StringAttr(handle), op.tensor_type)
    native, objects = saved.describe(executable.code, executable.machine)
    files = {_MODULE: _print(module), _SIGNATURE: _print(_signature_of(function)), **objects}
    return _Program(native, files, executable.weights)


def _signature_of(function: FuncOp) -> FuncOp:
    """The function without its body: all the IR that calling its code takes."""
    empty, block = function.clone_without_regions(), Block([ReturnOp()])
    for argument in function.args:
        block.insert_arg(argument.type, argument.index).location = argument.location
    empty.body.add_block(block)
    empty.location = function.location
    return empty


def _read(archive: Archive, threads: int | None, recompile: bool) -> Model:
    manifest = archive.manifest
    model, function = _read_function(archive, threads, recompile)
    with archive.reading_manifest():
        keys = [each["key"] for each in manifest["state"]]
        model.state.rename(dict(zip(model.state, keys, strict=True)))
        if "ragged" in manifest:
            _restore_ragged_calls(model, function, manifest["ragged"])
    if "torch" in manifest:
        try:
            from layline.pytorch.saving import restore
        except ModuleNotFoundError as error:
            message = f"the model takes PyTorch tensors, but {error.name} is not installed"
            raise LaylineError(message, archive.location) from None
        restore(manifest["torch"]).apply(model)
    return model


@without_garbage_collection()
def _read_function(archive: Archive, threads: int | None, recompile: bool) -> tuple[Model, FuncOp]:
    manifest = archive.manifest
    with archive.reading_manifest():
        target, entry, native = manifest["target"], manifest["entry"], manifest["native"]
        options = _read_options(manifest["options"], threads)
        names = (f"weights/{number}" for number in range(manifest["weights"]))
        sizes = {name: archive.size(name) for name in names}
        state = [each["data"] for each in manifest["state"]]
        if not all(isinstance(name, str) for name in (target, entry, *filter(None, state))):
            raise TypeError("the target, the entry and the data of state must be names")
        usable = native if native and not recompile and saved.is_current(native) else None
    if usable and (cause := saved.why_not_here(usable)):
        advice = "note: pass recompile=True to generate code for this computer"
        message = f"the model was saved for another CPU: {cause}"
        raise LaylineError(message, archive.location, [advice])
    try:
        weights = aligned_parts(list(sizes.values()))
    except MemoryError:
        raise LaylineError("not enough memory for the weights", archive.location) from None
    for name, weight in zip(sizes, weights, strict=True):
        archive.read_into(name, weight)

    if usable:
        names = (_MODULE, _SIGNATURE, *usable["code"]["objects"])
        program = _Program(usable, {name: archive.read(name) for name in names}, weights)
        module = _parse(program.files[_SIGNATURE], _SIGNATURE, verified=False)
        model = _LoadedModel(program, module, entry, target, options)
    else:
        module = _parse(archive.read(_MODULE), f"{archive.location}/{_MODULE}")
        module, back_end = _with_weights(module, weights), find_target(target)
        entry = find_entry(module, entry).sym_name.data
        if native:
            options = replace(options, machine="host")
        if native or recompile or manifest.get("layline") != version("layline"):
            pass_context = context()
            for step in back_end.passes(options):
                step.apply(pass_context, module)
        model = Model(back_end.load(module, entry, options), module, entry, target, options)
    _restore_state(model, state, archive)
    return model, find_entry(module, entry)


def _read_options(stored: Mapping[str, Any], threads: int | None) -> Options:
    """An option that is newer than the file keeps its default."""
    given: dict[str, Any] = {name: stored[name] for name in _OPTIONS if name in stored}
    given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    options = Options(**given)
    return replace(options, threads=threads or options.threads)


def _restore_state(model: Model, members: Sequence[str | None], archive: Archive) -> None:
    if len(members) != len(model.state):
        raise archive.damaged("its manifest and its IR disagree about state")
    for slot, name in zip(model.state.slots.values(), members, strict=True):
        if name:
            value = np.empty(slot.shape, slot.buffer.dtype)
            archive.read_into(name, value)
            slot.write(value)


def _restore_ragged_calls(model: Model, function: FuncOp, known: Sequence[Sequence[Any]]) -> None:
    if calls := RaggedCalls.of(function, Signature.of(function), {}):
        calls.restore_bound_sizes(known)
        model.take_ragged_values(calls)


def _with_weights(module: ModuleOp, weights: Sequence[np.ndarray]) -> ModuleOp:
    attributes: dict[str, Any] = {}
    for op in module.walk():
        if not isinstance(op, memory.ConstantOp) or not isinstance(op.value, DenseResourceAttr):
            continue
        name, type = str(op.value.resource_handle.data), op.tensor_type
        if name.startswith(_PACKED) and name not in attributes:
            packed = weights[int(name.removeprefix(_PACKED))].view(dtype_of(type))
            unpack = partial(layout_of(type).unpack, packed, type.get_shape())
            weight = Weight.lazy(type.get_shape(), packed.dtype, unpack)
            attributes[name] = weight_attr(weight, type)
        op.value = attributes.get(name, op.value)
    return module


def _print(op: Operation) -> bytes:
    return to_text(op, Style(debuginfo=True)).encode()


def _parse(text: bytes, name: str, verified: bool = True) -> ModuleOp:
    """Ops get back their places in the user's own file."""
    module = parse_text(decode_text(text, Location(name)), name, context(), verified=verified)
    for subject in _located(module):
        subject.location = cast(Any, written_location(subject.location))
    return module


def _located(module: ModuleOp) -> list[Operation | BlockArgument]:
    functions = (op for op in module.ops if isinstance(op, FuncOp) and op.body.blocks)
    return [*module.walk(), *(argument for op in functions for argument in op.args)]
