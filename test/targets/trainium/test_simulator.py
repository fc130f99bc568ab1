"""Programs written by hand: their cycles by the published formulas, and the faults in them."""

import re

import numpy as np
import pytest
from support import MODELS, load_case

import layline
from layline.reading import to_text

X = np.arange(128 * 512, dtype=np.float32).reshape(128, 512) / 1000
TILE = "[0](128, 512 by 1)"
START = 1300 * 2.8
TRANSFER = 128 * 2048 / (272 / 2.8) / (2048 / 2304 * 4352 / 4096)

LOAD = f"trainium.dma_copy ins(%x[0](128 by 512, 512 by 1)) outs(%a{TILE}) signal 0"
DOUBLE = f"trainium.tensor_scalar <mulf> ins(%a{TILE}, 2.0 : f32) outs(%b{TILE}) wait(0) signal 1"
STORE = f"trainium.dma_copy ins(%b{TILE}) outs(%y[0](128 by 512, 512 by 1)) wait(1)"


def program(*lines, b_at=2048, **options):
    text = f"""memory.space @sbuf capacity 196608 alignment 32
    memory.space @psum capacity 16384 alignment 32 banks 8
    func.func @main(%x: memref<128x512xf32>) -> memref<128x512xf32>
        attributes {{trainium.machine = "trn1"}} {{
      %hbm = memory.arena alignment 64 : memref<262144xi8>
      %sbuf = memory.arena alignment 32 : memref<8192xi8, @sbuf>
      %psum = memory.arena alignment 32 : memref<2048xi8, @psum>
      %y = memory.buffer %hbm[0] : memref<262144xi8> to memref<128x512xf32>
      %a = memory.buffer %sbuf[0] : memref<8192xi8, @sbuf> to memref<512xf32, @sbuf>
      %b = memory.buffer %sbuf[{b_at}] : memref<8192xi8, @sbuf> to memref<512xf32, @sbuf>
      %p = memory.buffer %psum[0] : memref<2048xi8, @psum> to memref<512xf32, @psum>
      {chr(10).join(lines)}
      return %y : memref<128x512xf32>
    }}"""
    return layline.compile(text, target="trainium", **options)


def test_a_chain_takes_the_sum_of_its_parts():
    model = program(LOAD, DOUBLE, STORE)
    assert np.array_equal(model(X), 2 * X)
    figures = model.statistics()
    assert figures["cycles"] == round(2 * (START + TRANSFER) + (512 + 100) * 2.8 / 1.12)
    assert figures["dma_bytes"] == 2 * X.nbytes


@pytest.mark.parametrize(
    ("instruction", "engine", "cycles"),
    [
        (f"matmul ins(%a[0](128, 128 by 1), %a{TILE}) outs(%p{TILE})", "tensor", 4 * 512),
        (
            "matmul ins(%a[0](9, 99 by 1), %a[0](9, 7 by 1)) outs(%p[0](99, 7 by 1))",
            "tensor",
            4 * 64,
        ),
        ("transpose ins(%a[0](100, 20 by 1)) outs(%p[0](20, 100 by 1))", "tensor", 100),
        ("transpose ins(%a[0](32, 32 by 1)) outs(%b[0](32, 32 by 1)) on vector", "vector", 64),
        (f"tensor_tensor <addf> ins(%a{TILE}, %a{TILE}) outs(%b{TILE})", "vector", 2 * 512),
        (f"reciprocal <reciprocal> ins(%a{TILE}) outs(%b{TILE})", "vector", 8 * 512),
        (f"tensor_reduce <addf> ins(%a{TILE}) outs(%b[0](128))", "vector", 512),
        ("tensor_copy ins(%a[0](128, 100 by 5)) outs(%b[0](128, 100 by 1))", "vector", 2 * 100),
        (f"activation_reduce <exp> ins(%a{TILE}) outs(%p{TILE}, %b[0](128))", "scalar", 512 + 64),
    ],
)
def test_published_cycles(instruction, engine, cycles):
    figures = program(LOAD, f"trainium.{instruction} wait(0)", timing_only=True).statistics()
    ratio = 2.8 / {"tensor": 2.8, "vector": 1.12, "scalar": 1.4}[engine]
    assert figures["cycles"] == round(START + TRANSFER + (cycles + 100) * ratio)


@pytest.mark.parametrize(("machine", "overlap"), [("trn1", False), ("trn2", True)])
def test_vector_and_scalar_share_psum_only_on_trn1(machine, overlap):
    product = f"trainium.matmul ins(%a[0](128, 128 by 1), %a{TILE}) outs(%p{TILE}) wait(0) signal 1"
    copies = [
        f"trainium.tensor_copy ins(%p{TILE}) outs(%{name}{TILE}) on {engine} wait(1)"
        for name, engine in (("a", "vector"), ("b", "scalar"))
    ]
    one, both = (program(LOAD, product, *copies[:n], machine=machine).statistics() for n in (1, 2))
    assert (one["cycles"] == both["cycles"]) == overlap


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            (LOAD, DOUBLE.replace("wait(0)", ""), STORE),
            "overtake trainium.dma_copy on load at line 12",
        ),
        ((LOAD, DOUBLE, STORE.replace("wait(1)", "wait(1 lag 1)")), "missing synchronisation"),
        ((LOAD, DOUBLE, LOAD, STORE), "overtake trainium.tensor_scalar on vector"),
        ((DOUBLE, STORE), "reads a buffer in sbuf that is unwritten"),
        ((LOAD.replace("512 by 1", "500 by 1"), DOUBLE, STORE), "bytes of sbuf that are unwritten"),
        ((LOAD.replace("%x[0]", "%x[1]"), DOUBLE, STORE), "outside its buffer of 65536 elements"),
        ((LOAD, DOUBLE.replace("signal 1", "signal 0")), "signalled by two engines"),
        (
            (
                LOAD,
                "trainium.matmul ins(%a[0](8, 128 by 1), %a[0](8, 512 by 1))"
                f" outs(%p{TILE}) with(1) wait(0)",
            ),
            "bytes of psum that are unwritten",
        ),
        (
            (LOAD, "trainium.dma_transpose ins(%a[0](8, 4 by 1)) outs(%b[0](4, 8 by 1))"),
            "'trn1' has no transposing DMA",
        ),
    ],
)
def test_faults(lines, message):
    with pytest.raises(layline.LaylineError, match=message):
        program(*lines)(X)


def test_engines_may_write_different_parts_of_a_buffer_at_once():
    halves = [
        f"trainium.tensor_copy ins(%a[{n}](128, 256 by 2)) outs(%b[{n}](128, 256 by 2))"
        f" on {engine} wait(0) signal {n + 1}"
        for n, engine in enumerate(("vector", "scalar"))
    ]
    assert np.array_equal(program(LOAD, *halves, STORE.replace("wait(1)", "wait(1, 2)"))(X), X)


def test_reusing_an_address_orders_the_engines():
    store = STORE.replace("%b", "%a").replace("wait(1)", "wait(0) signal 1")
    refill = f"trainium.memset ins(0.0 : f32) outs(%b{TILE}) wait(0)"
    with pytest.raises(layline.LaylineError, match=r"overtake trainium\.dma_copy on store"):
        program(LOAD, store, refill, b_at=0)
    assert np.array_equal(program(LOAD, store, refill.replace("wait(0)", "wait(1)"), b_at=0)(X), X)


def test_a_lowered_model_needs_its_waits():
    text = to_text(layline.compile(MODELS / "jax_mlp.mlir", target="trainium").module)
    waits = list(re.finditer(r" wait\([^)]*\)", text))
    assert len(waits) >= 4
    for wait in waits:
        with pytest.raises(layline.LaylineError, match="missing synchronisation"):
            broken = text[: wait.start()] + text[wait.end() :]
            layline.compile(broken, target="trainium")(*load_case("jax_mlp")[0])
