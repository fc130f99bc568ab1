"""The meaning of arith and math ops, against Python's exact numbers."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16

import layline
from layline.transforms.evaluator import scalar_function
from layline.transforms.evaluator.numbers import round_directed

INF, NAN = math.inf, math.nan


def apply(name, *operands, **options):
    return scalar_function(name)(*operands, **options)


def f32(*values):
    return np.array(values, np.float32)


def assert_identical(actual, expected):
    expected = np.asarray(expected, actual.dtype).astype(np.float64)
    actual = actual.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def test_every_op_that_parses_has_a_meaning():
    context = layline.context()
    names = set()
    for dialect in ("arith", "math"):
        context.load_registered_dialect(dialect)
        names |= {op.name for op in context.get_dialect(dialect).operations}
    assert len(names) > 80
    for_8_bit_floats = {"arith.scaling_extf", "arith.scaling_truncf"}
    assert {n for n in names - for_8_bit_floats if not scalar_function(n)} == {"arith.constant"}


# Each takes the operands as signed (a, b) and as unsigned (x, y), and the width. None is undefined.
INTEGER_OPS = {
    "arith.addi": lambda a, b, x, y, w: a + b,
    "arith.subi": lambda a, b, x, y, w: a - b,
    "arith.muli": lambda a, b, x, y, w: a * b,
    "arith.andi": lambda a, b, x, y, w: a & b,
    "arith.ori": lambda a, b, x, y, w: a | b,
    "arith.xori": lambda a, b, x, y, w: a ^ b,
    "arith.divsi": lambda a, b, x, y, w: int(Fraction(a, b)) if b else None,
    "arith.divui": lambda a, b, x, y, w: x // y if y else None,
    "arith.floordivsi": lambda a, b, x, y, w: a // b if b else None,
    "arith.ceildivsi": lambda a, b, x, y, w: -(-a // b) if b else None,
    "arith.ceildivui": lambda a, b, x, y, w: -(-x // y) if y else None,
    "arith.remsi": lambda a, b, x, y, w: a - b * int(Fraction(a, b)) if b else None,
    "arith.remui": lambda a, b, x, y, w: x % y if y else None,
    "arith.maxsi": lambda a, b, x, y, w: max(a, b),
    "arith.minsi": lambda a, b, x, y, w: min(a, b),
    "arith.maxui": lambda a, b, x, y, w: max(x, y),
    "arith.minui": lambda a, b, x, y, w: min(x, y),
    "arith.shli": lambda a, b, x, y, w: x << y if y < w else None,
    "arith.shrsi": lambda a, b, x, y, w: a >> y if y < w else None,
    "arith.shrui": lambda a, b, x, y, w: x >> y if y < w else None,
    "arith.addui_extended": lambda a, b, x, y, w: (x + y, (x + y) >> w),
    "arith.mulsi_extended": lambda a, b, x, y, w: (a * b, a * b >> w),
    "arith.mului_extended": lambda a, b, x, y, w: (x * y, x * y >> w),
    "math.ipowi": lambda a, b, x, y, w: (
        pow(a, b, 1 << w) if b >= 0 else None if a == 0 else a ** (b % 2) * (abs(a) == 1)
    ),
    "math.absi": lambda a, b, x, y, w: abs(a),
    "math.ctlz": lambda a, b, x, y, w: w - x.bit_length(),
    "math.cttz": lambda a, b, x, y, w: (x & -x).bit_length() - 1 if x else w,
    "math.ctpop": lambda a, b, x, y, w: x.bit_count(),
}
UNARY = ("math.absi", "math.ctlz", "math.cttz", "math.ctpop")


def edge_integers(width):
    half = 1 << (width - 1)
    return sorted(
        n for n in {-half, 1 - half, -7, -2, -1, 0, 1, 2, 3, 7, half - 1} if -half <= n < half
    )


def integers(value, width):
    return np.array(value, bool if width == 1 else f"int{width}")


@pytest.mark.parametrize("width", [1, 8, 32, 64])
@pytest.mark.parametrize("name", INTEGER_OPS)
def test_integer_ops_wrap(name, width):
    modulus = 1 << width
    for a, b in itertools.product(edge_integers(width), repeat=2):
        expected = INTEGER_OPS[name](a, b, a % modulus, b % modulus, width)
        if expected is not None:
            operands = [integers(n, width) for n in ([a] if name in UNARY else [a, b])]
            results = apply(name, *operands)
            pairs = zip(results, expected, strict=True) if "ext" in name else [(results, expected)]
            assert all((int(got) - wanted) % modulus == 0 for got, wanted in pairs), (a, b)
            assert (results[0] if "ext" in name else results).dtype == operands[0].dtype


@pytest.mark.parametrize("width", [1, 8, 64])
def test_integer_comparisons(width):
    for a, b in itertools.product(edge_integers(width), repeat=2):
        x, y = a % (1 << width), b % (1 << width)
        expected = [a == b, a != b, a < b, a <= b, a > b, a >= b, x < y, x <= y, x > y, x >= y]
        operands = integers(a, width), integers(b, width)
        assert [apply("arith.cmpi", *operands, predicate=n) for n in range(10)] == expected


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_float_comparisons(dtype):
    for a, b in itertools.product([-INF, -0.0, 0.0, 1.0, NAN], repeat=2):
        unordered = math.isnan(a) or math.isnan(b)
        ordered = [a == b, a > b, a >= b, a < b, a <= b, a < b or a > b]
        expected = [
            False,
            *ordered,
            not unordered,
            *(x or unordered for x in ordered),
            unordered,
            True,
        ]
        operands = np.array(a, dtype), np.array(b, dtype)
        assert [apply("arith.cmpf", *operands, predicate=n) for n in range(16)] == expected


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, bfloat16])
@pytest.mark.parametrize(
    ("name", "operands", "expected"),
    [
        ("arith.maximumf", [[0.0, -0.0, NAN, 1], [-0.0, 0.0, 1, NAN]], [0.0, 0.0, NAN, NAN]),
        ("arith.minimumf", [[0.0, -0.0, NAN, 1], [-0.0, 0.0, 1, 2]], [-0.0, -0.0, NAN, 1]),
        ("arith.maxnumf", [[NAN, 1, NAN], [1, NAN, NAN]], [1, 1, NAN]),
        ("arith.minnumf", [[NAN, 1, 3], [1, NAN, 2]], [1, 1, 2]),
        ("arith.remf", [[-7, 7, 1], [2, -2, 0]], [-1, 1, NAN]),
        ("arith.divf", [[1, -1, 0], [0, 0, 0]], [INF, -INF, NAN]),
        ("arith.negf", [[0.0, -INF]], [-0.0, INF]),
        ("math.round", [[0.5, 2.5, -2.5, -0.25, INF]], [1, 3, -3, -0.0, INF]),
        ("math.roundeven", [[0.5, 2.5, -3.5]], [0, 2, -4]),
        ("math.rsqrt", [[4, 0, -1]], [0.5, INF, NAN]),
        ("math.erf", [[0, -INF, NAN, 0.5]], [0, -1, NAN, math.erf(0.5)]),
        ("math.powf", [[-2, -2, NAN], [3, 0.5, 0]], [-8, NAN, 1]),
        ("math.fma", [[2, INF, 0.0], [3, 0, -1], [1, 1, -0.0]], [7, NAN, -0.0]),
        ("math.isnormal", [[1, 0, INF, NAN]], [True, False, False, False]),
    ],
)
def test_special_floats(name, operands, expected, dtype):
    result = apply(name, *(np.array(operand, dtype) for operand in operands))
    assert result.dtype in (dtype, bool)
    assert_identical(result, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fma_rounds_once(dtype):
    epsilon = float(np.finfo(dtype).eps)
    a = np.array(1 + epsilon, dtype)
    assert apply("math.fma", a, a, np.array(-1 - 2 * epsilon, dtype)) == epsilon**2


def test_fpowi_keeps_the_sign_of_a_huge_odd_power():
    assert_identical(apply("math.fpowi", f32(-1, -2), np.array([2**60 + 1, -2])), [-1, 0.25])


def test_casts():
    true, byte = np.array(True), np.array(-2, np.int8)
    assert apply("arith.extsi", true, dtype=np.int32) == -1
    assert apply("arith.extui", true, dtype=np.int32) == 1
    assert apply("arith.sitofp", true, dtype=np.float32) == -1
    assert apply("arith.uitofp", byte, dtype=np.float32) == 254
    assert apply("arith.index_castui", byte, dtype=np.int64) == 254
    assert apply("arith.trunci", np.array([2, 3]), dtype=bool).tolist() == [False, True]
    assert apply("arith.fptosi", f32(-2.9, 2.9), dtype=np.int8).tolist() == [-2, 2]
    assert apply("arith.fptoui", f32(200.5), dtype=np.int8) == 200 - 256
    assert apply("arith.bitcast", f32(1), dtype=np.int32) == 0x3F800000


def test_f64_narrows_to_bf16_in_one_rounding():
    just_above_a_tie = np.array(1 + 2**-8 + 2**-40)
    assert apply("arith.truncf", just_above_a_tie, dtype=bfloat16) == 1 + 2**-7


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("toward_zero", [2048, -2048, 65504, 0.0, 3]),
        ("upward", [2050, -2048, INF, 2**-24, 3]),
        ("downward", [2048, -2050, 65504, 0.0, 3]),
        ("to_nearest_away", [2050, -2048, INF, 0.0, 3]),
    ],
)
def test_rounding_modes(mode, expected):
    values = f32(2049, -2048.5, 1e6, 1e-10, 3)
    with np.errstate(all="ignore"):
        assert_identical(round_directed(values, np.dtype(np.float16), mode), expected)
