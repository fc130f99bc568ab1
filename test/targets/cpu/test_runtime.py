"""The host function, thread pool, binding and cache, driven with hand-built kernels."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from llvmlite import ir
from xdsl.dialects import func

import layline
from layline.errors import LaylineError
from layline.targets.cpu.llvm.builder import Builder
from layline.targets.cpu.llvm.types import F32, I32, I64, PTR
from layline.targets.cpu.machine import host_machine
from layline.targets.cpu.runtime import program
from layline.targets.cpu.runtime.executable import CpuExecutable

KERNEL = """
func.func private @add(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
  func.return %a : tensor<?xf32>
}"""


def add(left, right, out, size="%n"):
    return (
        f"memory.launch @add({left}, {right} : memref<?xf32>, memref<?xf32>)"
        f" outs({out} : memref<?xf32>) sizes({size}, {size}, {size})"
    )


def on_vector(body, results="memref<?xf32>"):
    return f"""func.func @main(%x: memref<?xf32>) -> ({results}) {{
      %c0 = arith.constant 0 : index
      %n = memref.dim %x, %c0 : memref<?xf32>
      {body}
    }}{KERNEL}"""


TRIPLE = on_vector(f"""%c4 = arith.constant 4 : index
      %bytes = arith.muli %n, %c4 : index
      %arena = memory.arena(%bytes) alignment 64 : memref<?xi8>
      %twice = memory.buffer %arena[0] sizes(%n) : memref<?xi8> to memref<?xf32>
      %out = memref.alloc(%n) : memref<?xf32>
      {add("%x", "%x", "%twice")}
      {add("%twice", "%x", "%out")}
      func.return %out : memref<?xf32>""")
DOUBLE = on_vector(f"""%out = memref.alloc(%n) : memref<?xf32>
      {add("%x", "%x", "%out")}
      func.return %out : memref<?xf32>""")


def generate_add(op, symbol, machine):
    """Adds two vectors in parts, and fails on a negative sum."""
    module = ir.Module(symbol)
    b = Builder.define(module, symbol, I32, [PTR, I64, I64], machine)
    slots, part, parts = b.function.args
    left, right, out = (b.read(slots, slot, PTR) for slot in range(3))
    start, stop = (b.udiv(b.mul(b.read(slots, 3, I64), n), parts) for n in (part, b.add(part, 1)))
    stack = b.scratch(F32, 1 << 17)  # As much as any kernel may use.
    with b.loop(start, stop) as loop:
        total = b.fadd(b.read(left, loop.index, F32), b.read(right, loop.index, F32))
        with b.when(b.compare("<", total, 0.0)):
            b.ret(I32(1))
        b.write(stack, b.urem(loop.index, 1 << 17), F32, total)
        b.write(out, loop.index, F32, total)
    b.ret(I32(0))
    return module, [program.Failure(op.body.block.last_op, "negative sum")]


@pytest.fixture(autouse=True)
def hand_built_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("LAYLINE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(program, "generate_kernel", generate_add)
    monkeypatch.setattr(func.FuncOp, "max_parts", 64, raising=False)


def load(text, threads=2):
    return CpuExecutable(layline.parse(text), "main", host_machine(), threads)


def vector(size):
    return np.arange(size, dtype=np.float32)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_results_are_fresh_and_the_arena_grows(threads):
    model = load(TRIPLE, threads)
    sizes = [5, 0, 1000, 3, 1_000_000, 17]
    results = [model.fast_call(vector(size)) for size in sizes]
    assert model.statistics() == {"peak_bytes": 17 * 4}
    del model
    gc.collect()
    for size, result in zip(sizes, results, strict=True):
        np.testing.assert_array_equal(result, 3 * vector(size), strict=True)
        assert result.flags.writeable and result.flags.c_contiguous
        assert result.ctypes.data % 64 == 0


def test_unusual_arguments_are_converted():
    model = load(DOUBLE)
    unaligned = np.zeros(33, np.uint8)[1:].view(np.float32)
    for x in (vector(16)[::2], vector(8)[::-1], vector(8).astype(">f4"), unaligned, [1.0, 2.0]):
        np.testing.assert_array_equal(model(x), 2 * np.asarray(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "takes 1 argument"),
        ((vector(3), vector(3)), "takes 1 argument"),
        ((np.zeros(3),), "dtype float64"),
        ((np.zeros((3, 1), np.float32),), "shape"),
        ((None,), "NoneType"),
    ],
)
def test_wrong_arguments_are_refused(arguments, message):
    with pytest.raises(LaylineError, match=message):
        load(DOUBLE)(*arguments)


def test_calls_leak_no_references():
    model, x = load(DOUBLE), vector(4)
    watched = [x, x.dtype, *model.fast_call.__self__]
    before = [sys.getrefcount(each) for each in watched]
    for _ in range(100):
        model(x), model(x[::2])
    assert [sys.getrefcount(each) for each in watched] == before


@pytest.mark.parametrize(("text", "line"), [(DOUBLE, "func.return %a"), (TRIPLE, "memory.launch")])
@pytest.mark.parametrize("position", [0, 99])
def test_a_kernel_failure_is_located(text, line, position):
    model, x = load(text), vector(100)
    x[position] = -1
    with pytest.raises(LaylineError, match="negative sum") as caught:
        model(x)
    assert line in caught.value.location.source_line
    assert model(vector(100))[1] in (2, 3)


SCALARS = """func.func @main(%x: memref<2x3xi32>, %i: index, %d: i32)
    -> (i32, i1, memref<2x3xi32>) {
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : i32
  %ok = arith.cmpi ne, %d, %c9 : i32
  cf.assert %ok, "nine is not allowed"
  %v = memref.load %x[%c1, %i] : memref<2x3xi32>
  %q = arith.divsi %v, %d : i32
  func.return %q, %ok, %x : i32, i1, memref<2x3xi32>
}"""


def test_scalars_and_returned_arguments():
    model, x = load(SCALARS), np.arange(6, dtype=np.int32).reshape(2, 3)
    quotient, flag, copy = model(x, 2, -2)
    assert (quotient, quotient.dtype, flag) == (-2, np.int32, True)
    assert (copy == x).all() and not np.shares_memory(copy, x)
    for index, divisor, message in [
        (0, 9, "nine"),
        (3, 1, "range"),
        (-1, 1, "range"),
        (0, 0, "zero"),
    ]:
        with pytest.raises(LaylineError, match=message):
            model(x, index, divisor)
    with pytest.raises(LaylineError, match="shape"):
        model(x.reshape(3, 2), 0, 1)


def test_absurd_sizes_are_errors():
    model = load("""func.func @main(%n: index) -> memref<?x?xf32> {
      %out = memref.alloc(%n, %n) : memref<?x?xf32>
      func.return %out : memref<?x?xf32>
    }""")
    for size, message in [
        (-1, "negative"),
        (2**24, "memory"),
        (2**31, "memory"),
        (2**62, "memory"),
    ]:
        with pytest.raises(LaylineError, match=message):
            model(size)
    assert model(3).shape == (3, 3)


def test_a_buffer_beyond_its_arena_is_an_error():
    with pytest.raises(LaylineError, match="too large"):
        load(TRIPLE.replace("constant 4", "constant 2"))(vector(8))


def test_constants_and_repeated_results_are_copies():
    model = load("""func.func @main() -> (memref<2xf32>, memref<2xf32>) {
      %w = memory.constant dense<[1.0, 2.0]> : tensor<2xf32> to memref<2xf32>
      func.return %w, %w : memref<2xf32>, memref<2xf32>
    }""")
    first, second = model()
    first[:] = 0
    assert second.tolist() == model()[0].tolist() == [1, 2]


def test_an_unknown_op_is_refused_by_name():
    text = DOUBLE.replace(
        "func.return %out",
        '%s = "memref.rank"(%x) : (memref<?xf32>) -> index\nfunc.return %out',
    )
    with pytest.raises(LaylineError, match=r"cannot compile 'memref\.rank'"):
        load(text)


def test_calls_from_several_threads():
    model = load(TRIPLE)

    def work(size):
        x = vector(size)
        return all((model(x) == 3 * x).all() for _ in range(300))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, [10, 3000, 5000, 20000]))


def fork_and_exit():
    program.generate_kernel, func.FuncOp.max_parts = generate_add, 64
    model, x = load(TRIPLE), vector(100_000)
    model(x)
    sys.alive_at_exit = model
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    assert (model(x) == 3 * x).all() and (load(DOUBLE)(x) == 2 * x).all()


def test_use_after_fork_and_a_clean_exit():
    script = f"import runpy; runpy.run_path({__file__!r})['fork_and_exit']()"
    command = [sys.executable, "-W", "ignore", "-c", script]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_the_module_is_needed_only_for_profiling():
    module = layline.parse(TRIPLE)
    model = CpuExecutable(module, "main", host_machine())
    profile = model.profile(vector(1000))
    assert [(op.name, seconds > 0) for op, seconds in profile] == [("memory.launch", True)] * 2
    watched = weakref.ref(module)
    del module, profile
    gc.collect()
    assert watched() is None
    with pytest.raises(LaylineError, match="keep a reference"):
        model.profile(vector(1000))


def test_a_cached_kernel_is_not_generated_again(monkeypatch):
    load(TRIPLE)
    monkeypatch.setattr(program, "generate_kernel", None)
    renamed = load(DOUBLE.replace("@add", "@other").replace("%a:", "%c:").replace("%a :", "%c :"))
    with pytest.raises(LaylineError, match="negative sum") as caught:
        renamed(-vector(2))
    assert "func.return %c" in caught.value.location.source_line


def test_a_damaged_or_unwritable_cache_is_harmless(monkeypatch):
    load(DOUBLE)
    entries = list(Path(os.environ["LAYLINE_CACHE_DIR"]).iterdir())
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:100])
    assert load(DOUBLE)(vector(2))[1] == 2
    assert sum(entry.stat().st_size > 100 for entry in entries) >= 2
    monkeypatch.setenv("LAYLINE_CACHE_DIR", str(entries[0] / "below a file"))
    assert load(DOUBLE)(vector(2))[1] == 2
