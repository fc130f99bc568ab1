"""Single ops on the simulated core, against the reference."""

import itertools

import numpy as np
import pytest
from support import assert_close, evaluate, seeded_inputs

import layline
from layline.dialects.layout import Layout, LayoutAttr
from layline.reading import verify
from layline.targets.trainium.costs import TrainiumCosts
from layline.targets.trainium.estimate import DMA_PRICE, dma_charge, longest_lead
from layline.targets.trainium.machine import load_machine
from layline.targets.trainium.prefetch import loads_of
from layline.targets.trainium.program import HBM, SBUF, Axis, Buffer, Instruction, Pattern
from layline.targets.trainium.tiler import search


def check(text, inputs=None, weights=None, tolerance=None, **options):
    module, weights = layline.parse(text), weights or {}
    inputs = seeded_inputs(module) if inputs is None else inputs
    model = layline.compile(module, target="trainium", weights=weights, **options)
    results = model(*(x for n, x in enumerate(inputs) if n not in weights))
    verify(model.module)
    expected = evaluate(module, inputs)
    assert_close(results, expected, tolerance)
    return model


def opcodes(model):
    return {op.name.removeprefix("trainium.") for op in model.module.walk()}


def matmul(m, k, n, element="f32"):
    a, b, c = (f"tensor<{x}x{y}x{element}>" for x, y in ((m, k), (k, n), (m, n)))
    return f"""func.func @main(%a: {a}, %b: {b}, %c: {c}) -> {c} {{
      %r = linalg.matmul ins(%a, %b : {a}, {b}) outs(%c : {c}) -> {c}
      return %r : {c}
    }}"""


@pytest.mark.parametrize("kib", [192, 8])
@pytest.mark.parametrize("is_constant", [False, True])
def test_ragged_blocks_of_a_product(machine_file, kib, is_constant):
    text = matmul(700, 900, 1100)
    inputs = seeded_inputs(layline.parse(text))
    machine = machine_file(sbuf_kib_per_partition=kib)
    model = check(text, inputs, {1: inputs[1]} if is_constant else {}, machine=machine)
    assert sum(1 for _ in model.module.walk()) < 120, "tiles must stay in loops"


@pytest.mark.parametrize(
    ("machine", "size", "wanted"),
    [("trn1", 256, "transpose"), ("trn2", 1024, "dma_transpose"), ("trn1", 4, "dma_copy")],
)
def test_each_machine_transposes_in_its_cheapest_way(machine, size, wanted):
    used = opcodes(check(matmul(size, size, size, "bf16"), machine=machine))
    assert used & {"transpose", "dma_transpose", wanted} >= {wanted}
    assert wanted != "dma_copy" or "transpose" not in used


def test_integers_are_transposed_on_the_vector_engine():
    model = check("""func.func @main(%x: tensor<100x200xi32>) -> tensor<200x100xi32> {
      %e = tensor.empty() : tensor<200x100xi32>
      %t = linalg.transpose ins(%x : tensor<100x200xi32>) outs(%e : tensor<200x100xi32>)
          permutation = [1, 0]
      return %t : tensor<200x100xi32>
    }""")
    assert model.statistics()["transposes"] > 0 and model.statistics()["tensor_use"] == 0


@pytest.mark.parametrize(
    ("update", "instruction"), [("addf", "tensor_scan"), ("subf", "dma_indirect")]
)
def test_scans(update, instruction):
    model = check(f"""func.func @main(%x: tensor<130x9x3xf32>) -> tensor<130x9x3xf32> {{
      %y = nn.scan %x axis 1 {{
      ^bb0(%total: f32, %next: f32):
        %sum = arith.{update} %total, %next : f32
        nn.yield %sum : f32
      }} : tensor<130x9x3xf32> -> tensor<130x9x3xf32>
      return %y : tensor<130x9x3xf32>
    }}""")
    assert instruction in opcodes(model)


def attention(q, kv):
    results = ("h, i, d", "h, j, d", "h, j, e", "h, i, e")
    maps = ", ".join(f"affine_map<(h, i, e, j, d) -> ({each})>" for each in results)
    return f"""func.func @main(%q: {q}, %k: {kv}, %v: {kv}) -> {q} {{
      %o = nn.attention %q, %k, %v maps [{maps}] {{
      ^bb0(%s: f32):
        nn.yield %s : f32
      }} : {q}, {kv}, {kv} -> {q}
      return %o : {q}
    }}"""


@pytest.mark.parametrize(("kib", "heads"), [(192, 6), (4, 2)])
@pytest.mark.parametrize("element", ["f32", "bf16"])
def test_attention_whose_rows_may_not_fit(machine_file, kib, heads, element):
    text = attention(*(f"tensor<{heads}x{rows}x40x{element}>" for rows in (130, 700)))
    assert "matmul" in opcodes(check(text, machine=machine_file(sbuf_kib_per_partition=kib)))


def test_heads_are_interleaved_inside_their_loops(monkeypatch):
    text = attention(*["tensor<12x149x64xf32>"] * 2)
    joined = check(text).statistics()["cycles"]
    monkeypatch.setattr(search, "interleaved", itertools.chain.from_iterable)
    assert joined < 0.85 * check(text).statistics()["cycles"]


def test_operands_on_chip_have_their_heads_outermost():
    text = attention(*["tensor<128x12x64xf32>"] * 2)
    for each in "ij":
        text = text.replace(f"-> (h, {each},", f"-> ({each}, h,")
    (op,) = (op for op in layline.parse(text).walk() if op.name == "nn.attention")
    wishes = TrainiumCosts(load_machine(None)).offer(op, None).wishes()
    orders = {tuple(factor.dim for factor in layout.factors) for layout in wishes[op.operands[1]]}
    assert (2, 1, 0) in orders and (2, 0, 1) not in orders


UPDATE = """func.func @main(%x: tensor<8x6xf32>, %row: tensor<1x6xf32>, %at: tensor<2xindex>,
    %s: f32) -> (tensor<8x6xf32>, f32) {
  %one = arith.constant 1 : index
  %i = tensor.extract %at[%one] : tensor<2xindex>
  %y = tensor.insert_slice %row into %x[%i, 0] [1, 6] [1, 1] : tensor<1x6xf32> into tensor<8x6xf32>
  %old = tensor.extract %x[%i, %one] : tensor<8x6xf32>
  %sum = arith.addf %old, %s : f32
  return %y, %sum : tensor<8x6xf32>, f32
}"""


def test_scalars_and_an_update_at_a_computed_offset():
    x, row = np.arange(48, dtype=np.float32).reshape(8, 6), np.ones((1, 6), np.float32)
    model = check(UPDATE, [x, row, np.array([0, 5]), np.float32(0.5)])
    with pytest.raises(layline.LaylineError, match="must lie within dimension 0"):
        model(x, row, np.array([0, 8]), np.float32(0.5))


def test_points_that_overwrite_each_other_run_in_order():
    check("""func.func @main(%x: tensor<3x4xf32>, %y: tensor<6xf32>) -> tensor<6xf32> {
      %r = linalg.generic {
          indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i + j)>],
          iterator_types = ["reduction", "reduction"]}
          ins(%x : tensor<3x4xf32>) outs(%y : tensor<6xf32>) {
      ^bb0(%a: f32, %total: f32):
        %sum = arith.subf %a, %total : f32
        linalg.yield %sum : f32
      } -> tensor<6xf32>
      return %r : tensor<6xf32>
    }""")


def chain(length):
    steps = "\n".join(f"%v{n + 1} = math.sin %v{n} : f32" for n in range(length))
    return f"""func.func @main(%x: tensor<4x5xf32>) -> tensor<4x5xf32> {{
      %r = linalg.map ins(%x : tensor<4x5xf32>) outs(%x : tensor<4x5xf32>) (%v0: f32) {{
        {steps}
        linalg.yield %v{length} : f32
      }}
      return %r : tensor<4x5xf32>
    }}"""


def test_a_long_body():
    check(chain(500))


def test_an_op_too_large_to_tile_is_refused(machine_file):
    machine = machine_file(sbuf_kib_per_partition=1)
    with pytest.raises(layline.LaylineError, match=r":2:\d+: .*too large to tile"):
        layline.compile(chain(40), target="trainium", machine=machine)


@pytest.mark.parametrize(
    ("size", "message"), [(100_000, "bytes of HBM"), (30_000, "more than 5,000,000 instructions")]
)
def test_a_model_too_large_to_run_is_refused(size, message):
    with pytest.raises(layline.LaylineError, match=message):
        layline.compile(matmul(size, size, size), target="trainium", timing_only=True)


@pytest.mark.parametrize("shape", [(6, 4), (24,), (2, 3, 4)])
def test_a_pinned_constant_is_read_in_the_shape_of_its_view(shape):
    t, sizes = f"tensor<{'x'.join(map(str, shape))}xf32>", f"tensor<{len(shape)}xi64>"
    check(f"""func.func @main(%x: {t}) -> {t} {{
      %c = arith.constant dense<{np.arange(24.0).reshape(4, 6).tolist()}> : tensor<4x6xf32>
      %p = layout.pin %c as #layout.tiled<(d0, d1)> : tensor<4x6xf32>
      %s = arith.constant dense<{list(shape)}> : {sizes}
      %v = tensor.reshape %p(%s) : (tensor<4x6xf32>, {sizes}) -> {t}
      %q = layout.pin %v as {LayoutAttr(Layout.row_major(len(shape)))} : {t}
      %r = arith.addf %x, %q : {t}
      return %r : {t}
    }}""")


def layer_norm(shape, axes, pin=None):
    t = f"tensor<{shape}xf32>"
    pinned = f'as #layout.tiled<({pin}), space = "sbuf"> : {t}'
    norm = f"axes {axes} epsilon 1.0e-05 : {t} -> {t}"
    lines = [f"%y = nn.layer_norm %x {norm}"]
    if pin:
        lines = [f"%p = layout.pin %x {pinned}", f"%n = nn.layer_norm %p {norm}"]
        lines.append(f"%y = layout.pin %n {pinned}")
    return "\n".join([f"func.func @main(%x: {t}) -> {t} {{", *lines, f"return %y : {t}", "}"])


def test_short_loops_share_the_partitions():
    split, whole = (check(layer_norm(*each)) for each in (("8x7x9x96", [3]), ("504x96", [1])))
    assert split.statistics()["cycles"] <= 1.1 * whole.statistics()["cycles"]


@pytest.mark.parametrize(
    "case",
    [
        ("2x3x200x70", [1, 2, 3]),
        ("300", [0], "d0 mod 128 on partition, d0 floordiv 128"),
        ("5x300", [1], "d1 mod 128 on partition, d1 floordiv 128, d0"),
    ],
)
def test_a_norm_sums_across_the_partitions(case):
    assert "matmul" in opcodes(check(layer_norm(*case)))


@pytest.mark.parametrize("step", ["addf", "subf"])
def test_a_fold_of_gathered_rows_loads_them_whole(step):
    ids, table, sums = "tensor<128x8xindex>", "tensor<50x64xf32>", "tensor<128x64xf32>"
    text = f"""func.func @main(%ids: {ids}, %table: {table}, %start: {sums}) -> {sums} {{
      %r = linalg.generic {{
          indexing_maps = [affine_map<(i, j, k) -> (i, k)>, affine_map<(i, j, k) -> (i, j)>],
          iterator_types = ["parallel", "parallel", "reduction"]}}
          ins(%ids : {ids}) outs(%start : {sums}) {{
      ^bb0(%id: index, %total: f32):
        %j = linalg.index 1 : index
        %x = tensor.extract %table[%id, %j] : {table}
        %sum = arith.{step} %total, %x : f32
        linalg.yield %sum : f32
      }} -> {sums}
      return %r : {sums}
    }}"""
    rng = np.random.default_rng(0)
    floats = (rng.random((rows, 64), np.float32) for rows in (50, 128))
    figures = check(text, [rng.integers(50, size=(128, 8)), *floats]).statistics()
    assert figures["dma_bytes"] / (figures["dma_use"] * figures["cycles"]) > 30, "of 97 at best"


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_a_depthwise_convolution_takes_one_pass_for_each_tap(precision):
    x, w, y = (f"tensor<{shape}xf32>" for shape in ("1x130x24x24", "130x5x5", "1x130x20x20"))
    text = f"""func.func @main(%x: {x}, %w: {w}, %y: {y}) -> {y} {{
      %r = linalg.depthwise_conv_2d_nchw_chw ins(%x, %w : {x}, {w}) outs(%y : {y}) -> {y}
      return %r : {y}
    }}"""
    tolerance = 3e-2 if precision == "bf16" else None
    figures = check(text, tolerance=tolerance, precision=precision).statistics()
    one_pass = 2 * 25 * 400 * 2.5  # Chunks of channels, taps, pixels, and the slower clock.
    assert figures["vector_use"] * figures["cycles"] < 1.2 * one_pass


def test_a_quotient_that_is_exact_stays_exact():
    t = "tensor<200xf32>"
    text = f"""func.func @main(%x: {t}) -> {t} {{
      %c = arith.constant dense<41.0> : {t}
      %q = arith.divf %x, %c : {t}
      return %q : {t}
    }}"""
    whole = np.arange(200, dtype=np.float32)
    assert np.array_equal(layline.compile(text, target="trainium")(41 * whole), whole)


def test_weights_load_while_earlier_ops_compute():
    x, w, y = (f"tensor<{shape}xf32>" for shape in ("32x1024", "1024x2048", "32x2048"))
    slow = "\n".join(f"%v{n + 1} = arith.divf %v{n}, %v0 : {x}" for n in range(14))
    text = f"""func.func @main(%v0: {x}, %w: {w}, %y: {y}) -> {y} {{
      {slow}
      %p = layout.pin %v14 as #layout.tiled<(d0 on partition, d1), space = "sbuf"> : {x}
      %r = linalg.matmul ins(%p, %w : {x}, {w}) outs(%y : {y}) -> {y}
      return %r : {y}
    }}"""
    first, *others = seeded_inputs(layline.parse(text))
    figures = check(text, [abs(first) + 1, *others], {1: others[0]}).statistics()
    dma = figures["dma_use"] * figures["cycles"]
    assert figures["cycles"] < 0.8 * (figures["objective_cycles"] - DMA_PRICE * dma)
    assert figures["predicted_cycles"] == pytest.approx(figures["cycles"], rel=0.1)


def test_a_product_whose_loads_cannot_run_ahead_is_predicted_to_wait_for_them():
    weights = {1: np.ones((768, 768), np.float32)}
    x, w = "tensor<128x768xf32>", "tensor<768x768xf32>"
    kept = '#layout.tiled<(d1 mod 128 on partition, d1 floordiv 128, d0), space = "sbuf">'
    text = f"""func.func @main(%x: {x}, %w: {w}) -> {x} {{
      %square = arith.mulf %x, %x : {x}
      %stored = layout.pin %square as #layout.tiled<(d1, d0)> : {x}
      %p = layout.pin %stored as {kept} : {x}
      %r = linalg.matmul ins(%p, %w : {x}, {w}) outs(%p : {x}) -> {x}
      %q = layout.pin %r as {kept} : {x}
      return %q : {x}
    }}"""
    model = layline.compile(text, target="trainium", weights=weights, timing_only=True)
    figures = model.statistics()
    assert figures["predicted_cycles"] == pytest.approx(figures["cycles"], rel=0.1)


def test_dma_is_charged_only_as_far_as_it_could_displace_prefetching():
    machine = load_machine(None)
    lead = longest_lead(machine)
    half, whole, more = (dma_charge(share * lead, machine) for share in (0.5, 1, 8))
    assert 0 < half < whole == more


def test_only_the_load_of_a_recent_result_holds_up_prefetching():
    small, large = (Buffer(HBM, np.dtype(np.float32), 128 * n) for n in (1, 60_000))

    def transfer(queue, remote):
        axes = Axis(128, 0), Axis(remote.size // 128, 1)
        local = Buffer(SBUF, remote.dtype, remote.size // 128)
        tiles = [(Pattern(each, 0, axes),) for each in (local, remote)]
        return [Instruction("dma_copy", queue, *tiles[:: 1 if queue == "load" else -1])]

    steps = ("store", small), ("load", small), ("store", large), ("load", small)
    kernels = loads_of([transfer(*step) for step in steps], load_machine(None))
    assert [kernel.holds_queue for kernel in kernels] == [False, True, False, False]
