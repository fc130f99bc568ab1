"""Seeded damage to a sample of every format. Each must give a result or one located error.

A long run: `python test/damaged_inputs.py [FORMAT...] --count 10000`.
"""

import argparse
import gzip
import io
import json
import random
import re
import tempfile
import time
import traceback
import zipfile
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import safetensors.numpy
from layout_support import random_problem

import layline
from layline import saving
from layline.arrays import read_arrays
from layline.parser import allocation_problems, layout_problems
from layline.reading import parse_text, to_text, verify
from layline.solvers.allocation import allocate, find_violation
from layline.solvers.layout import solve
from layline.targets.cpu import machine as cpu
from layline.targets.pim import machine as pim
from layline.targets.pim.timing import simulate
from layline.targets.pim.traces import read_stream
from layline.targets.trainium import machine as trainium
from layline.transforms.pipelines import SimplifyPipeline
from layline.transforms.ragged.pipeline import RaggedPipeline

ROOT = Path(__file__).parent.parent

TOKEN = re.compile(rb"[%#^@!]?[A-Za-z_][\w.]*?(?=x[\d?fib]|\W|$)|%\d+|\d+|\s+|.", re.DOTALL)
NUMBERS = [b"%d" % n for n in (0, 0, 1, 1, 2, 3, 7, 64, -1, 2**31, 2**40, 2**63 - 1, 2**64)]
ODD = [*NUMBERS, b"?", b"1.5", b"1e999", b"null", b"true", b'""', b"[]", b"{}", b"\0", b"\xff"]
ODD += ["²".encode(), "\u2028".encode(), b"\r", b"\n", b"9" * 5000]


def kind(token):
    return (b"0" if token[:1].isdigit() else b"a" if token[:1].isalpha() else token[:1]), (
        b"." in token
    )


def damage_tokens(data, rng):
    """Mostly swaps like for like, which gets past the syntax."""
    tokens = TOKEN.findall(data) or [b""]
    wordy = [n for n, token in enumerate(tokens) if token[-1:].isalnum()]
    at, choice = rng.choice(wordy or [0]), rng.random()
    if choice < 0.45:
        tokens[at] = rng.choice([t for t in tokens if kind(t) == kind(tokens[at])])
    elif choice < 0.75:
        numbers = [n for n in wordy if tokens[n].isdigit()]
        tokens[rng.choice(numbers or [at])] = rng.choice(NUMBERS)
    elif choice < 0.85:
        tokens[at] = rng.choice(ODD)
    else:
        end = at + rng.randint(1, 4)
        tokens[at:end] = tokens[at:end] * rng.choice((0, 2))
    return b"".join(tokens)


def damage_lines(data, rng):
    lines = data.split(b"\n")
    line = lines.pop(rng.randrange(len(lines)))
    for _ in range(rng.randrange(3)):
        lines.insert(rng.randint(0, len(lines)), line)
    return b"\n".join(lines)


def damage_bytes(data, rng):
    at = rng.randint(0, len(data))
    ending = rng.choice([b"", *[data[at + skipped :] for skipped in (0, 1, 1, 1, 4)]])
    return data[:at] + rng.choice([b"", b"\xff" * 4, rng.randbytes(1), rng.randbytes(1)]) + ending


def damage_text(data, rng):
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        data = rng.choice([*[damage_tokens] * 8, damage_lines, damage_bytes])(data, rng)
    return data


def damage_json(data, rng):
    """Changes the structure and keeps the syntax, or else treats it as text."""
    if rng.random() < 0.5:
        return damage_text(data, rng)
    holder = [json.loads(data)]
    places = [(holder, 0)]
    for parent, key in places:
        if isinstance(value := parent[key], dict | list):
            places += [(value, k) for k in (value if type(value) is dict else range(len(value)))]
    (parent, key), (other, other_key) = rng.choice(places), rng.choice(places)
    if rng.random() < 0.3 and parent is not holder:
        del parent[key]
    else:
        copy = json.loads(json.dumps(other[other_key]))
        parent[key] = rng.choice([copy, copy, [], [[]], {}, None, "", True, -1, 0.5])
    return json.dumps(holder[0]).encode()


def damage_gzipped(data, rng):
    if rng.random() < 0.9:
        return damage_text(data, rng)
    return damage_bytes(gzip.compress(data, mtime=0), rng)


def damage_zip(data, rng):
    """The container, or a member under a CRC that fits."""
    if rng.random() < 0.5:
        return damage_bytes(data, rng)
    damaged = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(damaged, "w") as new:
        victim = rng.choice(old.namelist())
        for name in old.namelist():
            change = damage_json if name.endswith(".json") else damage_text
            new.writestr(name, change(old.read(name), rng) if name == victim else old.read(name))
    return damaged.getvalue()


def files(*patterns):
    return [path.read_bytes() for pattern in patterns for path in sorted(ROOT.glob(pattern))]


def mlir_samples():
    texts = files("test/[dt]*/**/*.mlir", "examples/*.mlir", "test/parser/*.mlir")
    pieces = (piece for text in texts for piece in text.split(b"// -----"))
    return [re.sub(rb"\s*//.*", b"", piece) for piece in pieces if b"expected-error" not in piece]


def cfn_samples():
    return [layout_problems.format_problem(random_problem(seed)).encode() for seed in range(6)]


def array_samples():
    arrays = {"arg0": np.arange(6, dtype=np.float32).reshape(2, 3), "out0": np.array([True])}
    plain, compressed = io.BytesIO(), io.BytesIO()
    np.savez(plain, **arrays)
    np.savez_compressed(compressed, **arrays)
    return plain.getvalue(), compressed.getvalue(), safetensors.numpy.save(arrays)


def saved_samples():
    text = """func.func @main(%x: tensor<4xf32>, %sum: tensor<4xf32>) -> tensor<4xf32> {
      %next = arith.addf %x, %sum : tensor<4xf32>
      return %next : tensor<4xf32>
    }"""
    model = layline.compile(text, target="reference", state=1)
    model(np.ones(4, np.float32))
    kernel = layline.compile(ROOT / "examples/ragged_softmax.lay", target="reference")
    return [saving.to_bytes(model), saving.to_bytes(kernel)]


IOPDDL = b"""{"problem": {"nodes": {"intervals": [[0, 5], [3, 8], [4, 6]],
"costs": [[1000000000000000000, 1, 7], [2, 30], [4]], "usages": [[0, 8, 1], [8, 1], [1]]},
"edges": {"nodes": [[0, 1], [1, 2]], "costs": [[0, 0, 1, 1, 1e18, 1], [3, 0]]},
"usage_limit": 11}}"""
DUMP = b"""# operator_costs
a;[i];5
a;[j];1
b;[i];2
b;[j];20
# tensor_layouts
a;[i];x;{0};P
a;[j];x;{1};P
b;[i];x;{0};C
b;[j];x;{1};C
b;[i];w;{0};C
b;[j];w;{0};C
# tensor_transpose_costs
x;{1};{0};3
"""
CSV = b"""id,lower,upper,size,alignment,offset,gaps,hint
a,0,9,4,2,,2-4 5-7@1:3,-1
"b",3,9,4,1,8,,0
c,2,4,8,4,,,3
"""
CAPTURE = b"""{"schema_version": 1, "problem": {
"pools": [{"id": 1, "name": "Vec", "capacity": 512, "reserved_ranges": [{"begin": 0, "end": 32}]}],
"buffers": [{"id": 7, "size": 64, "alignment": 32, "allowed_pools": [1],
  "live_intervals": [{"lower": 6, "upper": 9}, {"lower": 0, "upper": 2}]},
 {"id": 3, "size": 9, "alignment": 1, "allowed_pools": [1], "live_intervals": []},
 {"id": 5, "size": 8, "alignment": 8, "allowed_pools": [1],
  "live_intervals": [{"lower": 0, "upper": 9}]}],
"constraints": {"colocations": [{"first": 7, "second": 3}],
 "separations": [{"first": 5, "second": 3}],
 "pinned_allocations": [{"buffer": 5, "pool": 1, "offset": 64, "exclusive_for_all_time": true}]}}}
"""
ATTACC = b"LD 0x20\nPIM_WR_GB 0\nPIM_MAC_AB 64\nPIM_BARRIER 0\nPIM_MV_SB 0\nPIM_SFM 0\nST 4096\n"
AIM = b"""W CFR 2 1\nW MEM 0 1 2\nAiM WR_GB 2 0 0xff\nAiM WR_ABK 0 1 3\nAiM MAC_ABK 4 0xff 0
AiM AF 3\nAiM COPY_BKGB 2 1 0 3\nAiM EWMUL 1 1 2\nAiM EWADD 2 0 1\nAiM RD_MAC 0 7\nAiM EOC\n"""

context = cache(layline.context)


def use_model(path):
    module = layline.parse(path, context())
    text = to_text(module)
    with suppress(layline.LaylineError):  # A resource without data is an error with no place.
        for step in SimplifyPipeline(), RaggedPipeline(machine="avx2"):
            step.apply(context(), module)
        try:
            verify(module)
        except layline.LaylineError as error:
            raise AssertionError(f"the passes broke valid IR: {error}") from None
    try:
        parse_text(text, "printed.mlir", context())
    except layline.LaylineError as error:
        raise AssertionError(f"printed IR does not parse: {error}") from None


def use_layout_problem(path):
    file = layout_problems.read_problem(path)
    with suppress(layline.LaylineError):  # The command says where.
        file.assignment(solve(file.problem, "dp"))


def use_allocation_problem(path):
    problem = allocation_problems.read_problem(path).problem
    with suppress(layline.LaylineError):
        result = allocate(problem, steps=100)
        assert result.status != "solved" or find_violation(problem, result.offsets) is None


def use_trace(name, path):
    machine = pim.load_machine(name)
    simulate(machine, read_stream(path, machine))


def machines(target):
    return partial(files, f"targets/{target}/machines/*.toml")


FORMATS = {
    "model.mlir": (mlir_samples, damage_text, use_model),
    "kernel.lay": (partial(files, "examples/*.lay", "test/**/*.lay"), damage_text, use_model),
    "cfn.json": (cfn_samples, damage_json, use_layout_problem),
    "iopddl.json": (lambda: [IOPDDL], damage_json, use_layout_problem),
    "dump.txt": (lambda: [DUMP], damage_gzipped, use_layout_problem),
    "buffers.csv": (lambda: [CSV], damage_text, use_allocation_problem),
    "capture.json": (lambda: [CAPTURE], damage_json, use_allocation_problem),
    "attacc.trace": (lambda: [ATTACC], damage_gzipped, partial(use_trace, "attacc")),
    "aim.trace": (lambda: [AIM], damage_gzipped, partial(use_trace, "gddr6-aim")),
    "cpu.toml": (machines("cpu"), damage_text, cpu.load_machine),
    "pim.toml": (machines("pim"), damage_text, lambda path: pim.load_machine(str(path))),
    "trn.toml": (machines("trainium"), damage_text, lambda path: trainium.load_machine(str(path))),
    "arrays.npz": (lambda: array_samples()[:2], damage_zip, read_arrays),
    "arrays.safetensors": (lambda: array_samples()[2:], damage_text, read_arrays),
    "model.layline": (saved_samples, damage_zip, layline.load),
}
"""By file name: its samples, how to damage one, and how to use the file."""


@cache
def samples(name):
    return FORMATS[name][0]()


def is_accepted(name, seed, folder):
    """Raises anything but a located LaylineError."""
    _, damage, use = FORMATS[name]
    rng, path = random.Random(seed), Path(folder, name)
    path.write_bytes(damage(rng.choice(samples(name)), rng))
    try:
        use(path)
    except layline.LaylineError as error:
        assert error.location is not None, f"no location: {error}"
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS, help=", ".join(FORMATS))
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    args, faults = parser.parse_args(), set()
    with tempfile.TemporaryDirectory() as folder:
        for name in args.formats:
            accepted, start = 0, time.process_time()
            for seed in range(args.first_seed, args.first_seed + args.count):
                try:
                    accepted += is_accepted(name, seed, folder)
                except Exception as error:
                    place = traceback.extract_tb(error.__traceback__)[-1]
                    cause = f"{place.filename}:{place.lineno}: {error!r}"[:400]
                    if (key := re.sub(r"\d", "", cause)[:160]) not in faults:
                        print(f"{name}, seed {seed}: {cause}")
                    faults.add(key)
            seconds = time.process_time() - start
            print(f"{name}: {accepted} of {args.count} accepted, in {seconds:.0f} s")
    return bool(faults)


if __name__ == "__main__":
    raise SystemExit(main())
