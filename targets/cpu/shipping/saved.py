"""The part of a saved model that is native code. Only the same runtime reads it back."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from layline.errors import LaylineError, Location
from layline.targets.cpu.machine import Machine, built_in_machines, host_machine, why_not_runnable
from layline.targets.cpu.runtime import host, memory, pool
from layline.targets.cpu.runtime.executable import Code


@cache
def runtime_version() -> str:
    """Changes with any file that saved code has to agree with, so nobody has to remember to."""
    paths = (host.__file__, memory.__file__, pool.__file__, __file__)
    return hashlib.sha256(b"".join(Path(path).read_bytes() for path in paths)).hexdigest()[:16]


def describe(code: Code, machine: Machine) -> tuple[dict[str, Any], dict[str, bytes]]:
    """JSON data, and the files that it names."""
    files = {f"native/{number}.o": each for number, each in enumerate(code.objects)}
    errors = [(error.message, error.location, error.notes) for error in code.errors]
    return {
        "runtime": runtime_version(),
        "machine": machine.name,
        "triple": host_machine().triple,
        "features": _features_used(machine),
        "code": {**code._asdict(), "objects": list(files), "errors": errors},
    }, files


def is_current(native: Mapping[str, Any]) -> bool:
    return native["runtime"] == runtime_version()


def why_not_here(native: Mapping[str, Any]) -> str | None:
    triple, own = native["triple"], host_machine().triple
    if cause := why_not_runnable(triple, native["features"]):
        return cause
    return None if ("linux" in triple) == ("linux" in own) else f"it is {triple}, not {own}"


def restore(native: Mapping[str, Any], files: Mapping[str, bytes]) -> Code:
    code = Code(**native["code"])
    errors = [
        LaylineError(message, place and Location(*place), notes)
        for message, place, notes in native["code"]["errors"]
    ]
    objects = [files[name] for name in native["code"]["objects"]]
    return code._replace(objects=objects, errors=errors)


def _features_used(machine: Machine) -> Sequence[str]:
    """A CPU's name lets LLVM use more than the features listed: at most, all that the host has."""
    known = {(each.cpu, each.features) for each in built_in_machines()}
    return (machine if (machine.cpu, machine.features) in known else host_machine()).features
