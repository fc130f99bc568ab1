"""Every named linalg op, against NumPy and, if it is installed, mlir-opt."""

import math
import re
import shutil
import subprocess

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import assert_close, evaluate

import layline
from layline.dialects.element_types import element_type_of
from layline.dialects.upstream import named
from layline.dialects.upstream.scalars import ARITY
from layline.printing import Style, to_text

RNG = np.random.default_rng(0)
SIZES = dict(zip("bmnkxyzcfgdhw", [2, 3, 4, 5, 2, 3, 2, 3, 2, 2, 2, 3, 2], strict=True))
WINDOW, STRIDE, DILATION = (
    dict(zip("dhw", n, strict=True)) for n in ([2, 3, 2], [1, 2, 3], [3, 1, 2])
)
NOT_IN_LLVM_21 = {"matmul_unsigned"}


def random(shape, dtype):
    values = RNG.uniform(0.5, 2, shape) if dtype == np.float32 else RNG.integers(-100, 100, shape)
    return np.asarray(values).astype(dtype)


def module_for(op, arrays):
    types = [
        f"tensor<{''.join(f'{n}x' for n in x.shape)}{element_type_of(x.dtype)}>"
        if isinstance(x, np.ndarray)
        else str(element_type_of(x.dtype))
        for x in arrays
    ]
    names = [f"%a{n}" for n in range(len(arrays))]
    arguments = ", ".join(f"{name}: {type}" for name, type in zip(names, types, strict=True))
    return f"""func.func @main({arguments}) -> {types[-1]} {{
      %r = linalg.{op} ins({", ".join(names[:-1])} : {", ".join(types[:-1])})
        outs({names[-1]} : {types[-1]}) -> {types[-1]}
      return %r : {types[-1]}
    }}"""


def product_case(name):
    """The op's text, its operands and its result, from sliding windows and einsum."""
    op = named.BY_NAME[f"linalg.{name}"]
    first, second, output = re.split(",|->", op.FORMULA)
    sliding = [letter for letter in "dhw" if letter in output]
    stepped = bool(sliding) and name not in ("conv_1d", "conv_2d", "conv_3d")
    stride, dilation = (STRIDE, DILATION) if stepped else [dict.fromkeys("dhw", 1)] * 2
    reach = {a: (WINDOW[a] - 1) * dilation[a] + 1 for a in sliding}
    spans = {a: (SIZES[a] - 1) * stride[a] + reach[a] for a in sliding}
    quantized = op.input_count({}) == 4
    narrow, wide = (np.int8, np.int32) if quantized or "unsigned" in name else [np.float32] * 2
    x = random([spans.get(a, SIZES[a]) for a in first], narrow)
    w = random([WINDOW.get(a, SIZES[a]) for a in second], narrow)
    init = random([SIZES[a] for a in output], wide)
    zero_points = [np.int32(3), np.int32(-5)] if quantized else []
    left, right = ((v.view(np.uint8) if "unsigned" in name else v).astype(wide) for v in (x, w))
    if quantized:
        left, right = left - zero_points[0], right - zero_points[1]
    for a in sliding:
        axis = first.index(a)
        left = sliding_window_view(left, reach[a], axis)[..., :: dilation[a]]
        left = left.take(range(0, left.shape[axis], stride[a]), axis)
    if name.startswith("pooling"):
        combine = {"sum": np.add, "max": np.maximum, "min": np.minimum}[name.split("_")[2]]
        view = np.uint32 if "unsigned" in name else wide
        windows = combine.reduce(left, tuple(range(len(first), left.ndim)))
        expected = combine(init.view(view), windows.view(view)).view(wide)
    else:
        window = "".join(sliding).upper()
        second = re.sub("[dhw]", lambda match: match[0].upper(), second)
        expected = init + np.einsum(f"{first}{window},{second}->{output}", left, right)
    if stepped:
        steps = [
            f"{key} = dense<{[table[a] for a in sliding]}> : tensor<{len(sliding)}xi64>"
            for key, table in (("strides", stride), ("dilations", dilation))
        ]
        name += f" {{{', '.join(steps)}}}"
    return name, [x, w, *zero_points, init], expected


def elementwise_case(text, function):
    reference = {
        **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
        **{"max_signed": np.maximum, "min_signed": np.minimum, "powf": np.power},
        **{"negf": np.negative, "rsqrt": lambda x: x**-0.5, "select": np.where},
        "erf": np.vectorize(math.erf, [np.float32]),
        "div_unsigned": lambda a, b: (a.view(np.uint8) // b.view(np.uint8)).view(np.int8),
    }.get(function) or getattr(np, function)
    dtype = np.int8 if "unsigned" in function else np.float32
    arrays = [random((2, 3), dtype) for _ in range(ARITY[function] + 1)]
    arrays[1][arrays[1] == 0] = 1
    if function == "select":
        arrays[0] = arrays[0] > 1
    return text, arrays, reference(*arrays[:-1])


def mapped_case(text, formula, narrow=np.float32, wide=np.float32):
    operands = re.split(",|->", formula)
    loops = [a for a in "bmnk" if a in formula]
    maps = ", ".join(f"affine_map<({','.join(loops)}) -> ({','.join(x)})>" for x in operands)
    dtypes = [narrow, narrow, wide]
    x, w, init = (random([SIZES[a] for a in o], t) for o, t in zip(operands, dtypes, strict=True))
    left, right = ((v.view(np.uint8) if "unsigned" in text else v).astype(wide) for v in (x, w))
    name, _, attributes = text.partition(" ")
    expected = init + np.einsum(formula, left, right)
    return f"{name} indexing_maps = [{maps}] {attributes}", [x, w, init], expected


UNSIGNED = "{cast = #linalg.type_fn<cast_unsigned>}"
PRODUCTS = [op.name[7:] for op in named.OPS if getattr(op, "FORMULA", "")]
CASES = {
    **{name: product_case(name) for name in PRODUCTS},
    **{name: elementwise_case(name, function) for name, function in named.ELEMENTWISE.items()},
    **{
        f"elementwise_{f}": elementwise_case(f"elementwise kind=#linalg.elementwise_kind<{f}>", f)
        for f in ("exp", "max_signed", "select")
    },
    "transposed_matmul": mapped_case("matmul", "km,nk->mn"),
    "broadcast_batch_matmul": mapped_case("batch_matmul", "mk,bnk->bmn"),
    "transposed_batch_reduce": mapped_case("batch_reduce_matmul", "bkm,bkn->mn"),
    "widening_matmul": mapped_case("matmul", "mk,kn->mn", np.int8, np.int32),
    "unsigned_matmul": mapped_case(f"matmul {UNSIGNED}", "mk,kn->mn", np.int8, np.float32),
    "contract": mapped_case("contract", "kbm,nk->mbn", np.float16, np.float32),
}


@pytest.mark.parametrize("case", CASES)
def test_meaning_survives_both_forms(case):
    op, arrays, expected = CASES[case]
    custom = to_text(layline.parse(module_for(op, arrays)))
    generic = to_text(layline.parse(custom), Style(generic=True))
    assert to_text(layline.parse(generic)) == custom
    assert_close(evaluate(custom, arrays), expected)


@pytest.mark.skipif(not shutil.which("mlir-opt"), reason="needs MLIR 21's mlir-opt")
@pytest.mark.parametrize("flag", ["--linalg-generalize-named-ops", "--mlir-print-op-generic"])
def test_mlir_agrees(flag):
    cases = [case for name, case in CASES.items() if name not in NOT_IN_LLVM_21]
    text = "// -----\n".join(to_text(layline.parse(module_for(op, xs))) for op, xs, _ in cases)
    command = ["mlir-opt", "--split-input-file", flag]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert not done.stderr
    for (op, arrays, expected), theirs in zip(cases, done.stdout.split("// -----"), strict=True):
        np.testing.assert_allclose(evaluate(theirs, arrays)[0], expected, rtol=1e-5, err_msg=op)
