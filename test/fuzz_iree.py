"""Checks the reference target against IREE, on random programs of upstream ops.

Where IREE fails or disagrees, upstream MLIR decides. It needs the `bench` extra and `mlir-opt`. The
exit status is 1 if a peer disagrees on some program and the other does not side with the reference.
"""

import argparse
import sys
from collections import Counter
from subprocess import CalledProcessError

import numpy as np
from fuzz import in_worker, seed_range
from fuzzing import upstream_mlir
from fuzzing.builder import DTYPES
from fuzzing.programs import family_of, generate
from fuzzing.tolerance import Expectation, Formats
from iree import compiler, runtime

import layline
from layline.transforms.symbols import find_entry

_AGREED, _DISAGREED, _FAILED = "agreed", "disagreed", "failed"
_BATCH = 4
_FLAGS = [
    "--iree-llvmcpu-target-cpu=host",
    "--iree-llvmcpu-link-embedded=false",  # The embedded library lacks libm's f64 functions.
    "--iree-input-demote-f64-to-f32=false",
    "--iree-opt-const-eval=false",
    "--mlir-disable-threading",
]
_TYPES = runtime.HalElementType
_ELEMENT_TYPES = {
    np.dtype(DTYPES[name]): getattr(_TYPES, iree_name)
    for name, iree_name in {
        **{f"f{n}": f"FLOAT_{n}" for n in (16, 32, 64)},
        **{f"i{n}": f"INT_{n}" for n in (8, 16, 32, 64)},
        "bf16": "BFLOAT_16",
        "i1": "BOOL_8",
    }.items()
}


def _compiled(seeds):
    """Each seed that IREE can compile, with a module that holds its function."""
    texts = (generate(seed, upstream=True).text.replace("@main", f"@f{seed}") for seed in seeds)
    try:
        code = compiler.compile_str("".join(texts), target_backends=["llvm-cpu"], extra_args=_FLAGS)
    except compiler.CompilerToolError:
        if len(seeds) == 1:
            return []
        return _compiled(seeds[: len(seeds) // 2]) + _compiled(seeds[len(seeds) // 2 :])
    return [(seed, code) for seed in seeds]


def _call(code, name, inputs, dtypes):
    """Through raw buffers, because IREE's own conversions from NumPy lack bf16."""
    config = runtime.Config("local-sync")
    module = runtime.VmModule.copy_buffer(config.vm_instance, code)
    context = runtime.VmContext(config.vm_instance, [*config.default_vm_modules, module])
    arguments, results = (runtime.VmVariantList(len(each)) for each in (inputs, dtypes))
    for x in inputs:
        view = config.device.allocator.allocate_buffer_copy(
            runtime.MemoryType.DEVICE_LOCAL | runtime.MemoryType.HOST_VISIBLE,
            runtime.BufferUsage.DEFAULT | runtime.BufferUsage.MAPPING,
            config.device,
            x.view(f"u{x.itemsize}"),
            _ELEMENT_TYPES[x.dtype],
        )
        arguments.push_ref(view)
    context.invoke(module.lookup_function(name), arguments, results)
    views = (results.get_as_object(n, runtime.HalBufferView) for n in range(len(dtypes)))
    return [
        view.map().asarray(view.shape, np.dtype(f"u{dtype.itemsize}")).copy().view(dtype)
        for view, dtype in zip(views, dtypes, strict=True)
    ]


def _check(job):
    """Against IREE's code, or against upstream MLIR if there is none."""
    seed, code = job
    program = generate(seed, upstream=True)
    function = find_entry(layline.parse(program.text), None)
    # Both add up in a sum's own type, however narrow.
    expectation = Expectation(function, program.inputs, Formats(sums=DTYPES["bf16"]))
    like = expectation.results
    try:
        if code is None:
            results = upstream_mlir.run(program.text, program.inputs, like)
        else:
            results = _call(code, f"f{seed}", program.inputs, [x.dtype for x in like])
    except (RuntimeError, ValueError, IndexError, CalledProcessError) as error:
        return _FAILED, getattr(error, "stderr", str(error)).partition("\n")[0]
    mismatch = expectation.mismatch(results)
    return (_DISAGREED, mismatch) if mismatch else (_AGREED, "")


def _statuses(peer, jobs):
    statuses = {}
    for (seed, _), outcome in in_worker(_check, jobs):
        statuses[seed], detail = outcome or (_FAILED, "the process died")
        if statuses[seed] != _AGREED:
            print(f"seed {seed}: {peer} {statuses[seed]}: {detail}", flush=True)
    return statuses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=seed_range, nargs="+", help="a seed, or a range like 0:300")
    seeds = [s for each in parser.parse_args().seeds for s in each if family_of(s) != "ragged"]
    batches = (seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH))
    first = _statuses("IREE", (job for batch in batches for job in _compiled(batch)))
    second = _statuses("MLIR", ((seed, None) for seed in seeds if first.get(seed) != _AGREED))
    verdicts = [(first.get(seed, _FAILED), second.get(seed)) for seed in seeds]
    for (iree, mlir), count in Counter(verdicts).most_common():
        print(f"{count:5}  IREE {iree}" + (f", MLIR {mlir}" if mlir else ""))
    return int(any(_DISAGREED in verdict and _AGREED not in verdict for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
