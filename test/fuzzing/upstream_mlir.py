"""Runs a function through upstream MLIR's plain lowering to loops, with no tiling or fusion."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

_DECOMPOSITIONS = Path(__file__).parent / "Inputs" / "decompose.mlir"
_PASSES = (
    "--llvm-request-c-wrappers",
    "--convert-elementwise-to-linalg",
    f"--transform-preload-library=transform-library-paths={_DECOMPOSITIONS}",
    "--transform-interpreter",
    "--one-shot-bufferize=bufferize-function-boundaries copy-before-write "
    "function-boundary-type-conversion=identity-layout-map",
    *("--convert-linalg-to-loops", "--memref-expand", "--expand-strided-metadata"),
    *("--lower-affine", "--arith-expand"),
    *("--convert-scf-to-cf", "--convert-math-to-llvm", "--convert-math-to-libm"),
    *("--convert-to-llvm", "--reconcile-unrealized-casts"),
)


def _tool(text, *command):
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def run(text, inputs, like):
    """The results of `@main`, which have the ranks and types of the arrays `like`."""
    lowered = _tool(text, "mlir-opt", *_PASSES)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    libraries = Path(shutil.which("mlir-opt")).resolve().parent.parent / "lib"
    llvm.load_library_permanently(str(next(libraries.glob("libmlir_c_runner_utils.*"))))
    module = llvm.parse_assembly(_tool(lowered, "mlir-translate", "--mlir-to-llvmir"))
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0)
    with llvm.create_mcjit_compiler(module, machine) as engine:
        engine.finalize_object()
        # A memref is two pointers, an offset, its sizes and its strides.
        outputs = np.zeros(sum(3 + 2 * x.ndim for x in like), np.int64)
        memrefs = [
            np.int64([*[x.ctypes.data] * 2, 0, *x.shape, *(n // x.itemsize for n in x.strides)])
            for x in inputs
        ]
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (1 + len(inputs)))
        function = signature(engine.get_function_address("_mlir_ciface_main"))
        function(*(each.ctypes.data for each in (outputs, *memrefs)))
        words, results = outputs.tolist(), []
        for x in like:
            (_, data, offset, *shape), words = words[: 3 + x.ndim], words[3 + 2 * x.ndim :]
            raw = ctypes.string_at(data + offset * x.itemsize, int(np.prod(shape)) * x.itemsize)
            values = np.frombuffer(raw, np.uint8) & 1 if x.dtype == bool else raw
            results.append(np.frombuffer(values, x.dtype).reshape(shape))
        return results
