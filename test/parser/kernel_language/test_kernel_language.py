"""What kernels mean, against NumPy, and what is said of their mistakes."""

import numpy as np
import pytest
from support import assert_close

import layline
from layline import LaylineError

SIGNATURE = "len: i64[B], X: f32[b: B, len[b], 4], W: f32[4, 3], P: f32[9, 4], D: f32[B, 9], s: f32"
RNG = np.random.default_rng(1)
XS = [RNG.standard_normal((n, 4), np.float32) for n in (3, 1, 7)]
W, P, D = (RNG.standard_normal(shape, np.float32) for shape in ((4, 3), (9, 4), (3, 9)))
ALL = np.concatenate(XS)
ROWS = "f32[b: B, len[b], 4]"


def kernel(result, body, schedule=""):
    return f"kernel k({SIGNATURE}) -> Y: {result} {{\n{body}\n}} schedule {{\n{schedule} }}"


def each(function):
    return [function(b, x) for b, x in enumerate(XS)]


MEANINGS = [
    (ROWS, "Y[b, i, d] = X[b, i, d] + P[i, d] * s", each(lambda b, x: x + P[: len(x)] * 2)),
    (ROWS, "Y[b, i, d] = X[b, len[b] - 1 - i, d] + b", each(lambda b, x: x[::-1] + b)),
    (ROWS, "Y[b, i, d] = sum(j <= i) X[b, j, d]", each(lambda b, x: x.cumsum(0))),
    (
        ROWS,
        "Y[b, i, d] = X[b, i, (d + 1) % 4] * D[b, i]",
        each(lambda b, x: np.roll(x, -1, 1) * D[b, : len(x), None]),
    ),
    (
        ROWS,
        "M[d] = max(b, i) X[b, i, d]; Y[b, i, d] = X[b, i, d] - M[d]",
        each(lambda b, x: x - ALL.max(0)),
    ),
    (
        ROWS,
        "Y[b, i, d] = rms_norm(d)(X[b, i, d], 0.5)",
        each(lambda b, x: x / np.sqrt((x * x).mean(1, keepdims=True) + 0.5)),
    ),
    (
        ROWS,
        "Y[b, i, d] = where(i > 0 and d != 2, -abs(X[b, i, d]), 1 / 2)",
        each(
            lambda b, x: np.where(
                (np.arange(len(x)) > 0)[:, None] & (np.arange(4) != 2), -abs(x), 0.5
            )
        ),
    ),
    (
        "f32[b: B, 3, len[b]]",
        "Y[b, e, i] = 2 * sum(d) tanh(X[b, i, d]) * W[d, e] - 1",
        each(lambda b, x: 2 * (np.tanh(x) @ W).T - 1),
    ),
    ("f32[b: B, (len[b] + 1) // 2]", "Y[b, i] = X[b, 2 * i, 0]", each(lambda b, x: x[::2, 0])),
    ("f32[b: B, b + 1]", "Y[b, i] = D[b, i]", each(lambda b, x: D[b, : b + 1])),
    ("f32[B]", "Y[b] = sum(i < len[b]) D[b, i]", np.array(each(lambda b, x: D[b, : len(x)].sum()))),
    ("f32[4, B]", "Y[d, b] = X[b, 0, d]", np.stack(each(lambda b, x: x[0]), 1)),
    (
        "f32[B, B]",
        "M[b] = min(i, d) X[b, i, d]\nY[b, c] = M[b] - M[c]",
        np.subtract.outer(*[each(lambda b, x: x.min())] * 2),
    ),
    ("f32", "Y = mean(b, i, d) X[b, i, d]", ALL.mean()),
    (
        "i32[B]",
        "Y[b] = sum(i) (X[b, i, 1] > 0)",
        np.array(each(lambda b, x: (x[:, 1] > 0).sum()), np.int32),
    ),
    ("f32[4]", "Y[d] = prod(e < 2) W[d, e] / B", W[:, :2].prod(1) / 9),
]


@pytest.mark.parametrize(("result", "body", "expected"), MEANINGS, ids=[m[1] for m in MEANINGS])
def test_meaning(result, body, expected):
    for target in ("reference", "cpu"):
        actual = layline.compile(kernel(result, body), target=target)(XS, W, P, D, 2.0)
        parts = expected if isinstance(expected, list) else [expected]
        wanted = [x.astype(np.float32) if x.dtype.kind == "f" else x for x in parts]
        assert_close(actual, wanted)


COPY = "Y[b, i, d] = X[b, i, d]"
MISTAKES = [
    (
        kernel(ROWS, "Y[b, i, d] = X[b, i, d] +"),
        "3:1: error: expected an expression, but found '}'",
    ),
    (kernel(ROWS, "Y[b, i, d] = X[b, i, d] @ 2"), "2:25: error: unexpected character '@'"),
    ("kernel k() -> Y: f32 {\nY = 1", "2:6: error: expected .* but the file ends"),
    ("const N = 1\n", "the file has no kernel"),
    (kernel(ROWS, "Y[b, i, d] = X[b, i]"), "2:14: .* takes 3 subscripts, not 2"),
    (kernel(ROWS, "Y[b, i, d] = XX[b, i, d]"), "2:14: .*not defined here; did you mean 'X'"),
    (kernel(ROWS, "Y[b, i, d] = X[b, i, e]"), "2:22: error: 'e' is not defined"),
    (
        kernel(ROWS, "Y[b, i, d] = X[b, d, i]"),
        r"2:22: .*'i' runs over len\[b\] in 'Y', but over 4|2:19",
    ),
    (kernel(ROWS, "Y[b, i, d] = W[0, d]"), "2:19: .*'d' runs over 4 in 'Y', but over 3 in 'W'"),
    (kernel(ROWS, "Y[b, i, d] = sum(k) 1"), "2:18: error: nothing says what 'k' runs over"),
    (kernel(ROWS, "Y[b, i, d] = sum(d) X[b, i, d]"), "2:18: error: the name 'd' is taken"),
    (kernel(ROWS, "Y[b, i, d] = X[0, i, d]"), "2:16: error: 'X' is ragged"),
    (kernel(ROWS, "Y[b, i, d] = sum(c) X[c, i, d]"), r"over len\[b\] in 'Y', but over len\[c\]"),
    (kernel(ROWS, "T[i, b] = X[b, i, 0]"), "2:16: .*'b' must come before it"),
    (kernel(ROWS, "T[d, b, i] = X[b, i, d]"), "2:1: .*'b' must be its first index"),
    (kernel(ROWS, "Y[b, i, d] = softmax(b)(X[b, i, d])"), "cannot run across ragged slices"),
    (kernel(ROWS, "Y[b, i, d] = softmax(k)(X[b, i, d])"), "2:22: error: softmax keeps its indices"),
    (kernel(ROWS, "Y[b, i, d] = P[s, d]"), "2:16: error: a subscript must be an integer"),
    (kernel(ROWS, "Y[b, i, d] = exp(1, 2)"), "2:14: error: exp takes 1 argument, not 2"),
    (kernel(ROWS, "Y[b, i, d] = expo(1)"), "unknown function 'expo'"),
    (kernel(ROWS, f"{COPY}\n{COPY}"), "3:1: error: 'Y' is already defined"),
    (kernel(ROWS, ""), "the result 'Y' is never assigned"),
    (kernel("i32", "Y = s"), r"'Y' holds integers; convert with i32\(...\)"),
    (kernel("float", "Y = s"), "unknown type 'float'"),
    (kernel("f32[N]", "Y[i] = s"), "nothing gives the size 'N'"),
    (kernel("f32[B, len[b]]", ""), "a length must be indexed by the first dimension"),
    (kernel("f32[b: 3, len[b]]", ""), "'Y' has 3 slices"),
    (kernel("f32[b: B, s[b]]", ""), "'s' must be a parameter that lists integers"),
    (kernel("f32", "Y = " + "-" * 5000 + "s"), "nest 100 deep at most"),
    (kernel("f32", "Y = " + "9" * 5000), "up to 18 digits"),
    (kernel(ROWS, COPY, "pad q to 16"), "4:5: error: the kernel has no index 'q'"),
    (kernel(ROWS, COPY, "split d by 2"), "4:7: error: 'd' is not ragged"),
    (kernel(ROWS, COPY, "pad i to 0"), "4:10: error: expected a number from 1 to 4096"),
    (kernel(ROWS, COPY, "pad i to 16; store i padded to 8"), "4:20: .*would run beyond storage"),
    (kernel(ROWS, COPY, "pad i to 16; pad i to 8"), "contradicts an earlier line"),
    (kernel(ROWS, COPY, "parallel i by work"), "4:10: error: threads share ragged slices"),
    (kernel(ROWS, COPY, "parallel b by size"), "expected 'work' or 'index'"),
    (kernel(ROWS, COPY, "unroll i"), "4:1: error: expected .*'pad'.* but found 'unroll'"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=[m[1] for m in MISTAKES])
def test_mistake(text, message):
    with pytest.raises(LaylineError, match=message):
        layline.parse(text)


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("value", "message"), [("X[b, i + 1, d]", "2:14: .*out of"), ("P[i, d]", "2:.*does not fit")]
)
def test_reading_too_far_is_an_error(value, message, target):
    model = layline.compile(kernel(ROWS, f"Y[b, i, d] = {value}"), target=target)
    with pytest.raises(LaylineError, match=message):
        model([ALL[:10], *XS[1:]], W, P, D, 2.0)


def test_a_file_saved_on_windows(tmp_path):
    text = "# Two kernels\n" + kernel("f32", "Y = s * 3") + "\nkernel other() -> Y: f32 { Y = 1 }"
    (path := tmp_path / "K.LAY").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert layline.compile(path, entry="k", target="reference")(XS, W, P, D, 2.0) == 6
