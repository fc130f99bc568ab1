"""Builds and runs C programs against `layline compile`'s output, natively or under qemu-user."""

import os
import platform
import shutil
import subprocess
from typing import NamedTuple

import numpy as np
import pytest

from layline.cli import main

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]


def need(*tools):
    """Skips a test that lacks its tools, unless LAYLINE_REQUIRE_TOOLS is set."""
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        stop = pytest.fail if os.environ.get("LAYLINE_REQUIRE_TOOLS") else pytest.skip
        stop(f"needs {', '.join(missing)}")


def output_of(*command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, f"{command} gave {done.returncode}: {done.stdout}{done.stderr}"
    return done.stdout


class System(NamedTuple):
    machine: str
    tools: str = ""
    emulator: tuple[str, ...] = ()

    def compile(self, folder, name, model, *options):
        """`model` is a path or text. Writes NAME.o and NAME.h."""
        need(*([f"{self.tools}gcc", self.emulator[0]] if self.emulator else ["cc"]))
        if self.machine == "sse2" and (platform.system(), platform.machine()) != _LINUX_ON_X86:
            pytest.skip("needs Linux on x86-64")
        if isinstance(model, str):
            (folder / f"{name}.mlir").write_text(model)
            model = folder / f"{name}.mlir"
        output = ["-o", str(folder / f"{name}.o"), "--machine", self.machine]
        assert main(["compile", str(model), *output, *map(str, options)]) == 0

    def run(self, folder, declarations, body, names=("model",)):
        """Links a program with the models, and returns what it prints."""
        includes = "".join(f'#include "{name}.h"\n' for name in names)
        source = f"{_PRELUDE}{includes}{declarations}\nint main(void) {{\n{body}\nreturn 0;\n}}\n"
        (folder / "main.c").write_text(source)
        compiler = [f"{self.tools}gcc", "-static"] if self.emulator else ["cc"]
        inputs = ["main.c", *(f"{name}.o" for name in names), "-lm", "-pthread"]
        errors = [] if platform.system() == "Darwin" else ["-Wl,--fatal-warnings"]
        output_of(*compiler, "-std=c99", *STRICT, *errors, *inputs, "-o", "main", folder=folder)
        return output_of(*self.emulator, "./main", folder=folder)

    def results(self, folder, function, inputs, like, threads=2, weights=False):
        """Calls model.o once. `function` is the model's IR, and `like` has the results' types."""
        lines, arguments = [], ["model"]
        for number, (array, type) in enumerate(zip(inputs, function.inputs, strict=True)):
            array.tofile(folder / f"arg{number}")
            arguments.append(f'load("arg{number}", {array.nbytes})')
            if -1 in np.sign(type.get_shape()):
                arguments.append(f"(int64_t[]){{{', '.join(map(str, array.shape))}}}")
        saves = []
        for number, (array, type) in enumerate(zip(like, function.outputs, strict=True)):
            lines.append(f"const void *out{number};")
            arguments.append(f"(void *)&out{number}")
            if -1 in np.sign(type.get_shape()):
                lines.append(f"int64_t shape{number}[{array.ndim}];")
                arguments.append(f"shape{number}")
                saves += [f"CHECK(shape{number}[{d}] == {n});" for d, n in enumerate(array.shape)]
            saves.append(f'save("out{number}", out{number}, {array.nbytes});')
        path = ', "model.weights"' if weights else ""
        lines += ["model_model *model;", f"CHECK(!model_create(&model, {threads}{path}));"]
        lines += [f"CHECK(!model_run({', '.join(arguments)}));", *saves, "model_destroy(model);"]
        self.run(folder, "", "\n".join(lines))
        files = ((folder / f"out{number}", array) for number, array in enumerate(like))
        return [np.fromfile(file, array.dtype).reshape(array.shape) for file, array in files]


_LINUX_ON_X86 = ("Linux", "x86_64")
HOST = System("host")
SSE2 = System("sse2")
NEON = System("neon", "aarch64-linux-gnu-", ("qemu-aarch64", "-cpu", "cortex-a53"))
RVV = System(
    "rvv", "riscv64-linux-gnu-", ("qemu-riscv64", "-cpu", "rv64,v=true,vlen=256,vext_spec=v1.0")
)

_PRELUDE = r"""
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define CHECK(condition) \
  if (!(condition)) { fprintf(stderr, "failed: %s\n", #condition); exit(1); }
void *load(const char *path, size_t bytes) {
  void *data = malloc(bytes);
  FILE *file = fopen(path, "rb");
  CHECK(file && fread(data, 1, bytes, file) == bytes && !fclose(file));
  return data;
}
void save(const char *path, const void *data, size_t bytes) {
  FILE *file = fopen(path, "wb");
  CHECK(file && fwrite(data, 1, bytes, file) == bytes && !fclose(file));
}
"""
