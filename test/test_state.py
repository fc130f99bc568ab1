"""State: arguments that a model keeps, and updates in place."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import apply_passes, assert_close, evaluate

import layline
from layline.cli import main
from layline.dialects import memory
from layline.reading import to_text
from layline.solvers.layout import STRATEGIES

CACHE = """
func.func @main(%q: tensor<?x16xf32>, %keys: tensor<16x256xf32>, %k: tensor<16x?xf32>, %at: index)
    -> (tensor<16x256xf32>, tensor<?x16xf32>) {
  %c1 = arith.constant 1 : index
  %n = tensor.dim %k, %c1 : tensor<16x?xf32>
  %new = tensor.insert_slice %k into %keys[0, %at] [16, %n] [1, 1]
    : tensor<16x?xf32> into tensor<16x256xf32>
  %values = arith.constant dense<VALUES> : tensor<256x16xf32>
  %o = nn.attention %q, %new, %values maps [
      affine_map<(i, j, d, e) -> (i, d)>, affine_map<(i, j, d, e) -> (d, j)>,
      affine_map<(i, j, d, e) -> (j, e)>, affine_map<(i, j, d, e) -> (i, e)>] {
  ^bb0(%score: f32):
    nn.yield %score : f32
  } : tensor<?x16xf32>, tensor<16x256xf32>, tensor<256x16xf32> -> tensor<?x16xf32>
  return %new, %o : tensor<16x256xf32>, tensor<?x16xf32>
}
""".replace("VALUES", str((np.arange(4096.0) % 7).reshape(256, 16).tolist()))

COUNTER = """
func.func @main(%x: tensor<4xf32>, %total: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %next = arith.addf %x, %total : tensor<4xf32>
  return %total, %next : tensor<4xf32>, tensor<4xf32>
}
"""

STORED = """
func.func @main(%table: tensor<4x4xf32> {layout.stored}) -> tensor<4x4xf32> {
  %pinned = layout.pin %table as #layout.tiled<(d1, d0)> : tensor<4x4xf32>
  %twice = arith.addf %pinned, %pinned : tensor<4x4xf32>
  return %twice : tensor<4x4xf32>
}
"""

ONES = np.ones(4, np.float32)


def follow_cache(model):
    rng, keys, at = np.random.default_rng(0), np.zeros((16, 256), np.float32), 0
    for count in (5, 1, 20):
        q, k = rng.standard_normal((2, count, 16), np.float32)
        keys, expected = evaluate(CACHE, [q, keys, k.T, at])
        assert_close(model(q, k.T, at), expected)
        at += count
    assert np.array_equal(model.state[1], keys)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_cache_follows_the_plain_function(strategy):
    follow_cache(layline.compile(CACHE, state=1, layout=strategy))


def test_a_cache_takes_its_readers_layout_and_is_never_copied():
    model = layline.compile(CACHE, state="arg1", shapes={0: (1, 16), 2: (16, 1)})
    assert not model.state.layout(1).is_row_major
    launches = [op for op in model.module.walk() if isinstance(op, memory.LaunchOp)]
    assert len(launches) == 2
    follow_cache(model)
    assert model.statistics()["peak_bytes"] == 0


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize("stages", range(5))
def test_state_survives_printing(target, stages):
    marked = CACHE.replace(
        "%keys: tensor<16x256xf32>", "%keys: tensor<16x256xf32> {layout.state = 0}"
    )
    passes = ["layline-simplify", "layline-assign-layouts", "layline-bufferize", "layline-to-cpu"]
    follow_cache(layline.compile(to_text(apply_passes(marked, passes[:stages])), target=target))


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_a_stored_argument_is_given_in_logical_order(target):
    lowered = to_text(apply_passes(STORED, "layline-to-cpu"))
    assert "{layout.stored = tensor<4x4xf32, #layout.tiled<(d1, d0)>>}" in lowered
    table = np.arange(16, dtype=np.float32).reshape(4, 4)
    assert_close(layline.compile(lowered, target=target)(table), 2 * table)


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_reading_assigning_and_resetting(target):
    model = layline.compile(COUNTER, state=[1], target=target)
    assert [model(ONES)[0] for _ in range(3)] == [0, 1, 2]
    model.state["arg1"][:] = 9
    assert model.state[1][0] == 3
    model.state[1] = 5 * ONES
    assert model(ONES)[0] == 5
    model.state.reset()
    assert model(ONES)[0] == 0
    with pytest.raises(layline.LaylineError, match="has shape 3"):
        model.state[1] = ONES[:3]
    with pytest.raises(layline.LaylineError, match="keeps arg1"):
        model.state[0]
    with pytest.raises(layline.LaylineError, match="takes 1 argument"):
        model(ONES, ONES)


def test_keys_count_arguments_before_binding():
    model = layline.compile(COUNTER, state=[1], weights={0: ONES})
    model()
    assert list(model.state) == [1]
    assert model.state[1][0] == 1


def test_concurrent_calls_take_turns():
    model = layline.compile(COUNTER.replace("4xf32", "200000xf32"), state=1)
    ones = np.ones(200000, np.float32)
    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda _: set(model(ones)[::1000]), range(40)))
    assert sorted(seen, key=min) == [{n} for n in range(40)]


def test_a_write_out_of_range_is_refused():
    model = layline.compile(CACHE, state=1)
    rows = np.ones((2, 16), np.float32)
    with pytest.raises(layline.LaylineError):
        model(rows, rows.T, 255)
    assert not model.state[1].any()


def random_function(rng):
    """Three square arguments, and results that may be any of them or derive from them."""
    square, values, lines = "tensor<4x4xf32>", ["%a", "%b", "%c"], []
    for number in range(rng.randint(0, 5)):
        x, y, new = rng.choice(values), rng.choice(values), f"%v{number}"
        choices = [
            f"{new} = arith.subf {x}, {y} : {square}",
            f"{new} = linalg.transpose ins({x} : {square}) outs(%e : {square}) "
            "permutation = [1, 0]",
            f"{new} = layout.pin {x} as #layout.tiled<(d1, d0)> : {square}",
            f"""%r{number} = tensor.extract_slice {x}[0, 0] [1, 4] [1, 1]
              : {square} to tensor<4xf32>
            {new} = tensor.insert_slice %r{number} into {y}[%i, 0] [1, 4] [1, 1]
              : tensor<4xf32> into {square}""",
            f"""%s{number} = tensor.extract {x}[%i, %i] : {square}
            {new} = tensor.insert %s{number} into {y}[%i, %i] : {square}""",
        ]
        lines.append(rng.choice(choices))
        values.append(new)
    types, body = ", ".join([square] * 3), "\n".join(lines)
    return f"""func.func @main(%a: {square}, %b: {square}, %c: {square}, %i: index) -> ({types}) {{
      %e = tensor.empty() : {square}
      {body}
      return {", ".join(rng.choices(values[-4:], k=3))} : {types}
    }}"""


@pytest.mark.parametrize("seed", range(40))
def test_any_flow_between_state_arguments(seed):
    text = random_function(random.Random(seed))
    marked = text.replace(", %c:", " {layout.state = 2}, %c:").replace(
        ", %i:", " {layout.state = 0}, %i:"
    )
    lowered = apply_passes(marked, "layline-to-cpu")
    model = layline.compile(lowered, target="reference" if seed % 4 else "cpu")
    a, b, c = np.random.default_rng(seed).random((3, 4, 4), np.float32)
    model.state[1], model.state[2] = b, c
    for row in (1, 2):
        c, expected, b = evaluate(text, [a, b, c, row])
        assert_close([model(a, row), model.state[1], model.state[2]], [expected, b, c])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CACHE, {"state": 0}, "static shape"),
        (CACHE, {"state": 3}, "no result of index"),
        (CACHE, {"state": {1: 1}}, "must keep its type"),
        (CACHE, {"state": "1=out7"}, "must name a result of its own"),
        (CACHE, {"state": "1=first"}, "names no result"),
        (CACHE, {"state": 9}, "names no argument"),
        (COUNTER, {"state": {0: 1, 1: 1}}, "must name a result of its own"),
        (COUNTER, {"state": 1, "weights": {1: ONES}}, "both a weight and state"),
    ],
    ids=range(8),
)
def test_mistakes(text, options, message):
    with pytest.raises(layline.LaylineError, match=message):
        layline.compile(text, **options)


def test_the_command_reports_state_as_results(tmp_path, capsys):
    (tmp_path / "counter.mlir").write_text(COUNTER)
    np.savez(tmp_path / "in.npz", arg0=ONES, arg1=2 * ONES)
    files = [f"--inputs={tmp_path / 'in.npz'}", f"--output={tmp_path / 'out.npz'}"]
    assert (
        main(["run", str(tmp_path / "counter.mlir"), "--state=1", "--check", "--json", *files]) == 0
    )
    assert json.loads(capsys.readouterr().out)["check"]["passed"]
    with np.load(tmp_path / "out.npz") as results:
        assert (results["out0"][0], results["out1"][0]) == (2, 3)
