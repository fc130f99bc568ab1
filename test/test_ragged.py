"""The example kernels against NumPy, and ragged values in Python."""

import math
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from support import assert_close

import layline
from layline import LaylineError, Ragged
from layline.cli import main
from layline.reading import to_text

EXAMPLES = Path(__file__).parent.parent / "examples"
LENGTHS = [[5, 0, 70, 1, 17], [3, 3], [0, 0], []]
RNG = np.random.default_rng(0)

CENTRE = """
kernel centre(len: i32[B], X: f32[b: B, len[b], D]) -> (Y: f32[b: B, len[b], D], M: f32[B, D]) {
  M[b, d] = mean(i) X[b, i, d]
  Y[b, i, d] = X[b, i, d] - M[b, d]
}
"""


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


@cache
def compiled(source, **options):
    return layline.compile(EXAMPLES / source if source.endswith(".lay") else source, **options)


def assert_slices(actual, expected):
    assert_close(list(actual), [np.asarray(each, np.float32) for each in expected])


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(-1, keepdims=True)


def attention(q, k, v, causal=False):
    scores = np.einsum("ihd,jhd->hij", q, k) / math.sqrt(q.shape[-1])
    keep = np.tri(len(q), dtype=bool) | (not causal)
    return np.einsum("hij,jhd->ihd", softmax(np.where(keep, scores, -np.inf)), v)


@pytest.mark.parametrize(
    "sizes", [[(7, 33, 5), (0, 4, 4), (3, 0, 2), (2, 5, 0), (40, 130, 1100), (1, 64, 9)], []]
)
def test_batched_gemm(sizes):
    xs, ys = [normal(m, k) for m, _, k in sizes], [normal(k, n) for _, n, k in sizes]
    results = compiled("batched_gemm.lay", threads=2)(xs, ys)
    assert_slices(results, [x @ y for x, y in zip(xs, ys, strict=True)])


@pytest.mark.parametrize("shape", [(1, 1), (7, 70), (0, 3), (1100, 20)])
def test_triangular_matmul_never_uses_the_other_triangle(shape):
    lower, x = np.tril(normal(shape[0], shape[0])), normal(*shape)
    expected = lower @ x
    lower[np.triu_indices(shape[0], 1)] = np.nan
    x[-1:] = np.inf
    model = compiled("triangular_matmul.lay", threads=2)
    assert "cpu.gemm" in to_text(model.module)
    assert_close(model(lower, x)[:-1], expected[:-1])


@pytest.mark.parametrize(
    ("bound", "keep"),
    [
        ("k < i - 2", lambda x: np.tril(x, -3)),
        ("k >= i", np.triu),
        ("k > i - 9", lambda x: np.triu(x, -8)),
    ],
)
def test_other_triangles(bound, keep):
    text = f"""kernel t(L: f32[2, 29, 1050], X: f32[1050, 16]) -> Y: f32[2, 29, 16] {{
      Y[h, i, j] = relu(sum({bound}) L[h, i, k] * X[k, j]) }}"""
    model, matrix, x = layline.compile(text), normal(2, 29, 1050), normal(1050, 16)
    assert "cpu.gemm" in to_text(model.module)
    assert_close(model(matrix, x), np.maximum(keep(matrix) @ x, 0))


@pytest.mark.parametrize("lengths", LENGTHS)
def test_softmax(lengths):
    scores = [normal(8, n, n) for n in lengths]
    assert_slices(compiled("ragged_softmax.lay")(scores), map(softmax, scores))


def test_a_fully_masked_row_gives_zeros():
    scores = np.full((8, 3, 3), -np.inf, np.float32)
    assert not compiled("ragged_softmax.lay")([scores])[0].any()


@pytest.mark.parametrize("lengths", LENGTHS)
def test_causal_attention(lengths):
    operands = [[normal(n, 8, 64) for n in lengths] for _ in range(3)]
    expected = [attention(*each, causal=True) for each in zip(*operands, strict=True)]
    assert_slices(compiled("causal_attention.lay", threads=2)(*operands), expected)


def test_encoder_layer():
    shapes = [(512, 8, 64), (8, 64)] * 3 + [(8, 64, 512), *[(512,)] * 3]
    shapes += [(512, 2048), (2048,), (2048, 512), *[(512,)] * 3]
    weights = [normal(*shape) / 20 for shape in shapes]

    def layer(x):
        def norm(y, gain, shift):
            return (y - y.mean(1, keepdims=True)) / np.sqrt(
                y.var(1, keepdims=True) + 1e-5
            ) * gain + shift

        q, k, v = (np.tensordot(x, weights[n], 1) + weights[n + 1] for n in (0, 2, 4))
        z = norm(np.tensordot(attention(q, k, v), weights[6]) + weights[7] + x, *weights[8:10])
        h = z @ weights[10] + weights[11]
        h *= (1 + np.frompyfunc(math.erf, 1, 1)(h / math.sqrt(2)).astype(np.float32)) / 2
        return norm(h @ weights[12] + weights[13] + z, *weights[14:])

    model = layline.compile(EXAMPLES / "encoder_layer.lay", weights=dict(enumerate(weights, 2)))
    peaks = []
    for lengths in ([40, 0, 3, 9], [13] * 4, [40] * 4):
        xs = [normal(n, 512) for n in lengths]
        assert_slices(model(xs), map(layer, xs))
        peaks.append(model.statistics()["peak_bytes"])
    assert peaks[0] == peaks[1] < peaks[2] / 2, "memory follows the tokens, not the longest"


def test_new_lengths_generate_no_code(monkeypatch):
    model = compiled(CENTRE)
    monkeypatch.delattr("layline.targets.cpu.llvm.compiler.Compiler.object_code")
    for lengths in LENGTHS[:3]:
        xs = [normal(n, 6) for n in lengths]
        centred, means = model(xs)
        assert_close(means, np.stack([x.sum(0) / max(1, len(x)) for x in xs]))
        assert_slices(centred, [x - mean for x, mean in zip(xs, means, strict=True)])


def test_addresses_beyond_32_bits():
    """Untouched pages of zeros take no memory."""
    text = """kernel ends(len: i64[B], X: i8[b: B, len[b], len[b]]) -> Y: i8[B] {
      Y[b] = X[b, len[b] - 1, len[b] - 1] }"""
    lengths = np.array([50_000, 45_000, 3])
    ends = np.cumsum(lengths**2)
    x = np.zeros(ends[-1], np.int8)
    x[ends - 1] = [7, 8, 9]
    assert ends[1] > 2**32
    assert layline.compile(text)(lengths, x).tolist() == [7, 8, 9]


def test_each_form_comes_back_as_it_went_in():
    model, x, lengths = compiled(CENTRE), normal(7, 3), np.array([2, 0, 5], np.int32)
    packed, _ = model(lengths, x)
    for arguments in ([Ragged(x, [0, 2, 2, 7])], [[2, 0, 5], Ragged.from_lengths(x, lengths)]):
        result, _ = model(*arguments)
        assert result.offsets.tolist() == [0, 2, 2, 7]
        assert_close(result.values, packed)
    assert_slices(model(None, [x[:2], [], x[2:].tolist()])[0], np.split(packed, [2, 2]))


def test_flat_values_carry_their_shapes_from_one_call_to_the_next():
    model, scores = compiled("ragged_softmax.lay"), [normal(8, 2, 2), normal(8, 3, 3)]
    once = model([2, 3], Ragged(np.concatenate([s.ravel() for s in scores]), [0, 32, 104]))
    assert_slices(model(once), [softmax(softmax(s)) for s in scores])


def test_jagged_tensors():
    torch = pytest.importorskip("torch")
    parts = [torch.randn(n, 4) for n in (3, 3, 0, 6)]
    jagged = torch.nested.nested_tensor(parts, layout=torch.jagged)
    centred, means = compiled(CENTRE)(jagged)
    assert isinstance(means, torch.Tensor)
    assert_slices(
        (jagged - centred).unbind(), [m.expand_as(p) for m, p in zip(means, parts, strict=True)]
    )
    padded = torch.randn(2, 5, 4)
    holes = torch.nested.narrow(
        padded, 1, torch.tensor([1, 0]), torch.tensor([2, 4]), layout=torch.jagged
    )
    assert_close(compiled(CENTRE)(holes)[1][0].numpy(), padded[0, 1:3].mean(0).numpy())


X = np.zeros((7, 3), np.float32)


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([Ragged(X, [1, 7])], "2:28: error: X has offsets that start at 1, not at 0"),
        ([Ragged(X, [0, 5, 2, 7])], r"decrease, from 5 to 2 at offsets\[2\]"),
        ([Ragged(X, np.array([0, 9, 7], np.uint8))], "decrease"),
        ([Ragged(X, [0, 9])], "X has 7 rows, but its offsets end at 9"),
        ([Ragged(X, [0.0, 7.0])], "a list of integers"),
        ([Ragged(X, [])], "a list of integers"),
        ([[3, 4], Ragged(X, [0, 4, 7])], "4 rows in slice 0, but its lengths call for 3 rows"),
        ([[7], Ragged(X, [0, 4, 7])], "X has 2 slices, but B is 1"),
        ([[X, X[:, :2]]], "slice 1 has shape 7x2"),
        ([[X, X.astype(np.float64)]], r"X\[1\] has dtype float64"),
        ([X], "2:15: error: len is not given"),
        ([], "takes 2 arguments, or 1 without its lengths"),
        ([[3, 5], X], "2:28: error: .*the size of X does not match the lengths"),
        ([[9, -2], X], "2:28: error: a length or offset is negative"),
    ],
)
def test_bad_arguments(arguments, message, target):
    with pytest.raises(LaylineError, match=message):
        compiled(CENTRE, target=target)(*arguments)


@pytest.mark.parametrize("lengths", [[2**32, 2**32], [2**62, 2**62, 2**62, 2**62]])
def test_lengths_cannot_wrap_around(lengths):
    with pytest.raises(LaylineError, match="too large"):
        compiled("ragged_softmax.lay")(np.array(lengths), np.zeros(0, np.float32))


@pytest.mark.parametrize("options", [[], ["--shape", "arg0=3", "--shape", "arg1=50x8x64"]])
def test_run_makes_up_lengths_that_fit(options, capsys):
    assert not main(["run", str(EXAMPLES / "causal_attention.lay"), "--check", *options])
    assert f"{'50' if options else ''}x8x64 float32, matches" in capsys.readouterr().out


def test_threads_share_an_upper_triangle():
    text = """kernel t(U: f32[N, N], X: f32[N, M]) -> Y: f32[N, M] {
      Y[i, j] = sum(k >= i) U[i, k] * X[k, j] }"""
    model = layline.compile(text, threads=3, shapes={0: (512, 512), 1: (512, 512)})
    for size, width in ((5, 3), (300, 200), (800, 70)):
        upper, x = normal(size, size), normal(size, width)
        assert_close(model(upper, x), np.triu(upper) @ x)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (3, "a row of integers"),
        ([[2, 2], [1]], "a row of integers"),
        ([[2, 2]], "a row of integers"),
        ([[1, 1], [2, 2]], "do not match its offsets"),
        ([[1, 4], [1, 1]], "has shape 1x4 in slice 0"),
    ],
)
def test_bad_shapes_of_slices(shapes, message):
    text = "kernel k(n: i64[B], X: f32[b: B, n[b], n[b]]) -> Y: f32[B] { Y[b] = sum(i,j) X[b,i,j] }"
    with pytest.raises(LaylineError, match=message):
        compiled(text, target="reference")(Ragged(normal(5), [0, 4, 5], shapes))


def test_several_slices_at_once():
    squares = Ragged(np.arange(6), [0, 1, 5, 6], np.array([[1, 1], [2, 2], [1, 1]]))
    assert [each.tolist() for each in squares[1:]] == [[[1, 2], [3, 4]], [[5]]]


def test_fractional_lengths_are_refused():
    with pytest.raises(layline.LaylineError, match="lengths must be integers"):
        layline.Ragged.from_lengths(np.zeros(3), [1.5, 1.5])
