"""Each arith and math op, compiled as scalars and as vectors, against NumPy and `math`."""

import ctypes
import math

import ml_dtypes
import numpy as np
import pytest
from llvmlite import ir
from xdsl.dialects import arith
from xdsl.dialects import math as math_dialect

from layline.dialects.element_types import element_type_of
from layline.targets.cpu.llvm import arithmetic
from layline.targets.cpu.llvm.builder import Builder
from layline.targets.cpu.llvm.compiler import Compiler, Library
from layline.targets.cpu.llvm.types import I64, PTR, VOID, constant
from layline.targets.cpu.machine import host_machine, load_machine

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BF16 = ml_dtypes.bfloat16
EDGES = [0, 1e-45, 1e-40, 1.2e-38, 1e-20, 0.5, 1, 1.5, 2, 2.5, 3, 88.7, 89, 103, 1e7, 3e38, np.inf]
EDGES = np.array([*EDGES, *(-np.array(EDGES)), np.nan], np.float32)


def run(op, *operands, result=None, lanes=16, machine=None, **options):
    """Maps an op over arrays. A Python number is a constant of the first array's type."""
    machine = machine or host_machine()
    arrays = [each for each in operands if isinstance(each, np.ndarray)]
    out = np.empty(len(arrays[0]), result or arrays[-1].dtype)
    types = [element_type_of(getattr(each, "dtype", out.dtype)) for each in operands]
    module = ir.Module()
    b = Builder.define(module, "map", VOID, [I64] + [PTR] * (len(arrays) + 1), machine)
    count, destination, *sources = b.function.args
    with b.loop(0, count, lanes or 1) as loop:
        mask = lanes and b.first_lanes(b.sub(count, loop.index), lanes)
        values = [
            b.read(sources.pop(0), loop.index, element, lanes, mask)
            if isinstance(each, np.ndarray)
            else constant(each, element, lanes)
            for each, element in zip(operands, types, strict=True)
        ]
        value = arithmetic.apply(b, op, values, types, element_type_of(out.dtype), **options)
        b.write(destination, loop.index, element_type_of(out.dtype), value, mask)
    b.ret_void()
    library = Library([Compiler(machine).object_code(module)], ["map"])
    function = library.function("map", None, *[ctypes.c_int64] * (len(arrays) + 2))
    function(len(out), out.ctypes.data, *(each.ctypes.data for each in arrays))
    return out


def pairs(values):
    return [each.ravel().copy() for each in np.meshgrid(values, values)]


def assert_within_ulps(actual, exact, ulps):
    rounded = exact.astype(actual.dtype)
    special = ~np.isfinite(rounded) | (exact == 0)
    np.testing.assert_array_equal(actual[special], rounded[special])
    assert (np.signbit(actual) == np.signbit(rounded))[exact == 0].all()
    error = np.abs(actual - exact)[~special] / np.spacing(np.abs(rounded[~special]))
    assert error.max() <= ulps


def sample_floats():
    random = np.random.default_rng(0)
    any_bits = random.integers(0, 2**32, 20000, np.uint32).view(np.float32)
    ranges = [random.uniform(-limit, limit, 20000) for limit in (1, 5, 15, 110, 1e6)]
    return np.concatenate([EDGES, any_bits, *ranges], dtype=np.float32)


def test_every_op_of_the_dialects_is_supported():
    names = {op.name for op in (*arith.Arith.operations, *math_dialect.Math.operations)}
    assert {name for name in names if not arithmetic.supports(name)} == {"arith.constant"}


INLINE = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "tanh", "sin", "cos", "tan")},
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p")},
    "erf": np.vectorize(math.erf),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
CALLED = {
    **{name: getattr(np, name) for name in ("sinh", "cosh", "cbrt", "sqrt", "ceil", "floor")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
    **{f"a{name}h": getattr(np, f"arc{name}h") for name in ("sin", "cos", "tan")},
    "absf": np.abs,
    "trunc": np.trunc,
    "roundeven": np.rint,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


@pytest.mark.parametrize("name", INLINE)
@pytest.mark.parametrize("variant", ["vector", "scalar", "no fma"])
def test_inline_functions_are_within_a_few_ulps(name, variant):
    if variant == "no fma" and host_machine().architecture != "x86_64":
        pytest.skip("needs an x86 host")
    options = {"vector": {}, "scalar": {"lanes": None}}.get(variant)
    options = {"lanes": 4, "machine": load_machine("sse2")} if options is None else options
    x = sample_floats()
    exact = INLINE[name](x.astype(np.float64))
    assert_within_ulps(
        run(f"math.{name}", x, **options), exact, 7 if name in ("erf", "tanh") else 5
    )


@pytest.mark.parametrize("name", CALLED)
def test_other_functions(name):
    x = sample_floats()[::7].copy()
    assert_within_ulps(run(f"math.{name}", x), CALLED[name](x.astype(np.float64)), 3)


@pytest.mark.parametrize("name", ["exp", "log", "erf", "sin"])
def test_f64_has_full_precision(name):
    x = np.linspace(0.1, 5, 37)
    assert_within_ulps(run(f"math.{name}", x, lanes=4), INLINE[name](x), 2)


@pytest.mark.parametrize("lanes", [None, 4, 16])
def test_f64_exp_is_right_at_both_ends(lanes):
    x = np.concatenate([EDGES.astype(np.float64), np.linspace(-770, 720, 9999)])
    assert_within_ulps(run("math.exp", x, lanes=lanes), np.exp(x), 2)


@pytest.mark.parametrize(("name", "start"), [("erf", 4.5), ("tanh", 12)])
def test_saturation_is_exact(name, start):
    assert np.abs(run(f"math.{name}", sample_floats()[len(EDGES) + 20000 :])).max() == 1
    assert (run(f"math.{name}", -np.geomspace(start, 1e38, 999, dtype=np.float32)) == -1).all()


def test_powers():
    random = np.random.default_rng(0)
    spread = random.uniform(0, 3, 9999), random.uniform(-90, 90, 9999)
    x, y = (
        np.concatenate(each, dtype=np.float32) for each in zip(pairs(EDGES), spread, strict=True)
    )
    wide = x.astype(np.float64)
    assert_within_ulps(run("math.powf", x, y), np.power(wide, y), 2)
    for exponent in (-1, 0, 1, 2, 3, 7, 1.5):
        assert_within_ulps(run("math.powf", x, exponent), wide**exponent, 5)
    whole = np.resize(np.array([0, 1, -3, 4, 2**40 + 1, -(2**40)]), len(x))
    assert_within_ulps(run("math.fpowi", x, whole, result=np.float32), wide**whole, 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("arith.addf", np.add),
        ("arith.mulf", np.multiply),
        ("arith.divf", np.divide),
        ("arith.remf", np.fmod),
        ("arith.maximumf", np.maximum),
        ("arith.minnumf", np.fmin),
        ("math.copysign", np.copysign),
    ],
)
def test_binary_float_ops_round_to_their_type(op, function, dtype):
    x, y = pairs(np.concatenate([EDGES, np.linspace(-3, 7, 23)]).astype(dtype))
    np.testing.assert_array_equal(run(op, x, y).astype(float), function(x, y).astype(float))


@pytest.mark.parametrize("lanes", [None, 4])
def test_extremes_order_zeros_and_keep_nans(lanes):
    x, y = pairs(EDGES)
    for op, function, is_negative in (
        ("arith.maximumf", np.maximum, np.signbit(x) & np.signbit(y)),
        ("arith.minimumf", np.minimum, np.signbit(x) | np.signbit(y)),
    ):
        result = run(op, x, y, lanes=lanes)
        np.testing.assert_array_equal(result, function(x, y))
        assert (np.signbit(result) == is_negative)[~np.isnan(result)].all()


def test_comparisons():
    x, y = pairs(EDGES)
    unordered = np.isnan(x) | np.isnan(y)
    expected = {"oeq": x == y, "une": x != y, "one": (x != y) & ~unordered, "ult": ~(x >= y)}
    expected |= {"uno": unordered, "ord": ~unordered, "true": x.astype(bool) | True}
    for predicate, wanted in expected.items():
        assert (run("arith.cmpf", x, y, result=bool, predicate=predicate) == wanted).all()
    x, y = pairs(np.array([-128, -1, 0, 1, 127], np.int8))
    expected = {"ne": x != y, "sle": x <= y, "ugt": x.view(np.uint8) > y.view(np.uint8)}
    for predicate, wanted in expected.items():
        assert (run("arith.cmpi", x, y, result=bool, predicate=predicate) == wanted).all()


def unsigned(n):
    return n % 2**32


def toward_zero(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


INTEGER_OPS = {
    "arith.divsi": toward_zero,
    "arith.remsi": lambda x, y: x - y * toward_zero(x, y),
    "arith.floordivsi": lambda x, y: x // y,
    "arith.ceildivsi": lambda x, y: -(-x // y),
    "arith.divui": lambda x, y: unsigned(x) // unsigned(y),
    "arith.remui": lambda x, y: unsigned(x) % unsigned(y),
    "arith.ceildivui": lambda x, y: -(-unsigned(x) // unsigned(y)),
    "arith.shli": lambda x, y: x << min(unsigned(y), 32),
    "arith.shrsi": lambda x, y: x >> unsigned(y),
    "arith.shrui": lambda x, y: unsigned(x) >> unsigned(y),
    "arith.maxui": lambda x, y: max(unsigned(x), unsigned(y)),
    "arith.mulsi_extended": lambda x, y: x * y >> 32,
    "arith.mului_extended": lambda x, y: unsigned(x) * unsigned(y) >> 32,
    "math.ipowi": lambda x, y: pow(x, abs(y), 2**32) if y >= 0 or abs(x) == 1 else 0,
}


@pytest.mark.parametrize("op", INTEGER_OPS)
@pytest.mark.parametrize("lanes", [None, 8])
def test_integer_ops_never_trap(op, lanes):
    x, y = pairs(np.array([-(2**31), -7, -2, -1, 0, 1, 2, 3, 31, 32, 2**31 - 1], np.int32))
    actual = run(op, x, y, lanes=lanes, result_index=1)
    for left, right, value in zip(x.tolist(), y.tolist(), actual.tolist(), strict=True):
        if right or op not in arithmetic.DIVISIONS:
            assert unsigned(value) == unsigned(INTEGER_OPS[op](left, right)), (left, right)


def test_casts():
    near_ties = np.array([1 + 2**-11 + 2**-40, 1 + 2**-11, 1 + 3 * 2**-11 - 2**-40, 1e300, np.nan])
    narrowed = run("arith.truncf", near_ties, result=np.float16)
    np.testing.assert_array_equal(narrowed, [1 + 2**-10, 1, 1 + 2**-10, np.inf, np.nan])
    x = sample_floats()
    np.testing.assert_array_equal(
        run("arith.truncf", x, result=BF16).astype(float), x.astype(BF16).astype(float)
    )
    halves = np.array([1.5, -2.75, 0], BF16)
    assert (run("arith.bitcast", halves, result=np.int16) == halves.view(np.int16)).all()
    assert run("arith.fptosi", halves, result=np.int64).tolist() == [1, -2, 0]
    flags = np.array([True, False])
    assert run("arith.extsi", flags, result=np.int32).tolist() == [-1, 0]
    assert run("arith.uitofp", flags, result=np.float64).tolist() == [1, 0]
    assert run("math.ctlz", np.array([0, 1, -1], np.int16)).tolist() == [16, 15, 0]
