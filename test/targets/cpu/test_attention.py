"""Attention on the CPU, in both of its forms, under masks."""

from functools import cache

import numpy as np
import pytest
from support import assert_close, evaluate

import layline

LOWEST = float(np.finfo(np.float32).min)
SELECT = "%t = arith.select %m, %scaled, %fill : f32"
ADD = "%bias = arith.select %m, %zero, %fill : f32  %t = arith.addf %scaled, %bias : f32"


def attention(masking=SELECT, fill="0xFF800000", head="24", zero_masked="", order="d0, d2, d1"):
    """Two heads of keys, each with three of queries, and a mask for each of two sequences."""
    q, kv, mask = f"tensor<2x?x2x3x{head}xf32>", f"tensor<2x?x2x{head}xf32>", "tensor<2x?x?xi1>"
    results = ("b, i, h, g, d", "b, j, h, d", "b, j, h, e", "b, i, j", "b, i, h, g, e")
    maps = ", ".join(f"affine_map<(b, i, h, g, e, j, d) -> ({each})>" for each in results)
    return f"""func.func @main(%q: {q}, %k: {kv}, %v: {kv}, %mask: {mask}) -> {q} {{
      %pinned = layout.pin %mask as #layout.tiled<({order})> : {mask}
      %o = nn.attention %q, %k, %v extras(%pinned : {mask}) maps [{maps}] {zero_masked} {{
      ^bb0(%s: f32, %m: i1):
        %scale = arith.constant 0.25 : f32
        %zero = arith.constant 0.0 : f32
        %fill = arith.constant {fill} : f32
        %scaled = arith.mulf %s, %scale : f32
        {masking}
        nn.yield %t : f32
      }} : {q}, {kv}, {kv} -> {q}
      return %o : {q}
    }}"""


@cache
def compiled(text, machine="host", head=24):
    shapes = {0: (2, 40, 2, 3, head), 1: (2, 300, 2, head), 2: (2, 300, 2, head), 3: (2, 40, 300)}
    model = layline.compile(text, machine=machine, shapes=shapes, threads=2)
    assert any(op.name == "cpu.attention" for op in model.module.ops)
    return model


def operands(queries, keys, head=24):
    rng = np.random.default_rng(queries + keys)
    q = rng.standard_normal((2, queries, 2, 3, head), np.float32)
    return q, *rng.standard_normal((2, 2, keys, 2, head), np.float32)


def masks(queries, keys):
    i, j = np.arange(queries)[:, None], np.arange(keys)
    padded = j < np.array([keys // 3, keys])[:, None, None]
    holes = np.random.default_rng(0).random((2, queries, keys)) < 0.05
    for mask in (j <= i, j <= i + keys // 2, abs(j - 2 * i) < 9, padded, ~padded & (j <= i), holes):
        yield np.broadcast_to(mask, (2, queries, keys))


@pytest.mark.parametrize(
    ("text", "machine"),
    [
        (attention(), "host"),
        (attention(zero_masked="zero_masked"), "sse2"),
        (attention(fill="-1.0e4", order="d0, d1, d2"), "host"),
        (attention(order="d0, d2 floordiv 16, d1, d2 mod 16"), "host"),
        (attention(ADD, repr(LOWEST)), "host"),
        (attention(ADD, "-1.0e4", head="?"), "host"),
    ],
    ids=["infinite", "zero_masked", "small", "blocked", "lowest", "added"],
)
@pytest.mark.parametrize(("queries", "keys"), [(1, 150), (2, 7), (17, 0), (16, 16), (53, 141)])
def test_masks_match_the_reference(text, machine, queries, keys):
    for mask in masks(queries, keys):
        inputs = [*operands(queries, keys), mask]
        assert_close(compiled(text, machine)(*inputs), evaluate(text, inputs), 1e-3)


@pytest.mark.parametrize(
    "text",
    [attention(), attention(ADD, repr(LOWEST)), attention(fill="-1.0e4", order="d0, d1, d2")],
    ids=["select", "add", "small"],
)
@pytest.mark.parametrize("queries", [1, 20])
def test_masked_ends_are_not_read(text, queries):
    q, k, v = operands(queries, 400)
    mask = np.broadcast_to((np.arange(400) >= 30) & (np.arange(400) < 171), (2, queries, 400))
    expected = evaluate(text, [q, k, v, mask])
    k[:, ~mask[0, 0]] = v[:, ~mask[0, 0]] = np.nan
    assert_close(compiled(text)(q, k, v, mask), expected)


@pytest.mark.parametrize("queries", [1, 20])
def test_a_masked_key_counts_when_the_others_score_even_less(queries):
    text = attention(fill="-1.0e4", order="d0, d1, d2")
    q, k, v = operands(queries, 40)
    inputs = [abs(q) * 100, -abs(k) * 100, v, np.broadcast_to(np.arange(40) < 5, (2, queries, 40))]
    assert_close(compiled(text)(*inputs), evaluate(text, inputs))


def test_a_dynamic_head_size_has_a_limit():
    model = compiled(attention(ADD, "-1.0e4", head="?"), "host")
    with pytest.raises(layline.LaylineError, match="at most 1024"):
        model(*operands(2, 2, head=1025), np.ones((2, 2, 2), bool))
