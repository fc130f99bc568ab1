"""Structured ops against a loop over every point."""

import itertools
import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import assert_close, evaluate

import layline
from layline.transforms.evaluator import indexing


def tensor(shape, element):
    return f"tensor<{''.join(f'{n}x' for n in shape)}{element}>"


def generic(loops, maps, ranks, body, element="f32"):
    """A function of one generic on dynamic tensors. Capital letters in `loops` are reductions."""
    types = [tensor("?" * rank, element) for rank in ranks]
    names = [f"%t{n}" for n in range(len(types))]
    affine = ", ".join(f"affine_map<({', '.join(loops)}) -> ({m})>" for m in maps)
    kinds = ", ".join('"reduction"' if loop.isupper() else '"parallel"' for loop in loops)
    scalars = [*"ab"[: len(types) - 1], "acc"]
    return f"""
    func.func @main({", ".join(map("{}: {}".format, names, types, strict=True))}) -> {types[-1]} {{
      %r = linalg.generic {{indexing_maps = [{affine}], iterator_types = [{kinds}]}}
          ins({", ".join(names[:-1])} : {", ".join(types[:-1])}) outs({names[-1]} : {types[-1]}) {{
      ^bb0({", ".join(f"%{name}: {element}" for name in scalars)}):
        {body.replace("T", element)}
        linalg.yield %y : {element}
      }} -> {types[-1]}
      return %r : {types[-1]}
    }}"""


PRODUCT = "%p = arith.mulf %a, %b : T\n"
BODIES = {
    "contraction": (PRODUCT + "%y = arith.addf %acc, %p : T", lambda a, b, c: c + a * b),
    "maximum": (PRODUCT + "%y = arith.maximumf %p, %acc : T", lambda a, b, c: max(c, a * b)),
    "ordered": (PRODUCT + "%y = arith.subf %p, %acc : T", lambda a, b, c: a * b - c),
    "last": ("%y = arith.addf %a, %b : T", lambda a, b, c: a + b),
    "one factor": ("%y = arith.addf %a, %acc : T", lambda a, b, c: a + c),
}
NESTS = {
    "matmul": ({"i": 3, "j": 4, "K": 5}, ["i, K", "K, j", "i, j"]),
    "batched": ({"K": 3, "b": 2, "i": 3, "j": 1}, ["i, b, K", "j, K, b", "j, b, i"]),
    "window": ({"i": 4, "f": 2, "K": 3}, ["2 * i + 3 * K + 1", "f, K", "f, i"]),
    "reversed": ({"i": 4, "K": 3}, ["5 - i - K, 2", "K", "i"]),
    "divided": ({"i": 7, "K": 4}, ["i floordiv 2, (i + K) mod 3", "K", "i"]),
    "one-sided": ({"i": 3, "K": 4, "L": 2}, ["i, K, L", "K", "i"]),
    "to a scalar": ({"I": 3, "J": 4}, ["I, J", "J, I", ""]),
    "diagonal": ({"i": 4}, ["i, i", "", "i"]),
    "part of the output": ({"i": 3, "j": 2}, ["i, j", "j", "2 * i + 1, j + 2"]),
    "divided output": ({"i": 6, "K": 2}, ["i, K", "K", "i floordiv 3, i mod 3"]),
    "overlapping output": ({"K": 3, "i": 4}, ["i", "K", "i + K"]),
    "no loops": ({}, ["", "", ""]),
}


@pytest.mark.parametrize("tile", [4, 1 << 20])
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("nest", NESTS)
def test_a_generic_matches_its_loops(nest, body, tile, monkeypatch):
    monkeypatch.setattr(indexing, "TILE_ELEMENTS", tile)
    (extents, maps), (text, step) = NESTS[nest], BODIES[body]
    python = [f"({m},)".replace("floordiv", "//").replace("mod", "%") if m else "()" for m in maps]
    points = [
        [eval(code, dict(zip(extents, point, strict=True))) for code in python]
        for point in itertools.product(*map(range, extents.values()))
    ]
    rng = np.random.default_rng(0)
    shapes = [np.max(indices, axis=0).astype(int) + 1 for indices in zip(*points, strict=True)]
    a, b, init = (np.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes)
    expected = init.copy()
    for i, j, k in points:
        expected[k] = step(a[i], b[j], expected[k])
    before = init.copy()
    assert_close(evaluate(generic(extents, maps, map(len, shapes), text), [a, b, init]), expected)
    assert np.array_equal(init, before)


MATMUL = ("ijK", NESTS["matmul"][1], [2, 2, 2], BODIES["contraction"][0])


@pytest.mark.parametrize(("m", "k"), [(0, 3), (2, 0)])
def test_empty_loops_leave_the_init(m, k):
    init = np.full((m, 4), 7.0)
    assert_close(evaluate(generic(*MATMUL), [np.ones((m, k)), np.ones((k, 4)), init]), init)


def test_narrow_sums_accumulate_in_f32():
    arrays = [np.ones((1, 1024)), np.ones((1024, 1)), np.zeros((1, 1))]
    (total,) = evaluate(generic(*MATMUL, "bf16"), arrays)
    assert (total.dtype, total.item()) == (bfloat16, 1024)


@pytest.mark.parametrize(
    ("combiner", "element", "values", "expected"),
    [
        ("addi", "i8", [100, 100, 100], 44),
        ("addi", "i1", [1, 1, 1, 1], 0),
        ("maxui", "i8", [3, -1, 5], -1),
        ("minsi", "i1", [0, 1], 1),
        ("maxnumf", "f32", [np.nan, 2, 1], 2),
    ],
)
def test_reductions_keep_the_combiner_s_meaning(combiner, element, values, expected):
    text = generic("K", ["K", ""], [1, 0], f"%y = arith.{combiner} %a, %acc : T", element)
    assert evaluate(text, [values, 0])[0] == expected


def test_a_reduction_never_holds_its_whole_iteration_space():
    body = "%d = arith.subf %a, %b : T\n%y = arith.maxnumf %d, %acc : T"
    module = layline.parse(generic(*MATMUL[:3], body))
    ones = np.ones((300, 300), np.float32)
    tracemalloc.start()
    evaluate(module, [ones, ones, ones])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300**3  # A quarter of the space, in f32.


def test_sizes_that_disagree_are_located():
    with pytest.raises(layline.LaylineError, match=r":3:7: .*operand 1 has size 4, but .* size 3"):
        evaluate(generic(*MATMUL), [np.ones((2, 3)), np.ones((4, 5)), np.ones((2, 5))])


@pytest.mark.parametrize("index", ["i + K", "i - K", "(i + K) mod 9"])
def test_a_window_beyond_its_operand_is_refused(index):
    text = generic("iK", [index, "K", "i"], [1, 1, 1], BODIES["contraction"][0])
    with pytest.raises(layline.LaylineError, match="out of range for dimension 0 of operand 0"):
        evaluate(text, [np.ones(5), np.ones(3), np.ones(4)])


def test_division_by_zero_is_located_in_the_body():
    text = generic("i", ["i"] * 3, [1] * 3, "%y = arith.remsi %a, %b : T", "i32")
    with pytest.raises(layline.LaylineError, match=r":6:9: error: integer division by zero"):
        evaluate(text, [[1, 2], [1, 0], [0, 0]])


def test_a_tensor_made_inside_a_body_is_refused():
    body = "%t = tensor.splat %a : tensor<f32>\n%y = tensor.extract %t[] : tensor<f32>"
    with pytest.raises(layline.LaylineError, match="not supported in the body"):
        evaluate(generic("i", ["i", "i"], [1, 1], body), [[1, 2], [0, 0]])
