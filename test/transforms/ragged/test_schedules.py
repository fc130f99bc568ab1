"""No schedule, and no prefix of the passes, changes a result."""

import random

import numpy as np
import pytest
from support import apply_passes, assert_close, evaluate

import layline
from layline.reading import to_text
from layline.transforms.ragged.pipeline import RaggedPipeline

SIGNATURE = """kernel k(
  p: i64[B], q: i32[B], X: f32[b: B, p[b], 5], Z: f32[b: B, q[b], 5], W: f32[5, 5]
) -> (Y: f32[b: B, p[b], 5], S: f32[b: B, 2, p[b], q[b]], M: f32[B, 5])"""
# Each line computes its name from the earlier ones, and has a few ways to do it.
LINES = [
    [
        "U[b, i, d] = sum(c) X[b, i, c] * W[c, d]",
        "U[b, i, d] = tanh(X[b, i, d]) + i / 9",
        "U[b, i, d] = layer_norm(i)(X[b, i, d], 0.1)",
    ],
    [
        "T[b, i, j] = sum(d) U[b, i, d] * Z[b, j, d]",
        "T[b, i, j < q[b]] = U[b, i, 0] - Z[b, q[b] - 1 - j, 1]",
    ],
    [
        "S[b, h, i, j] = T[b, i, j] * (h + 1)",
        "S[b, h, i, j] = softmax(j)(T[b, i, j] + h)",
        "S[b, h, i, j] = softmax(j < i)(T[b, i, j])",
    ],
    [
        "Y[b, i, d] = sum(j) T[b, i, j] * Z[b, j, d]",
        "Y[b, i, d] = sum(j <= i) S[b, 1, i, j] * Z[b, j, d] + U[b, i, d]",
        "Y[b, i, d] = relu(max(j) T[b, i, j]) * U[b, i, d]",
    ],
    ["M[b, d] = mean(i) Y[b, i, d]", "M[b, d] = sum(j) Z[b, j, d]"],
]


def random_schedule(rng):
    lines = [f"fuse {what} {rng.choice(['on', 'off'])}" for what in ("loops", "ops")]
    lines.append(f"parallel b by {rng.choice(['work', 'index'])}")
    for index in "ij":
        pad = rng.choice([1, 3, 16])
        options = [f"pad {index} to {pad}", f"store {index} padded to {pad * rng.randint(1, 3)}"]
        lines += rng.sample(
            [*options, f"split {index} by {rng.choice([2, 5, 32])}"], rng.randint(0, 3)
        )
    return "; ".join(lines)


def case(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    plain = f"{SIGNATURE} {{ {'; '.join(map(rng.choice, LINES))} }}"
    p, q = numbers.choice([0, 1, 4, 16, 19, 37], (2, 5))
    arrays = (numbers.standard_normal((n, 5), np.float32) for n in (p.sum(), q.sum(), 5))
    inputs = [p, q.astype(np.int32), *arrays]
    return f"{plain} schedule {{ {random_schedule(rng)} }}", inputs, evaluate(plain, inputs)


@pytest.mark.parametrize("seed", range(4))
def test_each_pass_keeps_results_and_is_idempotent(seed):
    text, inputs, expected = case(seed)
    module = layline.parse(text)
    for step in RaggedPipeline(machine="avx2").passes():
        module = layline.parse(to_text(apply_passes(module, step)))
        assert_close(evaluate(module, inputs), expected)
        again = apply_passes(module, step)
        assert [op.name for op in again.walk()] == [op.name for op in module.walk()], step.name


@pytest.mark.parametrize("seed", range(100, 103))
def test_native_code_from_any_stage(seed):
    text, inputs, expected = case(seed)
    done = RaggedPipeline().passes()[: seed * 3 % 10]
    printed = to_text(apply_passes(text, list(done)))
    assert_close(layline.compile(printed, threads=seed % 3 + 1)(*inputs), expected)
