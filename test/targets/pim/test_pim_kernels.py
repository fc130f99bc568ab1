"""Results and costs of whole kernels, through `layline.compile`."""

import random

import numpy as np
import pytest
from pim_support import DTYPES, MACHINES, attention, einsum, machine_file, normal, run_checked
from support import MODEL_CASES, assert_close, assert_same_results, evaluate, load_case

import layline
from layline.comparison import TOLERANCES
from layline.dialects.pim import LaunchOp
from layline.printing import to_text
from layline.targets.pim import costs
from layline.targets.pim.drafts import all_plans, is_valid
from layline.targets.pim.kinds.attacc import AttAcc
from layline.targets.pim.tuner import Choice

PRODUCTS = [
    ("nk,k->n", {"n": 1001, "k": 333}),
    ("k,kn->n", {"n": 77, "k": 2100}),
    ("mk,nk->mn", {"m": 3, "n": 515, "k": 130}),
    ("bhk,bkhn->nbh", {"b": 3, "h": 7, "n": 35, "k": 70}),
    ("nij,ij->n", {"n": 90, "i": 5, "j": 41}),
    ("inj,ji->n", {"n": 90, "i": 5, "j": 41}),
    ("nk->n", {"n": 4, "k": 4097}),
    ("k->", {"k": 5000}),
    ("mbk,bk->mb", {"m": 1, "b": 64, "k": 3}),
]

CHAIN = """
#id = affine_map<(i, j) -> (i, j)>
func.func @main(%a: !t, %b: !t) -> !t {
  %y = linalg.generic {indexing_maps = [#id, #id, #id], iterator_types = ["parallel", "parallel"]}
      ins(%a, %b : !t, !t) outs(%a : !t) {
  ^bb0(%x: !e, %z: !e, %unused: !e):
    %zero = arith.constant 0.0 : !e
    %half = arith.constant 0.5 : !e
    %0 = arith.maximumf %x, %zero : !e
    %1 = arith.mulf %z, %0 : !e
    %2 = arith.subf %1, %x : !e
    %3 = arith.addf %half, %2 : !e
    %4 = arith.maximumf %3, %zero : !e
    linalg.yield %4 : !e
  } -> !t
  return %y : !t
}"""

PACKED = """
kernel decode(len: i64[B], Q: f16[B, 4, 32], K: f16[b: B, len[b], 4, 32],
              V: f16[b: B, len[b], 4, 32]) -> O: f16[B, 4, 32] {
  S[b, h, j] = sum(d) Q[b, h, d] * K[b, j, h, d] * 0.125
  P[b, h, j] = softmax(j)(S[b, h, j])
  O[b, h, d] = sum(j) P[b, h, j] * V[b, j, h, d]
}"""


def chain(shape, element):
    return f"!e = {element}\n!t = tensor<{shape}x{element}>{CHAIN}"


def product_inputs(formula, sizes, element="f16"):
    *operands, result = ([sizes[n] for n in own] for own in formula.replace("->", ",").split(","))
    return normal(*operands, dtype=DTYPES[element]) + normal(result, dtype=np.float32, seed=1)


def attention_inputs(heads, tokens, depth, columns, batch=1):
    rows = (batch, heads)
    return normal((*rows, depth), (*rows, tokens, depth), (*rows, tokens, columns))


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("formula", "sizes"), PRODUCTS, ids=[formula for formula, _ in PRODUCTS])
def test_products(machine, formula, sizes):
    inputs = product_inputs(formula, sizes)
    run_checked(einsum(formula, **sizes), inputs, machine=machine, layout="rule")


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("form", ["product", "attention"])
def test_any_plan_gives_the_same_result(machine, form, monkeypatch, tmp_path):
    """Small registers and rows bring every loop of the schedule into play."""
    small = {"channels": 6, "row_bytes": 128, "vector_registers": 4, "longest_sum": 8}
    path, rng = machine_file(tmp_path, machine, accumulators=2, **small), random.Random(0)
    formula, sizes = "bmk,bkn->bmn", {"b": 3, "m": 2, "n": 75, "k": 170}
    source, inputs = einsum(formula, **sizes), product_inputs(formula, sizes)
    if form == "attention":
        source, inputs = attention(3, 150, 40, 24), attention_inputs(3, 150, 40, 24)
    spaces = {}

    def any_plan(task):
        plans = spaces.setdefault(task.kernel, list(all_plans(task)) if not spaces else [])
        while not is_valid(task, plan := rng.choice(plans)):
            pass
        return Choice(0, plan)

    monkeypatch.setattr(costs, "tune", any_plan)
    for _ in range(8):
        run_checked(source, inputs, machine=path, layout="rule")


def test_attacc_commands_between_barriers_are_independent(monkeypatch):
    """The controller may reorder them, so any order must give the same result."""
    lower = AttAcc.lower

    def backwards(self, steps):
        pending = []
        for instruction in lower(self, steps):
            pending.insert(0, instruction)
            if instruction.name == "attacc.barrier":
                yield from (*pending[1:], instruction)
                pending = []
        yield from pending

    monkeypatch.setattr(AttAcc, "lower", backwards)
    run_checked(attention(40, 300, 64, 64), attention_inputs(40, 300, 64, 64), resident=[1, 2])


@pytest.mark.parametrize("machine", MACHINES)
def test_masked_keys_are_skipped(machine):
    source, inputs = attention(4, 1500, 32, 32, batch=3), attention_inputs(4, 1500, 32, 32, 3)
    bias = np.full((3, 1500), -np.inf, np.float32)
    bias[0, 700:900], bias[1, :3] = 0, [1, -np.inf, -2]
    options = {"machine": machine, "resident": [1, 2], "layout": "rule"}
    model = run_checked(source, [*inputs, bias], **options)  # The last row is NaN in both.
    masked = model.statistics()["device_cycles"]
    model(*inputs, np.zeros_like(bias))
    assert masked < model.statistics()["device_cycles"]


@pytest.mark.parametrize("machine", MACHINES)
def test_packed_sequences(machine):
    lengths = np.array([700, 1, 0, 1500, 33])
    inputs = [lengths, *normal((5, 4, 32), (2234, 4, 32), (2234, 4, 32))]
    run_checked(PACKED, inputs, machine=machine, resident=[2, 3], layout="rule")


def test_the_host_pays_for_each_slice(tmp_path):
    """On a slow host, attention within each sequence costs the square of its length."""
    source = """kernel own(len: i64[B], X: f32[b: B, len[b], 8]) -> S: f32[b: B, len[b], len[b]] {
      S[b, i, j] = sum(d) X[b, i, d] * X[b, j, d]
    }"""
    machine = machine_file(tmp_path, "attacc", host_tflops=0.001)
    model, cycles = layline.compile(source, target="pim", machine=machine, timing_only=True), []
    for lengths in ([50, 50], [100, 0]):
        model(np.array(lengths), *normal((100, 8), dtype=np.float32))
        cycles.append(model.statistics()["cycles"])
    assert cycles[1] == pytest.approx(2 * cycles[0], rel=0.05)


@pytest.mark.parametrize(("shape", "element"), [("3x4099", "f16"), ("?x?", "f32")])
def test_elementwise(shape, element):
    inputs = normal((3, 4099), (3, 4099), dtype=DTYPES[element])
    run_checked(chain(shape, element), inputs, machine="hbm-pim", layout="rule")
    run_checked(chain(shape, element), inputs, launches=0, machine="attacc", layout="rule")


@pytest.mark.parametrize("scale", [1e6, 1e-9])
def test_f32_beyond_the_range_of_f16(scale):
    formula, sizes = PRODUCTS[0]
    matrix, vector, init = product_inputs(formula, sizes, "f32")
    inputs = [matrix * np.float32(scale), vector * np.float32(scale), init * 0]
    run_checked(einsum(formula, "f32", **sizes), inputs, resident=0)
    model = layline.compile(
        chain("1001x333", "f32"), target="pim", machine="hbm-pim", layout="rule"
    )
    with pytest.raises(layline.LaylineError, match="outside the range of the cores' float16"):
        model(inputs[0], inputs[0])


def test_only_data_in_the_banks_is_worth_computing_there():
    formula, sizes = "nk,k->n", {"n": 1024, "k": 512}
    source, inputs = einsum(formula, **sizes), product_inputs(formula, sizes)
    host = run_checked(source, inputs, launches=0).statistics()
    resident = run_checked(source, inputs, resident=0).statistics()
    moved = run_checked(source, inputs, layout="rule").statistics()
    assert resident["cycles"] * 5 < host["cycles"] < moved["cycles"]
    assert resident["energy_nj"] < host["energy_nj"] < moved["energy_nj"]
    assert resident["transfer_cycles"] == 0 < moved["transfer_cycles"]
    assert moved["predicted_cycles"] == pytest.approx(moved["cycles"], rel=0.03)
    weighted = layline.compile(source, target="pim", weights={0: inputs[0]}, timing_only=True)
    assert weighted(*inputs[1:]) is None
    assert weighted.statistics() == resident


@pytest.mark.parametrize("resident", [[1, 2], []])
def test_dynamic_sizes_are_scheduled_at_each_call(resident):
    source, cycles = attention(4, "?", 32, 32), []
    for tokens in (1, 277, 3000):
        inputs = attention_inputs(4, tokens, 32, 32)
        statistics = run_checked(source, inputs, resident=resident, layout="rule").statistics()
        cycles.append(statistics["cycles"])
        assert bool(statistics["transfer_cycles"]) != bool(resident)
    assert cycles == sorted(set(cycles))


def test_an_empty_batch_stays_on_the_host():
    source = einsum("mk,nk->mn", m="?", n=600, k=300)
    for count in (0, 2):
        inputs = product_inputs("mk,nk->mn", {"m": count, "n": 600, "k": 300})
        run_checked(source, inputs, min(count, 1), resident=1, shapes={0: (1, 300), 2: (1, 600)})


@pytest.mark.parametrize("machine", MACHINES)
def test_printed_commands_run_again(machine):
    source, inputs = attention(5, 301, 72, 40), attention_inputs(5, 301, 72, 40)
    model = run_checked(source, inputs, machine=machine, resident=[1, 2], layout="rule")
    text = to_text(model.module)
    again = layline.compile(text, target="pim")
    np.testing.assert_array_equal(again(*inputs), model(*inputs))
    assert again.statistics() == model.statistics()
    assert to_text(again.module) == text
    assert_same_results(source, f'layline-to-pim{{machine="{machine}" strategy=rule}}', inputs)


def test_results_come_from_the_commands():
    formula, sizes = PRODUCTS[0]
    inputs = product_inputs(formula, sizes)
    model = run_checked(einsum(formula, **sizes), inputs, resident=0)
    expected = model(*inputs)
    (launch,) = (op for op in model.module.walk() if isinstance(op, LaunchOp))
    write = next(op for op in launch.groups.walk() if op.name == "attacc.wr_gb")
    write.detach()
    assert np.abs(layline.compile(model.module, target="pim")(*inputs) - expected).max() > 1


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", ["mlp", "llama_block"])
def test_models(machine, name):
    path, data = next(case for case in MODEL_CASES if case[1].stem == name)
    inputs, expected = load_case(data)
    model = layline.compile(path, target="pim", machine=machine, layout="rule")
    assert_close(model(*inputs), expected, TOLERANCES[model.working_dtypes()[0].name])


def test_data_that_exceeds_the_banks(tmp_path):
    options = {"target": "pim", "machine": machine_file(tmp_path, "attacc", channels=1, rows=4)}
    with pytest.raises(layline.LaylineError, match="at least 524,288 bytes, but the banks hold"):
        layline.compile(einsum("nk,k->n", n=512, k=512), resident=0, **options)
    model = layline.compile(attention(4, "?", 32, 32), resident=[1, 2], **options)
    with pytest.raises(layline.LaylineError, match="the data exceeds the banks"):
        model(*attention_inputs(4, 2000, 32, 32))


@pytest.mark.parametrize(("element", "decades"), [("f16", 3), ("f32", 9)])
def test_columns_of_very_different_sizes(element, decades):
    formula, sizes = "bk,bkn->bn", {"b": 2, "n": 300, "k": 200}
    vector, matrix, init = product_inputs(formula, sizes, element)
    scales = np.logspace(-decades, decades, 400).reshape(200, 2).T.astype(DTYPES[element])
    matrix[:, 0] = 0
    inputs = [vector / scales, matrix * scales[..., None], init]
    run_checked(einsum(formula, element, **sizes), inputs, resident=1)


def test_an_intermediate_value_that_underflows_is_an_error():
    source = """kernel scaled(A: f32[N], B: f32[N]) -> C: f32[N] {
      C[i] = A[i] * B[i] * 10000.0
    }"""
    model = layline.compile(source, target="pim", machine="hbm-pim", layout="rule")
    small = np.full(999, 1e-4, np.float32)
    with pytest.raises(layline.LaylineError, match="outside the range of the cores' float16"):
        model(small, small)


@pytest.mark.parametrize("typical", [1, 500])
def test_each_call_chooses_between_host_and_memory(typical, tmp_path, caplog):
    sizes, trace = {"n": 600, "k": 300}, tmp_path / "call.trace"
    source, shapes = einsum("mk,nk->mn", m="?", **sizes), {0: (typical, 300), 2: (typical, 600)}
    model = layline.compile(source, target="pim", resident=1, shapes=shapes, trace=trace)
    for count, launches in ((1, 1), (200, 0)):
        inputs = product_inputs("mk,nk->mn", {"m": count, **sizes})
        assert_close(model(*inputs), evaluate(source, inputs), TOLERANCES["float16"])
        assert model.statistics()["pim_ops"] == launches
        assert ("call.trace holds no commands" in caplog.text) == (not launches)
    static = layline.compile(einsum("mk,nk->mn", m=200, **sizes), target="pim", timing_only=True)
    static(*inputs)
    assert model.statistics()["cycles"] == static.statistics()["cycles"]


def appending(source, cache):
    """Attention whose keys and values are caches, to which each call adds a token."""
    token = cache.replace("x2048x", "x1x")
    head, _, rest = source.partition(") -> ")
    result, _, body = rest.partition(" {\n")
    insert = f"[0, 0, %at, 0] [1, 4, 1, 64] [1, 1, 1, 1] : {token} into {cache}"
    body = body.replace("%q, %k, %v", "%q, %keys, %values")
    body = body.replace(f"%o : {result}", f"%o, %keys, %values : {result}, {cache}, {cache}")
    return f"""{head}, %new: {token}, %at: index) -> ({result}, {cache}, {cache}) {{
      %keys = tensor.insert_slice %new into %k{insert}
      %values = tensor.insert_slice %new into %v{insert}
      {body}"""


@pytest.mark.parametrize("machine", MACHINES)
def test_a_cache_stays_in_the_banks(machine):
    source = appending(attention(4, 2048, 64, 64), "tensor<1x4x2048x64xf16>")
    options = {"target": "pim", "machine": machine}
    model = layline.compile(source, state=[1, 2], **options)
    query, *caches = attention_inputs(4, 2048, 64, 64)
    model.state[1], model.state[2] = caches
    for at in (7, 2047):
        (token,) = normal((1, 4, 1, 64), seed=at)
        expected, *caches = evaluate(source, [query, *caches, token, at])
        assert_close(model(query, token, at), expected, TOLERANCES[model.working_dtypes()[0].name])
    np.testing.assert_array_equal(model.state[1], caches[0])
    moved = layline.compile(source, timing_only=True, layout="rule", **options)
    moved(query, *caches, token, at)
    assert 0 < model.statistics()["transfer_cycles"] < moved.statistics()["transfer_cycles"] / 2
    assert model.statistics()["pim_ops"] == 1


def test_a_halo_is_never_in_the_banks():
    source = einsum("nk->n", n=300, k=4000)
    small, large = "tensor<300x7xf16>", "tensor<300x4000xf16>"
    padding = f"""{{
      %fill = arith.constant 1.0 : f16
      %arg0 = tensor.pad %x low[0, 0] high[0, 3993] {{
      ^bb0(%i: index, %j: index):
        tensor.yield %fill : f16
      }} : {small} to {large}
    """
    source = source.replace(f"%arg0: {large}", f"%x: {small}").replace("{", padding, 1)
    inputs = [*normal((300, 7)), np.zeros(300, np.float32)]
    run_checked(source, inputs, resident=0, layout="rule")


def test_a_cast_never_changes_the_layout():
    source = """func.func @main(%x: tensor<?x300xf32>) -> tensor<200x300xf32> {
      %cast = tensor.cast %x : tensor<?x300xf32> to tensor<200x300xf32>
      %pinned = layout.pin %cast as #layout.tiled<(d1, d0)> : tensor<200x300xf32>
      return %pinned : tensor<200x300xf32>
    }"""
    printed, x = to_text(layline.compile(source, target="pim").module), normal((200, 300))[0]
    x = x.astype(np.float32)
    np.testing.assert_array_equal(layline.compile(printed, target="pim")(x), x)
