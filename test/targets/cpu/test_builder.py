"""The builder's control flow and memory access, by running what it builds."""

import ctypes
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
from llvmlite import ir

from layline.dialects.element_types import element_type_of
from layline.targets.cpu.llvm.builder import Builder
from layline.targets.cpu.llvm.compiler import Compiler, Library
from layline.targets.cpu.llvm.types import I64, PTR, VOID
from layline.targets.cpu.machine import host_machine


@contextmanager
def running(*arrays):
    """Builds a function of the arrays' addresses in the `with` body, and then calls it."""
    module = ir.Module()
    b = Builder.define(module, "test", VOID, [PTR] * len(arrays), host_machine())
    yield b, *b.function.args
    b.ret_void()
    library = Library([Compiler(host_machine()).object_code(module)], ["test"])
    function = library.function("test", None, *[ctypes.c_void_p] * len(arrays))
    function(*(array.ctypes.data for array in arrays))


def test_python_numbers_fold():
    with running(np.zeros(1, np.int64)) as (b, data):
        assert b.min(b.ceildiv(b.mul(5, 2), 4), b.urem(15, 8)) == 3
        n = b.read(data, 0, I64)
        assert b.add(0, b.udiv(b.mul(1, n), 1)) is n
        assert b.mul(n, 0) == 0
        with b.loop(3, 5, 8) as loop:
            assert loop.index == 3


@pytest.mark.parametrize("bounds", [(0, 10, 3), (5, 5, 1), (7, 2, 1), (-4, 1, 8)])
@pytest.mark.parametrize("static", [False, True])
def test_loops_follow_range(bounds, static):
    values = np.array(bounds)
    with running(values) as (b, data):
        limits = bounds if static else [b.read(data, n, I64) for n in range(3)]
        with b.loop(*limits, carried=[0, 0]) as loop:
            loop.carried = [b.add(loop.carried[0], loop.index), b.add(loop.carried[1], 1)]
        for position, value in enumerate(loop.carried):
            b.write(data, position, I64, value)
    assert values[:2].tolist() == [sum(range(*bounds)), len(range(*bounds))]


def test_branches_yield_results():
    values = np.arange(5)
    with running(values) as (b, data), b.loop(0, 5) as loop:
        n = b.read(data, loop.index, I64)
        is_three = b.compare("==", n, 3)
        [result] = b.cases(
            n,
            {0: lambda: [10], 2: lambda: [b.mul(n, 7)]},
            lambda: b.choose(is_three, lambda: [-1], lambda: [n]),
        )
        b.write(data, loop.index, I64, result)
    assert values.tolist() == [10, 1, 14, -1, 4]


@pytest.mark.parametrize(
    "dtype", [bool, np.int8, np.float16, ml_dtypes.bfloat16, np.float32, float]
)
def test_masked_lanes_touch_no_memory(dtype):
    source, out = np.array([1, 0, 3], dtype), np.ones(8, dtype)
    offsets, element = np.array([2, 1, 0, *[1 << 50] * 5]), element_type_of(dtype)
    with running(source, out, offsets) as (b, source_data, out_data, offset_data):
        mask, indices = b.first_lanes(3, 8), b.read(offset_data, 0, I64, 8)
        spare = b.scratch(element, 8)
        b.prefetch(source_data, 1 << 50, element)
        b.write(spare, 0, element, b.gather(source_data, indices, element, mask), mask)
        b.scatter(out_data, b.add(indices, 4), element, b.read(spare, 0, element, 8, mask), mask)
        b.write(out_data, 0, element, b.read(source_data, 1 << 50, element, mask=b.value(False)))
    assert (out == np.array([0, 1, 1, 1, 1, 0, 3, 1], dtype)).all()
